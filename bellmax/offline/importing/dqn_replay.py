"""Importing DQN Replay shards (Agarwal et al., 2020), which are Dopamine's replay buffers."""

import gzip
import itertools
import math
import zlib
from pathlib import Path

import numpy as np

from bellmax.datasets import Writer
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.rows import Report, explaining
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

_STACK = 4
_EARLIER_FRAMES = _STACK - 1


def is_in(folder: Path) -> bool:
    return bool(_observation_files(folder))


def write(source: Path, folder: Path, options: ImportOptions) -> None:
    """Reads one episode's frames at a time. The pickle file beside the arrays is never opened."""
    paths, report = _observation_files(source), Report("DQN Replay")
    errors = (FileNotFoundError, gzip.BadGzipFile, ValueError, EOFError, zlib.error)
    with explaining(f"{source} has a bad shard", "Copy it again.", *errors):
        with gzip.open(paths[0]) as file:
            shape = (_STACK, *_read_header(file)[1:])
        screen = Field(kind="image", shape=shape, dtype="uint8", scale=255.0, channels_first=True)
        actions = max(_load(path, "$store$_action")[: _bounds(path)[-1]].max() for path in paths)
        spec = Spec(fields=(screen,), action_sizes=(int(actions) + 1,), frame_stack=_STACK)
        writer = Writer(folder, spec, propensities=False, share=options.share)
        writer.require_room(sum(_bounds(path)[-1] for path in paths))
        for path in paths:
            _add_shard(writer, path, report)
    report.notes.append("The shards clip rewards, and record time limits as terminations.")
    report.finish(writer)


def _observation_files(folder: Path) -> list[Path]:
    name = "$store$_observation_ckpt.*.gz"
    return sorted([*folder.glob(name), *folder.glob(f"replay_logs/{name}")])


def _load(shard: Path, name: str) -> np.ndarray:
    with gzip.open(shard.with_name(shard.name.replace("$store$_observation", name))) as file:
        return np.load(file, allow_pickle=False)


def _read_header(file: gzip.GzipFile) -> tuple[int, ...]:
    np.lib.format.read_magic(file)
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    if fortran or dtype != np.uint8 or len(shape) != 3:
        raise ValueError(f"its frames are {dtype} {shape}, not uint8 (rows, height, width)")
    return shape


def _bounds(shard: Path) -> list[int]:
    """Returns the edges of the runs of rows that were written in order. Later rows are unused."""
    added, capacity = int(_load(shard, "add_count")), len(_load(shard, "$store$_terminal"))
    return [0, added] if added < capacity else [0, added % capacity, capacity]


def _add_shard(writer: Writer, shard: Path, report: Report) -> None:
    action, reward = _load(shard, "$store$_action"), _load(shard, "$store$_reward")
    terminal, bounds = _load(shard, "$store$_terminal"), _bounds(shard)
    edges = sorted({*bounds, *(np.flatnonzero(terminal[: bounds[-1]]) + 1).tolist()})
    report.rows_read += bounds[-1]
    with gzip.open(shard) as file:
        shape = _read_header(file)[1:]
        for low, high in itertools.pairwise(edges):
            data = file.read((high - low) * math.prod(shape))
            frames = np.frombuffer(data, np.uint8).reshape(high - low, *shape)
            padded = not frames[:_EARLIER_FRAMES].any()
            opens, ends = padded or low not in bounds, bool(terminal[high - 1])
            first = low + _EARLIER_FRAMES
            if opens and not padded:
                frames, first = np.pad(frames, ((_EARLIER_FRAMES, 0), (0, 0), (0, 0))), low
            steps = slice(first, high - (not ends))
            if steps.start >= steps.stop:
                report.drop("too short a piece of an episode", high - low)
                continue
            report.drop("padding", _EARLIER_FRAMES * padded)
            episode = {"obs": frames, "action": action[steps], "reward": reward[steps]}
            writer.add_episode(episode, terminated=ends, opens=opens)
