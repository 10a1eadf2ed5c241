"""Presets for the value-based agents, which learn from a replay buffer."""

from bellmax.presets.names import (
    BTR_TORSO,
    CAPACITY,
    EXPLORE,
    FLOOR,
    RATE,
    SIZES,
    TARGET,
    Flat,
    Table,
    cross,
)

# A vector preset combines these shared settings, the task's, the agent's, and any exceptions.
_VECTOR: Flat = {
    "steps": 100_000,
    "updates_per_cycle": 16,
    "agent.normalize": True,
    "agent.torso.layer_norm": True,
    "agent.double": True,
    "agent.dueling": True,
    "agent.n_step": 3,
    "agent.optimizer.decay_steps": "100%",
    RATE: 1e-3,
    TARGET: 400,
    FLOOR: 0.02,
    EXPLORE: "10%",
}
# The atoms cover rewards within 1 at a gamma of 0.99.
_ATOMS: Flat = {"agent.head.num_atoms": 101, "agent.head.low": -100, "agent.head.high": 100}
_AGENTS: dict[str, Flat] = {
    "dqn": {"agent.head.kappa": None},
    "qrdqn": {"agent.head.num_quantiles": 16},
    "iqn": {"agent.head.score_samples": 8, "agent.head.cosines": 32},
    "mellowmax": {"agent.head.kappa": None, "agent.backup.omega": 100},
    "cql": {"agent.head.num_quantiles": 16, "agent.regularizer.alpha": 0.16},
    "c51": _ATOMS,
    "rainbow": _ATOMS,
    "mdqn": {"agent.head.kappa": None},
    "miqn": {"agent.head.score_samples": 8, "agent.head.cosines": 32},
    "btr": {"agent.head.cosines": 32},
}
# These adapt to a task that no preset was tuned on.
_ANY_TASK: Flat = {
    "agent.normalize_returns": 100,
    "agent.renormalize": True,
    "agent.robust_scaling": True,
    "agent.n_step_stop_steps": "50%",
}
_NARROW: Flat = {SIZES: (64, 64), RATE: 2e-3}
_VECTOR_TASKS: dict[str, Flat] = {
    "default": _ANY_TASK | {FLOOR: 0.05, EXPLORE: "25%"},
    "cartpole": _NARROW
    | {
        "steps": 50_000,
        "agent.torso.layer_norm": False,
        "agent.gamma": 0.995,
        "agent.n_step": 8,
        TARGET: 200,
        FLOOR: 0.05,
        EXPLORE: "20%",
    },
    "acrobot": _NARROW
    | {
        "steps": 150_000,
        "num_envs": 4,
        "agent.normalize": False,
        "agent.torso.layer_norm": False,
        CAPACITY: 50_000,
        FLOOR: 0.05,
    },
    "mountaincar": _NARROW
    | {"num_envs": 4, "agent.n_step": 8, CAPACITY: 20_000, TARGET: 1_000, EXPLORE: "5%"},
    "lunarlander": {"steps": 200_000, "num_envs": 4, "agent.gamma": 0.995},
    "taxi": _NARROW
    | {
        "num_envs": 4,
        "agent.torso.layer_norm": False,
        "agent.dueling": False,
        "agent.n_step": 1,
        EXPLORE: "20%",
    },
}
# A quantile loss climbs to large returns slowly, unless they are scaled down.
_SCALED: Flat = {"agent.reward_scale": 0.1}
_CARTPOLE_ATOMS: Flat = {"agent.head.num_atoms": 51, "agent.head.low": 0, "agent.head.high": 200}
# Quantiles miss rare outcomes, so the mean is learned beside them. They can then be exact.
_WITH_MEAN: Flat = {"agent.head.with_mean": True, "agent.head.kappa": 0}
_EXCEPTIONS: dict[str, Flat] = {
    "qrdqn/default": _WITH_MEAN,
    "cql/default": _WITH_MEAN,
    "miqn/default": _WITH_MEAN,
    "iqn/default": _NARROW | _WITH_MEAN | {RATE: 1e-3, "agent.dueling": False},
    "c51/default": {"agent.head.num_atoms": 51},
    "qrdqn/cartpole": _SCALED,
    "iqn/cartpole": _SCALED | {"steps": 70_000, "agent.n_step": 16},
    "cql/cartpole": _SCALED | {"agent.regularizer.alpha": 0.016},
    "c51/cartpole": _CARTPOLE_ATOMS,
    "rainbow/cartpole": _CARTPOLE_ATOMS,
    "mdqn/cartpole": _SCALED | {"agent.backup.temperature": 0.01},
    "miqn/cartpole": _SCALED | {"agent.n_step": 16, "agent.backup.temperature": 0.01},
    "btr/cartpole": _SCALED | {"agent.n_step": 16, "agent.backup.temperature": 0.01},
    "btr/pixels": BTR_TORSO,
    "mellowmax/cartpole": {
        "agent.torso.layer_norm": True,
        "agent.dueling": False,
        "agent.backup.omega": 5,
        RATE: 1e-3,
        FLOOR: 0.02,
    },
    "dqn/acrobot": {"batch_size": 128, "agent.head.kappa": 1},
    "iqn/acrobot": _SCALED,
    "iqn/lunarlander": _NARROW | _SCALED | {"agent.dueling": False},
    "dqn/taxi": {"agent.head.kappa": 1},
}

# These are for images from anything but Atari.
_PIXELS: Flat = {
    "steps": 500_000,
    "num_envs": 4,
    "batch_size": 32,
    "warmup_steps": 2_000,
    "agent.normalize": True,
    SIZES: (256,),
    "agent.n_step": 3,
    RATE: 3e-4,
    TARGET: 1_000,
    FLOOR: 0.02,
    EXPLORE: "10%",
}

_MINATAR: Flat = _PIXELS | {
    "steps": 1_000_000,
    "num_envs": 16,
    "steps_per_update": 8,
    "warmup_steps": 5_000,
    "agent.normalize": False,
    "agent.torso": "grid",
    SIZES: (128,),
    RATE: 1e-3,
    "agent.optimizer.decay_steps": "100%",
    FLOOR: 0.01,
}

_KINDS: Table = {kind: ("", _VECTOR | task) for kind, task in _VECTOR_TASKS.items()}
_KINDS |= {"pixels": ("", _PIXELS | _ANY_TASK), "minatar": ("", _MINATAR)}
PRESETS = cross(_AGENTS, _KINDS, _EXCEPTIONS)
