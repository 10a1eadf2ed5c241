"""Exports in the JAX format: their content, running them without Bellmax, and their check."""

import ast
import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import bellmax
from bellmax import UserError, agents
from bellmax.agents import Weights, states
from bellmax.exporting import source
from bellmax.exporting.runtime import Policy
from bellmax.networks import Torso
from bellmax.runs.reading import Trained
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from bellmax.storage import exports
from tests import tasks
from tests.helpers import ROOT, TINY_PPO, assert_identical, flags, train
from tests.training.test_offline import SMALL

FORMAT_1 = ROOT / "tests/data/policy-format-1"


def without_bellmax(folder, code):
    """Evaluates `code` in a process that has the exported `policy`, but cannot import Bellmax."""
    start = "import json, sys; sys.modules.update(bellmax=None, flax=None, gymnasium=None)"
    script = f"{start}\nfrom policy import Policy\npolicy = Policy()\nprint(json.dumps({code}))"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.filterwarnings("error:.*far outside")
@pytest.mark.exhaustive
def test_from_a_csv_file_to_a_verdict_and_an_exported_policy(cli):
    """Calls work in Namibia, mail works if the age is unknown, and otherwise holding does."""
    rng, size = np.random.default_rng(0), 3000
    age = np.where(rng.random(size) < 0.3, np.nan, rng.normal(5000, 10, size))
    land, action = rng.choice(["NA", "DE"], size), rng.choice(["call", "hold", "mail"], size)
    best = np.where(land == "NA", "call", np.where(np.isnan(age), "mail", "hold"))
    pd.DataFrame({"Age": age, "Land": land, "a": action, "r": action == best}).to_csv("logs.csv")
    status, out, _ = cli(
        *["data", "import", "logs.csv", "--obs=age,land", "--action=a", "--reward=r", "--out=data"]
    )
    assert (status, "3,000 rows read = 3,000 used + 0 dropped" in out) == (0, True)
    assert (
        cli("train", "--agent=cql", "--data=data", "--updates=600", *flags(SMALL), "--out=run")[0]
        == 0
    )
    found = json.loads(cli("ope", "run", "--data=data", "--json")[1])
    assert (found["verdict"], found["episodes"], found["propensities"]) == (
        "better",
        600,
        "estimated",
    )
    assert found["logged_value"] == pytest.approx((action == best).mean())
    assert found["interval"][0] < 1 < found["interval"][1]
    assert "Hidden confounding" in cli("ope", "run")[1]

    assert cli("export", "run", "--out=policy")[0] == 0
    rows = [
        {"Age": 5000, "Land": "NA"},
        {"age": None, "land": " DE"},
        {"Age": "5001", "Land": "DE"},
    ]
    unseen = {"Age": 5000, "Land": "FR"}
    code = f"[*map(policy.act, {rows}), policy.q_values({unseen}).tolist()]"
    (*actions, values), err = without_bellmax("policy", code)
    assert actions == [bellmax.load("policy").act(row) for row in rows] == ["call", "mail", "hold"]
    assert "land = 'FR' was not in the data" in err
    with pytest.warns(UserWarning, match="'FR' was not in the data"):
        assert_allclose(values, bellmax.load("run").q_values(unseen), atol=1e-5)
    with pytest.raises(UserError, match="it lacks land"):
        bellmax.load("run").act({"Age": 1})


@pytest.mark.slow
def test_an_exported_recurrent_policy_remembers():
    run = bellmax.train(out="run", settings=TINY_PPO, progress=False)
    policy, obs = bellmax.load(run), [0.1, 0.0, 0.1, 0.0]
    steps = f"[(policy.scores({obs}).tolist(), policy.act({obs}))[0] for _ in range(3)]"
    scores, _ = without_bellmax(bellmax.export(run, out="policy"), f"policy.reset() or {steps}")
    policy.reset()
    expected = [(policy.probabilities(obs), policy.act(obs))[0] for _ in range(3)]
    assert_allclose(np.diff(scores), np.diff(np.log(expected)), atol=1e-5)
    assert scores[0] != scores[1]


@pytest.mark.slow
@pytest.mark.accelerator(2)
@pytest.mark.exhaustive
def test_an_exported_convolution_agrees():
    run = train(env="benchmarks.unknown:Catch", steps=4, changes={"agent": "iqn"})
    obs = np.random.default_rng(0).integers(255, size=(32, 32, 1), dtype=np.uint8)
    exported, policy = Policy(bellmax.export(run, out="policy")), bellmax.load(run)
    assert_allclose(exported.q_values(obs), policy.q_values(obs), atol=1e-5)
    assert exported.actions == [-1, 0, 1]


@pytest.mark.slow
def test_a_torso_without_parameters_is_exported_and_loaded():
    settings = TINY_PPO | {"steps": 48, "agent.torso.sizes": [], "agent.memory": None}
    del settings["agent.memory.size"]
    run, obs = bellmax.train(out="run", settings=settings, progress=False), [0.1, -0.2, 0.05, 1]
    folder, policy = bellmax.export(run, out="policy"), bellmax.load(run)
    assert_identical(bellmax.load(folder).weights, policy.weights)
    assert_allclose(Policy(folder).scores(obs), policy.scores(obs), atol=1e-6)


def camera():
    image = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    return tasks.Spaces(spaces.Dict(image=image, speed=spaces.Box(-1, 1, (3,))))


@pytest.mark.slow
def test_an_export_takes_an_image_with_a_vector():
    run, (obs, _) = train(env=camera, steps=4), camera().reset(seed=0)
    exported, policy = Policy(bellmax.export(run, out="policy")), bellmax.load(run)
    assert_allclose(exported.q_values(obs), policy.q_values(obs), atol=1e-5)
    assert exported.act(obs) == policy.act(obs)
    with pytest.raises(UserError, match="NaN"):
        exported.act(obs | {"speed": [0, np.nan, 0]})
    with pytest.raises(UserError, match="no return distribution"):
        exported.quantiles(obs, [0.5])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("agent", ["qrdqn", "c51"])
def test_quantiles_at_any_number_of_levels(agent):
    run, obs = train(agent=agent, steps=4), [0.1, -0.2, 0.05, 1]
    exported, policy = Policy(bellmax.export(run, out="policy")), bellmax.load(run)
    levels = [0, 0.1, 0.35, 0.77, 0.999]
    assert_allclose(exported.quantiles(obs, levels), policy.quantiles(obs, levels), atol=1e-5)


@pytest.mark.slow
def test_format_1_runs_alone_and_through_load_and_after_a_new_export():
    shutil.copytree(FORMAT_1, "old")
    rows = [{"x": x, "city": city} for x in (-1, 1, None) for city in ("NA", "b")]
    (actions, scores), _ = without_bellmax(
        "old", f"[[*map(policy.act, {rows})], [policy.scores(r).tolist() for r in {rows}]]"
    )
    for policy in (bellmax.load("old"), Policy("old"), Policy(bellmax.export("old", out="new"))):
        found = policy.predict(rows)
        assert found.actions.tolist() == actions
        assert_allclose(found.scores, scores, atol=1e-5)


@pytest.mark.slow
def test_an_export_is_repeatable_and_holds_nothing_else(request):
    jax.config.update("jax_traceback_in_locations_limit", 100)  # As it is outside the tests.
    request.addfinalizer(lambda: jax.config.update("jax_traceback_in_locations_limit", 0))
    run = train(steps=4)
    assert bellmax.export(run, out="policy") == bellmax.export(run, out="policy")
    names = sorted(path.name for path in Path("policy").iterdir())
    assert names == ["policy.json", "policy.py", "program.jax", "weights.npz"]
    assert str(ROOT).encode() not in Path("policy/program.jax").read_bytes()


@pytest.mark.parametrize("fails", ["jax.export.deserialize", "jax.export.Exported.call"])
def test_a_program_that_this_jax_cannot_read_names_the_version_that_can(monkeypatch, fails):
    def refuse(*_):
        raise NotImplementedError("unsupported version")

    monkeypatch.setattr(fails, refuse)
    with pytest.raises(UserError, match=r"pip install jax==0\.10\.2, or .* bellmax export"):
        Policy(FORMAT_1)


@pytest.mark.slow
def test_an_export_keeps_a_new_risk_measure_and_gives_quantiles(cli):
    run, obs = train(agent="iqn", steps=4), [0.1, -0.2, 0.05, 1]
    assert cli("export", "run", "--out=averse", "--agent.risk=cvar")[0] == 0
    assert cli("export", "averse", "--out=policy", "--agent.risk.level=0.1")[0] == 0
    expected = bellmax.load(run, risk=agents.CVaR(level=0.1)).scores(obs)
    assert np.abs(expected - bellmax.load("averse").scores(obs)).max() > 1e-4
    for policy in (Policy("policy"), bellmax.load("policy")):
        assert_allclose(policy.scores(obs), expected, atol=1e-6)
    levels = [0, 0.1, 0.35, 0.77, 0.999]
    quantiles = bellmax.load(run).quantiles(obs, levels)
    assert_allclose(Policy("policy").quantiles(obs, levels), quantiles, atol=1e-5)


@pytest.mark.slow
def test_the_best_checkpoint_and_a_policy_object_are_exported(cli):
    run, obs = train(eval_episodes=1, eval_steps=40), [0.1, -0.2, 0.05, 1]
    best, last = bellmax.load(run, checkpoint="best"), bellmax.load(run)
    assert np.abs(best.scores(obs) - last.scores(obs)).max() > 1e-3
    assert cli("export", "run", "--out=best", "--checkpoint=best")[0] == 0
    assert_allclose(Policy("best").scores(obs), best.scores(obs), atol=1e-5)

    folder = bellmax.export(bellmax.Policy(last.learner, best.weights), out="own")
    for policy in (Policy(folder), bellmax.load(folder)):
        assert_allclose(policy.scores(obs), best.scores(obs), atol=1e-5)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--format=tflite", "must be jax or onnx"),
        ("--agent.risk=cvar", "bc agent has no return distribution"),
        ("--agent.gamma=0.5", "no setting --agent.gamma"),
        ("--checkpoint=best", "is an export, with one policy"),
    ],
)
def test_a_bad_flag_is_explained(cli, flag, message):
    status, _, err = cli("export", str(FORMAT_1), "--out=policy", flag)
    assert (status, message in err, Path("policy").exists()) == (2, True, False)


def test_the_assembled_file_defines_no_name_twice_and_imports_only_numpy_and_jax():
    names, packages = [], set()
    for node in ast.parse(source.assemble()).body:
        if isinstance(node, ast.Assign):
            names += [x.id for x in ast.walk(node.targets[0]) if isinstance(x, ast.Name)]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            packages.add(ast.unparse(node).split()[1].split(".")[0])
    assert len(names) == len(set(names))
    assert packages - sys.stdlib_module_names == {"jax", "numpy"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'found["scores"]', b'-found["scores"]', "its scores differ"),
        (b"name: found[name]", b"name: found[name] * (len(obs) < 9)", "q_values .* batch of 9"),
        (b"import hashlib", b"", "NameError"),
    ],
)
def test_an_export_that_fails_its_check_leaves_no_folder(monkeypatch, old, new, message):
    run, broken = train(steps=4), source.assemble().replace(old, new)
    monkeypatch.setattr(source, "assemble", lambda: broken)
    with pytest.raises(UserError, match=f"failed its check .*{message}"):
        bellmax.export(run, out="new/policy")
    assert [path.name for path in Path().iterdir()] == ["run"]


class CallsPython(Torso):
    def encode(self, images, vector):
        return jax.pure_callback(np.tanh, vector, vector, vmap_method="expand_dims")


@pytest.mark.slow
def test_a_network_that_cannot_be_serialized_gets_a_one_line_error(cli):
    train(steps=60, changes={"agent.torso": CallsPython})
    status, _, err = cli("export", "run", "--out=policy")
    assert (status, len(err.splitlines()), "without callbacks" in err) == (2, 1, True)
    assert [path.name for path in Path().iterdir()] == ["run"]


class Everything(nn.Module):
    @nn.compact
    def __call__(self, obs):
        x = nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3), 2)(obs / 255))
        x = x.reshape(len(x), -1, 4) + nn.Embed(256, 4)(obs[:, 0, :1, 0].astype(int))
        x = nn.MultiHeadDotProductAttention(2)(x).reshape(x.shape[0], -1)
        return nn.SpectralNorm(nn.Dense(3))(x, update_stats=False)


ODD = {
    "a/b": {"c": np.float32(2), "c.npy": np.float32(3)},
    "a": {"b/c": np.int32([5]), "b": {"c": np.array(7, ml_dtypes.bfloat16)}},
    "0": {"10": np.uint8([11]), "9": np.array(True), "": np.zeros((0, 2), np.float32)},
    "empty": {"inner": {}},
    "none": None,
}


class EverythingLearner(agents.Learner):
    init = update = act = None

    def __init__(self, agent, spec):
        self.agent, self.spec = agent, spec

    def scores(self, weights, obs, *, memory=None):
        odd = weights.collections["odd"]
        assert jax.tree.structure(odd) == jax.tree.structure(ODD)
        variables = {"params": weights.params, "batch_stats": weights.collections["batch_stats"]}
        offset = sum(leaf.astype(jnp.float32).sum() for leaf in jax.tree.leaves(odd))
        return Everything().apply(variables, obs) + offset


class EverythingAgent(agents.Agent):
    def bind(self, spec):
        return EverythingLearner(self, spec)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_any_module_and_any_collections_are_exported():
    spec = Spec(fields=(Field(kind="image", shape=(6, 6, 1), dtype="uint8"),), action_sizes=(3,))
    obs = np.random.default_rng(0).integers(256, size=(5, 6, 6, 1), dtype=np.uint8)
    variables = jax.jit(Everything().init)(jax.random.key(0), obs)
    collections = {"batch_stats": variables["batch_stats"], "odd": ODD}
    weights = Weights(variables["params"], None, collections)
    settings = {"agent": f"{__name__}:EverythingAgent", "env": "CartPole-v1"}
    config = {"settings": settings, "spec": dataclasses.asdict(spec)}
    Path("first").mkdir()
    header = {"steps": 0, "updates": 0, "config": config}
    exports.write(Path("first"), header, states.to_plain(weights), {})

    folder = bellmax.export("first", out="policy")
    assert_identical(Trained.open(folder).weights["collections"]["odd"], ODD)
    expected = jax.jit(Everything().apply)(variables, obs) + (2 + 3 + 5 + 7 + 11 + 1)
    for policy in (Policy(folder), bellmax.load(folder)):
        assert_allclose(policy.predict(obs).scores, expected, atol=1e-5)
