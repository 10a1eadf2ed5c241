"""The settings of the actor-critics: plain policy gradient, and PPO's clipped objective."""

import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.actor_critic.learner import ActorCriticLearner
from bellmax.agents.parts.entropy import ConstantEntropy, Entropy
from bellmax.agents.parts.memory import GRUMemory, Memory
from bellmax.agents.rollout import MinibatchAgent
from bellmax.networks import Auto, Torso
from bellmax.settings import setting
from bellmax.spaces import limits
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray


class RecurrentAC(MinibatchAgent, name="recurrent_ac"):
    """An on-policy advantage actor-critic (A2C) with RNNs, and one gradient step per rollout.

    With lambda-returns G and GAE advantages `A = G - V`, it minimizes the mean of
    `(G - V)^2 / 2 - A log pi(a) - c H(pi)`, where c is the entropy coefficient. Gradients flow
    through the whole segment, starting from the RNN state that preceded it.
    """

    on_policy = True

    torso: Torso = Auto(sizes=())
    reward_clip: float | None = 2.0
    memory: Memory | None = setting(
        GRUMemory(size=512, span_steps=2, overwrites_zeros=False),
        "The recurrent layer; none gives a feed-forward agent.",
        role="network",
    )
    dense_size: int = setting(
        128,
        "The size of the dense layer after the RNN.",
        at_least=1,
        at_most=limits.MOST_UNITS,
        role="network",
    )
    shared: bool = setting(False, "The critic shares the actor's torso and RNN.", role="network")
    epsilon: float = setting(
        0.0,
        "The weight of a uniform distribution that is mixed into the policy.",
        at_least=0,
        at_most=1,
    )
    negative_scale: float = setting(
        1.0, "Multiplies negative rewards, after reward clipping.", at_least=0, role="network"
    )
    normalize_advantages: bool = setting(
        False, "Advantage normalization: standardise each rollout's GAE advantages."
    )
    advantage_eps: float = setting(
        1e-8,
        "Added to the standard deviation that normalizes advantages. A larger value keeps the "
        "critic's noise from being amplified while there is nothing to learn.",
        above=0,
    )
    entropy: Entropy = setting(ConstantEntropy(), "The entropy coefficient.")
    prediction_weight: float = setting(
        0.0,
        "The weight of an auxiliary loss that predicts the next observation. 0 turns it off.",
        at_least=0,
        role="objective",
    )

    def bind(self, spec: Spec) -> ActorCriticLearner:
        return ActorCriticLearner(self, spec)

    def shape_reward(self, reward: AnyArray, bonus: AnyArray = None) -> AnyArray:
        reward = super().shape_reward(reward, bonus)
        return jnp.where(reward < 0, self.negative_scale * reward, reward)

    def passes(self) -> dict[str, int]:
        """Returns the number of `epochs` and `minibatches` in an update."""
        return {"epochs": 1, "minibatches": 1}

    def objective(self, log_prob: Array, old_log_prob: Array, advantage: Array) -> Array:
        """Computes the policy objective that the actor maximizes at each step.

        Args:
          log_prob: the log-probability of the action taken, under the current weights, [T, E].
          old_log_prob: its log-probability when it was taken, without a gradient, [T, E].
          advantage: the GAE advantage, without a gradient, [T, E].

        Returns:
          The objective, [T, E].
        """
        return log_prob * advantage


class RecurrentPPO(RecurrentAC, name="recurrent_ppo"):
    """The recurrent actor-critic with a clipped objective (Schulman et al., 2017).

    The actor maximises `min(r A, clip(r, 1 - c, 1 + c) A)`, where r is the ratio of the action's
    probability to its probability when it was taken, for several epochs over each rollout
    (https://arxiv.org/abs/1707.06347).
    """

    clip_ratio: float = setting(0.2, "PPO's clip range for the probability ratio.", above=0)
    epochs: int = setting(
        4, "The number of epochs over each rollout.", at_least=1, at_most=limits.MOST_EPOCHS
    )
    minibatches: int = setting(
        4,
        "The number of minibatches per epoch, each with whole environments' rollouts. It is "
        "lowered until they are of equal size.",
        at_least=1,
    )

    def passes(self) -> dict[str, int]:
        return {"epochs": self.epochs, "minibatches": self.minibatches}

    def objective(self, log_prob: Array, old_log_prob: Array, advantage: Array) -> Array:
        ratio = jnp.exp(log_prob - old_log_prob)
        return losses.clipped_objective(ratio, advantage, self.clip_ratio)
