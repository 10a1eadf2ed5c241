"""Three classic control tasks, with Gymnasium's constants, limits and rewards."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from bellmax.envs.device import DeviceEnv


def _box(*high: float) -> spaces.Box:
    return spaces.Box(-np.array(high, "f"), np.array(high, "f"))


class CartPole(DeviceEnv):
    """Balance a pole on a cart (Barto et al., 1983). The state is (x, x', angle, angle')."""

    observation_space = _box(4.8, math.inf, math.radians(24), math.inf)
    action_space = spaces.Discrete(2)
    max_episode_steps = 500

    def reset(self, key: Array) -> Array:
        return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, float, Array]:
        pole_mass, mass, half_length = 0.1, 1.1, 0.5
        _, speed, angle, spin = state
        sin, cos, moment = jnp.sin(angle), jnp.cos(angle), pole_mass * half_length / mass
        push = (20.0 * action - 10) / mass + moment * spin**2 * sin
        turn = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole_mass / mass * cos**2))
        state += 0.02 * jnp.stack([speed, push - moment * turn * cos, spin, turn])
        return state, 1.0, (abs(state[0]) > 2.4) | (abs(state[2]) > math.radians(12))

    def observe(self, state: Array) -> Array:
        return state


class MountainCar(DeviceEnv):
    """Rock a weak car out of a valley (Moore, 1990). The state is (position, velocity)."""

    observation_space = spaces.Box(np.array([-1.2, -0.07], "f"), np.array([0.6, 0.07], "f"))
    action_space = spaces.Discrete(3)
    max_episode_steps = 200

    def reset(self, key: Array) -> Array:
        return jnp.stack([jax.random.uniform(key, minval=-0.6, maxval=-0.4), jnp.zeros(())])

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, float, Array]:
        position, velocity = state
        velocity = velocity + 0.001 * (action - 1) - 0.0025 * jnp.cos(3 * position)
        velocity = velocity.clip(-0.07, 0.07)
        position = (position + velocity).clip(-1.2, 0.6)
        velocity = jnp.where(position <= -1.2, jnp.maximum(velocity, 0), velocity)
        return jnp.stack([position, velocity]), -1.0, (position >= 0.5) & (velocity >= 0)

    def observe(self, state: Array) -> Array:
        return state


class Acrobot(DeviceEnv):
    """Swing up two links by their middle joint (Sutton, 1996). The state is angles, then speeds."""

    observation_space = _box(1, 1, 1, 1, 4 * math.pi, 9 * math.pi)
    action_space = spaces.Discrete(3)
    max_episode_steps = 500

    def reset(self, key: Array) -> Array:
        return jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        seconds, torque = 0.2, action - 1.0
        k = [self._derivative(state, torque)]
        for part in (0.5, 0.5, 1):  # The classical Runge-Kutta method.
            k.append(self._derivative(state + part * seconds * k[-1], torque))
        state += seconds / 6 * (k[0] + 2 * k[1] + 2 * k[2] + k[3])
        angles = state[:2] - 2 * math.pi * jnp.round(state[:2] / (2 * math.pi))
        fastest = self.observation_space.high[4:]
        is_up = -jnp.cos(angles[0]) - jnp.cos(angles.sum()) > 1
        return jnp.concatenate([angles, state[2:].clip(-fastest, fastest)]), is_up - 1.0, is_up

    def observe(self, state: Array) -> Array:
        circle = jnp.stack([jnp.cos(state[:2]), jnp.sin(state[:2])], axis=1)
        return jnp.concatenate([circle.ravel(), state[2:]])

    @staticmethod
    def _derivative(state: Array, torque: Array) -> Array:
        """Computes the state's time derivative, for links of unit mass, length and inertia."""
        upper, lower, upper_speed, lower_speed = state
        sin, cos = jnp.sin(lower), jnp.cos(lower)
        inertia, coupling = 3.5 + cos, 1.25 + cos / 2
        on_lower = 4.9 * jnp.sin(upper + lower)
        on_upper = (
            on_lower + 14.7 * jnp.sin(upper) - sin * lower_speed * (lower_speed / 2 + upper_speed)
        )
        lower_turn = torque + coupling / inertia * on_upper - sin / 2 * upper_speed**2 - on_lower
        lower_turn /= 1.25 - coupling**2 / inertia
        upper_turn = -(coupling * lower_turn + on_upper) / inertia
        return jnp.stack([upper_speed, lower_speed, upper_turn, lower_turn])
