"""Chooses the preset for an agent and a task, and applies it."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from bellmax.agents import Agent
from bellmax.agents.rollout import RolloutAgent
from bellmax.config import Config, read_setting
from bellmax.datasets import Dataset
from bellmax.envs import Task
from bellmax.envs.lookup import is_atari, takes_protocol, usual_protocol
from bellmax.errors import UserError, suggest
from bellmax.presets.names import Flat
from bellmax.presets.table import ENVS, FAMILIES, PRESETS, Preset
from bellmax.settings import override
from bellmax.settings.base import fields
from bellmax.settings.tree import walk


@dataclasses.dataclass
class Draft:
    """A run's settings while the rules are filling them in.

    Attributes:
      base: the agent and the task, with the preset applied.
      preset: that preset.
      given: the user's own settings.
      untuned_task: the environment, if no preset was tuned on it.
      source: the settings of the `start_from` run, if there is one.
      has_begun: whether the run is resuming, in which case `source` holds its own settings.
      defaults: what the rules have decided so far.
    """

    base: Config
    preset: Preset
    given: Flat
    untuned_task: Task | None
    source: Flat
    has_begun: bool
    defaults: Flat = dataclasses.field(default_factory=dict)

    @property
    def chosen(self) -> Flat:
        """The rules' defaults and the user's settings, which together override the preset."""
        return self.defaults | self.given

    def parts(self) -> Flat:
        """Lists the settings that exist with the chosen parts. Other values are the preset's."""
        return {entry.name: entry.value for entry in walk(self.base, self.chosen)}

    def value(self, name: str) -> Any:
        """Returns the value that a plain setting has so far, or None if it does not exist."""
        for entry in walk(self.base, self.chosen):
            if entry.name == name:
                return entry.field.convert(name, self.chosen.get(name, entry.value))
        return None

    def changes(self) -> Flat:
        """Returns `chosen` for `override`, without the defaults for settings that do not exist."""
        existing = self.parts() if self.defaults else {}
        changes = {k: v for k, v in self.chosen.items() if k in existing or k in self.given}
        return {name: value for name, value in changes.items() if name not in ("preset", "agent")}


def start_draft(given: Mapping[str, Any], source: Flat, has_begun: bool = False) -> Draft:
    """Applies the preset that `given` names, or else the one for its agent and task."""
    name, data = given.get("preset"), read_setting("data", given)
    named = None if name is None else _find(name, given.get("agent"))
    agent: Any = given.get("agent") or (named and named.agent)
    env: Any = given.get("env") or (named and named.env)
    if not agent:
        raise UserError("Choose an agent, such as --agent=dqn. `bellmax list` shows them all.")
    reference = read_setting("env", {"env": env or None})
    is_game = bool(reference) and is_atari(reference.name)
    if named and named.offline != bool(data):
        need = "learns online. Remove --data" if data else "needs --data. Give a data set"
        raise UserError(f"The preset {name} {need}, or choose another preset.")
    if named and named.atari and (named.games_only or not env) and not (data or is_game):
        raise UserError(f"The preset {name} is for Atari. Give a game, as in --env=ALE/Pong-v5.")
    config = Config(agent=agent, env=reference, data=data)
    if named and named != _inherited_preset(config.agent, named.kind):
        raise UserError(
            f"The preset {name} is for {named.agent}, not {config.agent.choice_name}. "
            "Remove --agent or --preset."
        )
    task = _untuned_task(config, given)
    preset = named or _usual_preset(config, given, task)
    is_related = isinstance(config.agent, Agent.choices[preset.agent])
    keeps_protocol = is_related and bool(is_game or data)
    tunable = set() if is_object(agent) else tunable_fields(config.agent, preset)
    settings = {}
    for key, value in preset.settings.items():
        owner, *below = key.split(".")
        is_agents_own = owner == "agent" and below[0] not in tunable
        if not is_agents_own and (owner != "protocol" or keeps_protocol):
            settings[key] = value
    if config.env and has_protocol(config.env.name, given):
        settings.setdefault("protocol", usual_protocol(config.env.name))
        if data:
            settings |= Dataset(data).origin.get("protocol", {})
    return Draft(override(config, settings), preset, dict(given), task, source, has_begun)


def is_object(value: Any) -> bool:
    """Whether a part was given as an object, which keeps all of its own values."""
    return not isinstance(value, str | int | float | type | None)


def tunable_fields(agent: Agent, preset: Preset) -> set[str]:
    """Returns the agent's fields that `preset` may set. A subclass keeps the ones it declares."""
    owner, lineage = Agent.choices[preset.agent], type(agent).__mro__
    if owner not in lineage:
        return set()
    subclasses = lineage[: lineage.index(owner)]
    return fields(owner).keys() - {n for cls in subclasses for n in inspect.get_annotations(cls)}


def has_protocol(env: str, given: Mapping[str, Any]) -> bool:
    """Whether `env` is an Atari game that will be played under an evaluation protocol."""
    if str(given.get("protocol", "")).lower() == "none":
        return takes_protocol(env, {}, own_rules=True)
    named = PRESETS.get(str(given.get("preset")))
    if (named and named.atari) or any(name.startswith("protocol") for name in given):
        return is_atari(env)
    own_rules = any(read_setting(n, given) for n in ("max_episode_steps", "wrappers", "processes"))
    own_rules = own_rules or read_setting("frame_stack", given) > 1
    if data := read_setting("data", given):  # A protocol's frames have their channels first.
        own_rules = own_rules or not Dataset(data).spec.fields[0].channels_first
    return takes_protocol(env, read_setting("env_args", given), own_rules=own_rules)


def _find(name: str, agent: Any) -> Preset:
    if name in PRESETS:
        return PRESETS[name]
    owner, _, kind = str(name).rpartition("/")
    own = [known for known, preset in PRESETS.items() if preset.agent == (owner or agent)]
    hint = suggest(f"{owner or agent}/{kind}", own) if own else suggest(str(name), PRESETS)
    raise UserError(f"There is no preset {name!r}. {hint or '`bellmax list --all` shows them.'}")


def _tuned_kind(env: str) -> str | None:
    """Returns the kind of preset that was tuned on this environment, if there is one."""
    name = env.rpartition(":")[2]
    family = next((kind for start, kind in FAMILIES.items() if name.startswith(start)), None)
    return family or ENVS.get(name)


def _untuned_task(config: Config, given: Mapping[str, Any]) -> Task | None:
    """Returns the environment, unless presets were tuned on it as it is configured."""
    if config.data or not config.env or has_protocol(config.env.name, given):
        return None
    wrappers, pictures = read_setting("wrappers", given), read_setting("pictures", given)
    if _tuned_kind(config.env.name) and not wrappers and pictures == "auto":
        return None
    args = read_setting("env_args", given)
    return Task(config.env, args=args, protocol=False, wrappers=wrappers, pictures=pictures)


def _usual_preset(config: Config, given: Mapping[str, Any], untuned: Task | None) -> Preset:
    """Picks the preset for a run that names none."""
    if config.data:
        kinds = ["offline-pixels" if Dataset(config.data).spec.has_images else "offline"]
    else:
        assert config.env
        kind = _tuned_kind(config.env.name) or "default"
        if has_protocol(config.env.name.rpartition(":")[2], given):
            is_ram = read_setting("env_args", given).get("obs_type") == "ram"
            kind = "default" if is_ram else "atari"
        elif untuned and not (kind == "minatar" and untuned.declared_spec.has_images):
            kind = "pixels" if untuned.declared_spec.has_images else "default"
        kinds = [kind, "default"]
    # An agent that derives from none with presets still gets a budget and a batch size.
    stand_in = Agent.choices["pqn" if isinstance(config.agent, RolloutAgent) else "dqn"]()
    preset = _inherited_preset(config.agent, *kinds) or _inherited_preset(stand_in, *kinds)
    assert preset
    return preset


def _inherited_preset(agent: Agent, *kinds: str) -> Preset | None:
    """Returns the first of these kinds of preset, from the nearest class that has any of them."""
    lineage = [cls.choice_name for cls in type(agent).__mro__ if issubclass(cls, Agent)]
    names = (f"{owner}/{kind}" for owner in lineage for kind in kinds)
    return next((PRESETS[name] for name in names if name in PRESETS), None)
