"""The parts that are written against the public API: HL-Gauss, FQF, RND and resets."""

import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bellmax
from bellmax import agents, networks
from bellmax.replay import Transition
from tests.helpers import ROOT, vector_spec

KEY = jax.random.key(0)
TORSO = networks.MLP(sizes=(8, 8))


def filled_replay(learner, steps=12):
    """One episode in which step t has the observation (t, t, t) and the reward 1."""
    replay = learner.make_replay()
    for t in range(steps):
        obs, ends = np.full((1, 3), t, np.float32), np.array([t == steps - 1])
        replay.add(Transition(obs, np.array([t % 2]), np.ones(1), obs + 1, ends, np.zeros(1, bool)))
    return replay


@pytest.mark.parametrize("name", ["hl_gauss", "fqf", "rnd", "resets"])
def test_each_extension_is_short_and_imports_only_public_names(name):
    text = (ROOT / f"bellmax/agents/extensions/{name}.py").read_text(encoding="utf-8")
    assert len(text.splitlines()) < 80
    for node in ast.parse(text).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("bellmax."):
            package = getattr(bellmax, node.module.removeprefix("bellmax."))
            assert {alias.name for alias in node.names} <= set(package.__all__)


def test_hl_gauss_labels_are_the_bins_of_a_truncated_normal_around_the_scalar_target():
    head = agents.HLGauss(num_atoms=11, low=-5, high=5)
    logits = jnp.log(jax.nn.one_hot(jnp.array([[7, 2], [7, 2]]), 11) + 1e-30)  # Values 2 and -3.
    policy = jnp.array([[1.0, 0], [1, 0]])
    target = agents.Target(logits, policy, jnp.array([0.3, 100]), jnp.array([0.5, 0.5]))
    for found, center in zip(head.probabilities(target), [1.3, 5], strict=True):
        normal = stats.truncnorm((-5.5 - center) / 0.75, (5.5 - center) / 0.75, center, 0.75)
        assert_allclose(found, np.diff(normal.cdf(np.arange(-5.5, 6))), atol=1e-6)
    assert_allclose(head.loss(jnp.zeros((2, 11)), target, None)[1], [1.3, 101], rtol=1e-5)


def test_hl_gauss_refuses_a_risk_measure():
    with pytest.raises(bellmax.UserError, match="hl_gauss head has none"):
        agents.DQN(head=agents.HLGauss(), risk=agents.CVaR())


def test_a_categorical_head_on_a_preset_for_dqn_gets_atoms_that_cover_the_returns():
    config = bellmax.configure(agent="dqn", env="CartPole-v1", **{"agent.head": "hl_gauss"})
    head = config.agent.head
    assert (head.low, head.high) == (0, 200)


def test_fqf_descends_the_wasserstein_error_of_its_staircase():
    class Cubic:
        """A network whose quantile function is tau^3."""

        features, layout, obs = jnp.ones((1, 1)), None, None

        def __init__(self, weights):
            self.weights = weights

        def __call__(self, levels):
            return levels[:, None] ** 3

    class Learner:
        layout = type("Layout", (), {"select": staticmethod(lambda outputs, _: outputs[:, 0])})

        def evaluate(self, weights, inputs):
            return Cubic(weights)

    head = agents.Fractions(prediction_samples=4, rate=1, entropy=0)
    batch = bellmax.replay.Batch(None, None, None, None, None)

    def weights_of(bias):
        return agents.Weights({"fractions": {"kernel": jnp.zeros((1, 4)), "bias": bias}}, None)

    def surrogate(bias):
        current = agents.TrainingPass(weights_of(bias), None, batch, None)
        return head.extra_loss(Learner(), current, KEY).loss

    def wasserstein_error(bias):
        edges = jnp.append(0, jax.nn.softmax(bias).cumsum())
        middles = (edges[1:] + edges[:-1]) / 2
        return (edges[1:] ** 4 + edges[:-1] ** 4 - 2 * middles**4).sum() / 4

    bias = jnp.array([0.5, -0.2, 0.1, -1.0])
    assert_allclose(jax.grad(surrogate)(bias), jax.grad(wasserstein_error)(bias), atol=1e-6)
    widths = np.asarray(jax.nn.softmax(bias))
    expected = widths @ (widths.cumsum() - widths / 2) ** 3
    assert_allclose(
        head.scores(Cubic(weights_of(bias)), None, agents.Neutral()), [[expected]], 1e-5
    )


class ObservationBonus(agents.Bonus):
    def reward_bonus(self, learner, weights, obs):
        return obs[:, 0]


class ReportingLearner(agents.ValueLearner):
    def loss(self, weights, batch, target, outputs, levels):
        losses, _, metrics = super().loss(weights, batch, target, outputs, levels)
        return losses, batch.reward, metrics


def test_a_bonus_joins_each_step_of_an_n_step_return_except_a_terminal_one():
    agent = agents.DQN(torso=TORSO, n_step=3, gamma=0.5, novelty=ObservationBonus())
    learner = ReportingLearner(agent, vector_spec())
    batch = filled_replay(learner).get(np.array([0, 9, 11]))
    rewards = jax.jit(learner.update)(learner.init(KEY), batch, KEY, 1).errors
    assert_allclose(rewards, [2 + 3 / 2 + 4 / 4, 11 + 12 / 2 + 1 / 4, 1])


@pytest.mark.slow
def test_rnd_pays_more_for_an_observation_that_it_has_not_trained_on():
    learner = agents.DQN(torso=TORSO, novelty=agents.RND()).build(vector_spec(), run_steps=300)
    batch = filled_replay(learner).get(np.arange(3))

    def update(steps, state):
        return learner.update(state, batch, KEY, steps).state

    weights = jax.lax.fori_loop(0, 300, update, learner.init(KEY)).weights
    seen, unseen = learner.reward_bonus(weights, jnp.array([[2.0, 2, 2], [2, -2, 0]]))
    assert unseen > 100 * seen


@pytest.mark.slow
def test_a_reset_replaces_the_last_layers_and_mixes_the_torso_once_per_period():
    resets = agents.PeriodicReset(period_steps=10, stop_steps=25, keep=0.75)
    frozen = agents.Adam(learning_rate=1e-30)
    agent = agents.DQN(torso=TORSO, extension=resets, optimizer=frozen)
    learner = agent.build(vector_spec(), run_steps=100)
    batch, state = filled_replay(learner).get(np.arange(3)), learner.init(jax.random.key(1))
    update, changed_at = jax.jit(learner.update), []
    for steps in (4, 12, 16, 20, 32):
        before = state.weights.params
        state = update(state, batch, KEY, steps).state
        if not np.allclose(before["Dense_0"]["kernel"], state.weights.params["Dense_0"]["kernel"]):
            changed_at.append(steps)
            fresh, after = learner.init(resets.own_key(KEY)).weights.params, state.weights.params
            mixed = 0.75 * before["Dense_0"]["kernel"] + 0.25 * fresh["Dense_0"]["kernel"]
            assert_allclose(after["Dense_0"]["kernel"], mixed, atol=1e-6)
            for name in ("Dense_1", "actions"):
                assert_allclose(after[name]["kernel"], fresh[name]["kernel"], atol=1e-6)
            assert not any(leaf.any() for leaf in jax.tree.leaves(state.optimizer))
    assert changed_at == [12, 20]


def test_the_manuals_extension_trains_its_own_parameters():
    page = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
    names = {"agents": agents, "jnp": jnp, "__name__": "example"}
    exec(re.search(r"class PredictReward.*?(?=```)", page, re.S)[0], names)
    learner = agents.DQN(torso=TORSO, extension=names["PredictReward"]()).bind(vector_spec())
    batch = filled_replay(learner).get(np.arange(3))
    result = jax.jit(learner.update)(learner.init(KEY), batch, KEY, 1)
    assert result.metrics["reward_loss"] == 1
    assert result.state.weights.params["PredictReward"]["kernel"].any()


@pytest.mark.parametrize(
    ("hook", "returned"),
    [
        ("init_variables", {"a": 1, "b": 2}),
        ("extra_loss", 1.0),
        ("extra_loss", agents.ExtraLoss(np.ones(3))),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_named(hook, returned):
    part = type("Faulty", (agents.Extension,), {hook: lambda *_: returned})()
    learner = agents.DQN(torso=TORSO, extension=part).bind(vector_spec())
    batch = filled_replay(learner).get(np.arange(3))
    with pytest.raises(bellmax.UserError, match=f"Faulty.{hook} must return"):
        jax.eval_shape(lambda: learner.update(learner.init(KEY), batch, KEY, 1))
