"""What loops know of an agent."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.parts.exploration import ActionRule
from bellmax.agents.parts.optimizers import Adam, Optimizer
from bellmax.errors import UserError
from bellmax.networks import Auto, Scaler, Torso
from bellmax.networks.network import Weights
from bellmax.replay import Replay, Sampling
from bellmax.settings import Part, setting
from bellmax.settings.tree import fix_shares
from bellmax.spec import Spec
from bellmax.structs import AnyArray


class Update(NamedTuple):
    """The result of one update.

    Attributes:
      state: the new state.
      metrics: scalars to log, `loss` among them.
      errors: what priorities are made from, [B], or None.
      carry: the `carry` of the same environments' next rollout, or None.
    """

    state: Any
    metrics: Mapping[str, Array]
    errors: Array | None = None
    carry: Any = None


class Agent(Part):
    """The learning algorithm."""

    needs_data: ClassVar[bool] = False  # Whether it can learn only from a data set.
    on_policy: ClassVar[bool] = False  # Whether it can learn only from its newest weights' actions.

    gamma: float = setting(0.99, "The discount per step.", at_least=0, at_most=1)
    torso: Torso = setting(Auto(), "The hidden layers.")
    optimizer: Optimizer = setting(Adam(), "The optimizer; any Optax one as optax:name.")
    normalize: bool = setting(False, "Standardise features and images, from the first data seen.")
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

    def shape_reward(self, reward: AnyArray, bonus: AnyArray = None) -> AnyArray:
        """Raw rewards as the agent learns from them."""
        if self.reward_scale != 1:
            reward = reward * self.reward_scale
        if bonus is not None:
            reward = reward + bonus
        if self.reward_clip is not None:
            reward = reward.clip(-self.reward_clip, self.reward_clip)
        return reward


class Learner(abc.ABC):
    """An agent's pure functions, for one task. The caller owns keys, `jit` and donation.

    A state is a named tuple of arrays with a field `weights`. A memory is what the actor carries
    from one step to the next, with a leading axis over environments, or None. One step is:

        memory = learner.observe(weights, obs, memory)
        action = learner.act(weights, obs, key, mask=mask, memory=memory)
        memory = learner.forget(memory, done)

    Attributes:
      explore: the rule whose epsilon a loop applies, or None if the agent explores by itself.
      acts_greedily: whether `act` only takes the best of `scores`, so a loop may do that for it.
    """

    agent: Any
    spec: Spec
    explore: ActionRule | None = None
    acts_greedily = False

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

    def initial_memory(self, num_envs: int) -> Any:
        """The memory at the start of an episode, which is all zeros."""
        return None

    def observe(self, weights: Weights, obs: Array, memory: Any) -> Any:
        """The memory once it has seen `obs`."""
        return None

    def forget(self, memory: Any, done: AnyArray) -> Any:
        """The memory, started afresh where an episode is `done` [E]. NumPy arrays stay NumPy."""
        return jax.tree.map(lambda x: (x.T * ~done).T, memory)

    @abc.abstractmethod
    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
    ) -> Array:
        """Action indices for training, [E]. The loop mixes in the random actions of `explore`."""

    @abc.abstractmethod
    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        """What a finished policy maximises, [B, A]. No randomness."""

    def logits(
        self, weights: Weights, obs: Array, *, mask: Array | None = None, memory: Any = None
    ) -> Array:
        """The log-probabilities that `act` draws from, [B, A]."""
        raise UserError(f"The {self.agent.choice_name} agent has no action probabilities.")

    def q_values(self, weights: Weights, obs: Array) -> Array:
        """Expected returns, [B, A], with `reward_scale` undone."""
        raise UserError(f"The {self.agent.choice_name} agent has no action values.")

    def quantiles(self, weights: Weights, obs: Array, levels: Array) -> Array:
        """Return quantiles at `levels` [L]: [B, L, A]."""
        raise UserError(f"The {self.agent.choice_name} agent has no return distribution.")

    def _blank_obs(self) -> Array:
        return jnp.zeros((1, *self.spec.obs_shape), self.spec.obs_dtype)

    def _first_weights(self, params: Any) -> Weights:
        return Weights(params, Scaler.identity(self.spec) if self.agent.normalize else None)


class ReplayLearner(Learner):
    """The functions of an agent whose `update` takes a `Batch` from a replay."""

    sampling: Sampling

    def make_replay(self, num_envs: int = 1) -> Replay:
        """An empty replay whose batches `update` takes."""
        return self.sampling.build(self.spec, num_envs=num_envs, **self.window_options())

    def window_options(self) -> dict[str, Any]:
        """How a replay turns steps into this agent's windows."""
        return {"gamma": self.agent.gamma, "shape_reward": self.agent.shape_reward}
