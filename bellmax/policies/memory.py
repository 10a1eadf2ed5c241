"""The memories that pass through a caller's hands. Exported policies carry a copy of this file."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bellmax.errors import UserError
from bellmax.policies.batches import as_array

# A policy that reads rewards adds two columns to its memory: a status, and the last reward.
# Exported programs depend on this. The status is 0 at an episode's start.
AWAITS_REWARD, HAS_REWARD = 1, -1


def with_rewards(memory: Any, reward: Any, xp: Any = np) -> Any:
    """Writes the last rewards, [B], into a memory [B, M]. `xp` is NumPy or JAX's."""
    status = xp.where(memory[:, -2] == 0, 0, HAS_REWARD)
    return xp.concatenate([memory[:, :-2], xp.stack([status, reward], 1).astype(memory.dtype)], 1)


def read_memory(memory: ArrayLike, first: np.ndarray | None, size: int) -> np.ndarray:
    """A caller's memory for `size` rows, [B, M], of a policy whose `first` one is [1, M]."""
    if first is None:
        raise UserError("This policy has no memory. Leave memory= out.")
    shape = (size, first.shape[1])
    if (found := _read_matrix(memory, shape)) is None:
        raise UserError(
            f"The memory must have the shape {list(shape)}. Give the `memory` of the last "
            "prediction for the same rows, or None to start afresh."
        )
    if not np.isfinite(found).all():
        raise UserError("The memory holds NaN or infinity. To restart some rows, use `forget`.")
    return found.astype(np.float32, copy=False)


def read_done(done: ArrayLike, size: int) -> np.ndarray:
    """Which of `size` episodes have ended, as flags."""
    flags = np.asarray(done, bool)
    if flags.shape != (size,):
        raise UserError(f"done must hold {size} flags, one for each row of the memory.")
    return flags


def add_rewards(memory: np.ndarray, reward: ArrayLike) -> np.ndarray:
    """A memory that reads rewards, [B, M], once it is told a caller's, [B]."""
    rewards = _read_matrix(np.reshape(reward, (-1, 1)), (len(memory), 1))
    if rewards is None or not np.isfinite(rewards).all():
        raise UserError(
            f"Give {len(memory)} finite reward(s). For those of a prediction, give its memory."
        )
    return with_rewards(memory, rewards[:, 0])


def require_rewards(memory: np.ndarray | None) -> None:
    """Raises if a memory that reads rewards still waits for one."""
    if memory is not None and (memory[:, -2] == AWAITS_REWARD).any():
        raise UserError(
            "This policy chooses by what its episode has earned. After each step, call "
            "policy.remember(reward), or memory = policy.remember(rewards, memory) after "
            "predict. When an episode starts, call policy.reset()."
        )


def _read_matrix(given: Any, shape: tuple[int, int]) -> np.ndarray | None:
    """Numbers of this shape, or None if they are anything else."""
    try:
        array = as_array(given)
    except ValueError:
        return None
    if array.shape == (0,):
        array = array.reshape(0, shape[1])
    return array if array.shape == shape and array.dtype.kind in "biuf" else None
