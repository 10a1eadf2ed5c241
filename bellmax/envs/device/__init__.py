"""Environments written in JAX. Importing this module does not import JAX."""

import abc
from typing import Any

import gymnasium

# The built-in JAX environments by id. Each is a class in this package, and its arguments.
BUILT_IN: dict[str, tuple[str, tuple[str, ...]]] = {
    "CartPole-v1": ("classic:CartPole", ()),
    "Acrobot-v1": ("classic:Acrobot", ()),
    "MountainCar-v0": ("classic:MountainCar", ()),
    **{
        f"MinAtar/{game}-v1": ("minatar:MinAtar", (game,))
        for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
    },
}


def take_step(env: "DeviceEnv", state: Any, action: Any, key: Any) -> tuple[Any, Any, Any, Any]:
    """Calls `env.step`, and returns the state, the reward, `terminated` and `truncated`."""
    result = env.step(state, action, key)
    state, reward, terminated, truncated = (*result, False) if len(result) == 3 else result
    return state, reward, terminated, truncated


class DeviceEnv(abc.ABC):
    """The base class of an environment that is written as pure JAX functions.

    A subclass describes one copy: it sets the two spaces, and defines `reset`, `step` and
    `observe`. Bellmax batches it, applies the time limit, and resets finished episodes. It runs in
    both the host loop and the compiled loop.

    The methods run under `jit`, so everything that changes must be in the state. A state is any
    pytree of arrays, with the same shapes and types at every step.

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
        """Returns the first state of an episode. `key` is a JAX random key."""

    @abc.abstractmethod
    def step(self, state: Any, action: Any, key: Any) -> tuple[Any, ...]:
        """Takes one action.

        Args:
          state: the current state.
          action: an element of `action_space`.
          key: a JAX random key.

        Returns:
          state: the next state.
          reward: a scalar.
          terminated: whether the next state is terminal, a scalar. The time limit does not count.
          truncated: optional. Whether the episode is cut off here, as by a limit of its own.
        """

    @abc.abstractmethod
    def observe(self, state: Any) -> Any:
        """Returns the observation of a state: an element of `observation_space`, as JAX arrays."""

    def action_mask(self, state: Any) -> Any:
        """Returns the legal actions in a state.

        Returns:
          Booleans, [A], or a tuple with one mask for each action dimension. None, the default,
            means that every action is legal in every state.
        """
        return None
