import functools
import itertools

import jax
import numpy as np
import pytest

import bellmax
from bellmax.envs.atari import AtariEnvs
from bellmax.policies.evaluation import evaluate
from bellmax.training import HostLoop
from bellmax.training.schedule import UpdateSchedule
from tests import tasks
from tests.helpers import TINY, assert_identical, outcome, train


def loop_for(**settings):
    return HostLoop(bellmax.configure(settings=TINY | settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    "num_envs",
    [
        pytest.param(1, marks=pytest.mark.exhaustive),
        pytest.param(4, marks=pytest.mark.exhaustive),
        7,
    ],
)
def test_periods_do_not_depend_on_the_number_of_environments(num_envs):
    settings = {"agent.target.period_steps": 501, "steps": 5010, "steps_per_update": 10}
    with loop_for(num_envs=num_envs, warmup_steps=0, **settings) as loop:
        targets = {np.array(loop.state.target_params["actions"]["bias"]).tobytes()}
        for state, _ in loop:
            targets.add(np.array(state.target_params["actions"]["bias"]).tobytes())
        assert (len(targets) - 1, loop.counts()["updates"]) == (10, 501)


def test_nothing_is_traced_again_while_schedules_move():
    traces = []

    def listen(event, seconds, **_):
        traces.extend([event] * ("jaxpr_trace" in event))

    settings = {"agent.replay": "prioritized", "agent.explore.schedule.decay_steps": "100%"}
    jax.monitoring.register_event_duration_secs_listener(listen)
    with loop_for(num_envs=3, **settings, **{"agent.optimizer.decay_steps": "100%"}) as loop:
        loop.advance(150)
        first = loop.drain()
        assert traces
        traces.clear()
        last = [metrics for _, metrics in loop][-1]
    jax.monitoring.clear_event_listeners()
    assert not traces
    assert first["epsilon"] > last["epsilon"] and first["beta"] < last["beta"] == 1


def test_the_network_is_skipped_while_every_environment_explores():
    with loop_for(epsilon=1) as loop:
        loop._actor._network.scores = None
        loop.advance(100)
        assert loop.steps == 100


@pytest.mark.slow
def test_workers_have_their_own_epsilon_and_return():
    explore = {"agent.explore.floor": "0,1", "agent.explore.schedule": "constant"}
    run = train(
        env=tasks.loop, num_envs=2, steps=1000, log_steps=500, changes=explore | {"agent.gamma": 0}
    )
    last = run.metrics[-1]
    assert (last["worker/0/epsilon"], last["worker/1/epsilon"]) == (0, 1)
    assert last["worker/0/return"] == 10 and last["worker/1/return"] == pytest.approx(5, abs=1)


@pytest.mark.slow
def test_reported_returns_are_raw():
    run = train(env=tasks.corridor, eval_episodes=2, changes={"agent.reward_clip": 1})
    assert run.metrics[0]["return"] == run.summary["evaluation"]["mean_return"] == 6


@pytest.mark.slow
def test_evaluation_does_not_favour_short_episodes():
    make = functools.partial(tasks.Counter, itertools.cycle([1, 100]))
    assert (
        train(env=make, num_envs=2, eval_episodes=10).summary["evaluation"]["mean_return"] == 50.5
    )


@pytest.mark.slow
def test_evaluation_truncates_endless_episodes():
    run = train(
        env=lambda: tasks.Counter(itertools.repeat(-1)), eval_episodes=1, eval_episode_steps=30
    )
    assert run.summary["evaluation"]["lengths"] == [30]


@pytest.mark.slow
def test_the_budget_can_be_in_episodes():
    config = {name: value for name, value in TINY.items() if name != "steps"}
    run = bellmax.train(settings=config | {"env": tasks.corridor, "episodes": 20}, progress=False)
    assert (run.summary["episodes"], run.summary["steps"]) == (20, 100)
    longer = config | {"env": tasks.corridor, "episodes": 30}
    assert bellmax.train(settings=longer, out=run.path, progress=False).summary["steps"] == 150


@pytest.mark.slow
def test_a_users_metrics_are_averaged():
    run = train(env=tasks.corridor, metrics=lambda obs, info: {"state": obs})
    assert run.metrics[0]["user/state"] == pytest.approx((1 + 2 + 3 + 4 + 4) / 5)


@pytest.mark.slow
def test_periods_and_processes_do_not_change_what_is_learned():
    common = {"num_envs": 3, "agent.replay": "prioritized"}
    plain = outcome(train("plain", common))
    busy = {"eval_episodes": 2, "eval_steps": 70, "checkpoint_steps": 33, "log_steps": 11}
    for name, changes in (
        ("busy", busy | {"checkpoint_seconds": 1e-3}),
        ("apart", {"processes": 2}),
    ):
        other = outcome(train(name, common | changes))
        assert_identical(plain["weights"], other["weights"])
        assert_identical(plain["loop"]["replay"], other["loop"]["replay"])
    with pytest.raises(AssertionError):
        assert_identical(plain["weights"], outcome(train("other", common, seed=1))["weights"])


@pytest.mark.parametrize(
    "env", ["counter", pytest.param("ALE/Pong-v5", marks=pytest.mark.exhaustive)]
)
def test_evaluation_stops_stepping_what_has_finished(monkeypatch, env):
    settings, steps = TINY | {"num_envs": 3, "eval_episodes": 3}, []
    if env == "counter":
        lengths = itertools.cycle([1, 2, 3])
        settings["env"] = functools.partial(tasks.Counter, (10 * n for n in lengths))
        kind, method = tasks.Counter, "step"
    else:  # The first game plays two episodes, and the others one.
        settings |= {"env": env, "agent.torso": "mlp", "eval_episodes": 4, "eval_episode_steps": 9}
        kind, method = AtariEnvs, "send"
    config = bellmax.configure(settings=settings)
    task = config.task()
    learner = config.agent.build(task.spec, run_steps=1)
    policy = bellmax.Policy(learner, jax.jit(learner.init)(jax.random.key(0)).weights)
    step = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda own, a: steps.append(np.size(a)) or step(own, a))
    result = evaluate(policy, task, config, seed=0)
    assert sum(steps) == sum(result["lengths"]) == (60 if env == "counter" else 36)


def test_slowdown_spaces_updates_by_the_square_root_of_the_steps():
    schedule = UpdateSchedule(first_step=100, steps_per_update=50, cycle=1, slowdown_steps=2_000)
    due = schedule.due_step(np.arange(400))
    assert list(map(schedule.due_step, range(400))) == due.tolist()
    halfway = (due[1:] + due[:-1]) / 2 - 100
    np.testing.assert_allclose(np.diff(due), 50 * np.sqrt(1 + halfway / 2_000), atol=1)
