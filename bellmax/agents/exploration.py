"""Exploration: action rules and epsilon schedules.

Each of the E environments that collect experience has an epsilon of its own.
"""

import abc
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.errors import UserError
from bellmax.settings import Part, Span, setting
from bellmax.spaces.steps import AnyArray


class Schedule(Part):
    """How the epsilon of `EpsilonGreedy` changes over a run.

    A subclass defines `epsilon`. It gets NumPy arrays in the host loop and traced JAX arrays in the
    compiled loop, so it should use operations that work on both.
    """

    @abc.abstractmethod
    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        """Returns each environment's epsilon at a point in the run.

        Args:
          floor: each environment's lowest epsilon, [E]. The caller raises the result to it.
          steps: steps since the end of the warm-up, over all environments; 0 during the warm-up.
          episodes: episodes finished since the start of the run, over all environments.

        Returns:
          Epsilon, in a shape that broadcasts with `floor`.
        """


class _Falling(Schedule):
    start: float = setting(1.0, "The initial epsilon.", at_least=0, at_most=1)


class Linear(_Falling, name="linear"):
    """Epsilon falls linearly from `start` to the floor, over steps after the warm-up."""

    decay_steps: Span = setting(
        "20%", "The number of steps over which epsilon falls to its floor.", at_least=1
    )

    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        return _line(self.start, floor, steps / float(self.decay_steps))


class LinearInEpisodes(_Falling, name="linear_episodes"):
    """Epsilon falls linearly from `start` to the floor, over finished episodes.

    Episodes are counted over all environments, including those of the warm-up.
    """

    decay_episodes: int = setting(
        200, "The number of episodes over which epsilon falls.", at_least=1
    )

    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        return _line(self.start, floor, episodes / float(self.decay_episodes))


class Exponential(_Falling, name="exponential"):
    """Epsilon decays exponentially to the floor, over steps after the warm-up.

    With `left = 0.5^(steps / half_life_steps)`, epsilon is `max(floor, start * left)`, or with
    `asymptotic` it is `floor + (start - floor) * left`.
    """

    half_life_steps: Span = setting("5%", "The half-life of epsilon, in steps.", at_least=1)
    asymptotic: bool = setting(
        False, "Halve epsilon's distance from its floor, not epsilon itself."
    )

    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        left = 0.5 ** (steps / float(self.half_life_steps))
        return floor + (self.start - floor) * left if self.asymptotic else self.start * left


class Reciprocal(_Falling, name="reciprocal"):
    """Epsilon falls with the reciprocal of the number of finished episodes.

    epsilon = max(floor, start / (1 + rate * episodes))
    """

    rate: float = setting(0.1, "Epsilon is start / (1 + rate * episodes).", above=0)

    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        return self.start / (1 + self.rate * episodes)


class Constant(Schedule, name="constant"):
    """Epsilon stays at the floor from the first step."""

    def epsilon(self, floor: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        return floor


def _line(start: float, end: AnyArray, share: AnyArray) -> AnyArray:
    left = (1 - share) * (share < 1)
    return end * (1 - left) + start * left


class ActionRule(Part):
    """How actions are chosen in training.

    `choose` picks an action from the scores. The loop then replaces it with a uniformly random
    legal action, with the probability that `epsilon` gives. By default the choice is greedy and
    epsilon is 0; a subclass overrides either or both.
    """

    def choose(self, scores: Array, key: Array) -> Array:
        """Picks an action index for each environment, [E]: by default the best, with random ties.

        The `scores`, [E, A], are minus infinity for illegal actions.
        """
        best = scores == scores.max(axis=-1, keepdims=True)
        return jnp.where(best, jax.random.uniform(key, scores.shape), -1).argmax(axis=-1)

    @property
    def is_greedy(self) -> bool:
        """Whether `choose` is the default greedy one, so that a loop may take a quicker path."""
        return type(self).choose is ActionRule.choose

    def floors(self, num_envs: int, rng: np.random.Generator) -> np.ndarray:
        """Returns each environment's lowest epsilon, [E], which is 0 by default.

        It is called once when the loop is built, with a generator that is seeded from the run's
        seed.
        """
        return np.zeros(num_envs)

    def epsilon(self, floors: AnyArray, steps: AnyArray, episodes: AnyArray) -> AnyArray:
        """Returns each environment's probability of a random action, by default its floor.

        The arguments are those of `Schedule.epsilon`, with the result of `floors`.
        """
        return floors


class EpsilonGreedy(ActionRule, name="epsilon_greedy"):
    """The best action, or with probability epsilon a uniformly random legal one.

    Epsilon follows `schedule`, and never falls below the environment's `floor` until `stop_steps`.
    """

    schedule: Schedule = setting(Linear(), "How epsilon decays to its floor.")
    floor: float | tuple[float, ...] | Literal["sampled"] = setting(
        0.05,
        "The final epsilon: one number, a list with one for each environment, or sampled, which "
        "draws 0.1, 0.01 or 0.5 for each with probability 0.4, 0.3 and 0.3 (Mnih et al., 2016).",
        at_least=0,
        at_most=1,
    )
    stop_steps: Span | None = setting(
        None, "Set epsilon to 0 this many steps after the warm-up. none never does.", at_least=1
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
        epsilon = xp.maximum(floors, self.schedule.epsilon(floors, steps, episodes))
        if self.stop_steps is None:
            return epsilon
        return xp.where(steps < float(self.stop_steps), epsilon, 0)


class AlwaysGreedy(ActionRule, name="greedy"):
    """Always the best action, with ties broken at random.

    It suits agents that explore by other means, such as noisy layers.
    """


class Boltzmann(ActionRule, name="boltzmann"):
    """Samples a legal action from `softmax(scores / temperature)`."""

    temperature: float = setting(
        1.0, "The softmax temperature, in reward units. Lower is greedier.", above=0, reward_power=1
    )

    def choose(self, scores: Array, key: Array) -> Array:
        return jax.random.categorical(key, scores / self.temperature)
