"""Action branching, against the same network with every combination listed."""

import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import bellmax
from bellmax import agents
from bellmax.agents.branching import Branched
from bellmax.envs import DeviceEnv
from bellmax.networks import MLP
from bellmax.spaces.acting import uniform_actions
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Rollout, Transition
from tests.agents import exhaustive
from tests.agents.test_agents import random_batch

KEY, SIZES = jax.random.key(0), (2, 4, 3)
COMBINATIONS = list(itertools.product(*map(range, SIZES)))


def spec_with(sizes=SIZES, **options):
    starts, shape = (0,) * len(sizes), (len(sizes),)
    fields = (Field(shape=(3,)),)
    return Spec(
        fields=fields, action_sizes=sizes, action_starts=starts, action_shape=shape, **options
    )


class Dials(gymnasium.Env):
    """Each dial pays where it shows the cue. With `masked`, odd dials cannot show it."""

    observation_space = spaces.Discrete(5)

    def __init__(self, count: int = 8, masked: bool = False):
        self.action_space, self.masked = spaces.MultiDiscrete([5] * count), masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(5))
        self.legal = np.ones((len(self.action_space), 5), bool)
        self.legal[1::2, self.cue] = not self.masked
        return self.cue, {"action_mask": tuple(self.legal)} if self.masked else {}

    def step(self, action):
        assert self.legal[np.arange(len(action)), action].all(), "an illegal action was taken"
        return self.cue, float((action == self.cue).sum()), True, False, {}


class Switches(DeviceEnv):
    """Pays for the last of 30 switches, the one that a single float32 draw would never reach."""

    observation_space, action_space = spaces.Discrete(1), spaces.MultiBinary(30)

    def reset(self, key):
        return 0

    def step(self, state, action, key):
        return state, action[-1], True

    def observe(self, state):
        return state


def test_a_combination_is_worth_the_value_plus_the_advantage_in_each_dimension():
    rng, layout = np.random.default_rng(0), Branched(spec_with())
    value, parts = rng.normal(size=(1, 1, 5)), [rng.normal(size=(1, n, 5)) for n in SIZES]
    parts = [part - part.mean(axis=1, keepdims=True) for part in parts]
    outputs = jnp.array(value + np.concatenate(parts, axis=1))
    expected = [
        value[0, 0] + sum(p[0, i] for p, i in zip(parts, c, strict=True)) for c in COMBINATIONS
    ]
    assert_allclose(layout.joined(outputs)[0], expected, atol=1e-5)
    every = jnp.arange(len(COMBINATIONS))
    assert_allclose(layout.select(outputs.repeat(len(every), 0), every), expected, atol=1e-5)
    assert_array_equal(layout.split_actions(every), np.ravel(COMBINATIONS))
    assert_array_equal(layout.join_actions(layout.split_actions(every)), every)


def both_ways(agent, batch):
    """The metrics of one update. A masked task lists the combinations, and another does not."""
    found = []
    for masked in (False, True):
        learner = agent.build(spec_with(masked=masked), run_steps=100)

        def update(learner=learner):
            state = learner.init(KEY)
            noisy = jax.tree.map(
                lambda x: x + jax.random.normal(KEY, x.shape), state.weights.params
            )
            state = state._replace(weights=state.weights._replace(params=noisy))
            return learner.update(state, batch, KEY, 1).metrics

        found.append(jax.jit(update)())
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        exhaustive(agents.DeepMellow, {"backup": agents.Mellowmax(omega=0.5)}),
        (agents.MDQN, {"backup": agents.Munchausen(temperature=1, floor=-1e9)}),
        exhaustive(agents.CQL, {"head": agents.Quantile(num_quantiles=3), "double": True}),
    ],
)
def test_a_branching_update_equals_one_over_all_combinations(kind, parts):
    agent = kind(torso=MLP(sizes=[4]), branching=True, **parts)
    branched, listed = both_ways(agent, random_batch(spec_with()))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4), branched, listed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        agents.PQN(torso=MLP(sizes=[4]), branching=True, cut_traces=True, epochs=1, minibatches=1),
        exhaustive(agents.RecurrentAC(memory=None, dense_size=4, branching=True)),
    ],
    ids=["pqn", "recurrent_ac"],
)
def test_a_branching_rollout_update_equals_one_over_all_combinations(agent):
    batch = jax.tree.map(lambda x: x.reshape(3, 2, *x.shape[1:]), random_batch(spec_with()))
    ends = batch.discount == 0
    steps = Transition(batch.obs, batch.action, batch.reward, batch.next_obs, ends, ends & False)
    branched, listed = both_ways(agent, Rollout(steps))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4), branched, listed)


def test_random_actions_are_uniform_over_the_legal_combinations():
    mask = np.array([[1, 1, 0, 1, 1, 1, 1, 0, 1]], bool).repeat(1200, axis=0)
    actions = uniform_actions((np.arange(1200) + 0.5) / 1200, SIZES, mask)
    legal = [second != 0 and third != 1 for _, second, third in COMBINATIONS]
    assert_array_equal(np.bincount(actions), 100 * np.array(legal))


@pytest.mark.parametrize(("count", "branching"), [(2, False), (3, True), (10, True)])
def test_branching_is_the_default_for_many_combinations(count, branching):
    for agent in ("dqn", "pqn", "recurrent_ppo"):
        config = bellmax.configure(agent=agent, env=Dials, env_args={"count": count})
        assert config.agent.branching == branching


def test_too_many_actions_are_refused_where_they_must_be_listed():
    with pytest.raises(bellmax.UserError, match=r"--agent\.branching.*390,625"):
        agents.DQN().build(spec_with((5,) * 8), run_steps=1)
    with pytest.raises(bellmax.UserError, match=r"--agent\.branching.*390,625"):
        bellmax.train("dqn", Dials, settings={"agent.branching": False}, progress=False)
    with pytest.raises(bellmax.UserError, match="allow a value in each"):
        spec_with((5,) * 8).mask_checked(np.arange(40) < 35)
    with pytest.raises(bellmax.UserError, match="A data set can have at most 100,000"):
        bellmax.collect(env=Dials, steps=5, out="data", progress=False)
    with pytest.raises(bellmax.UserError, match="the limit is 2,147,483,647"):
        bellmax.configure(agent="dqn", env=Dials, env_args={"count": 14})


@pytest.mark.slow
def test_too_many_actions_to_list_with_masks_from_training_to_export():
    run = bellmax.train(
        agent="dqn",
        env=Dials,
        env_args={"masked": True},
        steps=3_000,
        warmup_steps=200,
        settings={"agent.torso.sizes": 32, "agent.optimizer.learning_rate": 0.01},
        out="run",
        progress=False,
    )
    assert run.summary["evaluation"]["mean_return"] == 4
    policy, legal = bellmax.load(run), np.ones((8, 5), bool)
    legal[7, :4] = False
    assert policy.scores(2).shape == (40,)
    action = policy.act(2, mask=tuple(legal))
    assert (action[::2].tolist(), action[7]) == ([2] * 4, 4)
    bellmax.export(run, out="exported")  # It compares the exported policy with the original.


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_compiled_loop_explores_every_action_dimension():
    settings = {"agent.torso.sizes": 4, "loop": "compiled", "epsilon": 1, "eval_episodes": 0}
    run = bellmax.train(agent="pqn", env=Switches, steps=1024, settings=settings, progress=False)
    returns = [record["return"] for record in run.metrics if "return" in record]
    assert_allclose(np.mean(returns), 0.5, atol=0.06)
