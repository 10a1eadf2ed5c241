"""The functions of a state that values are fitted from: a table, or smooth bumps."""

import abc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import linalg, sparse, special

from bellmax.offline.judging.logs import Logs

_STEPS_PER_CELL = 10
_MOST_BUMPS = 256
_SMOOTH_BASES = 6
_RIDGE = 1e-3


class Basis(abc.ABC):
    """D functions of a state.

    Attributes:
      values: the functions at each state, [S, D], dense or sparse.
    """

    values: Any

    @abc.abstractmethod
    def solver(self, rows: np.ndarray, weight: np.ndarray) -> Callable[[Any], Any]:
        """Multiplies by the inverse of the weighted Gram matrix of the states `rows`."""

    @abc.abstractmethod
    def match_chance(self, logs: Logs) -> tuple[np.ndarray, np.ndarray]:
        """In each state: the chance that the logs take the policy's action, and if it is ample."""


class Table(Basis):
    """One cell for each distinct state."""

    def __init__(self, logs: Logs) -> None:
        self._cell, count = logs.identity, len(logs.identity)
        self.values = sparse.csr_array((np.ones(count), (np.arange(count), self._cell)))

    def solver(self, rows: np.ndarray, weight: np.ndarray) -> Callable[[Any], Any]:
        total = np.bincount(self._cell[rows], weight, self.values.shape[1])
        inverse = sparse.diags_array(np.divide(1, total, out=np.zeros(len(total)), where=total > 0))
        return lambda products: inverse @ products

    def match_chance(self, logs: Logs) -> tuple[np.ndarray, np.ndarray]:
        cells, size = self._cell[: len(logs)], self.values.shape[1]
        chance = np.bincount(cells, logs.matches, size) / np.bincount(cells, None, size).clip(1)
        return chance[self._cell], chance[self._cell] > 0


class Bumps(Basis):
    """A constant, and Gaussian bumps round random states, scaled to add up to one everywhere."""

    def __init__(self, logs: Logs, count: int, width: float, rng: np.random.Generator) -> None:
        centres = logs.point[rng.choice(len(logs.point), count, replace=False)]
        squares = (centres**2).sum(axis=1)
        apart = np.sort(squares[:, None] + squares - 2 * centres @ centres.T, axis=1)
        variance = max(width**2 * np.mean(apart[:, min(3, count - 1)]), 1e-4)
        nearness = (logs.point @ centres.T - squares / 2) / np.float32(variance)
        self.values = np.full((len(nearness), count + 1), 30.0)  # Large, so the ridge spares it.
        self.values[:, 1:] = special.softmax(nearness, axis=1)

    def solver(self, rows: np.ndarray, weight: np.ndarray) -> Callable[[Any], Any]:
        scaled = self.values[rows] * np.sqrt(weight)[:, None]
        gram = scaled.T @ scaled
        factor = linalg.cho_factor(gram + _RIDGE * np.eye(len(gram)))
        return lambda products: linalg.cho_solve(factor, products)

    def match_chance(self, logs: Logs) -> tuple[np.ndarray, np.ndarray]:
        """Logistic regression, by Newton's method."""
        seen, share = self.values[: len(logs)], (logs.matches.sum() + 0.5) / (len(logs) + 1)
        slopes, offset = np.zeros(seen.shape[1]), special.logit(share)
        for _ in range(8):
            chance = special.expit(offset + seen @ slopes)
            scaled = seen * np.sqrt(chance * (1 - chance))[:, None]
            curvature = scaled.T @ scaled + 0.02 * np.eye(len(slopes))
            slopes += linalg.solve(curvature, (logs.matches - chance) @ seen - 0.02 * slopes)
        chance = special.expit(offset + self.values @ slopes)
        return chance, chance > min(0.03, 0.2 / logs.num_actions)


def is_tabular(logs: Logs) -> bool:
    return logs.identity.max() < max(len(logs) / _STEPS_PER_CELL, 10)


def count_bases(logs: Logs) -> int:
    return 1 if is_tabular(logs) else _SMOOTH_BASES


def bases(logs: Logs, rng: np.random.Generator) -> Iterator[Basis]:
    """A table where states recur. Otherwise several bases, whose disagreement is fitting error."""
    if is_tabular(logs):
        yield Table(logs)
        return
    most = np.clip(2 * np.sqrt(logs.matches.sum()), 2, _MOST_BUMPS)
    for index in range(_SMOOTH_BASES):
        count = min(max(2, int(most / (1 + index % 2))), len(logs))
        yield Bumps(logs, count, (0.5, 0.7, 1.0)[index % 3], rng)
