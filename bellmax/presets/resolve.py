"""From what a user gave to a whole Config: class defaults, then the preset, then their settings."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from bellmax.agents.rollout import RolloutAgent
from bellmax.config import Config
from bellmax.datasets import Dataset
from bellmax.envs import Task
from bellmax.envs.lookup import arguments, is_atari, takes_protocol, usual_protocol
from bellmax.errors import UserError, suggest
from bellmax.networks.torsos import ModuleTorso, Torso
from bellmax.presets import implied, inherited, offline
from bellmax.presets.table import FAMILIES, KINDS, PRESETS, Preset
from bellmax.settings import Ref, override
from bellmax.settings.base import fields
from bellmax.settings.values import read_json

_WORDS = {"true": "true", "false": "false", "none": "null"}
_PLAIN = (str, int, float, type, type(None))  # Anything else may be a part, with all its values.
_SCHEDULE = "agent.explore.schedule"


def configure(given: Mapping[str, Any], out: str | os.PathLike[str] | None = None) -> Config:
    """The Config for settings by dotted name, for a run in `out`.

    `preset` and `epsilon` may be among them.
    """
    for name in ("data", "demos"):
        if not isinstance(data := given.get(name), str | os.PathLike | None):
            raise UserError(
                f"{name}= takes a data set, not a {type(data).__name__}. Make one with import_data."
            )
    given = expand(given, out)
    base = base_config(given)
    changes = {name: value for name, value in given.items() if name not in ("preset", "agent")}
    if "epsilon" in changes:
        changes |= _constant_epsilon(changes.pop("epsilon"), changes, base)
    if not base.data and not {"steps", "episodes"} & changes.keys():
        changes |= implied.own_budget(base)
    if _field("episodes", changes) and "steps" not in changes:
        changes = {"steps": None, "schedule_steps": base.steps} | changes
    if isinstance(given.get("agent", ""), str | type):
        changes = implied.for_risk(base, changes, str(given.get("preset"))) | changes
    changes = implied.for_memory(base, changes) | changes
    config = override(base, implied.for_run(base, changes, given.get("agent")) | changes)
    if config.data and "/offline" in (given.get("preset") or "/offline"):  # Not a published one.
        fitted = {
            name: value for name, value in offline.fitted(config).items() if name not in changes
        }
        whole = not isinstance(given.get("agent", ""), str | type)
        config = override(config, _without_agent(fitted, config, whole=True) if whole else fitted)
    return config


def describe_given(
    given: Mapping[str, Any], out: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """For a run's record: the `preset` that was named, and the `names` of what the user decided.

    A name that ends in a dot stands for every setting below it.
    """
    given = _spelled_out(given, out)[0]
    preset, names = given.pop("preset", None), set(given) - {"preset"}
    names |= {f"{name}." for name, value in given.items() if not isinstance(value, _PLAIN)}
    if "epsilon" in names:
        names |= {"agent.epsilon", "agent.explore", "agent.explore."}
    if "episodes" in names:
        names.add("steps")
    return {"preset": preset, "names": sorted(names)}


def expand(given: Mapping[str, Any], out: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """`given` over any preset of the user's own, and over what it takes from `start_from`."""
    given, source = _spelled_out(given, out)
    if not source or not (given.get("env") or given.get("data")):
        return given
    base = base_config(given)
    given = implied.fitting(inherited.network(base, given, source), given) | given
    return inherited.from_logs(base, given, source) | given


def _spelled_out(
    given: Mapping[str, Any], out: str | os.PathLike[str] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`given` with its own preset, its task, and each `env.NAME` in `env_args`; and its source."""
    given, name = dict(given), given.get("preset")
    if isinstance(name, Mapping) or ":" in str(name):
        own = name if isinstance(name, Mapping) else Ref(str(name)).get()
        if not isinstance(own, Mapping) or ":" in str(own.get("preset")):
            raise UserError(
                f"The preset {name} must be a dict of settings by dotted name. Its own key preset "
                "may name a built-in one."
            )
        given = {**own, **{key: value for key, value in given.items() if key != "preset"}}
    source = inherited.source_settings(given, out)
    given = inherited.task(given, source) | given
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
                value = read_json(_WORDS.get(value.lower(), value))
        given["env_args"] = _field("env_args", given) | {argument: value}
    return given, source


def env_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """What can follow `env.`, with the defaults."""
    preset = PRESETS.get(str(given.get("preset")))
    env = _field("env", {"env": given.get("env") or (preset and preset.env)})
    return arguments(env) if env else {}


def is_offline(given: Mapping[str, Any]) -> bool:
    return bool(_field("data", given))


def base_config(given: Mapping[str, Any]) -> Config:
    """The Config before the user's own settings: the agent and environment, with their preset."""
    name = given.get("preset")
    preset = None if name is None else _find(name, given.get("agent"))
    agent: Any = given.get("agent") or (preset and preset.agent)
    env: Any = given.get("env") or (preset and preset.env)
    if not agent:
        raise UserError("Choose an agent, such as --agent=dqn. `bellmax list` shows them all.")
    data = _field("data", given)
    if preset and ("updates" in preset.settings) != bool(data):
        need = "learns online. Remove --data" if data else "needs --data. Give a data set"
        raise UserError(f"The preset {name} {need}, or choose another preset.")
    is_game = is_atari(str(getattr(env, "name", env)))
    # An agent's usual Atari preset also serves other pictures.
    has_rules = preset and "protocol" in preset.settings and not str(name).endswith("/atari")
    if (has_rules or ("/atari" in str(name) and not env)) and not data and not is_game:
        raise UserError(f"The preset {name} is for Atari. Give a game, as in --env=ALE/Pong-v5.")
    config = Config(agent=agent, env=env or None, data=data)
    if preset and preset.agent != _named_ancestor(config):
        raise UserError(
            f"The preset {name} is for {preset.agent}, not {config.agent.choice_name}. "
            "Remove --agent or --preset."
        )
    task = _unknown_task(config, given)
    preset = preset or _usual_preset(config, given, task)
    settings = implied.fitting(preset.settings, given)
    if not (is_game or data) or not (name or _named_ancestor(config)):
        settings = {key: x for key, x in settings.items() if key.split(".")[0] != "protocol"}
    if task and "agent.renormalize" in settings:  # A preset for any task.
        settings |= implied.for_actions(task.declared_spec)
    if not isinstance(agent, str | type) or config.agent.choice_name != preset.agent:
        settings = _without_agent(settings, config, whole=not isinstance(agent, str | type))
    if _takes_raw_observations(config, given):
        settings.pop("agent.normalize", None)
    if config.env and has_protocol(config.env.name, given):
        settings.setdefault("protocol", usual_protocol(config.env.name))
        if config.data:
            settings |= Dataset(config.data).origin.get("protocol", {})
    return override(config, settings)


def has_protocol(env: str, given: Mapping[str, Any]) -> bool:
    """Whether `env` is an Atari game that is to be played under a protocol."""
    if str(given.get("protocol", "")).lower() == "none":
        return takes_protocol(env, {}, own_rules=True)
    if any(name.startswith("protocol") for name in given) or "/atari" in str(given.get("preset")):
        return is_atari(env)
    own_rules = any(_field(n, given) for n in ("max_episode_steps", "wrappers", "processes"))
    own_rules = own_rules or _field("frame_stack", given) > 1
    if data := _field("data", given):  # A protocol's frames have their channels first.
        own_rules = own_rules or not Dataset(data).spec.fields[0].channels_first
    return takes_protocol(env, _field("env_args", given), own_rules=own_rules)


def _takes_raw_observations(config: Config, given: Mapping[str, Any]) -> bool:
    """A plain Flax torso may rely on the environment's own values, so no preset rescales them."""
    field = fields(type(config.agent))["torso"]
    torso = field.select("agent.torso", Torso, given.get("agent.torso", config.agent.torso))
    if not issubclass(torso if isinstance(torso, type) else type(torso), ModuleTorso):
        return False
    return not (config.data and Dataset(config.data).spec.columns)


def _find(name: str, agent: Any) -> Preset:
    if name in PRESETS:
        return PRESETS[name]
    owner, _, kind = str(name).rpartition("/")
    own = [known for known, preset in PRESETS.items() if preset.agent == (owner or agent)]
    hint = suggest(f"{owner or agent}/{kind}", own) if own else suggest(str(name), PRESETS)
    raise UserError(f"There is no preset {name!r}. {hint or '`bellmax list --all` shows them.'}")


def _tuned_kind(env: str) -> str | None:
    """The kind of the presets that were made for this environment, if any were."""
    name = env.rpartition(":")[2]
    family = next((kind for start, kind in FAMILIES.items() if name.startswith(start)), None)
    return family or KINDS.get(name)


def _unknown_task(config: Config, given: Mapping[str, Any]) -> Task | None:
    """The environment, unless it is one that presets were made for, as they know it."""
    if config.data or not config.env or has_protocol(config.env.name, given):
        return None
    args, wrappers, pictures = (_field(n, given) for n in ("env_args", "wrappers", "pictures"))
    if _tuned_kind(config.env.name) and not wrappers and pictures == "auto":
        return None
    return Task(config.env, args=args, protocol=False, wrappers=wrappers, pictures=pictures)


def _usual_preset(config: Config, given: Mapping[str, Any], unknown: Task | None) -> Preset:
    agent = _named_ancestor(config) or ("pqn" if isinstance(config.agent, RolloutAgent) else "dqn")
    if config.data:
        return PRESETS[f"{agent}/offline{'-pixels' * Dataset(config.data).spec.has_images}"]
    assert config.env
    kind = _tuned_kind(config.env.name)
    if has_protocol(config.env.name.rpartition(":")[2], given):
        kind = "default" if _field("env_args", given).get("obs_type") == "ram" else "atari"
    elif unknown and not (kind == "minatar" and unknown.declared_spec.has_images):
        kind = "pixels" if unknown.declared_spec.has_images else "default"
    return PRESETS.get(f"{agent}/{kind}") or PRESETS[f"{agent}/default"]


def _named_ancestor(config: Config) -> str | None:
    """The built-in agent that this one is, or derives from."""
    names = (getattr(cls, "choice_name", "") for cls in type(config.agent).__mro__)
    return next((name for name in names if name in config.agent.choices), None)


def _without_agent(settings: dict[str, Any], config: Config, *, whole: bool) -> dict[str, Any]:
    """A preset without what the user's own agent has decided.

    An agent given as an object is taken `whole`. A class of the user's own keeps the defaults
    that it declares, and takes the preset's values for those that it inherits from a named agent.
    """
    ancestor = config.agent.choices.get(_named_ancestor(config) or "")
    kept = set()
    if ancestor and not whole:
        own = type(config.agent).__mro__[: type(config.agent).__mro__.index(ancestor)]
        kept = fields(ancestor).keys() - {n for cls in own for n in cls.__annotations__}
    return {
        name: value
        for name, value in settings.items()
        if not name.startswith("agent.") or name.split(".")[1] in kept
    }


def _constant_epsilon(epsilon: Any, changes: Mapping[str, Any], base: Config) -> dict[str, Any]:
    if base.data:
        raise UserError("--epsilon is not used with --data, where nothing is collected. Remove it.")
    if clash := next(
        (n for n in changes if n.startswith(("agent.explore", "agent.epsilon"))), None
    ):
        raise UserError(f"--epsilon takes the place of --{clash}. Remove one of them.")
    value = fields(Config)["eval_epsilon"].convert("epsilon", epsilon)
    if hasattr(base.agent, "epsilon"):
        return {"agent.epsilon": value}
    return {
        "agent.explore": "epsilon_greedy",
        _SCHEDULE: "constant",
        "agent.explore.floor": value,
        "agent.explore.stop_steps": None,
    }


def _field(name: str, given: Mapping[str, Any]) -> Any:
    field = fields(Config)[name]
    return field.convert(name, given.get(name, field.default))
