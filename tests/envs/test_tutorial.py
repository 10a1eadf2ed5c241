import re
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_environment_tutorial_runs_and_its_policy_reaches_the_goal(cli, capsys, monkeypatch):
    page = (ROOT / "docs/tutorials/environment.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    Path("corridor.py").write_text(blocks[0])
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "corridor", raising=False)
    assert cli("check", "corridor:Corridor")[0] == 0
    found = {}
    for block in blocks:
        exec(block, names := {"__name__": "example"})
        found |= names
    assert Path("corridor.png").exists()
    assert min(found["result"]["returns"]) >= 0.92 - 1e-6
    assert "Reached the goal: True" in capsys.readouterr().out
