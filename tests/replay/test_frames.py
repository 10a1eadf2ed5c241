"""A replay buffer whose frames are on the device must behave like the host's."""

import numpy as np
import pytest

from bellmax.replay import Prioritized, Transition, Uniform
from bellmax.replay.device import batch_shapes
from bellmax.replay.frames import FrameStore, observations, with_observations
from bellmax.replay.resident import resident_replay
from bellmax.replay.windows import Window
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from tests.helpers import assert_identical

ENVS, BATCH, CAPACITY = 3, 8, 18
ALL = slice(0, ENVS)


class Games:
    """Stacks of random frames. Episodes terminate, lose a life or are truncated, at random."""

    def __init__(self, depth, seed):
        self.depth, self.rng = depth, np.random.default_rng(seed)
        screen = Field(kind="image", shape=(depth, 2, 2), dtype="uint8")
        self.spec = Spec(fields=(screen,), action_sizes=(2,), frame_stack=depth, masked=True)
        self.obs = np.zeros((ENVS, depth, 2, 2), np.uint8)
        self.mask = self.rng.random((ENVS, 2)) < 0.5
        self.restart(np.ones(ENVS, bool))

    def pushed(self, obs):
        new = self.rng.integers(1, 256, (ENVS, 1, 2, 2), np.uint8)
        return np.concatenate([obs[:, 1:], new], axis=1)

    def restart(self, which):
        self.obs = np.where(which[:, None, None, None], self.pushed(0 * self.obs), self.obs)

    def step(self):
        obs, mask, next_obs = self.obs, self.mask, self.pushed(self.obs)
        died, lost_life, cut = self.rng.random((3, ENVS)) < [[0.1], [0.1], [0.25]]
        self.obs, self.mask = next_obs, self.rng.random((ENVS, 2)) < 0.5
        self.restart(done := died | cut)
        action, reward = self.rng.integers(2, size=ENVS), self.rng.normal(size=ENVS)
        return Transition(
            obs, action, reward, next_obs, died | lost_life, cut, done, mask, self.mask
        )


def on_device(games, sampling, window, row=0):
    draw = batch_shapes(games.spec, Window(**window), (BATCH,))
    frames = FrameStore(games.spec, num_envs=ENVS, rows=CAPACITY // ENVS + 1, draw=draw)
    frames.start()
    frames.seek(row)
    return frames, resident_replay(sampling, frames, num_envs=ENVS, **window)


@pytest.mark.parametrize("sampling", [Uniform, Prioritized])
@pytest.mark.parametrize(
    ("depth", "window"),
    [(1, {"n_step": 3}), (3, {"n_step": 2, "sequence_steps": 3, "burn_in_steps": 1})],
)
@pytest.mark.parametrize("resume_row", [2, 17])
def test_batches_and_checkpoints_match_the_host_buffer(sampling, depth, window, resume_row):
    games, sampling = Games(depth, resume_row), sampling(capacity_steps=CAPACITY)
    host = sampling.build(games.spec, num_envs=ENVS, **window)
    frames, resident = on_device(games, sampling, window)
    ids = frames.begin(games.obs, ALL, 0)
    for row in range(1, 36):
        step = games.step()
        host.add(step)
        step, ids = frames.follow(ids, step, games.obs, ALL, row)
        resident.add_ids(step)

        if row == resume_row:  # Resume, with a new episode in the first environment.
            frames, resident = on_device(games, sampling, window, row)
            resident.restore(host.snapshot())
            live = host.live_rows()
            for rows in (live[:2], live[1:]):
                resident.write_rows(rows, host.read_rows(rows))
            games.restart(restarted := np.arange(ENVS) == 0)
            host.truncate(restarted), resident.truncate(restarted)
            ids = frames.begin(games.obs, ALL, row)

        slots, expected = host.sample(BATCH, np.random.default_rng(row))
        same_slots, batch = resident.sample_ids(BATCH, np.random.default_rng(row), batches=None)
        obs, *gathered = map(np.asarray, frames.gather_now([ids, *observations(batch)]))
        assert_identical((obs, same_slots), (games.obs, slots))
        assert_identical(with_observations(batch, gathered), expected)
        if isinstance(sampling, Prioritized):
            for replay in (host, resident):
                replay.update_priorities(slots, expected.reward)
        if row % 5 == 0:
            assert_identical(resident.get(host.slots()), host.get(host.slots()))
            assert_identical(resident.read_rows(host.live_rows()), host.read_rows(host.live_rows()))
    assert resident.row_bytes == host.row_bytes
    assert len(frames._host_frames) <= ENVS * (CAPACITY // ENVS + 2 * depth + 4)


@pytest.mark.accelerator(2)
def test_real_steps_can_be_added_from_outside():
    games, sampling, window = Games(3, 0), Uniform(capacity_steps=CAPACITY), {"n_step": 2}
    host = sampling.build(games.spec, num_envs=ENVS, **window)
    frames, resident = on_device(games, sampling, window)
    for _ in range(20):
        step = games.step()
        host.add(step), resident.add(step)
        for _ in range(3):  # This needs more host frames than the device's cache holds.
            slots, batch = resident.sample_ids(BATCH, games.rng, batches=None)
            gathered = list(map(np.asarray, frames.gather_now(observations(batch))))
            assert_identical(with_observations(batch, gathered), host.get(slots))
