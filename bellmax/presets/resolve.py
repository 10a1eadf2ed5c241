"""Builds a `Config` from class defaults, the preset, the rules and the user's own settings."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from bellmax.config import Config, read_setting
from bellmax.envs.lookup import arguments
from bellmax.errors import UserError, suggest
from bellmax.presets import inherited, rules
from bellmax.presets.choosing import is_object, start_draft
from bellmax.presets.names import Flat
from bellmax.presets.table import PRESETS
from bellmax.settings import Ref, override
from bellmax.settings.base import fields
from bellmax.settings.values import read_json

Folder: TypeAlias = str | os.PathLike[str] | None

MEMORY_SIZE = "agent.memory_size"

_JSON_WORDS = {"true": "true", "false": "false", "none": "null"}


def configure(given: Mapping[str, Any], out: Folder = None) -> Config:
    """Builds the config of the run in `out`. `given` may also hold `preset` and `epsilon`."""
    for name in ("data", "demos"):
        if not isinstance(data := given.get(name), str | os.PathLike | None):
            raise UserError(
                f"{name}= takes a data set, not a {type(data).__name__}. Make one with import_data."
            )
    draft = start_draft(*_normalize(given, out))
    if "epsilon" in draft.given:
        epsilon = draft.given.pop("epsilon")
        draft.given |= _constant_epsilon(epsilon, draft.given, draft.base)
    rules.apply(draft)
    return override(draft.base, draft.changes())


def base_config(given: Mapping[str, Any]) -> Config:
    """Returns the config before any rule or any of the user's settings is applied."""
    return start_draft(given, {}).base


def expand(given: Mapping[str, Any], out: Folder = None) -> Flat:
    """Adds the settings of a user's own preset, and those that `start_from` passes on."""
    given, source, has_begun = _normalize(given, out)
    if not source or not (given.get("env") or given.get("data")):
        return given
    draft = start_draft(given, source, has_begun)
    rules.apply(draft, [inherited.network, inherited.from_logs])
    return draft.changes() | given


def describe_given(given: Mapping[str, Any], out: Folder = None) -> Flat:
    """Returns the `preset` and the `names` of the settings that the user gave, for a run's record.

    A name that ends in a dot stands for every setting below it.
    """
    given = _normalize(given, out)[0]
    preset = given.pop("preset", None)
    names = {*given, *(f"{name}." for name, value in given.items() if is_object(value))}
    if "epsilon" in names:
        names |= {"agent.epsilon", "agent.explore", "agent.explore."}
    if "episodes" in names:
        names.add("steps")
    return {"preset": preset, "names": sorted(names)}


def env_arguments(given: Mapping[str, Any]) -> Flat:
    """Returns the names that can follow `env.`, with their defaults."""
    preset = PRESETS.get(str(given.get("preset")))
    env = read_setting("env", {"env": given.get("env") or (preset and preset.env)})
    return arguments(env) if env else {}


def is_offline(given: Mapping[str, Any]) -> bool:
    """Whether these settings name a data set to learn from."""
    return bool(read_setting("data", given))


def takes_memory_size(given: Mapping[str, Any]) -> bool:
    """Whether the agent has the shorthand that sizes or removes an actor-critic's RNN."""
    name = given.get("agent") or str(given.get("preset")).partition("/")[0]
    return name in ("recurrent_ac", "recurrent_ppo")


def _normalize(given: Mapping[str, Any], out: Folder) -> tuple[Flat, Flat, bool]:
    """Adds a user's own preset and the source's task, and moves each `env.NAME` to `env_args`.

    Returns:
      Those settings, followed by the results of `inherited.read_source`.
    """
    given, name = dict(given), given.get("preset")
    if isinstance(name, Mapping) or ":" in str(name):
        own = name if isinstance(name, Mapping) else Ref(str(name)).get()
        if not isinstance(own, Mapping) or ":" in str(own.get("preset")):
            raise UserError(
                f"The preset {name} must be a dict of settings by dotted name. Its own key preset "
                "may name a built-in one."
            )
        del given["preset"]
        given = {**own, **given}
    source, has_begun = inherited.read_source(given, out)
    given = inherited.task(given, source) | given
    if takes_memory_size(given) and MEMORY_SIZE in given:
        size = given.pop(MEMORY_SIZE)
        is_none = str(size).lower() == "none"
        given |= {"agent.memory": None} if is_none else {"agent.memory.size": size}
    for key in [key for key in given if key.startswith("env.")]:
        known, argument = env_arguments(given), key.removeprefix("env.")
        if argument not in known:
            hint = suggest(argument, known, prefix="--env.") or "It takes none."
            if "obs_type" in known:
                hint += " Atari's rules are the --protocol flags."
            raise UserError(f"The environment has no argument {argument!r}. {hint}")
        value = given.pop(key)
        if isinstance(value, str) and not isinstance(known[argument], str):
            with contextlib.suppress(ValueError):
                value = read_json(_JSON_WORDS.get(value.lower(), value))
        given["env_args"] = read_setting("env_args", given) | {argument: value}
    return given, source, has_begun


def _constant_epsilon(epsilon: Any, given: Flat, base: Config) -> Flat:
    """Translates the shorthand `epsilon` into the agent's own settings."""
    if base.data:
        raise UserError("--epsilon is not used with --data, where nothing is collected. Remove it.")
    for name in given:
        if name.startswith(("agent.explore", "agent.epsilon")):
            raise UserError(f"--epsilon takes the place of --{name}. Remove one of them.")
    value = fields(Config)["eval_epsilon"].convert("epsilon", epsilon)
    if "epsilon" in fields(type(base.agent)):
        return {"agent.epsilon": value}
    return {
        "agent.explore": "epsilon_greedy",
        "agent.explore.schedule": "constant",
        "agent.explore.floor": value,
        "agent.explore.stop_steps": None,
    }
