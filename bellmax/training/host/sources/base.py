"""The interface of the sources that return NumPy batches."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.agents import ReplayLearner
from bellmax.replay.device import batch_shapes
from bellmax.replay.frames import FrameStore
from bellmax.replay.windows import Window
from bellmax.spaces.steps import Batch, Transition
from bellmax.training.learning import Source


class HostSource(Source):
    """A source of NumPy batches.

    Attributes:
      needs: the bytes of memory that it takes, by the flag that sets them.
      wants_errors: whether `learned` reads the updates' errors.
    """

    needs: dict[str, float]
    wants_errors = False

    @abc.abstractmethod
    def shapes(self, count: int) -> Any:
        """Returns the shapes and types of `count` batches, or None if they are not known yet."""

    @abc.abstractmethod
    def observations(self) -> np.ndarray:
        """Returns a sample of the stored observations, [B, ...]."""

    @abc.abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Returns what a checkpoint needs, apart from the rows of `tables`."""

    @property
    def tables(self) -> dict[str, Any]:
        return {}

    @abc.abstractmethod
    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> None:
        """Undoes `snapshot`."""


class OnlineSource(HostSource):
    """A source that stores the actors' steps.

    Attributes:
      frames: the store of frames that stay on the device, or None. With one, steps and batches hold
        frame ids in place of observations. `shapes` and checkpoints are the same either way.
      size_flag: the flag that sets how many steps are stored.
    """

    frames: FrameStore | None = None
    size_flag: str

    @abc.abstractmethod
    def add(self, step: Transition, actor_states: list[Any], extras: Any = None) -> None:
        """Stores a step and its extras. `actor_states` has each group's state before the step."""

    @abc.abstractmethod
    def truncate(self, which: np.ndarray) -> None:
        """Ends the current episodes of the environments marked in `which`, as a time limit does."""


def draw_shapes(learner: ReplayLearner, shape: tuple[int, ...], *, weighted: bool) -> Batch:
    """Returns the shapes and types of the learner's batches, with the leading axes `shape`."""
    window = Window.of(learner.window_options())
    shapes = batch_shapes(learner.spec, window, shape, learner.initial_extras(1))
    return shapes._replace(weight=shapes.reward if weighted else None)
