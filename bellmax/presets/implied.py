"""Defaults that follow from what a user has given, or from their task."""

from collections.abc import Mapping
from typing import Any

from bellmax.agents import ValueAgent
from bellmax.config import Config
from bellmax.envs import bsuite
from bellmax.presets.names import Flat
from bellmax.settings.base import fields
from bellmax.settings.tree import walk
from bellmax.spaces.spec import Spec

_MOST_JOINT_ACTIONS = 100
_STEPS_PER_SEQUENCE = 4  # What one is worth in a batch, since its steps are much alike.
_EXPLORE, _SCHEDULE = "agent.explore", "agent.explore.schedule"
# Whoever gives one of these has worked it out in the task's own units.
_IN_OWN_UNITS = ("agent.reward_scale", "agent.head.low", "agent.head.high")


def fitting(preset: Flat, given: Mapping[str, Any]) -> Flat:
    """A preset without the settings that would undo what is `given`."""
    dropped = set()
    has_own_head = not isinstance(given.get("agent.head", ""), str | type)
    has_own_atoms = has_own_head and hasattr(given["agent.head"], "support")
    if has_own_atoms or any(name in given for name in _IN_OWN_UNITS):
        dropped.add("agent.normalize_returns")
    if given.get("agent.loss") or "static" in str(given.get("agent.risk")).lower():
        dropped.add("agent.head.with_mean")
    if "agent.n_step" in given:
        dropped.add("agent.n_step_stop_steps")
    return {name: value for name, value in preset.items() if name not in dropped}


def for_actions(spec: Spec) -> Flat:
    """Many combinations are learned sooner part by part."""
    is_large = len(spec.action_sizes) > 1 and spec.num_actions > _MOST_JOINT_ACTIONS
    return {"agent.branching": True} if is_large else {}


def own_budget(base: Config) -> Flat:
    """The budget of an environment that comes with one."""
    if base.env and base.env.name.startswith(bsuite.PREFIX):
        return {"episodes": bsuite.episode_budget(base.env.name)}
    return {}


def for_risk(base: Config, changes: Mapping[str, Any], preset: str) -> dict[str, Any]:
    """What a risk needs of the other settings, so that choosing one is enough."""
    chosen = {entry.name: entry.value for entry in walk(base, changes)}
    risk, needs = chosen.get("agent.risk", "neutral"), dict[str, Any]()
    if risk == "neutral" or chosen.get("agent.head") not in ("quantile", "implicit"):
        return needs
    if "/atari" not in preset:  # A published preset that was asked for stays as it is.
        needs["agent.head.kappa"] = 0
    if risk == "static_cvar":
        needs |= {"agent.n_step": 1, "agent.head.score_samples": 32}
        needs["agent.memory.correct_returns"] = False
    # A head that was given as an object keeps its own values.
    has_own_head = not isinstance(changes.get("agent.head", ""), str | type)
    return {
        name: value
        for name, value in needs.items()
        if name in chosen and not (has_own_head and name.startswith("agent.head."))
    }


def for_memory(base: Config, changes: Mapping[str, Any]) -> Flat:
    """A batch of sequences can be smaller than one of steps, and their returns longer."""
    if not isinstance(base.agent, ValueAgent) or "agent.memory" not in changes:
        return {}
    chosen = {entry.name: entry.value for entry in walk(base, changes)}
    if bool(chosen["agent.memory"]) == bool(base.agent.memory):
        return {}
    if base.agent.memory:
        shorter = {"agent.n_step": 1} if base.agent.memory.correct_returns else {}
        return {"batch_size": base.batch_size * _STEPS_PER_SEQUENCE} | shorter
    return {"batch_size": -(-base.batch_size // _STEPS_PER_SEQUENCE)}


def for_run(base: Config, changes: Mapping[str, Any], agent: Any) -> dict[str, Any]:
    """What stopping early and starting from another run need. `agent` is as it was given."""
    chosen = {entry.name: entry.value for entry in walk(base, changes)}
    needs: dict[str, Any] = {}
    if base.eval_steps == Config.eval_steps and _any_given(changes, "stop_at_return", "patience"):
        needs["eval_steps"] = "5%"
    has_own_schedule = any(name.startswith(_SCHEDULE) for name in changes)
    has_objects = not all(isinstance(x, str | type | None) for x in (agent, changes.get(_EXPLORE)))
    if _any_given(changes, "start_from") and not has_own_schedule and not has_objects:
        needs[_SCHEDULE] = "constant"
    return {name: value for name, value in needs.items() if name in chosen}


def _any_given(changes: Mapping[str, Any], *names: str) -> bool:
    return any(fields(Config)[name].convert(name, changes.get(name)) is not None for name in names)
