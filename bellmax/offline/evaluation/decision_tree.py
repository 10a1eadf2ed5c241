"""A shallow decision tree that approximates a policy, in the table's own column names."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn import tree

from bellmax.datasets import Dataset
from bellmax.offline.evaluation.estimation.logs import Logs
from bellmax.spaces.columns import Column

_MAX_ROWS = 20_000
_MAX_LABELS = 30  # The tree may split only on a column's commonest categories.
_MAX_FEATURES = 2_000
_DEPTH = 3
_MIN_LEAF_SHARE = 0.01
NOT_IN_LOGS = "(not in the logs)"


class _Feature(NamedTuple):
    """A numeric column, or a flag for one of a column's categories."""

    name: str
    column: Column
    values: np.ndarray
    category: int | None = None

    def conditions(self, threshold: float, missing_goes_left: bool) -> tuple[str, str]:
        """Describes the rows that go left at a split, and those that go right."""
        if self.category is not None:
            label = self.column.labels[self.category]
            label = "empty" if label is None else label
            return f"{self.name} is not {label}", f"{self.name} is {label}"
        if np.isinf(threshold):
            return f"{self.name} is not empty", f"{self.name} is empty"
        shown = self.column.show(threshold)
        left, right = f"{self.name} <= {shown}", f"{self.name} > {shown}"
        if not np.isnan(self.values).any():
            return left, right
        return (f"{left} or empty", right) if missing_goes_left else (left, f"{right} or empty")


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
    features = list(_features(columns, headers or [one.name for one in columns], obs))
    x = np.column_stack([feature.values for feature in features])
    model = tree.DecisionTreeClassifier(
        max_depth=_DEPTH, min_samples_leaf=_MIN_LEAF_SHARE, random_state=0
    ).fit(x[::2], action[::2])
    nodes = model.tree_

    def rules(node: int, conditions: list[str]) -> list[dict[str, Any]]:
        index = int(model.classes_[nodes.value[node].argmax()])
        label = str(spec.action(index)) if index >= 0 else NOT_IN_LOGS
        share = float(nodes.n_node_samples[node] / nodes.n_node_samples[0])
        own = [{"conditions": conditions, "action": label, "share": share}]
        if nodes.children_left[node] < 0:
            return own
        feature = features[nodes.feature[node]]
        left, right = feature.conditions(nodes.threshold[node], nodes.missing_go_to_left[node])
        below = rules(nodes.children_left[node], [*conditions, left])
        below += rules(nodes.children_right[node], [*conditions, right])
        return own if {rule["action"] for rule in below} == {label} else below

    return {"agreement": float(model.score(x[1::2], action[1::2])), "rules": rules(0, [])}


def _features(columns: Sequence[Column], names: list[str], obs: np.ndarray) -> Iterator[_Feature]:
    for column, name, values in zip(columns, names, obs.T, strict=True):
        if not column.labels:
            yield _Feature(name, column, values)
            continue
        categories, counts = np.unique(values.astype(int), return_counts=True)
        for category in categories[np.argsort(-counts, kind="stable")][:_MAX_LABELS].tolist():
            yield _Feature(name, column, values == category, category)
