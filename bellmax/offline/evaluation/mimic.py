"""A shallow decision tree that says roughly what a policy does, in the table's own column names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn import tree

from bellmax.spaces.columns import Column
from bellmax.spaces.spec import Spec

_MOST_ROWS = 20_000
_MOST_LABELS = 30  # Of a column's categories, the commonest that the tree may ask about.
_MOST_FEATURES = 2_000
_DEPTH = 3
_LEAST_LEAF_SHARE = 0.01
NOT_IN_LOGS = "(not in the logs)"


class _Feature(NamedTuple):
    """A number of a column, or whether it holds one category."""

    name: str
    column: Column
    values: np.ndarray
    category: int | None = None

    def conditions(self, threshold: float, missing_goes_left: bool) -> tuple[str, str]:
        """In words, the rows that go left and those that go right."""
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


def describe(
    spec: Spec, headers: list[str] | None, obs: np.ndarray, action: np.ndarray
) -> dict[str, Any] | None:
    """Fits a tree to half of the rows, and measures on the others how often it agrees.

    Args:
      spec: the logs'.
      headers: the columns' names as the table spells them, if they are known.
      obs: packed observations, [B, ...].
      action: the policy's in each, or -1, [B].

    Returns:
      The `agreement`, and `rules` that each have their `conditions`, their `action` and their
      `share` of the rows. None for images, or for too few rows.
    """
    obs = obs.reshape(len(obs), -1)
    if spec.has_images or obs.shape[1] > _MOST_FEATURES or len(obs) < 4:
        return None
    columns = spec.columns or [Column(name=f"obs[{index}]") for index in range(obs.shape[1])]
    features = list(_features(columns, headers or [one.name for one in columns], obs))
    x = np.column_stack([feature.values for feature in features])
    model = tree.DecisionTreeClassifier(
        max_depth=_DEPTH, min_samples_leaf=_LEAST_LEAF_SHARE, random_state=0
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


def sample(count: int) -> slice:
    """Which of `count` rows are enough for `describe`."""
    return slice(None, None, count // _MOST_ROWS + 1)


def _features(columns: Any, names: list[str], obs: np.ndarray) -> Iterator[_Feature]:
    for column, name, values in zip(columns, names, obs.T, strict=True):
        if not column.labels:
            yield _Feature(name, column, values)
            continue
        categories, counts = np.unique(values.astype(int), return_counts=True)
        for category in categories[np.argsort(-counts, kind="stable")][:_MOST_LABELS].tolist():
            yield _Feature(name, column, values == category, category)
