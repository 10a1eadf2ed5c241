"""Divides a run into calls of the compiled program. All of this runs on the host."""

from typing import NamedTuple

import numpy as np

from bellmax.spaces.steps import AnyArray
from bellmax.training.schedule import UpdateSchedule

_CALL_STEPS = 1 << 15
_CALL_UPDATES = 4096
_BLOCK_ITERATIONS = 64  # Rows plus updates in a block. The host waits only once per block.
_LONGEST_PATTERN = 4  # Each phase of a pattern is compiled separately.


class Plan(NamedTuple):
    """One call's work. Phase i collects up to `rows[i + 1]`, then updates to `updates[i + 1]`.

    A row is one step of every environment. `clock[k]` is the step count of the call's k-th update.
    Arrays are padded to a fixed size.
    """

    phases: AnyArray
    rows: AnyArray
    updates: AnyArray
    clock: AnyArray

    def counts(self) -> np.ndarray:
        """Returns (rows, updates) before the call and after each row's updates, [P + 1, 2]."""
        counts = np.stack([self.rows, self.updates], axis=1)[: self.phases + 1]
        is_last_of_row = np.append(counts[1:, 0] != counts[:-1, 0], True)
        is_last_of_row[0] = True
        return counts[is_last_of_row]


class Block(NamedTuple):
    """Work whose loops all have fixed trip counts.

    Attributes:
      pattern: for each phase, the rows that it collects and the updates that follow them.
      repeats: how often the pattern is run.
    """

    pattern: tuple[tuple[int, int], ...]
    repeats: int

    @property
    def rows(self) -> int:
        return self.repeats * sum(rows for rows, _ in self.pattern)

    def first_start(self, phases: np.ndarray) -> int | None:
        """Finds where this block first begins in `phases`, [P, 2] as (rows, updates)."""
        own = np.tile(self.pattern, (self.repeats, 1))
        starts = range(len(self.pattern) + 1)
        return next((i for i in starts if np.array_equal(phases[i : i + len(own)], own)), None)


class Planner:
    """Turns the update schedule into plans.

    Attributes:
      max_rows: how many rows one call can collect.
    """

    def __init__(self, schedule: UpdateSchedule, num_envs: int) -> None:
        self._schedule, self._num_envs = schedule, num_envs
        self.max_rows = -(-_CALL_STEPS // num_envs)
        self._max_cycles = -(-_CALL_UPDATES // schedule.cycle)

    def first_learning_row(self) -> int:
        return max(1, -(-self._schedule.next_cycle(0) // self._num_envs))

    def plan(self, rows: int, updates: int, until_rows: int, *, learn: bool = True) -> Plan:
        """Plans one call, which goes from these counts as far towards `until_rows` as it can."""
        cycle, size = self._schedule.cycle, self._max_cycles
        clock = self._schedule.due_step(updates + np.arange(size * cycle))
        starts = np.maximum(-(-clock[cycle - 1 :: cycle] // self._num_envs), 1)
        until_rows = min(until_rows, rows + self.max_rows, starts[-1] if learn else until_rows)
        cycles = np.count_nonzero(starts <= until_rows) if learn else 0
        plan = Plan(
            cycles + 1,
            np.minimum(np.concatenate([[rows], starts, [until_rows]]), until_rows),
            updates + cycle * np.minimum(np.arange(size + 2), cycles),
            clock.clip(max=2**31 - 1),
        )
        return Plan(*(np.asarray(part, np.int32) for part in plan))

    def steady_block(self) -> Block | None:
        """Returns the block that repeats after the warm-up, or None if no short pattern does."""
        if self._schedule.slowdown_steps:
            return None
        cycle, cycles = self._schedule.cycle, np.arange(1, _CALL_UPDATES + 1)
        starts = -(-self._schedule.due_step(cycles * cycle - 1) // self._num_envs)
        rows, cycles_at_row = np.unique(starts, return_counts=True)
        phases = np.stack([np.diff(rows), cycle * cycles_at_row[1:]], axis=1)[:-1]
        for length in range(1, min(_LONGEST_PATTERN + 1, len(phases))):
            if np.array_equal(phases[length:], phases[:-length]):
                pattern = tuple(map(tuple, phases[:length].tolist()))
                period = int(phases[:length, 0].sum())
                repeats = min(_BLOCK_ITERATIONS // phases[:length].sum(), self.max_rows // period)
                return Block(pattern, max(1, int(repeats)))
        return None

    def next_call(
        self, block: Block, rows: int, updates: int, until_rows: int
    ) -> tuple[Plan, Block | None] | None:
        """Plans `block`, or a general call up to its start. Returns None if no block fits."""
        counts = self.plan(rows, updates, min(until_rows, rows + 3 * block.rows)).counts()
        start = block.first_start(np.diff(counts, axis=0))
        if start is None:
            return None
        if start:
            return self.plan(rows, updates, int(counts[start, 0])), None
        return self.plan(rows, updates, rows + block.rows), block
