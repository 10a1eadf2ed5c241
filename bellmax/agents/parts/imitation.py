"""Parts that keep a policy near the logged actions, with outputs of their own beside the values."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.parts.heads import Target
from bellmax.losses.actions import hide_illegal, select
from bellmax.settings import Part, setting
from bellmax.spaces.steps import Batch

_LOGIT_DECAY = 0.01
_LARGEST_WEIGHT = 100.0


class Imitation(Part):
    """A layer on the torso's features that learns from the logged actions, and steers the policy.

    The layer gives a logit for each action, and one value for the state.

    Attributes:
      has_own_target: whether `target` takes the place of the agent's backup.
    """

    has_own_target: ClassVar[bool] = False

    @abc.abstractmethod
    def loss(self, logits: Array, value: Array, q: Array, batch: Batch) -> Array:
        """The loss of each step, [B].

        Args:
          logits: [B, A].
          value: [B].
          q: the target network's value of the logged action, without a gradient, [B].
          batch: B steps.
        """

    @abc.abstractmethod
    def scores(self, logits: Array, scores: Array) -> Array:
        """What the policy maximises, [B, A], given the head's `scores`."""

    def allowed(self, logits: Array, mask: Array | None) -> Array | None:
        """The actions that the backup may choose among, [B, A], of those that `mask` allows."""
        return mask

    def target(self, next_value: Array, batch: Batch) -> Target:
        """`reward + discount * V(s')`, for a scalar head."""
        certain = jnp.ones((len(next_value), 1))
        return Target(next_value[:, None, None], certain, batch.reward, batch.discount)


class BatchConstrained(Imitation, name="bcq"):
    """Considers only the actions that the logs often take in a state (Fujimoto et al., 2019).

    The logits are fitted to the logged actions. Acting and the backup choose among those whose
    chance is over `threshold` times that of the likeliest (https://arxiv.org/abs/1910.01708).
    """

    threshold: float = setting(
        0.3, "An action's least chance, as a share of the likeliest one's.", above=0, below=1
    )

    def loss(self, logits: Array, value: Array, q: Array, batch: Batch) -> Array:
        # On logits, CQL's term is the cross-entropy. Without the mask, every logit is trained.
        cross_entropy = losses.cql_penalty(logits, batch.action)
        return cross_entropy + _LOGIT_DECAY * jnp.square(logits).mean(axis=-1)

    def allowed(self, logits: Array, mask: Array | None) -> Array:
        legal = hide_illegal(logits, mask)
        return legal - legal.max(axis=-1, keepdims=True) > jnp.log(self.threshold)

    def scores(self, logits: Array, scores: Array) -> Array:
        # The others follow in the order of their chances, in case a mask leaves nothing else.
        lowest = scores.min(axis=-1, keepdims=True)
        behind = (1 + jnp.abs(lowest)) * (logits - logits.max(axis=-1, keepdims=True))
        return jnp.where(self.allowed(logits, None), scores, lowest + behind)


class InSample(Imitation, name="iql"):
    """Learns from the logged actions alone, and never values another (Kostrikov et al., 2022).

    With `u = Q(s, a) - V(s)`, V is an upper expectile of Q: its loss is
    `|expectile - [u < 0]| u^2`. Q's target is `r + gamma V(s')`. The policy is a softmax that is
    fitted to the logged actions with the weights `min(exp(beta u), 100)`
    (https://arxiv.org/abs/2110.06169).
    """

    has_own_target = True

    expectile: float = setting(
        0.7, "How near V is to the best logged action: 0.5 is their mean.", above=0, below=1
    )
    beta: float = setting(
        3.0, "How much the policy favours better actions, in 1 / reward: 0 clones.", at_least=0
    )

    def loss(self, logits: Array, value: Array, q: Array, batch: Batch) -> Array:
        advantage = q - value
        side = jnp.where(advantage < 0, 1 - self.expectile, self.expectile)
        exponent = jnp.minimum(self.beta * advantage, jnp.log(_LARGEST_WEIGHT))
        weight = jax.lax.stop_gradient(jnp.exp(exponent))
        log_chance = select(jax.nn.log_softmax(logits), batch.action)
        return side * jnp.square(advantage) - weight * log_chance

    def scores(self, logits: Array, scores: Array) -> Array:
        return jax.nn.log_softmax(logits)
