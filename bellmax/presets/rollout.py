"""Presets for the agents that learn from rollouts: PQN and the actor-critics."""

from bellmax.presets.atari import FOR_A_CPU, LONG_RUN, NOT_TUNED
from bellmax.presets.names import DECAY, EXPLORE, FLOOR, RATE, SIZES, Flat, Table, cross

_ATARI: Flat = LONG_RUN | {
    "steps": 10_000_000,
    "num_envs": 8,
    "agent.segment_steps": 128,
    RATE: 2.5e-4,
    DECAY: "100%",
}

_PQN: Flat = {
    "steps": 500_000,
    "num_envs": 16,
    "agent.normalize": True,
    SIZES: (64, 64),
    "agent.segment_steps": 32,
    "agent.minibatches": 4,
    RATE: 2e-3,
    DECAY: "100%",
    FLOOR: 0.05,
    EXPLORE: "20%",
}
_PQN_PIXELS: Flat = _PQN | {"steps": 1_000_000, SIZES: (256,), RATE: 5e-4, EXPLORE: "10%"}
_PQN_ANY_TASK: Flat = {
    "agent.normalize_returns": 100,
    "agent.renormalize": True,
    "agent.robust_scaling": True,
    "agent.cut_traces": True,
}
# It learns from each step only briefly, so it must find a distant goal many times.
_PQN_THOROUGH: Flat = {FLOOR: 0.1, EXPLORE: "80%", "agent.epochs": 4}
_PQN_CARTPOLE: Flat = {"steps": 300_000, "agent.reward_scale": 0.1, "agent.trace_lambda": 0.95}
_PQN_MINATAR: Flat = {
    "steps": 3_000_000,
    "num_envs": 64,
    "agent.normalize": False,
    "agent.torso": "grid",
    SIZES: (128,),
    "agent.epochs": 1,
    "agent.minibatches": 16,
    RATE: 1e-3,
    FLOOR: 0.02,
}
_PQN_PRESETS: Table = {
    "pqn/default": ("", _PQN | _PQN_ANY_TASK | _PQN_THOROUGH),
    "pqn/cartpole": ("", _PQN | _PQN_CARTPOLE | {"agent.cut_traces": True}),
    "pqn/pixels": ("", _PQN_PIXELS | _PQN_ANY_TASK),
    "pqn/minatar": ("", _PQN_PIXELS | _PQN_MINATAR),
}

_ACTOR_CRITIC: Flat = {
    "steps": 500_000,
    "num_envs": 16,
    "agent.normalize": True,
    "agent.normalize_advantages": True,
    "agent.memory.size": 64,
    "agent.dense_size": 64,
    "agent.trace_lambda": 0.95,
    "agent.optimizer.clip_norm": 1,
    RATE: 2e-3,
    DECAY: "100%",
}
_ACTOR_CRITIC_AGENTS: dict[str, Flat] = {
    "recurrent_ac": {"agent.segment_steps": 16},
    "recurrent_ppo": {"agent.segment_steps": 32, "agent.minibatches": 2},
}
_SHARED_PIXELS: Flat = _ACTOR_CRITIC | {"agent.shared": True, "agent.memory.size": 128, RATE: 5e-4}
_ACTOR_CRITIC_ANY_TASK: Flat = {
    "agent.normalize_returns": 20,
    "agent.renormalize": True,
    "agent.robust_scaling": True,
    "agent.reward_clip": None,
    "agent.entropy.weight": 0.05,
    "agent.advantage_eps": 0.3,
}
_FEEDFORWARD: Flat = {k: v for k, v in _ACTOR_CRITIC.items() if k != "agent.memory.size"}
_NOVELTY: Flat = {
    "steps": 400_000,
    "agent.memory": None,
    "agent.reward_scale": 0.1,
    "agent.novelty": "hash",
    "agent.novelty.scale": 0.5,
}
_ACTOR_CRITIC_KINDS: Table = {
    "default": ("", _ACTOR_CRITIC | _ACTOR_CRITIC_ANY_TASK),
    "cartpole": ("", _ACTOR_CRITIC | {"steps": 200_000, "agent.reward_scale": 0.1}),
    "popgym": ("", _ACTOR_CRITIC | {"steps": 200_000}),
    "mountaincar": ("with the novelty bonus", _FEEDFORWARD | _NOVELTY),
    "pixels": ("", _SHARED_PIXELS | _ACTOR_CRITIC_ANY_TASK | {"steps": 1_000_000, SIZES: (256,)}),
    "minatar": ("", _SHARED_PIXELS | {"steps": 5_000_000, "num_envs": 32, SIZES: (128,)}),
}
_EXCEPTIONS: dict[str, Flat] = {
    "recurrent_ac/cartpole": {
        "steps": 300_000,
        "num_envs": 8,
        "agent.memory.size": 32,
        "agent.reward_scale": 0.02,
        "agent.segment_steps": 32,
        RATE: 5e-3,
    },
    "recurrent_ac/popgym": {"steps": 300_000},
}
_ACTOR_CRITIC_ATARI: Flat = (
    _SHARED_PIXELS | _ATARI | {"agent.memory.size": 512, "agent.dense_size": 128}
)

PRESETS: Table = _PQN_PRESETS | cross(_ACTOR_CRITIC_AGENTS, _ACTOR_CRITIC_KINDS, _EXCEPTIONS)
ATARI: Table = {
    "pqn/atari": (
        "after CleanRL's pqn_atari_envpool.py",
        _ATARI
        | {
            "protocol": "noop",
            "agent.torso.layer_norm": True,
            "agent.torso.norm_whole_maps": True,
            "agent.torso.init_scheme": "orthogonal",
            "agent.torso.init_scale": 2,
            "agent.loss_scale": 2,
            "agent.epochs": 4,
            "agent.minibatches": 4,
            FLOOR: 0.01,
            EXPLORE: "10%",
        },
    ),
    "recurrent_ac/atari": (NOT_TUNED, _ACTOR_CRITIC_ATARI),
    "recurrent_ppo/atari": (NOT_TUNED, _ACTOR_CRITIC_ATARI | {"agent.minibatches": 2}),
}
GAMES_ONLY: Table = {
    "pqn/atari-cpu": (
        "tuned on Pong for time on a laptop; it falls short, scoring 11.8 to qrdqn's 18",
        FOR_A_CPU
        | {
            "steps": 1_500_000,
            "num_envs": 32,
            "agent.gamma": 0.98,
            "agent.torso.layer_norm": True,
            "agent.epochs": 3,
            "agent.minibatches": 16,
            "agent.segment_steps": 32,
            "agent.trace_lambda": 0.9,
            "agent.optimizer.eps": 1e-5,
            EXPLORE: 50_000,
        },
    ),
}
