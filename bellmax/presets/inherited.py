"""Finds the settings that a run inherits from its `start_from` run, which is called the source."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.agents import Agent
from bellmax.config import UNKNOWN_SOURCE, Config, names_with_role, read_setting
from bellmax.errors import UserError
from bellmax.presets.choosing import Draft, is_object
from bellmax.presets.names import RATE, Flat
from bellmax.settings.base import fields, known_part
from bellmax.settings.tree import walk, walk_defaults, with_former_values
from bellmax.storage import exports, weights
from bellmax.storage.folder import RunFolder

_LEARNING_RATE_FACTOR = 0.02
_DEMO_SHARE = 0.85


def read_source(given: Mapping[str, Any], out: str | os.PathLike[str] | None) -> tuple[Flat, bool]:
    """Returns the source's settings, and whether the run in `out` has already begun.

    A run that has begun stands in for its source, so it can resume after the source is deleted.
    """
    path = given.get("start_from")
    if not isinstance(path, str | os.PathLike | None):
        raise UserError(f"start_from= takes a run's folder, not a {type(path).__name__}.")
    if not (path := read_setting("start_from", given)):
        return {}, False
    own = _read(out) if out else {}
    has_begun = own.get("start_from") == path
    settings = own if has_begun else _read(path)
    if not settings and not given.get("agent"):  # Otherwise, loading the weights reports it.
        settings = weights.read(path)[0]["config"]["settings"]
    return settings and with_former_values(Config, settings), has_begun


def task(given: Mapping[str, Any], source: Flat) -> Flat:
    """Returns the source's agent, environment and data set, where `given` leaves them open."""
    if not source:
        return {}
    found = {} if given.get("preset") else {"agent": source["agent"]}
    if given.get("env"):
        return found
    if source["env"] not in (None, UNKNOWN_SOURCE):
        roots = set(names_with_role("task"))
        roots -= given.keys() & {"protocol"}  # Another protocol brings its own settings.
        if given.get("data"):
            roots.remove("pictures")
        defaults = {name: field.default for name, field in fields(Config).items()}
        for name, value in source.items():
            if name.partition(".")[0] in roots and value != defaults.get(name, {}):
                found[name] = value
    is_online = "steps" in given or "episodes" in given
    if source["data"] not in (None, UNKNOWN_SOURCE) and not is_online:
        found["data"] = source["data"]
    return found


def network(draft: Draft) -> Flat:
    """Inherits the source's network, and also its objective if the agent is the same.

    A part's settings are inherited only if the new run has the same part.
    """
    source, agent = draft.source, draft.base.agent
    if not source or is_object(draft.given.get("agent")):
        return {}
    is_same_agent = agent.choice_name == source["agent"]
    roles = ("network", "objective") if is_same_agent else ("network",)
    roots = tuple(f"agent.{name}." for name, f in fields(type(agent)).items() if f.role in roles)
    own = _distinguishing(type(agent), known_part(Agent, source["agent"]))
    if draft.given.get("agent.risk", "neutral") != "neutral":
        own.add("agent.head.kappa")  # The risk decides it.
    offered = {k: v for k, v in source.items() if f"{k}.".startswith(roots) and k not in own}
    taken, other_parts = {}, tuple[str, ...]()
    for name, field, value in walk(draft.base, offered | draft.chosen):
        if name.startswith(other_parts) or field.role not in roles:
            continue
        if field.family and value != source.get(name):
            other_parts += (f"{name}.",)
        elif name in offered:
            taken[name] = offered[name]
    return taken


def _distinguishing(agent: type[Agent], other: type[Any]) -> set[str]:
    """Names the parts and switches that tell two agents apart, such as Rainbow's noisy layers."""
    theirs = {entry.name: entry.value for entry in walk_defaults(other)}
    names = set()
    for name, field, ours in walk_defaults(agent):
        both = ours, theirs.get(name, field.formerly)
        is_switch = any(isinstance(value, bool | None) for value in both)
        if both[0] != both[1] and (field.family or is_switch):
            names.add(f"agent.{name}")
    return names


def from_logs(draft: Draft) -> Flat:
    """Keeps an offline policy's data set in each batch when it is fine-tuned online.

    The first online steps cover few states, and small changes in the values can flip a greedy
    policy. So training continues much as it ended: mostly on the logs, with the same n-step
    targets, and at the learning rate to which the offline presets decay.
    """
    source, given = draft.source, draft.given
    found = {}
    if draft.has_begun:
        names = ("demos", "demo_share", RATE, "batch_size", "agent.n_step")
        found = {name: source.get(name) for name in names}
    elif source.get("data") not in (None, UNKNOWN_SOURCE) and not draft.base.data:
        present = draft.parts()
        if RATE in present:
            found[RATE] = float(f"{present[RATE] * _LEARNING_RATE_FACTOR:.3g}")
            found["agent.n_step"] = source.get("agent.n_step")
        if "demos" in present and "demos" not in given:
            if not Path(source["data"]).expanduser().is_dir():
                raise UserError(
                    f"{given['start_from']} learned from {source['data']}, which is not there. "
                    "Name those logs with --demos, or give --demos=none and risk forgetting them."
                )
            found |= {"demos": source["data"], "demo_share": _DEMO_SHARE}
            found["batch_size"] = 2 * present["batch_size"]  # This leaves room for new steps.
    return {name: value for name, value in found.items() if value is not None}


def _read(path: str | os.PathLike[str]) -> Flat:
    """Reads the settings of an export, a run, or the first of several seeds. They may be absent."""
    folder = Path(path).expanduser()
    if exports.holds(folder):
        return exports.read(folder)[0]["config"]["settings"]
    for run in (folder, *sorted(folder.glob("seed-*"))):
        if record := RunFolder(run).read_config():
            return record["settings"]
    return {}
