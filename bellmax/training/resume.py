"""Deciding whether a command continues the run in its folder."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.datasets import Dataset
from bellmax.errors import UserError
from bellmax.settings import flatten
from bellmax.settings.values import to_text
from bellmax.training.config import Config

_BUDGETS = ("steps", "episodes", "updates")
_SHOWN_DIFFERENCES = 6


def is_finished(config: Config, header: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's header, or a summary, is of a run that has spent `config`'s budget."""
    if header.get("status") != "finished":
        return False
    return header["steps"] >= config.step_limit or header["episodes"] >= (config.episodes or 1e30)


def continue_with(config: Config, record: Mapping[str, Any], folder: Path) -> Config:
    """`config` with the schedules of the run's `record`, if only a budget has grown."""
    saved = {"data": None, **record["settings"]}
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
        old = saved.get(name, value)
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
                    f"Use another --out, or continue it with --flagfile={folder / 'flags.txt'}.",
                ]
            )
        )
    return config
