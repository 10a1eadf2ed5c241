import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from bellmax.hardware.workers import Worker
from tests.helpers import ROOT, assert_identical

SCRIPT = """
import sys
import gymnasium
from bellmax import envs

print("started")
make = lambda: gymnasium.make("CartPole-v1")
group = envs.Task(make).open(processes=1, metrics=lambda *_: {"jax": "jax" in sys.modules})
print(group.step(group.obs[:, 0].astype(int)).metrics[0]["jax"] == 0)
"""


def test_arrays_reach_a_worker_and_come_back_unchanged():
    arrays = [np.zeros((0, 3)), np.array(3), np.eye(2, 3, 1, bool).T, np.arange(3, dtype=">u2")]
    arrays += [np.ones(3, ml_dtypes.float8_e5m2), np.array(["text"])]
    worker = Worker(lambda parent: parent.send(parent.receive()), variables={})
    worker.send(arrays)
    echoed = worker.receive()
    assert_identical(echoed, arrays)
    assert all(array.flags.writeable for array in echoed)
    with pytest.raises(EOFError):
        worker.receive()
    worker.stop(wait_seconds=60)
    assert worker.describe_exit() == "exited with status 0"


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_worker_imports_no_jax():
    Path("scripts").mkdir()
    Path("scripts/mine.py").write_text(SCRIPT)  # It never closes its worker, and must still exit.
    Path("cloudpickle.py").write_text("raise SystemExit('The wrong module was imported.')")
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "scripts/mine.py"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == (["started", "True"], "")
