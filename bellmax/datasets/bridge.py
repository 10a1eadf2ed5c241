"""Converting observations and actions between a policy's spec and another one."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.spaces.columns import Column
from bellmax.spaces.spec import Spec


class Bridge:
    """Connects an environment or a data set, the `source`, to a policy made for `target`.

    Two tables are matched by their column names and labels. An environment's numbers fill a
    table's columns in order. An array that only one side treats as an image is converted.

    Attributes:
      actions: the source's index of each of the policy's actions. It is -1 where a data set
        never took that action, and empty if there are too many to list.
    """

    def __init__(self, source: Spec, target: Spec, name: str, *, logged: bool = False) -> None:
        self._source, self._target = source, target
        self._source_columns = list(range(len(target.columns)))
        names = [column.name for column in source.columns]
        self._name, self._repacks = name, _differ_in_images(source, target)
        if source.columns and target.columns:
            if absent := [column.name for column in target.columns if column.name not in names]:
                raise UserError(f"{name} lacks the policy's column {absent[0]!r}. Import it too.")
            self._source_columns = [names.index(column.name) for column in target.columns]
            for index, column in zip(self._source_columns, target.columns, strict=True):
                if bool(source.columns[index].labels) != bool(column.labels):
                    raise UserError(
                        f"{column.name!r} holds categories in only one of {name} and the training "
                        "data. Import both with the same --categorical."
                    )
        elif not self._repacks and _packed_form(source) != _packed_form(target):
            raise UserError(
                f"{name} has observations of shape {_raw_form(source)}, and the policy takes "
                f"{_raw_form(target)}. Give one that matches."
            )
        self.actions = np.zeros(0, int)
        if not (source.lists_actions and target.lists_actions):
            if source.action_sizes != target.action_sizes:
                raise UserError(f"{name} has other actions than the policy. Give one that matches.")
            return
        offered = {label: index for index, label in enumerate(_labels(source))}
        self.actions = np.array([offered.get(label, -1) for label in _labels(target)])
        if (self.actions < 0).all() or ((self.actions < 0).any() and not logged):
            label = target.action(int(self.actions.argmin()))
            raise UserError(f"{name} lacks the policy's action {label!r}. Give one that has it.")

    def obs(self, obs: np.ndarray) -> np.ndarray:
        """Converts the source's packed observations, [B, ...], to the target's."""
        source, target = self._source, self._target
        if self._repacks:
            return self._repack(obs)
        if source.has_images or (source.fields, source.columns) == (target.fields, target.columns):
            return obs
        if not source.columns and not target.columns:
            return obs + _starts(source) - _starts(target)
        if not target.columns:
            columns = [_raw(column, obs[:, i]) for i, column in enumerate(source.columns)]
            return np.array(columns, np.float32).T - _starts(target)
        obs = obs + _starts(source)
        columns = [
            _recode(obs[:, index], source.columns[index] if source.columns else None, column)
            for index, column in zip(self._source_columns, target.columns, strict=True)
        ]
        return np.array(columns, np.float32).T

    def _repack(self, obs: np.ndarray) -> np.ndarray:
        target, parts = self._target, []
        for field, values in zip(target.fields, self._source.split(obs), strict=True):
            if field.loses(values).any():
                raise UserError(
                    f"The policy takes images of whole numbers from 0 to {field.scale:g}, and "
                    f"{self._name} has other observations. Give one that matches."
                )
            parts.append(values.astype(field.dtype).view(target.obs_dtype))
        return np.concatenate(parts, axis=1).reshape(len(obs), *target.obs_shape)

    def action(self, indices: np.ndarray) -> np.ndarray:
        """Converts the policy's action indices, [B], to the source's."""
        return self.actions[indices] if self._target.lists_actions else indices

    def mask(self, mask: np.ndarray | None) -> np.ndarray | None:
        """Converts the source's masks, [B, A], to the policy's. If none is legal, all are."""
        if mask is None or not self._target.lists_actions:
            return mask
        legal = mask[:, self.actions] & (self.actions >= 0)
        return legal | ~legal.any(axis=1, keepdims=True)


def have_same_spaces(source: Spec, target: Spec) -> bool:
    """Returns whether two specs differ only in their masks and in which arrays are images."""
    ignored = ["masked", "left_out", "frame_stack"]
    if _differ_in_images(source, target):
        ignored.append("fields")
    return dataclasses.replace(source, **{n: getattr(target, n) for n in ignored}) == target


def note_other_env(origin: Mapping[str, Any], name: str) -> None:
    """Warns if a policy is evaluated on another environment than its data came from."""
    if origin.get("env", name) != name:
        logging.getLogger("bellmax").warning(
            "The data came from %s, but the policy is evaluated on %s.", origin["env"], name
        )


def _differ_in_images(source: Spec, target: Spec) -> bool:
    """Returns whether the fields are the same, except that some are images on one side only."""
    if len(source.fields) != len(target.fields) or source.fields == target.fields:
        return False
    for one, other in zip(source.fields, target.fields, strict=True):
        differs_in_kind = (one.kind == "image") != (other.kind == "image")
        is_same_array = (one.path, one.shape, one.sizes) == (other.path, other.shape, other.sizes)
        if one != other and not (differs_in_kind and is_same_array):
            return False
    return True


def _packed_form(spec: Spec) -> tuple[tuple[int, ...], np.dtype]:
    return spec.obs_shape, spec.obs_dtype


def _raw_form(spec: Spec) -> str:
    shape = spec.fields[0].shape if len(spec.fields) == 1 and not spec.columns else spec.obs_shape
    return f"{shape} ({spec.obs_dtype})"


def _labels(spec: Spec) -> list[Any]:
    if spec.action_shape:
        return [(spec.action_sizes, index) for index in range(spec.num_actions)]
    return [spec.action(index) for index in range(spec.num_actions)]


def _starts(spec: Spec) -> np.ndarray:
    """Returns the offset that packing subtracted from each element."""
    starts = [field.starts or (0,) * field.size for field in spec.fields]
    return np.concatenate(starts).astype(np.float32)


def _raw(column: Column, values: np.ndarray) -> np.ndarray:
    if any(not isinstance(label, int | float) for label in column.labels):
        raise UserError(f"The policy takes numbers, and the column {column.name!r} holds text.")
    return np.array(column.labels)[values.astype(int)] if column.labels else values


def _recode(values: np.ndarray, source: Column | None, target: Column) -> np.ndarray:
    if not target.labels:
        return values if target.filler is None else np.nan_to_num(values, nan=target.filler)
    distinct, codes = np.unique(values, return_inverse=True)
    raw = [source.labels[int(value)] if source else value for value in distinct.tolist()]
    return np.array([target.index(value) for value in raw])[codes]
