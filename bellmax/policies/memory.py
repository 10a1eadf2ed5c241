"""Passes rewards to a policy through its memory. Exported policies include a copy of this file.

A policy that reads rewards, as `static_cvar` does, has two more columns at the end of its memory:
a status and the last reward. The status is 0 at the start of an episode. Exported programs depend
on this layout.
"""

from typing import Any

import numpy as np

from bellmax.errors import UserError

AWAITS_REWARD, HAS_REWARD = 1, -1


def with_rewards(memory: Any, reward: Any, xp: Any = np) -> Any:
    """Writes the last rewards, [B], into a memory [B, M]. `xp` is `numpy` or `jax.numpy`."""
    status = xp.where(memory[:, -2] == 0, 0, HAS_REWARD)
    return xp.concatenate([memory[:, :-2], xp.stack([status, reward], 1).astype(memory.dtype)], 1)


def require_rewards(memory: np.ndarray | None) -> None:
    """Raises UserError if any row of a memory is still waiting for its reward."""
    if memory is not None and (memory[:, -2] == AWAITS_REWARD).any():
        raise UserError(
            "This policy's actions depend on the rewards of its episode so far. After each step, "
            "call policy.remember(reward), or memory = policy.remember(rewards, memory) after "
            "predict. When an episode starts, call policy.reset()."
        )
