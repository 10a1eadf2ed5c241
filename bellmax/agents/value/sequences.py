"""Learning from sequences, as a batch of all their steps (Kapturowski et al., 2019).

The replay gives B sequences of T steps, each after its burn-in. `windows` makes an n-step window of
every step, [B, T]. `recall` runs both networks through them, and lays them out as B * T rows, from
which the value update learns as from any other batch.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents.parts.memory import Memory
from bellmax.networks.network import Weights
from bellmax.networks.recurrent_value import Recalled, RecurrentNetwork
from bellmax.spaces.steps import AnyArray, Batch, StepSequence

STORED = "memory"  # Among a step's extras: the actor's, from before it saw the step.


class Sequences:
    """A `Memory` at work on batches from a replay or a data set.

    Attributes:
      window_options: those that its batches need.
    """

    def __init__(self, memory: Memory, network: RecurrentNetwork, gamma: float) -> None:
        self._memory, self._network, self._gamma = memory, network, gamma
        self._first, self._length = memory.burn_in_steps, memory.sequence_steps
        self.window_options = {
            "n_step": 1,
            "sequence_steps": self._length,
            "burn_in_steps": self._first,
            "centered": True,
        }

    def windows(self, batch: Batch, n_step: int, *, shortens: AnyArray = False) -> Batch:
        """A window for each step after the burn-in, [B, T]. None goes beyond its sequence.

        Its `obs` and `next_obs` are places in the sequence. The weights add up to T for a sequence,
        however few of its steps are real; the others repeat the last real one, with no weight.

        Args:
          batch: B sequences.
          n_step: the most rewards that are summed.
          shortens: whether the windows are of one step all the same.
        """
        steps = jax.tree.map(lambda x: jnp.asarray(x)[:, self._first :], batch.sequence)
        count = steps.valid.sum(axis=1, keepdims=True)
        start = jnp.minimum(jnp.arange(self._length), count - 1)
        stop = jnp.minimum(start + jnp.where(shortens, 1, n_step), count)

        def at(column: Array, places: Array) -> Array:
            return jax.vmap(lambda own, where: own[where])(column, places)

        def repeated(column: Array) -> Array:
            return jnp.repeat(column[:, None], self._length, axis=1)

        powers = jnp.asarray(self._gamma ** np.arange(self._length + 1.0), jnp.float32)
        ahead = np.arange(min(n_step, self._length))
        places = start[..., None] + ahead
        terms = powers[ahead] * at(steps.reward, jnp.minimum(places, self._length - 1))
        weight = steps.valid * self._length / count
        stored = {name: at(x, start) for name, x in steps.extras.items() if name != STORED}
        drawn = {name: x for name, x in batch.extras.items() if name not in steps.extras}
        return Batch(
            obs=start,
            action=at(steps.action, start),
            reward=terms.sum(axis=-1, where=places < stop[..., None]),
            discount=jnp.where(at(steps.terminated, stop - 1), 0, powers[stop - start]),
            next_obs=stop,
            mask=None if steps.mask is None else at(steps.mask, start),
            next_mask=None if steps.mask is None else at(steps.mask, stop),
            weight=weight if batch.weight is None else weight * batch.weight[:, None],
            sequence=batch.sequence,
            extras=stored | jax.tree.map(repeated, drawn),
            is_demo=None if batch.is_demo is None else repeated(batch.is_demo),
        )

    def single_steps(self, batch: Batch) -> tuple[Array, Array, Array, Array]:
        """The observation, reward, discount and weight of each step after the burn-in."""
        single = self.windows(batch, 1)
        obs = batch.sequence.obs[:, self._first : -1]
        return jax.tree.map(_join, (obs, single.reward, single.discount, single.weight))

    def recall(
        self, online: Weights, slow: Weights, windows: Batch, options: Any
    ) -> tuple[Batch, Any]:
        """`windows` as B * T rows of `Recalled` observations, and the network's new collections.

        Args:
          online: the weights that get the gradient.
          slow: the target network's.
          windows: as that method gave them.
          options: from whether a call is a training call to its options for `Network.apply`.
        """
        steps, size = windows.sequence, len(windows.action)
        _, readings, collections = self._unroll(online, steps, options(True))
        slow_readings = self._unroll(slow, steps, options(False)).features
        obs = _join(jnp.swapaxes(steps.obs[:, self._first :], 0, 1))

        def recalled(places: Array) -> Recalled:
            rows = places * size + jnp.arange(size)[:, None]
            return Recalled(obs, readings, slow_readings, rows.ravel())

        rows = jax.tree.map(_join, windows._replace(sequence=None))
        seen = {"obs": recalled(windows.obs), "next_obs": recalled(windows.next_obs)}
        return rows._replace(**seen), collections

    def later_sums(self, terms: Array, rows: Batch) -> Array:
        """For each row, the discounted sum of `terms` over its window's steps but the first."""
        size = len(terms) // self._length
        start, stop = (x.rows.reshape(size, -1, 1) // size for x in (rows.obs, rows.next_obs))
        places = jnp.arange(self._length)
        is_later = (places > start) & (places < stop)
        discounts = jnp.where(is_later, self._gamma ** (places - start), 0)
        return (discounts * terms.reshape(size, 1, -1)).sum(axis=-1).ravel()

    def priorities(self, errors: Array, windows: Batch) -> Array:
        """Each sequence's error, [B], from those of the rows."""
        sizes, share = jnp.abs(errors).reshape(-1, self._length), self._memory.priority_from_max
        mean = sizes.mean(axis=1, where=windows.sequence.valid[:, self._first :])
        return share * sizes.max(axis=1) + (1 - share) * mean

    def _unroll(self, weights: Weights, steps: StepSequence, options: dict[str, Any]) -> Any:
        """From the stored memory through the burn-in, with no gradient, and on to the end."""
        obs, first = jnp.swapaxes(steps.obs, 0, 1), self._first
        memory = stored = jnp.asarray(steps.extras[STORED][:, 0])
        if first:
            is_padding = ~jnp.asarray(steps.valid[:, :first]).T
            fixed = jax.lax.stop_gradient(weights)
            burnt = self._network.unroll(fixed, obs[:first], stored, is_padding, restart=stored)
            memory = jnp.where(is_padding[-1, :, None], stored, burnt.outputs[-1])
        never = jnp.zeros((self._length + 1, len(stored)), bool)
        return self._network.unroll(weights, obs[first:], memory, never, **options)


def _join(x: Array) -> Array:
    return jnp.reshape(x, (-1, *x.shape[2:]))
