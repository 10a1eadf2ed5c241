"""The table of all presets, named `agent/kind`.

An agent needs no presets of its own: it inherits those of its base class. To tune a value-based
agent, add a line to `_AGENTS` in `value.py` and in `offline.py`.
"""

from typing import NamedTuple

from bellmax.presets import atari, deep, offline, rollout, value
from bellmax.presets.names import EXPLORE, FLOOR, TARGET, Flat, Table


class Preset(NamedTuple):
    """Settings by dotted name, for one agent on one kind of task.

    Attributes:
      agent: the agent's name.
      env: the environment that it was tuned on, which is also its default `env`.
      source: what it is for, and where its values come from.
      settings: the values.
      kind: the second half of its name.
      offline: whether it learns from a data set.
      atari: whether it is for Atari.
      games_only: whether it needs an Atari game. The plain `atari` kind takes any images.
      published: whether it repeats a paper's offline experiment, and so is not fitted to the data.
    """

    agent: str
    env: str | None
    source: str
    settings: Flat
    kind: str
    offline: bool = False
    atari: bool = False
    games_only: bool = False
    published: bool = False


# The kinds of preset for single environments, by id, and for families, by the start of their ids.
ENVS = {
    "CartPole-v1": "cartpole",
    "Acrobot-v1": "acrobot",
    "MountainCar-v0": "mountaincar",
    "LunarLander-v3": "lunarlander",
    "Taxi-v4": "taxi",
}
FAMILIES = {"ALE/": "atari", "MinAtar/": "minatar", "popgym-": "popgym", "bsuite/": "bsuite"}

_PURPOSES = {
    **{kind: env for env, kind in ENVS.items()},
    **{kind: f"{start}..." for start, kind in FAMILIES.items()},
    "default": "any other vectors",
    "pixels": "any other images",
    "offline": "--data with vectors or tables",
    "offline-pixels": "--data with images",
}
# Settings that the presets share, but that do not apply to these agents.
_NOT_FOR = {
    "mellowmax": (TARGET, "agent.double"),
    "mdqn": ("agent.double",),
    "miqn": ("agent.double",),
    "btr": ("agent.double", FLOOR, EXPLORE),
    "rainbow": (FLOOR, EXPLORE),
}


def _presets(table: Table, **traits: bool) -> dict[str, Preset]:
    """Turns each entry's source and settings into a `Preset` with these traits."""
    presets = {}
    for name, (source, settings) in table.items():
        agent, kind = name.split("/")
        if "agent.explore" not in settings:
            settings = {k: v for k, v in settings.items() if k not in _NOT_FOR.get(agent, ())}
        env = next((env for env, own_kind in ENVS.items() if own_kind == kind), None)
        source = f"for {_PURPOSES.get(kind, _PURPOSES['atari'])}; {source}".strip("; ")
        presets[name] = Preset(agent, env, source, settings, kind, **traits)
    return presets


_ALL = {
    **_presets(value.PRESETS | deep.PRESETS | rollout.PRESETS),
    **_presets(offline.PRESETS, offline=True),
    **_presets(atari.USUAL | deep.ATARI | rollout.ATARI, atari=True),
    **_presets(atari.GAMES_ONLY | rollout.GAMES_ONLY, atari=True, games_only=True),
    **_presets(atari.OFFLINE, atari=True, offline=True, published=True),
}
PRESETS = dict(sorted(_ALL.items()))
