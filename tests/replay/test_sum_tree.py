import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bellmax.replay import SumTree

CAPACITIES = [1, 7, 1000, 1025, 40_000]


@given(st.sampled_from(CAPACITIES), st.integers(0, 2**32))
def test_find_agrees_with_a_cumulative_sum(capacity, seed):
    rng, tree, model = np.random.default_rng(seed), SumTree(capacity), np.zeros(capacity)
    for _ in range(4):
        indices, priorities = rng.integers(capacity, size=30), rng.integers(0, 9, size=30)
        priorities[-1] = 1
        tree.update(indices, priorities)
        for index, priority in zip(indices, priorities, strict=True):
            model[index] = priority
    assert tree.total == model.sum()
    masses = np.arange(0.5, model.sum() + 0.1, 0.5)
    np.testing.assert_array_equal(tree.find(masses), model.cumsum().searchsorted(masses))


@pytest.mark.parametrize("capacity", CAPACITIES[1:])
def test_rounding_errors_do_not_accumulate(capacity):
    rng, tree = np.random.default_rng(0), SumTree(capacity)
    for _ in range(300):
        tree.update(rng.integers(capacity, size=64), 10 ** rng.uniform(-8, 8, 64))
    tree.update(np.arange(capacity), 0)
    tree.update([5], [1])
    assert tree.total == 1
    assert set(tree.sample(100, rng)) == {5}


@pytest.mark.parametrize("capacity", [1000, 40_000])
def test_a_partly_filled_tree_samples_in_proportion(capacity):
    tree = SumTree(capacity)
    tree.update([20, 21, 700], [1, 2, 7])
    drawn = tree.sample(1000, np.random.default_rng(0))
    assert [(drawn == leaf).sum() for leaf in (20, 21, 700)] == [100, 200, 700]
    assert tree.find([0, 10, 11]).tolist() == [20, 700, 700]


@given(st.integers(0, 2**32))
def test_rounding_never_reaches_an_empty_leaf(seed):
    rng, tree = np.random.default_rng(seed), SumTree(40_000)
    leaves = np.sort(rng.choice(40_000, 200, replace=False))
    tree.update(leaves, 10 ** rng.uniform(-20, 20, 200))
    edges = tree.get(leaves).cumsum()
    masses = np.concatenate([[0], edges, np.nextafter(edges, np.inf), np.nextafter(edges, 0)])
    assert (tree.get(tree.find(masses)) > 0).all()


@pytest.mark.parametrize(
    ("indices", "priorities"),
    [([1, 2], [1, bad]) for bad in (np.nan, np.inf, -1, 1e308)]
    + [([1, 2000], [1, 1]), ([-1], [1]), ([1, 2, 3], [1, 2])],
)
def test_bad_input_changes_nothing(indices, priorities):
    tree = SumTree(2000)
    tree.update([1], [3])
    with pytest.raises((ValueError, IndexError)):
        tree.update(indices, priorities)
    assert tree.total == tree.get(1) == 3


def test_an_empty_tree_refuses_to_draw():
    tree = SumTree(2000)
    tree.update([1], [3])
    tree.clear()
    with pytest.raises(ValueError, match="zero"):
        tree.sample(1, np.random.default_rng(0))


def test_a_very_large_update_keeps_the_last_of_repeated_indices():
    tree, indices = SumTree(5000), np.arange(30_000) % 5000
    tree.update(indices, np.arange(30_000.0))
    assert tree.get(np.arange(5000)).tolist() == list(range(25_000, 30_000))
    assert tree.total == sum(range(25_000, 30_000))


def test_a_tree_that_is_refilled_at_once_draws_the_same():
    """Resuming a run refills the tree in this way."""
    rng, tree, refilled = np.random.default_rng(0), SumTree(40_000), SumTree(40_000)
    for size in rng.integers(1, 50, 300):
        tree.update(rng.integers(2_000, size=size), 10 ** rng.uniform(-3, 3, size))
    refilled.update(np.arange(40_000), tree.get(np.arange(40_000)))
    edges = tree.get(np.arange(2_000)).cumsum()
    assert tree.total == refilled.total
    np.testing.assert_array_equal(tree.find(edges), refilled.find(edges))
