"""How the host loop feeds an accelerator: frames that stay there, and groups that take turns."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax import UserError
from bellmax.hardware import device
from bellmax.storage.folder import RunFolder
from bellmax.training import CompiledLoop, HostLoop, OfflineLoop
from benchmarks.accelerator import traffic
from tests import tasks
from tests.helpers import TINY, TINY_PPO, assert_identical, outcome, train

SCREEN = {"env": "tests.tasks:Screen", "agent.torso": "mlp", "agent.torso.sizes": 8}
SCREEN |= {"num_envs": 4, "steps": 240, "schedule_steps": 240}
REPLAY = TINY | SCREEN | {"agent.replay.capacity_steps": 90, "agent.n_step": 3, "epsilon": 0.3}
PRIORITIZED = REPLAY | {"agent.replay": "prioritized"}
ROLLOUT = TINY_PPO | SCREEN | {"agent.novelty": None, "agent.normalize": True}


def run(out, settings, **changes):
    return bellmax.train(out=out, settings=settings | changes, progress=False)


def saved_rows(out):
    return [piece for _, piece in RunFolder(out).checkpoints.scan(required=True).pieces("replay")]


@pytest.fixture
def accelerator(monkeypatch):
    """Makes the CPU pass for a GPU with `accelerator.free` bytes."""

    class Accelerator:
        free = 1e12

    monkeypatch.setattr(device, "platform", lambda: "gpu")
    monkeypatch.setattr(device, "free_bytes", lambda: Accelerator.free)
    return Accelerator


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        PRIORITIZED | {"steps_per_update": 2},
        pytest.param(
            PRIORITIZED | {"overlap": True, "env_groups": 2}, marks=pytest.mark.exhaustive
        ),
        pytest.param(ROLLOUT | {"env_groups": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=["two-cycles-a-step", "overlap", "rollout"],
)
def test_frame_store_can_change_on_resume(settings):
    """Up to rounding, since XLA compiles an update a little differently beside other work."""
    expected = outcome(run("host", settings, frame_store="host"))
    for steps, store in [(60, "device"), (116, "host"), (240, "device")]:
        moved = run("moved", settings, steps=steps, frame_store=store)
    found = outcome(moved)
    assert_identical(found["loop"]["envs"], expected["loop"]["envs"])
    jax.tree.map(partial(assert_allclose, atol=1e-6), found["weights"], expected["weights"])


@pytest.mark.slow
@pytest.mark.accelerator(2)
def test_checkpoints_do_not_depend_on_frame_store():
    for store in ("host", "device"):
        run(store, PRIORITIZED, frame_store=store, overlap=True, env_groups=2)
    assert_identical(outcome("device"), outcome("host"))
    assert_identical(saved_rows("device"), saved_rows("host"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_groups_change_nothing_in_a_rollout_of_greedy_actions():
    settings = SCREEN | {"agent": "pqn", "agent.segment_steps": 6, "eval_episodes": 0}
    one, two = (outcome(run(f"{n}", settings, env_groups=n, processes=n - 1 and 2)) for n in (1, 2))
    assert_identical(one, two)


def test_only_the_first_group_acts_on_weights_that_are_one_cycle_old():
    config = bellmax.configure(settings=REPLAY | {"epsilon": 0, "env_groups": 2})
    config = bellmax.settings.override(config, {"agent.optimizer.learning_rate": 0.1})
    differed = False
    with HostLoop(config) as loop:
        loop.advance(60)
        scores = jax.jit(loop.learner.scores)
        for _ in range(20):
            old = jax.tree.map(np.array, loop.state.weights)
            loop.advance(loop.steps + 4)
            obs, mask = loop.envs.obs, loop.envs.mask
            before, after = (
                np.where(mask, scores(weights, obs), -np.inf).argmax(axis=1)
                for weights in (old, loop.state.weights)
            )
            assert loop.snapshot()["actor"]["chosen"][0].tolist() == [*before[:2], *after[2:]]
            differed |= (before != after).any()
    assert differed


@pytest.mark.slow
@pytest.mark.exhaustive
def test_groups_that_run_ahead_stop_at_a_budget_of_episodes_as_others_do():
    settings = {name: value for name, value in REPLAY.items() if name != "steps"}
    settings |= {"episodes": 30, "env_groups": 2, "log_steps": 10_000}
    ahead, plain = (outcome(run(f"{count}", settings, processes=count)) for count in (2, 0))
    assert_identical(ahead, plain)


def test_a_pause_waits_for_a_step_that_a_group_has_started():
    config = bellmax.configure(settings=REPLAY | {"env_groups": 2})
    with HostLoop(config) as paused, HostLoop(config) as whole:
        for envs, _ in paused.envs.groups:
            envs.steps_in_background = True
        paused.advance(100, pause=lambda: True)
        assert paused.steps == 8
        while paused.steps < 100:
            paused.snapshot()
            paused.advance(100, pause=lambda: True)
        whole.advance(100)
        assert_identical(paused.snapshot(), whole.snapshot())


@pytest.mark.slow
def test_pong_sends_each_frame_once_and_reads_only_actions():
    settings = {"agent": "dqn", "env": "ALE/Pong-v5", "overlap": False, "epsilon": 0}
    settings |= {"agent.torso": "mlp", "agent.torso.sizes": 8, "warmup_steps": 8, "steps": 200}
    found = traffic.measure(settings | {"frame_store": "device"}, steps=40)
    assert 84 * 84 < found.bytes_sent < 10_000
    assert (found.launches, found.reads, found.bytes_read) == (1, 1, 4)


def test_an_accelerator_takes_the_frames_and_two_groups_if_they_fit(accelerator, caplog):
    config = bellmax.configure(settings=REPLAY | {"agent.replay.capacity_steps": 10_000})
    config = bellmax.settings.override(config, {"steps": 10_000})  # 12 MB of frames.

    def placement(free):
        accelerator.free = free
        with HostLoop(config) as loop:
            return loop.execution()["frame_store"], loop.execution()["env_groups"]

    assert placement(20e6) == ("device", 2) and not caplog.text
    assert placement(10e6) == ("host", 2) and "do not fit on the accelerator" in caplog.text
    with device.shared_by(2):
        assert placement(20e6) == ("host", 2)
    with pytest.raises(UserError, match=r"accelerator's memory.*Lower --agent.replay.capacity"):
        HostLoop(
            bellmax.settings.override(
                config,
                {"frame_store": "device", "steps": 10**6, "agent.replay.capacity_steps": 10**6},
            )
        )


@pytest.mark.parametrize("kind", [HostLoop, CompiledLoop, OfflineLoop])
def test_every_loop_checks_the_accelerators_memory(accelerator, kind):
    settings = TINY | {"loop": "compiled" if kind is CompiledLoop else "host"}
    if kind is OfflineLoop:
        data = bellmax.collect(env="CartPole-v1", steps=100, out="data", progress=False)
        settings = {"agent": "dqn", "data": data}
    accelerator.free = 1000
    with pytest.raises(UserError, match="of the accelerator's memory"):
        kind(bellmax.configure(settings=settings))


@pytest.mark.parametrize(
    ("given", "precision", "is_deterministic"),
    [
        ({}, "HIGH", True),
        ({"matmul_precision": "float32", "deterministic": False}, "HIGHEST", False),
    ],
)
def test_the_numerics_reach_the_compiler(accelerator, given, precision, is_deterministic):
    numerics = bellmax.configure(settings=TINY | given).numerics
    lowered = device.jit(lambda x: x @ x, numerics=numerics).lower(np.eye(2, dtype=np.float32))
    assert f"[{precision}, {precision}]" in lowered.as_text()
    options = dict(lowered._lowering._compiler_options_kvs)
    assert options.get("xla_gpu_deterministic_ops", False) == is_deterministic
    lowered.compile()  # XLA refuses an option that it does not know.


def test_a_precision_that_is_set_in_jax_counts():
    with jax.default_matmul_precision("bfloat16"):
        assert bellmax.configure(settings=TINY).numerics.matmul_precision == "bfloat16"


def test_another_number_of_groups_resumes_with_a_notice(caplog):
    train(num_envs=2, steps=20)
    assert train(num_envs=2, steps=40, env_groups=2).summary["steps"] == 40
    assert "not bit for bit: env_groups 1 -> 2" in caplog.text


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"env_groups": 2}, "more than the 1 environment"),
        ({"env_groups": 2, "num_envs": 4, "processes": 1}, "a process for each"),
        ({"frame_store": "device", "loop": "compiled"}, "--frame_store needs Python"),
    ],
)
def test_mistakes_are_explained(given, words):
    with pytest.raises(UserError, match=words):
        train(changes=given)


def test_many_environments_log_few_series():
    with HostLoop(
        bellmax.configure(
            settings=TINY | {"num_envs": 128, "warmup_steps": 300, "env": tasks.bandit}
        )
    ) as loop:
        loop.advance(128)
        names = [name for name in loop.drain() if name.startswith("worker/")]
    assert len(names) == 64 and "worker/124/return" in names
