"""Deciding whether a command continues the run in its folder."""

import contextlib
import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.config import HARDWARE_SETTINGS, Config
from bellmax.datasets import Dataset
from bellmax.errors import UserError
from bellmax.runs.saved_reading import READING_SETTINGS, keep_reading
from bellmax.settings import Ref, flatten
from bellmax.settings.tree import walk
from bellmax.settings.values import to_text
from bellmax.storage import files
from bellmax.storage.folder import UNRECORDED

_BUDGETS = ("steps", "episodes", "updates")
_SHOWN_DIFFERENCES = 6


def is_finished(config: Config, header: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's header, or a summary, is of a run that has spent `config`'s budget."""
    if header.get("status") != "finished":
        return False
    return header["steps"] >= config.step_limit or header["episodes"] >= (config.episodes or 1e30)


def own_code(config: Config, *, with_env: bool = True) -> dict[str, str]:
    """A checksum of the source of each of the user's own parts and environment, by its name."""
    found = {}
    for name, field, value in walk(config):
        is_code = field.family or (with_env and name == "env")
        if is_code and ":" in str(value) and "__main__" not in value:
            with contextlib.suppress(UserError, OSError, TypeError):
                source = inspect.getsource(Ref(value).get())
                found[value] = files.checksum(source.encode())[:16]
    return {name: code for name, code in found.items() if not name.startswith("bellmax.")}


def edited(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The names whose `own_code` differs."""
    return [name for name, checksum in before.items() if now.get(name, checksum) != checksum]


def continue_with(
    config: Config, record: Mapping[str, Any], folder: Path, *, cure: str = ""
) -> Config:
    """`config` with the schedules of the run's `record`, if only a budget has grown."""
    config = keep_reading(config, record)
    reading = {name: value for name, value in flatten(config).items() if name in READING_SETTINGS}
    saved = {**UNRECORDED, **reading, **record["settings"]}
    if config.data and saved["data"]:  # A data set may move, but not change.
        if Dataset(config.data).fingerprint != record["fingerprint"]:
            raise UserError(
                f"{config.data} does not hold the data that {folder} was trained on. Give that "
                "data set, or use another --out."
            )
        saved["data"] = config.data
    if config.schedule_steps is None:
        config = dataclasses.replace(config, schedule_steps=saved["schedule_steps"])
    wanted = flatten(config)
    changed: list[str] = []
    for name, value in wanted.items():
        old = value if name in HARDWARE_SETTINGS else saved.get(name, value)
        grown = name in _BUDGETS and old is not None and (value is None or value > old)
        if old != value and not grown and not name.startswith(tuple(f"{n}." for n in changed)):
            changed.append(name)
    if changed:
        # The rest follows from these.
        changed = [name for name in changed if name in ("agent", "env", "data")] or changed
        lines = [f"  --{n}: {to_text(saved[n])} -> {to_text(wanted[n])}" for n in changed]
        if (more := len(lines) - _SHOWN_DIFFERENCES) > 0:
            lines[_SHOWN_DIFFERENCES:] = [f"  and {more} more"]
        raise UserError(
            "\n".join(
                [
                    f"{folder} holds a run with other settings, and only its budget may grow:",
                    *lines,
                    cure
                    or f"Use another --out, or continue it with --flagfile={folder / 'flags.txt'}.",
                ]
            )
        )
    return config


def spent_rate(config: Config) -> str | None:
    """A warning for a run that is extended past the end of its learning rate's decay."""
    optimizer = config.in_steps().agent.optimizer
    span = optimizer.decay_steps
    if span is None or not float(span) <= config.run_steps < config.step_limit:
        return None
    return (
        f"beyond its first budget, the learning rate stays at {optimizer.decay_to:.0%} of its "
        "start. To stretch the decay over the new budget, use another --out."
    )
