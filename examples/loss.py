"""A new quantile loss: bellmax train --agent=iqn --agent.loss=examples.loss:log_cosh ..."""

import jax.numpy as jnp


def log_cosh(prediction, target, levels, *, width: float = 0.5):
    """Quantile regression with log-cosh in place of Huber. It is smooth everywhere."""
    error = target[:, None, :] - prediction[:, :, None]  # [batch, quantiles, targets]
    weight = jnp.abs(levels[:, :, None] - (error < 0))
    size = width * (jnp.logaddexp(error / width, -error / width) - jnp.log(2))
    return (weight * size).mean(axis=2).sum(axis=1)
