"""bsuite's environments and its scores, against bsuite's own."""

import importlib
import sys

import numpy as np
import pandas as pd
import pytest

import bellmax
from bellmax import UserError
from bellmax.envs import Task
from bellmax.envs.bsuite import Experiment
from bellmax.settings import flatten
from tests.envs.cases import with_exhaustive
from tests.helpers import TINY, train_and_resume

bsuite = pytest.importorskip("bsuite")
scoring = importlib.import_module("benchmarks.bsuite.scoring")
USUAL = ["catch_noise", "deep_sea"]
EXPERIMENTS = with_exhaustive(USUAL, [name for name in scoring.EXPERIMENTS if name not in USUAL])


def episode(env, seed):
    rng, steps = np.random.default_rng(0), [env.reset(seed=seed)[0].tolist()]
    while True:
        obs, reward, terminated, truncated, info = env.step(int(rng.integers(env.action_space.n)))
        steps.append((obs.tolist(), reward, info))
        assert not truncated and env.observation_space.contains(obs)
        if terminated:
            return steps


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_episode_depends_only_on_its_seed(name):
    used, fresh = Experiment(f"{name}/5"), Experiment(f"{name}/5")
    others = [episode(used, seed) for seed in (1, 2, 3, 4)]
    assert episode(used, 0) == episode(fresh, 0)
    is_random = name not in ("bandit", "bandit_scale", "deep_sea", "discounting_chain")
    assert any(other != others[0] for other in others) == is_random


def test_experiment_matches_bsuites_steps_and_counters():
    ours, theirs = Experiment("deep_sea/3"), bsuite.load_from_id("deep_sea/3")
    rng, bad = np.random.default_rng(0), 0
    for _ in range(20):
        assert (ours.reset(seed=0)[0] == theirs.reset().observation.ravel()).all()
        for action in rng.integers(2, size=16):
            (obs, reward, ends, _, info), step = ours.step(action), theirs.step(action)
            assert (obs == step.observation.ravel()).all()
            assert (reward, ends) == (step.reward, step.last())
        bad += info["total_bad_episodes"]
    assert bad == theirs.bsuite_info()["total_bad_episodes"]


def test_default_budget_is_bsuites_episode_count():
    def budget(env, **given):
        found = flatten(bellmax.configure(agent="qrdqn", env=f"bsuite/{env}", **given))
        return found["episodes"], found["steps"]

    assert (budget("catch/0"), budget("cartpole/0")) == ((10_000, None), (1_000, None))
    assert budget("catch/0", steps=500) == (None, 500)
    assert budget("catch/0", episodes=7) == (7, None)


def test_unknown_id_or_missing_package_is_explained(monkeypatch):
    with pytest.raises(UserError, match="deep_sea/0 to bsuite/deep_sea/20"):
        Task("bsuite/deep_sea/21")
    with pytest.raises(UserError, match="deep_sea"):
        Task("bsuite/deepsea/0")
    monkeypatch.setitem(sys.modules, "bsuite.sweep", None)
    with pytest.raises(UserError, match=r"pip install .bsuite>="):
        Task("bsuite/catch/0")


@pytest.mark.slow
def test_a_resumed_runs_log_gives_the_totals_of_its_episodes():
    settings = {"env": "bsuite/catch_noise/9", "steps": 450, "checkpoint_steps": 200}
    settings["metrics"] = "benchmarks.bsuite.scoring:measure"
    run = train_and_resume(TINY | settings)
    with bellmax.training.HostLoop(bellmax.configure(settings=TINY | settings)) as loop:
        loop.advance(450)
        counted = loop.envs.players[0].env._env.bsuite_info()["total_regret"]
    outcome = scoring.Outcome.of("catch_noise/9", run.metrics)
    assert (outcome.episodes[-1], outcome.totals["total_regret"][-1]) == (
        50,
        pytest.approx(counted),
    )


# The range of each counter's mean in the made-up runs.
MEANS = {"total_regret": (0, 0.9), "total_perfect": (0.4, 0.9), "total_bad_episodes": (0.7, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_scores_agree_with_bsuites_analysis(name, monkeypatch):
    # Its Deep Sea scorer was written for pandas 1.
    monkeypatch.setattr(pd.Series, "append", lambda a, b: pd.concat([a, b]), raising=False)
    returns = {"mountain_car": (-1000, -100), "discounting": (1, 1.1)}
    means = MEANS | {"return": next((v for k, v in returns.items() if k in name), (0, 600))}
    rng, runs, frames = np.random.default_rng(0), [], []
    for one in (other for other in bsuite.sweep.SWEEP if other.split("/")[0] == name):
        episodes = np.array(sorted(scoring.LOGGED_EPISODES))
        episodes = episodes[episodes <= bsuite.sweep.EPISODES[one]]
        totals = {key: episodes * rng.uniform(*span) for key, span in means.items()}
        late = rng.choice([0, 900, 1100, 4000])  # Before that, every episode is bad.
        totals["total_bad_episodes"] = np.minimum(
            episodes, totals["total_bad_episodes"] + late // 5
        ).round()
        best = rng.uniform(0, 700)
        totals |= {"raw_return": totals["return"]}
        totals |= {f"over_{bar}": episodes * (best > bar) for bar in (100, 500)}
        runs.append(scoring.Outcome(one, episodes, totals))
        own = {"episode": episodes, "best_episode": best, "total_return": totals["return"]}
        frames.append(pd.DataFrame(totals | own | {"bsuite_id": one, **runs[-1].settings}))
    analysis = importlib.import_module(f"bsuite.experiments.{name}.analysis")
    expected = analysis.score(pd.concat(frames, ignore_index=True))
    assert 0 < expected < 1 and scoring.score(name, runs) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_benchmark_resumes_deep_sea_with_a_larger_budget(monkeypatch):
    training = importlib.import_module("benchmarks.bsuite.training")
    monkeypatch.setattr(training, "_STAGES", (10, 20))
    for _ in range(2):
        outcomes = training.train("dqn", {"deep_sea/0": 0}, out="study", progress=False)
        assert outcomes["deep_sea/0"].episodes.tolist() == [10, 20]
