"""Cutting ordered rows into episodes, while accounting for every row and every reward.

A closing row has no action and follows its episode's last action. It shows the final state, and
often the outcome.
"""

import itertools
from pathlib import Path

import numpy as np

from bellmax.datasets import Writer, layout
from bellmax.datasets.writer import is_sampled
from bellmax.errors import UserError
from bellmax.offline.importing import propensities
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.rows import LEFT_OUT, Report, Rows, reasons
from bellmax.spaces.spec import Spec

# A larger share of dropped rows, or a larger relative change of the mean return, gets a warning.
_MAX_DROPPED = 0.02
_MAX_RETURN_CHANGE = 0.01
_MAX_SKIPPED = 0.2  # Training may leave out this share of the steps, at time limits.
_BLOCK_BYTES = 1 << 25


def write(
    rows: Rows,
    spec: Spec,
    report: Report,
    folder: Path,
    options: ImportOptions,
    *,
    has_timeouts: bool = False,
) -> None:
    """Writes the rows as a data set. No row is lost and no state assumed unless `options` ask.

    With `has_timeouts`, unfinished episodes were ended by a time limit. A last step without a next
    state then counts in the returns, and training leaves it out, unless it is a special step.
    """
    if options.share < 1:
        units = rows.first.cumsum() if rows.clusters is None else rows.clusters
        kept = is_sampled(units, options.share)
        if not kept.any():
            raise UserError(f"--share={options.share:g} leaves no episode. Raise it.")
        report.drop(LEFT_OUT, (~kept).sum())
        rows = rows.where(kept)
    closing = _find_closing_rows(rows)
    _align_rewards(rows, closing, options)
    source_mean = _mean_return(rows, closing)
    _fold_in_closing_rows(rows, closing, report)
    skips_last = has_timeouts and not options.last_row and _has_ordinary_last_rows(rows)
    is_step = _find_steps(rows, closing, report, options, skips_last=skips_last)
    index = _cut(rows, is_step, report, options)
    _compare_returns(source_mean, rows.reward, index, report)
    if options.check_propensities:
        propensities.check(rows, spec)
    report.finish(_store(rows, index, spec, folder, options.share, skips_last=skips_last))


def _find_closing_rows(rows: Rows) -> np.ndarray:
    """Returns the indices of the closing rows."""
    idle, acted = np.flatnonzero(rows.action < 0), np.flatnonzero(rows.action >= 0)
    following = np.append(acted, len(rows.action))[acted.searchsorted(idle)]
    starts, ends = np.flatnonzero(rows.first), np.flatnonzero(rows.ends)
    start, end = starts[starts.searchsorted(idle, "right") - 1], ends[ends.searchsorted(idle)]
    return idle[(_last_action_before(rows, idle) >= start) & (following > end)]


def _last_action_before(rows: Rows, indices: np.ndarray) -> np.ndarray:
    """Returns the index of the last row with an action before each of these rows, or -1."""
    acted = np.flatnonzero(rows.action >= 0)
    return np.append(-1, acted)[acted.searchsorted(indices)]


def _align_rewards(rows: Rows, closing: np.ndarray, options: ImportOptions) -> None:
    """Moves each reward to the row of the action that earned it, and fills in any zeros."""
    empty, later = np.isnan(rows.reward), ~rows.first
    if options.reward_for == "previous":
        rows.refuse(
            rows.first & (np.nan_to_num(rows.reward) != 0),
            "begin an episode with a reward, which no action before can have earned. Empty those "
            "cells, or remove --reward_for=previous.",
        )
        rows.reward = np.where(rows.last, np.nan, np.roll(rows.reward, -1))
    elif not options.reward_for and empty[rows.first].all():
        later[closing] = False  # An outcome that only closing rows have belongs to the last step.
        if not empty[later].any() and (later.any() or not options.missing_reward):
            rows.refuse(
                rows.first & _of_next_row(~empty & ~rows.first),
                "begin an episode without a reward, and its other rows have one. If a reward is "
                "for the action of the row before, add --reward_for=previous, and otherwise "
                "--reward_for=this.",
            )
    if options.missing_reward == "zero":
        rows.reward = np.where(np.isnan(rows.reward) & (rows.action >= 0), 0, rows.reward)


def _mean_return(rows: Rows, closing: np.ndarray) -> float:
    """Computes the source's mean return, over the episodes that have any reward."""
    begins = _of_previous_row(rows.ends, True)
    begins[closing] = False
    count = np.logical_or.reduceat(~np.isnan(rows.reward), np.flatnonzero(begins)).sum()
    return float(np.nansum(rows.reward, dtype=np.float64) / max(count, 1))


def _fold_in_closing_rows(rows: Rows, closing: np.ndarray, report: Report) -> None:
    """Moves each closing row's reward and termination to the step that led to it."""
    last_actions = _last_action_before(rows, closing)
    paid = (np.nan_to_num(rows.reward[closing]) != 0) & ~np.isnan(rows.reward[last_actions])
    rows.reward = rows.reward.copy()  # It may be the caller's own array.
    np.add.at(rows.reward, last_actions[paid], rows.reward[closing[paid]])
    rows.reward[closing[paid]] = 0
    report.note(paid, "closing row(s) have a reward and no action. The last step gets that reward.")
    rows.terminated[last_actions[rows.terminated[closing]]] = True
    rows.truncated[last_actions] = False  # The closing row is the state that it was cut off in.


def _lacks_successor(rows: Rows) -> np.ndarray:
    """Flags the last rows of unfinished episodes, unless the source has next observations."""
    return rows.ends & ~rows.terminated & (rows.next_obs is None)


def _has_ordinary_last_rows(rows: Rows) -> bool:
    """Checks that the rows without a successor are a small sample of steps like any other."""
    is_last = _lacks_successor(rows)
    if not is_last.any() or is_last.mean() > _MAX_SKIPPED or (is_last & rows.first).any():
        return False
    last, before = rows.reward[is_last], rows.reward[_of_next_row(is_last)]
    error = np.sqrt(np.var(before) / len(last) + np.var(rows.reward[~is_last]) / len(last))
    return bool(abs(last.mean() - before.mean()) <= 4 * error + 1e-6 * abs(before.mean()))


def _find_steps(
    rows: Rows, closing: np.ndarray, report: Report, options: ImportOptions, *, skips_last: bool
) -> np.ndarray:
    """Flags the rows that become steps. The others are refused, or reported if `options` allow."""
    no_action, empty = rows.action < 0, np.isnan(rows.reward)
    no_reward, complete = empty & ~no_action, ~empty & ~no_action
    unfinished = complete & _lacks_successor(rows)
    is_used = complete[_last_action_before(rows, closing)]
    no_action[closing[is_used]] = False  # These closing rows are part of a step.
    if options.missing_reward != "drop":
        rows.refuse(
            no_reward | (no_action & empty & (options.missing_action == "keep")),
            "have no reward. Add --missing_reward=zero if that means 0, or --missing_reward=drop.",
        )
    if not options.missing_action:
        lost = no_action.copy()
        lost[closing] = False
        rows.refuse(
            lost,
            "have no action. Add --missing_action=keep if that is an action, as for a control "
            "group, or --missing_action=drop.",
        )
    if not (options.last_row or skips_last):
        rows.refuse(
            unfinished,
            "end an unfinished episode, and the state that they led to is unknown. Give the next "
            "observations, or add --last_row=step to take the state as unchanged, or "
            "--last_row=state to use such a row only as a state, without its reward.",
        )
    is_step = complete & ~unfinished if options.last_row == "state" else complete
    state_only = complete & ~is_step & _of_previous_row(is_step & ~rows.ends)
    report.drop("no action", no_action.sum())
    report.drop("no reward", no_reward.sum())
    report.drop("an unfinished episode's only row", (complete & ~is_step & ~state_only).sum())
    if not is_step.any():
        raise UserError(f"No row can be used ({reasons(report.dropped)}). Check the column flags.")
    if (share := (no_action | no_reward).mean()) > _MAX_DROPPED:
        report.warnings.append(
            f"{share:.0%} of the rows lack an action or a reward and were dropped. That biases "
            "every result, unless they are missing at random."
        )
    use = "is kept, and is assumed to leave the state unchanged. --next_obs gives the true state."
    if skips_last:
        use = "counts in the returns, and training leaves it out."
    report.note(
        is_step & unfinished,
        "episode(s) are unfinished, and the state after their last step is unknown. "
        f"That step {use}",
    )
    report.note(state_only, "episode(s) are unfinished. Their last rows only serve to bootstrap.")
    return is_step


def _cut(rows: Rows, is_step: np.ndarray, report: Report, options: ImportOptions) -> np.ndarray:
    """Returns an episode index, with one episode for each run of consecutive steps."""
    continues = is_step & ~rows.ends & _of_next_row(is_step)
    if rows.next_obs is not None:
        jumps = continues & np.append(_differ(rows.next_obs[:-1], rows.obs[1:]), False)
        if not options.gaps:
            rows.refuse(
                jumps,
                "have a next observation that differs from the episode's next row. Check the "
                "order of the rows and columns or, if steps are missing, add --gaps=split.",
            )
        continues &= ~jumps
    starts = np.flatnonzero(is_step & ~_of_previous_row(continues))
    lasts = np.flatnonzero(is_step & ~continues)
    opens = _of_previous_row(rows.ends, True)[starts]
    report.note(~opens, "episode(s) continue after a gap, and count as separate episodes.")
    return layout.episode_index(starts, lasts - starts + 1, rows.terminated[lasts], opens)


def _compare_returns(source: float, reward: np.ndarray, index: np.ndarray, report: Report) -> None:
    """Records the source's mean return and the imported one, which omits what follows a gap."""
    index = index[index["opens"]] if index["opens"].any() else index
    running = np.append(0, np.nancumsum(reward, dtype=np.float64))
    returns = running[index["start"] + index["length"]] - running[index["start"]]
    means = {"source": source, "imported": returns.mean()}
    # Rewards have only seven digits, and those do not depend on the order of the rows.
    report.facts["mean_return"] = {name: float(f"{mean:.7g}") for name, mean in means.items()}
    if abs(returns.mean() - source) > _MAX_RETURN_CHANGE * max(np.abs(returns).mean(), abs(source)):
        report.warnings.append(
            f"The mean return is {returns.mean():.6g}, and the source's is {source:.6g}, since "
            "rows were dropped or used only as states, or episodes were split."
        )


def _store(
    rows: Rows, index: np.ndarray, spec: Spec, folder: Path, share: float, *, skips_last: bool
) -> Writer:
    """Writes each episode's steps and, unless it terminated, its final state."""
    arrays = rows.step_arrays()
    is_assumed = _lacks_successor(rows)[index["start"] + index["length"] - 1]
    optional = [*arrays, "assumed"] if is_assumed.any() else list(arrays)
    optional += ["unknown"] if skips_last else []
    writer = Writer(folder, spec, propensities="propensity" in arrays, extras=optional, share=share)
    sizes = index["length"] + ~index["terminated"]
    writer.require_room(sizes.sum() / share)  # It takes the number of rows before sampling.
    blocks = sizes.cumsum() // (_BLOCK_BYTES // (rows.obs[0].nbytes + 100) + 1)
    for low, high in itertools.pairwise([0, *(np.flatnonzero(np.diff(blocks)) + 1), len(index)]):
        episodes, size = index[low:high], sizes[low:high]
        is_copy = np.zeros(size.sum(), bool)  # An assumed final state repeats the row before.
        is_copy[size.cumsum() - 1] = is_assumed[low:high]
        sources = episodes["start"].repeat(size) + layout.counting(size) - is_copy
        block = {name: x.take(sources, axis=0, mode="clip") for name, x in arrays.items()}
        if rows.next_obs is not None:
            finals = (size.cumsum() - 1)[~episodes["terminated"]]
            block["obs"][finals] = rows.next_obs[sources[finals] - 1]
            for name, unknown in (("mask", True), ("proposed", -1)):  # A next state has neither.
                if name in block:
                    block[name][finals] = unknown
        keys = {name: x for name, x in rows.arrays().items() if name in layout.EPISODE_EXTRAS}
        extras = {name: x[episodes["start"]] for name, x in keys.items()}
        flags = episodes["terminated"], episodes["opens"]
        writer.add(
            block | {"assumed": is_copy, "unknown": is_copy}, episodes["length"], *flags, **extras
        )
    return writer


def _of_previous_row(flags: np.ndarray, fill: bool = False) -> np.ndarray:
    return np.append(fill, flags[:-1])


def _of_next_row(flags: np.ndarray) -> np.ndarray:
    return np.append(flags[1:], False)


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Flags the rows in which two arrays differ, a block at a time to save memory."""
    count, axes = 8 * a.size // _BLOCK_BYTES + 1, tuple(range(1, a.ndim))
    blocks = zip(np.array_split(a, count), np.array_split(b, count), strict=True)
    return ~np.concatenate([np.isclose(x, y, equal_nan=True).all(axes) for x, y in blocks])
