"""Agents: frozen settings that build pure `init`, `act` and `update` functions."""

from bellmax.agents.backups import Backup, Greedy, Mellowmax, Munchausen
from bellmax.agents.base import Agent, Learner, Update, Weights
from bellmax.agents.catalog import CQL, DQN, IQN, QRDQN, DeepMellow
from bellmax.agents.exploration import (
    ActionRule,
    AlwaysGreedy,
    Boltzmann,
    Constant,
    EpsilonGreedy,
    Exponential,
    Linear,
    LinearInEpisodes,
    Reciprocal,
    Schedule,
)
from bellmax.agents.heads import Head, Implicit, Quantile, Scalar, Target
from bellmax.agents.optimizers import Adam, Optax, Optimizer, RAdam, RMSProp
from bellmax.agents.regularizers import Conservative, Regularizer
from bellmax.agents.risk import CPW, CVaR, Neutral, Pow, Risk, Wang
from bellmax.agents.targets import Hard, Polyak, TargetNetwork
from bellmax.agents.value import ValueAgent

__all__ = [
    "CPW",
    "CQL",
    "DQN",
    "IQN",
    "QRDQN",
    "ActionRule",
    "Adam",
    "Agent",
    "AlwaysGreedy",
    "Backup",
    "Boltzmann",
    "CVaR",
    "Conservative",
    "Constant",
    "DeepMellow",
    "EpsilonGreedy",
    "Exponential",
    "Greedy",
    "Hard",
    "Head",
    "Implicit",
    "Learner",
    "Linear",
    "LinearInEpisodes",
    "Mellowmax",
    "Munchausen",
    "Neutral",
    "Optax",
    "Optimizer",
    "Polyak",
    "Pow",
    "Quantile",
    "RAdam",
    "RMSProp",
    "Reciprocal",
    "Regularizer",
    "Risk",
    "Scalar",
    "Schedule",
    "Target",
    "TargetNetwork",
    "Update",
    "ValueAgent",
    "Wang",
    "Weights",
]
