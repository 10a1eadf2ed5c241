"""Atari presets for the value-based agents: published ones, and one that is tuned for a CPU."""

from bellmax.presets.names import (
    ADAM_EPS,
    BTR_TORSO,
    CAPACITY,
    CLIP,
    DECAY,
    EXPLORE,
    FLOOR,
    INIT_SCALE,
    INIT_SCHEME,
    RATE,
    TARGET,
    Flat,
    Table,
)

NOT_TUNED = "a starting point, not tuned"
LONG_RUN: Flat = {
    "log_steps": 10_000,
    "eval_steps": 250_000,
    "eval_epsilon": 0.001,
    "checkpoint_steps": 250_000,
    "agent.torso": "nature",
    "agent.reward_clip": 1,
}
_COMMON: Flat = LONG_RUN | {
    "batch_size": 32,
    "overlap": True,
    CLIP: None,
    RATE: 5e-5,
    ADAM_EPS: 3.125e-4,
}
_QUANTILES: Flat = {"agent.head.num_quantiles": 200}
_LEVELS: Flat = {"agent.head.prediction_samples": 64, "agent.head.target_samples": 64}
_SQUARED: Flat = {"agent.head.kappa": None, "agent.loss_scale": 2}
_NO_EPS: Flat = {"agent.replay.eps": 1e-10}

# Dopamine's initializers. Its distributional agents, except Rainbow, scale by the fan-in.
_XAVIER: Flat = {"agent.torso.padded": True, INIT_SCHEME: "xavier", INIT_SCALE: 1}
_FAN_IN: Flat = {"agent.torso.padded": True, INIT_SCALE: 3**-0.5}
_DUELING: Flat = _XAVIER | {"agent.dueling": True, "agent.shared_streams": True}
_FIXED_BETA: Flat = _NO_EPS | {
    "agent.replay": "prioritized",
    "agent.replay.alpha": 0.5,
    "agent.replay.beta": 0.5,
    "agent.replay.beta_steps": None,
}
_NOISY: Flat = {"agent.noise": 0.1, "agent.shared_noise": True}
# With noisy layers Dopamine ignores the epsilon that its settings name.
_FULL_RAINBOW: Flat = (
    _DUELING | _FIXED_BETA | _NOISY | {"agent.explore": "epsilon_greedy", FLOOR: 0}
)
_ZOO: Flat = {INIT_SCHEME: "uniform_biases"}
_ZOO_PRIORITIES: Flat = _NO_EPS | {
    "agent.replay": "prioritized",
    "agent.replay.uniform_share": 0.001,
}

# 200M frames with sticky actions, after Dopamine (Castro et al., 2018).
_STICKY: Flat = _COMMON | {
    "steps": 50_000_000,
    "warmup_steps": 20_000,
    CAPACITY: 1_000_000,
    TARGET: 8_000,
    FLOOR: 0.01,
    EXPLORE: 250_000,
}
# 200M frames with no-op starts, as in the agents' papers.
_PAPER: Flat = _STICKY | {
    "protocol": "noop",
    "warmup_steps": 50_000,
    TARGET: 10_000,
    EXPLORE: 1_000_000,
}
_NATURE: Flat = _PAPER | _ZOO | {"agent.optimizer": "rmsprop", RATE: 2.5e-4, ADAM_EPS: 0.01 / 32**2}
_DOUBLE: Flat = _NATURE | {
    "agent.double": True,
    "agent.output_bias": "shared",
    "eval_epsilon": 0.01,
    TARGET: 30_000,
}
# Two hours of play (Kaiser et al., 2020), with the settings in Dopamine's labs/atari_100k.
_100K: Flat = _PAPER | {
    "steps": 100_000,
    "warmup_steps": 1_600,
    "steps_per_update": 1,
    "log_steps": 2_000,
    "eval_episodes": 100,
    "agent.n_step": 10,
    "agent.double": True,
    CAPACITY: 100_000,
    RATE: 1e-4,
    ADAM_EPS: 1.5e-4,
}
# Dopamine's double DQN is the plain maximum here: both networks are equal, and see the same shift.
_DRQ: Flat = (
    _100K | _DUELING | {"agent.augment": "shift", "agent.double": False, TARGET: 1, EXPLORE: 5_000}
)
# From logs of DQN, for 200 iterations of 62,500 updates (Kumar et al., 2020).
_LOGGED: Flat = (
    _COMMON
    | _FAN_IN
    | _QUANTILES
    | {"updates": 12_500_000, "holdout": 0, "eval_steps": 62_500, TARGET: 2_000}
)
_BTR: Flat = (
    _COMMON
    | BTR_TORSO
    | {
        "steps": 50_000_000,
        "num_envs": 64,
        "batch_size": 256,
        "steps_per_update": 64,
        "warmup_steps": 200_000,
        "eval_episodes": 100,
        "eval_epsilon": 0.01,
        "protocol": "sticky",
        "protocol.noop_max": 30,
        "agent.torso.channels": (32, 64, 64),
        "agent.gamma": 0.997,
        CAPACITY: 2**20,
        TARGET: 500 * 64,
        RATE: 1e-4,
        ADAM_EPS: 0.005 / 256,
        CLIP: 10,
        # 0.01 + 0.99 exp(-steps / 2M) for half of the run, counted here from the warm-up's end.
        "agent.explore.schedule.start": 0.9058,
        "agent.explore.schedule.half_life_steps": 1_386_294,
        "agent.explore.stop_steps": "49.6%",
    }
)

# This uses half-size frames without their background, and a tenth of the Nature network's FLOPs.
FOR_A_CPU: Flat = {
    "protocol": "sticky",
    "protocol.frame_size": 42,
    "protocol.life_loss_terminal": True,
    "overlap": True,
    "log_steps": 10_000,
    "eval_steps": "100%",
    "eval_epsilon": 0.001,
    "agent.torso": "small",
    "agent.torso.motion": 5,
    "agent.normalize": True,
    "agent.reward_clip": 1,
    "agent.optimizer": "adam",
    RATE: 1e-3,
    DECAY: "100%",
    FLOOR: 0.01,
}
_CPU: Flat = FOR_A_CPU | {
    "steps": 1_500_000,
    "num_envs": 16,
    "batch_size": 64,
    "steps_per_update": 16,
    "warmup_steps": 5_000,
    "agent.head.num_quantiles": 16,
    "agent.dueling": True,
    "agent.n_step": 5,
    # Without these two, Breakout's network overfits to the holes in the wall.
    CAPACITY: 500_000,
    "agent.optimizer.weight_decay": 0.1,
    ADAM_EPS: 1e-4,
    TARGET: 2_000,
    EXPLORE: 30_000,
}

USUAL: Table = {
    "dqn/atari": (
        "Dopamine's dqn.gin",
        _STICKY | _XAVIER | _SQUARED | {RATE: 6.25e-5, ADAM_EPS: 1.5e-4},
    ),
    "qrdqn/atari": (
        "Dopamine's quantile.gin",
        # Dopamine applies the importance weights only to the logged loss.
        _STICKY | _FAN_IN | _QUANTILES | _FIXED_BETA | {"agent.n_step": 3, "agent.replay.beta": 0},
    ),
    "iqn/atari": (
        "Dopamine's implicit_quantile.gin",
        _STICKY | _FAN_IN | _LEVELS | {"agent.n_step": 3},
    ),
    "c51/atari": ("Dopamine's c51.gin", _STICKY | _FAN_IN | {RATE: 2.5e-4}),
    "rainbow/atari": (
        "Dopamine's full_rainbow.gin",
        {name: value for name, value in _STICKY.items() if name != EXPLORE}
        | _FULL_RAINBOW
        | {"agent.explore.schedule": "constant", RATE: 6.25e-5, ADAM_EPS: 1.5e-4},
    ),
    "mdqn/atari": ("Vieillard et al. (2020), munchausen_rl's atari.gin", _STICKY | _XAVIER),
    "miqn/atari": (
        "Vieillard et al. (2020), munchausen_rl's atari.gin",
        _STICKY | _FAN_IN | _LEVELS,
    ),
    "btr/atari": ("Clark et al. (2025)", _BTR),
    "mellowmax/atari": (
        NOT_TUNED,
        _STICKY
        | {"warmup_steps": 50_000, "eval_epsilon": 0.01, "agent.backup.omega": 100}
        | {CAPACITY: 100_000, RATE: 1e-4, ADAM_EPS: 1e-8, FLOOR: 0.05},
    ),
    "cql/atari": (
        "online, with the alpha of Kumar et al. (2020) for 10% of the data",
        _STICKY | _QUANTILES | {"agent.regularizer.alpha": 1},
    ),
}
GAMES_ONLY: Table = {
    "dqn/atari-paper": (
        "Mnih et al. (2015), as in DQN Zoo",
        _NATURE | {"eval_epsilon": 0.05, FLOOR: 0.1},
    ),
    "dqn/atari-double": ("van Hasselt et al. (2016), as in DQN Zoo", _DOUBLE),
    "dqn/atari-prioritized": (
        "Schaul et al. (2016), as in DQN Zoo",
        _DOUBLE | _ZOO_PRIORITIES | {RATE: 6.25e-5, ADAM_EPS: 0.01 / 32**2 / 16},
    ),
    "c51/atari-paper": (
        "Bellemare et al. (2017), Dopamine's c51_icml.gin",
        _PAPER | _FAN_IN | {RATE: 2.5e-4},
    ),
    "qrdqn/atari-paper": (
        "Dabney et al. (2018), with DQN Zoo's initializer and gradient clip",
        _PAPER | _ZOO | _QUANTILES | {CLIP: 10},
    ),
    "iqn/atari-paper": (
        "Dabney et al. (2018), Dopamine's implicit_quantile_icml.gin",
        _PAPER | _FAN_IN | _LEVELS,
    ),
    "rainbow/atari-paper": (
        "Hessel et al. (2018), as in DQN Zoo",
        _PAPER
        | _ZOO
        | _ZOO_PRIORITIES
        | _NOISY
        | {"agent.noise_cut": 2, "agent.output_bias": "zero", "agent.replay.max_error": 100}
        | {"warmup_steps": 20_000, "eval_stochastic": True, "eval_epsilon": 0}
        | {TARGET: 8_000, RATE: 6.25e-5, ADAM_EPS: 1.5625e-4, CLIP: 10},
    ),
    "rainbow/atari-100k": (
        "DER (van Hasselt et al., 2019), as in Dopamine",
        _100K | _FULL_RAINBOW | {TARGET: 2_000, EXPLORE: 2_000, "agent.explore.schedule.start": 0},
    ),
    "dqn/atari-100k": (
        "DrQ (Kostrikov et al., 2021), as in Dopamine",
        _DRQ | {"eval_epsilon": 0.05, FLOOR: 0.1},
    ),
    "dqn/atari-100k-eps": ("DrQ with the lower epsilon of Agarwal et al. (2021)", _DRQ),
    "qrdqn/atari-cpu": ("tuned on Pong and Breakout for time on a laptop", _CPU),
}
OFFLINE: Table = {
    "cql/atari-1pct": (
        "Kumar et al. (2020), on 1% of --data",
        _LOGGED | {"data_share": 0.01, "agent.regularizer.alpha": 4},
    ),
    "cql/atari-10pct": (
        "Kumar et al. (2020), on 10% of --data",
        _LOGGED | {"data_share": 0.1, "agent.regularizer.alpha": 1},
    ),
}
