"""What a run leaves behind in its process and on its disk."""

import gc
import os
import weakref
from pathlib import Path

import jax
import psutil
import pytest

import bellmax
from bellmax import envs
from bellmax.replay import Replay
from bellmax.training import HostLoop
from tests.helpers import TINY, contents, train


@pytest.fixture
def replays(monkeypatch):
    """The replay buffers that are alive, while Python's cycle collector is off."""
    alive, create = weakref.WeakSet(), Replay.__init__

    def create_and_note(replay, *arguments, **options):
        create(replay, *arguments, **options)
        alive.add(replay)

    monkeypatch.setattr(Replay, "__init__", create_and_note)
    gc.disable()
    yield alive
    gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param(
            {"agent.replay": "prioritized", "frame_store": "device"}, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_replay_buffer_is_freed_although_a_traceback_holds_its_run(replays, changes):
    def fail(_):
        raise ValueError(len(replays))

    with pytest.raises(ValueError, match=r"^1") as kept:
        bellmax.train(settings=TINY | changes, callback=fail, progress=False)
    assert kept.tb and len(replays) == 0


@pytest.mark.slow
def test_a_users_own_loop_frees_its_replay_buffer_with_its_last_reference(replays):
    with HostLoop(bellmax.configure(settings=TINY)) as loop:
        loop.advance(100)
    assert len(loop.replay) == 100
    del loop
    assert len(replays) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"frame_store": "device"}, pytest.param({"loop": "compiled"}, marks=pytest.mark.exhaustive)],
)
def test_a_replay_buffer_on_the_device_is_freed(replays, changes):
    def is_on_device():
        return any(array.size > 77_000 for array in jax.live_arrays() if id(array) not in before)

    before, during = {id(array): array for array in jax.live_arrays()}, []
    settings = TINY | changes | {"agent.replay.capacity_steps": 77_777, "steps": 80_000}
    bellmax.train(settings=settings, callback=lambda _: during.append(is_on_device()) or True)
    assert during == [True] and not is_on_device()


@pytest.mark.parametrize("cores", [1, 2])
def test_ale_takes_the_allowed_cores_and_ends_its_threads_when_closed(monkeypatch, cores):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    before = threads()
    with envs.make("ALE/Pong-v5", num_envs=3) as games:
        own = threads() - before
    assert games and len(own) == cores and not own & threads()


def test_a_checkpoints_files_are_empty_by_the_time_that_they_are_deleted(monkeypatch):
    trash, unlink = [], Path.unlink

    def move_to_trash(path, **options):
        if path.suffix == ".zst":
            trash.append(path.stat().st_size)
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", move_to_trash)
    train(checkpoint_steps=100)
    assert set(trash) == {0}


def test_a_backup_made_of_hard_links_survives_further_training():
    Path("backup").mkdir()
    for number, path in enumerate(train(checkpoint_steps=100).path.glob("checkpoints/*/*.zst")):
        os.link(path, f"backup/{number}")
    before = contents("backup")
    train(steps=800, checkpoint_steps=100)
    assert before and contents("backup") == before
