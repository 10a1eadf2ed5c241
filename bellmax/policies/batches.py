"""Many raw observations, in any usual form. Exported policies carry a copy of this file."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bellmax.errors import UserError
from bellmax.policies.frames import ONE_OBSERVATION, frame_columns, is_sequence, pack_table
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

_NO_OBSERVATION = (ValueError, TypeError, LookupError)


class Observations(NamedTuple):
    """B raw observations, which are packed a few at a time so that pictures are not all copied.

    Attributes:
      size: B.
      pack: gives a slice of them as packed observations, or a UserError that names a bad row.
    """

    size: int
    pack: Callable[[slice], np.ndarray]


def read_observations(spec: Spec, batch: Any) -> Observations:
    """Recognises the form of a batch. `BasePolicy.predict` lists the forms.

    Raises:
      UserError: if it is one observation, or could be read in two ways.
    """
    if isinstance(batch, str | os.PathLike):
        raise UserError("`predict` takes a list, an array or a data frame, not text or a path.")
    if isinstance(batch, Iterator):
        batch = list(batch)
    if spec.columns:
        packed = pack_table(spec.columns, batch)
        return Observations(len(packed), packed.__getitem__)
    if (named := frame_columns(batch)) is not None:
        return _from_leaves(spec, _frame_leaves(spec, named))
    if not spec.fields[0].path:
        return _from_array(spec, batch)
    if isinstance(batch, Mapping):
        return _from_leaves(spec, [_batched_leaf(field, batch) for field in spec.fields])
    parts = _count_parts(spec)
    if parts and isinstance(batch, tuple) and batch:
        return _from_tuple(spec, batch, parts)
    return _from_structured_rows(spec, batch, parts)


def as_array(values: Any) -> np.ndarray:
    """`np.asarray`, which also stacks an array whose elements are arrays."""
    array = np.asarray(values)
    return np.array(array.tolist()) if array.dtype == object else array


def read_masks(spec: Spec, masks: Any, size: int) -> np.ndarray:
    """The masks of B observations as flags, [B, A]. `BasePolicy.predict` lists the forms.

    Raises:
      UserError: if they have another form, or one allows no action.
    """
    wanted = (
        f"The mask must have the shape [{size}, {sum(spec.choices)}]: for each observation, a flag "
        "for each of the policy's `actions`"
    )
    is_composite = len(spec.action_sizes) > 1
    if is_composite and isinstance(masks, tuple) and _holds_batches(masks, size):
        rows: Any = list(zip(*masks, strict=True))
    elif is_sequence(masks) and len(masks) == size:
        rows = masks if isinstance(masks, list | tuple) else np.asarray(masks)
    else:
        raise UserError(f"{wanted}.")
    legal = np.empty((size, sum(spec.choices)), bool)
    is_plain = isinstance(rows, np.ndarray) and rows.shape == legal.shape and not is_composite
    if is_plain and rows.dtype.kind in "biuf" and (rows >= 0).all():
        legal[:] = rows
    else:
        for number, row in enumerate(rows):
            try:
                legal[number] = spec.read_mask(row)
            except ValueError as error:
                raise UserError(f"{wanted} (row {number}: {error}).") from None
    if not (allowed := spec.allows_any(legal)).all():
        raise UserError(f"Row {allowed.argmin()} of the mask allows no action. Allow one.")
    return legal


def _holds_batches(masks: tuple[Any, ...], size: int) -> bool:
    """Whether a tuple has an array [B, ...] for each part of an action, rather than B masks."""
    return all(getattr(mask, "ndim", 0) > 1 and len(mask) == size for mask in masks)


def _from_array(spec: Spec, batch: Any) -> Observations:
    """For an observation that is one array or number."""
    (field,) = spec.fields
    if isinstance(batch, Mapping):
        raise UserError(
            f"This policy's observations have no names. Give an array of shape {_wanted(field)}."
        )
    if not is_sequence(batch):
        raise UserError(ONE_OBSERVATION)
    if not isinstance(batch, list | tuple):
        batch = np.asarray(batch)
        if batch.dtype != object:
            _check_shape(field, batch.shape)
            return _from_leaves(spec, [batch])
    if len(batch) and not is_sequence(batch[0]):
        _check_shape(field, (len(batch),))
    elif len(batch) and field.shape[:1] == (len(batch),) and _is_observation(spec, batch):
        _check_shape(field, np.shape(batch))
    return _from_rows(spec, batch)


def _from_tuple(spec: Spec, batch: tuple[Any, ...], parts: int) -> Observations:
    """For a Tuple space's batch, as a vector environment gives it."""
    try:
        holds_rows = any(isinstance(field.find(batch), tuple) for field in spec.fields)
    except _NO_OBSERVATION:
        holds_rows = True
    if holds_rows or (len(batch) > parts and not spec.left_out):
        raise UserError(
            f"A tuple is read as {parts} batched arrays, one for each part of an observation. "
            "Put whole observations in a list."
        )
    return _from_leaves(spec, [_batched_leaf(field, batch) for field in spec.fields])


def _from_structured_rows(spec: Spec, given: Any, parts: int | None) -> Observations:
    """For a list of dicts or tuples."""
    if not is_sequence(given):
        raise UserError(ONE_OBSERVATION)
    rows = list(given)
    if rows and not _is_observation(spec, rows[0]) and _is_observation(spec, given):
        raise UserError(ONE_OBSERVATION)
    if parts is None:
        return _from_rows(spec, rows)
    are_arrays = all(hasattr(row, "shape") and row.dtype != object for row in rows)
    if isinstance(given, list) and len(rows) == parts and are_arrays:
        raise UserError(
            "A list of arrays could hold observations, or one batched array for each of their "
            "parts. Give a list of tuples for the first, or a tuple of arrays for the second."
        )
    for number, row in enumerate(rows):
        if is_sequence(row) and len(row) > parts and not spec.left_out:
            raise UserError(
                f"Row {number} has {len(row):,} parts, and an observation has {parts}. Give a "
                "list of observations, or a tuple of batched arrays."
            )
    return _from_rows(spec, rows)


def _count_parts(spec: Spec) -> int | None:
    """The length of an observation that is a tuple, or None for a dict."""
    places = [field.path[0] for field in spec.fields]
    indices = [place for place in places if isinstance(place, int)]
    return 1 + max(indices) if indices == places else None


def _frame_leaves(spec: Spec, named: list[tuple[Any, Any]]) -> list[np.ndarray]:
    """A Dict's fields are found by name. Other spaces take all the columns, in order."""
    if spec.fields[0].path and isinstance(spec.fields[0].path[0], str):
        columns = dict(named)
        if absent := [_name(field) for field in spec.fields if _name(field) not in columns]:
            raise UserError(f"The data frame lacks {', '.join(absent[:8])}. Add each such column.")
        leaves = [_flat_column(_name(field), columns[_name(field)]) for field in spec.fields]
        for field, leaf in zip(spec.fields, leaves, strict=True):
            if len(leaf) and leaf.shape[1] != field.size:
                raise UserError(f"Each cell of {_name(field)} must have the shape {field.shape}.")
        return leaves
    flat = [_flat_column(name, values) for name, values in named]
    sizes = [field.size for field in spec.fields]
    if (width := sum(column.shape[1] for column in flat)) != sum(sizes):
        raise UserError(
            f"This policy takes {sum(sizes):,} unnamed numbers, and the data frame has {width:,} "
            "in a row. Select the observation's columns, in their order."
        )
    return np.split(np.concatenate(flat, axis=1), np.cumsum(sizes)[:-1], axis=1)


def _flat_column(name: Any, values: Any) -> np.ndarray:
    """A data frame's column as numbers, [B, size of a cell]."""
    try:
        array = as_array(values)
    except ValueError:
        raise UserError(f"The cells of the column {name} must all have one shape.") from None
    flat = array.reshape(len(array), math.prod(array.shape[1:]))
    return flat if flat.dtype.kind in "biuf" else _to_numbers(flat, 0, f" in the column {name}")


def _batched_leaf(field: Field, batch: Any) -> np.ndarray:
    try:
        leaf = as_array(field.find(batch))
    except _NO_OBSERVATION as error:
        raise UserError(
            f"The batch needs an array of shape {_wanted(field)} at {_name(field)} ({error!r})."
        ) from None
    _check_shape(field, leaf.shape)
    return leaf


def _check_shape(field: Field, shape: tuple[int, ...]) -> None:
    """Refuses anything but [B, ...] of a field's own shape or, except for pictures, flat."""
    if shape in (field.shape, ()):
        raise UserError(ONE_OBSERVATION)
    is_flat = field.kind != "image" and shape[1:] == (field.size,)
    if shape[1:] != field.shape and not is_flat and shape != (0,):
        where = f" at {_name(field)}" if field.path else ""
        raise UserError(
            f"The batch has the shape {list(shape)}{where}. Give {_wanted(field)}, with one "
            "observation in each row."
        )


def _from_leaves(spec: Spec, leaves: Sequence[np.ndarray]) -> Observations:
    for field, leaf in zip(spec.fields, leaves, strict=True):
        if len(leaf) != len(leaves[0]):
            raise UserError(
                f"The batch has {len(leaf):,} rows at {_name(field)}, and {len(leaves[0]):,} at "
                f"{_name(spec.fields[0])}. Give arrays of one length."
            )

    def pack(rows: slice) -> np.ndarray:
        return _pack_leaves(spec, [leaf[rows] for leaf in leaves], rows.start)

    return Observations(len(leaves[0]), pack)


def _from_rows(spec: Spec, rows: Any) -> Observations:
    return Observations(len(rows), functools.partial(_pack_rows, spec, rows))


def _pack_rows(spec: Spec, rows: Any, which: slice) -> np.ndarray:
    chosen = rows[which]
    try:
        leaves = [np.array([field.find(row) for row in chosen]) for field in spec.fields]
        shapes = [leaf.shape[1:] for leaf in leaves]
        if shapes == [field.shape for field in spec.fields]:
            return _pack_leaves(spec, leaves, which.start)
    except _NO_OBSERVATION:
        pass  # One at a time, the rows either fit after all or show which one does not.
    packed = []
    for number, row in enumerate(chosen, which.start):
        try:
            packed.append(spec.pack_checked(row))
        except ValueError as error:
            if error.__cause__ is None:
                raise UserError(f"Row {number} holds NaN or infinity.") from None
            cause = error.__cause__
            reason = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
            raise UserError(f"Row {number} is no observation ({reason}).") from None
    return np.stack(packed)


def _pack_leaves(spec: Spec, leaves: Sequence[np.ndarray], first_row: int) -> np.ndarray:
    """`Spec.pack_checked` for each field's values in B observations."""
    parts = []
    for field, leaf in zip(spec.fields, leaves, strict=True):
        values = leaf.reshape(len(leaf), field.size)
        where = f" at {_name(field)}" if field.path else ""
        if values.dtype.kind not in "biuf":
            values = _to_numbers(values, first_row, where)
        if field.kind == "category":
            values = values - np.asarray(field.starts)
            inside = (values >= 0) & (values < np.asarray(field.sizes))
            _require_rows(inside, first_row, f"is outside the observation space{where}")
            _require_rows(values % 1 == 0, first_row, f"has a fraction for a category{where}")
        if field.kind == "image":
            problem = f"needs a picture of whole numbers from 0 to {field.scale:g}{where}"
            _require_rows(~field.loses(values)[:, None], first_row, problem)
            spec.note_rounding(field, values)
        with np.errstate(over="ignore", invalid="ignore"):
            stored = np.ascontiguousarray(values, field.dtype)
        if values.dtype.kind == "f":
            finite = np.isfinite(stored if stored.dtype.kind == "f" else values)
            _require_rows(finite, first_row, f"holds NaN or infinity{where}")
        parts.append(stored.view(spec.obs_dtype))
    return np.concatenate(parts, axis=1).reshape(-1, *spec.obs_shape)


def _to_numbers(values: np.ndarray, first_row: int, where: str) -> np.ndarray:
    """Text or Python's objects, [B, N], as floats."""
    if values.dtype.kind not in "OUS":
        raise UserError(f"The batch needs numbers{where}, not {values.dtype}. Convert them.")
    numbers = np.empty(values.shape)
    for place, row in enumerate(values):
        try:
            numbers[place] = row.astype(float)
        except (ValueError, TypeError) as error:
            raise UserError(f"Row {first_row + place} needs numbers{where} ({error}).") from None
    return numbers


def _require_rows(good: np.ndarray, first_row: int, problem: str) -> None:
    if not good.all():
        raise UserError(f"Row {first_row + good.all(axis=1).argmin()} {problem}.")


def _is_observation(spec: Spec, obs: Any) -> bool:
    """Whether it has the structure and the sizes of one, whatever its values."""
    try:
        return all(np.size(field.find(obs)) == field.size for field in spec.fields)
    except _NO_OBSERVATION:
        return False


def _name(field: Field) -> str:
    return ".".join(map(str, field.path))


def _wanted(field: Field) -> str:
    return f"[{', '.join(map(str, ('B', *field.shape)))}]"
