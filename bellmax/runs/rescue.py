"""Finds the last healthy weights of a run that has failed, and says what is saved."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from bellmax.agents import states
from bellmax.runs.multi_host import Leader
from bellmax.storage.checkpoints import Checkpoint
from bellmax.storage.folder import RunFolder
from bellmax.training.loop import Loop


class Healthy(NamedTuple):
    """Finite weights as plain arrays, with the counts of the steps and updates behind them."""

    counts: dict[str, int]
    weights: dict[str, Any]


def healthy_weights(loop: Loop) -> Healthy | None:
    """Copies the loop's weights, if they can be read and both they and the loss are finite."""
    with contextlib.suppress(Exception):  # An update that was cut short leaves deleted arrays.
        loop.check()
        if states.is_finite(weights := states.to_plain(loop.state.weights)):
            return Healthy(loop.counts(), weights)
    return None


def retrain(
    make_loop: Callable[[], Loop], checkpoint: Checkpoint, failed_step: int, leader: Leader
) -> Healthy | None:
    """Trains again from `checkpoint`, and returns the last healthy weights before `failed_step`.

    Updates overwrite the weights in place, and a NaN is noticed only later. Repeating the last
    stretch after a failure spares every other run the cost of keeping copies.
    """
    found = None
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        loop = make_loop()
        stack.callback(loop.release)
        stack.enter_context(loop)
        stack.enter_context(leader.stop)
        loop.restore(checkpoint.load_loop(), checkpoint.load_table)
        # The last two cycles go step by step: a gradient may overflow before the loss does.
        near = failed_step - 2 * (_longest_cycle(loop, failed_step) + loop.config.num_envs)
        while loop.steps < failed_step and not loop.finished and not leader.stop():
            leader.advance(loop, max(near, loop.steps + 1))
            found = healthy_weights(loop) or found
    return found


def _longest_cycle(loop: Loop, until_steps: int) -> int:
    """Returns at least the number of steps between two cycles of updates, up to `until_steps`."""
    schedule = loop.schedule
    updates = int(until_steps / schedule.steps_per_update)
    return schedule.due_step(updates + schedule.cycle) - schedule.due_step(updates) + 1


def describe_saved(folder: RunFolder) -> str:
    """Says what the folder holds now, and from where the run would resume."""
    whole, weights = folder.checkpoints.newest(), folder.newest_with("weights")
    if not weights:
        return f"Nothing is saved: {folder.path} has no checkpoint."
    steps = weights.header["steps"]
    if not whole:
        return f"Only the weights of step {steps:,} are saved, so the run cannot resume."
    if whole.header["steps"] == steps:
        return f"The run is saved at step {steps:,}, and the same command resumes it."
    return (
        f"The weights of step {steps:,} are saved, and the same command resumes from step "
        f"{whole.header['steps']:,}."
    )
