"""Backups: how the next state's actions become one target.

Every target is `reward + reward_term + discount * (bonus + Z(s', policy))`, so a backup needs to
know nothing of heads. On distributions, the policy and the bonus come from the actions' scores:
a soft maximum per quantile would choose the action after seeing the outcome.
"""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.losses.actions import hide_illegal, legal_actions, select
from bellmax.settings import Part, setting


class Backup(Part):
    """The policy that the target assumes from the next state on."""

    soft: ClassVar[bool] = True
    has_reward_term: ClassVar[bool] = False

    @abc.abstractmethod
    def policy(self, scores: Array, mask: Array | None) -> tuple[Array, Array]:
        """Action probabilities [B, A] and a bonus [B], from the next state's scores [B, A]."""

    def reward_term(self, scores: Array, action: Array, mask: Array | None) -> Array:
        """An addition to the reward, [B], from the target network's scores at the first state."""
        return jnp.zeros(len(scores))


class Greedy(Backup, name="greedy"):
    """The best action."""

    soft = False

    def policy(self, scores: Array, mask: Array | None) -> tuple[Array, Array]:
        best = hide_illegal(scores, mask).argmax(axis=-1)
        return jax.nn.one_hot(best, scores.shape[-1]), jnp.zeros(len(scores))


class Mellowmax(Backup, name="mellowmax"):
    """A soft maximum that needs no target network (Kim et al., 2019)."""

    omega: float = setting(10.0, "Sharpness, in 1 / reward: 0 is the mean.", at_least=0)

    def policy(self, scores: Array, mask: Array | None) -> tuple[Array, Array]:
        peak = losses.masked_max(scores, mask=mask)[:, None]
        gaps = jnp.where(legal_actions(scores, mask), scores - peak, 0)
        policy = jax.nn.softmax(hide_illegal(self.omega * gaps, mask))
        # This is -KL(policy, uniform) / omega, in a form that holds up at either end of omega.
        return policy, losses.mellowmax(gaps, self.omega, mask=mask) - (policy * gaps).sum(axis=-1)


class Munchausen(Backup, name="munchausen"):
    """A soft backup that adds the log-policy to the reward (Vieillard et al., 2020)."""

    has_reward_term = True

    temperature: float = setting(0.03, "The softmax's temperature, in reward.", above=0)
    scale: float = setting(0.9, "The weight of the log-policy.", at_least=0, at_most=1)
    floor: float = setting(-1.0, "The lowest temperature * log-policy.", at_most=0)

    def policy(self, scores: Array, mask: Array | None) -> tuple[Array, Array]:
        policy = jax.nn.softmax(hide_illegal(scores, mask) / self.temperature)
        return policy, self.temperature * jax.scipy.special.entr(policy).sum(axis=-1)

    def reward_term(self, scores: Array, action: Array, mask: Array | None) -> Array:
        log_policy = jax.nn.log_softmax(hide_illegal(scores, mask) / self.temperature)
        return self.scale * jnp.maximum(self.temperature * select(log_policy, action), self.floor)
