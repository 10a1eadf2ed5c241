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
    """One environment as pure JAX functions. Bellmax batches it, times it and resets it.

    A state is any tree of arrays, with the same shapes and types at every step.

    Attributes:
      observation_space: a Gymnasium space.
      action_space: a discrete Gymnasium space.
      max_episode_steps: the time limit, or None.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    max_episode_steps: int | None = None

    @abc.abstractmethod
    def reset(self, key: Any) -> Any:
        """The first state of an episode."""

    @abc.abstractmethod
    def step(self, state: Any, action: Any, key: Any) -> tuple[Any, Any, Any]:
        """The next state, the reward, and whether the episode has terminated."""

    @abc.abstractmethod
    def observe(self, state: Any) -> Any:
        """The observation of a state, as in `observation_space`."""

    def action_mask(self, state: Any) -> Any:
        """The legal actions, [A], or None if all always are."""
        return None
