"""Short names for the settings that many presets share, and a way to combine them."""

from typing import Any, TypeAlias

Flat: TypeAlias = dict[str, Any]  # Settings by dotted name.
Table: TypeAlias = dict[str, tuple[str, Flat]]  # Each preset's source and settings, by its name.

RATE = "agent.optimizer.learning_rate"
ADAM_EPS = "agent.optimizer.eps"
DECAY = "agent.optimizer.decay_steps"
CLIP = "agent.optimizer.clip_norm"
TARGET = "agent.target.period_steps"
FLOOR = "agent.explore.floor"
EXPLORE = "agent.explore.schedule.decay_steps"
SIZES = "agent.torso.sizes"
INIT_SCALE, INIT_SCHEME = "agent.torso.init_scale", "agent.torso.init_scheme"
CAPACITY = "agent.replay.capacity_steps"

BTR_TORSO: Flat = {
    "agent.torso": "impala",
    "agent.torso.spectral_norm": True,
    "agent.torso.centered_pooling": True,
    "agent.torso.pooled_size": 6,
}


def cross(agents: dict[str, Flat], kinds: Table, exceptions: dict[str, Flat]) -> Table:
    """Makes a preset for each agent and kind. An agent overrides a kind, and an exception both."""
    return {
        f"{agent}/{kind}": (source, settings | own | exceptions.get(f"{agent}/{kind}", {}))
        for agent, own in agents.items()
        for kind, (source, settings) in kinds.items()
    }
