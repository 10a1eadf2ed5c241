"""`Source`, from which every loop samples its batches, and to which it returns their errors."""

import abc
from typing import Any, NamedTuple

from bellmax.agents import ReplayLearner
from bellmax.errors import UserError
from bellmax.replay.sampling import is_built_in
from bellmax.spaces.steps import AnyArray


class Feedback(NamedTuple):
    """The updates' errors at the `slots` of their batches, and a rollout's `Update.carry`."""

    slots: AnyArray = None
    errors: AnyArray = None
    carry: Any = None


class Source(abc.ABC):
    """A replay buffer, a rollout or a data set, on the host or on the device.

    Attributes:
      batch_flag: the flag that sets the size of a batch, for messages about memory.
    """

    batch_flag = "--batch_size"

    @abc.abstractmethod
    def draw(self, random: Any, steps: AnyArray, count: int | None) -> tuple[Any, AnyArray]:
        """Samples a batch, and returns it with the slots in which its steps are stored.

        Args:
          random: a NumPy generator on the host, and a key on the device.
          steps: the run's step count, for schedules.
          count: on the host, how many batches to stack on a first axis. None on the device.
        """

    @abc.abstractmethod
    def learned(self, feedback: Feedback) -> None:
        """Takes the result of the updates on earlier batches, for example to set priorities."""


def owner_of_replay(learner: ReplayLearner) -> str | None:
    """Returns the name of the user's part or agent that has a custom replay buffer, or None."""
    if not is_built_in(learner.sampling):
        return learner.sampling.choice_name
    if type(learner).make_replay is not ReplayLearner.make_replay:
        return learner.agent.choice_name
    return None


def require_built_in_replay(learner: ReplayLearner, flag: str, advice: str) -> None:
    """Refuses a custom replay buffer, which the storage that `flag` chooses would ignore."""
    if owner := owner_of_replay(learner):
        raise UserError(f"{owner} has a custom replay buffer, which {flag} cannot use. {advice}")
