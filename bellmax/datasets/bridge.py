"""Running a policy on observations and actions that were described for someone else."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.columns import Column
from bellmax.errors import UserError
from bellmax.spec import Spec


class Bridge:
    """From an environment or a data set, the `source`, to a policy that was made for `target`.

    Two tables are matched by their column names and labels. An environment's numbers fill a
    table's columns in order.

    Attributes:
      actions: the source's index of each of the policy's actions. It is -1 where a data set
        never took that action.
    """

    def __init__(self, source: Spec, target: Spec, name: str, *, logged: bool = False) -> None:
        self._source, self._target = source, target
        self._picks = list(range(len(target.columns)))
        names = [column.name for column in source.columns]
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
        elif (source.obs_shape, source.obs_dtype) != (target.obs_shape, target.obs_dtype):
            raise UserError(
                f"{name} has observations of shape {source.obs_shape} ({source.obs_dtype}), and "
                f"the policy takes {target.obs_shape} ({target.obs_dtype}). Give one that matches."
            )
        offered = {label: index for index, label in enumerate(_labels(source))}
        self.actions = np.array([offered.get(label, -1) for label in _labels(target)])
        if (self.actions < 0).all() or ((self.actions < 0).any() and not logged):
            label = target.action(int(self.actions.argmin()))
            raise UserError(f"{name} lacks the policy's action {label!r}. Give one that has it.")

    def obs(self, obs: np.ndarray) -> np.ndarray:
        """The source's packed observations, [B, ...], as the target's."""
        source, target = self._source, self._target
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

    def mask(self, mask: np.ndarray | None) -> np.ndarray | None:
        """The source's masks, [B, A], over the policy's actions. If none is legal, all are."""
        if mask is None:
            return None
        legal = mask[:, self.actions] & (self.actions >= 0)
        return legal | ~legal.any(axis=1, keepdims=True)


def note_other_env(origin: Mapping[str, Any], name: str) -> None:
    """Matching shapes do not make it the task that a data set was collected on."""
    if origin.get("env", name) != name:
        logging.getLogger("bellmax").warning(
            "The data came from %s, but the policy is evaluated on %s.", origin["env"], name
        )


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
    return np.array([target.place(value) for value in raw])[codes]
