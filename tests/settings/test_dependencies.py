"""A package that is missing or broken is named, with the `pip` line that repairs it."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

import bellmax
from bellmax import UserError
from bellmax.settings import dependencies
from tests.helpers import ROOT, start, train


def pretend_installed(monkeypatch, **versions):
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda n: versions.get(n) or real(n))


def test_a_network_is_not_blamed_for_a_flax_that_does_not_import(monkeypatch):
    import flax

    Path("broken").mkdir()
    Path("broken/part.py").write_text("raise AttributeError('jax has no attribute Effect')")
    Path("my_torso.py").write_text("from flax import part\n")
    monkeypatch.setattr(flax, "__path__", [*flax.__path__, str(Path("broken").absolute())])
    pretend_installed(monkeypatch, flax="0.11.2")
    message = (
        r"Bellmax needs flax, which fails to import \(.*Effect\).* 0.11.2.*pip install .flax>="
    )
    with pytest.raises(UserError, match=message):
        train(changes={"agent.torso": "my_torso:Torso"})


def test_import_error_in_a_users_module_names_its_line():
    Path("typo_torso.py").write_text("from flax import linnen\n")
    with pytest.raises(UserError, match=r"Cannot import typo_torso: .*line 1"):
        train(changes={"agent.torso": "typo_torso:Torso"})


def test_a_broken_extra_is_not_called_missing(monkeypatch):
    Path("optuna.py").write_text("raise ValueError('bad file')")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "optuna", raising=False)
    with pytest.raises(UserError, match=r"fails to import \(ValueError: bad file\).*optuna>=4"):
        dependencies.require("optuna", extra="tune", needed_by="Tuning")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_broken_core_package_gives_one_line_from_the_command_and_from_python():
    Path("optax.py").write_text("raise ImportError('no symbol')")
    variables = {"PYTHONPATH": os.pathsep.join([str(Path.cwd()), str(ROOT)])}
    expected = "Bellmax needs optax, which fails to import (ImportError: no symbol)."
    error = start("train", "--agent=dqn", "--env=CartPole-v1", variables=variables).communicate()[1]
    assert error.startswith(f"Error: {expected}") and error.count("\n") == 1
    command = [sys.executable, "-c", "import bellmax; bellmax.train"]
    error = subprocess.run(command, env=os.environ | variables, capture_output=True).stderr.decode()
    assert expected in error.splitlines()[-1]


@pytest.mark.parametrize(
    ("package", "variable", "off"),
    [("mlflow", "MLFLOW_DISABLE_TELEMETRY", "true"), ("onnxruntime", "ORT_DISABLE_TELEMETRY", "1")],
)
def test_telemetry_is_off_before_the_package_is_imported(monkeypatch, package, variable, off):
    Path(f"{package}.py").write_text(f"import os; raise ValueError(os.environ.get('{variable}'))")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, package, raising=False)
    monkeypatch.delenv(variable, raising=False)
    with pytest.raises(UserError, match=rf"ValueError: {off}\)"):
        if package == "mlflow":
            train(track="mlflow")
        bellmax.export(ROOT / "tests/data/policy-format-1", out="policy", format="onnx")
