"""Attitudes to risk: which quantile levels score an action."""

import abc

from jax import Array

from bellmax import losses
from bellmax.errors import UserError
from bellmax.settings import Part, setting


class Risk(Part):
    """An action's score is the mean of its return quantiles at the levels `distort(uniform)`."""

    @abc.abstractmethod
    def distort(self, tau: Array) -> Array:
        """A rising map from [0, 1] into [0, 1]."""

    @property
    def is_neutral(self) -> bool:
        return isinstance(self, Neutral)


class Neutral(Risk, name="neutral"):
    """The expected return."""

    def distort(self, tau: Array) -> Array:
        return tau


class CVaR(Risk, name="cvar"):
    """The mean of the worst outcomes, or of any interval of levels."""

    level: float = setting(0.25, "Outcomes above this level are ignored.", above=0, at_most=1)
    low: float = setting(0.0, "Outcomes below this level are ignored.", at_least=0, below=1)

    def check(self) -> None:
        if self.low >= self.level:
            raise UserError("--agent.risk.low must be below --agent.risk.level.")

    def distort(self, tau: Array) -> Array:
        return losses.cvar(tau, self.level, low=self.low)


class Wang(Risk, name="wang"):
    """Shifts the levels on the normal scale."""

    eta: float = setting(-0.75, "Averse below 0, seeking above.")

    def distort(self, tau: Array) -> Array:
        return losses.wang(tau, self.eta)


class CPW(Risk, name="cpw"):
    """The probability weighting of cumulative prospect theory."""

    # Below 0.28 the map no longer rises.
    eta: float = setting(0.71, "1 is neutral; 0.71 fits people.", at_least=0.28, at_most=10)

    def distort(self, tau: Array) -> Array:
        return losses.cpw(tau, self.eta)


class Pow(Risk, name="pow"):
    """A power of the level."""

    eta: float = setting(-2.0, "Averse below 0, seeking above.")

    def distort(self, tau: Array) -> Array:
        return losses.power(tau, self.eta)
