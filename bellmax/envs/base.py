"""The interface of a vector environment, and helpers that its implementations share."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from bellmax.errors import RunError, describe
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Transition

MetricsFn: TypeAlias = Callable[[Any, Mapping[str, Any]], Mapping[str, float]]


class Envs(abc.ABC):
    """A vector environment: E copies that step together and reset automatically.

    Get one from `make` or `Task.open`. As a context manager, it closes itself on exit.

    Attributes:
      spec: the observations and actions.
      num_envs: the number of copies, E.
      obs: the packed observations to act on, [E, ...]. Each step makes a new array, so an old one
        is safe to keep.
      mask: the legal actions at `obs`, [E, A], or None if the environment has no masks.
      steps_per_second: the frame rate for a video.
    """

    spec: Spec
    num_envs: int
    obs: np.ndarray
    mask: np.ndarray | None = None
    steps_per_second: float = 15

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
    def snapshot(self) -> list[dict[str, Any]]:
        """Records what `restore` needs to bring each environment back to its present state.

        The environments themselves are not copied. A record identifies the last seeded reset, and
        holds the actions since then and a checksum of the observation.

        Returns:
          One record for each environment.
        """

    @abc.abstractmethod
    def restore(self, snapshots: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """Returns to a snapshot by repeating its resets and replaying its actions.

        This is exact for environments that were opened with the same seed, and that depend only on
        their seed and actions. One whose replay turns out differently starts a new episode.

        Args:
          snapshots: the result of `snapshot`.

        Returns:
          Booleans, [E], true for each environment that had to start a new episode.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Closes the environments, and ends any worker processes."""

    def retire(self, which: np.ndarray) -> None:  # noqa: B027
        """Lets some environments rest from now on, as evaluation does once they have finished.

        They keep their places in every array, but what `step` gives for them means nothing. Atari
        games that were opened together go on being emulated.

        Args:
          which: booleans, [E].
        """

    def render(self) -> np.ndarray:
        """Renders the first environment. It must have been opened with `render=True`.

        Returns:
          An RGB image with values from 0 to 255, [H, W, 3].

        Raises:
          UserError: if the environment can neither render nor has an image in its observations.
        """
        raise NotImplementedError

    def action_name(self, index: int) -> str:
        """A label for an action.

        Args:
          index: the action's index, from 0 to A - 1.

        Returns:
          Its name for Atari, such as `FIRE`, and otherwise the environment's own action as text.
        """
        return str(self.spec.action(int(index)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BackgroundEnvs(Envs):
    """Environments on threads or processes of their own, which step while the caller works."""

    @abc.abstractmethod
    def send(self, actions: np.ndarray) -> None:
        """Begins a step. Call `receive` next."""

    @abc.abstractmethod
    def receive(self) -> Transition:
        """Waits for the step that `send` began."""

    def step(self, actions: np.ndarray) -> Transition:
        self.send(actions)
        return self.receive()


def share_of(num_envs: int, number: int, count: int) -> range:
    """The indices of the environments that worker `number` of `count` runs."""
    return range(number * num_envs // count, (number + 1) * num_envs // count)


def join_steps(parts: Sequence[Sequence[Any]], obs: np.ndarray) -> Transition:
    """Concatenates the workers' transitions, and fills in the `obs` that they leave out."""
    *columns, metrics = zip(*parts, strict=True)
    joined: list[Any] = [None if c[0] is None else np.concatenate(c) for c in columns]
    return Transition(*joined)._replace(obs=obs, metrics=[m for part in metrics for m in part])


def measure(metrics: MetricsFn, obs: Any, info: Mapping[str, Any]) -> dict[str, float]:
    """Calls a user's metrics function, and checks what it returns."""
    try:
        measured = {str(name): float(value) for name, value in metrics(obs, info).items()}
    except Exception as error:
        raise RunError(
            f"The metrics function must map (obs, info) to a dict of numbers ({describe(error)})."
        ) from error
    for name, value in measured.items():
        if not math.isfinite(value):
            raise RunError(f"The metrics function returned {value} for {name!r}.")
    return measured
