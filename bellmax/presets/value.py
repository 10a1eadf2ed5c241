"""The presets of the agents that learn from a replay."""

from collections.abc import Iterator
from typing import Any, TypeAlias

Flat: TypeAlias = dict[str, Any]

_RATE = "agent.optimizer.learning_rate"
_ADAM_EPS = "agent.optimizer.eps"
_TARGET = "agent.target.period_steps"
_FLOOR = "agent.explore.floor"
_EXPLORE = "agent.explore.schedule.decay_steps"
_SIZES = "agent.torso.sizes"
_CAPACITY = "agent.replay.capacity_steps"

# Vector observations: what all share, then the agent's own, the task's, and their exceptions.
_VECTOR: Flat = {
    "steps": 100_000,
    "updates_per_cycle": 16,
    "agent.normalize": True,
    "agent.torso.layer_norm": True,
    "agent.double": True,
    "agent.dueling": True,
    "agent.n_step": 3,
    "agent.optimizer.decay_steps": "100%",
    _RATE: 1e-3,
    _TARGET: 400,
    _FLOOR: 0.02,
    _EXPLORE: "10%",
}
_VECTOR_AGENTS: dict[str, Flat] = {
    "dqn": {"agent.head.kappa": None},
    "qrdqn": {"agent.head.num_quantiles": 16},
    "iqn": {"agent.head.score_samples": 8, "agent.head.cosines": 32},
    "mellowmax": {"agent.head.kappa": None, "agent.backup.omega": 100},
    "cql": {"agent.head.num_quantiles": 16, "agent.regularizer.alpha": 0.16},
}
_NARROW: Flat = {_SIZES: (64, 64), _RATE: 2e-3}
_VECTOR_TASKS: dict[str, Flat] = {
    "default": {},
    "cartpole": _NARROW
    | {
        "steps": 50_000,
        "agent.torso.layer_norm": False,
        "agent.gamma": 0.995,
        "agent.n_step": 8,
        _TARGET: 200,
        _FLOOR: 0.05,
        _EXPLORE: "20%",
    },
    "acrobot": _NARROW
    | {
        "steps": 150_000,
        "num_envs": 4,
        "agent.normalize": False,
        "agent.torso.layer_norm": False,
        _CAPACITY: 50_000,
        _FLOOR: 0.05,
    },
    "mountaincar": _NARROW
    | {"num_envs": 4, "agent.n_step": 8, _CAPACITY: 20_000, _TARGET: 1_000, _EXPLORE: "5%"},
    "lunarlander": {"steps": 200_000, "num_envs": 4, "agent.gamma": 0.995},
    "taxi": _NARROW
    | {
        "num_envs": 4,
        "agent.torso.layer_norm": False,
        "agent.dueling": False,
        "agent.n_step": 1,
        _EXPLORE: "20%",
    },
}
# A quantile loss climbs to large returns slowly, unless they are scaled down.
_SCALED: Flat = {"agent.reward_scale": 0.1}
_EXCEPTIONS: dict[str, Flat] = {
    "qrdqn/cartpole": _SCALED,
    "iqn/cartpole": _SCALED | {"agent.n_step": 16},
    "cql/cartpole": _SCALED | {"agent.regularizer.alpha": 0.016},
    "mellowmax/cartpole": {
        "agent.torso.layer_norm": True,
        "agent.dueling": False,
        "agent.backup.omega": 5,
        _RATE: 1e-3,
        _FLOOR: 0.02,
    },
    "dqn/acrobot": {"batch_size": 128, "agent.head.kappa": 1},
    "iqn/acrobot": _SCALED,
    "iqn/lunarlander": _NARROW | _SCALED | {"agent.dueling": False},
    "dqn/taxi": {"agent.head.kappa": 1},
}

# Pictures from anything but Atari.
_PIXELS: Flat = {
    "steps": 500_000,
    "num_envs": 4,
    "batch_size": 32,
    "warmup_steps": 2_000,
    "agent.normalize": True,
    _SIZES: (256,),
    "agent.n_step": 3,
    _RATE: 3e-4,
    _TARGET: 1_000,
    _FLOOR: 0.02,
    _EXPLORE: "10%",
}

_MINATAR: Flat = _PIXELS | {
    "steps": 1_000_000,
    "num_envs": 16,
    "steps_per_update": 8,
    "warmup_steps": 5_000,
    "agent.normalize": False,
    "agent.torso": "grid",
    _SIZES: (128,),
    _RATE: 1e-3,
    "agent.optimizer.decay_steps": "100%",
    _FLOOR: 0.01,
}

# Atari for 200M frames with sticky actions, after Dopamine (Castro et al., 2018).
_ATARI: Flat = {
    "steps": 50_000_000,
    "batch_size": 32,
    "warmup_steps": 20_000,
    "log_steps": 10_000,
    "eval_steps": 250_000,
    "eval_epsilon": 0.001,
    "checkpoint_steps": 250_000,
    "agent.torso": "nature",
    "agent.reward_clip": 1,
    _CAPACITY: 1_000_000,
    "agent.optimizer.clip_norm": None,
    _RATE: 5e-5,
    _ADAM_EPS: 3.125e-4,
    _TARGET: 8_000,
    _FLOOR: 0.01,
    _EXPLORE: 250_000,
}
_ATARI_AGENTS: dict[str, tuple[str, Flat]] = {
    "dqn": ("Dopamine's dqn.gin", {_RATE: 6.25e-5, _ADAM_EPS: 1.5e-4, "agent.head.kappa": None}),
    "qrdqn": (
        "Dopamine's quantile.gin",
        {
            "agent.head.num_quantiles": 200,
            "agent.n_step": 3,
            "agent.replay": "prioritized",
            "agent.replay.alpha": 0.5,
            "agent.replay.beta": 0.5,
            "agent.replay.beta_steps": None,
        },
    ),
    "iqn": (
        "Dopamine's implicit_quantile.gin",
        {"agent.head.prediction_samples": 64, "agent.head.target_samples": 64, "agent.n_step": 3},
    ),
    "mellowmax": (
        "a starting point, not tuned",
        {
            "warmup_steps": 50_000,
            "eval_epsilon": 0.01,
            "agent.backup.omega": 100,
            _CAPACITY: 100_000,
            _RATE: 1e-4,
            _ADAM_EPS: 1e-8,
            _FLOOR: 0.05,
        },
    ),
    "cql": (
        "Kumar et al. (2020), with their alpha for 10% of the data",
        {"agent.head.num_quantiles": 200, "agent.regularizer.alpha": 1},
    ),
}


def presets() -> Iterator[tuple[str, str, str, Flat]]:
    """Each preset's agent, kind of environment, source and settings."""
    for agent, own in _VECTOR_AGENTS.items():
        kinds = {kind: ("", _VECTOR | own | task) for kind, task in _VECTOR_TASKS.items()}
        source, atari = _ATARI_AGENTS[agent]
        kinds |= {"pixels": ("", _PIXELS | own), "minatar": ("", _MINATAR | own)}
        kinds["atari"] = (source, _ATARI | atari)
        for kind, (source, settings) in kinds.items():
            settings |= _EXCEPTIONS.get(f"{agent}/{kind}", {})
            if agent == "mellowmax":  # It has no target network.
                settings.pop(_TARGET, None)
                settings.pop("agent.double", None)
            yield agent, kind, source, settings
