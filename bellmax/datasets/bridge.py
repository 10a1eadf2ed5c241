"""Running a policy on observations and actions that were described for someone else."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.spaces.columns import Column
from bellmax.spaces.spec import Spec


class Bridge:
    """From an environment or a data set, the `source`, to a policy that was made for `target`.

    Two tables are matched by their column names and labels. An environment's numbers fill a
    table's columns in order. An array that only one side takes for a picture is converted.

    Attributes:
      actions: the source's index of each of the policy's actions. It is -1 where a data set
        never took that action, and empty if there are too many to list.
    """

    def __init__(self, source: Spec, target: Spec, name: str, *, logged: bool = False) -> None:
        self._source, self._target = source, target
        self._picks = list(range(len(target.columns)))
        names = [column.name for column in source.columns]
        self._name, self._repacks = name, _differ_in_pictures(source, target)
        if source.columns and target.columns:
            if absent := [column.name for column in target.columns if column.name not in names]:
                raise UserError(f"{name} lacks the policy's column {absent[0]!r}. Import it too.")
            self._picks = [names.index(column.name) for column in target.columns]
            for pick, column in zip(self._picks, target.columns, strict=True):
                if bool(source.columns[pick].labels) != bool(column.labels):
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
        """The source's packed observations, [B, ...], as the target's."""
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
            _recode(obs[:, pick], source.columns[pick] if source.columns else None, column)
            for pick, column in zip(self._picks, target.columns, strict=True)
        ]
        return np.array(columns, np.float32).T

    def _repack(self, obs: np.ndarray) -> np.ndarray:
        target, parts = self._target, []
        for field, values in zip(target.fields, self._source.split(obs), strict=True):
            if field.loses(values).any():
                raise UserError(
                    f"The policy takes pictures of whole numbers from 0 to {field.scale:g}, and "
                    f"{self._name} has other observations. Give one that matches."
                )
            target.note_rounding(field, values)
            parts.append(values.astype(field.dtype).view(target.obs_dtype))
        return np.concatenate(parts, axis=1).reshape(len(obs), *target.obs_shape)

    def action(self, indices: np.ndarray) -> np.ndarray:
        """The source's indices of the policy's, [B]."""
        return self.actions[indices] if self._target.lists_actions else indices

    def mask(self, mask: np.ndarray | None) -> np.ndarray | None:
        """The source's masks, [B, A], over the policy's actions. If none is legal, all are."""
        if mask is None or not self._target.lists_actions:
            return mask
        legal = mask[:, self.actions] & (self.actions >= 0)
        return legal | ~legal.any(axis=1, keepdims=True)


def have_same_spaces(source: Spec, target: Spec) -> bool:
    """Whether two specs differ in nothing but their masks and what they take for a picture."""
    ignored = ["masked", "left_out", "frame_stack"]
    ignored += ["fields"] * _differ_in_pictures(source, target)
    return dataclasses.replace(source, **{n: getattr(target, n) for n in ignored}) == target


def note_other_env(origin: Mapping[str, Any], name: str) -> None:
    """Matching shapes do not make it the task that a data set was collected on."""
    if origin.get("env", name) != name:
        logging.getLogger("bellmax").warning(
            "The data came from %s, but the policy is evaluated on %s.", origin["env"], name
        )


def _differ_in_pictures(source: Spec, target: Spec) -> bool:
    """Whether their fields are the same, except that some are pictures in only one of them."""
    if len(source.fields) != len(target.fields) or source.fields == target.fields:
        return False
    for one, other in zip(source.fields, target.fields, strict=True):
        is_reread = (one.kind == "image") != (other.kind == "image")
        is_same_array = (one.path, one.shape, one.sizes) == (other.path, other.shape, other.sizes)
        if one != other and not (is_reread and is_same_array):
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
    """What packing subtracted from each element."""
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
