"""Fine-tuning keeps what a network means when the units, the actions or the inputs change."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import bellmax
from bellmax import agents
from bellmax.agents import states, units
from bellmax.agents.alignment import Alignment
from bellmax.agents.normalization import REWARDS, unit_of
from bellmax.agents.transfer import transfer
from bellmax.envs.spaces import spec_of
from bellmax.networks import MLP
from bellmax.offline.importing.tables.features import fields
from bellmax.settings import flatten
from bellmax.spaces.columns import Column
from bellmax.spaces.spec import Spec
from bellmax.training import CompiledLoop, HostLoop
from tests import tasks
from tests.helpers import TINY, train

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive

TORSO = MLP(sizes=(5, 4))
SMALL = {k: v for k, v in TINY.items() if not k.startswith(("agent", "env"))}


def random_state(learner):
    """A state of random numbers, so that no mistake hides behind a zero."""
    rng, shapes = np.random.default_rng(0), jax.eval_shape(learner.init, jax.random.key(0))
    return jax.tree.map(lambda x: rng.uniform(-0.5, 1, x.shape).astype(x.dtype), shapes)


def moved(agent, old, new):
    """The learners and weights of a source on `old`, and of a run on `new` that starts from it."""
    before, after = (agent.build(spec, run_steps=1) for spec in (old, new))
    trained = random_state(before).weights
    result = transfer(random_state(after), states.to_plain(trained), Alignment(after, old))
    assert not result.fresh
    return (before, trained), (after, result.state.weights)


def scores(learner, weights, obs):
    def score(weights, obs):
        memory = learner.observe(weights, obs, learner.initial_memory(1))
        return learner.scores(weights, obs, memory=memory)[0]

    return np.asarray(jax.jit(score)(weights, learner.spec.pack(obs)[None]))


def table(actions, **labels):
    columns = [Column(name=name, labels=own, filler=None) for name, own in labels.items()]
    return Spec(
        fields=fields(columns),
        columns=tuple(columns),
        action_sizes=(len(actions),),
        action_labels=actions,
    )


@pytest.mark.parametrize(
    "agent",
    [
        agents.QRDQN(torso=TORSO, normalize=True, renormalize=True, dueling=True),
        pytest.param(agents.Rainbow(torso=TORSO), marks=exhaustive),
        pytest.param(agents.BootDQN(torso=TORSO, normalize=True), marks=exhaustive),
        pytest.param(agents.IQL(torso=TORSO), marks=exhaustive),
        pytest.param(agents.RecurrentPPO(normalize=True), marks=exhaustive),
    ],
    ids=lambda agent: agent.choice_name,
)
def test_actions_columns_and_categories_are_matched_by_label(agent):
    old = table(("call", "mail", "visit"), age=(), city=("oslo", "rome"), spend=())
    new = table(("mail", "visit", "call"), spend=(), age=(), city=("lima", "oslo", "rome"))
    before, after = moved(agent, old, new)
    for row in ({"age": 3, "city": "oslo", "spend": None}, {"age": 1, "city": "rome", "spend": 2}):
        assert_allclose(scores(*after, row), scores(*before, row)[[1, 2, 0]], 1e-4, 1e-5)


def test_a_new_action_starts_at_the_mean_and_a_new_key_has_no_effect():
    old = spec_of(spaces.Dict(b=spaces.Discrete(3)), spaces.Discrete(2, start=1))
    wider = spaces.Dict(a=spaces.Box(0, 9, (2,)), b=spaces.Discrete(5, start=-1))
    before, after = moved(agents.DQN(torso=TORSO), old, spec_of(wider, spaces.Discrete(3)))
    known = scores(*before, {"b": 2})
    assert_allclose(scores(*after, {"a": [4, 5], "b": 2}), [known.mean(), *known], 1e-5)


@exhaustive
@pytest.mark.parametrize("branching", [False, True])
def test_composite_actions_are_matched_by_their_values(branching):
    old, new = (spec_of(spaces.Discrete(2), spaces.MultiDiscrete(n)) for n in ([2, 3], [3, 4]))
    before, after = moved(agents.DQN(torso=TORSO, branching=branching), old, new)
    assert_allclose(scores(*after, 1).reshape(3, 4)[:2, :3].ravel(), scores(*before, 1), 1e-4)


def test_actions_with_other_labels_start_afresh():
    old, new = table(("call", "mail"), x=()), table(("up", "down"), x=())
    before, after = (agents.DQN(torso=TORSO).build(spec, run_steps=1) for spec in (old, new))
    trained = states.to_plain(random_state(before).weights)
    assert transfer(random_state(after), trained, Alignment(after, old)).fresh == ["actions"]


def pays(size=1000.0, best=0):
    """Two states, in which the better action is `best` and the other one."""
    moves = [[[(tasks.END, size * (a == best ^ state))] for a in (0, 1)] for state in (0, 1)]
    return tasks.Table(moves, starts=(0, 1))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return train(tmp_path_factory.mktemp("source") / "run", env=f"{__name__}:pays", steps=2_000)


def values(run):
    return bellmax.load(run).predict(np.arange(2)).q_values


@pytest.mark.parametrize(
    "change",
    [
        {"agent.normalize_returns": None},
        pytest.param({"agent.reward_scale": 0.01}, marks=exhaustive),
        pytest.param({"agent.normalize_returns": 7, "agent.reward_scale": 3}, marks=exhaustive),
    ],
)
def test_values_are_converted_to_another_scale(source, change, caplog):
    with HostLoop(bellmax.configure(start_from=source, settings=SMALL | change)) as loop:
        found = loop.learner.q_values(loop.state.weights, np.float32([[0], [1]]))
    assert_allclose(found, values(source), 1e-4, 1e-2)
    assert "carry over" not in caplog.text


@exhaustive
def test_a_critic_is_converted_and_its_actor_is_not():
    agent = agents.RecurrentAC(memory=None, dense_size=4)
    learner = agent.build(spec_of(spaces.Discrete(2), spaces.Discrete(2)), run_steps=1)
    weights = random_state(learner).weights
    scaled = weights._replace(params=units.scale_outputs(weights.params, 3))
    x = jnp.eye(2)
    assert_allclose(learner._read_value(scaled, x), 3 * learner._read_value(weights, x), 1e-5)
    assert_allclose(learner._read_policy(scaled, x), learner._read_policy(weights, x))


def test_far_smaller_rewards_are_learned_and_equal_ones_keep_their_statistics(source):
    settings = SMALL | {"steps": 3_000, "env.size": 0.01, "env.best": 1}
    settings |= {"batch_size": 64, "agent.optimizer.learning_rate": 0.03}
    run = bellmax.train(start_from=source, out="small", settings=settings, progress=False)
    assert_allclose(values(run), [[0, 0.01], [0.01, 0]], atol=1e-3)
    settings = SMALL | {"steps": 60}
    run = bellmax.train(start_from=source, out="same", settings=settings, progress=False)
    assert_allclose(values(run), values(source), atol=30)
    assert bellmax.load(run).weights.collection(REWARDS)["all"][-1] > 1_000  # Rewards covered.


@exhaustive
def test_the_compiled_loop_measures_the_unit_afresh():
    source = train("source", {"agent.normalize_returns": 100}, env=lambda: cartpole_times(1e5))
    settings = SMALL | {"loop": "compiled", "env": "CartPole-v1"}
    with CompiledLoop(bellmax.configure(start_from=source, settings=settings)) as loop:
        loop.advance(100)
        assert unit_of(loop.state.weights) < 1e-3 * unit_of(bellmax.load(source).weights)


def cartpole_times(factor):
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: factor * r)


@exhaustive
def test_offline_the_reward_scale_is_refitted_only_to_rewards_in_other_units():
    def logs(size, best):
        action = np.arange(200) % 2
        frame = {"x": np.arange(200) % 7, "a": action, "r": size * (action == best)}
        return bellmax.import_data(frame, out=f"logs-{size}", obs="x", action="a", reward="r")

    settings = {"updates": 600, "validation": 0, "agent.torso.sizes": 16}
    settings["agent.optimizer.learning_rate"] = 1e-2
    source = bellmax.train("dqn", data=logs(1000, 0), out="a", settings=settings, progress=False)
    similar = flatten(bellmax.configure(start_from=source, data=logs(500, 0)))
    assert similar["agent.reward_scale"] == source.settings["agent.reward_scale"]
    settings |= {"start_from": source, "data": logs(0.01, 1)}
    run = bellmax.train(out="b", settings=settings, progress=False)
    assert_allclose(bellmax.load(run).predict(np.float32([[3]])).q_values, [[0, 0.01]], atol=1e-3)
