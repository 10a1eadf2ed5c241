"""Policies that sample their actions: in evaluation, when loaded, and when exported."""

import pickle
import shutil
import types

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax import agents
from bellmax.agents.parts.memory import GRUMemory
from bellmax.exporting import runtime
from bellmax.policies.evaluation import evaluate_better_way
from tests.helpers import vector_spec


class Count(gymnasium.Env):
    """It pays 1 for each of 50 steps in which action 1 is taken. Action 2 is never allowed."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1, np.float32), {"action_mask": np.array([1, 1, 0])}

    def step(self, action):
        assert action < 2
        self.time += 1
        info = {"action_mask": np.array([1, 1, 0])}
        return np.ones(1, np.float32), float(action), self.time == 50, False, info


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"agent": "dqn", "agent.noise": 100}, marks=pytest.mark.exhaustive),
        {"agent": "recurrent_ac", "num_envs": 1},
    ],
    ids=["noise", "sampling"],
)
def test_an_untrained_agent_takes_both_actions_only_if_it_is_stochastic(settings):
    run = bellmax.train(env=Count, steps=2, eval_episodes=0, out="run", settings=settings)
    greedy, sampled = (
        bellmax.evaluate(run, episodes=4, settings={"eval_stochastic": flag})
        for flag in (False, True)
    )
    assert 15 < sampled["mean_return"] < 35 and sampled["std_return"] > 0
    assert greedy["std_return"] == 0


class Guess(gymnasium.Env):
    """It pays 1 for a change of action. The last one is hidden, so a greedy policy earns 0."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.taken = []
        return 0, {}

    def step(self, action):
        self.taken.append(action)
        return 0, float(len(set(self.taken[-2:])) - 1), len(self.taken) == 11, False, {}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_policy_that_must_stay_random_is_scored_and_loaded_as_random():
    settings = {"agent": "recurrent_ac", "agent.memory": None, "num_envs": 2, "steps": 320}
    run = bellmax.train(env=Guess, out="run", settings=settings, progress=False)
    assert 3 < run.summary["evaluation"]["mean_return"] < 7  # Fair coins earn 5.
    assert bellmax.load(run).stochastic and bellmax.load(run, checkpoint="best").stochastic
    assert bellmax.evaluate(run)["mean_return"] > 3
    assert bellmax.evaluate(bellmax.load(run, stochastic=False))["mean_return"] == 0


@pytest.mark.parametrize(
    "training, sampled, is_random",
    [([9, 10], [9, 10], True), ([9, 10], [0, 9], False), ([0, 9], None, False), ([], None, False)],
)
def test_sampling_counts_only_if_it_is_clearly_better(training, sampled, is_random):
    policy, greedy = types.SimpleNamespace(), [2, 3]

    def play():
        return {"returns": list(sampled if policy.stochastic else greedy)}

    assert evaluate_better_way(policy, play, training)["returns"] == (
        sampled if is_random else greedy
    )
    assert policy.stochastic == is_random


def uneven_policy():
    """Returns a recurrent policy that samples, and whose probabilities are far from uniform."""
    agent = agents.RecurrentAC(memory=GRUMemory(size=4), dense_size=4, epsilon=0.2)
    learner = agent.build(vector_spec(actions=3, masked=True), run_steps=1)
    weights = jax.jit(learner.init)(jax.random.key(0)).weights
    last = weights.params["actor"]["policy"]["params"]
    name = next(name for name, layer in last.items() if len(layer["bias"]) == 3)
    last[name]["bias"] = np.log(np.float32([0.1, 0.7, 0.2]))
    return bellmax.Policy(learner, weights, stochastic=True)


OBS, MASKS = np.zeros((2_000, 3), np.float32), np.tile([True, True, False], (2_000, 1))
EXPECTED = [0.8 / 8 + 0.1, 0.8 * 7 / 8 + 0.1, 0]  # The softmax of the legal two, mixed with 0.2.


def assert_sampled(actions):
    assert_allclose(np.bincount(actions, minlength=3) / len(actions), EXPECTED, atol=0.03)
    assert (actions < 2).all()


@pytest.mark.slow
def test_a_policy_samples_by_its_probabilities_and_survives_pickle():
    policy = uneven_policy()
    twin = pickle.loads(pickle.dumps(policy))
    actions = policy.predict(OBS, mask=MASKS, memory=None).actions
    assert_sampled(actions)
    for expected in actions[:20]:
        twin.reset()
        assert twin.act(OBS[0], MASKS[0]) == expected


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_jax_export_samples_and_survives_pickle():
    folder = bellmax.export(uneven_policy(), out="policy")
    assert bellmax.load(folder).stochastic
    pickled = pickle.dumps(runtime.Policy(folder))
    shutil.rmtree(folder)
    assert_sampled(pickle.loads(pickled).predict(OBS, mask=MASKS, memory=None).actions)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_onnx_model_samples_afresh_in_each_call():
    folder = bellmax.export(uneven_policy(), out="model", format="onnx")
    import onnxruntime  # Exporting has imported it with its telemetry off.

    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    feed = {"obs": OBS, "mask": MASKS, "memory_in": np.zeros((len(OBS), 4), np.float32)}
    first, second = (session.run(["action"], feed)[0] for _ in range(2))
    assert_sampled(first)
    assert (first != second).any()
