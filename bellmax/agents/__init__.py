"""Agents: frozen settings that build pure `init`, `act` and `update` functions."""

from bellmax.agents.actor_critic.agent import RecurrentAC, RecurrentPPO
from bellmax.agents.base import Agent, Learner, ReplayLearner, Update, Weights
from bellmax.agents.cloning import BC
from bellmax.agents.composed import ComposedLearner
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
from bellmax.agents.hooks import Extension, ExtraLoss, Hooks, TrainingPass
from bellmax.agents.optimizers import Adam, Optax, Optimizer, RAdam, RMSProp
from bellmax.agents.parts.augmentation import Augmentation, RandomShift
from bellmax.agents.parts.auxiliary import Auxiliary, Encoder
from bellmax.agents.parts.backups import Backup, Greedy, Mellowmax, Munchausen
from bellmax.agents.parts.ensemble import Bootstrap, Ensemble
from bellmax.agents.parts.entropy import ConstantEntropy, Entropy, ScheduledEntropy, TunedEntropy
from bellmax.agents.parts.heads import (
    Categorical,
    Evaluate,
    Head,
    Implicit,
    Quantile,
    Scalar,
    Target,
)
from bellmax.agents.parts.imitation import BatchConstrained, Imitation, InSample
from bellmax.agents.parts.loss import Loss
from bellmax.agents.parts.memory import GRUMemory, Memory
from bellmax.agents.parts.novelty import Bonus, DiscreteNovelty, HashNovelty, Novelty, OneHotNovelty
from bellmax.agents.parts.regularizers import Conservative, Regularizer
from bellmax.agents.parts.risk import CPW, CVaR, Neutral, Pow, Risk, Wang
from bellmax.agents.parts.static_risk import StaticCVaR
from bellmax.agents.parts.targets import Hard, Polyak, TargetNetwork
from bellmax.agents.pqn import PQN
from bellmax.agents.rollout import RolloutAgent, RolloutLearner
from bellmax.agents.value.agent import ValueAgent
from bellmax.agents.value.catalog import (
    BCQ,
    BTR,
    C51,
    CQL,
    DQN,
    IQL,
    IQN,
    MDQN,
    MIQN,
    QRDQN,
    R2D2,
    BootDQN,
    DeepMellow,
    Rainbow,
)
from bellmax.agents.value.learner import ValueLearner
from bellmax.agents.value_hooks import ValueHooks
from bellmax.spaces.steps import Rollout

# isort: split
# These use only the public names above.
from bellmax.agents.extensions.fqf import FQF, Fractions
from bellmax.agents.extensions.hl_gauss import HLGauss
from bellmax.agents.extensions.resets import PeriodicReset
from bellmax.agents.extensions.rnd import RND
from bellmax.agents.extensions.split import Split

__all__ = [
    "BC",
    "BCQ",
    "BTR",
    "C51",
    "CPW",
    "CQL",
    "DQN",
    "FQF",
    "IQL",
    "IQN",
    "MDQN",
    "MIQN",
    "PQN",
    "QRDQN",
    "R2D2",
    "RND",
    "ActionRule",
    "Adam",
    "Agent",
    "AlwaysGreedy",
    "Augmentation",
    "Auxiliary",
    "Backup",
    "BatchConstrained",
    "Boltzmann",
    "Bonus",
    "BootDQN",
    "Bootstrap",
    "CVaR",
    "Categorical",
    "ComposedLearner",
    "Conservative",
    "Constant",
    "ConstantEntropy",
    "DeepMellow",
    "DiscreteNovelty",
    "Encoder",
    "Ensemble",
    "Entropy",
    "EpsilonGreedy",
    "Evaluate",
    "Exponential",
    "Extension",
    "ExtraLoss",
    "Fractions",
    "GRUMemory",
    "Greedy",
    "HLGauss",
    "Hard",
    "HashNovelty",
    "Head",
    "Hooks",
    "Imitation",
    "Implicit",
    "InSample",
    "Learner",
    "Linear",
    "LinearInEpisodes",
    "Loss",
    "Mellowmax",
    "Memory",
    "Munchausen",
    "Neutral",
    "Novelty",
    "OneHotNovelty",
    "Optax",
    "Optimizer",
    "PeriodicReset",
    "Polyak",
    "Pow",
    "Quantile",
    "RAdam",
    "RMSProp",
    "Rainbow",
    "RandomShift",
    "Reciprocal",
    "RecurrentAC",
    "RecurrentPPO",
    "Regularizer",
    "ReplayLearner",
    "Risk",
    "Rollout",
    "RolloutAgent",
    "RolloutLearner",
    "Scalar",
    "Schedule",
    "ScheduledEntropy",
    "Split",
    "StaticCVaR",
    "Target",
    "TargetNetwork",
    "TrainingPass",
    "TunedEntropy",
    "Update",
    "ValueAgent",
    "ValueHooks",
    "ValueLearner",
    "Wang",
    "Weights",
]
