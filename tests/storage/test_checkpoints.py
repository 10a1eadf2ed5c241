"""Saves that fail, and files that are damaged afterwards."""

import errno
import itertools
import json
import os
import pickle
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import zstandard

import bellmax
from bellmax import RunError, UserError
from bellmax.storage import files
from bellmax.storage.drafts import drafting
from bellmax.storage.folder import RunFolder
from tests.helpers import assert_identical, contents, outcome, train

SETTINGS = {"agent.replay": "prioritized", "checkpoint_steps": 100, "schedule_steps": 400}


class PowerCut(BaseException):
    """Nothing catches this, so nothing cleans up after it."""


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    monkeypatch.setattr("bellmax.runs.curve.draw", lambda *_: None)
    monkeypatch.setattr("bellmax.figures.plotting.to_png", lambda _: b"an image")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The outcome of 400 steps, and a run that has done 300 of them."""
    folder = tmp_path_factory.mktemp("runs")
    return outcome(train(folder / "whole", SETTINGS)), train(
        folder / "part", SETTINGS, steps=300
    ).path


def fail_at(patch, number, error):
    """Makes the `number`-th write or rename fail; a write gets half of its data out first."""
    calls, sync, rename = itertools.count(), os.fsync, os.replace

    def fsync(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and next(calls) == number:
            os.ftruncate(descriptor, status.st_size // 2)
            raise error
        sync(descriptor)

    def replace(source, target):
        if next(calls) == number:
            raise error
        rename(source, target)

    patch.setattr(os, "fsync", fsync)
    patch.setattr(os, "replace", replace)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(
    "full_disk",
    [False, pytest.param(True, marks=pytest.mark.exhaustive)],
    ids=["power cut", "full disk"],
)
def test_run_resumes_after_a_failure_at_any_write_or_rename(runs, full_disk):
    whole, part = runs
    error = OSError(errno.ENOSPC, "No space left on device") if full_disk else PowerCut()
    for number in itertools.count():
        out = shutil.copytree(part, f"run{number}")
        with pytest.MonkeyPatch.context() as patch:
            calls = fail_at(patch, number, error)
            try:
                train(out, SETTINGS)
                if next(calls) <= number:  # Nothing failed, not even a log file.
                    break
            except (RunError, PowerCut) as stopped:
                assert isinstance(stopped, PowerCut) or "No space left" in str(stopped)
        assert RunFolder(out).checkpoints.scan(required=True).header["steps"] in (300, 400)
        assert_identical(outcome(train(out, SETTINGS)), whole)
    assert number >= 15


@pytest.mark.slow
@pytest.mark.exhaustive
def test_run_restarts_after_a_power_cut_during_its_first_save(runs):
    for number in (0, 1, 2, 4, 7, 9, 10):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(PowerCut):
            fail_at(patch, number, PowerCut())
            train(f"run{number}", SETTINGS)
        assert_identical(outcome(train(f"run{number}", SETTINGS)), runs[0])


def shorten(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        flip,
        pytest.param(shorten, marks=pytest.mark.exhaustive),
        pytest.param(Path.unlink, marks=pytest.mark.exhaustive),
    ],
)
def test_run_resumes_after_damage_to_any_one_file(runs, damage, caplog):
    whole, part = runs
    newest = RunFolder(part).checkpoints.scan(required=True).folder.name
    for number, name in enumerate(contents(part)):
        if name.parent.name not in ("", newest) and "replay" not in name.name:
            continue
        out = Path(shutil.copytree(part, f"run{number}"))
        damage(out / name)
        caplog.clear()
        assert_identical(outcome(train(out, SETTINGS)), whole)
        if name.parent.name == newest:
            assert "Falling back to the checkpoint of step 200" in caplog.text
        caplog.clear()
        RunFolder(out).checkpoints.scan(required=True)
        assert not caplog.text  # The next save has healed the damaged generation.


@pytest.mark.parametrize("pattern", ["*/manifest.json", "*/*weights*", "*/*"])
def test_run_without_a_loadable_checkpoint_is_refused(runs, pattern):
    out = Path(shutil.copytree(runs[1], "run"))
    for path in (out / "checkpoints").glob(pattern):
        path.unlink()
    before = contents(out)
    for use in (lambda: train(out, SETTINGS), lambda: bellmax.load(out)):
        with pytest.raises(UserError, match="No checkpoint loads"):
            use()
    assert contents(out) == before


def test_a_newer_format_is_refused(runs):
    path = Path(shutil.copytree(runs[1], "run")) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade Bellmax"):
        train("run", SETTINGS)


def test_pickles_are_neither_written_nor_read():
    with pytest.raises(ValueError, match="allow_pickle"):
        files.encode({"x": np.array([object()])})
    with pytest.raises(ValueError, match="pickle"):
        files.decode(zstandard.compress(pickle.dumps({"x": 1})))


def test_a_save_writes_only_new_rows_and_drops_dead_ones(monkeypatch):
    monkeypatch.setattr("bellmax.storage.checkpoints._SMALL_PIECE_BYTES", 0)
    run = train("run", SETTINGS | {"agent.replay.capacity_steps": 450}, steps=1000)
    entries = RunFolder(run).checkpoints.scan(required=True).entries
    rows = [entry["rows"] for entry in entries if entry["part"] == "replay"]
    assert rows == [[399, 601], [599, 801], [799, 1001]]
    assert len(list(run.path.glob("checkpoints/*/*replay*"))) == 6


def test_a_draft_fills_an_empty_folder_where_a_rename_cannot_replace_one(monkeypatch):
    def replace_as_on_windows(path, target):
        if target.is_dir():
            raise PermissionError(13, "Access is denied")
        path.rename(target)

    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    Path("out").mkdir()
    with drafting("out", "manifest") as folder:
        (folder / "manifest").write_text("whole")
    assert Path("out/manifest").read_text() == "whole"
