"""The best checkpoint, stopping early, callbacks and `Policy` objects."""

import itertools
import sys
import types
from pathlib import Path

import jax
import pytest

import bellmax
from bellmax import UserError
from bellmax.runs import recorder
from bellmax.runs.progress import Progress
from tests.helpers import TINY, assert_identical, flags, outcome, train

pytestmark = pytest.mark.slow

WATCHED = TINY | {"eval_episodes": 1, "eval_steps": 50}


def watch(out="run", **options):
    named = {k: options.pop(k) for k in ("callback", "seeds") if k in options}
    return bellmax.train(out=out, settings=WATCHED | options, progress=False, **named)


@pytest.fixture
def scores(monkeypatch):
    """Makes the evaluations of steps 50, 100, ... give these returns."""

    def script(*returns):
        def evaluate(self):
            self.policy.weights = self.loop.state.weights
            result = {"mean_return": returns[self.loop.steps // 50 - 1], "std_return": 0}
            with monkeypatch.context() as patch:
                played = result | {"mean_length": 1, "returns": [0]}
                patch.setattr(recorder, "evaluate", lambda *_, **__: played)
                real(self)

        real = recorder.Recorder._evaluate
        monkeypatch.setattr(recorder.Recorder, "_evaluate", evaluate)

    return script


def params(policy):
    return jax.device_get(policy.weights.params)


@pytest.mark.parametrize("loop", ["host", pytest.param("compiled", marks=pytest.mark.exhaustive)])
def test_the_best_checkpoint_has_the_weights_that_scored_best(loop, scores, cli):
    scores(1, 2, 9, 3, 4, 5, 6, 7)
    status, printed, _ = cli("train", "--out=run", f"--loop={loop}", *flags(WATCHED))
    assert status == 0 and "The best, of step 150, scored 9.00" in printed
    then = watch("then", steps=150, schedule_steps=400, loop=loop)
    assert_identical(params(bellmax.load("run", checkpoint="best")), params(bellmax.load(then)))
    assert bellmax.Run("run").summary["evaluation"]["mean_return"] == 7
    assert "of step 150" in cli("eval", "run", "--checkpoint=best", "--episodes=1")[1]
    report = bellmax.report("run", out="report", resamples=100)
    assert "last checkpoint, not of its best" in repr(report)


def test_a_run_without_evaluations_has_no_best():
    with pytest.raises(UserError, match="no best checkpoint: it is never evaluated"):
        bellmax.load(train(), checkpoint="best")
    with pytest.raises(UserError, match="must be last or best"):
        bellmax.load("run", checkpoint="first")
    with pytest.raises(UserError, match="--patience reads evaluations"):
        train(patience=2)


@pytest.mark.parametrize(
    ("rule", "steps"),
    [
        ({"stop_at_return": 5}, 200),
        ({"patience": 2}, 300),
        pytest.param({"patience": 1}, 150, marks=pytest.mark.exhaustive),
    ],
)
def test_early_stop_ends_a_run_which_then_resumes_exactly(rule, steps, scores):
    scores(1, 3, 2, 5, 5, 4, 9, 9)
    summary = watch(**rule).summary
    assert [summary[key] for key in ("status", "stopped_by", "steps")] == ["finished", *rule, steps]
    assert watch(**rule).summary == summary
    assert_identical(outcome(watch()), outcome(watch("whole")))
    assert bellmax.Run("run").summary["stopped_by"] is None


def test_compiled_seeds_stop_independently():
    runs = watch(seeds=[0, 1], loop="compiled", callback=lambda r, seed: r["steps"] >= 100 * seed)
    assert [(run.summary["status"], run.summary["steps"]) for run in runs] == [
        ("stopped", 50),
        ("stopped", 100),
    ]


def test_a_time_budget_counts_all_launches_and_ends_with_an_evaluation(monkeypatch):
    clock = itertools.count()
    ticking = types.SimpleNamespace(monotonic=lambda: next(clock) / 10, time=lambda: 0.0)
    monkeypatch.setattr(recorder, "time", ticking)
    first = watch(max_seconds=2, eval_steps=400).summary
    assert first["stopped_by"] == "max_seconds"
    assert 0 < first["evaluation"]["steps"] == first["steps"] < 400
    assert watch(max_seconds=2, eval_steps=400).summary == first
    assert watch(max_seconds=1000, eval_steps=400).summary["steps"] == 400


def test_callback_gets_every_record_and_the_current_policy():
    seen, policies = [], {}

    def callback(record, policy):
        seen.append(record)
        policies[record["steps"]] = policy
        return len(seen)  # Only True stops a run.

    run = watch(callback=callback)
    assert seen == run.metrics and "eval/return" in seen[1]
    then = watch("then", steps=200, schedule_steps=400)
    assert_identical(params(policies[200]), params(bellmax.load(then)))
    assert bellmax.evaluate(policies[200], episodes=2) == bellmax.evaluate(then, episodes=2)


def test_a_callback_that_stops_or_fails_loses_nothing():
    assert watch(callback=lambda record: record["steps"] == 100).summary["status"] == "stopped"
    with pytest.raises(KeyError, match="mine"):
        watch(callback=lambda record: record["steps"] == 250 and record["mine"])
    assert bellmax.Run("run").summary["steps"] == 250
    assert_identical(outcome(watch()), outcome(watch("whole")))


def test_policy_object_works_in_place_of_its_run():
    run = train()
    loaded = bellmax.load(run)
    own = bellmax.Policy(loaded.learner, loaded.weights)
    expected = bellmax.evaluate(run, episodes=2)["returns"]
    assert bellmax.evaluate(loaded, episodes=2)["returns"] == expected
    assert bellmax.evaluate(own, env="CartPole-v1", episodes=2)["returns"] == expected
    with pytest.raises(UserError, match="does not know its environment"):
        bellmax.evaluate(own)
    options = {"env": "CartPole-v1", "steps": 30, "progress": False}
    first, second = (
        bellmax.collect(x, out=f"data{i}", **options) for i, x in enumerate([run, own])
    )
    assert first.fingerprint == second.fingerprint


@pytest.mark.parametrize("no_curves", [None])  # This overrides the fixture.
def test_notebook_shows_one_curve_that_is_updated(monkeypatch, no_curves):
    display = pytest.importorskip("IPython.display")
    shown = []

    def show(image, display_id):
        shown.append(image.data)
        return types.SimpleNamespace(update=lambda image: shown.append(image.data))

    monkeypatch.setitem(sys.modules, "ipykernel", sys.modules.get("ipykernel"))
    monkeypatch.setattr(display, "display", show)
    monkeypatch.setattr("bellmax.runs.progress._PLOT_SECONDS", 0)
    bellmax.train(out="run", settings=TINY | {"steps": 100})
    assert len(set(shown)) > 1 and shown[-1] == Path("run/curve.png").read_bytes()


def test_a_log_gets_plain_lines_and_no_bar(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    clock = itertools.count(step=20)
    monkeypatch.setattr(
        "bellmax.runs.progress.time", types.SimpleNamespace(monotonic=clock.__next__)
    )
    progress = Progress(shown=True)
    for steps in (0, 100, 400, 500):
        progress.show({"steps": steps}, "steps", 1000, [(3.0, 5)])
    assert (
        capsys.readouterr().err
        == "400 of 1,000 steps, 10 steps/s, 01:00 left, return 3, length 5\n"
    )


def test_bc_policy_from_a_users_loop_can_be_evaluated():
    data = bellmax.collect(env="CartPole-v1", steps=50, out="data", progress=False)
    run = bellmax.train("bc", data=data, updates=1, progress=False)
    loaded, options = bellmax.load(run), {"env": "CartPole-v1", "episodes": 2}
    own = bellmax.Policy(loaded.learner, loaded.weights)
    assert (
        bellmax.evaluate(own, **options)["returns"] == bellmax.evaluate(run, **options)["returns"]
    )


@pytest.mark.parametrize("callback", [[print], lambda local_names, global_names: True])
def test_callback_with_another_signature_is_refused(callback):
    with pytest.raises(UserError, match="one function of a logged record"):
        watch(callback=callback)
