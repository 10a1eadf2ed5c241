"""Every kind of storage gives the windows and sequences of a model made of lists."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bellmax.datasets import Dataset, Writer
from bellmax.datasets.stream import Stream
from bellmax.replay import Replay
from bellmax.replay.device import DeviceSteps, Ring, batch_shapes
from bellmax.replay.windows import Window
from tests.replay.test_replay import play, stack_spec


def halve(reward):
    return reward / 2


def episodes_of(steps, first_row=0):
    """Yields each environment's episodes from `first_row` on, as lists of (row, env)."""
    for env in range(len(steps[0].action)):
        episode = []
        for row in range(first_row, len(steps)):
            episode.append((row, env))
            if steps[row].terminated[env] or steps[row].truncated[env] or row == len(steps) - 1:
                yield episode
                episode = []


def model(steps, episode, time, window):
    """Computes what a batch must hold for one step of an episode, in plain Python."""

    def at(name, time):
        row, env = episode[time]
        return (10 * row + env) if name == "tag" else getattr(steps[row], name)[env].tolist()

    summed = range(time, min(time + window.n_step, len(episode)))
    ended = at("terminated", summed[-1])
    expected = {name: at(name, time) for name in ("obs", "action", "mask", "tag")}
    expected["reward"] = sum(0.5 ** (t - time) * at("reward", t) / 2 for t in summed)
    expected["discount"] = 0 if ended else 0.5 ** len(summed)
    if not ended:
        expected |= {name: at(name, summed[-1]) for name in ("next_obs", "next_mask")}

    times = range(time - window.burn_in_steps, time + window.sequence_steps)
    last = min(times[-1], len(episode) - 1)
    valid = [0 <= t <= last for t in times]

    def state(name, t):
        if t > last and not at("terminated", last):
            return at(f"next_{name}", last)
        return at(name, min(max(t, 0), last))

    return expected | {
        "sequence.obs": [state("obs", t) for t in (*times, times[-1] + 1)],
        "sequence.mask": [state("mask", t) for t in (*times, times[-1] + 1)],
        "sequence.action": [state("action", min(t, last)) for t in times],
        "sequence.tag": [state("tag", min(t, last)) for t in times],
        "sequence.reward": [at("reward", t) / 2 if 0 <= t <= last else 0 for t in times],
        "sequence.terminated": [t == last and at("terminated", t) for t in times],
        "sequence.valid": valid,
    }


def rows_of(batch):
    batch = jax.device_get(batch)
    columns = batch._asdict() | {f"sequence.{k}": v for k, v in batch.sequence._asdict().items()}
    if batch.extras:
        columns |= {"tag": batch.extras["tag"], "sequence.tag": batch.sequence.extras["tag"]}
    arrays = {name: column for name, column in columns.items() if isinstance(column, np.ndarray)}
    return [{k: v[row].tolist() for k, v in arrays.items()} for row in range(len(batch.action))]


def assert_equals_model(batch, steps, first_row, window):
    """`batch` has a row for each stored step, oldest first."""
    found, num_envs = rows_of(batch), len(steps[0].action)
    for episode in episodes_of(steps, first_row):
        for time, (row, env) in enumerate(episode):
            expected = model(steps, episode, time, window)
            one = found[(row - first_row) * num_envs + env]
            assert {name: one[name] for name in expected} == expected


def tags(row, num_envs):
    return {"tag": np.int32(10 * row + np.arange(num_envs))}


def window_of(n_step, sequence_steps, burn_in_steps):
    lengths = {"n_step": n_step, "sequence_steps": sequence_steps, "burn_in_steps": burn_in_steps}
    return Window(gamma=0.5, shape_reward=halve, **lengths)


WINDOWS = st.builds(window_of, st.integers(1, 4), st.integers(1, 5), st.integers(0, 3))


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 3), st.integers(1, 9), WINDOWS)
@example(0, 2, 3, 2, window_of(4, 5, 3))
def test_the_host_buffer_equals_the_model(seed, num_envs, stack, rows, window):
    spec, options = stack_spec(stack), dataclasses.asdict(window)
    replay = Replay(spec, rows * num_envs, num_envs=num_envs, extras=tags(0, num_envs), **options)
    steps = []
    for row, step in zip(range(20), play(seed, num_envs, stack), strict=False):
        steps.append(step)
        replay.add(step, extras=tags(row, num_envs))
        assert_equals_model(replay.get(replay.slots()), steps, max(0, row + 1 - rows), window)
    _, batch = replay.sample(3, np.random.default_rng(0), batches=2)
    expected_shapes = batch_shapes(spec, window, (2, 3), tags(0, 1))
    assert jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch) == expected_shapes


@pytest.mark.parametrize("window", [window_of(1, 1, 0), window_of(3, 4, 2)])
def test_the_device_buffer_equals_the_model(window):
    shapes = Ring.shapes(stack_spec(1), (5, 3), tags(0, 3))
    ring, steps = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), []
    gather = jax.jit(lambda ring, rows, slots: window.gather(DeviceSteps(ring, rows), slots))
    for row, step in zip(range(23), play(0, 3, 1), strict=False):
        step = step._replace(done=step.terminated | step.truncated)
        steps.append(jax.tree.map(lambda x, like: x.astype(like.dtype), step, shapes.steps))
        ring = jax.jit(Ring.write)(ring, row, steps[-1], tags(row, 3))
        first = max(0, row - 4)
        batch = gather(ring, row + 1, np.arange(3 * first, 3 * first + 15) % 15)
        assert_equals_model(batch, steps, first, window)


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 3), WINDOWS)
def test_a_data_set_equals_the_model(tmp_path_factory, seed, stack, window):
    folder, steps = (
        tmp_path_factory.mktemp("data"),
        list(itertools.islice(play(seed, 1, stack), 30)),
    )
    writer = Writer(folder, stack_spec(stack), propensities=False)
    stream = Stream(writer, 1)
    for step in steps:
        stream.add(step)
    stream.close()
    writer.finish({})
    found = rows_of(Dataset(folder).episodes.windows(np.arange(30), **dataclasses.asdict(window)))
    by_obs = {str(row["obs"]): row for row in found}  # A data set has an order of its own.
    for episode in episodes_of(steps):
        for expected in map(
            functools.partial(model, steps, episode, window=window), range(len(episode))
        ):
            expected = {name: value for name, value in expected.items() if "tag" not in name}
            assert {name: by_obs[str(expected["obs"])][name] for name in expected} == expected


def test_a_buffer_refuses_a_step_without_its_extras():
    replay = Replay(stack_spec(1), 5, extras=tags(0, 1))
    with pytest.raises(ValueError, match="tag"):
        replay.add(next(play(0, 1, 1)))
    assert len(replay) == 0
