"""Risk distortions: how a return distribution is turned into an action's score."""

import abc
from typing import TYPE_CHECKING, ClassVar

from jax import Array

from bellmax import losses
from bellmax.errors import UserError
from bellmax.settings import Part, setting

if TYPE_CHECKING:
    from bellmax.agents.parts.heads import Evaluate, Head


class Risk(Part):
    """A risk distortion, which turns a return distribution into an action's score.

    The score is the mean of the return quantiles at the levels `distort(tau)`, for uniform tau
    (Dabney et al., 2018, https://arxiv.org/abs/1806.06923). Lowering the levels is risk-averse, and
    raising them is risk-seeking. Any distortion but `Neutral` needs a distributional head. A
    subclass defines `distort`.

    Attributes:
      has_own_scores: whether `action_scores` is called in place of the head's `scores`.
    """

    has_own_scores: ClassVar[bool] = False

    @abc.abstractmethod
    def distort(self, tau: Array) -> Array:
        """Maps uniform quantile levels, of any shape, to those that score an action.

        The map must be elementwise and increasing, from [0, 1] into [0, 1].
        """

    def action_scores(self, head: "Head", evaluate: "Evaluate") -> Array:
        """Scores each action, [B, A], from the network's outputs."""
        raise NotImplementedError

    @property
    def is_neutral(self) -> bool:
        """Whether this is `Neutral`. No other distortion counts, whatever its settings."""
        return isinstance(self, Neutral)


class Neutral(Risk, name="neutral"):
    """No distortion: an action's score is its expected return."""

    def distort(self, tau: Array) -> Array:
        return tau


class CVaR(Risk, name="cvar"):
    """Conditional value at risk: the mean of the worst outcomes.

    The score is the mean of the quantiles between the levels `low` and `level`; see `losses.cvar`.
    Choosing by CVaR at each step does not in general maximise the CVaR of the whole return, which
    `StaticCVaR` does.
    """

    level: float = setting(
        0.25, "The CVaR level: the worst fraction that counts.", above=0, at_most=1
    )
    low: float = setting(0.0, "Ignore the outcomes below this quantile level.", at_least=0, below=1)

    def check(self) -> None:
        if self.low >= self.level:
            raise UserError("--agent.risk.low must be below --agent.risk.level.")

    def distort(self, tau: Array) -> Array:
        return losses.cvar(tau, self.level, low=self.low)


class Wang(Risk, name="wang"):
    """Wang's distortion, which shifts the levels on the normal scale.

    The map is `Phi(Phi^-1(tau) + eta)`, with Phi the standard normal CDF (Wang, 2000). Unlike CVaR,
    it gives every outcome some weight.
    """

    eta: float = setting(-0.75, "Risk-averse below 0, and risk-seeking above.")

    def distort(self, tau: Array) -> Array:
        return losses.wang(tau, self.eta)


class CPW(Risk, name="cpw"):
    """The probability weighting of cumulative prospect theory.

    The map is `tau^eta / (tau^eta + (1 - tau)^eta)^(1 / eta)` (Tversky and Kahneman, 1992). At the
    default `eta` it raises low levels and lowers high ones, so it is neither purely risk-averse nor
    purely risk-seeking.
    """

    # Below 0.28 the map is no longer monotonic.
    eta: float = setting(
        0.71,
        "The curvature. 1 is risk-neutral, and 0.71 matches human choices.",
        at_least=0.28,
        at_most=10,
    )

    def distort(self, tau: Array) -> Array:
        return losses.cpw(tau, self.eta)


class Pow(Risk, name="pow"):
    """A power-law distortion of the levels.

    The map is `tau^(1 / (1 + eta))` for `eta >= 0`, and `1 - (1 - tau)^(1 / (1 - eta))` below
    (Dabney et al., 2018, https://arxiv.org/abs/1806.06923).
    """

    eta: float = setting(-2.0, "Risk-averse below 0, and risk-seeking above.")

    def distort(self, tau: Array) -> Array:
        return losses.power(tau, self.eta)
