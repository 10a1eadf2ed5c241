import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from numpy.testing import assert_allclose

import bellmax
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from bellmax.storage.folder import RunFolder

ROOT = Path(__file__).parent.parent
TIMINGS = ("time", "seconds", "steps_per_second")

# A run of a second or so. Tests that share these shapes share their compiled programs.
TINY = {
    "agent": "dqn",
    "env": "CartPole-v1",
    "steps": 400,
    "warmup_steps": 50,
    "batch_size": 8,
    "updates_per_cycle": 1,
    "steps_per_update": 4,
    "agent.torso.sizes": 16,
    "log_steps": 50,
    "eval_episodes": 0,
}
TINY_PPO = {
    "agent": "recurrent_ppo",
    "env": "CartPole-v1",
    "steps": 400,
    "num_envs": 3,
    "agent.segment_steps": 8,
    "agent.memory.size": 4,
    "agent.dense_size": 4,
    "agent.entropy": "tuned",
    "agent.novelty": "hash",
    "log_steps": 50,
    "eval_episodes": 0,
}


def train(out="run", changes=None, seeds=None, **named):
    return bellmax.train(
        out=out, seeds=seeds, settings=TINY | named | (changes or {}), progress=False
    )


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def start(*arguments, variables=None, **options):
    """The real command in a process of its own."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (variables or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "bellmax", *arguments]
    return subprocess.Popen(command, env=environment, **pipes | options)


def vector_spec(size=3, actions=2, **options):
    return Spec(fields=(Field(shape=(size,)),), action_sizes=(actions,), **options)


def outcome(run):
    """All that a run computed: its weights, its loop's state, and its records without timings."""
    checkpoint = RunFolder(run).checkpoints.scan(required=True)
    records = [{k: v for k, v in r.items() if k not in TIMINGS} for r in bellmax.Run(run).metrics]
    return {part: checkpoint.load(part) for part in ("weights", "loop")} | {"records": records}


def assert_identical(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), first, second)


def assert_descends(learner, state, batch, loss):
    """With plain gradient descent at rate 1, an update subtracts the gradient of `loss`."""
    value, gradient = jax.jit(jax.value_and_grad(loss))(state.weights.params)
    result = jax.jit(learner.update)(state, batch, jax.random.key(0), 1)
    assert_allclose(result.metrics["loss"], value, 1e-5)
    jax.tree.map(
        lambda before, after, slope: assert_allclose(before - after, slope, atol=1e-5),
        *(state.weights.params, result.state.weights.params, gradient),
    )
    return result


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def logged_steps(out):
    try:
        return bellmax.Run(out).metrics[-1]["steps"]
    except (bellmax.UserError, OSError, IndexError):
        return 0


def episodes_of(dataset):
    """A data set as a plain sorted list: each episode's (obs, action, reward), and its end."""
    episodes, found = dataset.episodes, []
    for start, length, terminated, _ in episodes.index.tolist():
        steps = [
            (
                tuple(episodes.obs(np.array(row)).ravel().tolist()),
                dataset.spec.action(int(episodes.arrays["action"][row])),
                float(episodes.arrays["reward"][row]),
            )
            for row in range(start, start + length)
        ]
        last = () if terminated else episodes.obs(np.array(start + length)).ravel().tolist()
        found.append((steps, tuple(last)))
    return sorted(found)


def train_and_resume(settings):
    """Trains once, and then again from the checkpoint before the last."""
    whole = bellmax.train(out="whole", settings=settings, progress=False)
    shutil.copytree("whole", "resumed")
    shutil.rmtree(RunFolder(whole.path.with_name("resumed")).checkpoints.scan(required=True).folder)
    older = RunFolder(whole.path.with_name("resumed")).checkpoints.scan(required=True).header
    assert 0 < older["updates"] < whole.summary["updates"]
    resumed = bellmax.train(out="resumed", settings=settings, progress=False)
    assert_identical(outcome(resumed), outcome(whole))
    return whole
