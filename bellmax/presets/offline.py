"""The presets for learning from a data set, where a step is an update."""

from collections.abc import Iterator

import numpy as np

from bellmax.datasets import Dataset
from bellmax.presets.value import Flat
from bellmax.training import Config

_RETURN_SPREAD = 2.0
_SAMPLED_STEPS = 1_000_000

_COMMON: Flat = {
    "updates_per_cycle": 20,
    "log_steps": "2%",
    "agent.normalize": True,
    "agent.optimizer.decay_steps": "100%",
}
_KINDS: dict[str, Flat] = {
    "offline": {"updates": 30_000, "batch_size": 128, "agent.optimizer.learning_rate": 1e-3},
    "offline-pixels": {
        "updates": 100_000,
        "batch_size": 32,
        "agent.torso.sizes": (512,),
        "agent.optimizer.learning_rate": 1e-4,
    },
}
_VALUE: Flat = {"agent.double": True, "agent.target.period_steps": 100}
_QUANTILES: Flat = _VALUE | {"agent.head.num_quantiles": 16}
_AGENTS: dict[str, Flat] = {
    "bc": {},
    "dqn": _VALUE | {"agent.head.kappa": None},
    "qrdqn": _QUANTILES,
    "iqn": _VALUE | {"agent.head.score_samples": 8, "agent.head.cosines": 32},
    "mellowmax": {"agent.head.kappa": None, "agent.backup.omega": 100},
    "cql": _QUANTILES | {"agent.regularizer.alpha": 0.16},
}


def presets() -> Iterator[tuple[str, str, str, Flat]]:
    """Each preset's agent, kind of data, source and settings."""
    for agent, own in _AGENTS.items():
        for kind, settings in _KINDS.items():
            yield agent, kind, "" if kind == "offline" else "not tuned", _COMMON | settings | own


def reward_scale(config: Config) -> float:
    """The scale that gives the training episodes' returns a fixed spread, whatever their unit."""
    assert config.data
    training, _ = Dataset(config.data).split(config.holdout)
    returns = training.at_most(_SAMPLED_STEPS).returns_to_go(config.agent.gamma)
    # Returns that hardly differ must not be blown up beyond what a network can reach.
    spread = max(returns.std(), np.abs(returns.mean()) / 10)
    return float(f"{_RETURN_SPREAD / spread:.4g}") if spread > 1e-30 else 1.0
