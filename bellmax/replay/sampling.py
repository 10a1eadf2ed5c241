"""The settings of a replay buffer."""

from typing import Any, ClassVar

from bellmax.replay.priorities import Priorities
from bellmax.replay.prioritized import PrioritizedReplay
from bellmax.replay.ring import Replay
from bellmax.settings import Part, Span, setting
from bellmax.spaces import limits
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray


class Sampling(Part):
    """The size of the replay buffer, and how batches are sampled from it.

    For a replay buffer of your own, subclass this and set `replay_class` or override `build`. Only
    the host loop can run such a buffer, and the other loops refuse it.
    """

    replay_class: ClassVar[type[Replay]] = Replay

    capacity_steps: int = setting(
        100_000,
        "The replay buffer's size, over all environments.",
        at_least=1,
        at_most=limits.MOST_STORED_STEPS,
    )

    def build(self, spec: Spec, **options: Any) -> Replay:
        """Makes an empty replay buffer.

        Args:
          spec: the task.
          **options: the keyword arguments of `Replay` that the agent and the loop have chosen.

        Returns:
          The buffer. If it has `update_priorities`, the loop calls that with each update's errors.
        """
        return self.replay_class(spec, self.capacity_steps, **options)

    def sample_options(self, steps: AnyArray) -> dict[str, Any]:
        """Returns the keyword arguments for the buffer's `sample`, after `steps` steps."""
        return {}


class Uniform(Sampling, name="uniform"):
    """A replay buffer in which every stored step is equally likely to be sampled."""


class Prioritized(Sampling, name="prioritized"):
    """Prioritized experience replay (Schaul et al., 2016, https://arxiv.org/abs/1511.05952).

    Step i is sampled with a probability P_i that is proportional to `(|error| + eps) ** alpha`. To
    correct the bias, its loss is weighted by `(n P_i) ** -beta`, divided by the batch's largest
    weight. New steps get the largest priority so far.
    """

    replay_class = PrioritizedReplay

    alpha: float = setting(0.6, "Exponent of the priorities; 0 is uniform.", at_least=0, at_most=4)
    eps: float = setting(1e-3, "Added to each error, so every step can be sampled.", above=0)
    max_error: float | None = setting(None, "Errors are clipped to this.", above=0)
    uniform_share: float = setting(
        0.0, "The fraction of the samples that ignores the priorities.", at_least=0, at_most=1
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
        progress = 0 if self.beta_steps is None else steps / float(self.beta_steps)
        # The last factor caps beta at 1, for Python numbers and traced JAX arrays alike.
        return {"beta": 1 - (1 - self.beta) * (1 - progress) * (progress < 1)}


def is_built_in(sampling: Sampling) -> bool:
    """Checks whether `sampling` builds one of Bellmax's buffers, which every loop can run."""
    base = Prioritized if isinstance(sampling, Prioritized) else Uniform
    return sampling.replay_class is base.replay_class and type(sampling).build is base.build


def priorities_of(sampling: Sampling) -> Priorities | None:
    """Returns the priority rule of a built-in `sampling`, or None if it is uniform."""
    return sampling.priorities if isinstance(sampling, Prioritized) else None
