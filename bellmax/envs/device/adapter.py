"""Runs a JAX environment as a Gymnasium one, for the host loop and for evaluation."""

import functools
from typing import Any

import gymnasium
import jax
import numpy as np

from bellmax.envs.device import DeviceEnv, take_step
from bellmax.hardware import keys


class GymnasiumAdapter(gymnasium.Env):
    """Steps a `DeviceEnv` from Python, on the CPU. The caller adds its time limit.

    Shallow copies of an adapter share its compiled programs, which are freed with the last copy.
    """

    metadata = {"render_modes": [], "seed_every_episode": True}  # noqa: RUF012

    def __init__(self, env: DeviceEnv) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.device_env = env
        self._reset = jax.jit(functools.partial(_reset, env))
        self._step = jax.jit(functools.partial(_step, env))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cpu = jax.local_devices(backend="cpu")[0]  # A device cannot be sent to a worker.
        with jax.default_device(self._cpu):
            self._state, seen = self._reset(self._next_seed())
        return jax.tree.map(np.asarray, seen)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        with jax.default_device(self._cpu):
            self._state, outputs = self._step(self._state, action, self._next_seed())
        reward, terminated, truncated, (obs, info) = jax.tree.map(np.asarray, outputs)
        return obs, float(reward.item()), bool(terminated), bool(truncated), info

    def _next_seed(self) -> np.ndarray:
        return np.array(self.np_random.random() * 2**32, np.uint32)


def _reset(env: DeviceEnv, seed: jax.Array) -> tuple[Any, Any]:
    state = env.reset(keys.key(seed))
    return state, _obs_and_info(env, state)


def _step(env: DeviceEnv, state: Any, action: Any, seed: jax.Array) -> tuple[Any, Any]:
    state, reward, terminated, truncated = take_step(env, state, action, keys.key(seed))
    return state, (reward, terminated, truncated, _obs_and_info(env, state))


def _obs_and_info(env: DeviceEnv, state: Any) -> tuple[Any, dict[str, Any]]:
    mask = env.action_mask(state)
    return env.observe(state), {} if mask is None else {"action_mask": mask}
