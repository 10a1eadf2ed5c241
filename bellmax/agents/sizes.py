"""Names the flags to lower when an agent does not fit in memory."""

from typing import Any

import numpy as np

from bellmax.agents import Learner
from bellmax.agents.states import count_bytes
from bellmax.settings.tree import walk
from bellmax.spaces import limits

_USUAL_SIZE = 1024


def memory_needs(learner: Learner, template: Any) -> dict[str, float]:
    """Returns the bytes for a state and a checkpoint's copies of it, by the flags that set them."""
    return {scratch_flags(learner, "--agent.torso.sizes"): 4 * count_bytes(template)}


def scratch_flags(learner: Learner, flags: str) -> str:
    """Lists the flags of the agent's unusually large size settings, followed by `flags`."""
    large = [
        f"--agent.{name}"
        for name, field, value in walk(learner.agent)
        if _USUAL_SIZE < field.metadata.get("at_most", 0) <= limits.MOST_ROWS
        and np.max(value or 0) > _USUAL_SIZE
    ]
    return " or ".join([*(flag for flag in large if flag not in flags), flags])
