"""What every group of environments offers."""

import abc
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from bellmax.errors import RunError, describe
from bellmax.spec import Spec
from bellmax.structs import Transition

MetricsFn: TypeAlias = Callable[[Any, Mapping[str, Any]], Mapping[str, float]]


class Envs(abc.ABC):
    """E environments that step together and reset themselves.

    Attributes:
      spec: their observations and actions.
      num_envs: E.
      obs: the packed observations to act on, [E, ...]. Replaced by each step, never overwritten.
      mask: the legal actions there, [E, A], or None.
      steps_per_second: the pace of a video.
    """

    spec: Spec
    num_envs: int
    obs: np.ndarray
    mask: np.ndarray | None = None
    steps_per_second: float = 15

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> Transition:
        """Takes one action index in each environment."""

    @abc.abstractmethod
    def snapshot(self) -> list[dict[str, Any]]:
        """For each environment, the seed and the actions that led to its present state."""

    @abc.abstractmethod
    def restore(self, snapshots: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """Replays a snapshot. Marks those, [E], that came out differently and began anew."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the environments, and ends any processes."""

    def picture(self) -> np.ndarray:
        """The first environment as [H, W, 3] bytes, if it was opened to be rendered."""
        raise NotImplementedError

    def action_name(self, index: int) -> str:
        return str(self.spec.action(int(index)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def share_of(num_envs: int, number: int, count: int) -> range:
    """The environments of one among `count` owners."""
    return range(number * num_envs // count, (number + 1) * num_envs // count)


def join_steps(parts: Sequence[Sequence[Any]], obs: np.ndarray) -> Transition:
    """The owners' steps as one. They leave out `obs`, which the caller has."""
    *columns, metrics = zip(*parts, strict=True)
    joined: list[Any] = [None if c[0] is None else np.concatenate(c) for c in columns]
    return Transition(*joined)._replace(obs=obs, metrics=[m for part in metrics for m in part])


def derive_seed(*parts: int | str) -> int:
    """A 31-bit seed from a hash, so that neighbouring runs and environments share no stream."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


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
