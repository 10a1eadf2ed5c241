"""Matches a trained network's inputs and actions to those of another task, by their labels."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.agents.base import Learner
from bellmax.agents.normalization import INPUTS
from bellmax.networks.torsos import ModuleTorso
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

Path = tuple[str, ...]

_ONE_FLAG = Field(path=("",), kind="category", shape=(1,), starts=(0,), sizes=(1,))


class _Match(NamedTuple):
    """For each of the new task's labels, its index among the old ones, or else below 0."""

    indices: np.ndarray
    old_count: int

    @classmethod
    def of(cls, old: Sequence[Hashable], new: Sequence[Hashable]) -> "_Match":
        known = {label: index for index, label in enumerate(old)}
        return cls(np.array([known.get(label, -1) for label in new], int), len(old))

    @property
    def is_identity(self) -> bool:
        return np.array_equal(self.indices, np.arange(self.old_count))


class _Axis(NamedTuple):
    """An array's axis with `width` entries for each label.

    The old labels form consecutive `groups` of these sizes. A new label with the index `-1 - g`
    gets the mean of group g, or zeros if there are no groups.
    """

    match: _Match
    axis: int
    width: int
    groups: tuple[int, ...]

    def reorder(self, array: np.ndarray, length: int) -> np.ndarray | None:
        """Returns `array` in the new order, or None if that cannot give an axis of this `length`.

        The labels are the first of a layer's outputs, and the last of its inputs.
        """
        (indices, count), rows = self.match, np.moveaxis(array, self.axis, 0)
        others = length - len(indices) * self.width
        if others < 0 or len(rows) != others + count * self.width or (indices < 0).all():
            return None
        start = 0 if self.axis == array.ndim - 1 else others
        before, old, after = np.split(rows, [start, start + count * self.width])
        old = old.reshape(count, self.width, *rows.shape[1:])
        groups = np.split(old, np.cumsum(self.groups, dtype=int))[:-1]
        fillers = [group.mean(axis=0) for group in reversed(groups)] or [np.zeros_like(old[0])]
        new = np.concatenate([old, fillers])[indices].reshape(-1, *rows.shape[1:])
        return np.moveaxis(np.concatenate([before, new, after]), 0, self.axis)


class Alignment:
    """Reorders the weights that were trained on `source` for the task of `learner`.

    A new input gets weights of 0, and a new action the mean of the others' weights. The axes to
    reorder are those that grow if the task gains an input or an action, so any network will do.

    Attributes:
      is_positional: whether the inputs share no label, and so keep their order.
    """

    def __init__(self, learner: Learner, source: Spec) -> None:
        spec, self._learner = learner.spec, learner
        self._axes: dict[Path, list[_Axis]] = {}
        old, new = _input_labels(source, spec), _input_labels(spec, source)
        inputs, self._reals = _Match.of(old[0] + old[1], new[0] + new[1]), _Match.of(old[0], new[0])
        self.is_positional = bool(len(inputs.indices) and (inputs.indices < 0).all())
        # A plain Flax module finds an environment's fields by name itself.
        reads_vector = spec.columns or not isinstance(learner.agent.torso, ModuleTorso)
        if reads_vector and not (inputs.is_identity or self.is_positional):
            wider = dataclasses.replace(spec, fields=(*spec.fields, _ONE_FLAG))
            self._add_axes(inputs, wider, added=1, groups=())

        branches = bool(getattr(getattr(learner, "layout", None), "branches", ()))
        if not (branches or source.lists_actions):
            return
        actions = _Match.of(_action_labels(source, branches), _action_labels(spec, branches))
        if not actions.is_identity:
            *others, last = spec.action_sizes
            wider = dataclasses.replace(spec, action_sizes=(*others, last + 1), action_labels=())
            added, groups = spec.num_actions // last, source.choices
            if branches:  # A new value starts at the mean of its own dimension.
                added, groups = 1, source.action_sizes
                dimensions = np.repeat(range(len(spec.action_sizes)), spec.action_sizes)
                missing = actions.indices < 0
                actions.indices[missing] -= dimensions[missing].clip(max=len(groups) - 1)
            self._add_axes(actions, wider, added=added, groups=groups)

    def fit(self, path: Path, own: Any, trained: Any) -> Any:
        """Reorders `trained` for the array `own` at `path`. Returns None if it does not fit."""
        for axis in self._axes.get(path, ()):
            if not isinstance(trained, np.ndarray) or trained.ndim != own.ndim:
                return None
            trained = axis.reorder(trained, own.shape[axis.axis])
        return trained

    def fit_scaling(self, trained: dict[str, Any]) -> dict[str, Any]:
        """Reorders the observation normalization in `trained`, or drops it if a feature is new."""
        indices, count = self._reals
        if self.is_positional or self._reals.is_identity or trained["scaler"] is None:
            return trained
        if (indices < 0).any():
            return trained | {"scaler": None}
        scaler = dict(trained["scaler"])
        for name in ("shift", "scale"):
            scaler[name] = np.append(scaler[name][indices], scaler[name][count:])
        collections = dict(trained.get("collections") or {})
        if INPUTS in collections:
            collections[INPUTS] = {"range": collections[INPUTS]["range"][:, indices]}
        return trained | {"scaler": scaler, "collections": collections}

    def _add_axes(self, match: _Match, wider: Spec, *, added: int, groups: tuple[int, ...]) -> None:
        before, after = _shapes(self._learner), _shapes(self._learner.agent.bind(wider))
        for path, shape in before.items():
            for axis, growth in enumerate(np.subtract(after.get(path, shape), shape)):
                if growth > 0:
                    found = _Axis(match, axis, growth // added, groups)
                    self._axes.setdefault(path, []).append(found)


def _shapes(learner: Learner) -> dict[Path, tuple[int, ...]]:
    """Returns the shape of each array among a learner's weights, without computing them."""
    weights = jax.eval_shape(learner.init, jax.random.key(0)).weights
    leaves = jax.tree.leaves_with_path(weights._asdict())
    return {tuple(jax.tree_util.keystr((k,), simple=True) for k in p): x.shape for p, x in leaves}


def _action_labels(spec: Spec, branches: bool) -> list[Hashable]:
    """Labels the network's outputs: each action or, with `branches`, each value of a dimension."""
    if spec.action_labels:
        return [tuple(x) if isinstance(x, list) else x for x in spec.action_labels]
    pairs = zip(spec.action_starts, spec.action_sizes, strict=False)
    values = [range(start, start + size) for start, size in pairs]
    if branches:
        return [(dimension, value) for dimension, own in enumerate(values) for value in own]
    return list(values[0] if len(values) == 1 else itertools.product(*values))


def _input_labels(spec: Spec, other: Spec) -> tuple[list[Hashable], list[Hashable]]:
    """Labels the real features and the flags, in the order in which `unpack` gives them."""
    reals, flags = list[Hashable](), list[Hashable]()
    names, columns = _element_names(spec, other), iter(spec.columns)
    for field in spec.fields:
        for index in range(0 if field.kind == "image" else field.size):
            name, column = next(names), next(columns, None)
            if field.kind == "category":
                start, size = field.starts[index], field.sizes[index]
                values = column.labels if column else range(start, start + size)
                flags += [(name, "is", value) for value in values]
            else:
                (reals if field.kind == "real" else flags).append(name)
                flags += [(name, "is missing")] if field.gaps else []
    return reals, flags


def _element_names(spec: Spec, other: Spec) -> Iterator[Hashable]:
    """Names each number of an observation. An environment fills a table's columns in order."""
    if spec.columns and other.columns:
        return (column.name for column in spec.columns)
    if spec.columns or other.columns:
        return ((spec.obs_shape, index) for index in itertools.count())
    fields = (field for field in spec.fields if field.kind != "image")
    return ((field.path, field.shape, index) for field in fields for index in range(field.size))
