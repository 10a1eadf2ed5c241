"""Penalties on the online network's action values."""

import abc

from jax import Array

from bellmax import losses
from bellmax.settings import Part, setting


class Regularizer(Part):
    """A penalty on the online network's action values.

    `alpha * penalty` is added to each step's loss, before the importance weights. It does not
    affect the replay priorities. A subclass defines `penalty`.
    """

    alpha: float = setting(
        1.0,
        "The penalty's weight. A quantile loss sums over its N quantiles, so scale it with N.",
        at_least=0,
        reward_power=0,  # It depends on the head, so the update converts the penalty instead.
    )

    @abc.abstractmethod
    def penalty(self, q: Array, action: Array, mask: Array | None) -> Array:
        """Computes the penalty of each step in a batch, before it is multiplied by `alpha`.

        Args:
          q: the online network's expected returns, without any risk distortion, [B, A].
          action: the actions taken in the data, [B].
          mask: legal actions, [B, A], or None if all are.

        Returns:
          The penalty, [B].
        """


class Conservative(Regularizer, name="cql"):
    """The CQL penalty, which lowers the values of actions that the data lacks.

    It is `logsumexp(q) - q[action]`, over the legal actions (Kumar et al., 2020,
    https://arxiv.org/abs/2006.04779). With a quantile head, a strong penalty falls mostly on the
    lowest quantiles, which distorts a risk measure. The head's `with_mean` keeps it off them.
    """

    def penalty(self, q: Array, action: Array, mask: Array | None) -> Array:
        return losses.cql_penalty(q, action, mask=mask)
