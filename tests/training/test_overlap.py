"""Updates that run while the host collects."""

import time

import jax
import numpy as np
import pytest

import bellmax
from bellmax.replay.device import batch_shapes
from bellmax.replay.windows import Window
from bellmax.training import HostLoop
from bellmax.training.host.overlap import OverlappingUpdater
from bellmax.training.host.updater import Updater
from bellmax.training.schedule import UpdateSchedule
from tests.helpers import TINY, assert_identical, outcome, train, vector_spec

LAGGING = {"overlap": True, "agent.replay": "prioritized"}


@pytest.mark.slow
def test_acting_and_errors_lag_by_exactly_one_call():
    spec, rng = vector_spec(), np.random.default_rng(0)
    learner = bellmax.agents.DQN().build(spec, run_steps=9)
    plain, lagging = (
        kind(learner, UpdateSchedule(0, 1.0, 1), seed=0, wants_errors=True)
        for kind in (Updater, OverlappingUpdater)
    )
    plain.start(), lagging.start()
    shapes, before = batch_shapes(spec, Window(), (1, 4)), (None, None, None)
    for call in range(3):
        batch = jax.tree.map(lambda x: rng.random(x.shape).astype(x.dtype), shapes)
        weights = jax.tree.map(np.array, plain.state.weights)
        assert_identical(tuple(lagging.run(batch, np.array(call), 1)), tuple(before))
        assert_identical(lagging.weights_of(lagging.acting), weights)
        before = plain.run(batch, np.array(call), 1)
    assert_identical(lagging.state, plain.state)
    lagging.close()


@pytest.mark.slow
@pytest.mark.parametrize("offline", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_timing_and_resuming_change_nothing(monkeypatch, offline):
    settings, budget = TINY | LAGGING | {"schedule_steps": 200}, "steps"
    if offline:
        data = bellmax.collect(env="CartPole-v1", steps=100, out="data", progress=False)
        settings = {"agent": "dqn", "data": data, "updates_per_cycle": 1, "log_steps": 50}
        settings, budget = settings | LAGGING | {"schedule_steps": 200}, "updates"

    def run(out, steps):
        return bellmax.train(out=out, settings=settings | {budget: steps}, progress=False)

    whole, keep = outcome(run("whole", 200)), Updater._keep
    monkeypatch.setattr(Updater, "_keep", lambda *given: time.sleep(0.002) or keep(*given))
    run("parts", 100)
    assert_identical(outcome(run("parts", 200)), whole)


@pytest.mark.slow
def test_a_divergence_in_the_thread_is_reported():
    with pytest.raises(bellmax.RunError, match="NaN or infinite"):
        train(changes=LAGGING | {"agent.optimizer.learning_rate": 1e30})


def test_on_policy_agents_refuse_overlap():
    with pytest.raises(bellmax.UserError, match="older policy"):
        HostLoop(bellmax.configure(agent="recurrent_ppo", env="CartPole-v1", overlap=True))
