"""Whether the logs back an action in a new state."""

import dataclasses

import numpy as np
from scipy.spatial import distance

from bellmax.datasets import Episodes, layout
from bellmax.offline.evaluation.estimation import behaviour
from bellmax.offline.evaluation.estimation.logs import Logs

UNLIKE = "unlike any logged row"
RARE = "the logs hardly took this action in such rows"
_MOST_STEPS = 200_000
_FEWEST_ROWS = 5
_LANDMARKS = 2_000
_CHUNK = 2_000


def doubts(episodes: Episodes, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
    """For packed observations [B, ...] and actions [B]: `UNLIKE`, `RARE`, or "" where they do."""
    episodes = episodes.at_most(_MOST_STEPS)
    logs = Logs.of(episodes)
    if logs.is_table:
        known, asked = (layout.hash_rows(x) for x in (episodes.obs(logs.rows[: len(logs)]), obs))
        pairs = np.sort(layout.hash_rows(known, logs.action))
        wanted = layout.hash_rows(asked, action)
        counts = pairs.searchsorted(wanted, "right") - pairs.searchsorted(wanted)
        is_unlike, is_rare = ~np.isin(asked, known), counts < _FEWEST_ROWS
    else:
        rng, point = np.random.default_rng(0), logs.project(obs)
        # A mask that leaves only one action is no sign that the logs took it.
        habits = behaviour.Learned(dataclasses.replace(logs, mask=None), rng)
        chance = habits.chance_at(point, action)
        is_rare = chance < behaviour.rare_chance(logs.num_actions)
        is_unlike = _is_remote(point, logs.point[rng.permutation(len(logs.point))])
    return np.select([is_unlike, is_rare], [UNLIKE, RARE], "")


def _is_remote(points: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """Whether each is much further from the logged points than nearly all of those are."""
    count = min(_LANDMARKS, len(logged) // 2)

    def gaps(asked: np.ndarray) -> np.ndarray:
        parts = np.array_split(asked, len(asked) // _CHUNK + 1)
        return np.concatenate([distance.cdist(x, logged[:count]).min(axis=1) for x in parts])

    return gaps(points) > 1.5 * np.quantile(gaps(logged[count : 2 * count]), 0.995) + 1e-3
