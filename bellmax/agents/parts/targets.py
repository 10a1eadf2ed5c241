"""How the target network follows the online one."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax.settings import Part, setting
from bellmax.spaces import limits


class TargetNetwork(Part):
    """A slower copy of the whole online network."""

    @abc.abstractmethod
    def follow(self, target: Any, online: Any, last_steps: Array, steps: Array) -> Any:
        """Returns the `target` network's arrays, moved towards the `online` network's.

        It is called before each update on the parameters, and again on any other variables. `steps`
        is the run's step count now, and `last_steps` is its value at the previous update.
        """


class Hard(TargetNetwork, name="hard"):
    """Hard updates: a full copy whenever the step count crosses a multiple of the period."""

    period_steps: int = setting(
        500,
        "The number of steps between updates of the target network.",
        at_least=1,
        at_most=limits.LONGEST_PERIOD,
    )

    def follow(self, target: Any, online: Any, last_steps: Array, steps: Array) -> Any:
        due = steps // self.period_steps > last_steps // self.period_steps
        return jax.tree.map(lambda old, new: jnp.where(due, new, old), target, online)


class Polyak(TargetNetwork, name="polyak"):
    """A running average of the online network: `(1 - rate) * target + rate * online`."""

    rate: float = setting(0.005, "The Polyak averaging rate (tau), per update.", above=0, at_most=1)

    def follow(self, target: Any, online: Any, last_steps: Array, steps: Array) -> Any:
        return optax.incremental_update(online, target, self.rate)
