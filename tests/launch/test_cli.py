import json
from pathlib import Path

import pytest

import bellmax
from bellmax.launch.evaluate import show_return
from tests.helpers import TINY, assert_identical, flags, outcome, start

TRAIN = ["train", *flags(TINY)]
PQN = ["train", "--agent=pqn", "--env=CartPole-v1"]


@pytest.mark.slow
def test_command_runs_beside_files_named_like_our_packages():
    for name in ("agents", "networks", "losses", "replay", "launch"):
        Path(f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    process = start(*TRAIN, "--eval_episodes=1", "--processes", "1")
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert "400 steps" in out and "Mean return" in out
    assert "parameters on cpu" in err and "\r" not in err
    assert [path.name for path in Path("runs").iterdir()] == ["dqn-CartPole-v1-seed0"]


@pytest.mark.slow
def test_the_flagfile_repeats_the_run_and_eval_reads_it(cli):
    extra = ["--agent=qrdqn", "--agent.risk=cvar", "--agent.risk.level", "0.5", "--noagent.double"]
    assert cli(*TRAIN, *extra, "--out=first")[0] == 0
    status, out, _ = cli("train", "--flagfile", "first/flags.txt", "--out=second", "--json")
    assert (status, json.loads(out)["steps"]) == (0, 400)
    assert_identical(outcome("first"), outcome("second"))
    result = json.loads(cli("eval", "second", "--episodes=3", "--json", "--agent.risk=wang")[1])
    assert result["mean_return"] == pytest.approx(sum(result["returns"]) / 3)


@pytest.mark.slow
def test_a_users_part_brings_its_own_flags(cli):
    Path("my_backup.py").write_text(
        "import jax\n"
        "from bellmax.agents import Backup\n"
        "class Boltzmann(Backup):\n"
        "    temperature: float = 1.0\n"
        "    def policy(self, scores, mask):\n"
        "        return jax.nn.softmax(scores / self.temperature), 0 * scores[:, 0]\n"
    )
    chosen = ["--agent.backup=my_backup:Boltzmann", "--agent.backup.temperature=0.5"]
    assert cli(*TRAIN, *chosen, "--out=run")[0] == 0
    assert bellmax.Run("run").settings["agent.backup.temperature"] == 0.5
    assert "--agent.backup.temperature=0.5" in cli(*TRAIN, *chosen, "--help")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["train"], "Choose an agent"),
        (["train", "--agent=dqn"], "Choose an environment"),
        (["train", "--agnet=dqn", "--env=CartPole-v1"], "Did you mean --agent?"),
        ([*TRAIN, "--agent=iqm"], "Did you mean iqn?"),
        ([*TRAIN, "--env=cartpole"], "Did you mean CartPole-v1?"),
        ([*TRAIN, "--env=ALE/Pnog-v5"], "Did you mean ALE/Pong-v5?"),
        ([*TRAIN, "--env=Pendulum-v1"], "discrete actions"),
        ([*TRAIN, '--env_args={"nope": 1}'], "Check --env_args"),
        ([*TRAIN, "--stpes=5"], "Did you mean --steps?"),
        ([*TRAIN, "--steps"], "--steps"),
        ([*TRAIN, "--steps=-5"], "at least 1"),
        ([*TRAIN, "extra"], "Unexpected argument 'extra'"),
        ([*TRAIN, "--agent.backup.omega=5"], "--agent.backup=mellowmax"),
        ([*TRAIN, "--agent.risk=cvar"], "scalar head has none"),
        ([*TRAIN, "--agent.explore.floor=0.1,0.2"], "lists 2 values"),
        ([*TRAIN, "--agent.torso=nature"], "needs images"),
        ([*TRAIN, "--protocol=noop"], "is for ALE/ games"),
        ([*TRAIN, "--processes=2"], "raise --num_envs"),
        ([*TRAIN, "--device=tpu:9"], "There is no device"),
        ([*TRAIN, "--flagfile=absent"], "Cannot read the flagfile"),
        ([*TRAIN, "--out=/dev/null/run"], "Cannot write to"),
        ([*TRAIN, "--agent.torso.sizes=65536,65536,65536,65536"], "Lower --agent.torso.sizes"),
        ([*TRAIN, "--batch_size=2e9"], "--batch_size must be"),
        ([*TRAIN, "--num_envs=2e9", "--updates_per_cycle=1"], "--num_envs must be"),
        (
            [
                "train",
                "--agent=dqn",
                "--env=ALE/Pong-v5",
                "--steps=1e9",
                "--agent.replay.capacity_steps=1e9",
            ],
            "Lower --agent.replay.capacity_steps",
        ),
        ([*PQN, "--batch_size=64"], "not used by pqn"),
        ([*PQN, "--agent.n_step=3"], "--agent=dqn"),
        ([*PQN, "--seeds=3-1"], "such as 0-15"),
        ([*PQN, "--seeds=0-1", "--seed=5"], "takes the place of --seed"),
        ([*PQN, "--loop=compiled", "--episodes=5"], "use --loop=host"),
        ([*PQN, "--loop=compiled", "--env=Taxi-v4"], "These have one: CartPole-v1"),
        ([*PQN, "--agent.segment_steps=1e6", "--num_envs=1e5"], "Lower --agent.segment_steps"),
        ([*PQN, "--env=Breakout-MinAtar"], "There is no environment"),
        ([*TRAIN, "--loop=compiled", "--agent.replay.capacity_steps=1e11"], "Lower --agent.replay"),
        ([*TRAIN, "--agent=c51", "--agent.head.v_min=0"], "--agent.head.low"),
        ([*TRAIN, "--agent=rainbow", "--preset=atari-100k"], "Did you mean rainbow/atari-100k?"),
        ([*TRAIN, "--env=Pong"], "Did you mean ALE/Pong-v5?"),
        (["train", "--preset=dqn/atari"], "is for Atari"),
        ([*TRAIN, "--env=ALE/Pong-v5", "--env.frameskip=1"], "--protocol flags"),
        (["eval"], "Name the run"),
        (["eval", "absent"], "does not exist"),
        (["eval", "."], "is not a Bellmax run"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_mistake_gets_one_line_and_writes_nothing(cli, arguments, message):
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(Path().iterdir())


def test_help_follows_the_chosen_agent(cli):
    assert "--agent.backup.omega=" in cli("train", "--agent=mellowmax", "--help")[1]
    assert "--agent.backup.omega" not in cli("train", "--help")[1]
    assert "--episodes=10" in cli("eval", "--help")[1]
    assert "train" in cli()[1]
    assert all(
        name in cli("list", "--all")[1] for name in ("mellowmax", "iqn/cartpole", "cql/atari")
    )


def test_a_small_return_keeps_its_digits():
    assert list(map(show_return, (0, 0.003851, -500))) == ["0.00", "0.00385", "-500.00"]


def test_help_and_defaults_come_from_the_python_function(cli):
    text = " ".join(cli("tune", "--help")[1].split())
    assert "--trials=30 How many trials to run, including the starting point." in text
    assert "--settings" not in text
    assert "Add --out=FOLDER" in cli("tune", "--agent=dqn", "--env=CartPole-v1")[2]
    assert "Write --dry_run" in cli("tune", "--dry-run")[2]
