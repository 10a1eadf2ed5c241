"""The presets."""

from typing import Any, NamedTuple

Flat = dict[str, Any]


class Preset(NamedTuple):
    """Settings by dotted name for one agent on one kind of environment, with their source."""

    agent: str
    env: str | None
    source: str
    settings: Flat


KINDS = {
    "CartPole-v1": "cartpole",
    "Acrobot-v1": "acrobot",
    "MountainCar-v0": "mountaincar",
    "LunarLander-v3": "lunarlander",
    "Taxi-v4": "taxi",
}

_DEFAULT: Flat = {
    "steps": 100_000,
    "batch_size": 64,
    "steps_per_update": 2,
    "updates_per_cycle": 16,
    "agent.normalize": True,
    "agent.n_step": 3,
    "agent.optimizer.learning_rate": 1e-3,
    "agent.optimizer.decay_steps": "100%",
}
_TUNED: dict[str, Flat] = {
    "default": _DEFAULT,
    "pixels": {},
    "atari": {},
    "cartpole": _DEFAULT | {"steps": 50_000},
    "acrobot": _DEFAULT,
    "mountaincar": _DEFAULT,
    "lunarlander": _DEFAULT,
    "taxi": _DEFAULT,
}
PRESETS = {
    f"{agent}/{kind}": Preset(agent, None, "", settings)
    for agent in ("dqn", "qrdqn", "iqn", "mellowmax", "cql")
    for kind, settings in _TUNED.items()
}
