"""A shallow decision tree that approximates a policy, in the table's own column names."""

from typing import Any

import numpy as np
from sklearn import tree

from bellmax.datasets import Dataset
from bellmax.offline.evaluation.candidates import action_label
from bellmax.offline.evaluation.estimation.logs import Logs
from bellmax.spaces.columns import Column

_MAX_ROWS = 20_000
_MAX_LABELS = 30  # The tree may split only on a column's commonest categories.
_MAX_FEATURES = 2_000
_DEPTH = 3
_MIN_LEAF_SHARE = 0.01


def describe(dataset: Dataset, logs: Logs, action: np.ndarray) -> dict[str, Any] | None:
    """Fits a tree to a policy's `action` [S] in half of the steps, and tests it on the others.

    Returns:
      The `agreement`, and `rules` that each have their `conditions`, their `action` and their
      `share` of the rows. None for images, or for too few rows.
    """
    sample, spec = slice(None, len(logs), len(logs) // _MAX_ROWS + 1), dataset.spec
    obs, action = dataset.episodes.obs(logs.rows[sample]), action[sample]
    headers = dataset.origin.get("keys", {}).get("obs") if spec.columns else None
    obs = obs.reshape(len(obs), -1)
    if spec.has_images or obs.shape[1] > _MAX_FEATURES or len(obs) < 4:
        return None
    columns = spec.columns or [Column(name=f"obs[{index}]") for index in range(obs.shape[1])]
    features: list[tuple[int, int | None]] = []  # A column's index, and a category to flag in it.
    for index, column in enumerate(columns):
        categories = _commonest(obs[:, index]) if column.labels else [None]
        features += [(index, category) for category in categories]
    x = np.column_stack([obs[:, i] if one is None else obs[:, i] == one for i, one in features])
    model = tree.DecisionTreeClassifier(
        max_depth=_DEPTH, min_samples_leaf=_MIN_LEAF_SHARE, random_state=0
    ).fit(x[::2], action[::2])
    nodes = model.tree_

    def split(node: int) -> tuple[str, str]:
        """Describes the rows that go left at a node, and those that go right."""
        (index, category), threshold = features[nodes.feature[node]], nodes.threshold[node]
        column, name = columns[index], headers[index] if headers else columns[index].name
        if category is not None:
            label = "empty" if column.labels[category] is None else column.labels[category]
            return f"{name} is not {label}", f"{name} is {label}"
        if np.isinf(threshold):
            return f"{name} is not empty", f"{name} is empty"
        left, right = f"{name} <= {column.show(threshold)}", f"{name} > {column.show(threshold)}"
        if not np.isnan(obs[:, index]).any():
            return left, right
        if nodes.missing_go_to_left[node]:
            return f"{left} or empty", right
        return left, f"{right} or empty"

    def rules(node: int, conditions: list[str]) -> list[dict[str, Any]]:
        label = action_label(spec, model.classes_[nodes.value[node].argmax()])
        share = float(nodes.n_node_samples[node] / nodes.n_node_samples[0])
        own = [{"conditions": conditions, "action": label, "share": share}]
        if nodes.children_left[node] < 0:
            return own
        left, right = split(node)
        below = rules(nodes.children_left[node], [*conditions, left])
        below += rules(nodes.children_right[node], [*conditions, right])
        return own if {rule["action"] for rule in below} == {label} else below

    return {"agreement": float(model.score(x[1::2], action[1::2])), "rules": rules(0, [])}


def _commonest(values: np.ndarray) -> list[Any]:
    categories, counts = np.unique(values.astype(int), return_counts=True)
    return categories[np.argsort(-counts, kind="stable")][:_MAX_LABELS].tolist()
