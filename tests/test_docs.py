import re

import pytest

import bellmax
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
        exec(code, names := {"__name__": "example"})
    return names


def test_the_library_pages_examples_run(capsys):
    run_examples("library.md")
    assert "[0 1 1 2 2 2 2 2 2 2]" in capsys.readouterr().out


@pytest.mark.usefixtures("optimised")
def test_the_offline_example_finds_the_better_policy(capsys):
    names = run_examples("offline.md")
    result = names["result"]
    assert (result["verdict"], capsys.readouterr().out.split()[-1]) == ("better", "call")
    assert result["logged_value"] == pytest.approx(names["bought"].mean())


def test_the_separate_collector_runs():
    assert run_examples("rollouts.md")["carry"].shape == (4, 16)


def test_the_example_environment_is_learned():
    walk = run_examples("compiled.md")["Walk"]
    run = bellmax.train("pqn", walk, loop="compiled", steps=30_000, progress=False)
    assert run.summary["evaluation"]["mean_return"] == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
