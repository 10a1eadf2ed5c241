"""Deciding whether a command continues the run in its folder."""

import contextlib
import dataclasses
import inspect
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.config import Config
from bellmax.datasets import Dataset
from bellmax.errors import UserError, some
from bellmax.runs.saved_reading import READING_SETTINGS, keep_reading
from bellmax.settings import Ref, flatten, override
from bellmax.settings.base import fields
from bellmax.settings.tree import walk, with_former_values
from bellmax.settings.values import to_text
from bellmax.storage import files

_SHOWN_DIFFERENCES = 6

_log = logging.getLogger("bellmax")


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
    config: Config,
    record: Mapping[str, Any],
    folder: Path,
    *,
    given: Mapping[str, Any] | None = None,
    cure: str = "",
) -> Config:
    """`config` as the run's `record` has it, if only a budget has grown.

    With `given`, as `presets.resolve.describe_given` makes it, a default that has changed since the
    run began keeps its saved value.
    """
    config = keep_reading(config, record)
    reading = {name: value for name, value in flatten(config).items() if name in READING_SETTINGS}
    saved = with_former_values(Config, reading | record["settings"])
    fingerprints = {"data": record.get("fingerprint")}
    fingerprints["demos"] = record.get("demos", {}).get("fingerprint")
    for name, fingerprint in fingerprints.items():
        if (path := getattr(config, name)) and saved[name]:  # It may move, but not change.
            if Dataset(path).fingerprint != fingerprint:
                raise UserError(
                    f"{path} does not hold the data that {folder} was trained on. Give that data "
                    "set, or use another --out."
                )
            saved[name] = path
    if config.schedule_steps is None:
        config = dataclasses.replace(config, schedule_steps=saved["schedule_steps"])
    # A record from before `given` was kept cannot tell a new default budget from an extension.
    if given and (record.get("given") or _changed(config, saved)):
        kept = _with_saved_defaults(config, saved, given, record.get("given") or given)
        if kept != config and not _changed(kept, saved):
            if "chosen" not in (record.get("given") or {}):  # By validation, as is to be expected.
                _note_kept(config, kept, folder)
            config = kept
    if changed := _changed(config, saved):
        wanted = flatten(config)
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
                    or f"Use another --out, or continue it with --flagfile={folder / 'flags.txt'}. "
                    f"To change them and keep its weights, add --start_from={folder} to a new run.",
                ]
            )
        )
    return config


def _changed(config: Config, saved: Mapping[str, Any]) -> list[str]:
    """The settings that differ and must not, less those that follow from a part that does."""
    changed: list[str] = []
    for name, field, value in walk(config):
        old = value if field.may_change_on_resume else saved.get(name, value)
        grown = field.role == "budget" and old is not None and (value is None or value > old)
        if old != value and not grown and not name.startswith(tuple(f"{n}." for n in changed)):
            changed.append(name)
    return changed


def _with_saved_defaults(
    config: Config, saved: Mapping[str, Any], now: Mapping[str, Any], then: Mapping[str, Any]
) -> Config:
    """`config`, with the saved value of each setting that was given neither `now` nor `then`."""
    if now["preset"] != then["preset"]:
        return config
    decided = {*now["names"], *then["names"]}
    for name, field in fields(Config).items():
        if field.may_change_on_resume or field.metadata["identifies_run"]:
            decided.add(name)
    whole_parts = tuple(name for name in decided if name.endswith("."))
    defaults = {
        name: value
        for name, value in saved.items()
        if name not in decided and not name.startswith(whole_parts)
    }
    current = flatten(config)
    try:
        names = [entry.name for entry in walk(config, defaults)]
        changes = {name: defaults[name] for name in names if name in defaults}
        changes = {k: v for k, v in changes.items() if k not in current or current[k] != v}
        # Another part would bring its own defaults, so the values below it are all given.
        below = tuple(f"{name}." for name in changes)
        values = current | defaults
        changes |= {
            name: values[name] for name in names if name.startswith(below) and name in values
        }
        return override(config, changes)
    except UserError:  # They do not go with what was given, so the caller shows the difference.
        return config


def _note_kept(config: Config, kept: Config, folder: Path) -> None:
    new, old = flatten(config), flatten(kept)
    flags = [f"--{k}={to_text(v)}" for k, v in old.items() if k in new and new[k] != v]
    _log.warning(
        "%s keeps the settings that it began with, where a new run would have others: %s.",
        folder,
        some(flags, _SHOWN_DIFFERENCES),
    )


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
