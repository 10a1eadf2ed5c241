"""Features compose: any two of them train together and resume exactly, in every loop."""

import itertools

import pytest

import bellmax
from bellmax import agents
from tests.agents import exhaustive
from tests.helpers import train_and_resume


class HalvingLearner(agents.ValueLearner):
    def loss(self, weights, batch, target, outputs, levels):
        losses, errors, metrics = super().loss(weights, batch, target, outputs, levels)
        return losses / 2, errors, metrics | {"halved": losses.mean() / 2}


class Halving(agents.QRDQN):
    def bind(self, spec):
        return HalvingLearner(self, spec)


# Each feature's settings, and a check that it took part, given the policy and the logged metrics.
FEATURES = {
    "memory": (
        {"agent.memory": "gru", "agent.memory.size": 4, "agent.memory.sequence_steps": 8},
        lambda policy, logged: "core" in policy.weights.params,
    ),
    "ensemble": (
        {"agent.ensemble": "bootstrap", "agent.ensemble.members": 2},
        lambda policy, logged: policy.disagreement([0, 0, 0, 0]).min() > 0,
    ),
    "static_cvar": (
        {"agent.risk": "static_cvar"},
        lambda policy, logged: "threshold" in logged,
    ),
    "demonstrations": (
        {"agent.demo_margin": 1.0},
        lambda policy, logged: logged["margin_loss"] > 0,
    ),
    "auxiliary": (
        {
            "agent.auxiliary": "examples.auxiliary:SelfPredictive",
            "agent.auxiliary.sequence_steps": 2,
        },
        lambda policy, logged: logged["auxiliary/loss"] > 0,
    ),
    "rnd": (
        {"agent.novelty": "rnd", "agent.novelty.size": 4},
        lambda policy, logged: logged["novelty/error"] > 0,
    ),
    "resets": (
        {"agent.extension": "resets"},
        lambda policy, logged: policy.weights.collections["resets"]["periods"] > 0,
    ),
    "own_loss": (
        {"agent": Halving},
        lambda policy, logged: logged["halved"] > 0,
    ),
    "imitation": (
        {"agent.imitation": "bcq"},
        lambda policy, logged: logged["imitation_loss"] > 0,
    ),
}
ONLINE = {"env": "CartPole-v1", "steps": 120, "warmup_steps": 40, "checkpoint_steps": 80}
LOOPS = {
    "host": ONLINE | {"updates_per_cycle": 1},
    "compiled": ONLINE | {"loop": "compiled", "updates_per_cycle": 1},
    "offline": {"updates": 20, "updates_per_cycle": 1, "checkpoint_steps": 10, "holdout": 0},
}
SMALL = {"agent": "qrdqn", "agent.torso.sizes": (8, 8), "agent.head.num_quantiles": 4}
SMALL |= {"batch_size": 4, "eval_episodes": 0, "log_steps": "100%"}


def cases():
    """All features at once in each loop, and then every pair in each loop."""
    for loop in LOOPS:
        marks = () if loop == "host" else pytest.mark.exhaustive
        yield pytest.param(tuple(FEATURES), loop, id=f"all-{loop}", marks=marks)
        for pair in itertools.combinations(list(FEATURES)[:8], 2):
            yield pytest.param(pair, loop, id="-".join([*pair, loop]), marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    out = tmp_path_factory.mktemp("logs") / "data"
    bellmax.collect(
        lambda obs: 0, env="CartPole-v1", episodes=8, epsilon=0.8, out=out, progress=False
    )
    return str(out)


@pytest.mark.slow
@pytest.mark.parametrize(("features", "loop"), list(cases()))
def test_features_train_together_and_resume_exactly(features, loop, logs):
    settings = SMALL | LOOPS[loop]
    if loop == "offline":
        settings |= {"data": logs, "validation": 0}
    if "demonstrations" in features:
        settings["demos"] = logs
    for name in features:
        settings |= FEATURES[name][0]
    run = train_and_resume(settings)
    policy, logged = bellmax.load(run), run.metrics[-1]
    assert [name for name in features if not FEATURES[name][1](policy, logged)] == []


@pytest.mark.slow
@pytest.mark.parametrize("agent", [exhaustive("pqn"), "recurrent_ppo"])
@pytest.mark.parametrize("loop", ["host", exhaustive("compiled")])
def test_rollout_agents_combine_memory_an_auxiliary_loss_rnd_and_resets(agent, loop):
    settings = {"agent": agent, "env": "CartPole-v1", "loop": loop, "steps": 64, "num_envs": 2}
    settings |= {"agent.segment_steps": 4, "agent.torso.sizes": 8, "checkpoint_steps": 36}
    settings |= {"eval_episodes": 0, "log_steps": "100%"}
    features = ("memory", "auxiliary", "rnd", "resets")
    for name in features:
        settings |= FEATURES[name][0]
    del settings["agent.memory.sequence_steps"]
    run = train_and_resume(settings)
    policy, logged = bellmax.load(run), run.metrics[-1]
    assert all(FEATURES[name][1](policy, logged) for name in features[1:])
    assert policy.predict([[0, 0, 0, 0]], memory=None).memory.shape == (1, 4)
