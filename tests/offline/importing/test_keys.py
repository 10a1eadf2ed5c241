"""Episodes' names, clusters and times, against the cells that they came from."""

import datetime
import functools

import numpy as np
import pandas as pd
import pytest

import bellmax
from bellmax import UserError
from bellmax.datasets.layout import hash_texts

ROLES = {"obs": "x", "action": "a", "reward": "r"}
TABLE = {
    "id": [12345678901234, 12345678901234, 8, 9],
    "shop": ["north", "", "south", "north"],
    "day": ["2024-01-03", "2024-01-02", "2024-02-01", "2024-03-01"],
    "x": [0, 1, 2, 3],
    "a": [0, 1, 0, 1],
    "r": [1, 2, 10, 20],
}


def by_return(data, extra):
    episodes = data.episodes
    return dict(zip(episodes.returns().tolist(), episodes.extras[extra].tolist(), strict=True))


def hashed(*texts):
    return dict(zip((3, 10, 20), hash_texts(texts).tolist(), strict=True))


def test_an_id_has_the_same_hash_in_every_format():
    frame = pd.DataFrame(TABLE)
    frame.to_csv("logs.csv")
    frame.to_parquet("logs.parquet")
    frame.astype({"id": float}).to_csv("floats.csv")
    sources = (frame, frame.astype({"id": float}), "logs.csv", "floats.csv", "logs.parquet")
    for number, source in enumerate(sources):
        data = bellmax.import_data(source, out=str(number), episode="id", **ROLES)
        assert by_return(data, "names") == hashed("12345678901234", "8", "9")


def test_the_pieces_of_an_episode_share_its_name():
    table = {"id": ["u"] * 3, "x": [0, 1, 2], "a": [0, 1, 0], "r": [1, None, 2]}
    data = bellmax.import_data(table, out="data", episode="id", missing_reward="drop", **ROLES)
    assert data.episodes.extras["names"].tolist() == hash_texts(["u", "u"]).tolist()


def test_each_episode_has_its_cluster_and_its_first_time():
    options = {"episode": "id", "cluster": "shop", "time": "day", "obs": "x"}
    data = bellmax.import_data(TABLE, out="data", **ROLES | options)
    assert by_return(data, "clusters") == hashed("north", "south", "north")
    days = [datetime.datetime(2024, *day, tzinfo=datetime.UTC) for day in ((1, 2), (2, 1), (3, 1))]
    assert by_return(data, "times") == {
        3: days[0].timestamp(),
        10: days[1].timestamp(),
        20: days[2].timestamp(),
    }
    assert data.origin["cluster"] == "shop"


def test_one_step_rows_may_have_a_time():
    data = bellmax.import_data(TABLE | {"t": [4, 3, 2, 1.5]}, out="data", time="t", **ROLES)
    assert by_return(data, "times") == {1: 4, 2: 3, 10: 2, 20: 1.5}
    assert "names" not in data.episodes.extras


@pytest.mark.parametrize(
    ("shops", "message"),
    [
        (["n", "s", "s", "n"], "Row 2, column 'shop': 's' is not the cluster"),
        (["n", "n", "", "n"], "Row 3, column 'shop'.*--missing_id=drop"),
    ],
)
def test_an_episode_must_lie_in_one_cluster(shops, message):
    with pytest.raises(UserError, match=message):
        bellmax.import_data(TABLE | {"shop": shops}, out="d", episode="id", cluster="shop", **ROLES)


def test_a_share_keeps_whole_clusters():
    rows = np.arange(1_000)
    table = {"school": rows % 100, "x": rows, "a": rows % 3, "r": rows}
    data = bellmax.import_data(table, out="data", cluster="school", share=0.3, **ROLES)
    sizes = np.unique(data.episodes.extras["clusters"], return_counts=True)[1]
    assert set(sizes) == {10}
    assert 15 < len(sizes) < 45


def push(obs, side):
    return side


def test_collected_episodes_share_names_only_with_the_same_environment_policy_and_seed():
    def names(out, run=None, env="CartPole-v1", episodes=2, **options):
        data = bellmax.collect(run, env=env, episodes=episodes, out=out, progress=False, **options)
        return set(data.episodes.extras["names"].tolist())

    first = names("first")
    assert first < names("longer", episodes=3)
    others = [
        names("seed", seed=1),
        names("env", env="FrozenLake-v1"),
        names("limit", settings={"max_episode_steps": 5}),
        names("left", functools.partial(push, side=0)),
        names("right", functools.partial(push, side=1)),
    ]
    assert len(first.union(*others)) == 12
    assert names("again", functools.partial(push, side=1)) == others[-1]
