"""Checks a policy's masks, levels and memories. Exported policies include a copy of this file."""

import contextlib
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.policies.rows import as_array, is_sequence, read_rows
from bellmax.spaces.spec import Spec


def read_masks(spec: Spec, masks: Any, size: int) -> np.ndarray:
    """Converts the action masks of `size` observations to flags, [B, A]."""
    shape, is_composite = (size, sum(spec.choices)), len(spec.action_sizes) > 1
    if is_composite and isinstance(masks, tuple) and _holds_batches(masks, size):
        masks = list(zip(*masks, strict=True))
    if not is_sequence(masks) or len(masks) != size:
        raise UserError(
            f"The mask must have the shape {list(shape)}: for each observation, a flag for each of "
            "the policy's `actions`."
        )
    rows: Any = masks if isinstance(masks, list | tuple) else np.asarray(masks)
    is_plain = isinstance(rows, np.ndarray) and rows.shape == shape and not is_composite
    if not (is_plain and rows.dtype.kind in "biuf" and (rows >= 0).all()):
        rows = read_rows(spec.read_mask, rows, "of the mask does not fit the policy's `actions`")
    legal = np.array(rows, bool).reshape(shape)
    if not (allowed := spec.allows_any(legal)).all():
        raise UserError(f"Row {allowed.argmin()} of the mask allows no action. Allow at least one.")
    return legal


def _holds_batches(masks: tuple[Any, ...], size: int) -> bool:
    """Checks whether a tuple has an array [B, ...] for each action dimension, and not B masks."""
    return all(getattr(mask, "ndim", 0) > 1 and len(mask) == size for mask in masks)


def read_levels(levels: Any) -> np.ndarray:
    """Converts quantile levels to an array, [L]."""
    with contextlib.suppress(ValueError, TypeError):
        taus = np.atleast_1d(np.asarray(levels, np.float32))
        if taus.ndim == 1 and len(taus) and ((taus >= 0) & (taus <= 1)).all():
            return taus
    raise UserError("Quantile levels must be a list of numbers from 0 to 1.")


def read_memory(memory: Any, initial: np.ndarray | None, size: int) -> np.ndarray | None:
    """Checks the `memory` that `predict` was given, [B, M], against the `initial` one, [1, M]."""
    if memory is ... and initial is not None:
        raise UserError(
            "This policy has a memory (an RNN state), so `predict` needs memory=. Give memory=None "
            "to start an episode in every row, or the `memory` of the last prediction to continue."
        )
    if memory is ... or memory is None:
        return None
    if initial is None:
        raise UserError("This policy has no memory. Leave memory= out.")
    shape = (size, initial.shape[1])
    if (found := _read_matrix(memory, shape)) is None:
        raise UserError(
            f"The memory must have the shape {list(shape)}. Give the `memory` of the last "
            "prediction for the same rows, or None to start new episodes."
        )
    if not np.isfinite(found).all():
        raise UserError("The memory holds NaN or infinity. To reset some rows, use `forget`.")
    return found.astype(np.float32, copy=False)


def read_rewards(reward: Any, size: int) -> np.ndarray:
    """Converts the rewards that `remember` was given to an array, [B]."""
    rewards = _read_matrix(np.reshape(reward, (-1, 1)), (size, 1))
    if rewards is None or not np.isfinite(rewards).all():
        raise UserError(
            f"Give {size} finite reward(s). After `predict`, also give the prediction's memory."
        )
    return rewards[:, 0]


def _read_matrix(given: Any, shape: tuple[int, int]) -> np.ndarray | None:
    """Returns `given` as an array, or None unless it holds numbers in this shape."""
    try:
        array = as_array(given)
    except ValueError:
        return None
    if array.shape == (0,):
        array = array.reshape(0, shape[1])
    return array if array.shape == shape and array.dtype.kind in "biuf" else None
