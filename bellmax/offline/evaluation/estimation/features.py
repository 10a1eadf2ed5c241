"""The functions of a state that its value is a weighted sum of, and least squares on them."""

from typing import Any

import numpy as np
from scipy import linalg, sparse

from bellmax.offline.evaluation.estimation.logs import Choices, Logs

_RIDGE = 1.0
_WAVES = 160
_KNOTS = (0.1, 0.3, 0.5, 0.7, 0.9)
_MOST_BENT = 24  # Columns that get knots.
_MOST_FLAGGED = 40  # Actions that get a flag.
_MOST_CROSSED = 120  # Products of a flag and a column.
_CHUNK = 8192


def of_cells(logs: Logs) -> Any:
    """One flag for each distinct state, as a sparse matrix [S, D]."""
    count = len(logs.identity)
    return sparse.csr_array((np.ones(count), (np.arange(count), logs.identity)))


def smooth(logs: Logs, choices: Choices | None, rng: np.random.Generator, length: float) -> Any:
    """A constant, lines, splines and random waves (Rahimi and Recht, 2007), [S, D].

    A policy's value has kinks where its action changes, so its actions and scores are among them.

    Args:
      logs: the states.
      choices: the policy's, or None for the logging policy.
      rng: draws the waves.
      length: their typical length, as a share of the distance between two states.
    """
    x = logs.point
    if choices and np.ptp(choices.score):
        score = (choices.score - choices.score.mean()) / choices.score.std()
        x = np.column_stack([score.clip(-6, 6).astype(np.float32), x])
    sample = x[:: len(x) // _CHUNK + 1]
    blocks = [np.ones((len(x), 1), np.float32), x]
    graded = [i for i, column in enumerate(sample.T) if len(np.unique(column)) > 2][:_MOST_BENT]
    for knots in np.quantile(sample[:, graded], _KNOTS, axis=0).astype(np.float32):
        blocks.append(0.3 * np.abs(x[:, graded] - knots))
    reach = length * np.sqrt(max(sample.var(axis=0).sum(), 1))
    directions = rng.standard_normal((x.shape[1], _WAVES), np.float32) / np.float32(reach)
    directions *= np.geomspace(0.7, 2.8, _WAVES, dtype=np.float32)
    phases = 2 * np.pi * rng.random(_WAVES, np.float32)
    blocks.append(np.cos(x @ directions + phases) * np.float32(np.sqrt(2 / _WAVES)))
    if choices:
        actions, counts = np.unique(choices.action, return_counts=True)
        common = actions[np.argsort(-counts)][1:_MOST_FLAGGED]
        flags = (choices.action[:, None] == common).astype(np.float32)
        blocks.append(0.5 * flags)
        crossed = flags[:, : _MOST_CROSSED // x.shape[1]]
        blocks.append(0.2 * (crossed[:, :, None] * x[:, None]).reshape(len(x), -1))
    return np.concatenate(blocks, axis=1)


class Regression:
    """Weighted least squares on the features of some steps.

    On cells it is each cell's weighted mean. On smooth features it has a slight ridge, which spares
    the constant.

    Attributes:
      rows: the steps, [n].
      weight: theirs, with a mean of 1, [n].
      features: theirs, [n, D].
      is_empty: the cells that no step lies in, [D].
    """

    def __init__(self, features: Any, rows: np.ndarray, weight: np.ndarray) -> None:
        self.rows, self.features = rows, features[rows]
        self.weight = weight[rows] / (weight[rows].mean() if len(rows) else 1)
        self._is_table = sparse.issparse(features)
        gram = self.products(self.features, self.weight)
        if self._is_table:
            self.is_empty = gram.diagonal() == 0
            self._inverse = sparse.diags_array(1 / np.where(self.is_empty, np.inf, gram.diagonal()))
        else:
            self.is_empty = np.zeros(len(gram), bool)
            ridge = np.append(1e-9, np.full(len(gram) - 1, _RIDGE))
            self._inverse = linalg.inv(gram + np.diag(ridge))

    def products(self, other: Any, weight: np.ndarray) -> Any:
        """The weighted sum over the steps of `features` times `other` [n, K], as [D, K]."""
        if self._is_table:
            return self.features.T @ sparse.diags_array(weight) @ other
        total = np.zeros((self.features.shape[1], other.shape[1]))
        for first in range(0, len(weight), _CHUNK):
            part = slice(first, first + _CHUNK)
            total += (self.features[part].T * weight[part]) @ other[part].astype(float)
        return total

    def solve(self, sums: Any) -> Any:
        """The coefficients that go with such weighted sums, [D, ...]."""
        return self._inverse @ sums

    def fit(self, targets: np.ndarray) -> np.ndarray:
        """The coefficients for one target in each step, [D]."""
        return self.solve(self.products(targets[:, None].astype(float), self.weight))[:, 0]

    def leverage(self) -> np.ndarray:
        """The share of each step's fitted value that is its own target, [n]."""
        if self._is_table:
            return self.weight * (self.features @ self._inverse.diagonal())
        solved = apply(self.features, self._inverse)
        return self.weight * np.einsum("nd,nd->n", solved, self.features)


def apply(features: Any, coefficients: np.ndarray) -> np.ndarray:
    """`features @ coefficients` in float64, without a copy of all the features in that type."""
    if sparse.issparse(features) or not len(features):
        return features @ coefficients
    starts = range(0, len(features), _CHUNK)
    return np.concatenate([features[first : first + _CHUNK] @ coefficients for first in starts])
