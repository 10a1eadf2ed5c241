"""Agents, spaces and loops together: train, resume, evaluate, load, export, and act alone.

By default, each agent, space, loop and kind of network appears at least once.
BELLMAX_END_TO_END=pairs runs a seeded set in which every possible pair of them appears.
"""

import itertools
import json
import os
import random
import subprocess
import sys
from typing import NamedTuple

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.testing import assert_allclose, assert_array_equal

import bellmax
from bellmax.envs import DeviceEnv
from tests.helpers import assert_identical, train_and_resume

pytestmark = pytest.mark.slow

IMAGE = spaces.Box(0, 255, (16, 16, 2), np.uint8)
OBSERVATIONS = {
    "vector": spaces.Box(-1, 1, (3,)),
    "discrete": spaces.Discrete(5, start=-2),
    "multi_discrete": spaces.MultiDiscrete([3, 4], start=[1, -1]),
    "multi_binary": spaces.MultiBinary(4),
    "tuple": spaces.Tuple((spaces.Discrete(3), spaces.Box(-1, 1, (2,)))),
    "dict": spaces.Dict(
        arm=spaces.Dict(angles=spaces.Box(-1, 1, (2, 2)), grip=spaces.MultiBinary(1)),
        goal=spaces.Tuple((spaces.Discrete(2, start=1), spaces.Box(0, 1, ()))),
    ),
    "image": IMAGE,
    "image_and_vector": spaces.Dict(image=IMAGE, speed=spaces.Box(-1, 1, (3,))),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([2, 3], start=[1, -1]),
    "multi_binary": spaces.MultiBinary(2),
    "masked": spaces.Discrete(4),
}
REPLAY_AGENTS = ("dqn", "qrdqn", "iqn", "mellowmax", "cql", "c51", "rainbow", "mdqn", "miqn", "btr")
REPLAY_AGENTS += ("r2d2", "bootdqn", "fqf")
ROLLOUT_AGENTS = ("pqn", "recurrent_ac", "recurrent_ppo")
DATA_AGENTS = ("bc", "bcq", "iql")
AGENTS = (*REPLAY_AGENTS, *ROLLOUT_AGENTS, *DATA_AGENTS)
LOOPS = ("host", "compiled", "offline")
EPISODE_STEPS, ROWS, LEVELS = 5, 6, [0.23, 0.81]


class Case(NamedTuple):
    agent: str
    obs: str
    actions: str
    loop: str
    own: str = ""  # What the user brings or adds, from OWN.

    def __str__(self):
        return "-".join(filter(None, self))


def flat(obs):
    return jnp.concatenate(
        [x.reshape(len(x), -1) for x in jax.tree.leaves(obs)], axis=1, dtype=float
    )


class Linen(nn.Module):
    @nn.compact
    def __call__(self, obs, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(flat(obs))
        x = nn.SpectralNorm(nn.Dense(8))(x, update_stats=train)
        return nn.Dropout(0.2, deterministic=not train)(nn.tanh(x))


class NNX(nnx.Module):
    def __init__(self, obs, *, rngs):
        size = flat(obs).size
        dense = nnx.Linear(size, 8, rngs=rngs)
        self.layers = nnx.Sequential(
            nnx.BatchNorm(size, momentum=0.5, rngs=rngs),
            nnx.SpectralNorm(dense, rngs=rngs) if hasattr(nnx, "SpectralNorm") else dense,
            nnx.tanh,
            nnx.Dropout(0.2, rngs=rngs),
        )

    def __call__(self, obs):
        return self.layers(flat(obs))


OWN = {
    "linen": {"agent.torso": Linen},
    "nnx": {"agent.torso": NNX},
    "auxiliary": {"agent.torso": Linen, "agent.auxiliary": "examples.auxiliary:SelfPredictive"},
    "memory": {"agent.torso": Linen, "agent.memory": "gru", "agent.memory.size": 4},
    "ensemble": {"agent.torso": Linen, "agent.ensemble": "bootstrap", "agent.ensemble.members": 2},
}
OPTIONS = AGENTS, OBSERVATIONS, ACTIONS, LOOPS, ("", *OWN)
COVERING = [
    Case("dqn", "image_and_vector", "discrete", "host"),
    Case("qrdqn", "multi_discrete", "multi_binary", "compiled"),
    Case("iqn", "vector", "masked", "host", "nnx"),
    Case("mellowmax", "multi_binary", "multi_discrete", "host"),
    Case("cql", "dict", "masked", "offline", "auxiliary"),
    Case("c51", "discrete", "multi_discrete", "offline"),
    Case("rainbow", "tuple", "discrete", "host"),
    Case("mdqn", "discrete", "multi_binary", "host"),
    Case("miqn", "vector", "discrete", "offline"),
    Case("btr", "image", "masked", "host"),
    Case("r2d2", "image", "masked", "compiled", "ensemble"),
    Case("bootdqn", "tuple", "multi_discrete", "host"),
    Case("fqf", "dict", "multi_discrete", "host"),
    Case("pqn", "tuple", "masked", "compiled", "memory"),
    Case("recurrent_ac", "dict", "multi_discrete", "host", "linen"),
    Case("recurrent_ppo", "vector", "discrete", "host"),
    Case("bc", "image", "multi_binary", "offline"),
    Case("bcq", "vector", "masked", "offline", "memory"),
    Case("iql", "image", "multi_discrete", "offline"),
]


def is_possible(case):
    if case.own == "memory" and case.agent == "bc":
        return False
    if case.own == "ensemble" and case.agent in ("bc", *ROLLOUT_AGENTS):
        return False
    if case.agent in DATA_AGENTS:
        return case.loop == "offline"
    return case.agent not in ROLLOUT_AGENTS or case.loop != "offline"


def pairs_of(case):
    return set(itertools.combinations(enumerate(case), 2))


def pairwise_cases():
    """Greedily takes the case with the most pairs that no earlier one has."""
    everything = itertools.starmap(Case, itertools.product(*OPTIONS))
    candidates = list(filter(is_possible, everything))
    random.Random(0).shuffle(candidates)
    chosen = list(COVERING)
    missing = set().union(*map(pairs_of, candidates)) - set().union(*map(pairs_of, chosen))
    while missing:
        chosen.append(max(candidates, key=lambda case: len(pairs_of(case) & missing)))
        missing -= pairs_of(chosen[-1])
    return chosen


QUICK = ("dqn", "qrdqn", "c51", "recurrent_ppo", "bc")  # Together they cover all three loops.
CASES = pairwise_cases() if os.environ.get("BELLMAX_END_TO_END") == "pairs" else COVERING


def legal_at(time, xp=np):
    return (xp.arange(4) + time) % 3 != 0


class Game(gymnasium.Env):
    """Random observations, and a reward of 1 for each legal action of the right form."""

    def __init__(self, obs, actions):
        self.observation_space, self.action_space = OBSERVATIONS[obs], ACTIONS[actions]
        self.masked = actions == "masked"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action)
        assert not self.masked or legal_at(self.time)[action]
        self.time += 1
        obs, info = self.look()
        return obs, 1.0, self.time == EPISODE_STEPS, False, info

    def look(self):
        obs = observe(self.observation_space, self.np_random.random(), np)
        return obs, {"action_mask": legal_at(self.time)} if self.masked else {}


class DeviceGame(DeviceEnv):
    """The same in JAX, where a wrong action cannot raise, and pays nothing instead."""

    def __init__(self, obs, actions):
        self.observation_space, self.action_space = OBSERVATIONS[obs], ACTIONS[actions]
        self.masked = actions == "masked"

    def reset(self, key):
        return 0, jax.random.uniform(key)

    def step(self, state, action, key):
        low, count = bounds(self.action_space)
        assert action.shape == self.action_space.shape
        right = ((low <= action) & (action < low + count)).all()
        if self.masked:
            right &= self.action_mask(state)[action]
        return (state[0] + 1, jax.random.uniform(key)), right, state[0] + 1 == EPISODE_STEPS

    def observe(self, state):
        return observe(self.observation_space, state[1], jnp)

    def action_mask(self, state):
        return legal_at(state[0], jnp) if self.masked else None


def bounds(space):
    """The lowest value and the width of each element's range."""
    if isinstance(space, spaces.Box):
        return space.low, space.high - space.low
    if isinstance(space, spaces.MultiBinary):
        return 0, 2
    return space.start, space.n if isinstance(space, spaces.Discrete) else space.nvec


def observe(space, draw, xp):
    """An element of `space`, scrambled from one number."""
    if isinstance(space, spaces.Dict):
        return {name: observe(part, draw, xp) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(observe(part, draw, xp) for part in space)
    shares = 0.999 * (draw * (37 + 11 * xp.arange(int(np.prod(space.shape)))) % 1)
    low, width = bounds(space)
    values = low + shares.reshape(space.shape) * width
    if space.dtype.kind == "f":
        return values.astype(np.float32)
    return xp.floor(values).astype(np.uint8 if space.dtype == np.uint8 else np.int32)


def settings_of(case):
    task = {"env_args": {"obs": case.obs, "actions": case.actions}}
    task["env"] = DeviceGame if case.loop == "compiled" else Game
    settings = {"agent": case.agent, "eval_episodes": 0, "log_steps": 32, "checkpoint_steps": 64}
    if case.agent.startswith("recurrent"):
        settings |= {"agent.memory.size": 4, "agent.dense_size": 4}
    elif not case.own:
        settings["agent.torso.sizes"] = 8
    if case.agent == "btr" and "image" in case.obs and not case.own:
        settings |= {"agent.torso.channels": 2, "agent.noise": None}  # Both are slow to compile.
    if case.agent in ROLLOUT_AGENTS:
        settings["agent.segment_steps"] = 4
    else:
        settings |= {"batch_size": 4, "updates_per_cycle": 1}
    if case.loop == "offline":
        arguments = {"env_args": task["env_args"]}
        data = bellmax.collect(env=Game, settings=arguments, steps=60, out="data", progress=False)
        settings |= {"data": data, "updates": 96}
    else:
        settings |= {"loop": case.loop, "num_envs": 2, "steps": 96}
        if case.agent in REPLAY_AGENTS:
            settings |= {"warmup_steps": 16, "steps_per_update": 2}
            settings["agent.replay.capacity_steps"] = 80
    return settings | task | OWN.get(case.own, {})


# Answers one line of JSON for each that it reads: a folder, observations and masks.
CHILD = f"""
import json, runpy, sys, traceback
sys.modules.update(bellmax=None, flax=None, gymnasium=None, optax=None)

def answer(folder, rows, masks):
    policy = runpy.run_path(folder + "/policy.py")["Policy"]()
    found = vars(policy.predict(rows, mask=masks, levels={LEVELS}, memory=None))
    policy.reset()
    return found | {{"played": [policy.act(row, mask) for row, mask in zip(rows, masks)]}}

for line in sys.stdin:
    try:
        reply = answer(*json.loads(line))
    except Exception:
        reply = {{"error": traceback.format_exc()}}
    print(json.dumps(reply, default=lambda x: x.tolist()), flush=True)
"""


@pytest.fixture(scope="module")
def without_bellmax():
    """Asks an exported policy in one process for all cases, since starting JAX takes a while."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CHILD], **pipes) as child:

        def ask(folder, rows, masks):
            question = [str(folder.resolve()), rows, masks]
            print(json.dumps(question, default=lambda x: x.tolist()), file=child.stdin, flush=True)
            reply = json.loads(child.stdout.readline())
            assert "error" not in reply, reply["error"]
            return reply

        yield ask


@pytest.fixture(autouse=True)
def without_curves(monkeypatch):
    """Drawing each run's curve.png would take a tenth of the time."""
    monkeypatch.setattr("bellmax.runs.curve.draw", lambda *_: None)
    monkeypatch.setattr("bellmax.figures.plotting.to_png", lambda _: b"")


def test_the_default_cases_cover_every_agent_space_and_loop():
    built_in = {
        name
        for name, agent in bellmax.agents.Agent.choices.items()
        if agent.__module__.startswith("bellmax.")
    }
    assert built_in == set(AGENTS)
    for index, options in enumerate(OPTIONS):
        assert {case[index] for case in COVERING} >= set(options)


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=() if c.agent in QUICK else pytest.mark.exhaustive) for c in CASES],
    ids=str,
)
def test_from_training_to_an_export_that_acts_alone(case, without_bellmax):
    run = train_and_resume(settings_of(case))
    assert bellmax.evaluate(run, episodes=1, epsilon=0.3)["returns"] == [EPISODE_STEPS]

    space, policy = OBSERVATIONS[case.obs], bellmax.load(run)
    rows = [observe(space, draw, np) for draw in np.random.default_rng(0).random(ROWS)]
    masks = np.ones((ROWS, len(policy.actions)), bool)
    if case.actions == "masked":
        masks = np.array([legal_at(time) for time in range(ROWS)])
    batch = concatenate(space, rows, create_empty_array(space, ROWS))
    expected = policy.predict(batch, mask=masks, levels=LEVELS, memory=None)
    assert all(ACTIONS[case.actions].contains(action) for action in expected.actions)

    folder = bellmax.export(run, out="policy")
    assert_identical(bellmax.load(folder).weights, policy.weights)
    found = without_bellmax(folder, rows, masks)
    assert_array_equal(found["actions"], expected.actions)
    policy.reset()
    assert_array_equal(found["played"], list(map(policy.act, rows, masks)))
    for name in ("scores", "q_values", "disagreement", "quantiles", "memory"):
        if getattr(expected, name) is None:
            assert found[name] is None
        else:
            assert_allclose(found[name], getattr(expected, name), rtol=1e-3, atol=1e-4)
