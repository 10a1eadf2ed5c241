"""The named agents: each is a choice of parts for the one value-based update."""

from bellmax.agents.backups import Backup, Mellowmax
from bellmax.agents.heads import Head, Implicit, Quantile
from bellmax.agents.regularizers import Conservative, Regularizer
from bellmax.agents.targets import TargetNetwork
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
