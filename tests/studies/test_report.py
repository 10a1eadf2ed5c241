import csv
import html.parser
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from rliable import metrics

import bellmax
from bellmax.settings import flatten
from bellmax.storage import studies
from bellmax.storage.folder import RunFolder
from bellmax.studies.reports import statistics, tables

RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.gamma(2, 0.4, (2, 7, 5)).round(1)  # Runs by tasks, with ties.
PAIRS = [
    (statistics.interquartile_mean, metrics.aggregate_iqm),
    (statistics.median, metrics.aggregate_median),
    (statistics.mean, metrics.aggregate_mean),
    (statistics.optimality_gap, metrics.aggregate_optimality_gap),
]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_aggregates_match_rliable_and_intervals_match_scipy(ours, theirs):
    found = statistics.estimate(ours, list(FIRST.T), resamples=2000)
    expected = scipy.stats.bootstrap(
        list(FIRST.T),
        lambda *tasks: theirs(np.stack(tasks, axis=1)),
        n_resamples=2000,
        method="percentile",
        random_state=1,
    )
    assert_allclose(found.value, theirs(FIRST), 1e-12)
    assert_allclose(found[1:], expected.confidence_interval, atol=0.02)


def test_profiles_and_improvement_match_their_definitions():
    thresholds = np.linspace(0, 2, 11)
    expected = [np.mean(threshold < FIRST) for threshold in thresholds]
    assert_allclose(statistics.profile(list(FIRST.T), thresholds), expected)
    found = statistics.improvement(list(FIRST.T), list(SECOND.T))
    assert_allclose(found, metrics.probability_of_improvement(FIRST, SECOND))


def test_every_task_counts_equally_whatever_its_seeds():
    few, many = np.array([0.0, 1]), np.array([2.0, 2, 7, 7, 2, 7])
    for statistic, _ in PAIRS:
        assert statistic([few, many]) == pytest.approx(statistic([few, np.array([2.0, 7])]))


def write_run(path, evaluations, *, status="finished", **settings):
    """Writes the files that training would, except for the checkpoints."""
    folder = RunFolder(path)
    folder.path.mkdir(parents=True)
    config = bellmax.configure(settings={"agent": "dqn", "env": "CartPole-v1"} | settings)
    folder.write_config(
        {"format_version": 1, "versions": {"bellmax": "0"}, "settings": flatten(config)}
    )
    for number, score in enumerate(evaluations, 1):
        counts = {"steps": 100 * number, "episodes": number, "time": 0}
        folder.history.append(counts | {"return": score - 1})
        folder.history.append(counts | {"eval/return": score})
    summary = {"status": status, "steps": 100 * len(evaluations), "error": "It overflowed."}
    (folder.path / "summary.json").write_text(json.dumps(summary))


def value_of(report, statistic, method):
    rows = [r for r in report.estimates if (r["statistic"], r["method"]) == (statistic, method)]
    return rows[0]["value"]


def report(*runs, **options):
    return bellmax.report(*runs, **{"out": "report", "resamples": 100} | options)


@pytest.mark.slow
def test_score_option_chooses_final_best_or_training_return():
    write_run("runs/a", [10, 400, 200])
    write_run("runs/b", [10, 30, 100], seed=1)
    for score, expected in (("final", 150), ("best", 250), ("training", 149)):
        made = report("runs", score=score, ranges={"CartPole-v1": (0, 500)})
        assert value_of(made, "Mean return", "dqn") == expected
        assert value_of(made, "Mean", "dqn") == pytest.approx(expected / 500)
        assert ("BEST evaluation" in made.page.read_text()) == (score == "best")
    assert made.figures["curves"].axes[0].lines[0].get_ydata()[[0, -1]].tolist() == [9, 149]


@pytest.mark.slow
def test_atari_is_human_normalised_and_protocols_are_not_mixed():
    write_run("runs/pong", [14.6], env="ALE/Pong-v5")
    write_run("runs/breakout", [1.7], env="ALE/Breakout-v5", **{"protocol.frame_size": 42})
    assert value_of(report("runs"), "Mean", "dqn") == pytest.approx(0.5)
    write_run("runs/other", [1], env="ALE/Alien-v5", protocol="noop")
    with pytest.raises(bellmax.UserError, match="different protocols"):
        report("runs")


@pytest.mark.slow
@pytest.mark.parametrize(
    "game", [{"env": "ALE/Pong-v5", "env_args": {"mode": 1}}, {"env": "Pong-v4", "protocol": None}]
)
@pytest.mark.exhaustive
def test_modified_game_is_not_human_normalised(game):
    write_run("runs/a", [-3], **game)
    assert value_of(report("runs"), "Mean", "dqn") == 1


def test_different_time_limits_and_repeated_seeds_are_refused():
    write_run("runs/a", [1])
    write_run("again/a", [1], log_steps=7)
    write_run("short/a", [1], agent="iqn", max_episode_steps=50)
    for other, words in (("again", "must not count twice"), ("short", "--max_episode_steps")):
        with pytest.raises(bellmax.UserError, match=words):
            report("runs", other)
    with pytest.raises(bellmax.UserError, match="holds something else"):
        report("runs", out="short")
    assert not Path("report").exists()


@pytest.mark.slow
def test_runs_outside_a_sweep_are_named_by_what_differs():
    write_run("runs/a", [1], **{"agent.n_step": 2})
    write_run("runs/b", [2], **{"agent.n_step": 5})
    made = report("runs", baseline="dqn n_step=2")
    assert value_of(made, "Probability of improvement", "dqn n_step=5") == 1


class Text(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.slow
def test_failed_seeds_are_listed_and_names_are_escaped():
    names = ["<script>alert(1)</script>", "=1+1", r"_%&$\x^"]
    planned = [studies.Planned.of(name, "CartPole-v1", s) for name in names for s in range(2)]
    for run, status in zip(
        planned, ["finished", "failed", "finished", "running", "finished"], strict=False
    ):
        write_run(f"study/{run.folder}", [5, 9], status=status, seed=run.seed)
    studies.write_sweep(Path("study"), planned)
    made = report("study")
    for name, fate in zip(
        names, ["crashed: It overflowed", "is unfinished", "is missing"], strict=True
    ):
        assert any(f"{name} on CartPole-v1, seed 1, {fate}" in note for note in made.notes)
    page = Text(made.page.read_text())
    assert {*names, *made.notes} <= set(page.texts) and "script" not in dict(page.tags)
    sources = [given[key] for _, given in page.tags for key in ("src", "href") if key in given]
    assert len(sources) == 4 and all(source.startswith("data:") for source in sources)
    with Path("report/runs.csv").open(encoding="utf-8-sig") as file:
        assert [row["method"] for row in csv.DictReader(file)][::2] == [names[0], "'=1+1", names[2]]
    latex = Path("report/aggregates.tex").read_text()
    assert r"\_\%\&\$\textbackslash{}x\textasciicircum{} &" in latex and "<" not in latex
    assert [text.get_text() for text in made.figures["curves"].legends[0].get_texts()] == names


def test_latex_escapes_accents_symbols_and_the_start_of_a_row():
    names = ["[a]", "*b", "caf\xe9 \u03b3|\n<", "\u0436 \u6771"]
    comparison = SimpleNamespace(score="final", notes=[])
    lines = tables.to_latex([["Method"], *([name] for name in names)], comparison).splitlines()
    assert lines[5:-2] == [
        r"{[}a] \\",
        r"{*}b \\",
        r"caf\'e \ensuremath{\gamma}\textbar{} \textless{} \\",
        "\u0436 \u6771 \\\\",
    ]
