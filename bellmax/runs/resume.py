"""Decides whether a command resumes the run in its folder, and with which settings."""

import contextlib
import dataclasses
import inspect
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.config import Config
from bellmax.datasets import Dataset
from bellmax.envs import fingerprint
from bellmax.envs.images import choice_of
from bellmax.errors import UserError, some
from bellmax.settings import Ref, flatten, override, python_values
from bellmax.settings.base import fields
from bellmax.settings.tree import walk, with_former_values
from bellmax.settings.values import to_text
from bellmax.spaces.spec import Spec
from bellmax.storage import files, migrations
from bellmax.storage.folder import fingerprints, versions

_SHOWN_DIFFERENCES = 6
_AUTO_SETTINGS = ("pictures", "masks")  # A later release may resolve their `auto` differently.

_log = logging.getLogger("bellmax")


def own_code(config: Config, *, with_env: bool = True) -> dict[str, str]:
    """Returns a checksum of the source code of each of the user's parts and environment."""
    found = {}
    for name, field, value in walk(config):
        is_code = field.family or (with_env and name == "env")
        if is_code and ":" in str(value) and "__main__" not in value:
            with contextlib.suppress(UserError, OSError, TypeError):
                source = inspect.getsource(Ref(value).get())
                found[value] = files.checksum(source.encode())[:16]
    return {name: code for name, code in found.items() if not name.startswith("bellmax.")}


def edited(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the names whose checksums differ between two results of `own_code`."""
    return [name for name, checksum in before.items() if now.get(name, checksum) != checksum]


def continue_with(
    config: Config,
    record: Mapping[str, Any],
    folder: Path,
    *,
    given: Mapping[str, Any] | None = None,
    cure: str = "",
) -> Config:
    """Returns the config with which the run in `folder` resumes.

    Args:
      config: what the command asks for.
      record: the run's `config.json`.
      folder: the run's folder, for messages.
      given: the result of `describe_given`. With it, a default that has changed since the run
        began keeps its saved value.
      cure: the advice for the error message, in place of the usual advice.

    Raises:
      UserError: if a setting differs that must not change.
    """
    config = _read_env_as_saved(config, record)
    resolved = {name: value for name, value in flatten(config).items() if name in _AUTO_SETTINGS}
    saved = with_former_values(Config, resolved | record["settings"])
    for name, checksum in fingerprints(record).items():
        if path := vars(config)[name]:  # A data set may move, but not change.
            if Dataset(path).fingerprint != checksum:
                raise UserError(
                    f"{path} does not hold the data that {folder} was trained on. Give that data "
                    "set, or use another --out."
                )
            saved[name] = path
    if config.schedule_steps is None:
        config = dataclasses.replace(config, schedule_steps=saved["schedule_steps"])
    # If the record does not say what was given, a larger budget counts as an extension.
    given_then = record.get("given") or {}
    if given and (given_then or _conflicts(config, saved)):
        kept = _with_saved_defaults(config, saved, given, given_then or given)
        if kept != config and not _conflicts(kept, saved):
            if "chosen" not in given_then:  # Values that validation chose are expected to differ.
                _warn_of_kept_defaults(config, kept, folder)
            config = kept
    if conflicts := _conflicts(config, saved):
        cure = cure or (
            f"Use another --out, or continue it with --flagfile={folder / 'flags.txt'}. "
            f"To change them and keep its weights, add --start_from={folder} to a new run."
        )
        problem = f"{folder} holds a run with other settings, and only its budget may grow:"
        raise UserError("\n".join([problem, *_list_conflicts(conflicts, saved), cure]))
    return config


def require_same_task(config: Config, record: Mapping[str, Any], folder: Path) -> None:
    """Raises UserError if the environment has its saved name, but is built or plays differently."""
    saved = record.get("env_fingerprint")
    if not saved or config.env_may_change or (now := config.task().fingerprint()) == saved:
        return
    # What differs again in a second copy is state or chance, and does not define the task.
    again = config.task().fingerprint()
    changed = {name for name in saved | now if saved.get(name) != now.get(name) == again.get(name)}
    if record["versions"] != versions():
        changed -= {fingerprint.CODE, fingerprint.STEPS}
    if fingerprint.STEPS not in saved.keys() & now.keys():  # They failed, then or now.
        changed.discard(fingerprint.STEPS)
    if changed:
        raise UserError(
            f"{folder} holds a run on another task: the environment differs in "
            f"{some(sorted(changed), _SHOWN_DIFFERENCES)}. Use another --out, with "
            f"--start_from={folder} to keep the weights. If the task is the same, add "
            "--env_may_change."
        )


def decay_warning(config: Config) -> str | None:
    """Returns a warning if a run is extended past the end of its learning rate decay."""
    optimizer = config.in_steps().agent.optimizer
    span = optimizer.decay_steps
    if span is None or not float(span) <= config.run_steps < config.step_limit:
        return None
    return (
        f"beyond its first budget, the learning rate stays at {optimizer.decay_to:.0%} of its "
        "start. To stretch the decay over the new budget, use another --out."
    )


def _read_env_as_saved(config: Config, record: Mapping[str, Any]) -> Config:
    """Replaces `auto` in `pictures` and `masks` with what the run has been using."""
    saved = dict(record["settings"])
    if not config.env or config.env.name != saved["env"]:
        return config
    args = config.env_args
    if python_values.encode(args) != saved["env_args"] == migrations.env_args_from_release_1(args):
        config = dataclasses.replace(config, env_args=saved["env_args"])
    if config.data:
        return config
    if "masks" not in saved and not config.protocol:
        then = Spec.from_json(record["spec"])
        saved |= migrations.pictures_and_masks_from_spec(then, config.task().spec, choice_of)
    left_open = [name for name in _AUTO_SETTINGS if vars(config)[name] == "auto"]
    return override(config, {name: saved[name] for name in left_open if name in saved})


def _conflicts(config: Config, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that have changed but must not, except those inside a changed part."""
    conflicts: dict[str, Any] = {}
    for name, field, value in walk(config):
        old = value if field.may_change_on_resume else saved.get(name, value)
        grown = field.role == "budget" and old is not None and (value is None or value > old)
        if old != value and not grown and not name.startswith(tuple(f"{n}." for n in conflicts)):
            conflicts[name] = value
    return conflicts


def _list_conflicts(conflicts: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    # Another agent or task brings another preset, which explains all the other differences.
    names = [name for name in conflicts if name in ("agent", "env", "data")] or list(conflicts)
    lines = [f"  --{n}: {to_text(saved[n])} -> {to_text(conflicts[n])}" for n in names]
    if (more := len(lines) - _SHOWN_DIFFERENCES) > 0:
        lines[_SHOWN_DIFFERENCES:] = [f"  and {more} more"]
    return lines


def _with_saved_defaults(
    config: Config, saved: Mapping[str, Any], now: Mapping[str, Any], then: Mapping[str, Any]
) -> Config:
    """Restores the saved value of each setting that was given neither `now` nor `then`."""
    if now["preset"] != then["preset"]:
        return config
    decided = {*now["names"], *then["names"]}
    for name, field in fields(Config).items():
        if field.may_change_on_resume or field.metadata["identifies_run"]:
            decided.add(name)
    objects = tuple(name for name in decided if name.endswith("."))
    defaults = {k: v for k, v in saved.items() if k not in decided and not k.startswith(objects)}
    current, changes = flatten(config), dict[str, Any]()
    values = current | defaults
    try:
        for name, _, _ in walk(config, defaults):
            # A part that is replaced would bring its own defaults, so all its values are set.
            is_in_new_part = name.startswith(tuple(f"{changed}." for changed in changes))
            if name in values and (is_in_new_part or (name, values[name]) not in current.items()):
                changes[name] = values[name]
        return override(config, changes)
    except UserError:  # They conflict with what was given, which the caller then reports.
        return config


def _warn_of_kept_defaults(config: Config, kept: Config, folder: Path) -> None:
    new = flatten(config)
    flags = [f"--{k}={to_text(v)}" for k, v in flatten(kept).items() if new.get(k, v) != v]
    _log.warning(
        "%s keeps the settings that it began with, although the defaults have changed: %s.",
        folder,
        some(flags, _SHOWN_DIFFERENCES),
    )
