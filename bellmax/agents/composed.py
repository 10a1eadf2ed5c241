"""What all built-in agents share: a network with an action layout, and parts that have hooks."""

import abc
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents import given_units
from bellmax.agents.base import Agent, Learner, Metrics
from bellmax.agents.branching import layouts
from bellmax.agents.hooks import Extension, ExtraLoss, Hooks, TrainingPass
from bellmax.agents.normalization import Normalizer, unit_of
from bellmax.agents.parts.auxiliary import Auxiliary
from bellmax.agents.parts.novelty import Bonus
from bellmax.errors import UserError, suggest
from bellmax.networks.network import Weights
from bellmax.settings import setting
from bellmax.settings.tree import walk
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Batch

MEMBERS = "members"  # The key under which an ensemble stacks its members' own variables.


class ComposedAgent(Agent):
    """An agent whose learner calls the `Hooks` of its parts."""

    robust_scaling: bool = setting(
        False,
        "Keep outliers from setting the scales of normalize and normalize_returns: compress far "
        "observations, remove a large constant from rewards, and clip huge avoidable penalties.",
        role="network",
    )
    auxiliary: Auxiliary | None = setting(
        None, "An auxiliary loss on the torso's features, as module:Name.", role="objective"
    )
    extension: Extension | None = setting(
        None, "An addition to each update, such as periodic resets of the network."
    )

    def parts_with_hooks(self) -> list[Hooks]:
        """Returns the settings that are `Hooks`, those of a subclass too, in order."""
        return [value for value in vars(self).values() if isinstance(value, Hooks)]


class RewardAgent(ComposedAgent):
    """A built-in agent that learns from rewards."""

    normalize_returns: float | None = setting(
        None,
        "Reward normalization: divides rewards by a running scale, so that returns stay within "
        "about this distance of 0. none turns it off.",
        above=0,
        role="network",
    )
    in_reward_units: Literal["changed"] | tuple[str, ...] = setting(
        "changed",
        "The hyperparameters that are in your units of reward, such as backup.omega. The others "
        "refer to the scaled rewards. A preset lists those that you give. changed means those "
        "that differ from their defaults.",
        formerly=(),
    )
    renormalize: bool = setting(
        False,
        "With normalize, rescale any feature that starts to vary or leaves its initial range.",
        role="network",
    )
    branching: bool = setting(
        False,
        "Action branching: score each action dimension separately, not every combination.",
        role="network",
    )
    interactions: bool = setting(
        False,
        "With branching, also learn a correction for each combination, so that the best value of "
        "one dimension may depend on the others.",
        role="network",
    )
    novelty: Bonus | None = setting(None, "An exploration bonus for reaching novel observations.")

    def names_in_reward_units(self) -> set[str]:
        """Lists the settings that must be converted, which are none if rewards are not scaled."""
        if self.in_reward_units == "changed":
            is_scaled = self.normalize_returns and self.reward_scale == 1
            return given_units.changed_from_defaults(self) if is_scaled else set()
        known = {name for name, field, _ in walk(self) if "reward_power" in field.metadata}
        if unknown := sorted(set(self.in_reward_units) - known):
            raise UserError(
                f"--agent.in_reward_units lists {unknown[0]}, which is not a hyperparameter with "
                f"a unit in this agent. {suggest(unknown[0], known)}"
            )
        is_scaled = self.normalize_returns or self.reward_scale != 1
        return set(self.in_reward_units) if is_scaled else set()

    def check_actions(self, spec: Spec) -> None:
        if not self.branching:
            super().check_actions(spec)


class Objective(NamedTuple):
    """A learner's loss on one batch.

    Attributes:
      loss: the scalar to minimize.
      metrics: scalars to log.
      weights: the weights, with their collections as the training pass left them.
      errors: each step's error for prioritized replay, [B], or None.
    """

    loss: Array
    metrics: Metrics
    weights: Weights
    errors: Any = None


class ComposedLearner(Learner):
    """The base class of the built-in learners, and what a part's hooks get as `learner`.

    Attributes:
      hooks: the parts that have hooks, in the order in which they are called.
      layout: how the network's outputs correspond to actions in training.
      policy_layout: the same for the trained policy's `scores`.
      normalizer: keeps the running statistics of rewards and observations.
      in_given_units: the names of the hyperparameters that are in the user's units of reward.
    """

    agent: ComposedAgent

    def __init__(self, agent: ComposedAgent, spec: Spec, *, needs_list: bool = False) -> None:
        self.agent, self.spec = agent, spec
        self.hooks = agent.parts_with_hooks()
        self.normalizer = Normalizer(spec, robust_inputs=agent.robust_scaling)
        self.in_given_units, branching, interactions = set[str](), False, False
        if isinstance(agent, RewardAgent):
            self.normalizer.return_bound = agent.normalize_returns
            self.normalizer.follows_inputs = agent.normalize and agent.renormalize
            self.normalizer.robust_rewards = agent.robust_scaling
            self.in_given_units = agent.names_in_reward_units()
            branching, interactions = agent.branching, agent.interactions
        self.layout, self.policy_layout = layouts(
            spec, branching=branching, interactions=interactions, needs_list=needs_list
        )

    @abc.abstractmethod
    def features(
        self, weights: Weights, obs: Array, key: Array | None = None, train: bool = False
    ) -> Array:
        """Returns the torso's features, [B, F], for packed observations.

        With a `key`, any augmentation applies, and `train` then runs the torso in training mode.
        """

    @abc.abstractmethod
    def _is_torso(self, path: list[str]) -> bool:
        """Returns whether the parameter at `path` is in the torso or the recurrent layer."""

    def reward_per_output(self, weights: Weights) -> Any:
        """Returns the environment's reward that a network output of 1 stands for."""
        return unit_of(weights) / self.agent.reward_scale

    def in_network_units(self, weights: Weights) -> Any:
        """Returns the agent, with all its hyperparameters in the unit of these `weights`."""
        if not self.in_given_units:
            return self.agent
        unit = jnp.asarray(self.reward_per_output(weights))
        return given_units.converted(self.agent, self.in_given_units, unit)

    def blank_obs(self) -> Array:
        """Returns a batch of one packed observation of zeros, for initialising layers."""
        return jnp.zeros((1, *self.spec.obs_shape), self.spec.obs_dtype)

    def label_params(self, params: Any) -> Any:
        """Labels each parameter as `"torso"`, as `"head"`, or as `"part"` if a part owns it."""
        owners = {part.owner for part in self.hooks}

        def label(keys: Any, _: Array) -> str:
            path = [step.key for step in keys if step.key != MEMBERS]
            return "part" if path[0] in owners else "torso" if self._is_torso(path) else "head"

        return jax.tree.map_with_path(label, params)

    def window_options(self) -> dict[str, Any]:
        options = super().window_options()
        for part in self.hooks:
            asked = part.window_options()
            options |= {name: max(value, options.get(name, 0)) for name, value in asked.items()}
        return options

    def _with_variables_of_parts(self, weights: Weights, key: Array) -> Weights:
        for part in self.hooks:
            variables = part.init_variables(self, weights, part.own_key(key))
            if not (isinstance(variables, tuple) and len(variables) == 2):
                raise UserError(
                    f"{type(part).__name__}.init_variables must return a pair: (parameters, "
                    "state). Use None for one that the part does not have."
                )
            params, state = variables
            if params is not None:
                weights = weights._replace(params=weights.params | {part.owner: params})
            weights = part.with_own_state(weights, state)
        return self.normalizer.init(weights)

    def reward_bonus(self, weights: Weights, obs: Array) -> Any:
        """Sums the parts' bonuses for reaching `obs`, or returns None if no part gives one."""
        flat = obs.reshape(-1, *self.spec.obs_shape)
        bonuses = [p.reward_bonus(self, weights, flat) for p in self.hooks if p.gives_bonus]
        leading_axes = obs.shape[: -len(self.spec.obs_shape)]
        return jnp.reshape(sum(bonuses), leading_axes) if bonuses else None

    def _add_extra_losses(
        self, objective: Objective, current: TrainingPass, key: Array
    ) -> Objective:
        loss, metrics, weights, errors = objective
        for part in self.hooks:
            extra = part.extra_loss(self, current, part.own_key(key))
            if not isinstance(extra, ExtraLoss) or jnp.ndim(extra.loss):
                raise UserError(
                    f"{type(part).__name__}.extra_loss must return an ExtraLoss with a scalar "
                    "loss, such as ExtraLoss(current.batch.mean(losses))."
                )
            loss, metrics = loss + extra.loss, metrics | dict(extra.metrics)
            if extra.state is not None:
                weights = part.with_own_state(weights, jax.lax.stop_gradient(extra.state))
        return Objective(loss, metrics, weights, errors)

    def _after_update(self, state: Any, batch: Batch, key: Array, steps: Array) -> Any:
        for part in self.hooks:
            state = part.after_update(self, state, batch, part.own_key(key), steps)
        return state
