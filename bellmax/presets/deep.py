"""Presets for tasks that need an RNN or deep exploration."""

from bellmax.presets.atari import LONG_RUN, NOT_TUNED
from bellmax.presets.names import CAPACITY, DECAY, EXPLORE, FLOOR, RATE, SIZES, TARGET, Flat, Table

_SEQUENCE, _BURN_IN = "agent.memory.sequence_steps", "agent.memory.burn_in_steps"
_ANY_UNITS: Flat = {
    "agent.normalize": True,
    "agent.renormalize": True,
    "agent.robust_scaling": True,
}
_PIXELS: Flat = {
    "steps": 500_000,
    "num_envs": 4,
    "warmup_steps": 2_000,
    SIZES: (256,),
    RATE: 3e-4,
}
_MINATAR: Flat = {
    "steps": 1_000_000,
    "num_envs": 16,
    "warmup_steps": 5_000,
    "agent.normalize": False,
    "agent.renormalize": False,
    "agent.torso": "grid",
    SIZES: (128,),
}

_R2D2: Flat = _ANY_UNITS | {
    "steps": 100_000,
    "num_envs": 8,
    "batch_size": 16,
    "steps_per_update": 8,
    "updates_per_cycle": 8,
    "agent.normalize_returns": 100,
    "agent.rescale_values": False,  # Return normalization already does that job.
    # These stop the RNN from wasting capacity on what it cannot know, such as an episode's end.
    "agent.gamma": 0.98,
    "agent.n_step": 2,
    "agent.head.kappa": 4,
    "agent.replay.alpha": 0.5,
    "agent.memory.span_steps": 4,
    "agent.torso.init_scale": 2,  # With LayerNorm instead, some seeds never infer a velocity.
    SIZES: (64,),
    RATE: 2e-3,
    DECAY: "100%",
    TARGET: 200,
    FLOOR: 0.02,
    EXPLORE: "20%",
}
_R2D2_LARGE: Flat = _R2D2 | {"steps_per_update": 32, "agent.gamma": 0.99, "agent.n_step": 3}
_R2D2_ATARI: Flat = LONG_RUN | {
    "steps": 50_000_000,
    "num_envs": 32,
    "batch_size": 32,
    "steps_per_update": 320,
    "warmup_steps": 50_000,
    "agent.reward_clip": None,
    "agent.memory.size": 512,
    _SEQUENCE: 40,
    _BURN_IN: 8,
    CAPACITY: 1_000_000,
    RATE: 1e-4,
    "agent.optimizer.clip_norm": 40,
    TARGET: 1_200 * 320,
    FLOOR: 0.01,
    EXPLORE: 1_000_000,
}

# These are shared by the bsuite presets, with or without an ensemble and an RNN.
_SAMPLE_EFFICIENT: Flat = _ANY_UNITS | {
    "steps": 100_000,
    "batch_size": 64,
    "steps_per_update": 2,
    "slowdown_steps": 5_000,
    "updates_per_cycle": 8,
    "warmup_steps": 100,
    "agent.normalize_returns": 80,
    "agent.torso.layer_norm": True,
    "agent.dueling": True,
    "agent.head.kappa": None,
    "agent.target": "polyak",
    "agent.target.rate": 0.1,
    SIZES: (64, 32),
    RATE: 2e-3,
    DECAY: 40_000,
    "agent.optimizer.decay_to": 0.25,
}
# Prioritized replay samples new steps at once, so a member soon learns from what it has tried.
_ENSEMBLE: Flat = {
    "agent.ensemble.members": 8,
    "agent.ensemble.prior_scale": 0.6,
    "agent.ensemble.mask_chance": 0.9,
    "agent.replay": "prioritized",
    "agent.replay.alpha": 0.4,
    "agent.replay.beta": 0.3,
    "agent.replay.beta_steps": None,
}
# Without epsilon, members that agree too early would never try another action.
_EARLY_EPSILON: Flat = {
    "agent.explore": "epsilon_greedy",
    "agent.explore.schedule": "linear_episodes",
    "agent.explore.schedule.start": 0.15,
    "agent.explore.schedule.decay_episodes": 300,
    FLOOR: 0.003,
}
_SHORT_SEQUENCES: Flat = {
    "batch_size": 24,
    "agent.n_step": 4,
    "agent.memory": "gru",
    "agent.memory.size": 32,
    "agent.memory.span_steps": 1_000,
    "agent.memory.correct_returns": True,
    _SEQUENCE: 4,
    _BURN_IN: 0,
    SIZES: (64,),
}
# With fewer members, there is often a step on a long path that no member is optimistic about.
_MORE_MEMBERS: Flat = {"agent.ensemble.members": 20, "agent.ensemble.prior_scale": 1}
_BOOTDQN: Flat = _SAMPLE_EFFICIENT | _ENSEMBLE | _EARLY_EPSILON
_BOOTDQN_LARGE: Flat = _BOOTDQN | {
    "batch_size": 32,
    "steps_per_update": 4,
    "slowdown_steps": None,
    "updates_per_cycle": None,
    "agent.target.rate": 0.005,
    DECAY: "100%",
}
_BOOTDQN_ATARI: Flat = LONG_RUN | {
    "steps": 50_000_000,
    "batch_size": 32,
    "warmup_steps": 20_000,
    "agent.double": True,
    "agent.ensemble.prior_scale": 0,
    "agent.ensemble.mask_chance": 1,
    "agent.explore": "epsilon_greedy",
    CAPACITY: 1_000_000,
    RATE: 6.25e-5,
    "agent.optimizer.eps": 1.5e-4,
    TARGET: 8_000,
    FLOOR: 0.01,
    EXPLORE: 250_000,
}

_OWN_BUDGET = "an experiment's own episodes replace the steps"
PRESETS: Table = {
    "r2d2/default": ("", _R2D2),
    "r2d2/pixels": (NOT_TUNED, _R2D2_LARGE | _PIXELS),
    "r2d2/minatar": (NOT_TUNED, _R2D2_LARGE | _MINATAR),
    "bootdqn/default": ("", _BOOTDQN | _MORE_MEMBERS),
    "bootdqn/pixels": (NOT_TUNED, _BOOTDQN_LARGE | _PIXELS),
    "bootdqn/minatar": (NOT_TUNED, _BOOTDQN_LARGE | _MINATAR),
    "bootdqn/bsuite": (f"with a memory; {_OWN_BUDGET}", _BOOTDQN | _SHORT_SEQUENCES),
    "dqn/bsuite": (
        _OWN_BUDGET,
        _SAMPLE_EFFICIENT | {"agent.explore.schedule": "constant", FLOOR: 0.05},
    ),
}
ATARI: Table = {
    "r2d2/atari": (NOT_TUNED, _R2D2_ATARI),
    "bootdqn/atari": (NOT_TUNED, _BOOTDQN_ATARI),
}
