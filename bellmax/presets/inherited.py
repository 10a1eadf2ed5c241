"""The settings that a run takes from the one that it starts from."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.config import UNKNOWN_SOURCE, Config, names_with_role
from bellmax.errors import UserError
from bellmax.presets.names import RATE
from bellmax.settings.base import fields
from bellmax.settings.tree import walk, with_former_values
from bellmax.storage import exports, weights
from bellmax.storage.folder import RunFolder

_HAS_BEGUN = "has begun"  # Marks the settings of the run itself, in place of its source's.
_RATE_SHARE = 0.02
_LOGS_SHARE = 0.85


def source_settings(given: Mapping[str, Any], out: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Those of `start_from`, or none.

    A run that has begun in `out` holds what it took, and resumes whatever became of its source.
    """
    path = given.get("start_from")
    if not isinstance(path, str | os.PathLike | None):
        raise UserError(f"start_from= takes a run's folder, not a {type(path).__name__}.")
    if not (path := fields(Config)["start_from"].convert("start_from", path)):
        return {}
    if out and (begun := _read(out)).get("start_from") == path:
        return with_former_values(Config, begun) | {_HAS_BEGUN: True}
    if settings := _read(path):
        return with_former_values(Config, settings)
    if given.get("agent"):  # A new run says what is wrong when it reads the weights.
        return {}
    return with_former_values(Config, weights.read(path)[0]["config"]["settings"])


def task(given: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    """The agent, the environment and the data, as far as they are not `given`."""
    if not source:
        return {}
    found = {} if given.get("preset") else {"agent": source["agent"]}
    if given.get("env"):
        return found
    if source["env"] not in (None, UNKNOWN_SOURCE):
        skipped = ("protocol", "pictures") if given.get("data") else ("protocol",)
        names = [name for name in names_with_role("task") if name in source and name not in skipped]
        if "protocol" not in given:
            names += [name for name in source if name.startswith("protocol")]
        found |= {name: source[name] for name in names if source[name] != getattr(Config, name, {})}
    is_online = "steps" in given or "episodes" in given
    if source["data"] not in (None, UNKNOWN_SOURCE) and not is_online:
        found["data"] = source["data"]
    return found


def network(base: Config, given: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    """The source's values of the agent's settings that its weights depend on.

    `base` has the agent and the preset. A part's settings are taken only if the part is the same.
    """
    if not isinstance(given.get("agent", ""), str | type):
        return {}
    is_same_agent = base.agent.choice_name == source.get("agent")
    roles = ("network", "objective") if is_same_agent else ("network",)
    selectors = [entry.name for entry in walk(base, given) if entry.field.role in roles]
    parts = {name: source[name] for name in selectors if name in source}
    if not is_same_agent:
        parts.pop("agent.head", None)  # It is what makes this another agent.
    names = [
        name
        for name, field, _ in walk(base, parts | dict(given))
        if field.role in roles and name in source and (is_same_agent or name != "agent.head")
    ]
    offered = {name: source[name] for name in names if name not in given}
    if given.get("agent.risk", "neutral") != "neutral":
        offered.pop("agent.head.kappa", None)  # The risk decides.
    taken: dict[str, Any] = {}
    other_parts: tuple[str, ...] = ()
    for name, field, value in walk(base, offered | dict(given)):
        if name.startswith(other_parts):
            continue
        if name in offered:
            taken[name] = offered[name]
        elif field.family and name != "agent":
            is_object = not isinstance(given.get(name, ""), str | type | None)
            if is_object or value != source.get(name):
                other_parts += (f"{name}.",)
    return taken


def from_logs(base: Config, given: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    """What keeps a policy from forgetting its logs once it goes online.

    Its first experience is narrow, and a greedy policy swings with small changes of its values. So
    training goes on much as it ended: mostly on the logs, with the same n-step targets, and at the
    learning rate to which the offline presets decay.
    """
    present = {entry.name: entry.value for entry in walk(base, given)}
    found = {}
    if source.get(_HAS_BEGUN):
        names = ("demos", "demo_share", RATE, "batch_size", "agent.n_step")
        found = {name: source.get(name) for name in names}
    elif source["data"] not in (None, UNKNOWN_SOURCE) and not base.data:
        if RATE in present and isinstance(given.get("agent", ""), str | type):
            found[RATE] = float(f"{present[RATE] * _RATE_SHARE:.3g}")
            found["agent.n_step"] = source.get("agent.n_step")
        if "demos" in present and "demos" not in given:
            if not Path(source["data"]).expanduser().is_dir():
                raise UserError(
                    f"{given['start_from']} learned from {source['data']}, which is not there. "
                    "Name those logs with --demos, or give --demos=none and risk forgetting them."
                )
            found |= {"demos": source["data"], "demo_share": _LOGS_SHARE}
            if "batch_size" not in given:  # It leaves room for new steps beside the logs.
                found["batch_size"] = 2 * present["batch_size"]
    present = {entry.name: entry.value for entry in walk(base, found | dict(given))}
    return {name: value for name, value in found.items() if name in present and value is not None}


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings of an export, of a run, or of one of several seeds; or none."""
    folder = Path(path).expanduser()
    if exports.holds(folder):
        return exports.read(folder)[0]["config"]["settings"]
    for run in (folder, *sorted(folder.glob("seed-*"))):
        if record := RunFolder(run).read_config():
            return record["settings"]
    return {}
