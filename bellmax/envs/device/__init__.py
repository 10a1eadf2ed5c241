"""Environments written in JAX. Importing this module does not import JAX."""

import abc
from typing import Any

import gymnasium

# The built-in ones, as module:name in this package, with their arguments.
FORMS: dict[str, tuple[str, tuple[str, ...]]] = {
    "CartPole-v1": ("classic:CartPole", ()),
    "Acrobot-v1": ("classic:Acrobot", ()),
    "MountainCar-v0": ("classic:MountainCar", ()),
    **{
        f"MinAtar/{game}-v1": ("minatar:MinAtar", (game,))
        for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
    },
}


class DeviceEnv(abc.ABC):
    """The base class of an environment that is written as pure JAX functions.

    A subclass describes one copy: it sets the two spaces, and defines `reset`, `step` and
    `observe`. Bellmax batches it, applies the time limit, and resets finished episodes. It runs in
    both the host loop and the compiled loop.

    The methods run under `jit`, so all that changes must be in the state. A state is any tree of
    arrays, with the same shapes and types at every step.

    Attributes:
      observation_space: a Gymnasium space.
      action_space: a Discrete, MultiDiscrete or MultiBinary Gymnasium space, or a Tuple of those.
      max_episode_steps: the time limit at which episodes are truncated, or None.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    max_episode_steps: int | None = None

    @abc.abstractmethod
    def reset(self, key: Any) -> Any:
        """Starts an episode.

        Args:
          key: a JAX random key.

        Returns:
          The episode's first state.
        """

    @abc.abstractmethod
    def step(self, state: Any, action: Any, key: Any) -> tuple[Any, Any, Any]:
        """Takes one action.

        Args:
          state: the current state.
          action: an element of `action_space`.
          key: a JAX random key.

        Returns:
          state: the next state.
          reward: a scalar.
          terminated: whether the next state is terminal, a scalar. The time limit does not count.
        """

    @abc.abstractmethod
    def observe(self, state: Any) -> Any:
        """What the agent sees of a state.

        Args:
          state: a state from `reset` or `step`.

        Returns:
          An element of `observation_space`, made of JAX arrays.
        """

    def action_mask(self, state: Any) -> Any:
        """The legal actions in a state.

        Args:
          state: a state from `reset` or `step`.

        Returns:
          Booleans, [A], or a tuple with those of each part of an action. None, the default, means
            that every action is legal in every state.
        """
        return None
