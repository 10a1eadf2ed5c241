"""What all built-in agents share: a network with an action layout, and parts that have hooks."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.base import Agent, Learner, Metrics
from bellmax.agents.branching import layouts
from bellmax.agents.hooks import Extension, ExtraLoss, Hooks, TrainingPass
from bellmax.agents.normalization import Normalizer
from bellmax.agents.parts.auxiliary import Auxiliary
from bellmax.agents.parts.novelty import Bonus
from bellmax.errors import UserError
from bellmax.networks.network import Weights
from bellmax.settings import setting
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Batch

MEMBERS = "members"  # The key under which an ensemble stacks its members' own variables.


class ComposedAgent(Agent):
    """An agent whose learner calls the `Hooks` of its parts."""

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
        "about this distance of 0. Atoms, thresholds and temperatures then refer to the scaled "
        "rewards. none turns it off.",
        above=0,
        role="network",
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
    novelty: Bonus | None = setting(None, "An exploration bonus for reaching novel observations.")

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
    """

    agent: ComposedAgent

    def __init__(self, agent: ComposedAgent, spec: Spec, *, needs_list: bool = False) -> None:
        self.agent, self.spec = agent, spec
        self.hooks = agent.parts_with_hooks()
        self.normalizer, branching = Normalizer(spec), False
        if isinstance(agent, RewardAgent):
            follows_inputs, branching = agent.normalize and agent.renormalize, agent.branching
            self.normalizer = Normalizer(spec, agent.normalize_returns, follows_inputs)
        self.layout, self.policy_layout = layouts(spec, branching=branching, needs_list=needs_list)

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
