"""The interface between an agent and the training loops."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.exploration import ActionRule
from bellmax.agents.normalization import with_first_range
from bellmax.agents.optimizers import Adam, Optimizer
from bellmax.errors import UserError
from bellmax.networks import Auto, Scaler, Torso
from bellmax.networks.network import Weights
from bellmax.replay import Replay, Sampling
from bellmax.settings import Part, setting
from bellmax.settings.tree import fix_shares
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray

Metrics: TypeAlias = dict[str, Array]


class Update(NamedTuple):
    """The result of one update.

    Attributes:
      state: the new state.
      metrics: scalars to log, `loss` among them.
      errors: each step's error, [B], which sets its priority in prioritized replay; or None.
      carry: the state to pass as `carry` with the next rollout of the same environments, or None.
    """

    state: Any
    metrics: Mapping[str, Array]
    errors: Array | None = None
    carry: Any = None


class Agent(Part):
    """An algorithm's immutable hyperparameters. `build` turns them into pure functions.

    An agent with an update of its own overrides `bind`.

    Attributes:
      needs_data: whether it can learn only from a data set.
      on_policy: whether it can learn only from the actions of its newest weights.
    """

    needs_data: ClassVar[bool] = False
    on_policy: ClassVar[bool] = False

    gamma: float = setting(0.99, "The discount factor.", at_least=0, at_most=1, role="network")
    torso: Torso = setting(
        Auto(),
        "The network's hidden layers: a built-in torso, or a Flax module as module:Name.",
        role="network",
    )
    optimizer: Optimizer = setting(Adam(), "The optimizer. Name any of Optax's as optax:name.")
    normalize: bool = setting(
        False,
        "Observation normalization: standardise inputs with statistics of the first data seen.",
        role="network",
    )
    reward_scale: float = setting(
        1.0,
        "Multiplies the rewards that the agent learns from. Reported returns are not scaled.",
        above=0,
        role="network",
    )
    reward_clip: float | None = setting(
        None,
        "Reward clipping: limits the scaled rewards to plus or minus this, for learning only.",
        above=0,
        role="network",
    )

    def build(self, spec: Spec, *, run_steps: int) -> "Learner":
        """Makes the agent's pure functions for the task `spec`.

        `run_steps` is the length of the run, to which a percentage such as "20%" refers.
        """
        self.check_actions(spec)
        return fix_shares(self, run_steps).bind(spec)

    def check_actions(self, spec: Spec) -> None:
        """Raises UserError if the task has too many actions for the agent to enumerate."""
        spec.require_listed(
            "Without --agent.branching, which the built-in agents have, there can be"
        )

    @abc.abstractmethod
    def bind(self, spec: Spec) -> "Learner":
        """Makes the learner for the task `spec`. `build` first converts percentages to steps."""

    def shape_reward(self, reward: AnyArray, bonus: AnyArray = None) -> AnyArray:
        """Computes `clip(reward_scale * reward + bonus)`, on NumPy or JAX arrays of any shape."""
        if self.reward_scale != 1:
            reward = reward * self.reward_scale
        if bonus is not None:
            reward = reward + bonus
        if self.reward_clip is not None:
            reward = reward.clip(-self.reward_clip, self.reward_clip)
        return reward


class Learner(abc.ABC):
    """An agent's pure functions, for one task.

    The caller supplies the random keys, applies `jit`, and decides which buffers to donate.

    A state is a named tuple of arrays with a field `weights`. The `memory` is the actor state: what
    the actor carries from one step to the next, such as an RNN state. It is any pytree with a
    leading axis over environments, or None. Loops never look inside it. One step is:

        memory = learner.observe(weights, obs, memory)
        action = learner.act(weights, obs, key, mask=mask, memory=memory)
        memory = learner.after_step(memory, reward, done, other_key)

    Attributes:
      explore: the epsilon-greedy rule that a loop applies, or None if `act` itself explores.
      acts_greedily: whether `act` is just the argmax of `scores`, which a loop may compute itself.
      learns_to_sample: whether it optimizes a random policy, whose best action may be far worse.
      reads_rewards: whether `after_step` uses the reward, so that a trained policy needs it too.
      has_ensemble: whether `disagreement` is defined.
      value_caveat: if `q_values` are not expected returns, the reason. A trained policy shows this
        message once.
    """

    agent: Agent
    spec: Spec
    explore: ActionRule | None = None
    acts_greedily = False
    learns_to_sample = False
    reads_rewards = False
    has_ensemble = False
    value_caveat: str | None = None

    @abc.abstractmethod
    def init(self, key: Array) -> Any:
        """Returns the initial state, with parameters drawn at random from `key`."""

    def calibrate(self, state: Any, obs: Array) -> Any:
        """Returns the state with its observation normalization, if it has one, fitted to `obs`.

        Call it before the first update, with a sample of packed observations, [B, ...].
        """
        if state.weights.scaler is None:
            return state
        scaler = Scaler.fit(self.spec, obs, robust=state.weights.scaler.limit is not None)
        weights = state.weights._replace(scaler=scaler)
        return state._replace(weights=with_first_range(weights, self.spec, obs))

    @abc.abstractmethod
    def update(self, state: Any, batch: Any, key: Array, steps: AnyArray) -> Update:
        """Learns from one batch.

        Args:
          state: the state that `init` or the last update returned.
          batch: a `Batch` for a `ReplayLearner`, and a `Rollout` for a `RolloutLearner`.
          key: a fresh random key.
          steps: the run's step count, which drives schedules and periods.

        Returns:
          The new state, of the same shapes and types, with metrics that include `loss`.
        """

    def window_options(self) -> dict[str, Any]:
        """Says which steps a sample covers, as keyword arguments of `Replay`, for every loop.

        Add `n_step` for longer returns, and `sequence_steps` and `burn_in_steps` for a
        `batch.sequence` of consecutive steps.
        """
        return {"gamma": self.agent.gamma, "shape_reward": self.agent.shape_reward}

    def initial_extras(self, num_envs: int) -> dict[str, Array] | None:
        """Returns zeros, each [E, ...], for the arrays to store beside each step, or None."""
        return None

    def step_extras(
        self, previous: dict[str, Array], *, action: Array, reward: Array, memory: Any, key: Array
    ) -> dict[str, Array]:
        """Returns the arrays to store beside a step. Batches hold them as `extras`.

        Args:
          previous: the extras of the previous step, or zeros at the start of an episode.
          action: the actions taken, [E].
          reward: the step's raw reward, [E].
          memory: the actor state from before the step's observation. In a data set it is zeros.
          key: a fresh random key.

        Returns:
          Arrays with the names and shapes of `initial_extras`.
        """
        raise UserError(f"{self.agent.choice_name} has initial_extras, and so needs step_extras.")

    def initial_memory(self, num_envs: int) -> Any:
        """Returns a trained policy's memory at the start of an episode, which is all zeros."""
        return None

    def initial_actor_state(self, num_envs: int) -> Any:
        """Returns the memory for training, which may also hold what only exploration needs.

        A loop passes it through `after_step`, with `done` set, before the first observation.
        """
        return self.initial_memory(num_envs)

    def observe(self, weights: Weights, obs: Array, memory: Any) -> Any:
        """Updates the memory with the packed observations `obs`, [E, ...]."""
        return memory

    def after_step(self, memory: Any, reward: Array, done: Array, key: Array) -> Any:
        """Updates the memory with a step's raw rewards, [E]. By default it only calls `forget`.

        `done` [E] marks the environments whose next observation starts an episode.
        """
        return self.forget(memory, done)

    def forget(self, memory: Any, done: AnyArray) -> Any:
        """Resets the memory where an episode is `done` [E]. NumPy arrays stay NumPy arrays."""
        return zero_where(done, memory)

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
        """Chooses actions in training. The loop then applies the epsilon-greedy rule `explore`.

        Args:
          weights: the agent's `state.weights`.
          obs: packed observations, [E, ...].
          key: a fresh random key.
          mask: legal actions, [E, A], or None if all are.
          memory: what `observe` returned for these observations.

        Returns:
          Action indices, [E].
        """

    @abc.abstractmethod
    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        """Returns the action scores, [B, A], that the trained policy maximizes.

        It involves no randomness. The arguments are those of `act`.
        """

    def logits(
        self, weights: Weights, obs: Array, *, mask: Array | None = None, memory: Any = None
    ) -> Array:
        """Returns the log-probabilities that `act` samples from, [B, A], given the same inputs."""
        raise UserError(f"The {self.agent.choice_name} agent has no action probabilities.")

    def q_values(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        """Returns the action values, [B, A], in the environment's own units of reward."""
        raise UserError(f"The {self.agent.choice_name} agent has no action values.")

    def disagreement(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        """Returns the standard deviation of `q_values` over an ensemble's members, [B, A]."""
        raise UserError(
            f"The {self.agent.choice_name} agent has no ensemble. Train one, such as bootdqn."
        )

    def quantiles(
        self, weights: Weights, obs: Array, levels: Array, *, memory: Any = None
    ) -> Array:
        """Returns the quantiles of each action's return, [B, L, A], at the `levels` [L]."""
        raise UserError(f"The {self.agent.choice_name} agent has no return distribution.")


class ReplayLearner(Learner):
    """The functions of an agent whose `update` takes a `Batch` from a replay buffer or a data set.

    Attributes:
      sampling: how experience is stored and sampled. A subclass sets it.
    """

    sampling: Sampling

    def make_replay(self, num_envs: int = 1) -> Replay:
        """Makes an empty replay buffer for `num_envs` environments, to sample batches from."""
        options = self.window_options()
        if (extras := self.initial_extras(num_envs)) is not None:
            options = options | {"extras": extras}
        return self.sampling.build(self.spec, num_envs=num_envs, **options)


def zero_where(done: AnyArray, tree: Any) -> Any:
    """Zeroes the rows of arrays [E, ...] that belong to environments that are `done` [E]."""

    def zero_rows(array: AnyArray) -> AnyArray:
        keep = ~done
        return array * keep.reshape(-1, *[1] * (array.ndim - 1))

    return jax.tree.map(zero_rows, tree)


def merge_leading_axes(tree: Any) -> Any:
    """Reshapes each array from [M, N, ...] to [M * N, ...]."""
    return jax.tree.map(lambda x: jax.lax.collapse(jnp.asarray(x), 0, 2), tree)
