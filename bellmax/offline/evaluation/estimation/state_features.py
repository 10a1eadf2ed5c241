"""The features that a state's value is linear in, and least squares on them."""

from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn import decomposition, kernel_approximation

from bellmax.offline.evaluation.estimation.logs import Logs

_LANDMARKS = 150
_MOST_DIMENSIONS = 48
_MOST_FLAGGED_ACTIONS = 12
_MOST_PRODUCTS = 60
_SAMPLE = 8192


def of_table(logs: Logs) -> Any:
    """One flag for each distinct state, as a sparse matrix [S, D].

    States whose steps all lie in one fold share a flag, since no other fold knows their values.
    """
    cells = np.unique(logs.state, return_inverse=True)[1]
    pairs = np.unique(np.column_stack([cells, logs.fold])[: len(logs)], axis=0)
    recurs = np.bincount(pairs[:, 0], minlength=cells.max() + 1) > 1
    cells = np.unique(np.where(recurs[cells], cells, -1), return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(cells)), (np.arange(len(cells)), cells)))


def smooth(logs: Logs, seed: int) -> np.ndarray:
    """A constant, the observation, and a Nystroem approximation of a Gaussian kernel, [S, D]."""
    point, sample = logs.point, slice(None, None, len(logs.point) // _SAMPLE + 1)
    if min(point[sample].shape) > _MOST_DIMENSIONS:
        point = (
            decomposition.PCA(_MOST_DIMENSIONS, random_state=seed)
            .fit(point[sample])
            .transform(point)
        )
    kernel = kernel_approximation.Nystroem(
        gamma=1 / max(point[sample].var(axis=0).sum(), 1),
        n_components=min(_LANDMARKS, len(point[sample])),
        random_state=seed,
    ).fit(point[sample].astype(float))
    return np.column_stack([np.ones(len(point)), point, kernel.transform(point)])


def with_actions(features: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Adds flags of the policy's `action` [S], since its value has a kink where that changes."""
    actions, counts = np.unique(action, return_counts=True)
    flags = 1.0 * (action[:, None] == actions[np.argsort(-counts)][1 : _MOST_FLAGGED_ACTIONS + 1])
    width = min(_MOST_PRODUCTS // max(flags.shape[1], 1), features.shape[1] - _LANDMARKS - 1)
    products = flags[:, :, None] * features[:, None, 1 : 1 + max(width, 0)]
    return np.column_stack([features, 0.5 * flags, 0.2 * products.reshape(len(action), -1)])


def weighted_products(left: Any, weight: np.ndarray, right: Any) -> Any:
    """The sum over n rows of `weight` times the outer product of `left` and `right`, [D, K]."""
    return (sparse.diags_array(weight) @ left).T @ right


def inverse(gram: Any, ridge: float) -> Any:
    """Of a Gram matrix [D, D]. A table needs no `ridge`, and nor does the constant feature."""
    if sparse.issparse(gram):
        return sparse.diags_array(1 / np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))
    return linalg.inv(gram + np.diag(np.append(1e-6, np.full(len(gram) - 1, ridge))))
