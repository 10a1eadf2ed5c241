"""Runs ONNX models in ONNX Runtime, as a user would, and compares them with `Policy.predict`."""

import dataclasses
import importlib.util
import json
import logging
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy.testing import assert_allclose, assert_array_equal

import bellmax
from bellmax import UserError, agents
from bellmax.networks import Torso
from bellmax.settings import dependencies, override
from tests import tasks
from tests.exporting.test_export import FORMAT_1, CallsPython
from tests.helpers import ROOT, TINY_PPO, assert_identical, outcome, train

ROWS = 13  # The export's own check does not use this batch size.
VECTOR = spaces.Box(-1, 1, (4,))
THREE = spaces.Discrete(3)


@pytest.fixture
def onnxruntime():
    if not importlib.util.find_spec("jax2onnx"):  # If it is installed, it must import.
        pytest.skip("the onnx extra is not installed")
    return dependencies.require("onnxruntime", extra="onnx", needed_by="This test")


@pytest.fixture
def export(onnxruntime):
    """Exports a run or a policy, and opens the model."""
    return lambda run, **options: Model(
        onnxruntime, bellmax.export(run, out="policy", format="onnx", **options)
    )


class Model:
    def __init__(self, onnxruntime, folder):
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
        self.manifest = json.loads(Path(folder, "model.json").read_bytes())
        self.levels = self.manifest["outputs"].get("quantiles", {}).get("levels")

    def run(self, inputs):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, inputs), strict=True))


def assert_agrees(found, prediction, actions=None):
    expected = {name: x for name, x in vars(prediction).items() if x is not None}
    del expected["actions"], expected["indices"]
    assert set(found) == {"action", "valid", *expected}
    for name, values in expected.items():
        assert_allclose(found[name], values, rtol=0, atol=1e-4, err_msg=name, strict=True)
    wanted = prediction.actions if actions is None else actions
    assert_array_equal(found["action"], wanted, strict=True)


def untrained(agent, observations=VECTOR, actions=THREE, changes=None, **spec_changes):
    """Builds a policy with random weights, so that no bias is 0 and no input's scale is 1."""
    task = bellmax.configure(agent="dqn", env=lambda: tasks.Spaces(observations, actions)).task()
    spec = dataclasses.replace(task.spec, **spec_changes)
    changes = changes or {}
    small = {} if isinstance(changes.get("torso"), type) else {"torso.sizes": 16}
    learner = override(agent, small | changes).build(spec, run_steps=100)
    shapes = jax.eval_shape(lambda: learner.init(jax.random.key(0)).weights)
    rng = np.random.default_rng(0)

    def draw(x):
        fan_in = np.prod(x.shape[:-1]) if x.ndim > 1 else 4
        return (rng.standard_normal(x.shape) / np.sqrt(fan_in)).astype(x.dtype)

    weights = jax.tree.map(draw, shapes)
    positive = jax.tree.map(lambda x: np.abs(x) + 0.5, weights.collections)
    return bellmax.Policy(learner, weights._replace(collections=positive))


def sample(space, seed=0):
    batch = batch_space(space, ROWS)
    batch.seed(seed)
    return batch.sample()


@pytest.mark.slow
def test_the_model_flags_rows_that_it_cannot_read(export):
    space = spaces.Dict({"gear": spaces.Discrete(3, start=1), "speed": spaces.Box(-1, 1, (1,))})
    model = export(untrained(agents.DQN(), space, masked=True))
    inputs = {
        "obs.gear": np.int64([1, 3, 0, 4, 2, 2, 2]),
        "obs.speed": np.float32([[0], [1e9], [0], [0], [np.nan], [-np.inf], [0]]),
        "mask": np.arange(7)[:, None].repeat(3, axis=1) < 6,
    }
    assert_array_equal(model.run(inputs)["valid"], np.arange(7) < 2, strict=True)


@pytest.mark.slow
def test_a_policy_that_compresses_outliers_agrees_on_them(export):
    policy = untrained(agents.DQN(normalize=True, robust_scaling=True))
    scaler = policy.weights.scaler.robust()
    policy, obs = (
        bellmax.Policy(policy.learner, policy.weights._replace(scaler=scaler)),
        sample(VECTOR),
    )
    obs[:2, 0] = 9999, -1e30
    assert_agrees(export(policy).run({"obs": obs}), policy.predict(obs))


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(UserError, match=r"which is not installed. Run: pip install .jax2onnx>="):
        bellmax.export(FORMAT_1, out="policy", format="onnx")
    assert not any(Path().iterdir())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_nnx_network_trains_and_its_export_agrees(export):
    settings = {"agent.torso": "examples.nnx_torso:Net", "steps": 1500, "eval_episodes": 0}
    run = bellmax.train("dqn", "CartPole-v1", out="run", settings=settings, progress=False)
    assert run.summary["updates"] > 0
    obs = sample(VECTOR)
    assert_agrees(export(run).run({"obs": obs}), bellmax.load(run).predict(obs))


@pytest.mark.slow
def test_values_are_in_the_users_units_and_exporting_leaves_jax_unchanged(export):
    changes = {"agent.normalize_returns": 1.0, "agent.reward_scale": 0.1}
    run = train(steps=100, changes=changes)
    functions, handlers = dict(vars(jnp)), logging.root.handlers[:]
    model, obs = export(run), sample(VECTOR)
    assert_agrees(model.run({"obs": obs}), bellmax.load(run).predict(obs))
    assert model.manifest["inputs"] == {
        "obs": {"dtype": "float32", "shape": ["batch", 4], "path": []}
    }
    carried = json.loads(model.session.get_modelmeta().custom_metadata_map["bellmax"])
    assert carried == {key: model.manifest[key] for key in ("format_version", "inputs", "outputs")}

    export(run)  # The same folder again, as from a notebook's cell.
    assert sorted(path.name for path in Path("policy").iterdir()) == ["model.json", "model.onnx"]
    for path in (ROOT, Path.cwd(), sys.prefix):
        assert str(path).encode() not in Path("policy/model.onnx").read_bytes()

    assert [name for name, x in functions.items() if getattr(jnp, name) is not x] == []
    assert logging.root.handlers == handlers
    # Another capacity changes no number, but its programs are traced afresh.
    again = train("again", steps=100, changes=changes | {"agent.replay.capacity_steps": 999})
    assert_identical(outcome(again)["weights"], outcome(run)["weights"])


@pytest.mark.slow
def test_a_dict_with_an_image_and_a_mask(export):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (16, 16, 3), np.uint8),
        speed=VECTOR,
        gear=spaces.Discrete(4, start=-1),
        dials=spaces.Tuple((spaces.MultiDiscrete([2, 3], start=[5, 1]), spaces.MultiBinary(2))),
        action_mask=spaces.MultiBinary(3),
    )
    actions, masks = spaces.Discrete(3, start=7), {"masked": True, "mask_path": ("action_mask",)}
    policy = untrained(agents.DQN(normalize=True), space, actions, **masks)
    model, obs = export(policy), sample(space)
    found = model.run(
        {
            "obs.image": obs["image"],
            "obs.speed": obs["speed"],
            "obs.gear": obs["gear"],
            "obs.dials.0": obs["dials"][0],
            "obs.dials.1": obs["dials"][1].astype(np.float32),
            "obs.action_mask": obs["action_mask"].astype(np.float32),
        }
    )
    assert_agrees(found, policy.predict(obs))
    assert (found["action"] != 7 + found["scores"].argmax(axis=1)).any()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_stack_of_frames_goes_through_one_torso(export):
    torso = {"torso": "impala", "torso.channels": [2], "torso.spectral_norm": True}
    space = spaces.Box(0, 255, (4, 21, 20), np.uint8)
    policy = untrained(agents.QRDQN(), space, changes=torso | {"torso.pooled_size": 3})
    model, obs = export(policy), sample(space)
    assert_agrees(model.run({"obs": obs}), policy.predict(obs, levels=model.levels))
    nodes = pytest.importorskip("onnx").load("policy/model.onnx").graph.node
    assert sum(node.op_type == "Conv" for node in nodes) == 5


@pytest.mark.slow
def test_iqn_with_another_risk_measure_from_the_command_line(cli, onnxruntime):
    run, obs = train(agent="iqn", steps=4), sample(VECTOR)
    risk = ["--agent.risk=cvar", "--agent.risk.level=0.1"]
    status, out, _ = cli("export", "run", "--out=policy", "--format=onnx", *risk)
    assert (status, "model.onnx" in out) == (0, True)
    model = Model(onnxruntime, "policy")
    found = model.run({"obs": obs})
    averse = bellmax.load(run, risk=agents.CVaR(level=0.1))
    assert_agrees(found, averse.predict(obs, levels=model.levels))
    assert np.abs(found["scores"] - found["q_values"]).max() > 1e-3
    assert (model.manifest["risk"], model.manifest["risk.level"]) == ("cvar", 0.1)


@pytest.mark.slow
def test_a_bfloat16_c51_with_a_risk_measure_is_exported_in_float32(export):
    policy = untrained(agents.C51(), changes={"torso.dtype": "bfloat16"})
    model, obs = export(policy, risk="wang"), sample(VECTOR)
    exact = untrained(agents.C51(), changes={"risk": "wang"})
    assert_agrees(model.run({"obs": obs}), exact.predict(obs, levels=model.levels))


@pytest.mark.slow
def test_a_recurrent_agent_carries_its_memory(export):
    run = bellmax.train(out="run", settings=TINY_PPO | {"steps": 48}, progress=False)
    model, policy = export(run), bellmax.load(run)
    own, memory = np.float32([model.manifest["inputs"]["memory_in"]["first"]] * ROWS), None
    for time in range(5):
        obs = sample(VECTOR, time)
        found = model.run({"obs": obs, "memory_in": own})
        expected = policy.predict(obs, memory=memory)
        assert_agrees(found, expected)
        own, memory = found["memory"], expected.memory


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [{}, pytest.param({"memory": "gru", "ensemble": "bootstrap"}, marks=pytest.mark.exhaustive)],
    ids=len,
)
def test_static_cvar_takes_the_last_reward(export, parts):
    policy = untrained(agents.QRDQN(), changes={"risk": "static_cvar", "head.kappa": 0} | parts)
    model, rng = export(policy), np.random.default_rng(0)
    own = np.float32([model.manifest["inputs"]["memory_in"]["first"]] * ROWS)
    memory, reward = None, np.ones(ROWS, np.float32)
    for time in range(4):
        obs = sample(VECTOR, time)
        found = model.run({"obs": obs, "memory_in": own, "reward": reward})
        expected = policy.predict(obs, memory=memory, levels=model.levels)
        assert_agrees(found, expected)
        reward = rng.standard_normal(ROWS, np.float32) / 10
        own, memory = found["memory"], policy.remember(reward, expected.memory)
    assert own[:, -4].all()  # What each episode has earned.


@pytest.mark.slow
@pytest.mark.parametrize(
    "actions",
    [
        spaces.MultiDiscrete([2, 3], start=[1, -1], dtype=np.int32),
        spaces.MultiDiscrete([20] * 4),  # Too many to list.
        spaces.Tuple((spaces.Discrete(3, start=2), spaces.MultiBinary(2))),
    ],
)
def test_actions_with_parts_under_a_mask(export, actions):
    policy = untrained(agents.DQN(branching=True), actions=actions, masked=True)
    model, obs = export(policy), sample(VECTOR)
    mask = np.random.default_rng(0).random((ROWS, sum(policy.learner.spec.choices))) < 0.5
    mask[:, 1] = True
    expected = policy.predict(obs, mask=mask)
    is_tuple = isinstance(actions, spaces.Tuple)
    joined = np.array([np.hstack(action) for action in expected.actions]) if is_tuple else None
    assert_agrees(model.run({"obs": obs, "mask": mask}), expected, joined)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* in the data")
@pytest.mark.parametrize(
    "labels", [["call", "hold", "mail"], pytest.param([5, 10, 25], marks=pytest.mark.exhaustive)]
)
def test_a_table_with_gaps_and_labels(cli, export, labels):
    rng, size = np.random.default_rng(0), 200
    table = pd.DataFrame(
        {
            "Age": np.where(rng.random(size) < 0.3, np.nan, rng.normal(50, 10, size)),
            "Land": rng.choice(["NA", "DE"], size),
            "Income": rng.normal(5000, 900, size),
        }
    )
    table.assign(a=rng.choice(labels, size), r=1).to_csv("logs.csv")
    columns = ["--obs=age,land,income", "--action=a", "--reward=r"]
    assert cli("data", "import", "logs.csv", *columns, "--out=data")[0] == 0
    small = ["--updates=2", "--agent.torso.sizes=16"]
    assert cli("train", "--agent=bc", "--data=data", *small, "--out=run")[0] == 0
    table.loc[0, "Income"], table.loc[1, "Land"] = np.nan, "FR"

    model, expected = export("run"), bellmax.load("run").predict(table)
    lands = pd.Index(model.manifest["inputs"]["obs.land"]["labels"])
    found = model.run(
        {
            "obs.age": table["Age"].to_numpy(np.float32),
            "obs.land": lands.get_indexer(table["Land"]),
            "obs.income": table["Income"].to_numpy(np.float32),
        }
    )
    assert model.manifest["outputs"]["action"]["labels"] == labels
    assert_agrees(found, expected, expected.indices if labels[0] == "call" else None)


class Pooled(nn.Module):
    @nn.compact
    def __call__(self, obs, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3))(obs / 255))
        x = nn.avg_pool(nn.max_pool(x, (2, 2), (2, 2)), (3, 3), (2, 2), "SAME")
        return nn.MultiHeadDotProductAttention(2)(x.reshape(len(x), -1, 4)).reshape(len(x), -1)


@pytest.mark.slow
def test_a_users_module(export):
    space = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    policy, obs = untrained(agents.DQN(), space, changes={"torso": Pooled}), sample(space)
    assert_agrees(export(policy).run({"obs": obs}), policy.predict(obs))


class Remainder(Torso):
    def encode(self, images, vector):
        return vector % 0.3


@pytest.mark.slow
def test_an_operation_that_needs_a_known_batch_size(export):
    policy, obs = untrained(agents.DQN(), changes={"torso": Remainder}), sample(VECTOR)
    assert_agrees(export(policy).run({"obs": obs}), policy.predict(obs))


@pytest.mark.slow
def test_a_network_that_cannot_be_converted_leaves_nothing(export):
    policy = untrained(agents.DQN(), changes={"torso": CallsPython})
    with pytest.raises(UserError, match=r"cannot be converted .*pure_callback.* --format=jax"):
        export(policy)
    assert not any(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("_best_action", lambda spec, scores, mask: scores.argmin(), "actions are not the best"),
        ("_stored_values", lambda spec, given: [1.02 * given["obs"]], "scores differ"),
    ],
)
def test_a_model_that_fails_its_check_leaves_nothing(export, monkeypatch, name, fault, message):
    monkeypatch.setattr(f"bellmax.exporting.onnx_format.step.{name}", fault)
    with pytest.raises(UserError, match=f"failed its check .*{message}"):
        export(untrained(agents.DQN()))
    assert not any(Path().iterdir())
