"""Action branching: layouts with an output for each value of each action dimension.

The network scores each dimension separately, after Tavakoli et al. (2018,
https://arxiv.org/abs/1711.08946). The dimensions' advantages add up, as in value decomposition
(Sunehag et al., 2018): `Z(s, a) = V(s) + sum_i A_i(s, a_i)`. The maximum, softmax and mellowmax
over all actions can then be taken in each dimension separately. The W outputs are `V + A_i`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents.layout import Layout
from bellmax.spaces.spec import Spec

_CORRECTION = 0.3  # Corrections start small and learn slowly, so that the sum explains what it can.


class Branched(Layout):
    """Each of the D action dimensions has its own outputs, and no combination is ever listed."""

    def __init__(self, spec: Spec) -> None:
        self.branches = sizes = spec.action_sizes
        self.width, self._count = sum(sizes), len(sizes)
        self._starts = np.cumsum([0, *sizes[:-1]])
        self._strides = np.cumprod([1, *sizes[:0:-1]])[::-1].astype(np.int32)
        self._is_real = np.arange(max(sizes)) < np.array(sizes)[:, None]
        self._columns = np.where(self._is_real, self._starts[:, None] + np.arange(max(sizes)), 0)

    def rows(self, scores: Array, mask: Array | None) -> tuple[Array, Array | None]:
        legal = jnp.ones(scores.shape, bool) if mask is None else jnp.asarray(mask)
        legal = legal[..., self._columns]
        legal |= ~(legal & self._is_real).any(axis=-1, keepdims=True)  # As at a terminal state.
        shape = (*scores.shape[:-2], -1, max(self.branches))
        return scores[..., self._columns].reshape(shape), (legal & self._is_real).reshape(shape)

    def columns(self, rows: Array) -> Array:
        """Inverts `rows`, from [B * D, A'] to [B, W]."""
        return rows.reshape(-1, self._is_real.size)[:, np.flatnonzero(self._is_real)]

    def split_actions(self, action: Array) -> Array:
        return self._split(action).reshape(*action.shape[:-1], -1)

    def join_actions(self, choices: Array) -> Array:
        return (self._by_action(choices) * self._strides).sum(axis=-1)

    def total(self, terms: Array) -> Array:
        return self._by_action(terms).sum(axis=-1)

    def select(self, outputs: Array, action: Array) -> Array:
        return self._combine(outputs, self.one_hot(action))

    def for_target(self, outputs: Array, policy: Array) -> tuple[Array, Array]:
        return self._combine(outputs, self.columns(policy))[:, None], jnp.ones((len(outputs), 1))

    def one_hot(self, action: Array) -> Array:
        return jax.nn.one_hot(self._starts + self._split(action), self.width).sum(axis=-2)

    def sums(self, outputs: Array) -> Array:
        """Sums the dimensions' outputs for every combination: [B, W, ...] gives [B, A, ...]."""
        sums, *others = jnp.split(outputs, self._starts[1:], axis=1)
        for part in others:
            sums = (sums[:, :, None] + part[:, None]).reshape(len(part), -1, *part.shape[2:])
        return sums

    def joined(self, outputs: Array) -> Array:
        """Computes Z for every combination, [B, A, ...]."""
        value = outputs[:, : self.branches[0]].mean(axis=1, keepdims=True)
        return value + self.sums(outputs - value)

    def _combine(self, outputs: Array, weights: Array) -> Array:
        """Adds V and the advantages under `weights` [..., W], which sum to 1 in each dimension."""
        axis = weights.ndim - 1
        first = jax.lax.slice_in_dim(outputs, 0, self.branches[0], axis=axis)
        value = first.mean(axis=axis, keepdims=True)
        weights = weights.reshape(weights.shape + (1,) * (outputs.ndim - weights.ndim))
        return value.squeeze(axis) + (weights * (outputs - value)).sum(axis=axis)

    def _split(self, action: Array) -> Array:
        return jnp.asarray(action)[..., None] // self._strides % np.array(self.branches)

    def _by_action(self, terms: Array) -> Array:
        return terms.reshape(*terms.shape[:-1], -1, self._count)


class Joined(Layout):
    """A branching network whose outputs are summed for every combination, to match a mask."""

    def __init__(self, spec: Spec) -> None:
        self._branched = Branched(spec)
        self.width, self.branches = self._branched.width, self._branched.branches

    def read(self, outputs: Array) -> Array:
        return self._branched.joined(outputs)

    def one_hot(self, action: Array) -> Array:
        return self._branched.one_hot(action)


class Interacting(Joined):
    """A branching network with one more output for each combination, which is added to the sum.

    The sum generalizes across combinations, and the corrections let it represent any values.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._count, self.branches = spec.num_actions, (*self.branches, spec.num_actions)
        self.width += spec.num_actions

    def read(self, outputs: Array) -> Array:
        separate, own = jnp.split(outputs, [self._branched.width], axis=1)
        return super().read(separate) + _CORRECTION * (own - own.mean(axis=1, keepdims=True))

    def one_hot(self, action: Array) -> Array:
        return jnp.concatenate([super().one_hot(action), jax.nn.one_hot(action, self._count)], -1)


def layouts(
    spec: Spec, *, branching: bool, interactions: bool, needs_list: bool
) -> tuple[Layout, Layout]:
    """Returns the layout for training, and that of the trained policy's `scores`.

    The policy scores every combination if there are few enough to list. Training does so only if
    the task has masks, or the learner `needs_list`.
    """
    if needs_list:
        spec.require_listed(
            "With imitation, static_cvar, a soft backup on atoms, or a learner of your own, there "
            "can be"
        )
    if not branching or len(spec.action_sizes) == 1:
        return Layout(spec), Layout(spec)
    if interactions:
        spec.require_listed("With --agent.interactions there can be")
        return Interacting(spec), Interacting(spec)
    if not spec.lists_actions:
        return Branched(spec), Branched(spec)
    return (Joined if spec.masked or needs_list else Branched)(spec), Joined(spec)
