"""The settings of a replay."""

from typing import Any, ClassVar

from bellmax.replay.priorities import Priorities
from bellmax.replay.prioritized import PrioritizedReplay
from bellmax.replay.ring import Replay
from bellmax.settings import Part, Span, setting
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray


class Sampling(Part):
    """How much experience is kept, and how batches are drawn from it.

    A subclass brings a replay of its own as `replay_class`, or builds one in `build`. Such a
    replay is Python code, and so runs in the host loop alone; the other loops refuse it.
    """

    replay_class: ClassVar[type[Replay]] = Replay

    capacity_steps: int = setting(
        100_000, "Steps kept, over all environments.", at_least=1, at_most=2**40
    )

    def build(self, spec: Spec, **options: Any) -> Replay:
        """Makes an empty replay.

        Args:
          spec: the task.
          **options: the keyword arguments of `Replay` that the agent and the loop have chosen.

        Returns:
          The replay. If it has `update_priorities`, that is given each update's errors.
        """
        return self.replay_class(spec, self.capacity_steps, **options)

    def sample_options(self, steps: AnyArray) -> dict[str, Any]:
        """The scheduled arguments of the replay's `sample` after `steps` steps."""
        return {}


class Uniform(Sampling, name="uniform"):
    """Every stored step is equally likely."""


class Prioritized(Sampling, name="prioritized"):
    """Steps are drawn by their last error, and importance weights undo the bias.

    Step i is drawn with chance P_i in proportion to `(|error| + eps) ** alpha`, and its loss is
    weighted by `(n P_i) ** -beta` over the batch's largest weight (Schaul et al., 2016,
    https://arxiv.org/abs/1511.05952). New steps enter at the largest priority so far.
    """

    replay_class = PrioritizedReplay

    alpha: float = setting(0.6, "Exponent of the priorities; 0 is uniform.", at_least=0, at_most=4)
    eps: float = setting(1e-3, "Added to each error, so no step is left out.", above=0)
    max_error: float | None = setting(None, "Larger errors count as this one.", above=0)
    uniform_share: float = setting(
        0.0, "This share of the draws ignores the priorities.", at_least=0, at_most=1
    )
    beta: float = setting(0.4, "Exponent of the importance weights.", at_least=0, at_most=1)
    beta_steps: Span | None = setting(
        "100%", "Beta rises to 1 over this span; none keeps it fixed.", at_least=1
    )

    def build(self, spec: Spec, **options: Any) -> Replay:
        return super().build(spec, **self.priorities._asdict(), **options)

    @property
    def priorities(self) -> Priorities:
        """The rule that turns errors into priorities."""
        return Priorities(self.alpha, self.eps, self.max_error, self.uniform_share)

    def sample_options(self, steps: AnyArray) -> dict[str, Any]:
        share = 0 if self.beta_steps is None else steps / float(self.beta_steps)
        return {"beta": 1 - (1 - self.beta) * (1 - share) * (share < 1)}


def is_built_in(sampling: Sampling) -> bool:
    """Whether its settings say all that its replay does, so that any storage can do the same."""
    base = Prioritized if isinstance(sampling, Prioritized) else Uniform
    return sampling.replay_class is base.replay_class and type(sampling).build is base.build


def priorities_of(sampling: Sampling) -> Priorities | None:
    """Those of a built-in sampling, or None if it is uniform."""
    return sampling.priorities if isinstance(sampling, Prioritized) else None
