import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import bellmax
from bellmax import envs
from bellmax.envs.spaces import spec_of
from tests.envs.scripted import TWO, Scripted, first_seen, scripted
from tests.helpers import train

THREE, DIALS = spaces.Discrete(3), spaces.MultiDiscrete([3, 4])
OPEN = [True, False, True]
PARTS = (np.int8([1, 0, 1]), np.int8([0, 1, 1, 0]))
JOINT = [bool(a and b) for a, b in itertools.product(*PARTS)]


def in_observation(key):
    space = spaces.Dict({"state": TWO, key: spaces.MultiBinary(3)})
    return scripted(space, THREE, obs={"state": 0, key: np.int8(OPEN)})


@pytest.mark.parametrize(
    "factory",
    [
        scripted(TWO, THREE, info={"action_mask": np.int8(OPEN)}),
        scripted(TWO, THREE, info={"action_masks": [1.0, 0.0, 1.0]}),
        scripted(TWO, THREE, action_masks=lambda: OPEN),
        scripted(TWO, THREE, action_mask=np.array([OPEN])),
        lambda: gymnasium.wrappers.TimeLimit(Scripted(TWO, THREE, action_masks=lambda: OPEN), 2),
        in_observation("action_mask"),
    ],
)
def test_masks_are_found_in_info_methods_and_observations(factory):
    assert first_seen(factory)[1] == OPEN
    assert first_seen(factory, masks=False)[1] is None


def test_mask_method_is_called_after_every_step():
    class Turns(Scripted):
        def action_masks(self):
            return np.arange(3) == self.time

    with envs.make(lambda: Turns(TWO, THREE)) as group:
        steps = [group.step(group.mask.argmax(axis=1)) for _ in range(5)]
    assert [step.action[0] for step in steps] == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    "factory", [in_observation("mask"), scripted(TWO, THREE, info={"mask": OPEN})]
)
def test_a_mask_under_another_name_can_be_named(factory):
    assert first_seen(factory)[1] is None
    assert first_seen(factory, masks="mask")[1] == OPEN
    with pytest.raises(bellmax.UserError, match="has no 'maks'"):
        first_seen(factory, masks="maks")


@pytest.mark.parametrize("actions", [DIALS, spaces.Tuple([THREE, spaces.Discrete(4)])], ids=str)
@pytest.mark.parametrize(
    "mask", [PARTS, [part.tolist() for part in PARTS], np.concatenate(PARTS), np.array(JOINT)]
)
def test_each_form_of_a_multidiscrete_mask_allows_the_same_actions(actions, mask):
    assert first_seen(scripted(TWO, actions, info={"action_mask": mask}))[1] == JOINT


@pytest.mark.parametrize(
    ("actions", "mask"),
    [
        (spaces.MultiDiscrete([3, 4], start=[-1, 5]), PARTS),
        (spaces.MultiDiscrete([[3], [4]]), ((PARTS[0],), (PARTS[1],))),
        (spaces.MultiBinary(3), np.int8([0, 2, 1])),
        (spaces.Tuple([spaces.MultiBinary(3), DIALS]), (np.int8([2, 1, 0]), PARTS)),
    ],
    ids=str,
)
def test_legal_actions_are_those_that_gymnasium_samples(actions, mask):
    spec = spec_of(TWO, actions)
    legal = [spec.action(index) for index in np.flatnonzero(spec.read_mask(mask))]
    actions.seed(0)
    sampled = [actions.sample(mask=mask) for _ in range(100)]
    ours, theirs = ({spaces.flatten(actions, a).tobytes() for a in x} for x in (legal, sampled))
    assert ours == theirs


def test_read_mask_parts_keeps_dimensions_apart():
    parts = spec_of(TWO, DIALS).read_mask_parts(np.concatenate(PARTS))
    assert [part.tolist() for part in parts] == [part.tolist() for part in PARTS]


def test_a_table_of_flags_is_a_mask_over_combinations():
    table = np.reshape(JOINT, (3, 4))
    assert spec_of(TWO, DIALS).read_mask(table).tolist() == JOINT
    assert spec_of(TWO, spaces.Discrete(12)).read_mask(table).tolist() == JOINT
    with pytest.raises(ValueError, match="expected 12 flags"):
        spec_of(TWO, DIALS).read_mask(table.T)


def test_ambiguous_mask_gives_a_warning(caplog):
    first_seen(scripted(TWO, spaces.MultiDiscrete([2, 2]), action_masks=lambda: [1, 0, 1, 1]))
    assert "ambiguous" in caplog.text


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 0], "expected 3 flags, got 2"),
        ([[1, 0], [1]], "ragged"),
        ([0, -np.inf, 0], "true or 1 for a legal action"),
        (np.array([0, -1, 0]), "true or 1 for a legal action"),
        (["a", "b", "c"], "true or 1 for a legal action"),
    ],
)
def test_malformed_mask_is_refused(mask, message):
    with pytest.raises(bellmax.UserError, match=f"action mask.*{message}"):
        envs.make(scripted(TWO, THREE, info={"action_mask": mask}))


def test_a_mask_that_comes_late_stops_the_run_unless_it_was_announced():
    class Late(Scripted):
        def step(self, action):
            self.count += 1
            return 0, 0.0, False, False, {"action_mask": OPEN} if self.count > 150 else {}

    def last_mask(**options):
        with envs.Task(lambda: Late(TWO, THREE, count=0), **options).open() as group:
            for _ in range(160):
                group.step(np.zeros(1, int))
            return group.mask[0].tolist()

    with pytest.raises(bellmax.RunError, match="--masks=true"):
        last_mask()
    assert last_mask(masks=True) == OPEN


@pytest.mark.slow
def test_jax_env_may_give_tuple_masks_and_array_rewards():
    class Dials(envs.DeviceEnv):
        observation_space, action_space = TWO, DIALS

        def reset(self, key):
            return 0

        def step(self, state, action, key):
            return state, jnp.ones(1), True

        def observe(self, state):
            return state

        def action_mask(self, state):
            return tuple(map(jnp.array, PARTS))

    group, key = envs.Task(Dials).on_device(num_envs=1), jax.random.key(0)
    _, step = jax.jit(lambda: group.step(group.reset(key), jnp.ones(1, int), key))()
    assert step.mask[0].tolist() == first_seen(Dials)[1] == JOINT
    assert step.reward.tolist() == [1]


@pytest.mark.slow
def test_a_policy_needs_its_mask_and_takes_any_form():
    only = (np.int8([0, 0, 1]), np.int8([0, 1, 0, 0]))
    policy = bellmax.load(train(env=scripted(TWO, DIALS, action_masks=lambda: PARTS)))
    assert policy.act(0, mask=only).tolist() == [2, 1]
    for masks in ([only, np.concatenate(only)], tuple(np.stack([x, x]) for x in only)):
        assert policy.predict([0, 1], mask=masks).actions.tolist() == [[2, 1]] * 2
    for unmasked in (policy.act, policy.predict):
        with pytest.raises(bellmax.UserError, match="trained with action masks"):
            unmasked([0])
    assert policy.act(0, "all").tolist() == policy.predict([0], mask="all").actions[0].tolist()


@pytest.mark.slow
def test_a_policy_obeys_the_mask_in_its_observation():
    policy = bellmax.load(train(env=in_observation("action_mask")))
    observations = [{"state": 0, "action_mask": row} for row in np.eye(3, dtype=np.int8)]
    assert [policy.act(obs) for obs in observations] == [0, 1, 2]
    assert policy.predict(observations).actions.tolist() == [0, 1, 2]
