"""Penalties on the online network's action values."""

import abc

from jax import Array

from bellmax import losses
from bellmax.settings import Part, setting


class Regularizer(Part):
    """Adds `alpha * penalty` to each step's loss. It stays out of the priorities."""

    alpha: float = setting(
        1.0, "The penalty's weight. A quantile loss sums over N, so scale it with N.", at_least=0
    )

    @abc.abstractmethod
    def penalty(self, q: Array, action: Array, mask: Array | None) -> Array:
        """[B], from risk-neutral action values [B, A] and the data's actions [B]."""


class Conservative(Regularizer, name="cql"):
    """Lowers the values of actions that the data lacks (Kumar et al., 2020)."""

    def penalty(self, q: Array, action: Array, mask: Array | None) -> Array:
        return losses.cql_penalty(q, action, mask=mask)
