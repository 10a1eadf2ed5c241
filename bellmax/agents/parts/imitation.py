"""Parts that keep a policy near the logged actions, with outputs of their own beside the values."""

import abc
from typing import TYPE_CHECKING, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.hooks import ExtraLoss, TrainingPass
from bellmax.agents.parts.heads import Evaluate, Target
from bellmax.agents.streams import Stream
from bellmax.agents.value_hooks import UpdateInputs, ValueHooks
from bellmax.losses.actions import hide_illegal, select
from bellmax.networks import MLP, Torso, layers
from bellmax.networks.network import Weights
from bellmax.networks.torsos import ModuleTorso
from bellmax.settings import Part, setting
from bellmax.spaces.steps import Batch

if TYPE_CHECKING:
    from bellmax.agents.value.learner import ValueLearner
    from bellmax.agents.value.policy import ValuePolicy

_LOGIT_DECAY = 0.01
_LARGEST_WEIGHT = 100.0


class _Layers(nn.Module):
    """A last hidden layer like the Q-network's, followed by the logits and the state value."""

    torso: Torso
    num_actions: int

    @nn.compact
    def __call__(self, features: Array) -> tuple[Array, Array]:
        torso = MLP() if isinstance(self.torso, ModuleTorso) else self.torso
        outputs = layers.dense(torso.dense(features, torso.sizes[-1:]), self.num_actions + 1)
        return outputs[:, :-1], outputs[:, -1]


class Imitation(ValueHooks, Part):
    """Layers on the torso's features that learn from the logged actions, and steer the policy.

    They give a logit for each action, and one value for the state. A subclass defines `loss` and
    `scores`.

    Attributes:
      has_own_target: whether `reward + discount * value(s')` replaces the agent's backup.
    """

    owner = "imitation"
    needs_action_list = changes_acting = True
    needs_whole_batch = False
    has_own_target: ClassVar[bool] = False

    @abc.abstractmethod
    def loss(self, logits: Array, value: Array, q: Array, batch: Batch) -> Array:
        """Computes each step's loss, [B], from the part's `logits` [B, A] and state `value` [B].

        `q` [B] is the target network's value of the logged action, without a gradient.
        """

    @abc.abstractmethod
    def scores(self, logits: Array, scores: Array) -> Array:
        """Returns the scores that the policy maximizes, [B, A], given the head's `scores`."""

    def allowed(self, logits: Array, mask: Array | None) -> Array | None:
        """Narrows `mask` to the actions that the backup may choose among, [B, A]."""
        return mask

    def own_key(self, key: Array) -> Array:
        return jax.random.fold_in(key, Stream.IMITATION)

    def init_variables(self, learner: Any, weights: Weights, key: Array) -> tuple[Any, Any]:
        features = learner.evaluate(learner.first_member(weights), learner.blank_obs()).features
        module = _Layers(learner.agent.torso, learner.spec.num_actions)
        return module.init(key, features)["params"], None

    def outputs(self, learner: "ValuePolicy", evaluate: Evaluate) -> Any:
        """Returns the logits, [B, A], and the state value, [B]."""
        module = _Layers(learner.agent.torso, learner.spec.num_actions)
        return module.apply({"params": self.own_params(evaluate.weights)}, evaluate.features)

    def prepare_batch(self, learner: "ValueLearner", inputs: UpdateInputs, key: Array) -> Batch:
        batch = inputs.batch
        logits, _ = self.outputs(learner, learner.evaluate(inputs.online, batch.next_obs))
        return batch._replace(next_mask=self.allowed(logits, batch.next_mask))

    def replace_target(
        self, learner: "ValueLearner", online: Weights, batch: Batch
    ) -> Target | None:
        if not self.has_own_target:
            return None
        _, value = self.outputs(learner, learner.evaluate(online, batch.next_obs))
        return Target(value[:, None, None], jnp.ones((len(value), 1)), batch.reward, batch.discount)

    def extra_loss(self, learner: "ValueLearner", current: TrainingPass, key: Array) -> ExtraLoss:
        head, batch = learner.agent.head, current.batch
        slow = learner.evaluate(current.target_weights, current.inputs)
        q = select(head.mean(slow(head.levels("score", len(batch.action), None))), batch.action)
        logits, value = self.outputs(learner, learner.evaluate(current.weights, current.inputs))
        loss = batch.mean(self.loss(logits, value, jax.lax.stop_gradient(q), batch))
        return ExtraLoss(loss, {"imitation_loss": loss})

    def policy_scores(self, learner: "ValuePolicy", evaluate: Evaluate, scores: Array) -> Array:
        return self.scores(self.outputs(learner, evaluate)[0], scores)


class BatchConstrained(Imitation, name="bcq"):
    """Considers only the actions that the logs often take in a state (Fujimoto et al., 2019).

    The logits are fitted to the logged actions. Acting and the backup choose among those whose
    probability is over `threshold` times the highest one (https://arxiv.org/abs/1910.01708).
    """

    threshold: float = setting(
        0.3,
        "BCQ's threshold on an action's probability, relative to the likeliest action's.",
        above=0,
        below=1,
    )

    def loss(self, logits: Array, value: Array, q: Array, batch: Batch) -> Array:
        # On logits, CQL's term is the cross-entropy. Without the mask, every logit is trained.
        cross_entropy = losses.cql_penalty(logits, batch.action)
        return cross_entropy + _LOGIT_DECAY * jnp.square(logits).mean(axis=-1)

    def allowed(self, logits: Array, mask: Array | None) -> Array:
        legal = hide_illegal(logits, mask)
        return legal - legal.max(axis=-1, keepdims=True) > jnp.log(self.threshold)

    def scores(self, logits: Array, scores: Array) -> Array:
        # The others follow in the order of their probabilities, in case a mask leaves nothing else.
        lowest = scores.min(axis=-1, keepdims=True)
        behind = (1 + jnp.abs(lowest)) * (logits - logits.max(axis=-1, keepdims=True))
        return jnp.where(self.allowed(logits, None), scores, lowest + behind)


class InSample(Imitation, name="iql"):
    """Learns from the logged actions alone, and never values another (Kostrikov et al., 2022).

    With `u = Q(s, a) - V(s)`, V is an upper expectile of Q: its loss is
    `|expectile - [u < 0]| u^2`. Q's target is `r + gamma V(s')`. The policy is a softmax that is
    fitted to the logged actions with the weights `min(exp(beta u), 100)`
    (https://arxiv.org/abs/2110.06169).
    """

    has_own_target = True

    expectile: float = setting(
        0.7,
        "IQL's expectile. 0.5 fits V to the mean of Q, and values near 1 to its maximum.",
        above=0,
        below=1,
    )
    beta: float = setting(
        3.0,
        "The inverse temperature of the advantage weights. 0 gives behaviour cloning.",
        at_least=0,
    )

    def loss(self, logits: Array, value: Array, q: Array, batch: Batch) -> Array:
        advantage = q - value
        side = jnp.where(advantage < 0, 1 - self.expectile, self.expectile)
        exponent = jnp.minimum(self.beta * advantage, jnp.log(_LARGEST_WEIGHT))
        weight = jax.lax.stop_gradient(jnp.exp(exponent))
        log_prob = select(jax.nn.log_softmax(logits), batch.action)
        return side * jnp.square(advantage) - weight * log_prob

    def scores(self, logits: Array, scores: Array) -> Array:
        return jax.nn.log_softmax(logits)
