"""The named agents: each is a choice of parts for the one value-based update."""

from bellmax.agents.parts.backups import Backup, Mellowmax, Munchausen
from bellmax.agents.parts.exploration import ActionRule, AlwaysGreedy
from bellmax.agents.parts.heads import Categorical, Head, Implicit, Quantile
from bellmax.agents.parts.regularizers import Conservative, Regularizer
from bellmax.agents.parts.targets import TargetNetwork
from bellmax.agents.value import ValueAgent
from bellmax.replay import Prioritized, Sampling


class DQN(ValueAgent, name="dqn"):
    """Deep Q-learning (Mnih et al., 2015)."""


class QRDQN(ValueAgent, name="qrdqn"):
    """Quantile regression at fixed levels (Dabney et al., 2018)."""

    head: Head = Quantile()


class IQN(ValueAgent, name="iqn"):
    """Implicit quantile networks, with risk-sensitive acting (Dabney et al., 2018)."""

    head: Head = Implicit()


class DeepMellow(ValueAgent, name="mellowmax"):
    """A mellowmax backup in place of a target network (Kim et al., 2019)."""

    backup: Backup = Mellowmax()
    target: TargetNetwork | None = None
    replay: Sampling = Prioritized()


class CQL(ValueAgent, name="cql"):
    """QR-DQN with the conservative penalty (Kumar et al., 2020)."""

    head: Head = Quantile()
    regularizer: Regularizer | None = Conservative()


class C51(ValueAgent, name="c51"):
    """Probabilities of fixed returns (Bellemare et al., 2017)."""

    head: Head = Categorical()


class Rainbow(ValueAgent, name="rainbow"):
    """C51 with double, dueling, noisy layers, n-step and priorities (Hessel et al., 2018)."""

    head: Head = Categorical()
    double: bool = True
    dueling: bool = True
    noise: float | None = 0.5
    n_step: int = 3
    replay: Sampling = Prioritized(alpha=0.5)
    explore: ActionRule = AlwaysGreedy()


class MDQN(ValueAgent, name="mdqn"):
    """DQN with the Munchausen backup (Vieillard et al., 2020)."""

    backup: Backup = Munchausen()


class MIQN(ValueAgent, name="miqn"):
    """IQN with the Munchausen backup (Vieillard et al., 2020)."""

    head: Head = Implicit()
    backup: Backup = Munchausen()
