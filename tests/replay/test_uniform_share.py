"""Priorities with a cap and a uniform share, on the host and on the device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax.replay import Transition
from bellmax.training.compiled.sources import Stored, source_for
from bellmax.training.learning import Feedback
from tests.helpers import vector_spec

DRAWS, ERRORS = 20_000, np.array([0, 1, 3, -50.0])
PROBABILITIES = 0.75 * np.array([0, 1, 3, 4]) / 8 + 0.25 / 4
SETTINGS = {"alpha": 1, "eps": 1e-10, "max_error": 4, "uniform_share": 0.25, "capacity_steps": 6}


def on_the_host(learner, config):
    replay, zeros = learner.make_replay(1), np.zeros(1)
    for _ in ERRORS:
        replay.add(Transition(zeros[None], zeros, zeros, zeros[None], zeros > 0, zeros > 0))
    replay.update_priorities(replay.slots(), ERRORS)
    slots, batch = replay.sample(DRAWS, np.random.default_rng(0), beta=1)
    return slots, batch.weight


def on_the_device(learner, config):
    @jax.jit
    def draw():
        source = source_for(learner, config)
        source = source.holding(Stored(None, len(ERRORS), None), source.initial_state())
        source._windows = lambda slots: bellmax.replay.Batch(*[slots] * 5)
        source.learned(Feedback(jnp.arange(len(ERRORS)), jnp.asarray(ERRORS)))
        batch, slots = source.draw(jax.random.key(0), config.steps, None)
        return slots, batch.weight

    return jax.device_get(draw())


@pytest.mark.parametrize("draw", [on_the_host, on_the_device])
def test_sampling_probabilities_and_importance_weights(draw):
    settings = {f"agent.replay.{name}": value for name, value in SETTINGS.items()}
    settings |= {"agent.replay": "prioritized", "batch_size": DRAWS}
    config = bellmax.configure(agent="dqn", env="CartPole-v1", settings=settings).in_steps()
    slots, weights = draw(config.agent.bind(vector_spec(1, actions=2)), config)
    assert_allclose(np.bincount(slots) / DRAWS, PROBABILITIES, atol=0.01)
    assert_allclose(weights, PROBABILITIES.min() / PROBABILITIES[slots], 1e-4)
