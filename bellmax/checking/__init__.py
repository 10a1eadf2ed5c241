"""Quick checks of a plug-in, before a long run depends on it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium

from bellmax import presets
from bellmax.agents import Agent, Entropy, Loss, Risk
from bellmax.checking import agent, environment
from bellmax.envs import DeviceEnv
from bellmax.errors import UserError, describe_in_place
from bellmax.networks import Torso, flax_modules
from bellmax.settings import Part, Ref
from bellmax.settings.references import import_module
from bellmax.settings.tree import walk

# A part is checked inside DQN, unless its family is listed here.
_HOSTS: dict[type, str] = {Loss: "qrdqn", Risk: "qrdqn", Entropy: "recurrent_ppo"}


def check(plugin: Any, *, settings: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
    """Checks a part, Flax module, loss function, agent, preset or environment of your own.

    This takes a few seconds, and stops at the first check that fails.

    Args:
      plugin: the object, or its name as `module:Name`.
      settings: flags of `bellmax train` by dotted name, such as the plug-in's own, or the `agent`
        to check it in. With `env` or `data`, a network is checked on observations of that kind.

    Returns:
      A dict for each check, with its `name`, whether it `passed`, and a `detail`.
    """
    return list(results(plugin, settings or {}))


def results(plugin: Any, settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the results of `check` one at a time, as they become known."""
    for name, run_check in _checks(plugin, dict(settings)):
        try:
            passed, detail = True, run_check()
        except Exception as error:
            passed, detail = False, describe_in_place(error)
        yield {"name": name, "passed": passed, "detail": detail}
        if not passed:
            return


def _checks(plugin: Any, settings: dict[str, Any]) -> Iterator[tuple[str, Callable[[], str]]]:
    """Finds out what kind of plug-in this is, and returns its checks with their names."""
    found = _find(plugin)
    if isinstance(found, Mapping):
        given = presets.expand({"preset": found, **settings})
        config = presets.configure(given if "preset" in given else {"env": "CartPole-v1"} | given)
        return agent.trials({"agent": config.agent}, None)
    if _is_environment(found):
        return environment.trials({"agent": "dqn", "env": plugin, **settings})
    kind = found if isinstance(found, type) else type(found)
    if issubclass(kind, Agent):
        return agent.trials({**settings, "agent": plugin}, None)
    is_module = flax_modules.is_module_class(kind)
    if not (issubclass(kind, Part) or is_module) and (kind is found or not callable(found)):
        raise UserError(
            f"{plugin} is not a part, Flax module, loss function, agent, preset or environment. "
            "Derive it from a class in bellmax.agents, such as Backup."
        )
    family = next((base for base in kind.__mro__ if Part in base.__bases__), Loss)
    family = Torso if is_module else family
    given = {"agent": _HOSTS.get(family, "dqn"), **settings}
    host = presets.base_config({"agent": given["agent"], "env": "CartPole-v1"})
    flag = next((entry.name for entry in walk(host) if entry.field.family is family), None)
    if flag is None:
        raise UserError(
            f"The {given['agent']} agent has no {family.__name__}. Use another --agent."
        )
    return agent.trials({**given, flag: plugin}, family)


def _find(plugin: Any) -> Any:
    """Imports a plug-in by its name, or finds it in Gymnasium's registry."""
    if not isinstance(plugin, str):
        return plugin
    module, _, name = plugin.rpartition(":")
    if module:
        import_module(module)
    return gymnasium.registry.get(name) or Ref(plugin).get()


def _is_environment(found: Any) -> bool:
    if isinstance(found, type):
        return issubclass(found, gymnasium.Env | DeviceEnv)
    if isinstance(found, gymnasium.envs.registration.EnvSpec):
        return True
    # An environment's factory needs no arguments, whereas a loss function needs three.
    is_function = inspect.isfunction(found)
    return is_function and found.__code__.co_argcount == len(found.__defaults__ or ())
