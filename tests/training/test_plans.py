"""The compiled loop's calls, against a schedule that is followed one row at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bellmax.training.compiled.plans import Planner
from bellmax.training.schedule import UpdateSchedule


def updates_by_row(schedule, num_envs, rows):
    done, found = 0, [0]
    for row in range(1, rows + 1):
        while schedule.next_cycle(done) <= row * num_envs:
            done += schedule.cycle
        found.append(done)
    return found


@given(
    st.integers(0, 50), st.sampled_from([0.25, 1, 1.5, 4, 10]), st.integers(1, 4), st.integers(1, 8)
)
def test_a_block_runs_each_update_after_the_row_that_the_schedule_says(warmup, ratio, cycle, envs):
    schedule = UpdateSchedule(warmup, float(ratio), cycle)
    planner, expected = Planner(schedule, envs), updates_by_row(schedule, envs, 600)
    block, row, rows_in_blocks = planner.steady_block(), planner.first_learning_row(), 0
    while block and (call := planner.next_call(block, row, expected[row], 600)):
        plan, used = call
        if used:
            at, updates = row, expected[row]
            for rows, count in used.pattern * used.repeats:
                assert expected[at : at + rows] == [updates] * rows
                at, updates = at + rows, updates + count
                assert expected[at] == updates
            assert at == plan.rows[plan.phases]
            rows_in_blocks += used.rows
        row = int(plan.rows[plan.phases])
        assert plan.updates[plan.phases] == expected[row]
    assert not block or rows_in_blocks >= 600 - planner.first_learning_row() - 2 * block.rows


@pytest.mark.parametrize(
    ("ratio", "cycle", "envs", "pattern"),
    [(4, 1, 1, [(4, 1)]), (4, 1, 8, [(1, 2)]), (4, 1, 3, [(1, 1), (1, 1), (2, 1)])],
)
def test_the_pattern_is_the_schedules_period(ratio, cycle, envs, pattern):
    found = Planner(UpdateSchedule(100, float(ratio), cycle), envs).steady_block().pattern
    assert sorted(found) == pattern


def test_a_schedule_that_never_repeats_has_no_block():
    assert Planner(UpdateSchedule(0, 4.0, 1, slowdown_steps=1000), 1).steady_block() is None
    assert Planner(UpdateSchedule(0, float(np.pi), 1), 1).steady_block() is None
