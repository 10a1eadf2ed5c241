"""How a network's outputs stand for actions: one for each action, or for each value of each part.

A branching network scores each part of an action separately, after Tavakoli et al. (2018,
https://arxiv.org/abs/1711.08946). Here the parts' advantages add up, as in value decomposition
(Sunehag et al., 2018): `Z(s, a) = V(s) + sum_i A_i(s, a_i)`. That is one function of the whole
action, whose maximum, softmax and mellowmax are those of each part. Its W outputs are `V + A_i`.

A rule that is written for [B, A] runs on `rows`, where each part is a row of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents.base import AdaptiveAgent, Agent
from bellmax.losses.actions import select
from bellmax.networks import Torso
from bellmax.networks.value import ValueNetwork
from bellmax.spaces.spec import Spec


class Listed:
    """Every action has an output of its own, so W is A.

    Attributes:
      width: W, the network's outputs along its axis of actions.
      branches: the size of each part that the network scores separately.
    """

    branches: tuple[int, ...] = ()

    def __init__(self, spec: Spec) -> None:
        self.width = spec.num_actions

    def module(self, torso: Torso, **options: Any) -> ValueNetwork:
        """A network with these outputs. The `options` are a `ValueNetwork`'s."""
        return ValueNetwork(torso, self.width, branches=self.branches, **options)

    def read(self, outputs: Array) -> Array:
        """The network's outputs, [B, W, ...], as the other methods take them."""
        return outputs

    def rows(self, scores: Array, mask: Array | None) -> tuple[Array, Array | None]:
        """Scores and their mask, [..., B, W], with a row for each part: [..., B * D, A']."""
        return scores, mask

    def digits(self, action: Array) -> Array:
        """Each row's share of the actions, [..., B]."""
        return action

    def index(self, digits: Array) -> Array:
        """Undoes `digits`."""
        return digits

    def total(self, terms: Array) -> Array:
        """The sum over each action's rows, [..., B]."""
        return terms

    def select(self, outputs: Array, action: Array) -> Array:
        """Those of the actions taken: [..., W, *rest] and [...] give [..., *rest]."""
        return select(outputs, action)

    def under(self, outputs: Array, policy: Array) -> tuple[Array, Array]:
        """Outputs [B, W, N] and the probabilities of their `rows`, as a `Target` holds them."""
        return outputs, policy

    def one_hot(self, action: Array) -> Array:
        """Flags for the actions, [..., W]."""
        return jax.nn.one_hot(action, self.width)


class Branched(Listed):
    """Each of an action's D parts has outputs of its own, and no combination is ever listed."""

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
        """Undoes `rows` for [B * D, A']."""
        return rows.reshape(-1, self._is_real.size)[:, np.flatnonzero(self._is_real)]

    def digits(self, action: Array) -> Array:
        return self._split(action).reshape(*action.shape[:-1], -1)

    def index(self, digits: Array) -> Array:
        return (self._by_action(digits) * self._strides).sum(axis=-1)

    def total(self, terms: Array) -> Array:
        return self._by_action(terms).sum(axis=-1)

    def select(self, outputs: Array, action: Array) -> Array:
        return self._combine(outputs, self.one_hot(action))

    def under(self, outputs: Array, policy: Array) -> tuple[Array, Array]:
        return self._combine(outputs, self.columns(policy))[:, None], jnp.ones((len(outputs), 1))

    def one_hot(self, action: Array) -> Array:
        return jax.nn.one_hot(self._starts + self._split(action), self.width).sum(axis=-2)

    def sums(self, outputs: Array) -> Array:
        """For every combination, the sum of its parts' outputs: [B, W, ...] gives [B, A, ...]."""
        sums, *others = jnp.split(outputs, self._starts[1:], axis=1)
        for part in others:
            sums = (sums[:, :, None] + part[:, None]).reshape(len(part), -1, *part.shape[2:])
        return sums

    def joined(self, outputs: Array) -> Array:
        """Z for every combination, [B, A, ...]."""
        value = outputs[:, : self.branches[0]].mean(axis=1, keepdims=True)
        return value + self.sums(outputs - value)

    def _combine(self, outputs: Array, weights: Array) -> Array:
        """V plus the advantages under `weights` [..., W], which sum to 1 within each part."""
        axis = weights.ndim - 1
        first = jax.lax.slice_in_dim(outputs, 0, self.branches[0], axis=axis)
        value = first.mean(axis=axis, keepdims=True)
        weights = weights.reshape(weights.shape + (1,) * (outputs.ndim - weights.ndim))
        return value.squeeze(axis) + (weights * (outputs - value)).sum(axis=axis)

    def _split(self, action: Array) -> Array:
        return jnp.asarray(action)[..., None] // self._strides % np.array(self.branches)

    def _by_action(self, terms: Array) -> Array:
        return terms.reshape(*terms.shape[:-1], -1, self._count)


class Joined(Listed):
    """A branching network whose outputs are added up for every combination, as its mask is."""

    def __init__(self, spec: Spec) -> None:
        self._branched = Branched(spec)
        self.width, self.branches = self._branched.width, self._branched.branches

    def read(self, outputs: Array) -> Array:
        return self._branched.joined(outputs)

    def one_hot(self, action: Array) -> Array:
        return self._branched.one_hot(action)


def layouts(agent: Agent, spec: Spec, *, needs_list: bool = False) -> tuple[Listed, Listed]:
    """How an agent learns, and how its `scores` are laid out.

    Scores list every action if the task does. Learning lists them only if a mask, or a learner that
    `needs_list`, depends on the combination.
    """
    if needs_list:
        spec.require_listed(
            "With imitation, static_cvar, a soft backup on atoms, or a learner of your own, there "
            "can be"
        )
    is_branching = isinstance(agent, AdaptiveAgent) and agent.branching
    if not is_branching or len(spec.action_sizes) == 1:
        return Listed(spec), Listed(spec)
    if not spec.lists_actions:
        return Branched(spec), Branched(spec)
    return (Joined if spec.masked or needs_list else Branched)(spec), Joined(spec)
