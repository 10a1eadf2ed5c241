"""How the target network follows the online one."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax.settings import Part, setting


class TargetNetwork(Part):
    """A slower copy of the whole online network."""

    @abc.abstractmethod
    def follow(self, target: Any, online: Any, last_steps: Array, steps: Array) -> Any:
        """Moves the target network, just before an update.

        It is called on the parameters and, if there are any, again on the collections.

        Args:
          target: the target network's arrays.
          online: the online network's, in the same structure.
          last_steps: the run's step count at the update before.
          steps: its step count now.

        Returns:
          The target's new arrays.
        """


class Hard(TargetNetwork, name="hard"):
    """Copied whenever the step count crosses a multiple of the period."""

    period_steps: int = setting(500, "Steps between copies.", at_least=1, at_most=2**31 - 1)

    def follow(self, target: Any, online: Any, last_steps: Array, steps: Array) -> Any:
        due = steps // self.period_steps > last_steps // self.period_steps
        return jax.tree.map(lambda old, new: jnp.where(due, new, old), target, online)


class Polyak(TargetNetwork, name="polyak"):
    """A running average of the online network: `(1 - rate) * target + rate * online`."""

    rate: float = setting(0.005, "The online network's share, per update.", above=0, at_most=1)

    def follow(self, target: Any, online: Any, last_steps: Array, steps: Array) -> Any:
        return optax.incremental_update(online, target, self.rate)
