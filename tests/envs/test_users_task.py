"""Training and evaluation play the task that the user gave: its limits, its ends and its ids."""

import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import bellmax
from bellmax import envs
from bellmax.launch import train as train_command
from bellmax.training.compiled.program import FAULTS, _fault
from tests import device_tasks, helpers


class Belt(gymnasium.Env):
    """It never ends, and pays `wage` for each step."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, wage):
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.wage, False, False, {}


def limited_belt(limit):
    return gymnasium.wrappers.TimeLimit(Belt(1), limit)


@pytest.mark.parametrize("limit", [2, 9])
def test_a_given_time_limit_replaces_the_one_inside_a_factory(limit):
    with envs.Task(limited_belt, args={"limit": 5}, max_episode_steps=limit).open() as group:
        ends = [group.step(np.zeros(1, int)).truncated[0] for _ in range(9)]
    assert ends.index(True) + 1 == limit


@pytest.mark.parametrize(
    "given, cap",
    [
        ({"env.limit": 50}, 27_000),
        ({"env.limit": 30_000}, None),
        ({"env.limit": 50, "max_episode_steps": 30_000}, None),
        ({"env.limit": 30_000, "eval_episode_steps": 10}, 10),
    ],
)
def test_evaluation_yields_to_a_longer_time_limit(given, cap):
    config = bellmax.configure(agent="dqn", env=limited_belt, settings=given)
    assert config.episode_cap(config.task()) == cap


def test_a_flag_gives_an_argument_that_has_no_default(monkeypatch):
    found = []
    monkeypatch.setattr(train_command.api.training, "train", lambda c, *_, **__: found.append(c))
    train_command.main(["--agent=dqn", f"--env={__name__}:Belt", "--env.wage=3", "--dry_run"])
    assert found[0].env_args == {"wage": 3}


class Jam(envs.DeviceEnv):
    """Any step truncates the episode. After action 1, no action is legal."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, key):
        return 0

    def step(self, state, action, key):
        return action, 0.0, False, True

    def observe(self, state):
        return state

    def action_mask(self, state):
        return jnp.full(2, state == 0)


def test_a_truncation_without_a_legal_action_is_terminal_in_both_loops():
    task, actions, key = envs.Task(Jam), np.int32([0, 1]), jax.random.key(0)
    with task.open(num_envs=2) as group:
        on_host = group.step(actions)
    copies = task.on_device(num_envs=2)
    on_device = jax.jit(lambda: copies.step(copies.reset(key), actions, key)[1])()
    for step in (on_host, on_device):
        assert step.terminated.tolist() == [False, True] and step.truncated.all()


def test_the_compiled_loop_finds_a_category_outside_its_space():
    task, key = envs.Task(device_tasks.Track), jax.random.key(0)
    copies = task.on_device(num_envs=2)

    def faults():
        start = copies.reset(key)._replace(state={"time": jnp.array([7, 8])})
        return _fault(task.spec, copies.step(start, jnp.zeros(2, int), key)[1])

    inside, outside = (FAULTS[index] for index in jax.jit(faults)())
    assert inside is None and "outside its discrete space" in outside


@pytest.mark.slow
@pytest.mark.exhaustive
def test_workers_know_the_ids_that_a_script_registered(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Belt", Belt, raising=False)
    spec = gymnasium.envs.registration.EnvSpec("Belt-v0", "__main__:Belt", kwargs={"wage": 7})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with envs.make(lambda: gymnasium.make("Belt-v0"), processes=1) as group:
        assert group.step(np.zeros(1, int)).reward.tolist() == [7]


class Keyed(device_tasks.Chain):
    """It carries a random key in its state."""

    def reset(self, key):
        return key

    def step(self, state, action, key):
        return jax.random.split(state)[0], 1.0 * action, jax.random.bernoulli(key)

    def observe(self, state):
        return jax.random.randint(state, (), 0, 4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_key_in_the_state_trains_and_resumes_in_the_compiled_loop():
    helpers.train_and_resume(
        helpers.TINY | {"env": Keyed, "loop": "compiled", "checkpoint_steps": 200}
    )


class Precise(device_tasks.Chain):
    """It pays 1 only if its state keeps a difference that float32 would lose."""

    max_episode_steps = 4

    def reset(self, key):
        return jnp.array([1, 1 + 1e-12])

    def step(self, state, action, key):
        return state, 1.0 * (state[1] > state[0]), False

    def observe(self, state):
        return 0


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("loop", ["host", "compiled"])
def test_with_x64_the_environment_has_64_bits_and_the_agent_32(loop):
    jax.config.update("jax_enable_x64", True)
    try:
        helpers.train(env=Precise, loop=loop, steps=200)
        run = helpers.train(env=Precise, loop=loop, eval_episodes=1)
        weights = bellmax.load(bellmax.export(run, out="policy")).weights
    finally:
        jax.config.update("jax_enable_x64", False)
    assert {record["return"] for record in run.metrics if "return" in record} == {4}
    assert run.summary["evaluation"]["mean_return"] == 4
    assert {leaf.dtype.name for leaf in jax.tree.leaves(weights.params)} == {"float32"}
