"""The learning step of every loop: draw a batch, update, and tell the source what was learned."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from bellmax.agents import Learner, ReplayLearner
from bellmax.errors import UserError
from bellmax.hardware import sharding
from bellmax.replay.sampling import is_built_in
from bellmax.spaces.steps import AnyArray
from bellmax.training import metrics


class Feedback(NamedTuple):
    """What updates tell their source: the errors at the `slots` of their batches, and a carry."""

    slots: AnyArray = None
    errors: AnyArray = None
    carry: Any = None


class Source(abc.ABC):
    """Where batches come from: a replay, a rollout or a data set, on the host or on the device.

    Attributes:
      batch_flag: the flag that sets the size of a batch, for messages about memory.
    """

    batch_flag = "--batch_size"

    @abc.abstractmethod
    def draw(self, random: Any, steps: AnyArray, count: int | None) -> tuple[Any, AnyArray]:
        """A batch, and the slots that it came from.

        Args:
          random: a NumPy generator on the host, and a key on the device.
          steps: the run's step count, for schedules.
          count: on the host, how many batches to stack on a first axis. None on the device.
        """

    @abc.abstractmethod
    def learned(self, feedback: Feedback) -> None:
        """Takes the result of the updates on an earlier draw."""


def learning_step(
    source: Source,
    update: Callable[[Any, AnyArray], Feedback],
    random: Any,
    steps: AnyArray,
    count: int | None = None,
) -> None:
    """Runs `update(batch, slots)` on a draw from `source`, and hands the feedback back."""
    batch, slots = source.draw(random, steps, count)
    source.learned(update(batch, slots))


def apply_update(
    learner: Learner,
    state: Any,
    sums: Array,
    batch: Any,
    key: Array,
    steps: Array,
    names: list[str],
) -> tuple[Any, Array, Feedback]:
    """Under `jit`: the state after one update, the metrics' sums with its own, and its feedback."""
    result = learner.update(state, sharding.split_batch(batch), key, steps)
    sums = metrics.add(sums, result.metrics, names)
    return result.state, sums, Feedback(errors=result.errors, carry=result.carry)


def owner_of_replay(learner: ReplayLearner) -> str | None:
    """The name of the user's part or agent that brings a replay of its own, if one does."""
    if not is_built_in(learner.sampling):
        return learner.sampling.choice_name
    if type(learner).make_replay is not ReplayLearner.make_replay:
        return learner.agent.choice_name
    return None


def require_built_in_replay(learner: ReplayLearner, flag: str, cure: str) -> None:
    """A loop with storage of its own, chosen by `flag`, must not ignore a user's replay."""
    if owner := owner_of_replay(learner):
        raise UserError(f"{owner} brings a replay of its own, which {flag} cannot use. {cure}")
