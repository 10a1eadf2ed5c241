"""A recurrent value network: the recurrent core, then output layers that read its results."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.networks.inputs import Inputs
from bellmax.networks.network import Forward, Weights
from bellmax.networks.recurrent import RecurrentCore, RecurrentLayer
from bellmax.networks.torsos import MLP, ModuleTorso, Torso
from bellmax.spaces.spec import Spec

_CORE = "core"  # The core's key in the parameters.


class TargetWeights(Weights):
    """Marks weights as the target network's, which has RNN states of its own."""


@flax.struct.dataclass
class EncodedObs:
    """Observations that the core has already processed. They replace `obs` in a batch.

    An encoding is the torso's features, followed by the RNN state after the observation.

    Attributes:
      obs: packed observations, [N, ...].
      online: the online network's encodings, [N, R].
      target: the target network's encodings, [N, R].
      rows: the indices of the B observations in the batch, or None for all N.
    """

    obs: Array
    online: Array
    target: Array
    rows: Array | None = None

    def __len__(self) -> int:
        return len(self.obs if self.rows is None else self.rows)

    def pick(self, array: Array) -> Array:
        """Selects the batch's rows from an array [N, ...]."""
        return array if self.rows is None else _take(array, self.rows)


@jax.custom_vjp
def _take(array: Array, rows: Array) -> Array:
    """Computes `array[rows]`. A row that repeats the one before is padding, and gets no gradient.

    Adding up the repeats would need a scatter, which is very slow on a deterministic GPU.
    """
    return jnp.asarray(array).at[rows].get(mode="promise_in_bounds")


def _take_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, None]:
    array, rows = saved
    is_padding = rows == jnp.append(-1, rows[:-1])
    indices = jnp.where(is_padding, len(array) + jnp.arange(len(rows)), rows)
    return jnp.zeros_like(array).at[indices].set(cotangent, mode="drop", unique_indices=True), None


_take.defvjp(lambda array, rows: (_take(array, rows), (array, rows)), _take_backward)


class RecurrentNetwork:
    """A value network behind an RNN. It works like a `Network`, and also takes `EncodedObs`.

    Plain observations are treated as the first of their episodes.

    Args:
      make_readout: makes the `ValueNetwork` that follows the core, from a torso.
      torso: the layers before the RNN.
      layer: the RNN.
      spec: the task.
    """

    def __init__(
        self,
        make_readout: Callable[..., nn.Module],
        torso: Torso,
        layer: RecurrentLayer,
        spec: Spec,
    ) -> None:
        self.spec, self._size, self.torso_layers = spec, layer.size, {_CORE}
        self._core = RecurrentCore(torso, layer, spec)
        self.initial_state = self._core.initial_state
        like = MLP() if isinstance(torso, ModuleTorso) else torso
        shared = ("activation", "init_scale", "init_scheme", "dtype")
        hidden = MLP(sizes=(layer.size,), **{name: getattr(like, name) for name in shared})
        self._readout = make_readout(hidden, reads_features=True, shared_streams=True)

    def init(self, key: Array, *args: Any, normalize: bool = False) -> Weights:
        core = self._core.init(key, normalize=normalize)
        core = core._replace(params={_CORE: core.params})
        obs = jnp.zeros((1, *self.spec.obs_shape), self.spec.obs_dtype)
        inputs = Inputs(vector=self.encode(core, obs, None).online)
        variables = self._readout.init(
            jax.random.fold_in(key, 1), inputs, *args, train=False, method="forward"
        )
        return core._replace(params=core.params | variables["params"])

    def unroll(
        self, weights: Weights, obs: Array, state: Array, done: Array, **options: Any
    ) -> Forward:
        """Runs `RecurrentCore.unroll`, and returns the encodings, [T * E, R], as `features`."""
        core = weights._replace(params=weights.params[_CORE])
        states, features, collections = self._core.unroll(core, obs, state, done, **options)
        encodings = jnp.concatenate([features, states.reshape(len(features), -1)], axis=1)
        return Forward(states, encodings, collections)

    def observe(self, weights: Weights, obs: Array, state: Array) -> Array:
        """Returns the RNN state, [E, H], after the observations [E, ...]."""
        return self._step(weights, obs, state).outputs[0]

    def encode(self, weights: Weights, obs: Array, state: Array | None) -> EncodedObs:
        """Joins `obs` with the `state` that `observe` gave for it. None starts an episode."""
        encodings = self._step(weights, obs, self.initial_state(len(obs))).features
        if state is not None:
            encodings = jnp.concatenate([encodings[:, : -self._size], state], axis=1)
        return EncodedObs(obs, encodings, encodings)

    def apply(
        self,
        weights: Weights,
        obs: Any,
        *args: Any,
        rngs: Mapping[str, Array] | None = None,
        **options: Any,
    ) -> Forward:
        """Works like `Network.apply`, and returns the encodings, [B, R], as `features`."""
        collections = weights.collections
        if not isinstance(obs, EncodedObs):
            start = self.initial_state(len(obs))
            _, encodings, collections = self._step(weights, obs, start, **options)
            obs = EncodedObs(obs, encodings, encodings)
        encodings = obs.target if isinstance(weights, TargetWeights) else obs.online

        def read(encodings: Array) -> Array:
            call = functools.partial(self._readout.apply, train=False, method="forward")
            variables, inputs = {"params": weights.params}, Inputs(vector=encodings)
            return call(variables, inputs, *args, rngs=dict(rngs or {}))[0]

        # Without per-row arguments, XLA can share one call between `obs` and `next_obs`.
        has_row_arguments = bool(jax.tree.leaves(args))
        outputs = read(obs.pick(encodings)) if has_row_arguments else obs.pick(read(encodings))
        return Forward(outputs, obs.pick(encodings), collections)

    def _step(self, weights: Weights, obs: Array, state: Array, **options: Any) -> Forward:
        return self.unroll(weights, obs[None], state, jnp.zeros((1, len(obs)), bool), **options)
