"""A value network with a memory: a torso, a recurrent layer, and outputs that read both."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.networks.inputs import Augment, Inputs
from bellmax.networks.network import Forward, Network, Weights
from bellmax.networks.torsos import MLP, ModuleTorso, Torso, encode
from bellmax.spaces.spec import Spec

_CORE = "core"  # The torso's and the recurrent layer's entry among the parameters.
_LIKE_THE_TORSO = ("activation", "init_scale", "init_scheme", "dtype")  # In the last hidden layer.


class TargetWeights(Weights):
    """Marks the weights of the target network, which has memories of its own."""


@flax.struct.dataclass
class Recalled:
    """B observations, each with what the networks remember there. It takes their place in a batch.

    A reading is the torso's features, followed by the memory once it has seen them.

    Attributes:
      obs: packed observations, [N, ...].
      online: the online network's readings of them, [N, R].
      target: the target network's, [N, R].
      rows: which of them are meant, [B], or None for all.
    """

    obs: Array
    online: Array
    target: Array
    rows: Array | None = None

    def __len__(self) -> int:
        return len(self.obs if self.rows is None else self.rows)

    def pick(self, array: Array) -> Array:
        """[N, ...] as [B, ...]."""
        return array if self.rows is None else _take(array, self.rows)


@jax.custom_vjp
def _take(array: Array, rows: Array) -> Array:
    """`array[rows]`. A row that repeats the one before is padding, and gets no gradient.

    Adding those up would take a scatter that a deterministic GPU runs one element at a time.
    """
    return jnp.asarray(array).at[rows].get(mode="promise_in_bounds")


def _spread_back(saved: tuple[Array, Array], slope: Array) -> tuple[Array, None]:
    array, rows = saved
    is_padding = rows == jnp.append(-1, rows[:-1])
    places = jnp.where(is_padding, len(array) + jnp.arange(len(rows)), rows)
    return jnp.zeros_like(array).at[places].set(slope, mode="drop", unique_indices=True), None


_take.defvjp(lambda array, rows: (_take(array, rows), (array, rows)), _spread_back)


def plain_obs(obs: Array | Recalled) -> Array:
    """The packed observations alone, [B, ...]."""
    return obs.pick(obs.obs) if isinstance(obs, Recalled) else obs


class _Core(nn.Module):
    torso: Torso
    recur: Callable[..., Array]

    @nn.compact
    def forward(
        self, inputs: Inputs, memory: Array, done: Array, restart: Array, *, train: bool
    ) -> tuple[Array, Array]:
        x, torso = encode(self.torso, inputs, train=train)
        features = torso.dense(x, torso.sizes).astype(jnp.float32)
        states = self.recur(features.reshape(*done.shape, -1), memory, done, restart)
        return states, jnp.concatenate([features, states.reshape(len(features), -1)], axis=1)


class RecurrentNetwork(Network):
    """A `Network` whose `apply` takes `Recalled` observations. Plain ones begin an episode.

    Args:
      readout: makes the `ValueNetwork` that follows the memory, from its torso.
      torso: the layers before the memory.
      memory: has the memory's `size`, and its layer as `unroll`.
      spec: the task.
    """

    def __init__(
        self, readout: Callable[..., nn.Module], torso: Torso, memory: Any, spec: Spec
    ) -> None:
        super().__init__(_Core(torso, memory.unroll), spec)
        self.size = memory.size
        names = () if isinstance(torso, ModuleTorso) else _LIKE_THE_TORSO
        hidden = MLP(sizes=(memory.size,), **{name: getattr(torso, name) for name in names})
        self._readout = readout(hidden, reads_features=True, shared_streams=True)

    def init(self, key: Array, *args: Any, normalize: bool = False) -> Weights:
        blank, done = self.blank(1), jnp.zeros((1, 1), bool)
        core = super().init(key, blank, done, blank, normalize=normalize)
        core = core._replace(params={_CORE: core.params})
        obs = jnp.zeros((1, *self.spec.obs_shape), self.spec.obs_dtype)
        inputs = Inputs(vector=self.recall(core, obs, None).online)
        variables = self._readout.init(
            jax.random.fold_in(key, 1), inputs, *args, train=False, method="forward"
        )
        return core._replace(params=core.params | variables["params"])

    def blank(self, num_envs: int) -> Array:
        """The memory before an episode's first observation, [E, H]."""
        return jnp.zeros((num_envs, self.size))

    def unroll(
        self,
        weights: Weights,
        obs: Array,
        memory: Array,
        done: Array,
        *,
        restart: Array | None = None,
        **options: Any,
    ) -> Forward:
        """Runs through T steps of E episodes.

        Args:
          weights: as `init` gave them.
          obs: packed observations, [T, E, ...].
          memory: from before the first, [E, H].
          done: where the next step begins afresh, [T, E].
          restart: the memory that it begins with, [E, H]; by default a blank one.
          **options: the `train_key` and `augment` of `Network.apply`.

        Returns:
          The memory after each observation, [T, E, H], and as features the readings, [T * E, R].
        """
        restart = jnp.zeros_like(memory) if restart is None else restart
        core = weights._replace(params=weights.params[_CORE])
        flat = jnp.reshape(obs, (-1, *self.spec.obs_shape))
        return super().apply(core, flat, memory, done, restart, **options)

    def observe(self, weights: Weights, obs: Array, memory: Array) -> Array:
        """The memory, [E, H], once it has seen `obs`, [E, ...]."""
        return self.unroll(weights, obs[None], memory, jnp.zeros((1, len(obs)), bool)).outputs[0]

    def recall(self, weights: Weights, obs: Array, memory: Array | None) -> Recalled:
        """`obs` with the `memory` that `observe` gave for it, or as an episode's first."""
        done = jnp.zeros((1, len(obs)), bool)
        readings = self.unroll(weights, obs[None], self.blank(len(obs)), done).features
        if memory is not None:
            readings = jnp.concatenate([readings[:, : -self.size], memory], axis=1)
        return Recalled(obs, readings, readings)

    def apply(
        self,
        weights: Weights,
        obs: Any,
        *args: Any,
        train_key: Array | None = None,
        rngs: Mapping[str, Array] | None = None,
        augment: Augment | None = None,
    ) -> Forward:
        """As `Network.apply`. The features are the readings, [B, R]."""
        collections = weights.collections
        if not isinstance(obs, Recalled):
            start = self.blank(len(obs)), jnp.zeros((1, len(obs)), bool)
            options: dict[str, Any] = {"train_key": train_key, "augment": augment}
            _, readings, collections = self.unroll(weights, obs[None], *start, **options)
            obs = Recalled(obs, readings, readings)
        readings = obs.target if isinstance(weights, TargetWeights) else obs.online

        def read(readings: Array) -> Array:
            arguments: Any = {"params": weights.params}, Inputs(vector=readings), *args
            streams = dict(rngs or {})
            return self._readout.apply(*arguments, train=False, rngs=streams, method="forward")[0]

        # If the rows need nothing of their own, XLA finds that one call serves all that are asked.
        is_common = not jax.tree.leaves(args)
        outputs = obs.pick(read(readings)) if is_common else read(obs.pick(readings))
        return Forward(outputs, obs.pick(readings), collections)
