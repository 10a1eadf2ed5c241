"""The further hooks of value-based agents, for parts that change the target or the policy."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import flax.struct
import jax.numpy as jnp
from jax import Array

from bellmax.agents.base import zero_where
from bellmax.agents.hooks import Hooks
from bellmax.networks.network import Forward, Weights
from bellmax.spaces.steps import Batch

if TYPE_CHECKING:
    from bellmax.agents.composed import Objective
    from bellmax.agents.parts.heads import Evaluate, Target
    from bellmax.agents.value.learner import ValueLearner
    from bellmax.agents.value.policy import ValuePolicy
    from bellmax.agents.value.q_function import QFunction


class UpdateInputs(NamedTuple):
    """What an update computes its gradient from.

    Attributes:
      online: the online weights, without a gradient.
      slow: the target network's weights, or the online ones if there is none.
      batch: the sampled steps.
      key: a random key.
      steps: the run's step count.
    """

    online: Weights
    slow: Weights
    batch: Batch
    key: Array
    steps: Array


# Computes the loss from the weights that get the gradient.
ObjectiveFn: TypeAlias = Callable[[Weights, UpdateInputs], "Objective"]
# Calls the network as `Network.apply` does: with weights, observations and embedded levels.
NetworkFn: TypeAlias = Callable[..., Forward]


@flax.struct.dataclass
class ConditionedObs:
    """B observations, each with a `condition` as a further input. They replace `obs` in a batch."""

    obs: Any
    condition: Array

    def __len__(self) -> int:
        return len(self.obs)


class ValueHooks(Hooks):
    """`Hooks` that only a `ValueLearner` calls. Each does nothing by default.

    Attributes:
      condition_size: the width of `embed_condition`, if the part makes `ConditionedObs`.
      needs_action_list: whether it needs an output for every combination of action dimensions.
      changes_acting: whether it overrides `acting_inputs` or `policy_scores`.
      reads_rewards: whether `after_step` uses the reward.
    """

    condition_size: ClassVar[int] = 0
    needs_action_list: ClassVar[bool] = False
    changes_acting: ClassVar[bool] = False
    reads_rewards: ClassVar[bool] = False

    def embed_condition(self, weights: Weights, condition: Array) -> Array:
        """Turns the condition of `ConditionedObs` into network inputs, [B, condition_size]."""
        return condition

    def wrap_network(self, learner: "QFunction", apply: NetworkFn) -> NetworkFn:
        """Wraps each call of the network. By default it only feeds in the part's condition."""

        def conditioned(weights: Weights, obs: Any, *args: Any, **options: Any) -> Forward:
            condition = jnp.zeros((len(obs), self.condition_size))
            if isinstance(obs, ConditionedObs):
                obs, condition = obs.obs, self.embed_condition(weights, obs.condition)
            return apply(weights, obs, *args, condition, **options)

        return conditioned if self.condition_size else apply

    # Learning, in the order of the calls.

    def before_update(self, learner: "ValueLearner", inputs: UpdateInputs) -> UpdateInputs:
        """Changes the batch or the weights once per update, before the gradient is taken."""
        return inputs

    def wrap_objective(self, learner: "ValueLearner", objective: ObjectiveFn) -> ObjectiveFn:
        """Wraps the function that computes the loss."""
        return objective

    def prepare_batch(self, learner: "ValueLearner", inputs: UpdateInputs, key: Array) -> Batch:
        """Returns the B steps as `target` and `loss` should see them, for one ensemble member."""
        return inputs.batch

    def replace_target(
        self, learner: "ValueLearner", online: Weights, batch: Batch
    ) -> "Target | None":
        """Returns a target to use in place of the backup's, or None."""
        return None

    # Acting.

    def initial_memory(self, num_envs: int) -> Array | None:
        """Returns the part's own entry in the actor state, as zeros [E, ...], or None."""
        return None

    def after_step(
        self, learner: "ValuePolicy", memory: Array, reward: Array, done: Array, key: Array
    ) -> Array:
        """Updates that entry, as `Learner.after_step` does."""
        return zero_where(done, memory)

    def acting_inputs(
        self, learner: "ValuePolicy", weights: Weights, obs: Any, memory: Array | None
    ) -> Any:
        """Returns what the network gets in place of `obs` when it acts."""
        return obs

    def policy_scores(self, learner: "ValuePolicy", evaluate: "Evaluate", scores: Array) -> Array:
        """Changes the action scores, [B, A], that the policy maximizes."""
        return scores

    # Arrays that are stored beside each step, as in the `Learner` methods of the same names.

    def initial_extras(self, num_envs: int) -> dict[str, Array]:
        return {}

    def step_extras(self, previous: dict[str, Array], memory: Any, key: Array) -> dict[str, Array]:
        return {}
