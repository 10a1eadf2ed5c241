"""Implements `--demos`: fills part of each batch from a data set, in any loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.agents import ReplayLearner
from bellmax.config import Config
from bellmax.datasets import Bridge, Dataset
from bellmax.errors import UserError
from bellmax.spaces.steps import AnyArray, Batch
from bellmax.training import extras
from bellmax.training.learning import Feedback, Source, require_built_in_replay

_CALIBRATION_STEPS = 1024


def own_batch_size(config: Config) -> int:
    """Returns how many steps of a batch are not demonstrations. Each kind has at least one."""
    if not config.demos:
        return config.batch_size
    demos = round(config.demo_share * config.batch_size)
    return config.batch_size - min(max(demos, 1), config.batch_size - 1)


class Demonstrations:
    """The data set of `--demos`, converted to the observations and actions of the run's task.

    Attributes:
      dataset: the data.
      batch_size: the number of demonstrated steps in each batch.
    """

    def __init__(self, learner: ReplayLearner, config: Config) -> None:
        assert config.demos
        require_built_in_replay(learner, "--demos", "Use --agent.replay=uniform or prioritized.")
        self.dataset, self._learner = Dataset(config.demos), learner
        self.batch_size = config.batch_size - own_batch_size(config)
        self._episodes, logged = self.dataset.episodes, self.dataset.spec
        try:
            self._bridge = Bridge(logged, learner.spec, config.demos, logged=True)
        except UserError as error:
            raise UserError(
                f"In --demos: {error} To train without them, use --demos=none."
            ) from None
        self._own_actions = self._match_actions(config.demos)
        if any(f.gaps for f in logged.fields) and not any(f.gaps for f in learner.spec.fields):
            raise UserError(
                f"{config.demos} has missing values, but this task has none. Fill them in."
            )
        if learner.initial_extras(1) is not None:
            columns = extras.of_episodes(learner, self._episodes, config.seed)
            self._episodes.arrays = {**self._episodes.arrays, "extras": columns}
        self._episodes = self._episodes.learnable()

    def _match_actions(self, name: str) -> np.ndarray | None:
        """Maps the data's action indices to the task's. Returns None if there are too many."""
        logged, indices = self.dataset.spec, self._bridge.actions
        if not len(indices):
            return None
        own = np.full(logged.num_actions, -1, np.int32)
        own[indices[indices >= 0]] = np.flatnonzero(indices >= 0)
        for index in np.unique(self._episodes.arrays["action"]).tolist():
            if own[index] < 0:
                raise UserError(
                    f"{name} takes the action {logged.action(index)!r}, which this task lacks. "
                    "Give demonstrations of the same task."
                )
        return own

    def draw(self, rng: np.random.Generator, count: int | None) -> Batch:
        """Samples `count` batches uniformly, [count, B, ...]."""
        assert count
        return self.windows(rng.integers(len(self.dataset), size=(count, self.batch_size)))

    def observations(self) -> np.ndarray:
        """Returns a sample for the normalization, which must also cover the expert's states."""
        rows = self._episodes.locate(self._episodes.sample(_CALIBRATION_STEPS)).row
        return self._bridge.obs(self._episodes.obs(rows))

    def windows(self, indices: np.ndarray) -> Batch:
        """Returns the batch of the steps at `indices`."""
        batch = self._episodes.windows(indices, **self._learner.window_options())
        steps = batch.sequence
        if steps is not None:
            steps = steps._replace(
                obs=self._obs(steps.obs),
                action=self._actions(steps.action),
                mask=self._masks(steps.mask, steps.obs.shape[: indices.ndim + 1]),
            )
        return batch._replace(
            obs=self._obs(batch.obs),
            action=self._actions(batch.action),
            next_obs=self._obs(batch.next_obs),
            mask=self._masks(batch.mask, indices.shape),
            next_mask=self._masks(batch.next_mask, indices.shape),
            sequence=steps,
        )

    def _obs(self, obs: np.ndarray) -> np.ndarray:
        shape = self.dataset.spec.obs_shape
        converted = self._bridge.obs(obs.reshape(-1, *shape))
        return converted.reshape(*obs.shape[: -len(shape)], *self._learner.spec.obs_shape)

    def _actions(self, actions: np.ndarray) -> np.ndarray:
        return actions if self._own_actions is None else self._own_actions[actions]

    def _masks(self, masks: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
        spec = self._learner.spec
        if not spec.masked:
            return None
        if masks is None:
            return np.ones((*shape, sum(spec.choices)), bool)
        converted = self._bridge.mask(masks.reshape(-1, masks.shape[-1]))
        return np.reshape(np.asarray(converted), (*shape, -1))


def draw_on_device(windows: Batch, size: int, key: jax.Array) -> Batch:
    """Under `jit`, samples `size` steps from `windows`, which holds all demonstrations."""
    indices = jax.random.randint(jax.random.fold_in(key, 1), (size,), 0, len(windows.action))
    return jax.tree.map(lambda column: column[indices], windows)


class MixedSource(Source):
    """Appends the steps of `draw_demos` to each batch of `own`."""

    def __init__(self, own: Source, draw_demos: Callable[[Any, int | None], Batch]) -> None:
        self._own, self._draw_demos = own, draw_demos

    def draw(self, random: Any, steps: AnyArray, count: int | None) -> tuple[Batch, AnyArray]:
        batch, slots = self._own.draw(random, steps, count)
        return mix(batch, self._draw_demos(random, count), np if count else jnp), slots

    def learned(self, feedback: Feedback) -> None:
        if feedback.errors is not None:
            feedback = feedback._replace(errors=feedback.errors[..., : feedback.slots.shape[-1]])
        self._own.learned(feedback)


def mix(own: Batch, demos: Batch, xp: Any = jnp) -> Batch:
    """Concatenates two batches. Demonstrations get the mean importance weight of `own`."""
    if own.weight is not None:
        mean = own.weight.mean(axis=-1, keepdims=True)
        demos = demos._replace(weight=xp.broadcast_to(mean, demos.action.shape))
    own = own._replace(is_demo=xp.zeros(own.action.shape, bool))
    demos = demos._replace(is_demo=xp.ones(demos.action.shape, bool))

    def join(first: AnyArray, second: AnyArray) -> AnyArray:
        return xp.concatenate([first, second.astype(first.dtype)], axis=own.action.ndim - 1)

    return jax.tree.map(join, own, demos)
