import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import bellmax
from bellmax import UserError
from bellmax.api import EvalOptions
from bellmax.config import Config
from bellmax.hardware.hosts import Topology
from bellmax.settings.base import fields
from bellmax.spaces import limits
from tests.helpers import ROOT, TINY, train
from tests.tasks import Spaces

TWO = spaces.Discrete(2)


def documented():
    """The limit and the flags in each row of the manual's table."""
    section = (ROOT / "docs/configuration.md").read_text().split("### Limits")[1].split("###")[0]
    rows = re.findall(r"^\|.*\| ([\d,]+) \|(.*)\|$", section, re.M)
    return [(int(limit.replace(",", "")), re.findall(r"--([\w.]+)", x)) for limit, x in rows]


def upper_bounds(cls, prefix=""):
    """The flag and the upper bound of each size setting of any built-in part."""
    for name, field in fields(cls).items():
        if (bound := field.metadata.get("at_most", 0)) > 20:
            yield prefix + name, bound
        for choice in field.family.choices.values() if field.family else ():
            if choice.__module__.startswith("bellmax."):
                yield from upper_bounds(choice, f"{prefix}{name}.")


def test_the_manual_lists_every_limit_and_every_bounded_flag():
    rows = documented()
    assert [limit for limit, _ in rows] == [x for name, x in vars(limits).items() if name.isupper()]
    listed = {(flag, limit) for limit, flags in rows for flag in flags}
    assert listed == {*upper_bounds(Config), *upper_bounds(Topology)}


def nested(space, wrap):
    for _ in range(400):
        space = wrap(space)
    return space


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Spaces(spaces.Discrete(10**9)), "1,000,000,000 features.*--wrappers"),
        (lambda: Spaces(spaces.MultiDiscrete([10**6] * 3)), "3,000,000 features"),
        (lambda: Spaces(spaces.Box(0, 1, (0,))), "observation space is empty"),
        (lambda: Spaces(spaces.Tuple([spaces.Box(0, 1, (3, 0))])), "observation space is empty"),
        (lambda: Spaces(spaces.MultiBinary((4000, 4000, 3))), "48,000,000 numbers.*--wrappers"),
        (lambda: Spaces(spaces.Tuple([TWO] * 5_000)), "5,000 fields.*FlattenObservation"),
        (lambda: Spaces(nested(TWO, lambda x: spaces.Dict(a=x))), "observation space is nested"),
        (lambda: Spaces(TWO, nested(TWO, lambda x: spaces.Tuple([x]))), "action space is nested"),
        (lambda: Spaces(TWO, spaces.MultiBinary(10**5)), "100,000 dimensions"),
        (lambda: Spaces(TWO, spaces.MultiDiscrete([10**5] * 30)), r"1\.0e\+150 different"),
        (
            lambda: Spaces(TWO, spaces.Tuple([spaces.MultiDiscrete([])])),
            "action space has an empty array",
        ),
    ],
)
def test_an_absurd_space_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        bellmax.train("dqn", make, dry_run=True, progress=False)


def test_stacked_frames_count_towards_the_limit():
    with pytest.raises(UserError, match="Lower --frame_stack"):
        train(env=lambda: Spaces(spaces.Discrete(10**5)), frame_stack=100)


@pytest.mark.parametrize(
    ("agent", "flag", "value"),
    [
        ("dqn", "agent.torso.sizes", (8,) * 5_000),
        ("btr", "agent.torso.channels", (8,) * 100),
        ("qrdqn", "agent.head.num_quantiles", 65_536),
        ("bootdqn", "agent.ensemble.members", 50_000),
        ("recurrent_ppo", "agent.epochs", 10**6),
        ("pqn", "agent.epochs", 10**6),
        ("dqn", "eval_episodes", 2 * 10**9),
        ("dqn", "wrappers", ("FlattenObservation",) * 5_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_setting_is_refused_with_its_flag_named(agent, flag, value):
    torso = {"agent.torso": "impala"} if agent == "btr" else {}
    with pytest.raises(UserError, match=f"^--{flag} "):
        bellmax.configure(agent=agent, env="CartPole-v1", settings={flag: value} | torso)


def test_absurd_studies_and_evaluations_are_refused():
    with pytest.raises(UserError, match=r"100,000 runs.*--grid"):
        grid = {"batch_size": range(1, 501)}
        bellmax.sweep("dqn,iqn", "CartPole-v1", seeds="0-99", grid=grid, out="study")
    with pytest.raises(UserError, match="--grid"):
        bellmax.sweep("dqn", "CartPole-v1", grid={"steps": range(10**12)}, out="study")
    with pytest.raises(UserError, match="--seeds"):
        bellmax.sweep("dqn", "CartPole-v1", seeds=range(10**12), out="study")
    with pytest.raises(UserError, match="--trials"):
        bellmax.tune("dqn", "CartPole-v1", trials=10**5, out="study")
    with pytest.raises(UserError, match="--episodes"):
        EvalOptions(episodes=2 * 10**9)
    assert not Path("study").exists()


@pytest.mark.parametrize("source", ["t.csv", "t.txt", "t.jsonl", "t.parquet", "dict"])
def test_a_table_with_too_many_columns_is_refused(source, monkeypatch):
    monkeypatch.setattr(limits, "MOST_COLUMNS", 50)
    names = ["a", "r", *(f"f{index}" for index in range(49))]
    table = {name: [0, 1] for name in names}
    for path, separator in (("t.csv", ","), ("t.txt", " ")):
        Path(path).write_text(f"Title\n{separator.join(names)}\n{separator.join('1' * 51)}\n")
    Path("t.jsonl").write_text("\n".join(json.dumps({name: 1}) for name in names))
    pq.write_table(pa.table(table), "t.parquet")
    with pytest.raises(UserError, match=r"51 columns, and the limit is 50\..*--obs"):
        source = table if source == "dict" else source
        bellmax.import_data(source, out="data", obs="f*", action="a", reward="r")


def test_separators_within_a_quoted_cell_are_not_counted_as_columns(monkeypatch):
    monkeypatch.setattr(limits, "MOST_COLUMNS", 50)
    Path("t.csv").write_text(f'x,a,r,note\n1,0,1,"{"one, " * 99}"\n2,1,0,{"two " * 99}\n')
    assert len(bellmax.import_data("t.csv", out="data", obs="x", action="a", reward="r")) == 2


def test_empty_arrays_of_observations_are_refused():
    arrays = {"observations": np.zeros((2, 0)), "actions": [0, 1], "rewards": [0, 1]}
    with pytest.raises(UserError, match="observations are empty"):
        bellmax.import_data(arrays, out="data")


def test_an_empty_field_beside_others_is_accepted():
    observations = spaces.Dict(empty=spaces.Box(0, 1, (0,)), other=spaces.Box(0, 1, (4,)))
    settings = TINY | {"env": lambda: Spaces(observations)}
    bellmax.train(settings=settings, dry_run=True, progress=False)
