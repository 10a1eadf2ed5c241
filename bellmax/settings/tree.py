"""Lists and changes nested settings by their dotted names."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from bellmax.errors import UserError, suggest
from bellmax.settings import synonyms, values
from bellmax.settings.base import FieldInfo, Part, SettingError, Settings, fields, known_part

S = TypeVar("S", bound=Settings)


class UnknownSettingError(UserError):
    """No setting called `name` exists with the parts that were chosen."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class Entry(NamedTuple):
    """One setting, by dotted name. If the field selects a part, the value is the part's name."""

    name: str
    field: FieldInfo
    value: Any


def walk(settings: Settings, changes: Mapping[str, Any] | None = None) -> Iterator[Entry]:
    """Yields every setting that exists once the parts named in `changes` are chosen."""
    return _walk(type(settings), vars(settings), changes or {}, "")


def walk_defaults(cls: type[Settings]) -> Iterator[Entry]:
    """Yields every setting of a class, with its default."""
    return _walk(cls, _defaults(cls), {}, "")


def unused(settings: Settings, changes: Mapping[str, Any] | None = None) -> dict[str, str]:
    """Returns the reason why each setting that `walk` leaves out has no effect."""
    reasons: dict[str, str] = {}
    list(_walk(type(settings), vars(settings), changes or {}, "", reasons))
    return reasons


def flatten(settings: Settings) -> dict[str, Any]:
    """Lists nested settings as a flat dict, such as `{"head": "scalar", "head.kappa": 1.0}`.

    A part appears as its name, followed by its own settings. Settings that have no effect with the
    chosen parts are left out.

    Args:
      settings: any settings object, such as an agent or a `Config`.

    Returns:
      The values by dotted name, as JSON types. `override` accepts them.
    """
    return {entry.name: entry.value for entry in walk(settings)}


def override(settings: S, changes: Mapping[str, Any]) -> S:
    """Copies nested settings, with some values changed.

    Choosing another part by its name or class resets that part's settings, except those that the
    old and the new part inherit from the same class with the same default: a learning rate survives
    a change of optimizer. A part given as an object brings all its own values.

    ```python
    agent = override(DQN(), {"head": "quantile", "head.num_quantiles": 64})
    ```

    Args:
      settings: any settings object. It is not modified.
      changes: new values by dotted name, as Python values or as the text of a flag.

    Returns:
      A validated copy, of the same class.

    Raises:
      UserError: if a name is unknown or has no effect, or a value or a combination is invalid.
    """
    entries = {entry.name: entry for entry in walk(settings, changes)}
    for name in changes:
        if name not in entries:
            raise unknown_setting(name, entries, unused(settings, changes))
    return _build(type(settings), vars(settings), changes, "")


def with_former_values(cls: type[Settings], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Completes a run's saved settings with the values that newer settings formerly had.

    It imports nothing, so it skips the settings of a user's part that is not loaded.
    """
    completed, skipped = dict(saved), set[str]()

    def complete(cls: type[Settings], prefix: str) -> None:
        own = fields(cls)
        found = {name: saved.get(prefix + name, field.formerly) for name, field in own.items()}
        parts = {
            name: known_part(field.family, found[name])
            for name, field in own.items()
            if field.family and found[name]
        }
        skipped.update(prefix + name for name in cls.unused(found | parts))
        for name, value in found.items():
            if prefix + name not in skipped and value is not dataclasses.MISSING:
                completed[prefix + name] = value
                if name in parts:
                    complete(parts[name], f"{prefix}{name}.")

    complete(cls, "")
    return completed


def fix_shares(settings: S, run_steps: int) -> S:
    """Returns a copy in which each percentage of the run is a number of steps."""
    shares = {e.name: e.value for e in walk(settings) if isinstance(e.value, values.Share)}
    return override(settings, {name: share.of(run_steps) for name, share in shares.items()})


def unknown_setting(
    name: str, entries: Mapping[str, Entry], reasons: Mapping[str, str]
) -> UserError:
    """Makes the error for an unknown name. It says why that is unused, or suggests another."""
    return UnknownSettingError(name, _explain(name, entries, reasons))


def _explain(name: str, entries: Mapping[str, Entry], reasons: Mapping[str, str]) -> str:
    for root, reason in reasons.items():
        if f"{name}.".startswith(f"{root}."):
            return f"--{name} {reason}"
    if name in ("resume", "continue", "restore"):
        return (
            f"There is no setting --{name}. The same command with the same --out continues a run."
        )
    if meant := synonyms.ours(name):
        if own := next((own for own in meant if own in entries), None):
            return f"There is no setting --{name}. Did you mean --{own}?"
        if meant[0].startswith("agent.") and "agent" in entries:
            return f"--{name} is --{meant[0]} here. {_explain(meant[0], entries, reasons)}"
    for selector, entry in reversed(list(entries.items())):
        if entry.field.family and name.startswith(f"{selector}."):
            rest = name.removeprefix(f"{selector}.")
            owners = [
                choice
                for choice, cls in entry.field.family.choices.items()
                if any(e.name == rest for e in walk_defaults(cls))
            ]
            if owners:
                cure = f"Remove it, or choose one that has it: --{selector}={', '.join(owners)}."
                chosen = values.to_text(entry.value)
                return f"--{name} is not used with --{selector}={chosen}. {cure}"
    hint = _closest(name, entries) or suggest(name, entries, prefix="--")
    return f"There is no setting --{name}. {hint or 'Add --helpfull to list them.'}"


def _closest(name: str, entries: Mapping[str, Entry]) -> str:
    """Suggests a setting of the same part, or one whose last word is the same, or nothing."""
    part, _, last = name.rpartition(".")
    if "." in part and part in entries and entries[part].field.family:
        if own := [key.rpartition(".")[2] for key in entries if key.rpartition(".")[0] == part]:
            return suggest(last, own, prefix=f"--{part}.")
        chosen = values.to_text(entries[part].value)
        hint = "; a field needs a type annotation" if ":" in chosen else ""
        return f"--{part}={chosen} has none{hint}."
    nested = [known for known in entries if known.endswith(f".{last}")]
    return f"Did you mean --{nested[0]}?" if nested else ""


def _defaults(cls: type) -> dict[str, Any]:
    return {name: field.default for name, field in fields(cls).items()}


def _child(
    path: str, field: FieldInfo, current: Any, changes: Mapping[str, Any]
) -> tuple[type[Part], Mapping[str, Any]] | None:
    """Returns the class and the starting values of the part at `path`, without building it."""
    assert field.family
    choice = field.select(path, field.family, changes.get(path, current))
    if choice is None:
        return None
    if not isinstance(choice, type):
        return type(choice), vars(choice)
    start = _defaults(choice)
    if isinstance(current, Part):
        old = fields(type(current))
        for name, new in fields(choice).items():
            shared = name in old and old[name].owner is new.owner
            if choice is type(current) or (shared and old[name].default == new.default):
                start[name] = vars(current)[name]
    return choice, start


def _walk(
    cls: type[Settings],
    start: Mapping[str, Any],
    changes: Mapping[str, Any],
    prefix: str,
    reasons: dict[str, str] | None = None,
    selector: FieldInfo | None = None,
) -> Iterator[Entry]:
    """Implements `walk` for a class and its starting values. Adds unused settings to `reasons`."""
    reasons = {} if reasons is None else reasons
    children = {
        name: _child(prefix + name, field, start[name], changes)
        for name, field in fields(cls).items()
        if field.family
    }
    chosen = {name: changes.get(prefix + name, value) for name, value in start.items()}
    chosen |= {name: child and child[0] for name, child in children.items()}
    reasons |= {prefix + name: reason for name, reason in cls.unused(chosen).items()}
    for name, field in fields(cls).items():
        path = prefix + name
        if path in reasons:
            continue
        if selector:
            field = field.inherit(selector.metadata)
        if not field.family:
            yield Entry(path, field, values.to_json(start[name]))
        elif child := children[name]:
            yield Entry(path, field, child[0].choice_name)
            yield from _walk(*child, changes, f"{path}.", reasons, field)
        else:
            yield Entry(path, field, None)


def _build(cls: type[S], start: Mapping[str, Any], changes: Mapping[str, Any], prefix: str) -> S:
    arguments = {}
    for name, field in fields(cls).items():
        path = prefix + name
        if field.family:
            child = _child(path, field, start[name], changes)
            arguments[name] = child and _build(*child, changes, f"{path}.")
        else:
            arguments[name] = changes.get(path, start[name])
        if arguments[name] is dataclasses.MISSING:
            raise SettingError(path, "has no default: give it a value.")
    try:
        return cls(**arguments)
    except SettingError as error:
        raise SettingError(prefix + error.name, error.problem) from None
