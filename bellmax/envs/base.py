"""`Envs`, the interface through which loops step a group of environments."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from bellmax.errors import describe, warn_of_skipped
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Transition

MetricsFn: TypeAlias = Callable[[Any, Mapping[str, Any]], Mapping[str, float]]
Snapshot: TypeAlias = Mapping[str, Any]  # Arrays and JSON values that describe one environment.


class Envs(abc.ABC):
    """A vector environment: E copies that step together and reset automatically.

    Get one from `make` or `Task.open`. As a context manager, it closes itself on exit. A subclass
    sets the attributes, and defines `step`, `snapshot`, `restore` and `close`.

    Attributes:
      spec: the observations and actions.
      num_envs: the number of copies, E.
      obs: the packed observations to act on, [E, ...]. Each step makes a new array, so an old one
        is safe to keep.
      mask: the legal actions at `obs`, [E, A], or None if the environment has no masks.
      steps_per_second: the frame rate for a video.
      steps_in_background: whether a step runs on other threads or processes as soon as it is sent.
    """

    spec: Spec
    num_envs: int
    obs: np.ndarray
    mask: np.ndarray | None = None
    steps_per_second: float = 15
    steps_in_background: bool = False

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> Transition:
        """Takes one action in each environment, and resets those whose episode ends.

        Afterwards `obs` holds what to act on next. Where an episode ended, that is the first
        observation of the new one, and the transition's `next_obs` is the last of the old one.

        Args:
          actions: integer indices from 0 to A - 1, as a NumPy array, [E].

        Returns:
          The step of each environment, with raw rewards.

        Raises:
          RunError: if an environment crashes or returns something invalid, such as NaN.
        """

    @abc.abstractmethod
    def snapshot(self) -> list[Snapshot]:
        """Returns, for each environment, what `restore` needs to recreate its current state.

        The environments themselves are not copied. A snapshot holds the actions to repeat,
        checksums of what they led to, and what the environment's `state_dict` gave, if it has one.
        """

    def first_snapshot(self) -> Snapshot:
        """Returns the snapshot of the first environment, from which an evaluation starts."""
        return self.groups[0][0].snapshot()[0]

    @abc.abstractmethod
    def restore(self, snapshots: Sequence[Snapshot]) -> np.ndarray:
        """Recreates the states of `snapshots` by repeating their resets and actions.

        This is exact for environments that were opened with the same seed, and that depend only on
        their seed and actions. Any other environment starts a new episode.

        Returns:
          Booleans, [E], true for each environment that had to start a new episode.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Closes the environments, and ends any worker processes."""

    def send(self, actions: np.ndarray) -> None:
        """Starts a step, which `receive` finishes. By default, `receive` does all the work."""
        self._sent = actions

    def receive(self) -> Transition:
        """Finishes the step that `send` started, and returns what `step` would."""
        return self.step(self._sent)

    @property
    def groups(self) -> "list[tuple[Envs, slice]]":
        """The groups that can step independently, each with its position among the E copies."""
        return [(self, slice(0, self.num_envs))]

    def retire(self, which: np.ndarray) -> None:  # noqa: B027
        """Allows the environments flagged in `which` [E] to stop stepping, to save time.

        They keep their rows in every array, but what `step` returns for them is meaningless.
        """

    def render(self) -> np.ndarray:
        """Returns an RGB image [H, W, 3] of the first environment. Open it with `render=True`.

        Raises:
          UserError: if the environment can neither render nor has an image in its observations.
        """
        raise NotImplementedError

    def action_name(self, index: int) -> str:
        """Returns a label for an action: its name for Atari, such as `FIRE`, or else its value."""
        return str(self.spec.action(int(index)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def abandoned(snapshot: Snapshot) -> Snapshot:
    """Returns a snapshot that matches no observation, so that `restore` starts a new episode."""
    return {**snapshot, "obs_crc": None}


def measure(metrics: MetricsFn, obs: object, info: Mapping[str, Any]) -> dict[str, float]:
    """Calls a user's metrics function, and leaves out whatever is not a finite number."""
    try:
        measured = {str(name): float(value) for name, value in metrics(obs, info).items()}
    except (Exception, SystemExit) as error:
        cause = f"it must map (obs, info) to a dict of numbers: {describe(error)}"
        warn_of_skipped("the steps at which the metrics function fails", cause)
        return {}
    for name in [name for name, value in measured.items() if not math.isfinite(value)]:
        warn_of_skipped(f"non-finite values of the metric {name!r}", str(measured.pop(name)))
    return measured
