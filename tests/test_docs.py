import re

import pytest

import bellmax
from bellmax.agents import Agent
from bellmax.settings import override
from notebooks.stand_in import customers_like_hillstroms
from tests.helpers import ROOT, train

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def examples_on(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def run_examples(page):
    names = {}
    for code in examples_on(page):
        exec(code, names := {"__name__": "example"})
    return names


@pytest.mark.slow
def test_the_ideas_in_the_tutorial_pass_their_checks_and_train(monkeypatch, tmp_path):
    blocks = examples_on("tutorials/idea.md")
    module = "\n".join(block for block in blocks if block.startswith("# ideas.py"))
    (tmp_path / "ideas.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    bellmax.check("ideas:cauchy", settings={"agent": "dqn"})
    bonus = bellmax.load(train("bonus", {"agent.novelty": "ideas:FarFromMean"}))
    assert bonus.weights.collections["FarFromMean"]["mean"].any()
    assert run_examples("tutorials/idea.md")["run"].summary["steps"] == 3_000


@pytest.mark.exhaustive
def test_the_library_pages_examples_run(capsys):
    run_examples("library.md")
    assert "[0 1 1 2 2 2 2 2 2 2]" in capsys.readouterr().out


@pytest.mark.exhaustive
@pytest.mark.usefixtures("optimised")
def test_the_offline_tutorial_finds_the_best_action_in_a_table_like_its_download(monkeypatch):
    customers = customers_like_hillstroms()
    monkeypatch.setattr("pandas.read_csv", lambda url: customers)
    result = run_examples("offline.md")["result"]
    assert (result["verdict"], result["baselines"]["single_action"]["name"]) == (
        "better",
        "always Mens E-Mail",
    )
    assert result["logged_value"] == pytest.approx(customers["visit"].mean())


@pytest.mark.slow
def test_the_off_policy_evaluation_example_ranks_its_rules():
    ranked = run_examples("ope.md")["result"]["candidates"]
    assert [one["verdict"] for one in ranked] == ["better", "cannot tell"]


@pytest.mark.slow
def test_the_examples_of_a_network_of_ones_own_run():
    assert run_examples("networks.md")["run"].settings["agent.ceiling"] == 200


@pytest.mark.slow
def test_the_guide_for_users_of_stable_baselines3_runs():
    names = run_examples("from-stable-baselines3.md")
    assert names["run"].summary["steps"] == 2_000
    assert names["records"] == names["tuned"].metrics


@pytest.mark.slow
def test_the_examples_of_demonstrations_and_of_a_callback_run():
    records = run_examples("fine-tuning.md")["run"].metrics
    assert min(record["margin_loss"] for record in records if "loss" in record) > 0
    assert run_examples("watching.md")["run"].summary["status"] == "stopped"


@pytest.mark.slow
def test_the_separate_collector_runs():
    assert run_examples("agents/rollouts.md")["carry"].shape == (4, 16)


@pytest.mark.slow
def test_the_example_environment_is_learned():
    walk = run_examples("compiled.md")["Walk"]
    run = bellmax.train("pqn", walk, loop="compiled", steps=30_000, progress=False)
    assert run.summary["evaluation"]["mean_return"] == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", Agent.choices)
def test_each_agent_has_a_page_with_a_curve_and_its_true_settings(name):
    page = (ROOT / f"docs/agents/{name}.md").read_text(encoding="utf-8")
    assert f"(../images/agents/{name}.png)" in page
    rows = re.findall(r"^\| `--agent\.([\w.]+)` \| (\S+) \| (\S+) \|", page, re.M)
    assert rows
    agent = Agent.choices[name]()
    assert override(agent, {flag: default for flag, default, _ in rows}) == agent
    if not agent.needs_data:
        tuned = bellmax.configure(agent=name, env="CartPole-v1").agent
        assert override(tuned, {flag: value for flag, _, value in rows}) == tuned
