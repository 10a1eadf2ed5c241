"""Parts from a user's own file, and the command that checks them."""

import json
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bellmax
from bellmax import agents
from bellmax.checking import chain
from tests.helpers import ROOT, TINY, assert_identical, flags, outcome, train

TOGETHER = {
    "agent": "examples.parts:CarefulIQN",
    "agent.risk": "neutral",
    "agent.loss": "examples.loss:log_cosh",
    "agent.backup": "examples.parts:Softmax",
    "agent.regularizer": "examples.parts:Shrink",
    "agent.torso": "examples.parts:Fourier",
    "agent.torso.waves": 3,
    "env": "examples.cliff:WindyCliff",
    "env.wind": 0.5,
    "eval_episodes": 0,
}


def further(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


FURTHER_EXAMPLES = """
    parts:Gaussian parts:Softmax parts:Shrink parts:Fourier parts:TopTwo parts:CarefulIQN
    parts:QUICK agent:Residual linen_torso:Net nnx_torso:Net auxiliary:SelfPredictive
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "plugin", ["loss:log_cosh", "cliff:WindyCliff", *map(further, FURTHER_EXAMPLES.split())]
)
def test_each_example_passes(cli, plugin):
    status, out, _ = cli("check", f"examples.{plugin}", "--json")
    assert status == 0, out
    last = {"cliff": "jit and vmap", "loss": "spread"}.get(plugin.split(":")[0], "known answer")
    assert json.loads(out)[-1]["name"] == last


def averaged(prediction, target, levels):
    return ((prediction - target) ** 2).mean()


def branching(prediction, target, levels):
    return prediction[:, 0] if prediction.sum() > 0 else target[:, 0]


def rooted(prediction, target, levels):
    return jnp.sqrt(((prediction - target) ** 2).sum(axis=1))


def biased(prediction, target, levels):
    return ((prediction - 0.8 * target) ** 2).sum(axis=1)


def mirrored(prediction, target, levels):
    return bellmax.losses.quantile_huber(prediction, target, 1 - levels)


class Forgetful(chain.Chain):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None)


class Mixing(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(4)(obs - obs.mean(axis=0))


class Picky(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Embed(40, 8)(obs[0]) + nn.Embed(11, 8)(obs[1])


class Detached(agents.Auxiliary):
    def loss(self, features, batch, encoder):
        return nn.Dense(1)(encoder.target(batch.obs))[:, 0] ** 2


class Constant(agents.Bonus):
    size: float = 0.1

    def reward_bonus(self, learner, weights, obs):
        return jnp.full(len(obs), self.size)


class Pooled(agents.Bonus):
    def reward_bonus(self, learner, weights, obs):
        return obs.mean()


class Decay(agents.Extension):
    rate: float = 1e-4

    def extra_loss(self, learner, current, key):
        return agents.ExtraLoss(self.rate * optax.tree.norm(current.weights.params, squared=True))


class Unstable(agents.Extension):
    def extra_loss(self, learner, current, key):
        return agents.ExtraLoss(jnp.sqrt(-1 - current.features.mean() ** 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "agent"),
    [
        (Constant, "dqn"),
        further(Decay, "dqn"),
        further("bellmax.agents.extensions.rnd:RND", "dqn"),
        further("bellmax.agents.extensions.resets:PeriodicReset", "dqn"),
        further("bellmax.agents:HashNovelty", "recurrent_ppo"),
    ],
)
def test_bonus_and_extension_pass_although_they_may_change_the_values(plugin, agent):
    results = bellmax.check(plugin, settings={"agent": agent})
    assert results[-1]["name"] == "known answer" and results[-1]["passed"], results


@pytest.mark.slow
@pytest.mark.exhaustive
def test_network_is_checked_on_observations_of_the_given_environment():
    (failed,) = bellmax.check(Picky)
    assert not failed["passed"] and "--env" in failed["detail"]
    results = bellmax.check(Picky, settings={"env": "Blackjack-v1"})
    assert results[-1]["name"] == "known answer" and results[-1]["passed"], results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "trial", "words"),
    [
        (averaged, "shapes", "for each step"),
        (branching, "shapes", "TracerBoolConversionError"),
        (rooted, "finite gradients", "exactly 0"),
        further(biased, "known answer", "values are off"),
        further(mirrored, "spread", "must rise"),
        (Mixing, "acting", "others in its batch"),
        (Detached, "auxiliary gradient", "does not reach the torso"),
        (Pooled, "bonus", "has shape (), not (4,)"),
        (Unstable, "finite gradients", "NaN or infinite"),
        (Forgetful, "random play", "np_random"),
    ],
)
def test_each_fault_is_found(plugin, trial, words):
    *good, last = bellmax.check(plugin)
    assert all(result["passed"] for result in good)
    assert (last["name"], last["passed"]) == (trial, False) and words in last["detail"]


def test_chain_has_the_expected_optimal_values():
    np.testing.assert_allclose(
        chain.exact_values(), [(0.3, 0.81), (0.2, 0.9), (1, 0.54), (0.1, 0.6)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["qrdqn", further("iqn")])
def test_built_in_loss_as_a_plug_in_trains_identically(agent):
    common = {"agent": agent, "agent.replay": "prioritized"}
    plain = {"agent.head.with_mean": False, "agent.in_reward_units": ()}  # As a plug-in sees it.
    own = train("own", common | plain | {"agent.head.kappa": 0.5})
    plugged = {"agent.loss": "bellmax.losses:quantile_huber", "agent.loss.kappa": 0.5}
    run = train("plugged", common | plugged)
    assert_identical(outcome(run), outcome(own))
    assert run.settings.items() >= plugged.items() and "agent.head.kappa" not in run.settings


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["host", further("compiled"), further("offline")])
def test_plug_ins_and_their_flags_work_in_every_loop(cli, loop):
    rest = {
        "loop": loop,
        "steps": 200,
        "warmup_steps": 40,
        "agent.explore": "examples.parts:TopTwo",
    }
    if loop == "offline":
        bellmax.collect(env=TOGETHER["env"], steps=50, out="data", progress=False)
        rest = {"data": "data", "updates": 40, "holdout": 0, "agent.ensemble": "none"}
    status, _, error = cli("train", *flags(TOGETHER | rest), "--agent.loss.width=2", "--out=run")
    assert status == 0, error
    run = bellmax.Run("run")
    assert (run.settings["agent.loss.width"], run.settings["env_args"]) == (2, {"wind": 0.5})
    assert run.summary["updates"] >= 32 and run.metrics[-1]["updates"] == run.summary["updates"]
    assert bellmax.load(run).weights.params["Dense_0"]["kernel"].shape == (15, 3)


def test_own_preset_overrides_the_built_in_one_and_yields_to_flags(cli):
    config = bellmax.configure(preset="examples.parts:QUICK", steps=7)
    assert (config.steps, config.agent.n_step, config.agent.gamma) == (7, 4, 0.995)
    Path("own_preset.py").write_text("SAFE = {'agent': 'iqn', 'agent.risk': 'cvar'}")
    out = cli("train", "--preset=own_preset:SAFE", "--agent.risk.level=0.5", "--helpfull")[1]
    assert "--agent.risk.level=0.5" in out and "--env.sutton_barto_reward=" in out


def test_a_function_brings_typed_settings():
    def loss(prediction, target, levels, power=2, *, soft: bool = False):
        return prediction

    found = agents.DQN(loss=loss).loss
    assert (type(found)(power="1.5", soft="yes").power, found.soft) == (1.5, False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check"], "Name what to check"),
        (["check", "examples/loss.py:log_cosh"], "such as examples.loss"),
        (["check", "examples.cliff:ROWS"], "is not a part"),
        (["check", "examples.loss:log_cosh", "--agent=pqn"], "has no Loss"),
        (["check", "examples.loss:log_cosh", "--agent.loss.widht=1"], "--agent.loss.width"),
        (["train", *flags(TINY), "--agent.loss=bellmax.losses:huber"], "three arrays"),
        (["train", *flags(TINY | TOGETHER), "--env.wnd=1"], "--env.wind"),
        (["train", *flags(TINY | TOGETHER), "--agent.head.kappa=1"], "--agent.loss replaces"),
    ],
)
def test_mistakes_are_explained(cli, arguments, words):
    status, _, error = cli(*arguments)
    assert status == 2 and words in error


@pytest.mark.parametrize(
    ("name", "lines"), [("loss", 20), ("linen_torso", 40), ("nnx_torso", 40), ("auxiliary", 40)]
)
def test_the_examples_are_short(name, lines):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) < lines
