"""Cutting ordered rows into episodes, and accounting for every row and every reward."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bellmax.datasets import Writer, layout
from bellmax.datasets.writer import is_drawn
from bellmax.errors import UserError
from bellmax.offline.importing.readers.base import row_name
from bellmax.offline.importing.tables import doubts
from bellmax.offline.importing.tables.options import RowOptions
from bellmax.offline.importing.tables.report import LEFT_OUT, Report, reasons
from bellmax.spaces.spec import Spec

_FEW_DROPPED = 0.02
_SMALL_SHIFT = 0.01  # Of the mean return. A larger one gets a warning.
_CHECKED_FEATURES = 64
_BLOCK_BYTES = 1 << 25


@dataclasses.dataclass(kw_only=True)
class Rows:
    """N rows, each episode's in order.

    Attributes:
      values: `obs`, `action` and `reward`, and any `propensity`, `mask` and `proposed`. A missing
        action is -1, and a missing reward NaN.
      numbers: each row's number in the source, and `parts` the source's files, for messages.
      first: the rows where the source begins an episode.
      terminated: the rows after which nothing follows.
      truncated: those after which the episode was cut off.
      next_obs: the successors, if the source has them.
      extras: each row's `names`, `clusters` and `times`, where the source has them.
    """

    values: dict[str, np.ndarray]
    numbers: np.ndarray
    parts: tuple[str, ...] = ()
    first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_obs: np.ndarray | None = None
    extras: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def ends(self) -> np.ndarray:
        return self.terminated | self.truncated | _after(self.first, True)

    def where(self, kept: np.ndarray) -> "Rows":
        return Rows(
            values={name: x[kept] for name, x in self.values.items()},
            numbers=self.numbers[kept],
            parts=self.parts,
            first=self.first[kept],
            terminated=self.terminated[kept],
            truncated=self.truncated[kept],
            next_obs=None if self.next_obs is None else self.next_obs[kept],
            extras={name: x[kept] for name, x in self.extras.items()},
        )

    def refuse(self, which: np.ndarray, problem: str) -> None:
        """Raises if `which` marks any row. `problem` goes on from "3 row(s), such as row 7,"."""
        if which.any():
            example = row_name(self.numbers[which].min(), self.parts)
            raise UserError(f"{which.sum():,} row(s), such as row {example}, {problem}")


class _Pieces(NamedTuple):
    """The runs of steps that become episodes: their first and last rows, and how they end.

    An episode is `assumed` if the source lacks the state that its last step led to.
    """

    starts: np.ndarray
    lasts: np.ndarray
    opens: np.ndarray
    terminated: np.ndarray
    assumed: np.ndarray


def write(
    rows: Rows, spec: Spec, report: Report, folder: Path, *, rules: RowOptions, share: float
) -> None:
    """Writes a `share` of the episodes, or of the clusters, as a data set.

    Raises:
      UserError: if a row would be lost or a state made up, and `rules` do not ask for that.
    """
    if share < 1:
        kept = is_drawn(rows.extras.get("clusters", rows.first.cumsum()), share)
        if not kept.any():
            raise UserError(f"--share={share:g} leaves no episode. Raise it.")
        report.drop(LEFT_OUT, (~kept).sum())
        rows = rows.where(kept)
    closing, owners = _closing_rows(rows)
    rows = _with_rewards_settled(rows, closing, rules)
    source_mean = _mean_return(rows, closing)
    rows = _credited(rows, closing, owners, report)
    pieces = _cut(rows, closing, owners, report, rules)
    _compare_returns(source_mean, rows.values["reward"], pieces, report)
    if rules.check_propensities:
        _check_propensities(rows, spec)
    _store(rows, pieces, spec, folder, share).finish(report.origin())


def kept_without_action(reward: np.ndarray, rules: RowOptions) -> np.ndarray:
    """Marks the rows where an empty action is the action "none". Others only show a state."""
    return (rules.missing_action == "keep") & (~np.isnan(reward) | (rules.missing_reward == "zero"))


def _with_rewards_settled(rows: Rows, closing: np.ndarray, rules: RowOptions) -> Rows:
    """Puts each reward in the row of the action that earned it, and fills in any zeros."""
    reward = rows.values["reward"]
    empty, later = np.isnan(reward), ~rows.first
    if rules.reward_for == "previous":
        rows.refuse(
            rows.first & (np.nan_to_num(reward) != 0),
            "begin an episode with a reward, which no action before can have earned. Empty those "
            "cells, or remove --reward_for=previous.",
        )
        reward = np.where(_after(later), np.roll(reward, -1), np.nan)
    elif not rules.reward_for and empty[rows.first].all():
        later[closing] = False  # An outcome that only closing rows have belongs to the last step.
        if not empty[later].any() and (later.any() or not rules.missing_reward):
            rows.refuse(
                rows.first & _after(~empty & ~rows.first),
                "begin an episode without a reward, and its other rows have one. If a reward is "
                "for the action of the row before, add --reward_for=previous, and otherwise "
                "--reward_for=this.",
            )
    if rules.missing_reward == "zero":
        reward = np.where(np.isnan(reward) & (rows.values["action"] >= 0), 0, reward)
    return dataclasses.replace(rows, values=rows.values | {"reward": reward})


def _closing_rows(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The rows without an action that follow an episode's last action, and that action's row."""
    acted = rows.values["action"] >= 0
    idle, steps = np.flatnonzero(~acted), np.flatnonzero(acted)
    if not len(idle) or not len(steps):
        return idle[:0], idle[:0]
    places = steps.searchsorted(idle)
    previous, following = np.append(-1, steps)[places], np.append(steps, len(acted))[places]
    starts, ends = np.flatnonzero(rows.first), np.flatnonzero(rows.ends)
    start, end = starts[starts.searchsorted(idle, "right") - 1], ends[ends.searchsorted(idle)]
    closes = (previous >= start) & (following > end)
    return idle[closes], previous[closes]


def _mean_return(rows: Rows, closing: np.ndarray) -> float:
    """The source's own, over the episodes that have a reward at all."""
    reward, begins = rows.values["reward"], _before(rows.ends, True)
    begins[closing] = False
    count = np.logical_or.reduceat(~np.isnan(reward), np.flatnonzero(begins)).sum()
    return float(np.nansum(reward, dtype=np.float64) / max(count, 1))


def _credited(rows: Rows, closing: np.ndarray, owners: np.ndarray, report: Report) -> Rows:
    """The rows, with each closing row's reward and end moved to the step that led there."""
    if not len(closing):
        return rows
    reward, terminated, truncated = (
        x.copy() for x in (rows.values["reward"], rows.terminated, rows.truncated)
    )
    paid = (np.nan_to_num(reward[closing]) != 0) & ~np.isnan(reward[owners])
    np.add.at(reward, owners[paid], reward[closing[paid]])
    reward[closing[paid]] = 0
    report.note(
        paid.sum(),
        "{} closing row(s) have a reward and no action. Each reward is added to the last step's.",
    )
    terminated[owners[terminated[closing]]] = True
    truncated[owners] = False  # The closing row is the state that it was cut off in.
    values = rows.values | {"reward": reward}
    return dataclasses.replace(rows, values=values, terminated=terminated, truncated=truncated)


def _cut(
    rows: Rows, closing: np.ndarray, owners: np.ndarray, report: Report, rules: RowOptions
) -> _Pieces:
    """Cuts the rows into episodes, and refuses to lose any unless `rules` say so."""
    reward, ends = rows.values["reward"], rows.ends
    no_action = rows.values["action"] < 0
    no_reward = ~no_action & np.isnan(reward)
    whole = ~no_action & ~no_reward
    dangling = whole & ends & ~rows.terminated & (rows.next_obs is None)
    is_step = whole if rules.last_row == "step" else whole & ~dangling
    no_action[closing[whole[owners]]] = False  # These are used.
    if rules.missing_reward != "drop":
        rows.refuse(
            no_reward | (no_action & np.isnan(reward) & (rules.missing_action == "keep")),
            "have no reward. Add --missing_reward=zero if that means 0, or --missing_reward=drop.",
        )
    if not rules.missing_action:
        lost = no_action.copy()
        lost[closing] = False
        rows.refuse(
            lost,
            "have no action. Add --missing_action=keep if that is an action, as for a control "
            "group, or --missing_action=drop.",
        )
    if not rules.last_row:
        rows.refuse(
            dangling,
            "end an unfinished episode, and the state that they led to is unknown. Give the next "
            "observations, or add --last_row=step to take the state as unchanged, or "
            "--last_row=state to use such a row only as a state, without its reward.",
        )
    goes_on = is_step & ~ends & _after(is_step)
    jumps = np.zeros_like(goes_on)
    if rows.next_obs is not None:
        jumps = goes_on & np.append(_differ(rows.next_obs[:-1], rows.values["obs"][1:]), False)
        if not rules.gaps:
            rows.refuse(
                jumps,
                "have a next observation that is not that of the episode's next row. Check the "
                "order of the rows and columns or, if steps are missing, add --gaps=split.",
            )
        goes_on &= ~jumps
    starts, lasts = np.flatnonzero(is_step & ~_before(goes_on)), np.flatnonzero(is_step & ~goes_on)
    opens = _before(ends, True)[starts]
    pieces = _Pieces(starts, lasts, opens, rows.terminated[lasts], dangling[lasts])

    idle = whole & ~is_step
    state_only = idle & _before(is_step & ~ends)
    report.drop("no action", no_action.sum())
    report.drop("no reward", no_reward.sum())
    report.drop("an unfinished episode's only row", (idle & ~state_only).sum())
    if not len(starts):
        raise UserError(
            f"No row can be used ({reasons(report.dropped)}). Check the columns' flags."
        )
    if (share := (no_action | no_reward).mean()) > _FEW_DROPPED:
        report.warnings.append(
            f"{share:.0%} of the rows lack an action or a reward and were dropped, which biases "
            "every result unless it is by chance."
        )
    report.note(
        pieces.assumed.sum(),
        "{} episode(s) are unfinished, and the state after their last step is unknown. That step "
        "is kept, and is taken to leave the state as it was. --next_obs gives the true one.",
    )
    report.note(
        state_only.sum(),
        "{} episode(s) are unfinished. Their last rows serve only as states to bootstrap from.",
    )
    report.note(
        (~opens).sum(), "{} episode(s) go on after a gap, and count as episodes of their own."
    )
    return pieces


def _compare_returns(
    source_mean: float, reward: np.ndarray, pieces: _Pieces, report: Report
) -> None:
    """Records both mean returns. As in `inspect`, what goes on after a gap has no return."""
    running = np.append(0, np.nancumsum(reward, dtype=np.float64))
    returns = running[pieces.lasts + 1] - running[pieces.starts]
    returns = returns[pieces.opens] if pieces.opens.any() else returns
    mean, scale = float(returns.mean()), max(float(np.abs(returns).mean()), abs(source_mean))
    # Seven digits are all that the rewards have, and they do not depend on the rows' order.
    report.facts["mean_return"] = {
        "source": float(f"{source_mean:.7g}"),
        "imported": float(f"{mean:.7g}"),
    }
    if abs(mean - source_mean) > _SMALL_SHIFT * scale:
        report.warnings.append(
            f"The mean return is {mean:.6g}, and the source's is {source_mean:.6g}, since rows "
            "were dropped or used only as states, or episodes were split."
        )


def _check_propensities(rows: Rows, spec: Spec) -> None:
    """Refuses propensities that the logged actions contradict."""
    if (chance := rows.values.get("propensity")) is None:
        return
    action, mask = rows.values["action"], rows.values.get("mask")
    known = doubts.some_rows((action >= 0) & ~np.isnan(chance))
    labels, why = spec.action_labels or range(spec.num_actions), None
    if "clusters" in rows.extras:
        clusters = rows.extras["clusters"][known]
        why = doubts.why_impossible_by_cluster(chance[known], action[known], labels, clusters)
        # A cluster's rows are not independent, so for the other tests one stands for all.
        known = np.random.default_rng(0).permutation(known)
        known = known[np.unique(rows.extras["clusters"][known], return_index=True)[1]]
    mask = None if mask is None else mask[known]
    obs = rows.values["obs"]
    features = obs[known, :_CHECKED_FEATURES].astype(np.float32) if obs.ndim == 2 else None
    if why := why or doubts.why_impossible(chance[known], action[known], labels, mask, features):
        raise UserError(
            f"The propensities cannot be the probabilities of the logged actions: {why}. Give each "
            "row that of its own action, or leave them out so that `ope` estimates them. If whole "
            "groups were randomised, give --cluster. --nocheck_propensities keeps them as they are."
        )


def _store(rows: Rows, pieces: _Pieces, spec: Spec, folder: Path, share: float) -> Writer:
    starts, lasts, opens, closed, assumed = pieces
    extras = ["proposed"] * ("proposed" in rows.values) + ["assumed"] * bool(assumed.any())
    given = "propensity" in rows.values
    writer = Writer(folder, spec, propensities=given, extras=extras, share=share)
    lengths = lasts - starts + 1
    writer.require_room((lengths.sum() + (~closed).sum()) / share)  # The rows before the draw.
    blocks = lengths.cumsum() // (_BLOCK_BYTES // (rows.values["obs"][0].nbytes + 100) + 1)
    for low, high in itertools.pairwise([0, *(np.flatnonzero(np.diff(blocks)) + 1), len(starts)]):
        part = slice(low, high)
        sizes = lengths[part] + ~closed[part]
        places = np.repeat(starts[part], sizes) + layout.counting(sizes)
        last_rows = sizes.cumsum() - 1
        is_copy = np.zeros(len(places), bool)
        is_copy[last_rows[assumed[part]]] = True
        places -= is_copy
        block = {name: x.take(places, axis=0, mode="clip") for name, x in rows.values.items()}
        if rows.next_obs is not None:
            finals = last_rows[~closed[part]]
            block["obs"][finals] = rows.next_obs[places[finals] - 1]
            for name, unknown in (("mask", True), ("proposed", -1)):  # The source has neither.
                if name in block:
                    block[name][finals] = unknown
        own = {name: x[starts[part]] for name, x in rows.extras.items()}
        writer.add(block | {"assumed": is_copy}, lengths[part], closed[part], opens[part], **own)
    return writer


def _before(flags: np.ndarray, fill: bool = False) -> np.ndarray:
    """The flag of the row before each."""
    return np.append(fill, flags[:-1])


def _after(flags: np.ndarray, fill: bool = False) -> np.ndarray:
    return np.append(flags[1:], fill)


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    step = _BLOCK_BYTES // (8 * a[:1].size + 1) + 1
    close = [
        np.isclose(a[i : i + step], b[i : i + step], equal_nan=True).all(tuple(range(1, a.ndim)))
        for i in range(0, len(a), step)
    ]
    return ~np.concatenate([np.zeros(0, bool), *close])
