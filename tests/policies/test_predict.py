"""Compares `predict` with row-by-row `act`, and with networks whose answers are known."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.testing import assert_allclose, assert_array_equal

from bellmax import Policy, UserError, agents
from bellmax.datasets import Bridge
from bellmax.envs.spaces import spec_of
from bellmax.networks import MLP
from bellmax.policies.logged import predict_at
from bellmax.spaces.columns import Column
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from tests.helpers import vector_spec

BOX, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (16, 16), np.uint8)
PAIR = spaces.Tuple((spaces.Discrete(5), spaces.Discrete(5)))
NAMED = spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Box(-1, 1, (2,)))
TABLE = Spec(
    fields=(
        Field(shape=(1,), gaps=True),
        Field(shape=(1,)),
        Field(kind="category", shape=(2,), starts=(0, 0), sizes=(3, 2)),
    ),
    columns=(
        Column(name="age"),
        Column(name="paid", filler=0.25),
        Column(name="land", labels=("DE", "NA", None)),
        Column(name="shop", labels=("7", "x")),
    ),
    action_sizes=(4,),
    action_labels=("call", "hold", "mail", "text"),
)


class Echo(agents.Learner):
    """Its scores are the packed observation, so a test sees what the network was given."""

    init = update = act = None
    agent = types.SimpleNamespace(choice_name="echo")

    def __init__(self, spec):
        size = spec.obs_shape[0] if len(spec.obs_shape) == 1 else np.prod(spec.obs_shape)
        self.spec, self.sizes = dataclasses.replace(spec, action_sizes=(int(size),)), []

    def scores(self, weights, obs, *, memory=None):
        self.sizes.append(len(obs))
        return jnp.nan_to_num(obs.reshape(len(obs), -1).astype(float), nan=-9)


class Summer(Echo):
    """Remembers the sum and the number of its observations, in a tuple of two types."""

    def initial_memory(self, num_envs):
        return jnp.zeros((num_envs, 3)), jnp.zeros(num_envs, jnp.int32)

    def observe(self, weights, obs, memory):
        return memory[0] + obs, memory[1] + 1

    def scores(self, weights, obs, *, memory=None):
        return memory[0]

    def q_values(self, weights, obs, *, memory=None):
        return memory[0] / memory[1][:, None]


def echo(space, **options):
    spec = space if isinstance(space, Spec) else spec_of(space, spaces.Discrete(2))
    return Policy(Echo(spec), None, **options)


def fresh(agent, spec):
    learner = agent(torso=MLP(sizes=[8])).build(spec, run_steps=1)
    return Policy(learner, jax.jit(learner.init)(jax.random.key(0)).weights)


@pytest.mark.slow
def test_predict_equals_row_by_row_calls_over_several_chunks():
    spec = spec_of(BOX, spaces.MultiDiscrete([2, 3], start=[1, -1]))
    policy, rng, levels = fresh(agents.QRDQN, spec), np.random.default_rng(0), [0.1, 0.5, 0.8]
    obs = rng.normal(size=(520, 3))
    mask = (rng.random((520, 6)) < 0.5) | np.eye(6, dtype=bool)[rng.integers(6, size=520)]
    found = policy.predict(obs, mask=mask, levels=levels)
    twin = Policy(policy.learner, policy.weights)  # With the same seed, ties break the same way.
    assert_array_equal(found.actions, list(map(twin.act, obs, mask)))
    assert_array_equal(found.actions, np.array(policy.actions)[found.indices])
    assert_allclose(found.scores, list(map(policy.scores, obs)), atol=1e-5)
    assert_allclose(found.q_values, list(map(policy.q_values, obs)), atol=1e-5)
    assert_allclose(found.quantiles, [policy.quantiles(row, levels) for row in obs], atol=1e-5)
    assert found.memory is None and policy.predict(obs[:8]).quantiles is None

    none = policy.predict([], mask=[], levels=levels)
    shapes = [x.shape for x in (none.actions, none.indices, none.q_values, none.quantiles)]
    assert shapes == [(0, 2), (0,), (0, 6), (0, 3, 6)]


def test_outputs_that_an_agent_lacks_are_none():
    found = echo(BOX).predict([[0, 1, 0]], levels=[0.5])
    assert (found.actions.tolist(), found.q_values, found.quantiles) == ([1], None, None)


def test_ties_break_as_in_act_and_epsilon_obeys_the_mask():
    obs, one_by_one = np.tile([1.0, 0, 1], (600, 1)), echo(BOX, seed=3)
    assert_array_equal(echo(BOX, seed=3).predict(obs).actions, list(map(one_by_one.act, obs)))
    explore = functools.partial(echo(BOX).predict, obs, mask=[[1, 1, 0]] * 600, epsilon=0.5)
    assert_allclose(np.bincount(explore().actions) / 600, [0.75, 0.25], atol=0.06)
    assert_array_equal(explore(seed=1).actions, explore(seed=1).actions)
    assert (explore().actions != explore().actions).any()


def test_few_batch_sizes_are_compiled():
    policy = echo(BOX)
    for size in [*range(70), 511, 513, 2000]:
        assert len(policy.predict(np.zeros((size, 3))).actions) == size
    assert set(policy.learner.sizes) == {1, 8, 64, 512}


def test_predict_passes_the_memory_on_and_leaves_the_memory_of_act_unchanged():
    policy, obs = Policy(Summer(vector_spec()), None), np.float32([[1, 2, 3], [6, 5, 4]])
    policy.reset()
    policy.act([100, 0, 0])
    first = policy.predict(obs, memory=None)
    second = policy.predict(3 * obs, memory=first.memory)
    assert_array_equal(second.scores, 4 * obs)
    assert_array_equal(second.q_values, 2 * obs)
    third = policy.predict(obs, memory=policy.forget(second.memory, [True, False]))
    assert third.memory.tolist() == [[1, 2, 3, 1], [30, 25, 20, 3]]
    assert policy.q_values([0, 2, 0]).tolist() == [50, 1, 0]
    with pytest.raises(UserError, match=r"memory must have the shape \[1, 4\]"):
        policy.predict(obs[:1], memory=first.memory)
    with pytest.raises(UserError, match="memory holds NaN"):
        policy.predict(obs, memory=np.nan * first.memory)


def test_a_policy_with_a_memory_needs_reset_before_act_and_memory_in_predict():
    policy, obs = Policy(Summer(vector_spec()), None), [1, 2, 3]
    assert policy.q_values(obs).tolist() == obs  # The values at the start of an episode.
    with pytest.raises(UserError, match=r"Call policy\.reset\(\) before each episode"):
        policy.act(obs)
    for _ in range(2):
        policy.reset()
        assert policy.act(obs) == 2
        assert policy.scores(obs).tolist() == [2, 4, 6]
    with pytest.raises(UserError, match="needs memory="):
        policy.predict([obs])
    assert policy.predict([obs], memory=None).scores.tolist() == [obs]


def test_a_policy_without_a_memory_accepts_reset_and_memory_none():
    policy = echo(BOX)
    policy.reset()
    assert policy.predict([[0, 1, 0]], memory=None).memory is None


@pytest.mark.parametrize("learner", [Echo, Summer])
def test_logged_rows_in_any_order_are_seen_with_the_memory_of_their_episode(learner):
    starts, obs = [0, 1, 6, 9], np.random.default_rng(0).random((12, 3), np.float32)
    episodes = types.SimpleNamespace(
        index={"start": np.array(starts[::-1])},
        arrays={"reward": np.zeros(12)},
        obs=obs.__getitem__,
        mask=lambda rows: None,
    )
    policy, rows = Policy(learner(vector_spec()), None), np.array([10, 4, 0, 2, 4, 9])
    bridge = Bridge(policy.learner.spec, policy.learner.spec, "the logs")
    found = predict_at(policy, episodes, rows, bridge, ["scores", "quantiles"])
    sums = np.concatenate([episode.cumsum(axis=0) for episode in np.split(obs, starts[1:])])
    assert_allclose(found["scores"], (sums if learner is Summer else obs)[rows], rtol=1e-6)
    assert found["quantiles"] is None


SPACES = [
    BOX,
    spaces.Box(-1, 1, (1,)),
    spaces.Box(-1, 1, ()),
    spaces.Box(-1, 1, (2, 2)),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([2, 3], start=[5, -1]),
    spaces.MultiBinary(2),
    IMAGE,
    PAIR,
    NAMED,
    spaces.Tuple((spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (2,)))),
    spaces.Tuple((PAIR, NAMED)),
    spaces.Dict(image=IMAGE, rest=spaces.Tuple((BOX, spaces.Discrete(3)))),
]


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
def test_lists_and_vector_batches_are_read_and_one_observation_is_refused(space):
    policy = echo(space)
    space.seed(0)
    for size in range(5):  # Among them the sizes of the observations' own axes.
        rows = [space.sample() for _ in range(size)]
        packed = [policy.learner.spec.pack(row).ravel() for row in rows]
        expected = np.reshape(packed, (size, len(policy.actions)))
        batch = create_empty_array(space, size)
        for form in (rows, iter(rows), concatenate(space, rows, batch) if size else batch):
            assert_array_equal(policy.predict(form).scores, expected)
    with pytest.raises(UserError, match=r"predict\(\[obs\]\), or use `act`"):
        policy.predict(space.sample())


@pytest.mark.parametrize("frame", [pd.DataFrame, pa.table])
def test_a_frame_fills_a_box_in_order_and_a_dict_by_name(frame):
    columns = {"z": [1, 2], "y": [0.5, 0.25], "x": [True, False]}
    assert echo(BOX).predict(frame(columns)).scores.tolist() == [[1, 0.5, 1], [2, 0.25, 0]]
    columns = {"id": ["p", "q"], "b": [[4, 5], [6, 7]], "a": [3, 1]}
    assert echo(NAMED).predict(frame(columns)).scores.tolist() == [[2, 4, 5], [0, 6, 7]]
    assert echo(BOX).predict(frame({name: [] for name in "xyz"})).scores.shape == (0, 3)


@pytest.mark.parametrize(
    ("space", "obs", "options", "message"),
    [
        (BOX, np.zeros((3, 5)), {}, r"shape \[3, 5\]. Give \[B, 3\]"),
        (BOX, [0.0] * 6, {}, r"Give \[B, 3\]"),
        (spaces.Box(-1, 1, (1,)), [0.0, 1.0], {}, r"Give \[B, 1\]"),
        (BOX, [[0, 0, 0]] * 700 + [[0, 0]], {}, "Row 700 is not a valid observation"),
        (BOX, [[0, 0, 0], [0, "x", 0]], {}, "Row 1 "),
        (BOX, [[0, 0, 0], [0, None, 0]], {}, "Row 1 .*holds NaN"),
        (BOX, np.pad([[0, 1e300, 0]], [(600, 5), (0, 0)]), {}, "Row 600 .*holds NaN or infinity"),
        (BOX, pd.DataFrame(np.zeros((2, 4))), {}, "takes 3 unnamed numbers"),
        (BOX, pd.DataFrame({"a": [1, 2], "b": [1, 2], "c": ["1", "x"]}), {}, "Row 1 .*column c"),
        (BOX, {"x": [0]}, {}, "have no names"),
        (BOX, "logs.csv", {}, "not text"),
        (spaces.Discrete(3), [0, 1, 3], {}, "Row 2 "),
        (spaces.Discrete(3), np.array([0, -1]), {}, "Row 1 .*-1 is outside"),
        (PAIR, ((0, 1), (2, 3)), {}, "Put whole observations in a list"),
        (PAIR, [np.array([0, 1]), np.array([2, 3])], {}, "list of tuples"),
        (PAIR, [np.arange(4), np.arange(4)], {}, "tuple of arrays"),
        (PAIR, np.zeros((2, 4), int), {}, "Row 0 has 4 parts"),
        (PAIR, (np.arange(4),) * 3, {}, "read as 2 batched arrays"),
        (PAIR, [3, 4], {}, "use `act`"),
        (NAMED, {"a": [1, 2]}, {}, r"\[B, 2\] at b"),
        (NAMED, {"a": [1, 2], "b": np.zeros((3, 2))}, {}, "same length"),
        (NAMED, [{"a": 1, "b": [0, 0]}, {"a": 1}], {}, "Row 1 .*lacks 'b'"),
        (NAMED, {"a": [1, 1.5], "b": np.zeros((2, 2))}, {}, "Row 1 .*fraction.* at a"),
        (NAMED, {"a": [1, 2], "b": [[0, 0], [np.inf, 0]]}, {}, "Row 1 .*infinity at b"),
        (BOX, np.zeros((2, 3), "datetime64[D]"), {}, "Row 0 .*expected numbers"),
        (BOX, np.zeros((2, 3)), {"mask": [[1, 0, 0], [1, 0]]}, "Row 1 of the mask .*3 flags"),
        (BOX, np.zeros((2, 3)), {"mask": [1, 1, 1]}, r"mask must have the shape \[2, 3\]"),
        (BOX, np.zeros((2, 3)), {"mask": [[1, 0, 0], [0, 0, 0]]}, "Row 1 of the mask"),
        (BOX, np.zeros((2, 3)), {"memory": np.zeros((2, 1))}, "has no memory"),
        (BOX, np.zeros((2, 3)), {"epsilon": 10}, "from 0 to 1"),
        (BOX, np.zeros((2, 3)), {"levels": [50]}, "from 0 to 1"),
        (TABLE, {"age": 1, "paid": 1, "land": "DE", "shop": 7}, {}, "use `act`"),
        (TABLE, pd.Series({"age": 1, "paid": 1, "land": "DE", "shop": 7}), {}, "use `act`"),
        (TABLE, [1, 1, "DE", 7], {}, "use `act`"),
        (TABLE, "logs.csv", {}, "not text"),
        (TABLE, {"age": [1], "paid": [1]}, {}, "lacks land, shop"),
        (TABLE, {"age": [1], "paid": [1], "land": "DE", "shop": [7]}, {}, "land must be a list"),
        (TABLE, {"age": [1], "paid": [1, 2], "land": ["DE"], "shop": [7]}, {}, "same length"),
        (TABLE, {"age": [1], "AGE": [1], "paid": [1], "land": ["DE"], "shop": [7]}, {}, "several"),
        (TABLE, [[1, 1, "DE", 7], ["old", 1, "DE", 7]], {}, "Row 1: age must be a number"),
        (TABLE, [[1, 1, "DE", 7], [1, np.inf, "DE", 7]], {}, "Row 1: paid is infinite"),
        (TABLE, [[1, 1, "DE", 7], {"age": 1}], {}, "Row 1 .*lacks paid"),
    ],
)
def test_an_error_names_the_row_or_the_fix(space, obs, options, message):
    with pytest.raises(UserError, match=message):
        echo(space).predict(obs, **options)


COLUMNS = {
    " Shop": [7, None, 7, 7],
    "id": ["p", "q", "r", "s"],
    "AGE": [0.5, None, 70.0, -3.0],
    "Land": ["NA", None, "FR", " DE"],
    "Paid": ["yes", "n/a", "2.5", None],
}
PACKED = [[0.5, 1, 1, 0], [-9, 0.25, 2, -1], [70, 2.5, -1, 0], [-3, 0.25, 0, 0]]


def as_rows(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def polars_like(columns):
    class Series(list):
        name = None

    series = [Series(values) for values in columns.values()]
    for name, values in zip(columns, series, strict=True):
        values.name = name
    return types.SimpleNamespace(get_columns=lambda: series)


@pytest.mark.parametrize(
    "form",
    [
        dict,
        as_rows,
        pa.table,
        pa.record_batch,
        polars_like,
        lambda columns: pd.DataFrame(columns, index=[9, 3, 3, 0]).convert_dtypes(),
        lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
        lambda columns: pd.DataFrame(columns, dtype=object).astype({"Land": "category"}),
        lambda columns: pd.DataFrame(columns, dtype=object).to_records(),
        lambda columns: np.array([columns[x] for x in ("AGE", "Paid", "Land", " Shop")], object).T,
    ],
)
def test_predict_reads_any_form_of_table_as_act_does_and_warns_once_per_column(form):
    policy = echo(TABLE)
    with pytest.warns(UserWarning) as caught:
        found = policy.predict(form(COLUMNS))
    assert found.scores.tolist() == PACKED
    assert found.actions.tolist()[1:] == ["mail", "call", "hold"]
    assert [str(warning.message).split()[0] for warning in caught] == ["paid", "land", "shop"]
    assert "in 2 row(s)" in str(caught[0].message) and "'FR'" in str(caught[1].message)
    with pytest.warns(UserWarning):
        assert [policy.scores(row).tolist() for row in as_rows(COLUMNS)] == PACKED


@pytest.mark.parametrize("empty", [[], pd.DataFrame(COLUMNS)[:0], pa.table(COLUMNS)[:0]])
def test_an_empty_table_gives_an_empty_prediction(empty):
    found = echo(TABLE).predict(empty)
    assert (found.actions.shape, found.scores.shape) == ((0,), (0, 4))


def test_an_image_that_bytes_cannot_hold_is_refused():
    field = Field(kind="image", shape=(4, 4), dtype="uint8", scale=255.0)
    spec, image = Spec(fields=(field,), action_sizes=(2,)), np.arange(16).reshape(4, 4)
    learner = agents.DQN(torso=MLP(sizes=[2])).build(spec, run_steps=1)
    policy = Policy(learner, jax.jit(learner.init)(jax.random.key(0)).weights)
    assert_allclose(policy.scores(image), policy.scores(image.astype(np.uint8)))
    for wrong in (image / 255, image + 0.25, image + 256, -image):
        with pytest.raises(UserError, match="from 0 to 255"):
            policy.act(wrong)
        with pytest.raises(UserError, match=r"Row 1 .*from 0 to 255"):
            policy.predict(np.stack([image, wrong]))
