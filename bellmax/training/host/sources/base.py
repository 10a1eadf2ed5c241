"""The interface of the sources that give NumPy batches."""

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
      needs: the bytes that it will take, by flag.
      wants_errors: whether `learned` reads the updates' errors. It is known after `start`.
    """

    needs: dict[str, float]
    wants_errors = False

    @abc.abstractmethod
    def start(self) -> None:
        """Allocates what it needs."""

    @abc.abstractmethod
    def shapes(self, count: int) -> Any:
        """The shapes and types of a draw of `count` batches, or None if only a draw can tell."""

    @abc.abstractmethod
    def observations(self) -> np.ndarray:
        """A sample of those stored, [B, ...]."""

    @abc.abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Everything but the rows of `tables`."""

    @property
    def tables(self) -> dict[str, Any]:
        return {}

    @abc.abstractmethod
    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> None:
        """Undoes `snapshot`."""


class OnlineSource(HostSource):
    """A source that keeps an actor's steps until they are learned from.

    Attributes:
      frames: if they stay on the device, their store. The steps that are added and the batches that
        are drawn then hold ids for observations. `shapes` and checkpoints are the same either way.
      size_flag: the flag that sets how many steps are kept.
      wants_memory: whether the next `add` reads the actor's memory.
    """

    frames: FrameStore | None = None
    size_flag: str
    wants_memory = False

    @abc.abstractmethod
    def add(self, step: Transition, memory: Any, extras: Any) -> None:
        """Takes a step, the actor's memory from before it, and the agent's extras."""

    @abc.abstractmethod
    def truncate(self, which: np.ndarray) -> None:
        """Ends the current episodes of the environments marked in `which`, as a time limit does."""


def draw_shapes(learner: ReplayLearner, shape: tuple[int, ...], *, weighted: bool) -> Batch:
    """Returns the shapes and types of the learner's batches, with the leading axes `shape`."""
    window = Window.of(learner.window_options())
    shapes = batch_shapes(learner.spec, window, shape, learner.initial_extras(1))
    return shapes._replace(weight=shapes.reward if weighted else None)
