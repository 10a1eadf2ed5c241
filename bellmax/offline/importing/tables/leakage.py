"""Detecting target leakage: features that can be known only after the action."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from bellmax.offline.importing.propensities import MIN_ROWS, ROUNDING, contradiction
from bellmax.offline.importing.rows import Rows, sample_rows
from bellmax.spaces.columns import Column

_MAX_EXPLAINED = 0.9  # A feature that explains more of an outcome's variance gives it away.
_OUTCOME_WORDS = {"reward", "rewards", "outcome", "done", "terminated", "terminal", "next"}
_OUTCOME_WORDS |= {"churned", "clicked", "converted", "purchased", "died", "survived"}
_PROPENSITY_WORDS = {"propensity", "pscore", "logprob", "iptw", "ipw"}
_PAST_WORDS = {"last", "past", "prev", "previous", "prior", "lag", "before", "ago", "ever", "to"}


def find_leaks(rows: Rows, columns: Sequence[Column], suspects: Sequence[int]) -> dict[str, str]:
    """Returns the reason for each of the `suspects` among the columns that leaks, by its name."""
    sample = sample_rows((rows.action >= 0) & ~np.isnan(rows.reward))
    outcomes = _Outcomes(rows, sample) if suspects and len(sample) >= MIN_ROWS else None
    leaks = {}
    for index in suspects:
        column, why = columns[index], _by_name(columns[index].name)
        if outcomes and not why:
            why = next(outcomes.leaks(rows.obs[sample, index].astype(np.float64), column), None)
        if why:
            leaks[column.name] = why
    return leaks


def _by_name(name: str) -> str | None:
    words = set(re.findall(r"[a-z]+", name))
    if words & _PAST_WORDS:
        return None
    if words & _PROPENSITY_WORDS or ("action" in words and words & {"prob", "probability"}):
        return "is named like a propensity"
    is_outcome = words & _OUTCOME_WORDS or name.startswith("future")
    return "is named like an outcome" if is_outcome else None


class _Outcomes:
    """What followed the action in a `sample` of the rows, for comparison with each feature."""

    def __init__(self, rows: Rows, sample: np.ndarray) -> None:
        action, reward = rows.action[sample], rows.reward[sample].astype(np.float64)
        self._action, self._is_rewarded, self._is_last = action, reward != 0, rows.last[sample]
        self._propensity = None if rows.propensity is None else rows.propensity[sample]
        self._num_actions = rows.action.max() + 1
        # An action's median reward, such as its cost, is not an outcome.
        counts, ordered = np.bincount(action), reward[np.lexsort((reward, action))]
        medians = ordered.take(counts.cumsum() - counts + counts // 2, mode="clip")
        named = {"the reward": reward, "which rows are rewarded": 1.0 * (reward != medians[action])}
        if not rows.first.all():
            starts = np.flatnonzero(rows.first)
            returns = np.add.reduceat(np.nan_to_num(rows.reward), starts, dtype=np.float64)
            named["the episode's return"] = returns[starts.searchsorted(sample, "right") - 1]
            if np.ptp(np.diff(starts, append=len(rows.first))):  # Otherwise a clock would tell.
                named["where episodes end"] = 1.0 * self._is_last
        # A feature cannot leak what the action alone explains.
        residuals = {name: _residual(outcome, action) for name, outcome in named.items()}
        self._residuals = {k: x for k, x in residuals.items() if x.var() > 1e-9 * named[k].var()}

    def leaks(self, feature: np.ndarray, column: Column) -> Iterator[str]:
        """Yields each reason to think that the feature was recorded after the action."""
        filled = np.nan_to_num(feature)
        if not column.labels and self._is_propensity(feature):
            yield "holds propensities"
        if np.ptp(self._action) and _residual(filled, self._action).var() < 1e-9 * filled.var():
            yield "follows from the logged action"
        for name, outcome in self._residuals.items():
            if self._explained_variance(feature, column, outcome) > _MAX_EXPLAINED:
                yield f"gives away {name}"
        # A purchase implies a visit, though neither explains much of the other's variance.
        for one, other in ((filled != 0, self._is_rewarded), (self._is_rewarded, filled != 0)):
            if other[one].all() and one.sum() * (1 - other.mean()) >= MIN_ROWS:
                yield "gives away which rows have a reward"
        # A flag for leaving explains few of the ends, if the logs of those who stay end too.
        earlier = filled[~self._is_last]
        is_constant = len(earlier) >= MIN_ROWS and not np.ptp(earlier)
        if is_constant and (filled != earlier[0]).sum() * (1 - self._is_last.mean()) >= 10:
            yield "differs only in rows that end an episode"

    def _is_propensity(self, feature: np.ndarray) -> bool:
        if not ((feature > 0) & (feature <= 1)).all() or np.ptp(feature) == 0:
            return False
        if self._propensity is not None:
            return np.allclose(feature, self._propensity, atol=ROUNDING)
        shares = np.bincount(self._action, 1 / feature, self._num_actions) / len(feature)
        if len(feature) < 10 * MIN_ROWS or abs(np.median(shares) - 1) >= 0.15:
            return False
        return not contradiction(feature, self._action, range(self._num_actions))

    def _explained_variance(
        self, feature: np.ndarray, column: Column, outcome: np.ndarray
    ) -> float:
        """Returns the share of the outcome's variance that the feature explains."""
        if 10 * len(column.labels) > len(feature):  # So many categories would explain anything.
            return 0.0
        if column.labels:
            return 1 - _residual(outcome, feature.astype(int)).var() / outcome.var()
        filled = np.nan_to_num(feature)
        forms = [_residual(1.0 * x, self._action) for x in (filled, filled != 0, np.isnan(feature))]
        shared = [np.mean(x * outcome) ** 2 / x.var() for x in forms if x.var()]
        return max(shared, default=0) / outcome.var()


def _residual(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Subtracts each group's mean from its values."""
    return values - (np.bincount(groups, values) / np.maximum(np.bincount(groups), 1))[groups]
