"""Folders that a release wrote. Its first run, data set and export are tested beside their code."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax.exporting.runtime import Policy
from tests.helpers import ROOT

DATA = ROOT / "tests/data"
RECURRENT = json.loads((DATA / "recurrent-run-format-1.json").read_text())


def assert_predicts_as_released(policy):
    obs = np.array(RECURRENT["obs"], np.float32)
    first = policy.predict(obs, memory=None)
    found = policy.predict(obs[::-1], memory=first.memory, levels=[0.25, 0.75])
    for name, expected in RECURRENT["second_step"].items():
        assert_allclose(getattr(found, name), expected, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_a_run_with_a_memory_and_an_ensemble_opens_and_continues():
    out = shutil.copytree(DATA / "recurrent-run-format-1", "run")
    for checkpoint in ("last", "best"):  # Its last evaluation was its best.
        assert_predicts_as_released(bellmax.load(out, checkpoint=checkpoint))
    records = bellmax.Run(out).metrics
    run = bellmax.train(out=out, settings=RECURRENT["command"] | {"steps": 300}, progress=False)
    assert run.metrics[: len(records)] == records
    assert (run.summary["steps"], run.summary["updates"]) == (300, 24)


@pytest.mark.slow
def test_an_export_in_format_2_loads_and_can_be_renewed():
    assert_predicts_as_released(bellmax.load(DATA / "policy-format-2"))
    assert_predicts_as_released(Policy(bellmax.export(DATA / "policy-format-2", out="new")))


def test_the_programs_of_an_export_in_format_2_run():
    assert_predicts_as_released(Policy(DATA / "policy-format-2"))


def test_a_sweep_in_format_1_plans_the_same_folders():
    out = shutil.copytree(DATA / "sweep-format-1", "study")
    released = json.loads((DATA / "sweep-format-1/sweep.json").read_text())["runs"]
    grid = {"agent.gamma": [0.9, 0.99]}
    planned = bellmax.sweep("dqn", "CartPole-v1", out=out, grid=grid, dry_run=True)
    assert [run["path"] for run in planned] == [f"study/{run['folder']}" for run in released]
