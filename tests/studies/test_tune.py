import html.parser
import json
import math
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import bellmax
from bellmax.agents import Agent
from bellmax.launch.flagfiles import expand_flagfiles
from bellmax.launch.flags import as_settings
from bellmax.settings import flatten
from bellmax.studies import dispatch
from bellmax.studies.tuning import confirmation, page, pruning
from tests.helpers import ROOT, TINY, assert_identical, flags, logged_steps, outcome, start
from tests.studies.fakes import FakePool, Killed

RATE = "agent.optimizer.learning_rate"
WIDE = {RATE: "log:1e-6..1"}
TUNE = ["tune", "--agent=dqn", "--env=CartPole-v1", "--out=search"]


def peak(settings, done):
    """Returns a score that is highest at a learning rate of 0.01."""
    return done * (100 - (math.log10(settings[RATE]) + 2) ** 2) + settings["seed"] % 2


@pytest.fixture
def drawing_pool(monkeypatch):
    pytest.importorskip("optuna")
    pool = FakePool(peak)
    monkeypatch.setattr(dispatch, "LocalPool", lambda *_, **__: pool)
    monkeypatch.setattr(dispatch, "_POLL_SECONDS", 0)
    return pool


@pytest.fixture
def pool(drawing_pool, monkeypatch):
    monkeypatch.setattr(page, "write", lambda *_: "")
    return drawing_pool


@pytest.fixture
def data():
    arrays = {"observations": np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)}
    arrays |= {"actions": np.arange(40) % 2, "rewards": np.ones(40)}
    np.savez("logs.npz", **arrays, terminals=np.arange(40) % 5 == 4)
    return str(bellmax.import_data("logs.npz", out="data").path)


def tune(out="search", agent="dqn", **options):
    options = {"search": WIDE, "start": {RATE: 1e-6}, "progress": False} | options
    return bellmax.tune(agent, "CartPole-v1", out=out, **options)


def space(agent="dqn", **options):
    return bellmax.tune(agent, "CartPole-v1", out="search", dry_run=True, **options)["space"]


def states(result):
    return [trial["state"] for trial in result["trials"]]


@pytest.mark.slow
def test_search_finds_the_optimum_and_confirms_it_on_fresh_seeds(pool):
    result = tune(trials=30)
    assert result["trials"][0]["values"] == {RATE: 1e-6}
    assert result["trials"][0]["score"] == 100 - 16 + 0.5
    assert abs(math.log10(result["values"][RATE]) + 2) < 0.2 and result["verdict"] == "better"
    assert [run["score"] for run in result["confirmation"]["start"]] == [84, 85, 84, 85, 84]
    assert [run["seed"] for run in result["confirmation"]["winner"]] == list(range(1000, 1005))
    distances = [abs(math.log10(trial["values"][RATE]) + 2) for trial in result["trials"]]
    assert np.median(distances[15:]) < 1  # Random draws have 1.5.

    pruned = [trial["number"] for trial in result["trials"] if trial["state"] == "pruned"]
    assert pruned and min(pruned) >= 4
    assert all(logged_steps(f"search/trials/trial-{n}/seed-101") < 50_000 for n in pruned)
    kept = [str(path.parent) for path in Path("search").rglob("checkpoints")]
    assert kept == [result["confirmation"]["winner"][0]["path"]]

    written = as_settings(expand_flagfiles(["--flagfile=search/best.flags"]))
    best = bellmax.configure(agent="dqn", env="CartPole-v1", settings=result["values"])
    assert bellmax.configure(settings=written) == best


def test_trial_score_is_the_last_evaluation(pool):
    pool.score = lambda settings, done: 10 if settings["agent.double"] else 99 if done < 1 else 5
    result = tune(search={"agent.double": [True, False]}, start={}, trials=9)
    assert [trial["score"] for trial in result["trials"]] == [10, 5]  # No point is tried twice.
    assert (result["winner"], result["verdict"]) == (0, "not better")
    assert "No trial beat the starting point" in Path("search/best.flags").read_text()


def test_lucky_winner_is_not_confirmed(pool):
    pool.score = lambda settings, _: settings[RATE] * (1 if settings["seed"] < 1000 else -1)
    result = tune(trials=3)
    assert result["winner"] != 0 and result["verdict"] == "not better"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_killed_search_repeats_no_work(pool, workers):
    pool.size = workers
    options = {"trials": 10, "confirm_seeds": "7-8", "prune": False}
    whole, kills = tune("whole", **options), 0
    pool.evaluated.clear()
    while True:
        pool.evaluations_left = 7 * workers
        try:
            result = tune(**options)
            break
        except Killed:
            kills += 1
    assert kills > 4 and states(result) == ["finished"] * 10
    assert len(pool.evaluated) == len(set(pool.evaluated)) == (10 + 2) * 2 * 5
    if workers == 1:
        assert result["trials"] == whole["trials"]


def test_more_trials_extend_a_search_and_other_changes_are_refused(pool):
    first = tune(trials=2)
    pool.evaluated.clear()
    assert tune(trials=2) == first and not pool.evaluated
    longer = tune(trials=3, log_steps=7, checkpoint_seconds=9)
    assert longer["trials"][:2] == first["trials"] and len(longer["trials"]) == 3
    for change, words in [
        ({"steps": 60_000}, "--steps: 50000 -> 60000"),
        ({"eval_episodes": 3}, "--eval_episodes: 10 -> 3"),
        ({"seeds": "100"}, "--seeds: 100,101 -> 100"),
        ({"start": {RATE: 1e-5}}, f"--{RATE}: 1e-06 -> 1e-05"),
        ({"search": {RATE: "log:1e-6..2"}}, f"--search.{RATE}: log:1e-06..1 -> log:1e-06..2"),
    ]:
        with pytest.raises(bellmax.UserError, match=words):
            tune(**change)
    with pytest.raises(bellmax.UserError, match="a folder of its own"):
        bellmax.sweep("dqn", "CartPole-v1", out="search")
    record = json.loads(Path("search/tune.json").read_text())
    Path("search/tune.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(bellmax.UserError, match="Upgrade Bellmax"):
        tune()


def test_search_of_format_1_resumes(pool):
    shutil.copytree(ROOT / "tests/data/search-format-1", "search")
    result = tune(trials=3)
    assert states(result) == ["finished"] * 3 and result["trials"][0]["score"] == 100 - 16 + 0.5
    trained = {Path(out).parent.name for out, _ in pool.evaluated if "trials" in Path(out).parts}
    assert trained == {"trial-2"}


def test_search_over_the_former_memory_size_continues(pool):
    shutil.copytree(ROOT / "tests/data/recurrent-search-format-1", "search")
    pool.score = lambda settings, done: done * settings.get("agent.memory.size", 1)
    search = {"agent.memory": "none,gru", "agent.memory.size": "4,8,16"}
    given = {"search": search, "start": {"agent.memory.size": 4}, "seeds": "100"}
    result = tune(agent="recurrent_ppo", trials=9, prune=False, **given)
    sizes = {trial["values"].get("agent.memory.size"): trial["score"] for trial in result["trials"]}
    assert sizes == {None: 1, 4: 4, 8: 8, 16: 16} and len(result["trials"]) == 4
    trained = {Path(out).parent.name for out, _ in pool.evaluated if "trials" in Path(out).parts}
    assert trained == {"trial-3"}
    assert "--agent.memory.size=16" in Path("search/best.flags").read_text()


def test_bad_combinations_and_divergence_fail_only_their_trials(pool):
    pool.score = lambda settings, _: "The loss is NaN." if settings["agent.n_step"] == 1 else 1
    search = {"agent.target": "hard,none", "agent.n_step": [1, 8]}
    result = tune(search=search, start={})
    errors = {tuple(trial["values"].values()): trial["error"] for trial in result["trials"]}
    assert errors.pop((8, "hard")) is None
    assert errors.pop((1, "hard")) == "Seed 100: The loss is NaN."
    assert ["needs a second network" in error for error in errors.values()] == [True, True]
    pool.evaluated.clear()
    assert tune(search=search, start={}) == result and not pool.evaluated


def test_a_trial_whose_process_is_lost_resumes_with_the_next_command(pool, cli):
    command = [*TUNE, f"--search.{RATE}=log:1e-6..1", "--trials=2", "--json"]
    pool.score = lambda settings, done: None if done > 0.5 else 1
    status, _, error = cli(*command)
    assert status == 1 and "No trial finished" in error and "killed by signal 9" in error
    assert len(list(Path("search").rglob("checkpoints"))) == 2
    pool.score, pool.evaluated = peak, []
    status, out, _ = cli(*command)
    assert (status, states(json.loads(out))) == (0, ["finished"] * 2)
    assert pool.evaluated[0][1] == 30_000


def test_every_kind_of_range_and_choice_reaches_the_runs(pool):
    seen = []
    pool.score = lambda settings, done: seen.append(settings) or 0
    search = {
        "agent.gamma": "0..1",
        "agent.n_step": "log:2..30",
        "agent.explore.schedule.decay_steps": "5%..50%",
        "agent.torso.sizes": "8,8;16",
        "agent.replay": ["uniform", "prioritized"],
        "agent.replay.alpha": "0.1..0.2",
        "env.sutton_barto_reward": "true,false",
    }
    tune(search=search, start={}, trials=8, seeds=[3], confirm_seeds=[4], batch_size=7)
    drawn = [settings for settings in seen if settings["agent.gamma"] != 0.995]
    for settings in drawn:
        assert 0 < settings["agent.gamma"] < 1 and settings["agent.n_step"] in range(2, 31)
        assert 5 <= float(settings["agent.explore.schedule.decay_steps"].removesuffix("%")) <= 50
        assert 0.1 <= settings.get("agent.replay.alpha", 0.1) <= 0.2 and settings["batch_size"] == 7
    assert len({settings["agent.gamma"] for settings in drawn}) == 7
    assert {str(settings["agent.torso.sizes"]) for settings in drawn} == {"[8, 8]", "[16]"}
    assert {"agent.replay.alpha" in settings for settings in drawn} == {True, False}
    assert {settings["env_args"]["sutton_barto_reward"] for settings in drawn} == {True, False}


@pytest.mark.parametrize("agent", [*Agent.choices, "examples.agent:Residual"])
def test_every_agent_accepts_the_bounds_of_its_default_space(agent, data):
    given = {"data": data} if agent in ("bc", "cql", "bcq", "iql") else {}
    found = space(agent, **given)
    assert RATE in found and ("agent.gamma" in found) == (agent != "bc")
    for end in (0, -1):
        ends = {
            name: text.removeprefix("log:").replace("..", ",").split(",")[end]
            for name, text in found.items()
        }
        config = bellmax.configure(agent=agent, env="CartPole-v1", settings=ends, **given)
        assert flatten(config)[RATE] == float(ends[RATE])


def test_default_space_follows_the_parts_and_omits_fixed_settings():
    usual = space()
    assert usual[RATE] == "log:0.0002..0.02" and usual["batch_size"] == "32,64,128"
    assert space(start={RATE: 1e-9}) == usual
    assert usual.keys() - space(settings={RATE: 1e-3}).keys() == {RATE}
    assert not [name for name in space(epsilon=0.1) if "explore" in name]
    assert "agent.replay.alpha" in space(settings={"agent.replay": "prioritized"}).keys() - usual
    assert "agent.n_step" not in space("iqn", settings={"agent.risk": "static_cvar"})
    assert space(preset={RATE: 0.1})[RATE] == "log:0.01..1"
    assert RATE in space(bellmax.agents.DQN())
    own = {"agent.dueling": "true,false"}
    assert space(search=own) == own and space(search=own, add_usual=True) == usual | own


def test_flag_for_a_searched_setting_sets_its_starting_value(cli):
    Path("flags.txt").write_text("--seed=0\n--agent.gamma=0.5\n")
    status, out, _ = cli(*TUNE, "--flagfile=flags.txt", "--search.agent.gamma=0.9..1", "--dry_run")
    assert (status, out.split()) == (0, ["--search.agent.gamma=0.9..1", "--start.agent.gamma=0.5"])


def test_offline_trials_have_one_budget_and_need_an_environment(pool, data):
    with pytest.raises(bellmax.UserError, match="Add --env"):
        bellmax.tune("cql", data=data, out="search")
    seen = []
    pool.score = lambda settings, _: seen.append(settings)
    with pytest.raises(bellmax.RunError):
        tune(agent="cql", data=data, search={"batch_size": [1, 64]}, start={}, holdout=0)
    budgets = {settings["batch_size"]: settings["updates"] for settings in seen}
    assert budgets[1] == budgets[64]


def test_pruning_compares_the_same_seeds_at_the_same_steps():
    peers = [[[(50, score), (100, 99)], [(50, 10 * score), (100, 99)]] for score in (1, 2, 3, 4, 5)]

    def should_prune(*curves, peers=peers, budget=100):
        return pruning.should_prune(curves, peers, budget)

    assert should_prune([(50, 2.9)], []) and not should_prune([(50, 3)], [])
    assert should_prune([], [(52, 29)]) and not should_prune([(50, 0)], [(52, 33)])
    assert not should_prune([(25, 3), (50, 0)], [])  # One bad evaluation is forgiven.
    assert not should_prune([(50, 0)], [], peers=peers[:3])
    assert not should_prune([(50, 0)], [], budget=200)
    assert not should_prune([(100, 0)], [(100, 0)])


@pytest.mark.parametrize(
    ("old", "new", "word"),
    [
        ([1, 2, 3, 4], [11, 13, 12, 15], "better"),
        ([1, 2, 3, 4], [0, 30, 3, 5], "unclear"),
        ([1, 2, 3, 4], [2, 1, 3, 3], "not better"),
        ([1, 2], [11, 12], "unclear"),
        ([1, 2, 3, 4], [11, 13, 12, None], "not better"),
        ([None, None], [1, 2], "better"),
        ([1, 2, 3, None], [0, 1, 3, 99], "not better"),
    ],
)
def test_the_verdict_agrees_with_a_paired_t_test(old, new, word):
    groups = [
        [confirmation.Outcome(seed, path, score) for seed, score in enumerate(scores)]
        for path, scores in (("old", old), ("new", new))
    ]
    verdict = confirmation.compare(*groups)
    assert verdict.word == word
    if None not in old + new and len(old) > 2:
        low, high = scipy.stats.ttest_rel(new, old).confidence_interval()
        assert f"{low:.4g} to {high:.4g}" in verdict.text


@pytest.mark.slow
def test_page_escapes_text_and_loads_no_other_file(drawing_pool):
    nasty = "<script src=//example.org>$\\x$"
    drawing_pool.score = lambda settings, _: 1 if settings["agent.double"] else nasty
    search = {"agent.double": "true,false", "env.sutton_barto_reward": [False, nasty]}
    result = tune(search=search, start={}, confirm_seeds="7")
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path(result["page"]).read_text())
    assert result["summary"] in texts and nasty in texts and f"Seed 100: {nasty}" in texts
    sources = [(tag, a["src"][:5]) for tag, a in tags if {"src", "href"} & a.keys()]
    assert sources == [("img", "data:")] * 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--search.agent.gama=0..1"], "Did you mean --agent.gamma"),
        (["--search.agent.gamma=0.9..2"], "at most 1"),
        (["--search.agent.gamma=1..0.9"], "LOW must be below HIGH"),
        (["--search.agent.gamma=log:0..1"], "LOW must be above 0"),
        (["--search.agent.gamma=0...1"], "In --search.agent.gamma"),
        (["--search.agent.gamma=0.9"], "--agent.gamma=VALUE fixes"),
        (["--search.agent.n_step=1..2.5"], "must be integers"),
        (["--search.agent.replay=uniform,priority"], "Did you mean prioritized"),
        (["--search.agent.replay.alpha=0..1"], "--agent.replay=prioritized"),
        (["--search.steps=10..20"], "cannot be searched"),
        (["--search=agent.gamma"], "--search.SETTING="),
        (["--start.agent.dueling=false"], "not among the searched"),
        (["--start.agent.gamma=2"], "at most 1"),
        (["--seed=3"], "--seeds in place of --seed"),
        (["--seeds=1000"], "would not be fresh"),
        (["--confirm_seeds=x"], "--confirm_seeds must list"),
        (["--eval_episodes=0"], "--eval_episodes above 0"),
        (["--trials=0"], "at least 1"),
        (["--env=CartPole-v9"], "Did you mean CartPole-v1"),
    ],
)
def test_mistakes_are_explained_before_anything_starts(cli, monkeypatch, arguments, words):
    monkeypatch.delattr(dispatch, "LocalPool")
    status, _, error = cli(*TUNE, *arguments)
    assert status == 2 and words in error
    assert not list(Path().iterdir())


def test_tuple_range_foreign_folder_and_missing_optuna_are_refused(monkeypatch):
    with pytest.raises(bellmax.UserError, match="ambiguous"):
        tune(search={RATE: (1e-5, 1e-2)})
    Path("mine/trials").mkdir(parents=True)
    with pytest.raises(bellmax.UserError, match="holds trials, but no search"):
        tune("mine")
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(bellmax.UserError, match=r"pip install .optuna"):
        tune()
    assert not Path("search").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_killed_search_resumes_real_runs_and_its_flagfile_repeats_the_winner(cli):
    pytest.importorskip("optuna")
    settings = TINY | {"steps": 3000, "eval_episodes": 1, "eval_steps": "100%"}
    command = [*TUNE, *flags(settings), "--seeds=1", "--confirm_seeds=2", "--workers=1", "--json"]
    command += [f"--search.{RATE}=0.002,1e30"]
    run = "search/trials/trial-0/seed-1"
    process = start(*command)
    while not logged_steps(run) and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    process.wait()
    status, out, error = cli(*command)
    process.communicate()
    result = json.loads(out)
    assert (status, states(result)) == (0, ["finished", "failed"]), error
    assert "NaN or infinite" in result["trials"][1]["error"]
    assert "Resumed at step" in Path(f"{run}.log").read_text()
    assert cli("train", "--flagfile=search/best.flags", "--seeds=1-2", "--out=again")[0] == 0
    evaluation = bellmax.Run("again/seed-1").summary["evaluation"]
    assert result["trials"][0]["score"] == evaluation["mean_return"]
    assert_identical(outcome("again/seed-2"), outcome(result["confirmation"]["winner"][0]["path"]))
