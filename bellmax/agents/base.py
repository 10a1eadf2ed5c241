"""What loops know of an agent."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax import Array

from bellmax.agents.exploration import ActionRule
from bellmax.agents.optimizers import Adam, Optimizer
from bellmax.errors import UserError
from bellmax.networks import Auto, Scaler, Torso
from bellmax.replay import Replay, Sampling
from bellmax.settings import Part, setting
from bellmax.settings.tree import fix_shares
from bellmax.spec import Spec
from bellmax.structs import AnyArray


class Weights(NamedTuple):
    """All that acting needs."""

    params: Any
    scaler: Scaler | None


class Update(NamedTuple):
    """The result of one update.

    Attributes:
      state: the new state.
      metrics: scalars to log, `loss` among them.
      errors: what priorities are made from, [B], or None.
    """

    state: Any
    metrics: Mapping[str, Array]
    errors: Array | None = None


class Agent(Part):
    """The learning algorithm."""

    gamma: float = setting(0.99, "The discount per step.", at_least=0, at_most=1)
    torso: Torso = setting(Auto(), "The hidden layers.")
    optimizer: Optimizer = setting(Adam(), "The optimizer; any Optax one as optax:name.")
    normalize: bool = setting(False, "Standardise real-valued features, from the first data seen.")
    reward_scale: float = setting(1.0, "Multiplies rewards for learning only.", above=0)
    reward_clip: float | None = setting(
        None, "Bounds the size of scaled rewards, for learning only.", above=0
    )

    def build(self, spec: Spec, *, run_steps: int) -> "Learner":
        """The agent's functions for a task. A share such as "20%" refers to `run_steps`."""
        return fix_shares(self, run_steps).bind(spec)

    @abc.abstractmethod
    def bind(self, spec: Spec) -> "Learner":
        """What `build` calls once every span is in steps."""

    def shape_reward(self, reward: AnyArray) -> AnyArray:
        """Raw rewards as the agent learns from them."""
        if self.reward_scale != 1:
            reward = reward * self.reward_scale
        if self.reward_clip is not None:
            reward = reward.clip(-self.reward_clip, self.reward_clip)
        return reward


class Learner(abc.ABC):
    """An agent's pure functions, for one task. The caller owns keys, `jit` and donation.

    A state is a named tuple of arrays with a field `weights`. A memory is what the actor carries
    from one step to the next, with a leading axis over environments, or None.
    """

    agent: Any
    spec: Spec
    explore: ActionRule
    sampling: Sampling
    acts_greedily = False  # Whether `act` only takes the best of `scores`, so a loop may do that.

    def make_replay(self, num_envs: int = 1) -> Replay:
        """An empty replay whose batches `update` takes."""
        agent = self.agent
        return self.sampling.build(
            self.spec,
            num_envs=num_envs,
            n_step=agent.n_step,
            gamma=agent.gamma,
            shape_reward=agent.shape_reward,
        )

    @abc.abstractmethod
    def init(self, key: Array) -> Any:
        """A fresh state."""

    def calibrate(self, state: Any, obs: Array) -> Any:
        """Fits the input scaling to a sample of observations. Call it before the first update."""
        if state.weights.scaler is None:
            return state
        return state._replace(weights=state.weights._replace(scaler=Scaler.fit(self.spec, obs)))

    @abc.abstractmethod
    def update(self, state: Any, batch: Any, key: Array, steps: AnyArray) -> Update:
        """Learns from a batch. `steps`, the run's step count, drives schedules and periods."""

    @abc.abstractmethod
    def act(self, weights: Weights, obs: Array, key: Array, *, mask: Array | None = None) -> Array:
        """Action indices for training, [E]. The loop mixes in epsilon's random actions."""

    @abc.abstractmethod
    def scores(self, weights: Weights, obs: Array) -> Array:
        """What a finished policy maximises, [B, A]. No randomness."""

    def q_values(self, weights: Weights, obs: Array) -> Array:
        """Expected returns, [B, A], with `reward_scale` undone."""
        raise UserError(f"The {self.agent.choice_name} agent has no action values.")

    def quantiles(self, weights: Weights, obs: Array, levels: Array) -> Array:
        """Return quantiles at `levels` [L]: [B, L, A]."""
        raise UserError(f"The {self.agent.choice_name} agent has no return distribution.")
