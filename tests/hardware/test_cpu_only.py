"""`--device=cpu` beside an accelerator plug-in that fails to start."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, TINY, flags

pytestmark = pytest.mark.slow

PLUG_IN = """
import pathlib
from jax._src import xla_bridge

def start():
    pathlib.Path("opened").touch()
    raise RuntimeError("no driver")

xla_bridge.register_backend_factory("broken", start, priority=400, fail_quietly=False)
"""


def run_beside_the_plug_in(script, *arguments):
    variables = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": ""}
    command = [sys.executable, "-c", PLUG_IN + script, *arguments]
    subprocess.run(command, env=variables, check=True)


def test_the_command_never_opens_the_accelerator():
    script = "from bellmax.launch.main import main; main()"
    run_beside_the_plug_in(script, "train", *flags(TINY), "--device=cpu", "--loop=compiled")
    assert not Path("opened").exists()


@pytest.mark.exhaustive
def test_python_trains_although_the_accelerator_fails():
    run_beside_the_plug_in(
        "from tests.helpers import *; bellmax.train(**TINY, out='a', device='cpu')"
    )
    assert Path("a/summary.json").exists()
