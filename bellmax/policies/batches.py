"""Reads a batch of observations in any usual form. Exported policies include a copy of this file.

Every form is reduced to "leaves": for each field of an observation, its values in all B rows.
"""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.policies.frames import frame_columns, pack_table
from bellmax.policies.rows import ONE_OBSERVATION, as_array, is_sequence, read_rows
from bellmax.spaces.fields import MALFORMED, Field, to_numbers
from bellmax.spaces.spec import Spec


class RawBatch:
    """B raw observations. A slice of it is packed, so images are copied one chunk at a time."""

    def __init__(self, spec: Spec, leaves: list[Any]) -> None:
        self._spec, self._leaves = spec, leaves
        for field, leaf in zip(spec.fields, leaves, strict=True):
            if len(leaf) != len(self):
                raise UserError(
                    f"The batch has {len(leaf):,} rows{field.where}, and {len(self):,}"
                    f"{spec.fields[0].where}. Give arrays of the same length."
                )

    def __len__(self) -> int:
        return len(self._leaves[0])

    def __getitem__(self, rows: slice) -> np.ndarray:
        numbers = range(len(self))[rows]
        if not numbers:
            return np.zeros((0, *self._spec.obs_shape), self._spec.obs_dtype)
        try:
            return self._pack(rows)
        except MALFORMED:  # Taken one at a time, the rows either fit or show which one does not.
            singles = [slice(number, number + 1) for number in numbers]
            return np.concatenate(read_rows(self._pack, singles, first=numbers.start))

    def _pack(self, rows: slice) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            packed = self._spec.pack_batch([as_array(leaf[rows]) for leaf in self._leaves])
        self._spec.require_finite(packed)
        return packed


def read_observations(spec: Spec, batch: Any) -> RawBatch | np.ndarray:
    """Reads a batch in any form that `predict` takes. Slices of the result are packed.

    Raises:
      UserError: if it is a single observation, or its form is ambiguous.
    """
    if isinstance(batch, str | os.PathLike):
        raise UserError("`predict` takes a list, an array or a data frame, not text or a path.")
    if isinstance(batch, Iterator):
        batch = list(batch)
    if spec.columns:
        return pack_table(spec.columns, batch)
    return RawBatch(spec, _find_leaves(spec, batch))


def _find_leaves(spec: Spec, batch: Any) -> list[Any]:
    if (columns := frame_columns(batch)) is not None:
        return _frame_leaves(spec, columns)
    if not isinstance(batch, Mapping) and not is_sequence(batch):
        raise UserError(ONE_OBSERVATION)
    if not spec.fields[0].path:
        return [_only_leaf(spec, batch)]
    if isinstance(batch, Mapping):
        return [_batched_leaf(field, batch) for field in spec.fields]
    is_tuple_space = all(isinstance(field.path[0], int) for field in spec.fields)
    if is_tuple_space and isinstance(batch, tuple) and batch:
        _check_tuple_of_batches(spec, batch)
        return [_batched_leaf(field, batch) for field in spec.fields]
    rows = list(batch)
    if rows and not _is_observation(spec, rows[0]) and _is_observation(spec, batch):
        raise UserError(ONE_OBSERVATION)
    if is_tuple_space:
        _check_rows_of_tuples(spec, rows, is_list=isinstance(batch, list))
    return [read_rows(field.find, rows) for field in spec.fields]


def _only_leaf(spec: Spec, batch: Any) -> Any:
    """Checks a batch of observations that are each one array or number."""
    (field,) = spec.fields
    if isinstance(batch, Mapping):
        raise UserError(
            f"This policy's observations have no names. Give an array of shape {_wanted(field)}."
        )
    if not isinstance(batch, list | tuple):
        batch = np.asarray(batch)
    if isinstance(batch, np.ndarray) and batch.dtype != object:
        _check_shape(field, batch.shape)
    elif len(batch) and not is_sequence(batch[0]):
        _check_shape(field, (len(batch),))
    elif field.shape[:1] == (len(batch),) and _is_observation(spec, batch):
        _check_shape(field, np.shape(batch))
    return batch


def _batched_leaf(field: Field, batch: Any) -> np.ndarray:
    """Finds a field in a dict or tuple of batched arrays, as a vector environment returns."""
    try:
        leaf = as_array(field.find(batch))
    except MALFORMED as error:
        raise UserError(
            f"The batch needs an array of shape {_wanted(field)}{field.where} ({error!r})."
        ) from None
    _check_shape(field, leaf.shape)
    return leaf


def _frame_leaves(spec: Spec, columns: list[tuple[Any, Any]]) -> list[np.ndarray]:
    """Finds a Dict's fields in a data frame by name. Other spaces take all columns, in order."""
    if spec.fields[0].path and isinstance(spec.fields[0].path[0], str):
        named = dict(columns)
        if absent := [field.name for field in spec.fields if field.name not in named]:
            raise UserError(f"The data frame lacks {', '.join(absent[:8])}. Add those columns.")
        leaves = [_flat_column(field.name, named[field.name]) for field in spec.fields]
    else:
        flat = [_flat_column(name, values) for name, values in columns]
        sizes = [field.size for field in spec.fields]
        if (width := sum(column.shape[1] for column in flat)) != sum(sizes):
            raise UserError(
                f"This policy takes {sum(sizes):,} unnamed numbers, but each row of the data frame "
                f"has {width:,}. Select the observation's columns, in their order."
            )
        leaves = np.split(np.concatenate(flat, axis=1), np.cumsum(sizes)[:-1], axis=1)
    shaped = []
    for field, leaf in zip(spec.fields, leaves, strict=True):
        if len(leaf) and leaf.shape[1] != field.size:
            raise UserError(f"Each cell of {field.name} must have the shape {field.shape}.")
        shaped.append(leaf.reshape(len(leaf), *field.shape))
    return shaped


def _flat_column(name: Any, values: Any) -> np.ndarray:
    """Converts a data frame's column to numbers, [B, size of a cell]."""
    try:
        array = as_array(values)
    except ValueError:
        raise UserError(f"The cells of the column {name} must all have the same shape.") from None
    if array.dtype.kind not in "biuf":
        array = np.array(read_rows(to_numbers, array[:, None], f"needs numbers in column {name}"))
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _check_shape(field: Field, shape: tuple[int, ...]) -> None:
    """Requires the shape [B, *field.shape] or, for a field that is not an image, [B, size]."""
    if shape in (field.shape, ()):
        raise UserError(ONE_OBSERVATION)
    is_flat = field.kind != "image" and shape[1:] == (field.size,)
    if shape[1:] != field.shape and not is_flat and shape != (0,):
        raise UserError(
            f"The batch has the shape {list(shape)}{field.where}. Give {_wanted(field)}, with one "
            "observation in each row."
        )


def _check_tuple_of_batches(spec: Spec, batch: tuple[Any, ...]) -> None:
    """Refuses a tuple that holds whole observations of a Tuple space."""
    try:
        holds_rows = any(isinstance(field.find(batch), tuple) for field in spec.fields)
    except MALFORMED:
        holds_rows = True
    if holds_rows or (len(batch) > _tuple_length(spec) and not spec.left_out):
        raise UserError(
            f"A tuple is read as {_tuple_length(spec)} batched arrays, one for each part of an "
            "observation. Put whole observations in a list."
        )


def _check_rows_of_tuples(spec: Spec, rows: list[Any], *, is_list: bool) -> None:
    """Refuses rows that may be the batched parts of a Tuple space, rather than observations."""
    parts = _tuple_length(spec)
    are_arrays = all(hasattr(row, "shape") and row.dtype != object for row in rows)
    if is_list and len(rows) == parts and are_arrays:
        raise UserError(
            "A list of arrays is ambiguous for a Tuple space. Give a list of tuples, one for each "
            "observation, or a tuple of arrays, one for each part."
        )
    for number, row in enumerate(rows):
        if is_sequence(row) and len(row) > parts and not spec.left_out:
            raise UserError(
                f"Row {number} has {len(row):,} parts, but an observation has {parts}. Give a "
                "list of observations, or a tuple of batched arrays."
            )


def _tuple_length(spec: Spec) -> int:
    return 1 + max(int(field.path[0]) for field in spec.fields)


def _is_observation(spec: Spec, obs: Any) -> bool:
    """Checks for the structure and the sizes of a single observation, whatever its values."""
    try:
        return all(np.size(field.find(obs)) == field.size for field in spec.fields)
    except MALFORMED:
        return False


def _wanted(field: Field) -> str:
    return f"[{', '.join(map(str, ('B', *field.shape)))}]"
