"""The compiled loop against the host's, and its seeds against each other."""

import json
import shutil
from pathlib import Path

import jax
import jax.export
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import bellmax
from bellmax import RunError, UserError, agents
from bellmax.networks import MLP, Auto
from bellmax.replay import Prioritized, device_tree
from bellmax.training import CompiledLoop, HostLoop
from bellmax.training.compiled import loop as compiled_loop
from bellmax.training.compiled.program import Program, Streams
from bellmax.training.compiled.shard import Shard
from tests import device_tasks
from tests.helpers import (
    TINY,
    TINY_PPO,
    assert_identical,
    flags,
    outcome,
    start,
    train,
)

pytestmark = pytest.mark.slow

COMPILED = {"loop": "compiled", "num_envs": 3}
RAMP = agents.Optax(factory="optax:sgd", learning_rate=0.05, decay_steps="100%")
EQUAL = {"torso": Auto(sizes=[6]), "normalize": True, "optimizer": RAMP}
# A replay buffer of one step leaves no choice of batch.
ONE_STEP = {"num_envs": 1, "warmup_steps": 0, "steps_per_update": 1, "batch_size": 2}


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        pytest.param(
            agents.RecurrentPPO(
                **EQUAL,
                memory=agents.GRUMemory(size=4),
                segment_steps=3,
                novelty="hash",
                entropy="tuned",
            ),
            {},
            marks=pytest.mark.exhaustive,
        ),
        (agents.PQN(**EQUAL, segment_steps=3, minibatches=2), {"env_args": {"goal": 4}}),
        pytest.param(
            agents.IQN(**EQUAL, replay=Prioritized(capacity_steps=1), target="polyak"),
            ONE_STEP,
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["recurrent_ppo", "pqn", "iqn"],
)
def test_both_loops_make_equal_updates_from_equal_data(agent, settings):
    settings = {"num_envs": 2, "steps": 40, "log_steps": 20} | settings
    config = bellmax.configure(agent=agent, env=device_tasks.Track, settings=settings)
    with HostLoop(config) as host, CompiledLoop(config) as compiled:
        first = jax.device_get(host.state.weights.params)
        for (ours, logged), (theirs, expected) in zip(compiled, host, strict=True):
            jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-3, 1e-5), ours, theirs)
            assert logged == pytest.approx(expected, rel=1e-3, abs=1e-5)
    changes = jax.tree.map(lambda a, b: abs(a - b).max(), first, ours.weights.params)
    assert max(jax.tree.leaves(changes)) > 0.01


@pytest.mark.accelerator(2)
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    ("settings", "seeds"),
    [
        (TINY | {"num_envs": 3, "agent.replay": "prioritized", "agent.normalize": True}, [0]),
        pytest.param(TINY_PPO, [0, 1, 2], marks=pytest.mark.exhaustive),
    ],
    ids=["replay", "rollout"],
)
def test_fixed_trip_counts_give_the_same_bits_as_variable_ones(settings, seeds, monkeypatch):
    blocks, run = [], Shard.run
    monkeypatch.setattr(Shard, "run", lambda *given: blocks.append(given[2]) or run(*given))
    settings, outcomes = settings | {"loop": "compiled", "steps": 1200, "log_steps": 500}, []
    for fixed in (False, True):
        monkeypatch.setattr(compiled_loop, "_host_drives_loops", lambda fixed=fixed: fixed)
        assert not any(blocks)
        runs = bellmax.train(out=str(fixed), seeds=seeds, settings=settings, progress=False)
        outcomes.append([outcome(run) for run in runs])
    assert sum(block.rows for block in blocks if block) * 3 > 0.5 * 1200
    assert_identical(*outcomes)


@given(st.sampled_from([5, 2000]), st.integers(0, 2**32))
def test_the_device_sum_tree_matches_a_cumulative_sum(capacity, seed):
    rng, tree, model = (
        np.random.default_rng(seed),
        device_tree.empty_tree(capacity),
        np.zeros(capacity),
    )
    for _ in range(3):
        leaves, priorities = (
            rng.choice(capacity, 4, replace=False),
            np.float32([0, *rng.integers(1, 9, 3)]),
        )
        tree, model[leaves] = update_tree(tree, leaves, priorities), priorities
    masses = rng.integers(model.sum(), size=30) + 0.5
    leaves, found = find(tree, np.float32([*masses / model.sum(), 0, 1]))
    assert leaves.tolist() == [*model.cumsum().searchsorted(masses), *model.nonzero()[0][[0, -1]]]
    assert found.tolist() == model[leaves].tolist()


@pytest.mark.accelerator(2)
def test_the_last_priority_of_a_repeated_leaf_wins_and_indices_are_unique():
    rng, model = np.random.default_rng(0), np.zeros(2048)
    leaves, priorities = rng.choice([3, 4, 70, 2000], 512), np.float32(rng.integers(99, size=512))
    for leaf, priority in zip(leaves, priorities, strict=True):
        model[leaf] = priority
    arguments = device_tree.empty_tree(2048), leaves, priorities
    tree = update_tree(*arguments)
    assert tree[0].ravel().tolist() == model.tolist() and tree[-1].sum() == model.sum()
    assert "unique_indices = false" not in update_tree.lower(*arguments).as_text()


update_tree, find = jax.jit(device_tree.update_tree), jax.jit(device_tree.find)


@pytest.mark.parametrize(
    ("env", "parts", "expected"),
    [
        pytest.param(
            device_tasks.Chain,
            {"replay": "prioritized"},
            [(0.5, 0.855), (0.95, 0.81), (0.2, 0.9), (0, 1)],
            marks=pytest.mark.exhaustive,
        ),
        (device_tasks.TimeLimit, {"n_step": 3}, [[9], [10]]),
    ],
)
@pytest.mark.accelerator(1)
def test_known_answers_in_every_seed(env, parts, expected):
    optimizer = agents.Adam(learning_rate=0.02, decay_steps="90%", decay_to=0.005)
    agent = agents.DQN(
        gamma=0.9,
        torso=MLP(sizes=[32]),
        optimizer=optimizer,
        target=agents.Hard(period_steps=20),
        **parts,
    )
    settings = {"steps": 6000, "epsilon": 1, "warmup_steps": 100, "steps_per_update": 2}
    loops = CompiledLoop.together(
        bellmax.configure(agent=agent, env=env, **COMPILED, **settings), range(5)
    )
    with loops[0]:
        loops[0].advance(6000)
    states = np.arange(len(expected), dtype=np.float32)[:, None]
    for loop in loops:
        assert_allclose(loop.learner.q_values(loop.state.weights, states), expected, atol=0.02)
        assert loop.updates == 2944


@pytest.mark.parametrize(
    "settings", [TINY | {"agent.replay": "prioritized"}, TINY_PPO], ids=["dqn", "ppo"]
)
@pytest.mark.exhaustive
def test_periods_and_stops_do_not_change_what_is_learned(settings):
    settings = settings | COMPILED | {"schedule_steps": 400, "progress": False}
    whole = outcome(bellmax.train(out="whole", **settings))
    busy = {"checkpoint_steps": 31, "eval_episodes": 2, "eval_steps": 170, "log_steps": 13}
    for steps in (20, 211, 400):
        run = bellmax.train(out="run", **settings | busy | {"steps": steps})
    found = outcome(run)
    assert_identical(found["weights"], whole["weights"])
    assert_identical(found["loop"]["notes"], whole["loop"]["notes"])
    assert len(bellmax.evaluate(run, episodes=3)["returns"]) == 3


@pytest.mark.exhaustive
def test_seeds_that_stopped_at_different_steps_resume_exactly():
    settings = COMPILED | {"seeds": "0-3", "schedule_steps": 400, "agent.replay.capacity_steps": 90}
    whole = [outcome(run) for run in train("whole", **settings)]
    assert len({str(run["weights"]) for run in whole}) == 4
    train("early", **settings, steps=150)
    train("run", **settings, steps=300)
    shutil.rmtree("run/seed-0")
    for source, seed in (("early", 1), ("whole", 3)):
        shutil.rmtree(f"run/seed-{seed}")
        shutil.copytree(f"{source}/seed-{seed}", f"run/seed-{seed}")
    assert_identical([outcome(run) for run in train("run", **settings)], whole)


def test_one_seeds_fault_does_not_stop_the_others():
    settings = COMPILED | {"env": device_tasks.Brittle, "seeds": range(4), "checkpoint_steps": 60}
    with pytest.raises(
        RunError, match=r"Seed \d: Step \d+: Environment \d returned a non-finite reward"
    ):
        train(**settings)
    assert {bellmax.Run(f"run/seed-{seed}").summary["status"] for seed in range(4)} == {
        "failed",
        "finished",
    }
    Path("repaired").touch()
    assert [run.summary["steps"] for run in train(**settings)] == [402] * 4


@pytest.mark.exhaustive
def test_seeds_spread_over_devices():
    devices = {"JAX_NUM_CPU_DEVICES": "3"}
    process = start(
        "train", *flags(TINY | COMPILED), "--seeds=0,5-6", "--out=run", "--json", variables=devices
    )
    out, err = process.communicate()
    assert [summary["seed"] for summary in json.loads(out or "[]")] == [0, 5, 6], err
    assert_identical(outcome("run/seed-5"), outcome(train("alone", **COMPILED, seed=5)))


def test_seeds_in_the_host_loop_are_ordinary_runs():
    runs = train(seeds=[4, 2])
    assert [run.path.name for run in runs] == ["seed-2", "seed-4"]
    assert_identical(outcome(runs[1]), outcome(train("alone", seed=4)))
    with pytest.raises(UserError, match="Name one, such as run/seed-2"):
        bellmax.load("run")


@pytest.mark.parametrize(
    "name", [pytest.param("mellowmax", marks=pytest.mark.exhaustive), "recurrent_ppo"]
)
def test_the_whole_program_lowers_for_cuda_and_tpu(name):
    config = bellmax.configure(agent=name, env="MinAtar/Breakout-v1").in_steps()
    program = Program(config, task := config.task(), config.agent.bind(task.spec))
    streams = Streams.of(0, np.zeros(config.num_envs))
    arguments = jax.eval_shape(program.init, streams), streams, program.planner.plan(0, 0, 1), None
    exported = jax.export.export(jax.jit(program.run), platforms=["cuda", "tpu"])(*arguments)
    assert "convolution" in exported.mlir_module()
