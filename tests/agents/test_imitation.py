"""The offline agents' updates, against plain versions of their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax

from bellmax import UserError, agents
from tests.agents.test_agents import build, outputs, random_batch
from tests.helpers import assert_descends

pytestmark = pytest.mark.slow

EACH = np.arange(6)


def stream(learner, state, params, obs):
    """The imitation layer's logits and value."""
    evaluate = learner.evaluate(state.weights._replace(params=params), obs)
    return learner.agent.imitation.outputs(learner, evaluate)


def test_bcq_backs_up_and_takes_only_actions_that_the_logs_often_take():
    part = agents.BatchConstrained(threshold=0.9)
    learner, state = build(agents.BCQ, imitation=part, optimizer=optax.sgd(1.0))
    b, online = random_batch(), state.weights.params
    online["imitation"] = jax.tree.map(lambda x: -4 * x, online["imitation"])

    def choice(obs):
        probs = np.array(jax.nn.softmax(stream(learner, state, online, obs)[0]))
        q = outputs(learner, online, obs)[..., 0]
        return np.where(probs > 0.9 * probs.max(1, keepdims=True), q, -np.inf).argmax(1)

    best = choice(b.next_obs)
    assert (best != outputs(learner, online, b.next_obs)[..., 0].argmax(1)).any()
    y = b.reward + b.discount * outputs(learner, state.target_params, b.next_obs)[EACH, best, 0]

    def loss(params):
        logits, _ = stream(learner, state, params, b.obs)
        errors = y - outputs(learner, params, b.obs)[EACH, b.action, 0]
        imitation = optax.softmax_cross_entropy_with_integer_labels(logits, b.action)
        return (rlax.huber_loss(errors) + imitation).mean() + 0.01 * jnp.square(logits).mean()

    assert_descends(learner, state, b, loss)
    assert (learner.scores(state.weights, b.next_obs).argmax(1) == best).all()


def test_iql_fits_an_expectile_and_an_advantage_weighted_policy():
    learner, state = build(agents.IQL, optimizer=optax.sgd(1.0))
    b, online = random_batch(), state.weights.params
    y = b.reward + b.discount * stream(learner, state, online, b.next_obs)[1]
    slow = outputs(learner, state.target_params, b.obs)[EACH, b.action, 0]
    logits, value = stream(learner, state, online, b.obs)
    weight = np.exp(3 * (slow - value)).clip(max=100)

    def loss(params):
        logits, value = stream(learner, state, params, b.obs)
        errors = y - outputs(learner, params, b.obs)[EACH, b.action, 0]
        expectile = jnp.abs(0.7 - (slow < value)) * (slow - value) ** 2
        clone = optax.softmax_cross_entropy_with_integer_labels(logits, b.action)
        return (errors**2 / 2 + expectile + weight * clone).mean()

    assert_descends(learner, state, b, loss)
    assert (learner.scores(state.weights, b.obs).argmax(1) == logits.argmax(1)).all()


def test_a_mean_beside_the_quantiles_chooses_the_action_and_has_a_squared_loss():
    head = agents.Quantile(num_quantiles=4, with_mean=True)
    learner, state = build(agents.QRDQN, head=head, optimizer=optax.sgd(1.0))
    b, levels = random_batch(), (np.arange(4) + 0.5) / 4
    slow = outputs(learner, state.target_params, b.next_obs)
    y = b.reward[:, None] + b.discount[:, None] * slow[EACH, slow[..., 4].argmax(1)]

    def loss(params):
        z = outputs(learner, params, b.obs)[EACH, b.action]
        quantiles = jax.vmap(rlax.quantile_regression_loss, (0, None, 0, None))
        return (quantiles(z[:, :4], levels, y[:, :4], 1.0) + (z[:, 4] - y[:, 4]) ** 2).mean()

    assert_descends(learner, state, b, loss)


def test_parts_that_cannot_go_together_are_refused():
    with pytest.raises(UserError, match="head=scalar"):
        agents.IQL(head=agents.Quantile())
    with pytest.raises(UserError, match="with_mean=false"):
        agents.QRDQN(head=agents.Quantile(with_mean=True), risk=agents.StaticCVaR(), n_step=1)
