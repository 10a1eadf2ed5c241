"""Checks what each loop passes to a custom agent's update."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import bellmax
from bellmax import UserError, agents, replay
from bellmax.envs import DeviceEnv
from bellmax.replay import Sampling, Uniform
from bellmax.runs.recorder import Recorder
from tests.helpers import TINY, assert_identical, outcome, train

LOOPS = ["host", "compiled", "offline"]


class Count(DeviceEnv):
    """Shows the time t, and pays t + 1. It ends after five steps."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, key):
        return jnp.zeros(1)

    def step(self, state, action, key):
        return state + 1, state[0] + 1, state[0] == 4

    def observe(self, state):
        return state


class State(NamedTuple):
    weights: agents.Weights
    key: Any  # A typed key, which NumPy cannot hold.


class Witness:
    """Remembers how many observations it has seen, and stores that and the return so far."""

    def __init__(self, agent, spec):
        self.agent, self.spec = agent, spec

    def init(self, key):
        return State(agents.Weights({"unused": jnp.zeros(1)}, None), key)

    def initial_memory(self, num_envs):
        return jnp.zeros(num_envs)

    def observe(self, weights, obs, memory):
        return memory + 1

    def scores(self, weights, obs, *, memory=None):
        return jnp.zeros((len(obs), 2))

    def act(self, weights, obs, key, *, mask=None, memory=None):
        return jax.random.randint(key, (len(obs),), 0, 2)

    def initial_extras(self, num_envs):
        return {name: jnp.zeros(num_envs) for name in ("earned", "memory", "coin")}

    def step_extras(self, previous, *, action, reward, memory, key):
        coin = jax.random.bernoulli(key, 0.5, reward.shape)
        return {"earned": previous["earned"] + reward, "memory": memory, "coin": coin}

    def metrics(self, time, extras):
        return {
            "loss": jnp.abs(extras["earned"] - (time + 1) * (time + 2) / 2).max(),
            "memory_error": jnp.abs(extras["memory"] - time).max(),
            "coins": extras["coin"].mean(),
        }


class SequenceLearner(Witness, agents.ReplayLearner):
    @property
    def sampling(self):
        return self.agent.replay

    def window_options(self):
        return super().window_options() | {"sequence_steps": 3, "burn_in_steps": 2}

    def update(self, state, batch, key, steps):
        sequence, start = batch.sequence, batch.obs[:, :1]
        times = start + jnp.arange(-2, 3)
        wrong_obs = sequence.valid & (sequence.obs[:, :-1, 0] != times)
        outside = sequence.valid & ((times < 0) | (times > 4))
        metrics = {"wrong": (wrong_obs | outside).sum() * 1.0, "valid": sequence.valid.mean()}
        drawn = {name: column[:, 2] for name, column in sequence.extras.items()}
        metrics["wrong"] += (drawn["earned"] != batch.extras["earned"]).sum()
        return agents.Update(state, metrics | self.metrics(batch.obs[:, 0], batch.extras))


class Sequences(agents.Agent):
    replay: Sampling = Uniform(capacity_steps=60)

    def bind(self, spec):
        return SequenceLearner(self, spec)


class SegmentLearner(Witness, agents.RolloutLearner):
    def update(self, state, batch, key, steps):
        return agents.Update(state, self.metrics(batch.steps.obs[..., 0], batch.extras))


class Segments(agents.RolloutAgent):
    segment_steps: int = 7

    def bind(self, spec):
        return SegmentLearner(self, spec)


def run_in(loop, agent, out, length, **more):
    common = {"agent": agent, "log_steps": 42, "schedule_steps": 420, "eval_episodes": 0, **more}
    if loop == "offline":
        if not Path("data").exists():
            bellmax.collect(env=Count, episodes=20, out="data", progress=False)
        settings = {"data": "data", "updates": length, "updates_per_cycle": 1, "holdout": 0.2}
    else:
        settings = {"env": Count, "loop": loop, "steps": length, "num_envs": 2}
        settings |= {} if agent is Segments else {"warmup_steps": 20, "updates_per_cycle": 1}
    return bellmax.train(out=out, settings=common | settings, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "agent"),
    [
        *((loop, Sequences) for loop in LOOPS),
        ("host", Segments),
        pytest.param("compiled", Segments, marks=pytest.mark.exhaustive),
    ],
)
def test_sequences_and_extras_reach_the_update_and_resume(loop, agent):
    whole = run_in(loop, agent, "whole", 420)
    records = [record for record in whole.metrics if "loss" in record]
    assert len(records) == 10 and {record["loss"] for record in records} == {0}
    assert np.mean([record["coins"] for record in records]) == pytest.approx(0.5, abs=0.15)
    if loop != "offline":
        assert {record["memory_error"] for record in records} == {0}
    if agent is Sequences:  # Windows from times 0 to 4 hold 3, 4, 5, 4 and 3 of their 5 steps.
        assert {record["wrong"] for record in records} == {0}
        assert records[-1]["valid"] == pytest.approx(19 / 25, abs=0.04)
    run_in(loop, agent, "parts", 126)
    assert_identical(outcome(run_in(loop, agent, "parts", 420)), outcome(whole))


@pytest.mark.parametrize("loop", ["host", "compiled"])
def test_a_replay_with_extras_can_be_imported(loop):
    data = bellmax.import_data(run_in(loop, Sequences, "run", 126), out="imported")
    batch = data.episodes.windows(np.arange(len(data)))
    assert len(data) == 60 and (batch.reward == batch.obs[:, 0] + 1).all()


class Doubling(replay.PrioritizedReplay):
    def get(self, slots):
        batch = super().get(slots)
        return batch._replace(extras={"doubled": 2 * batch.reward})


class OnlyBuilds(replay.Sampling):
    def build(self, spec, **options):
        return Doubling(spec, self.capacity_steps, **options)


class DoubledLearner(agents.ValueLearner):
    def loss(self, weights, batch, target, outputs, levels):
        losses, errors, metrics = super().loss(weights, batch, target, outputs, levels)
        return losses, errors, metrics | {"doubled": batch.extras["doubled"].mean()}


class Doubled(agents.DQN):
    def bind(self, spec):
        return DoubledLearner(self, spec)


def test_a_custom_replay_buffer_supplies_batches_and_receives_errors():
    settings = TINY | {"agent": Doubled, "agent.replay": OnlyBuilds, "agent.n_step": 1}
    with bellmax.training.HostLoop(bellmax.configure(settings=settings)) as loop:
        *_, (_, metrics) = loop
        assert metrics["doubled"] == 2
        assert len(set(loop.replay.priorities(loop.replay.slots()))) > 100


@pytest.mark.slow
def test_a_custom_replay_buffer_resumes_between_two_log_records():
    own = {"agent": Doubled, "agent.replay": OnlyBuilds, "schedule_steps": 400}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recorder, "_log", lambda self: self.done_at.update(log=self.loop.steps))
        train("parts", own, steps=130)
        assert_identical(outcome(train("parts", own)), outcome(train("whole", own)))


@pytest.mark.parametrize("loop", ["compiled", "offline"])
def test_other_loops_refuse_a_custom_replay_buffer(loop):
    with pytest.raises(UserError, match="OnlyBuilds has a custom replay buffer"):
        run_in(loop, "dqn", "run", 10, **{"agent.replay": OnlyBuilds})


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_example_agent_runs_compiled():
    settings = {k: v for k, v in TINY.items() if not k.startswith("agent")}
    run = bellmax.train(
        "examples.agent:Residual", loop="compiled", settings=settings, progress=False
    )
    assert run.summary["updates"] == (400 - 50) // 4
