"""Checking whether the logs have enough similar rows to support an action in a new row."""

import numpy as np
from sklearn import ensemble, neighbors

from bellmax.datasets import Episodes, layout
from bellmax.offline.evaluation.estimation.logs import Logs
from bellmax.offline.evaluation.estimation.models import rare_probability
from bellmax.spaces.spec import Spec

UNLIKE = "unlike any logged row"
RARE = "the logs hardly took this action in such rows"
_MAX_STEPS = 200_000
_MIN_ROWS = 5
_LANDMARKS = 2_000
_FOREST_ROWS = 30_000
_TREES = 30
_LEAF_ROWS = 10


def unusual_cells(spec: Spec, obs: np.ndarray) -> np.ndarray:
    """Describes each row's first cell that is unlike the training data, or gives ""."""
    found = np.full(len(obs), "", object)
    for column, values in reversed(list(zip(spec.columns, obs.T, strict=True))):
        if column.labels:
            found[values < 0] = f"its {column.name} is not among the logs' categories"
        else:
            found[column.is_far(values)] = f"its {column.name} is far outside the logs"
    return found


def why_not(episodes: Episodes, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Returns `UNLIKE`, `RARE` or "" for each packed observation, [B, ...], and action, [B]."""
    episodes = episodes.at_most(_MAX_STEPS)
    logs, states = Logs(episodes), layout.hash_rows(obs)
    if logs.is_table:
        known = layout.hash_rows(episodes.obs(logs.rows[: len(logs)]))
        pairs = np.sort(layout.hash_rows(known, logs.action))
        wanted = layout.hash_rows(states, action)
        counts = pairs.searchsorted(wanted, "right") - pairs.searchsorted(wanted)
        is_unlike, is_rare = ~np.isin(states, known), counts < _MIN_ROWS
    else:
        point, sample = logs.project(obs), slice(None, len(logs), len(logs) // _FOREST_ROWS + 1)
        forest = ensemble.RandomForestClassifier(
            _TREES, min_samples_leaf=_LEAF_ROWS, max_samples=0.5, random_state=0
        )
        forest.fit(logs.point[sample], logs.action[sample])
        probabilities = np.zeros((len(obs), logs.num_actions), np.float32)
        probabilities[:, forest.classes_] = forest.predict_proba(point)
        is_rare = probabilities[np.arange(len(obs)), action] < rare_probability(logs.num_actions)
        is_unlike = _is_remote(point, np.random.default_rng(0).permutation(logs.point))
    return np.select([is_unlike, is_rare], [UNLIKE, RARE], "")


def _is_remote(points: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """Flags the points much further from the logged ones than those are from each other."""
    count = min(_LANDMARKS, len(logged) // 2)
    nearest = neighbors.NearestNeighbors(n_neighbors=1, algorithm="brute").fit(logged[:count])
    distances, usual = (nearest.kneighbors(x)[0][:, 0] for x in (points, logged[count : 2 * count]))
    return distances > 1.5 * np.quantile(usual, 0.995) + 1e-3
