"""The presets: one for each agent on each kind of environment."""

from typing import Any, NamedTuple

from bellmax.presets import offline, rollout, value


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
FAMILIES = {"ALE/": "atari", "MinAtar/": "minatar", "popgym-": "popgym"}


def _presets() -> dict[str, Preset]:
    envs = {kind: env for env, kind in KINDS.items()}
    uses = envs | {kind: f"{start}..." for start, kind in FAMILIES.items()}
    uses |= {"default": "any other vectors", "pixels": "any other pictures"}
    uses |= {"offline": "--data with vectors or tables", "offline-pixels": "--data with pictures"}
    return {
        f"{agent}/{kind}": Preset(
            agent, envs.get(kind), f"for {uses[kind]}; {source}".strip("; "), settings
        )
        for agent, kind, source, settings in (
            *value.presets(),
            *rollout.presets(),
            *offline.presets(),
        )
    }


PRESETS = _presets()
