"""Copies of a JAX environment that step together and reset themselves, under `jit`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.envs.device import DeviceEnv, take_step
from bellmax.errors import UserError, describe
from bellmax.hardware.packing import is_key
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Transition


class EnvState(NamedTuple):
    """The states of E environments, with their observations, masks and current episode lengths."""

    state: Any
    obs: Array
    mask: Array | None
    time: Array


class DeviceEnvs:
    """E copies of a `DeviceEnv` as pure functions: the compiled loop's counterpart of `Envs`."""

    def __init__(self, env: DeviceEnv, spec: Spec, *, num_envs: int, limit: int | None) -> None:
        self._env, self._spec, self._num_envs = env, spec, num_envs
        self._limit = limit or env.max_episode_steps
        self._uses_x64 = jax.enable_x64.value  # It keeps its precision inside a 32-bit program.
        key = jax.random.key(0)
        try:
            jax.eval_shape(lambda: self._step(self._reset(key), jnp.int32(0), key))
        except Exception as error:
            raise UserError(
                f"{type(env).__name__} cannot be compiled ({describe(error)[:300]}). Its functions "
                "must be pure JAX, and its state must keep its shapes."
            ) from error

    def reset(self, key: Array) -> EnvState:
        """Starts an episode in each environment."""
        with jax.enable_x64(self._uses_x64):
            return jax.vmap(self._reset)(jax.random.split(key, self._num_envs))

    def step(self, env_state: EnvState, actions: Array, key: Array) -> tuple[EnvState, Transition]:
        """Takes one action index in each environment, and resets those whose episode ends."""
        step_keys = jax.random.split(key, self._num_envs)
        with jax.enable_x64(self._uses_x64):
            return jax.vmap(self._step)(env_state, actions, step_keys)

    def _reset(self, key: Array) -> EnvState:
        return self._observe(self._env.reset(key), jnp.zeros((), jnp.int32))

    def _step(self, before: EnvState, index: Array, key: Array) -> tuple[EnvState, Transition]:
        step_key, reset_key = jax.random.split(key)
        action = self._spec.action(index, jnp)
        state, reward, *ends = take_step(self._env, before.state, action, step_key)
        after = self._observe(state, before.time + 1)
        terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in ends)
        if self._limit:
            truncated |= after.time >= self._limit
        if after.mask is not None:  # Nothing can be earned where nothing can be done.
            terminated |= truncated & ~self._spec.allows_any(after.mask)
        done = terminated | truncated
        reward = jnp.asarray(reward, jnp.float32).reshape(())
        step = Transition(before.obs, index, reward, after.obs, terminated, truncated, done)
        step = step._replace(mask=before.mask, next_mask=after.mask)

        def pick(fresh: Array, old: Array) -> Array:
            if is_key(fresh):
                return jax.lax.select(done, fresh, old)
            if jnp.promote_types(fresh.dtype, old.dtype) != fresh.dtype:
                raise TypeError(f"reset gives {fresh.dtype} where step gives {old.dtype}")
            return jax.lax.select(done, fresh, old.astype(fresh.dtype))

        return jax.tree.map(pick, self._reset(reset_key), after), step

    def _observe(self, state: Any, time: Array) -> EnvState:
        """Packs a state's observation as `Spec.pack` does, and reads its mask."""
        spec, raw, mask = self._spec, self._env.observe(state), self._env.action_mask(state)
        parts = []
        for field in spec.fields:
            value = jnp.asarray(field.find(raw)).reshape(field.size)
            if field.kind == "category":
                value -= jnp.array(field.starts)
            parts.append(value.astype(field.dtype).view(spec.obs_dtype))
        mask = spec.read_mask(mask, jnp) if spec.masked else None
        if spec.mask_path:
            mask &= spec.read_mask(spec.find_mask(raw), jnp)
        # An explicit dtype removes JAX's weak types, so the state's types stay fixed in a scan.
        state = jax.tree.map(
            lambda x: x if is_key(x) else jnp.asarray(x, jnp.result_type(x)), state
        )
        return EnvState(state, jnp.concatenate(parts).reshape(spec.obs_shape), mask, time)
