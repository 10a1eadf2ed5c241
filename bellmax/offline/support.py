"""Whether the logs back an action in a new state."""

import numpy as np
from sklearn import ensemble, neighbors

from bellmax.datasets import Episodes, layout
from bellmax.offline.evaluation.baselines import rare_probability
from bellmax.offline.evaluation.estimation.logs import Logs

UNLIKE = "unlike any logged row"
RARE = "the logs hardly took this action in such rows"
_MOST_STEPS = 200_000
_FEWEST_ROWS = 5
_LANDMARKS = 2_000
_FOREST_ROWS = 30_000
_TREES = 30
_LEAF_ROWS = 10


def doubts(episodes: Episodes, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    """For packed observations [B, ...] and actions [B]: `UNLIKE`, `RARE`, or "" where they do."""
    episodes = episodes.at_most(_MOST_STEPS)
    logs, asked = Logs.of(episodes), layout.hash_rows(obs)
    if logs.is_table:
        known = layout.hash_rows(episodes.obs(logs.rows[: len(logs)]))
        pairs = np.sort(layout.hash_rows(known, logs.action))
        wanted = layout.hash_rows(asked, action)
        counts = pairs.searchsorted(wanted, "right") - pairs.searchsorted(wanted)
        is_unlike, is_rare = ~np.isin(asked, known), counts < _FEWEST_ROWS
    else:
        point, few = logs.project(obs), slice(None, len(logs), len(logs) // _FOREST_ROWS + 1)
        forest = ensemble.RandomForestClassifier(
            _TREES, min_samples_leaf=_LEAF_ROWS, max_samples=0.5, random_state=0
        )
        forest.fit(logs.point[few], logs.action[few])
        probabilities = np.zeros((len(obs), logs.num_actions), np.float32)
        probabilities[:, forest.classes_] = forest.predict_proba(point)
        is_rare = probabilities[np.arange(len(obs)), action] < rare_probability(logs.num_actions)
        is_unlike = _is_remote(point, np.random.default_rng(0).permutation(logs.point))
    return np.select([is_unlike, is_rare], [UNLIKE, RARE], "")


def _is_remote(points: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """Whether each is much further from the logged points than nearly all of those are."""
    count = min(_LANDMARKS, len(logged) // 2)
    nearest = neighbors.NearestNeighbors(n_neighbors=1, algorithm="brute").fit(logged[:count])
    gaps, usual = (nearest.kneighbors(x)[0][:, 0] for x in (points, logged[count : 2 * count]))
    return gaps > 1.5 * np.quantile(usual, 0.995) + 1e-3
