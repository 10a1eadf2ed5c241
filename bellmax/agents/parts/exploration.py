"""Action rules and epsilon schedules. Schedules work on NumPy and JAX arrays alike."""

import abc
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.errors import UserError
from bellmax.settings import Part, Span, setting
from bellmax.structs import AnyArray


class Schedule(Part):
    """How epsilon falls."""

    @abc.abstractmethod
    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        """Each worker's epsilon, which the caller keeps from falling below `floor` [E].

        `steps` counts from the end of the warm-up; both counts are over all workers.
        """


class _Falling(Schedule):
    start: float = setting(1.0, "The first epsilon.", at_least=0, at_most=1)


class Linear(_Falling, name="linear"):
    """A straight line to the floor, in steps after the warm-up."""

    decay_steps: Span = setting("20%", "The span of the fall.", at_least=1)

    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        return _line(self.start, floor, steps / float(self.decay_steps))


class LinearInEpisodes(_Falling, name="linear_episodes"):
    """A straight line to the floor, in episodes."""

    decay_episodes: int = setting(200, "Episodes until the floor is reached.", at_least=1)

    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        return _line(self.start, floor, episodes / self.decay_episodes)


class Exponential(_Falling, name="exponential"):
    """Halves at a fixed interval of steps after the warm-up."""

    half_life_steps: Span = setting("5%", "The span in which epsilon halves.", at_least=1)

    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        return self.start * 0.5 ** (steps / float(self.half_life_steps))


class Reciprocal(_Falling, name="reciprocal"):
    """start / (1 + rate * episodes)."""

    rate: float = setting(0.1, "The weight of an episode.", above=0)

    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        return self.start / (1 + self.rate * episodes)


class Constant(Schedule, name="constant"):
    """The floor, from the first step."""

    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        return floor


def _line(start: float, end: AnyArray, share: AnyArray) -> AnyArray:
    left = (1 - share) * (share < 1)
    return end * (1 - left) + start * left


class ActionRule(Part):
    """How actions are chosen in training."""

    def choose(self, scores: Array, key: Array) -> Array:
        """Indices [E] from `scores` [E, A], which are minus infinity for illegal actions."""
        best = scores == scores.max(axis=-1, keepdims=True)
        return jnp.where(best, jax.random.uniform(key, scores.shape), -1).argmax(axis=-1)

    @property
    def is_greedy(self) -> bool:
        """Whether `choose` takes the best action."""
        return type(self).choose is ActionRule.choose

    def floors(self, num_envs: int, rng: np.random.Generator) -> np.ndarray:
        """Each worker's lowest epsilon."""
        return np.zeros(num_envs)

    def epsilon(self, floors: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        """Each worker's chance of a uniformly random legal action in place of the chosen one."""
        return floors


class EpsilonGreedy(ActionRule, name="epsilon_greedy"):
    """The best action, or with chance epsilon a random one."""

    schedule: Schedule = setting(Linear(), "How epsilon falls to the floor.")
    floor: float | tuple[float, ...] | Literal["sampled"] = setting(
        0.05,
        "The lowest epsilon: one number, a list with one per environment, or sampled, which gives "
        "each 0.1, 0.01 or 0.5 with chance 0.4, 0.3, 0.3 (Mnih et al., 2016).",
        at_least=0,
        at_most=1,
    )

    def floors(self, num_envs: int, rng: np.random.Generator) -> np.ndarray:
        if self.floor == "sampled":
            return rng.choice([0.1, 0.01, 0.5], num_envs, p=[0.4, 0.3, 0.3])
        if isinstance(self.floor, tuple) and len(self.floor) != num_envs:
            raise UserError(
                f"--agent.explore.floor lists {len(self.floor)} values for --num_envs={num_envs}. "
                "Give one for each environment, or a single number."
            )
        return np.full(num_envs, self.floor)

    def epsilon(self, floors: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        xp = np if isinstance(floors, np.ndarray) else jnp
        return xp.maximum(floors, self.schedule.epsilon(floors, steps, episodes))


class AlwaysGreedy(ActionRule, name="greedy"):
    """The best action. Ties break at random."""


class Boltzmann(ActionRule, name="boltzmann"):
    """Draws from softmax(scores / temperature)."""

    temperature: float = setting(1.0, "In units of reward; lower is greedier.", above=0)

    def choose(self, scores: Array, key: Array) -> Array:
        return jax.random.categorical(key, scores / self.temperature)
