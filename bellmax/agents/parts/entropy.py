"""How the weight of a policy's entropy is set."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from bellmax.errors import UserError
from bellmax.settings import Part, Span, setting


class Entropy(Part):
    """The weight c of the entropy in the actor's objective."""

    weight: float = setting(0.01, "The entropy's weight, at the start.", at_least=0)

    def init(self) -> Any:
        """The arrays that `adapt` changes, if any."""
        return None

    def current(self, state: Any, steps: Array) -> Array:
        """The weight after `steps` steps of the run."""
        return jnp.asarray(self.weight)

    def adapt(self, state: Any, entropy: Array) -> Any:
        """The state after an update in which the policy had this mean entropy."""
        return state


class ConstantEntropy(Entropy, name="constant"):
    """The same weight throughout."""


class ScheduledEntropy(Entropy, name="scheduled"):
    """A straight line from one weight to another."""

    final_weight: float = setting(0.0, "The weight at the line's end, and after it.", at_least=0)
    decay_steps: Span = setting("100%", "The span of the line.", at_least=1)

    def current(self, state: Any, steps: Array) -> Array:
        share = jnp.minimum(steps / float(self.decay_steps), 1)
        return self.weight + share * (self.final_weight - self.weight)


class TunedEntropy(Entropy, name="tuned"):
    """Steers towards a target entropy, by Adam on c (H - target) in log c."""

    target: float = setting(0.3, "The entropy to keep, in nats; at most log(actions).", at_least=0)
    learning_rate: float = setting(0.02, "About the change of log c per update.", above=0)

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
        # A target that cannot be reached must not drive the weight to infinity or beyond return.
        return jnp.clip(log_weight + change, -16, 8), moments

    def _optimizer(self) -> optax.GradientTransformation:
        # A short memory of the gradient's size, which shrinks with c.
        return optax.adam(self.learning_rate, b1=0.5, b2=0.9, eps=1e-12)
