"""Runs that earlier releases stored open, predict what they did, and resume as they would have.

Beside each run in `tests/data/runs-format-N` is a JSON file that its release wrote too: the
`command`, the policy's `scores` for `OBS`, and the results of training that run further.
"""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax.storage import migrations
from bellmax.storage.checkpoints import Checkpoint
from bellmax.training import HostLoop
from tests.helpers import ROOT, outcome

DATA = ROOT / "tests/data"
OBS = np.array([[0.1, 0.0, -0.1, 0.5], [-0.2, 0.3, 0.05, -1.0]], np.float32)


def released(name):
    return json.loads((DATA / f"{name}.json").read_text())


def extend(name, steps):
    """Resumes a copy of a released run with its own command, upgraded as the changelog says."""
    settings = released(name)["command"] | {"steps": steps}
    if "agent.memory_size" in settings:
        size = settings.pop("agent.memory_size")
        settings |= {"agent.memory.size": size} if size else {"agent.memory": None}
    shutil.copytree(DATA / name, "run")
    return bellmax.train(out="run", settings=settings, progress=False)


def assert_scores(run, expected):
    scores = bellmax.load(run).predict(OBS, memory=None).scores
    assert_allclose(scores, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "runs-format-1/novelty-host",
        pytest.param("runs-format-1/novelty-compiled", marks=pytest.mark.exhaustive),
        pytest.param("runs-format-1/no-memory", marks=pytest.mark.exhaustive),
        pytest.param("runs-format-2/rnn-ensemble-cvar", marks=pytest.mark.exhaustive),
    ],
)
def test_released_run_predicts_and_resumes_as_it_did_in_its_release(name, caplog):
    then, records = released(name), bellmax.Run(DATA / name).metrics
    assert_scores(DATA / name, then["scores"])
    extended = then["extended"]
    run = extend(name, extended["steps"])
    assert "could not be restored" not in caplog.text
    assert run.metrics[: len(records)] == records
    last = next(record for record in reversed(run.metrics) if "loss" in record)
    expected = extended["last_record"]
    assert {key: last[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert_scores(run, extended["scores"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "episode_steps"),
    [("host", [5, 0]), pytest.param("compiled", [49, 49], marks=pytest.mark.exhaustive)],
)
def test_static_cvar_in_format_1_keeps_what_its_running_episodes_have_earned(loop, episode_steps):
    """Its updates now draw other random thresholds, so only acting matches the release."""
    name = f"runs-format-1/static-cvar-{loop}"
    assert_scores(DATA / name, released(name)["scores"])
    run = extend(name, 98)  # This is one more step in each environment, and no update.
    saved = outcome(run)["loop"]
    arrays = saved["actor"]["chosen"] if loop == "host" else saved["actors"]
    earned, steps = next(x for x in reversed(arrays) if x.shape == (2, 2) and x.dtype == "f").T
    gamma, reward = run.settings["agent.gamma"], run.settings["agent.reward_scale"]
    assert steps.tolist() == episode_steps
    assert run.summary["episodes"] - bellmax.Run(DATA / name).summary["episodes"] == sum(steps == 0)
    assert_allclose(earned, reward * (1 - gamma**steps) / (1 - gamma), rtol=1e-4)
    run = bellmax.train(out=run, settings=run.settings | {"steps": 160}, progress=False)
    assert run.summary["updates"] == released(name)["extended"]["last_record"]["updates"]


@pytest.mark.slow
def test_static_cvar_in_format_1_resumes_from_its_first_checkpoint():
    name = "runs-format-1/static-cvar-host"
    first = Checkpoint.open(DATA / name / "checkpoints/a")
    with HostLoop(bellmax.configure(settings=released(name)["command"])) as loop:
        loop.restore(first.load_loop(), first.load_table)
        loop.advance(4)
        assert loop.snapshot()["actor"]["chosen"][-1][:, 1].tolist() == [2, 2]


def test_run_in_format_2_opens():
    name = "runs-format-2/rnn-ensemble-cvar"
    assert_scores(DATA / name, released(name)["scores"])
    assert bellmax.Run(DATA / name).summary["best"]["steps"] == 96


@pytest.mark.parametrize(
    ("name", "memory"), [("novelty-host", {"": "gru", ".size": 4}), ("no-memory", {"": None})]
)
def test_memory_size_of_format_1_is_read_as_a_memory(name, memory):
    settings = bellmax.Run(DATA / "runs-format-1" / name).settings
    assert {key: settings[f"agent.memory{key}"] for key in memory} == memory
    assert "agent.memory_size" not in settings


@pytest.mark.parametrize("agent", ["r2d2", "dqn"])
def test_memory_size_for_a_value_agent_names_the_right_flag(cli, agent):
    status, _, err = cli("train", f"--agent={agent}", "--env=CartPole-v1", "--agent.memory_size=8")
    assert status == 2 and "--agent.memory.size" in err


def test_bfloat16_that_was_saved_without_its_dtype_opens():
    array = np.array([1.5, -3], ml_dtypes.bfloat16)
    assert migrations.upgrade_arrays({"x": [array.view("V2")]})["x"][0].tolist() == [1.5, -3]
