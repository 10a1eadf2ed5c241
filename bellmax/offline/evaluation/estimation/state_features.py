"""The features of the linear value model, and helpers for least squares on them."""

from typing import TypeAlias

import numpy as np
from scipy import linalg, sparse
from sklearn import decomposition, kernel_approximation

from bellmax.offline.evaluation.estimation.logs import Logs

_LANDMARKS = 150
_MAX_DIMENSIONS = 48
_MAX_FLAGGED_ACTIONS = 12
_MAX_PRODUCTS = 60
_SAMPLE = 8192

Matrix: TypeAlias = np.ndarray | sparse.csr_array


def of(logs: Logs, seed: int) -> Matrix:
    """Returns each state's features, [S, D]."""
    return _one_hot(logs) if logs.is_table else _smooth(logs, seed)


def _one_hot(logs: Logs) -> Matrix:
    """One-hot encodes the distinct states, as a sparse matrix [S, D].

    States whose steps all lie in one fold share a column, since no other fold knows their values.
    """
    cells = np.unique(logs.state, return_inverse=True)[1]
    pairs = np.unique(np.column_stack([cells, logs.fold])[: len(logs)], axis=0)
    recurs = np.bincount(pairs[:, 0], minlength=cells.max() + 1) > 1
    cells = np.unique(np.where(recurs[cells], cells, -1), return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(cells)), (np.arange(len(cells)), cells)))


def _smooth(logs: Logs, seed: int) -> np.ndarray:
    """Returns a constant, the observation and Nystroem features of a Gaussian kernel, [S, D]."""
    point, sample = logs.point, slice(None, None, len(logs.point) // _SAMPLE + 1)
    if min(point[sample].shape) > _MAX_DIMENSIONS:
        pca = decomposition.PCA(_MAX_DIMENSIONS, random_state=seed).fit(point[sample])
        point = pca.transform(point)
    kernel = kernel_approximation.Nystroem(
        gamma=1 / max(point[sample].var(axis=0).sum(), 1),
        n_components=min(_LANDMARKS, len(point[sample])),
        random_state=seed,
    ).fit(point[sample].astype(float))
    return np.column_stack([np.ones(len(point)), point, kernel.transform(point)])


def with_actions(features: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Adds features of the policy's `action` [S], since values have a kink where it changes."""
    actions, counts = np.unique(action, return_counts=True)
    flags = 1.0 * (action[:, None] == actions[np.argsort(-counts)][1 : _MAX_FLAGGED_ACTIONS + 1])
    width = min(_MAX_PRODUCTS // max(flags.shape[1], 1), features.shape[1] - _LANDMARKS - 1)
    products = flags[:, :, None] * features[:, None, 1 : 1 + max(width, 0)]
    return np.column_stack([features, 0.5 * flags, 0.2 * products.reshape(len(action), -1)])


def weighted_products(left: Matrix, weight: np.ndarray, right: Matrix) -> Matrix:
    """Computes `left.T @ diag(weight) @ right`, [D, K]."""
    return (sparse.diags_array(weight) @ left).T @ right


def inverse(gram: Matrix, ridge: float) -> Matrix:
    """Inverts a Gram matrix [D, D]. The `ridge` applies neither to tables nor to the constant."""
    if sparse.issparse(gram):
        return sparse.diags_array(1 / np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))
    return linalg.inv(gram + np.diag(np.append(1e-6, np.full(len(gram) - 1, ridge))))
