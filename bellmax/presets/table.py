"""The presets: one for each agent on each kind of environment."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from bellmax.presets import atari, deep, offline, rollout, value
from bellmax.presets.names import EXPLORE, FLOOR, TARGET


class Preset(NamedTuple):
    """Settings by dotted name, with the environment that they were tuned on and their source."""

    agent: str
    env: str | None
    source: str
    settings: dict[str, Any]


# The environments that have presets of their own.
KINDS = {
    "CartPole-v1": "cartpole",
    "Acrobot-v1": "acrobot",
    "MountainCar-v0": "mountaincar",
    "LunarLander-v3": "lunarlander",
    "Taxi-v4": "taxi",
}
# The families that do, by the start of their ids.
FAMILIES = {"ALE/": "atari", "MinAtar/": "minatar", "popgym-": "popgym", "bsuite/": "bsuite"}
# The settings, among those that most agents share, that an agent has no use for.
_LACKS = {
    "mellowmax": (TARGET, "agent.double"),
    "mdqn": ("agent.double",),
    "miqn": ("agent.double",),
    "btr": ("agent.double", FLOOR, EXPLORE),
    "rainbow": (FLOOR, EXPLORE),
}


def _presets() -> Iterator[tuple[str, Preset]]:
    envs = {kind: env for env, kind in KINDS.items()}
    uses = envs | {kind: f"{start}..." for start, kind in FAMILIES.items()}
    uses |= {"default": "any other vectors", "pixels": "any other pictures"}
    uses |= {"offline": "--data with vectors or tables", "offline-pixels": "--data with pictures"}
    for module in (value, atari, deep, rollout, offline):
        for agent, kind, source, settings in module.presets():
            if "agent.explore" not in settings:
                settings = {k: v for k, v in settings.items() if k not in _LACKS.get(agent, ())}
            source = f"for {uses.get(kind, uses['atari'])}; {source}".strip("; ")
            yield f"{agent}/{kind}", Preset(agent, envs.get(kind), source, settings)


PRESETS = dict(sorted(_presets()))
