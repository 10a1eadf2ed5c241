import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bellmax.spaces.acting import action_probabilities, choose_actions, greedy_actions

SCORES, MASK = np.array([[2.0, 9, 2, 1]]), np.array([[True, False, True, True]])


@pytest.mark.parametrize(
    ("mask", "expected"), [(MASK, [0.45, 0, 0.45, 0.1]), (None, [0.075, 0.775, 0.075, 0.075])]
)
def test_action_probabilities_match_the_frequencies_of_chosen_actions(mask, expected):
    assert_allclose(action_probabilities(SCORES, mask, 0.3), [expected])
    grid = (np.arange(60) + 0.5) / 60
    draws = np.reshape(np.meshgrid(grid, grid), (2, -1))
    masks = None if mask is None else mask.repeat(3600, axis=0)
    actions = choose_actions(SCORES.repeat(3600, axis=0), masks, 0.3, draws)
    assert_allclose(np.bincount(actions, minlength=4) / 3600, expected)


def test_policies_and_the_training_loops_break_ties_alike():
    rng = np.random.default_rng(0)
    scores, draws = rng.integers(3, size=(200, 5)).astype(float), rng.random((2, 200))
    mask = (rng.random((200, 5)) < 0.5) | np.eye(5, dtype=bool)[rng.integers(5, size=200)]
    for legal in (mask, None):
        expected = greedy_actions(scores, legal, draws[1])
        assert_array_equal(choose_actions(scores, legal, 0, draws), expected)


@pytest.mark.parametrize("score", [np.nan, -np.inf])
def test_a_mask_is_obeyed_even_if_the_scores_are_not_finite(score):
    chosen = choose_actions(
        np.full((1, 3), score), np.array([[0, 0, 1]], bool), 0, np.zeros((2, 1))
    )
    assert chosen.tolist() == [2]
