"""Runs a JAX environment as a Gymnasium one, for the host loop and for evaluation."""

import functools
from typing import Any

import gymnasium
import jax
import numpy as np

from bellmax.envs.device import DeviceEnv
from bellmax.hardware import keys


class GymnasiumAdapter(gymnasium.Env):
    """Steps a `DeviceEnv` from Python, on the CPU. The caller adds its time limit."""

    def __init__(self, env: DeviceEnv) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._env = env
        self._cpu = jax.local_devices(backend="cpu")[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        with jax.default_device(self._cpu):
            self._state, *seen = _reset(self._env, self._next_seed())
        return _to_host(*seen)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        with jax.default_device(self._cpu):
            self._state, reward, terminated, *seen = _step(
                self._env, self._state, action, self._next_seed()
            )
        obs, info = _to_host(*seen)
        return obs, float(np.asarray(reward).item()), bool(np.asarray(terminated)), False, info

    def _next_seed(self) -> np.ndarray:
        return np.array(self.np_random.random() * 2**32, np.uint32)


@functools.partial(jax.jit, static_argnums=0)
def _reset(env: DeviceEnv, seed: jax.Array) -> tuple[Any, ...]:
    state = env.reset(keys.key(seed))
    return state, env.observe(state), env.action_mask(state)


@functools.partial(jax.jit, static_argnums=0)
def _step(env: DeviceEnv, state: Any, action: Any, seed: jax.Array) -> tuple[Any, ...]:
    state, reward, terminated = env.step(state, action, keys.key(seed))
    return state, reward, terminated, env.observe(state), env.action_mask(state)


def _to_host(obs: Any, mask: Any) -> tuple[Any, dict[str, Any]]:
    obs, mask = jax.tree.map(np.asarray, (obs, mask))
    return obs, {} if mask is None else {"action_mask": mask}
