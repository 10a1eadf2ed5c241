"""The presets for learning from a data set, where a step is an update."""

import dataclasses
import math

from bellmax.agents.units import is_same_scale
from bellmax.config import Config
from bellmax.datasets import Dataset, Episodes
from bellmax.presets.names import BTR_TORSO, RATE, SIZES, Flat, Table, cross
from bellmax.settings import flatten

VALIDATION_SHARE = 0.15
FEWEST_VALIDATION_UNITS = 30  # Episodes, or clusters.

_SCALE = "agent.reward_scale"
_ALPHA = "agent.regularizer.alpha"
_RETURN_STD = 7.0
_EPOCHS = 15
_UPDATES_PER_HORIZON_STEP = 300  # Three copies of the target network.
_FEWEST_UPDATES = 2_000
_FEW_EPISODES_PER_ACTION = 500
_LONG_HORIZON = 64
_SEQUENCE, _LONGEST_BURN_IN = 32, 96
_SAMPLED_STEPS = 1_000_000
# An ensemble of independent networks reduces the variance of a run that cannot be validated.
_AVERAGED: Flat = {
    "agent.ensemble": "bootstrap",
    "agent.ensemble.members": 4,
    "agent.ensemble.prior_scale": 0,
    "agent.ensemble.shared": False,
    "agent.ensemble.mask_chance": 1,
}

_COMMON: Flat = {
    "updates": 100_000,
    "updates_per_cycle": 20,
    "log_steps": "2%",
    "agent.normalize": True,
    "agent.robust_scaling": True,
    "agent.optimizer.decay_steps": "100%",
}
_VECTORS: Flat = {"batch_size": 64, RATE: 1e-3}
_PIXELS: Flat = {"batch_size": 32, SIZES: (512,), RATE: 1e-4}
_KINDS: Table = {
    "offline": ("fewer updates for small data", _COMMON | _VECTORS),
    "offline-pixels": ("not tuned", _COMMON | _PIXELS),
}
# Clipped gradients, like a Huber loss, would hardly count a rare, large reward.
_MEANS: Flat = {"agent.optimizer.clip_norm": None}
_SQUARED: Flat = _MEANS | {"agent.head.kappa": None}
_TARGET: Flat = {"agent.target.period_steps": 100}
_VALUE: Flat = _TARGET | {"agent.double": True}
_QUANTILES: Flat = _VALUE | _MEANS | {"agent.head.num_quantiles": 16, "agent.head.with_mean": True}
_ATOMS: Flat = {"agent.head.num_atoms": 121, "agent.head.low": -60, "agent.head.high": 60}
_UNBIASED: Flat = {"agent.n_step": 1, "agent.rescale_values": False, "agent.replay": "uniform"}
_AGENTS: dict[str, Flat] = {
    "bc": {},
    "dqn": _VALUE | _SQUARED,
    "qrdqn": _QUANTILES,
    "iqn": _VALUE | {"agent.head.score_samples": 8, "agent.head.cosines": 32},
    "mellowmax": _SQUARED | {"agent.backup.omega": 100},
    "cql": _QUANTILES | {"agent.regularizer.alpha": 4},
    "bcq": _VALUE | _SQUARED,
    "iql": _TARGET | _SQUARED,
    "c51": _VALUE | _ATOMS,
    "rainbow": _VALUE | _ATOMS,
    "mdqn": _VALUE | _SQUARED,
    "miqn": _VALUE | {"agent.head.score_samples": 8, "agent.head.cosines": 32},
    "btr": _VALUE | {"agent.head.cosines": 32},
    "r2d2": _VALUE | _SQUARED | _UNBIASED | {"batch_size": 16},
    "bootdqn": _VALUE | _SQUARED,
}
_EXCEPTIONS: dict[str, Flat] = {
    "btr/offline-pixels": BTR_TORSO,
    "cql/offline": {_ALPHA: 1.5, "agent.dueling": True, "agent.torso.layer_norm": True},
}
PRESETS = cross(_AGENTS, _KINDS, _EXCEPTIONS)


def fitted(config: Config) -> Flat:
    """Derives the budget, reward scale, penalty, ensemble and sequence length from the data."""
    assert config.data
    training = dataclasses.replace(config, validation=0).split(Dataset(config.data))[0]
    gamma, given = config.agent.gamma, flatten(config)
    # Values need enough updates to propagate over the horizon, but further epochs only overfit.
    longest = int(training.index["length"].max())
    horizon = min(longest, 1 / max(1 - gamma, 1e-9))
    has_memory, sequence = bool(given.get("agent.memory")), min(longest, _SEQUENCE)
    batch_steps = config.batch_size * (math.sqrt(sequence) if has_memory else 1)
    wanted = max(_UPDATES_PER_HORIZON_STEP * horizon, _EPOCHS * training.steps / batch_steps)
    settings: Flat = {"updates": min(config.updates, max(_FEWEST_UPDATES, round(wanted, -3)))}
    if has_memory:  # Data sets hold no RNN state, so the burn-in goes back to its episode's start.
        settings["agent.memory.sequence_steps"] = max(sequence, given["agent.n_step"])
        settings["agent.memory.burn_in_steps"] = min(longest - sequence, _LONGEST_BURN_IN)
    if _SCALE in given and (given[_SCALE] == 1 or config.start_from):
        returns = training.at_most(_SAMPLED_STEPS).returns_to_go(gamma)
        # The mean bounds the scale too, so that nearly constant returns do not become huge.
        if (std := max(returns.std(), abs(returns.mean()) / 5)) > 1e-30:
            scale = float(f"{_RETURN_STD / std:.4g}")
            # An inherited scale stays, unless these rewards are in other units.
            is_suited = given.get("agent.normalize_returns") or is_same_scale(scale / given[_SCALE])
            if not (config.start_from and is_suited):
                settings[_SCALE] = scale
    if alpha := given.get(_ALPHA):
        # More episodes need a smaller penalty, and so does a shorter horizon.
        few = _FEW_EPISODES_PER_ACTION * training.spec.num_actions
        uncertainty = min(1, few / len(training)) * min(1, horizon / _LONG_HORIZON)
        settings[_ALPHA] = float(f"{alpha * math.sqrt(uncertainty):.3g}")
        is_plain = not (has_memory or given["agent.ensemble"] or config.start_from)
        if is_plain and longest > 1 and _is_too_small_to_validate(config, training):
            settings |= _AVERAGED
    return settings


def _is_too_small_to_validate(config: Config, training: Episodes) -> bool:
    if config.validation == 0 or training.spec.has_images:
        return False
    validation = training.pick(config.validation or VALIDATION_SHARE)
    return training.where(validation).num_independent_units < FEWEST_VALIDATION_UNITS
