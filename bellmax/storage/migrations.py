"""Upgrades what earlier releases stored to the current formats, as it is read.

Every reader of a run folder or an export calls these functions, so the rest of Bellmax sees only
current formats. A new setting needs no migration: see `formerly` in `bellmax.settings.setting`.
"""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from flax import traverse_util

from bellmax.spaces.spec import Spec

_MEMORY_SIZE = "agent.memory_size"


def upgrade_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades a run's record: `config.json`, or its copy in a checkpoint or an export."""
    record = {**record, "given": record.get("given")}
    record |= {name: record.get(name, {}) for name in ("code", "execution")}
    return _without_memory_size(record) if _is_old_actor_critic(record["settings"]) else record


def upgrade_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades `summary.json`, or a checkpoint's header. Release 0.1 kept no best evaluation."""
    added = {"best": summary.get("best"), "stale_evaluations": summary.get("stale_evaluations", 0)}
    return {**summary, **added}


def upgrade_arrays(tree: Any) -> Any:
    """Restores the dtype of bfloat16 arrays, which release 0.1 saved as raw pairs of bytes."""
    if isinstance(tree, dict):
        return {name: upgrade_arrays(node) for name, node in tree.items()}
    if isinstance(tree, list):
        return [upgrade_arrays(node) for node in tree]
    if isinstance(tree, np.ndarray) and tree.dtype == np.dtype("V2"):
        return tree.view(ml_dtypes.bfloat16)
    return tree


def loop_from_format_1(loop: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades a loop's snapshot in format 1, given the run's settings."""
    state = loop["agent"]["state"]
    if "agent.entropy" in settings and (logits := state.pop("novelty", None)) is not None:
        collections = state["weights"].get("collections") or {}
        state["weights"]["collections"] = collections | {"novelty": {"logits": logits}}
    if "tally" in loop:  # Where the largest reward was not recorded, any value is possible.
        loop["tally"].setdefault("largest_reward", sys.float_info.max)
    if "envs" in loop:
        loop["actor"] = _host_actor(loop, settings)
    elif "actors" in loop:
        loop["actors"] = _compiled_actors(loop["actors"], settings)
    return loop


def env_args_from_release_1(args: Mapping[str, Any]) -> Any:
    """Returns `env_args` as release 0.1 saved and used them, with lists for tuples and arrays."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return json.loads(json.dumps(args, default=lambda array: array.tolist()))
    return None


def pictures_and_masks_from_spec(
    then: Spec, now: Spec, image_choice: Callable[[Spec], Any]
) -> dict[str, Any]:
    """Infers the settings `pictures` and `masks` for a run that is older than they are.

    `then` is the run's saved spec, and `now` is the environment's spec under today's defaults.
    """
    settings = {}
    if image_choice(now) != image_choice(then):
        settings["pictures"] = image_choice(then)
    if now.masked and not then.masked:
        settings["masks"] = False
        logging.getLogger("bellmax").warning(
            "This run began without the environment's action masks, and goes on without them. "
            "To use them, start a new run with another --out."
        )
    return settings


def episode_sources(saved: Mapping[str, Any], spec: Any) -> tuple[list[dict[str, Any]], bool]:
    """Returns the episode ids in a `learned_from` file, and whether they are complete.

    Format 1 holds only the run's own training episodes, and not those of its `start_from` run.
    """
    if saved.get("format_version") != 1:
        return saved.get("sources", []), bool(saved)
    learned = np.ones(len(saved["lengths"]), bool)
    source = {"fingerprint": None, "learned": learned, "spec": spec}
    return [source | {"steps": saved["steps"], "lengths": saved["lengths"]}], False


def export_weights_from_format_1(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Nests the weights of an export in format 1, whose array names are their paths."""
    return {"scaler": None} | traverse_util.unflatten_dict(arrays, sep="/")


def sweep_from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Renames the methods of a grid over `agent.memory_size`. Their runs stay in their folders."""
    has_none = any("memory_size=none" in run["method"].split() for run in record["runs"])
    sized = " memory=gru memory.size=" if has_none else " memory.size="
    for run in record["runs"]:
        method = run["method"].replace(" memory_size=none", " memory=none")
        run["method"] = method.replace(" memory_size=", sized)
    return record


def search_from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Replaces `agent.memory_size` in a search's starting point, its space and its trials."""
    problem, space = record["problem"], record["problem"]["space"]
    if not _is_old_actor_critic(problem["settings"]):
        return record
    problem["settings"] = _without_memory_size(problem | {"given": None})["settings"]
    if _MEMORY_SIZE not in space:
        return record
    sizes = space.pop(_MEMORY_SIZE).split(",")  # These are choices, or one range.
    if "none" not in sizes:
        space["agent.memory.size"] = ",".join(sizes)
    else:
        space["agent.memory"] = "none,gru"
        sizes.remove("none")
        if len(sizes) > 1:
            space["agent.memory.size"] = ",".join(sorted(sizes, key=int))
    for trial in record["trials"]:
        size = trial["point"].pop(_MEMORY_SIZE)
        del trial["values"][_MEMORY_SIZE]
        values = {"agent.memory.size": size} if size else {}
        if "agent.memory" in space or not size:
            values = {"agent.memory": "gru" if size else None} | values
        trial["values"] |= values
        trial["point"] |= {name: value for name, value in values.items() if name in space}
    return record


def upgrade_flags(flags: Sequence[str]) -> list[str]:
    """Upgrades the flags in a run's `flags.txt` or a search's `best.flags`."""
    if not _is_old_actor_critic([flag.removeprefix("--").partition("=")[0] for flag in flags]):
        return list(flags)
    flags = [flag.replace(f"--{_MEMORY_SIZE}=none", "--agent.memory=none") for flag in flags]
    return [flag.replace(f"--{_MEMORY_SIZE}=", "--agent.memory.size=") for flag in flags]


def _is_old_actor_critic(names: Container[str]) -> bool:
    """Tells the actor-critic of format 1 from a user's agent that has a `memory_size` too."""
    return _MEMORY_SIZE in names and "agent.dense_size" in names


def _without_memory_size(record: dict[str, Any]) -> dict[str, Any]:
    """Replaces the actor-critics' former setting `agent.memory_size` with `agent.memory`."""
    settings = dict(record["settings"])
    size = settings.pop(_MEMORY_SIZE)
    settings["agent.memory"] = "gru" if size else None
    if size:
        gru = {"size": size, "span_steps": 2, "overwrites_zeros": False}
        settings |= {f"agent.memory.{name}": value for name, value in gru.items()}
    if (given := record["given"]) and _MEMORY_SIZE in given["names"]:
        names = {*given["names"], "agent.memory", "agent.memory.size"} - {_MEMORY_SIZE}
        record["given"] = {**given, "names": sorted(names)}
    return record | {"settings": settings}


def _host_actor(loop: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Builds the host loop's actor state. Format 1 kept RNN states and ensemble members apart."""
    members, count = [loop["members"]] if "members" in loop else [], len(loop["envs"])
    # The actor applies `after_step` to this state, with a reward of 0, which counts one more step.
    previous = _actor_state(loop["memory"], members, settings, uncounted_steps=1)
    outcome = [np.zeros(count, np.float32), np.zeros(count, bool)] if previous else []
    actor = {"previous": previous + outcome}
    if chosen := loop.get("chosen"):
        before = _actor_state(loop["memory"], members, settings)
        after = _actor_state(chosen["memory"], members, settings, uncounted_steps=1)
        actor["chosen"] = [chosen["actions"], *before, *after]
    return actor


def _compiled_actors(arrays: list[np.ndarray], settings: Mapping[str, Any]) -> list[np.ndarray]:
    """Converts the compiled loop's actor state, which precedes the last scalar in `arrays`.

    Format 1 did not save the ensemble members, so running episodes continue with member 0.
    """
    end = max(index for index, array in enumerate(arrays) if array.ndim == 0)
    has_memory = settings.get("agent.memory") or settings.get("agent.risk") == "static_cvar"
    start = end - 1 if has_memory else end
    members = [np.zeros(len(arrays[end - 1]), np.int32)] if settings.get("agent.ensemble") else []
    return arrays[:start] + _actor_state(arrays[start:end], members, settings) + arrays[end:]


def _actor_state(
    memory: list[np.ndarray],
    members: list[np.ndarray],
    settings: Mapping[str, Any],
    *,
    uncounted_steps: int = 0,
) -> list[np.ndarray]:
    """Lists the arrays of an actor state: ensemble members, RNN state and static CVaR's state.

    Format 1 appended static CVaR's state to the RNN state, as four more columns.
    """
    if settings.get("agent.risk") != "static_cvar":
        return members + memory
    rnn_state, (earned, observations, _, reward) = memory[0][:, :-4], memory[0][:, -4:].T
    clip = settings["agent.reward_clip"] or np.inf
    reward = np.clip(reward * settings["agent.reward_scale"], -clip, clip)
    earned = earned + settings["agent.gamma"] ** np.maximum(observations - 1, 0) * reward
    own = np.stack([earned, observations - uncounted_steps], axis=1).astype(np.float32)
    return [*members, rnn_state, own] if rnn_state.size else [*members, own]
