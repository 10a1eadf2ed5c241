"""The settings of a replay."""

from typing import Any, ClassVar

from bellmax.replay.prioritized import PrioritizedReplay
from bellmax.replay.ring import Replay
from bellmax.settings import Part, Span, setting
from bellmax.spec import Spec
from bellmax.structs import AnyArray


class Sampling(Part):
    """How much experience is kept, and how batches are drawn from it."""

    replay_class: ClassVar[type[Replay]] = Replay

    capacity_steps: int = setting(100_000, "Steps kept, over all environments.", at_least=1)

    def build(self, spec: Spec, **options: Any) -> Replay:
        """An empty replay. `options` are those of `Replay`."""
        return self.replay_class(spec, self.capacity_steps, **options)

    def sample_options(self, steps: AnyArray) -> dict[str, Any]:
        """The scheduled arguments of the replay's `sample` after `steps` steps."""
        return {}


class Uniform(Sampling, name="uniform"):
    """Every stored step is equally likely."""


class Prioritized(Sampling, name="prioritized"):
    """Steps are drawn by their last error, and importance weights undo the bias."""

    replay_class = PrioritizedReplay

    alpha: float = setting(0.6, "Exponent of the priorities; 0 is uniform.", at_least=0, at_most=4)
    eps: float = setting(1e-3, "Added to each error, so no step is left out.", above=0)
    beta: float = setting(0.4, "Exponent of the importance weights.", at_least=0, at_most=1)
    beta_steps: Span | None = setting(
        "100%", "Beta rises to 1 over this span; none keeps it fixed.", at_least=1
    )

    def build(self, spec: Spec, **options: Any) -> Replay:
        return super().build(spec, alpha=self.alpha, eps=self.eps, **options)

    def sample_options(self, steps: AnyArray) -> dict[str, Any]:
        share = 0 if self.beta_steps is None else steps / int(self.beta_steps)
        return {"beta": 1 - (1 - self.beta) * (1 - share) * (share < 1)}
