"""The weight of an actor-critic's entropy bonus: constant, scheduled or tuned."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from bellmax.errors import UserError
from bellmax.settings import Part, Span, setting


class Entropy(Part):
    """The weight c of the entropy bonus in the actor's objective.

    The actor maximises its policy objective plus `c * H`, where H is the policy's entropy. A
    subclass overrides `current`, and also `init` and `adapt` if it keeps a state. `current` and
    `adapt` run under `jit`.
    """

    weight: float = setting(0.01, "The entropy coefficient, or its initial value.", at_least=0)

    def init(self) -> Any:
        """Returns the initial state: any tree of arrays, or None if the weight needs no state."""
        return None

    def current(self, state: Any, steps: Array) -> Array:
        """Returns the weight c, a scalar, for the update at the run's step count `steps`."""
        return jnp.asarray(self.weight)

    def adapt(self, state: Any, entropy: Array) -> Any:
        """Returns the next state, of the same structure and shapes. It is called once per rollout.

        `entropy` is the policy's mean entropy during the update, in nats.
        """
        return state


class ConstantEntropy(Entropy, name="constant"):
    """The same weight throughout."""


class ScheduledEntropy(Entropy, name="scheduled"):
    """A weight that moves linearly from `weight` to `final_weight`, and then stays there."""

    final_weight: float = setting(0.0, "The final entropy coefficient.", at_least=0)
    decay_steps: Span = setting("100%", "The number of steps to reach final_weight.", at_least=1)

    def current(self, state: Any, steps: Array) -> Array:
        progress = jnp.minimum(steps / float(self.decay_steps), 1)
        return self.weight + progress * (self.final_weight - self.weight)


class TunedEntropy(Entropy, name="tuned"):
    """A weight that is tuned to keep the policy's entropy near a target.

    After each update, Adam takes one step in `log(c)` on the loss `c * (H - target)`. So c rises
    while the entropy H is below the target, and falls while it is above. `log(c)` is kept from -16
    to 8.
    """

    target: float = setting(0.3, "The target entropy in nats, at most log(actions).", at_least=0)
    learning_rate: float = setting(
        0.02, "The learning rate of the log of the coefficient.", above=0
    )

    def check(self) -> None:
        if not self.weight:
            raise UserError("A tuned weight cannot start at 0. Raise --agent.entropy.weight.")

    def init(self) -> Any:
        log_weight = jnp.log(jnp.float32(self.weight))
        return log_weight, self._optimizer().init(log_weight)

    def current(self, state: Any, steps: Array) -> Array:
        return jnp.exp(state[0])

    def adapt(self, state: Any, entropy: Array) -> Any:
        log_weight, moments = state
        gradient = jnp.exp(log_weight) * (entropy - self.target)
        change, moments = self._optimizer().update(gradient, moments)
        # If the target is out of reach, the weight must neither overflow nor vanish for good.
        return jnp.clip(log_weight + change, -16, 8), moments

    def _optimizer(self) -> optax.GradientTransformation:
        # The gradient shrinks with c, so Adam's averages must forget quickly and eps be tiny.
        return optax.adam(self.learning_rate, b1=0.5, b2=0.9, eps=1e-12)
