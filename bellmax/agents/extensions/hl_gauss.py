"""The HL-Gauss head: `--agent.head=hl_gauss`."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from bellmax import losses
from bellmax.agents import Categorical, Evaluate, Head, Target
from bellmax.settings import setting


class HLGauss(Categorical, name="hl_gauss"):
    """Learns the expected return by classification (Farebrother et al., 2024).

    The usual scalar TD target is smoothed into a Gaussian histogram over bins that are centred on
    the atoms, and the loss is the cross-entropy (https://arxiv.org/abs/2403.03950). The histogram
    is not the return's distribution, so it has no quantiles and takes no risk measure.
    """

    distributional = False

    smoothing: float = setting(0.75, "The Gaussian's standard deviation, in bin widths.", above=0)

    def distribution(self, target: Target) -> tuple[Array, Array]:
        """The scalar target, [B, 1], which is certain."""
        returns = target._replace(outputs=self.mean(target.outputs)[..., None]).outcomes()
        return returns, jnp.ones_like(returns)

    def probabilities(self, target: Target) -> Array:
        """The Gaussian's mass in each bin, [B, N]. A target beyond the atoms is clipped."""
        width = (self.high - self.low) / (self.num_atoms - 1)
        edges = jnp.append(self.support - width / 2, self.high + width / 2)
        center = self.distribution(target)[0].clip(self.low, self.high)
        mass = jnp.diff(ndtr((edges - center) / (self.smoothing * width)))
        return mass / mass.sum(axis=-1, keepdims=True)

    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        td_error = self.distribution(target)[0][:, 0] - self.mean(prediction)
        return losses.cross_entropy(prediction, self.probabilities(target)), td_error

    def quantiles(self, evaluate: Evaluate, levels: Array) -> Array:
        return Head.quantiles(self, evaluate, levels)  # It refuses.
