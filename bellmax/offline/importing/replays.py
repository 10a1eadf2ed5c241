"""Importing the replay buffer in a run's newest checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from bellmax.datasets import Writer
from bellmax.datasets.stream import Stream
from bellmax.errors import UserError
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.rows import Report
from bellmax.replay import Replay
from bellmax.replay.device import Ring
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Transition
from bellmax.storage.checkpoints import Checkpoint
from bellmax.storage.folder import RunFolder

_CHUNK_STEPS = 1024


def is_in(folder: Path) -> bool:
    return (folder / "checkpoints").is_dir()


def write(source: Path, folder: Path, options: ImportOptions) -> None:
    checkpoint = RunFolder(source).checkpoints.scan(required=True)
    assert checkpoint
    record, steps = checkpoint.header["config"], checkpoint.header["steps"]
    settings, spec = record["settings"], Spec.from_json(record["spec"])
    if not (capacity := settings.get("agent.replay.capacity_steps")):
        raise UserError(f"{source} has no replay buffer. Record it with: bellmax collect {source}")
    num_envs = settings["num_envs"]
    writer = Writer(folder, spec, propensities=False, share=options.share)
    writer.require_room(min(steps, capacity))
    stream, report = Stream(writer, num_envs, opens=steps <= capacity), Report("replay")
    read = _host_steps if settings.get("loop", "host") == "host" else _compiled_steps
    for step in read(checkpoint, spec, capacity, num_envs):
        stream.add(step)
        report.rows_read += num_envs
    stream.close()
    report.finish(writer)


def _host_steps(
    checkpoint: Checkpoint, spec: Spec, capacity: int, num_envs: int
) -> Iterator[Transition]:
    replay = Replay(spec, capacity, num_envs=num_envs, gamma=1)
    replay.restore(checkpoint.load("loop")["replay"])
    checkpoint.load_table("replay", replay)
    slots, chunk = replay.slots().reshape(-1, num_envs), _CHUNK_STEPS // num_envs + 1
    for first in range(0, len(slots), chunk):
        part = slots[first : first + chunk]
        batch, done = replay.get(part), replay.ended(part)
        terminated = batch.discount == 0
        outcome = (batch.reward, batch.next_obs, terminated, done & ~terminated, done)
        yield from _rows(batch.obs, batch.action, *outcome, batch.mask, batch.next_mask)


def _compiled_steps(
    checkpoint: Checkpoint, spec: Spec, capacity: int, num_envs: int
) -> Iterator[Transition]:
    seen = max(0, checkpoint.header["steps"] // num_envs - -(-capacity // num_envs))
    count = len(jax.tree.leaves(Ring.shapes(spec, ())))  # An agent's extras follow these columns.
    for rows, piece in checkpoint.pieces("replay"):
        yield from _rows(*(column[max(0, seen - rows.start) :] for column in piece[:count]))
        seen = max(seen, rows.stop)


def _rows(*columns: Any) -> Iterator[Transition]:
    """Yields one step of all environments at a time, from a `Transition`'s fields, [T, E, ...]."""
    for row in range(len(columns[0])):
        values: list[Any] = [None if column is None else column[row] for column in columns]
        yield Transition(*values)
