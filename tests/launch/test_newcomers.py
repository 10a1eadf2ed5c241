import re
from pathlib import Path

import pytest

import bellmax
from bellmax import UserError
from bellmax.presets import PRESETS
from bellmax.settings import flatten, synonyms
from tests.helpers import TINY, flags

TRAIN = ["train", "--agent=dqn", "--env=CartPole-v1"]


def test_help_and_list_are_short_unless_the_full_form_is_asked_for(cli):
    short, full = (cli(*TRAIN, flag)[1] for flag in ("--help", "--helpfull"))
    count = [len(re.findall(r"^  --", text, re.M)) for text in (short, full)]
    assert len(short.splitlines()) < 50 and "--agent.optimizer.learning_rate=" in short
    assert f"--helpfull lists {count[1] - count[0]} more" in short
    assert len(cli("list")[1].splitlines()) < 25
    assert all(name in cli("list", "--all")[1] for name in PRESETS)
    assert "iqn/cartpole" in cli("list", "iqn")[1] and "dqn/" not in cli("list", "iqn")[1]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ([*TRAIN, "--lr=0.1"], "Did you mean --agent.optimizer.learning_rate?"),
        ([*TRAIN, "--total-timesteps", "5"], "Did you mean --steps?"),
        ([*TRAIN, "--buffer_size=5"], "Did you mean --agent.replay.capacity_steps?"),
        ([*TRAIN, "--n_steps=5"], "Did you mean --agent.n_step?"),
        ([*TRAIN, "--agent=pqn", "--n_steps=5"], "Did you mean --agent.segment_steps?"),
        ([*TRAIN, "--ent_coef=5"], "is --agent.entropy.weight here"),
        (["train", "--algo=dqn", "--env=CartPole-v1"], "Did you mean --agent?"),
    ],
)
def test_other_libraries_names_get_the_right_hint(cli, arguments, hint):
    status, _, said = cli(*arguments)
    assert status == 2 and hint in said


def test_every_hint_names_a_setting():
    agents = ("c51", "qrdqn", "recurrent_ppo")
    names = {n for a in agents for n in flatten(bellmax.configure(agent=a, env="CartPole-v1"))}
    assert set(synonyms._OURS) - names == {"out"}


@pytest.mark.parametrize(
    ("source", "place"),
    [
        ("x = 1\ny = x + z\n", "NameError: name 'z' is not defined (mine.py, line 2: y = x + z)"),
        ("\nimport absent_package\n", "(mine.py, line 2: import absent_package)"),
        ("x = 1\ndef f(:\n", "(mine.py, line 2: def f(:)"),
    ],
)
def test_a_plug_ins_import_error_gives_its_file_and_line(cli, monkeypatch, source, place):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("mine.py").write_text(source)
    status, _, said = cli(*TRAIN, "--agent.loss=mine:f")
    assert status == 2 and place in said


@pytest.mark.slow
def test_a_dry_run_traces_the_loss_and_writes_nothing(cli, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("faulty.py").write_text(
        "def f(prediction, target, levels):\n    return prediction @ target\n"
    )
    assert cli("train", *flags(TINY), "--dry_run")[:2] == (0, "The dry run found nothing wrong.\n")
    status, _, said = cli("train", *flags(TINY), "--dry_run", "--agent.loss=faulty:f")
    assert status == 2 and "faulty.py, line 2" in said
    sweep = ["sweep", "--agents=dqn", "--envs=CartPole-v1", "--out=study", "--dry_run"]
    status, _, said = cli(*sweep, "--agent.loss=faulty:f")
    assert status == 2 and "faulty.py, line 2" in said
    assert not Path("runs").exists() and not Path("study").exists()


@pytest.mark.parametrize(
    "flag",
    [
        "--warmup_steps=1e30",
        "--updates_per_cycle=1e12",
        "--agent.head.cosines=1e10",
        "--steps_per_update=1e300",
        "--agent.torso.sizes=64,1e20",
        "--agent.n_step_stop_steps=1e12",
        "--env_args=" + '{"a":' + "[" * 5000 + "]" * 5000 + "}",
        "--env_args=" + '{"a":' + "[" * 400 + "]" * 400 + "}",
    ],
    ids=lambda flag: flag[:30],
)
def test_value_over_its_limit_is_refused_with_its_flag_named(cli, flag):
    status, _, said = cli(*TRAIN, "--agent=iqn", flag)
    assert (
        status == 2 and said.startswith(f"Error: {flag.split('=')[0]} must be") and len(said) < 400
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"updates_per_cycle": 10**6}, {"agent.head.num_quantiles": 2_000}]
)
def test_memory_error_names_the_unusually_large_setting(change, monkeypatch):
    monkeypatch.setattr("bellmax.hardware.memory.available_bytes", lambda: 3e6)
    with pytest.raises(UserError, match=f"Lower --{next(iter(change))}"):
        bellmax.train(settings=TINY | {"agent": "qrdqn"} | change, dry_run=True)


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["host", "compiled"])
@pytest.mark.exhaustive
def test_unbounded_integer_settings_accept_huge_values(loop):
    config = bellmax.configure(settings=TINY | {"agent.replay": "prioritized", "loop": loop})
    unlimited = {
        entry.name: 10**30
        for entry in bellmax.settings.tree.walk(config)
        if "int" in re.findall(r"\w+", str(entry.field.kind))
        and "at_most" not in entry.field.metadata
    }
    del unlimited["env_groups"]  # At most the number of environments.
    if loop == "compiled":
        del unlimited["episodes"]
    settings = flatten(config) | unlimited | {"eval_episodes": 1}
    assert bellmax.train(settings=settings, progress=False).summary["steps"] == 400


def test_help_shows_the_preset_and_leaves_out_what_the_run_would_not_use(cli):
    command = ["train", "--preset=rainbow/atari-paper", "--env=ALE/Pong-v5", "--helpfull"]
    assert "  --agent.noise_cut=2" in cli(*command)[1]
    without_noise = cli(*command, "--agent.noise=none")[1]
    assert "  --agent.noise_cut=" not in without_noise
    assert "  --preset=rainbow/atari-paper\n" in without_noise


CURE = ["--agent.explore=epsilon_greedy", "--agent.explore.floor=0.01"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        (["--eval_stochastic"], None),
        (["--agent.noise=none"], None),
        (["--agent.noise=none", "--agent.explore=greedy"], "Nothing explores"),
        (["--agent.noise=none", "--epsilon=0"], "Nothing explores"),
        (["--agent.noise=none", *CURE], None),
        (["--agent.noise=none", *CURE, "--eval_stochastic"], "--eval_stochastic has no effect"),
        (["--agent.noise=none", "--agent.explore=boltzmann", "--eval_stochastic"], None),
    ],
)
def test_rainbow_gets_a_warning_only_if_the_flags_rule_out_exploration(cli, changes, warning):
    status, _, err = cli("train", "--agent=rainbow", "--env=CartPole-v1", "--dry_run", *changes)
    assert status == 0
    for text in ("Nothing explores", "--eval_stochastic has no effect"):
        assert (text in err) == (text == warning)


@pytest.mark.slow
def test_a_finished_run_names_its_budget(cli):
    command = ["train", *flags(TINY), "--out=run"]
    cli(*command)
    assert "is finished. Raise --steps to train further." in cli(*command)[2]
