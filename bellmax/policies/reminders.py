"""Warnings for a memory that is being misused. Exported policies carry a copy of this file."""

import numpy as np

from bellmax.spaces.notices import Notices


class MemoryReminders:
    """Follows the calls of a recurrent policy, for those that suit only one without a memory.

    None is certain to be a mistake, since a policy cannot see where an episode starts. So each
    warning stops for good once the caller has shown the right use.
    """

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._was_reset = self._was_asked = self._got_memory = False
        self._acted_on: np.ndarray | None = None
        self._last_rows: int | None = None

    def reset(self) -> None:
        self._was_reset, self._acted_on = True, None

    def acted(self, obs: np.ndarray) -> None:
        if self._acted_on is not None and not self._was_reset:
            self._notices.warn(
                "This policy has a memory, which runs on from one episode into the next. Call "
                "policy.reset() when each episode starts."
            )
        self._acted_on = obs.copy()

    def asked(self, obs: np.ndarray) -> None:
        """The caller wants values, which leave the memory as it is."""
        is_repeat = self._acted_on is not None and np.array_equal(obs, self._acted_on)
        if is_repeat and not self._was_asked:
            self._notices.warn(
                "`act` has already put this observation into the memory, so these values are for "
                "seeing it twice. Ask for values before calling `act`."
            )
        self._was_asked = True

    def predicted(self, rows: int, *, got_memory: bool) -> None:
        self._got_memory = self._got_memory or got_memory
        if rows == self._last_rows and not self._got_memory:
            self._notices.warn(
                "This policy has a memory, and without memory= every row starts a new episode. "
                "To go on, give the `memory` of the last prediction."
            )
        self._last_rows = rows
