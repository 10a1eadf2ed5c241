"""Bellman backups: how the next state's action values are combined into one target.

Every target is `reward + reward_term + discount * (bonus + Z(s', policy))`, where `Z(s', policy)`
is the head's output averaged under the policy, so any backup works with any head. With a
distributional head, the policy and the bonus are computed from the actions' scores. A soft maximum
per quantile would be too optimistic, since it picks the action after seeing the outcome.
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
    """The policy that the target assumes from the next state on.

    For a scalar head, the target is

        reward + reward_term + discount * (bonus + sum(policy * Q(s')))

    A subclass defines `policy`, which gives the probabilities and the bonus.

    Attributes:
      soft: whether the backup is other than a hard maximum. A soft one cannot be combined with a
        risk distortion in the target.
      has_reward_term: whether `reward_term` is called. That takes another pass of the target
        network, so it needs one, and rules out double Q-learning.
    """

    soft: ClassVar[bool] = True
    has_reward_term: ClassVar[bool] = False

    @property
    def online_reward_term(self) -> bool:
        """Whether `reward_term` gets the online network's scores, not the target network's."""
        return False

    @abc.abstractmethod
    def policy(self, scores: Array, mask: Array | None) -> tuple[Array, Array]:
        """Returns the target policy at the next state, and a bonus for that state's value.

        Args:
          scores: the next state's action scores, [B, A]. Illegal actions are not yet masked.
          mask: the legal actions there, [B, A], or None if all are.

        Returns:
          policy: action probabilities, [B, A].
          bonus: a term such as an entropy bonus, before discounting, [B].
        """

    def reward_term(self, scores: Array, action: Array, mask: Array | None) -> Array:
        """Computes an addition to the reward, [B]. It is called only if `has_reward_term` is set.

        `scores` and `mask`, both [B, A], belong to the state where `action` [B] was taken. The
        scores are the target network's, unless `online_reward_term` is true.
        """
        return jnp.zeros(len(scores))


class Greedy(Backup, name="greedy"):
    """The backup of Q-learning: the legal action with the highest score.

    There is no bonus, and the lowest index wins a tie.
    """

    soft = False

    def policy(self, scores: Array, mask: Array | None) -> tuple[Array, Array]:
        best = hide_illegal(scores, mask).argmax(axis=-1)
        return jax.nn.one_hot(best, scores.shape[-1]), jnp.zeros(len(scores))


class Mellowmax(Backup, name="mellowmax"):
    """A soft maximum that needs no target network (Kim et al., 2019).

    The next state's value is `log(mean(exp(omega * Q))) / omega` over the legal actions (Asadi and
    Littman, 2017, https://arxiv.org/abs/1612.05628). To suit any head, it is expressed as the
    policy `softmax(omega * Q)` with the bonus `-KL(policy || uniform) / omega`.
    """

    omega: float = setting(
        10.0,
        "The inverse temperature, in 1 / reward. 0 gives the mean.",
        at_least=0,
        reward_power=-1,
    )

    def policy(self, scores: Array, mask: Array | None) -> tuple[Array, Array]:
        peak = losses.masked_max(scores, mask=mask)[:, None]
        gaps = jnp.where(legal_actions(scores, mask), scores - peak, 0)
        policy = jax.nn.softmax(hide_illegal(self.omega * gaps, mask))
        # The bonus is -KL(policy, uniform) / omega, in a form accurate for tiny and huge omega.
        return policy, losses.mellowmax(gaps, self.omega, mask=mask) - (policy * gaps).sum(axis=-1)


class Munchausen(Backup, name="munchausen"):
    """A soft backup that adds the log-policy to the reward.

    With t the temperature and `pi = softmax(Q_target / t)`, the target is

        reward + scale * max(t * log pi(a | s), floor)
               + discount * sum_b pi(b | s') * (Q_target(s', b) - t * log pi(b | s'))

    The added term implicitly penalises the KL divergence between successive policies (Vieillard et
    al., 2020, https://arxiv.org/abs/2007.14430). It needs a target network, and cannot be combined
    with double Q-learning. With `online`, the `log pi(a | s)` of the first line comes from the
    online network, as in `BTR`.
    """

    has_reward_term = True

    temperature: float = setting(
        0.03, "The entropy temperature (tau), in reward units.", above=0, reward_power=1
    )
    scale: float = setting(
        0.9, "The weight (alpha) of the log-policy in the reward.", at_least=0, at_most=1
    )
    floor: float = setting(
        -1.0, "The lower clip (l0) of temperature * log-policy.", at_most=0, reward_power=1
    )
    online: bool = setting(
        False, "Take the reward's log-policy from the online network, as BTR does."
    )

    @property
    def online_reward_term(self) -> bool:
        return self.online

    def policy(self, scores: Array, mask: Array | None) -> tuple[Array, Array]:
        policy = jax.nn.softmax(hide_illegal(scores, mask) / self.temperature)
        return policy, self.temperature * jax.scipy.special.entr(policy).sum(axis=-1)

    def reward_term(self, scores: Array, action: Array, mask: Array | None) -> Array:
        log_policy = jax.nn.log_softmax(hide_illegal(scores, mask) / self.temperature)
        return self.scale * jnp.maximum(self.temperature * select(log_policy, action), self.floor)
