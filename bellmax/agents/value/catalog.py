"""The named value-based agents. Each is a `ValueAgent` with different default parts."""

from bellmax.agents.exploration import ActionRule, AlwaysGreedy, EpsilonGreedy, Exponential
from bellmax.agents.parts.backups import Backup, Mellowmax, Munchausen
from bellmax.agents.parts.ensemble import Bootstrap, Ensemble
from bellmax.agents.parts.heads import Categorical, Head, Implicit, Quantile, Scalar
from bellmax.agents.parts.imitation import BatchConstrained, Imitation, InSample
from bellmax.agents.parts.memory import GRUMemory, Memory
from bellmax.agents.parts.regularizers import Conservative, Regularizer
from bellmax.agents.parts.targets import TargetNetwork
from bellmax.agents.value.agent import ValueAgent
from bellmax.replay import Prioritized, Sampling


class DQN(ValueAgent, name="dqn"):
    """Deep Q-learning (Mnih et al., 2015).

    Fits each action's expected return to `r + gamma * max Q_target(s')` with the Huber loss. It
    uses a uniform replay buffer, a target network that is copied periodically, and epsilon-greedy
    exploration.

    Paper: https://www.nature.com/articles/nature14236
    """


class QRDQN(ValueAgent, name="qrdqn"):
    """Quantile regression at fixed levels (Dabney et al., 2018).

    DQN with a `Quantile` head: it learns each action's return distribution as N quantiles, and by
    default acts on their mean.

    Paper: https://arxiv.org/abs/1710.10044
    """

    head: Head = Quantile()


class IQN(ValueAgent, name="iqn"):
    """Implicit quantile networks, with risk-sensitive acting (Dabney et al., 2018).

    DQN with an `Implicit` head: the network takes a quantile level as an input, and so learns the
    whole quantile function of the return. It is risk-neutral unless `risk` is set.

    Paper: https://arxiv.org/abs/1806.06923
    """

    head: Head = Implicit()


class DeepMellow(ValueAgent, name="mellowmax"):
    """A mellowmax backup in place of a target network (Kim et al., 2019).

    Fits each action's value to `r + gamma * mellowmax(Q(s'))`, computed with the online network,
    and uses prioritized replay. The best `backup.omega` depends on the scale of the
    rewards.
    """

    backup: Backup = Mellowmax()
    target: TargetNetwork | None = None
    replay: Sampling = Prioritized()


class CQL(ValueAgent, name="cql"):
    """QR-DQN with the conservative penalty (Kumar et al., 2020).

    Conservative Q-learning adds `regularizer.alpha * (logsumexp(Q(s)) - Q(s, a))` to the loss,
    which lowers the values of actions that the data lacks. It is meant for learning from a fixed
    data set, and also runs online.

    Paper: https://arxiv.org/abs/2006.04779
    """

    head: Head = Quantile()
    regularizer: Regularizer | None = Conservative()


class BCQ(ValueAgent, name="bcq"):
    """Double DQN over the actions that the logs often take (Fujimoto et al., 2019).

    Batch-constrained Q-learning, in its discrete form. `BatchConstrained` has the rule. It needs a
    data set.

    Paper: https://arxiv.org/abs/1910.01708
    """

    needs_data = True

    double: bool = True
    imitation: Imitation | None = BatchConstrained()


class IQL(ValueAgent, name="iql"):
    """Implicit Q-learning, which values only the logged actions (Kostrikov et al., 2022).

    `InSample` has the losses. It acts by its policy's logits, never by its values, and needs a data
    set.

    Paper: https://arxiv.org/abs/2110.06169
    """

    needs_data = True

    head: Head = Scalar(kappa=None)
    imitation: Imitation | None = InSample()


class C51(ValueAgent, name="c51"):
    """Categorical return distributions (Bellemare et al., 2017).

    DQN with a `Categorical` head: it learns the probabilities of evenly spaced returns, 51 by
    default. Set `head.low` and `head.high` to cover the task's discounted returns.

    Paper: https://arxiv.org/abs/1707.06887
    """

    head: Head = Categorical()


class Rainbow(ValueAgent, name="rainbow"):
    """C51 with double, dueling, noisy layers, n-step and priorities (Hessel et al., 2018).

    All six extensions of DQN are on, with 3-step returns by default. The noisy layers do the
    exploring, so the action rule is greedy.

    Paper: https://arxiv.org/abs/1710.02298
    """

    head: Head = Categorical()
    double: bool = True
    dueling: bool = True
    noise: float | None = 0.5
    n_step: int = 3
    replay: Sampling = Prioritized(alpha=0.5)
    explore: ActionRule = AlwaysGreedy()


class MDQN(ValueAgent, name="mdqn"):
    """DQN with the Munchausen backup (Vieillard et al., 2020).

    The target is entropy-regularised, and the scaled log-probability of the action taken is added
    to its reward. `Munchausen` gives the formula.

    Paper: https://arxiv.org/abs/2007.14430
    """

    backup: Backup = Munchausen()


class MIQN(ValueAgent, name="miqn"):
    """IQN with the Munchausen backup (Vieillard et al., 2020).

    The backup's policy is a softmax of the mean quantiles. At each level, the target averages the
    next state's quantiles under that policy.

    Paper: https://arxiv.org/abs/2007.14430
    """

    head: Head = Implicit()
    backup: Backup = Munchausen()


class BTR(ValueAgent, name="btr"):
    """Munchausen IQN with dueling, noisy layers, n-step and priorities (Clark et al., 2025).

    Beyond The Rainbow explores by both its noise and an epsilon, which stops halfway through the
    run. Its presets for images add the paper's torso: `Impala` with spectral normalisation and
    adaptive max-pooling.

    Paper: https://arxiv.org/abs/2411.03820
    """

    head: Head = Implicit(score_samples=8, first_cosine=0, priority_from="error")
    backup: Backup = Munchausen(online=True)
    dueling: bool = True
    noise: float | None = 0.5
    shared_noise: bool = True
    n_step: int = 3
    replay: Sampling = Prioritized(alpha=0.2, eps=1e-6, beta=0.2, beta_steps=None)
    explore: ActionRule = EpsilonGreedy(
        schedule=Exponential(half_life_steps="3%", asymptotic=True), floor=0.01, stop_steps="50%"
    )


class R2D2(ValueAgent, name="r2d2"):
    """Recurrent Q-learning from prioritized sequences (Kapturowski et al., 2019).

    Double, dueling DQN with a `GRUMemory`, 5-step returns and rescaled values. A sequence starts
    from the RNN state that the actor had there, which a burn-in refreshes.

    Paper: https://openreview.net/forum?id=r1lyTjAqYX
    """

    gamma: float = 0.997
    head: Head = Scalar(kappa=None)
    double: bool = True
    dueling: bool = True
    n_step: int = 5
    replay: Sampling = Prioritized(alpha=0.9, beta=0.6, beta_steps=None)
    memory: Memory | None = GRUMemory()
    rescale_values: bool = True


class BootDQN(ValueAgent, name="bootdqn"):
    """Bootstrapped DQN with randomized priors (Osband et al., 2018).

    One member of a `Bootstrap` ensemble acts greedily for a whole episode. Where the members
    disagree, some are optimistic and go there. This finds rewards that random actions never reach.

    Paper: https://arxiv.org/abs/1806.03335
    """

    head: Head = Scalar(kappa=None)
    explore: ActionRule = AlwaysGreedy()
    ensemble: Ensemble | None = Bootstrap()
