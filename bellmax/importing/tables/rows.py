"""Cutting ordered rows into episodes, and accounting for every row."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.datasets import Writer, layout
from bellmax.errors import UserError
from bellmax.spec import Spec

_FEW_DROPPED = 0.02
_BLOCK_BYTES = 1 << 25


def reasons(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in dropped.items())


@dataclasses.dataclass
class Report:
    """What an import did with its rows. `warnings` are repeated by `inspect` and `ope`."""

    source: str
    rows_read: int = 0
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def drop(self, reason: str, count: Any) -> None:
        if count:
            self.dropped[reason] = self.dropped.get(reason, 0) + int(count)

    def note(self, count: Any, sentence: str) -> None:
        if count:
            self.notes.append(sentence.format(f"{int(count):,}"))

    def origin(self) -> dict[str, Any]:
        dropped = sum(self.dropped.values())
        counts = {"rows_used": self.rows_read - dropped, "rows_dropped": dropped}
        return {"source": self.source, "rows_read": self.rows_read, **counts} | vars(self)


@dataclasses.dataclass(kw_only=True)
class Rows:
    """N rows, each episode's in order.

    Attributes:
      values: `obs`, `action` and `reward`, and any `propensity` and `mask`. A missing action is
        -1, and a missing reward NaN.
      first: the rows where the source begins an episode.
      terminated: the rows after which nothing follows.
      truncated: those after which the episode was cut off.
      next_obs: the successors, if the source has them.
    """

    values: dict[str, np.ndarray]
    first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_obs: np.ndarray | None = None


def write(rows: Rows, spec: Spec, report: Report, folder: Path) -> None:
    obs, has_next = rows.values["obs"], rows.next_obs is not None
    no_action = rows.values["action"] < 0
    whole = ~no_action & ~np.isnan(rows.values["reward"])
    # A terminal row without an action shows the state that the step before ended in.
    terminated = rows.terminated | _after(rows.terminated & no_action & ~rows.first)
    ends = terminated | rows.truncated | _after(rows.first, True)
    is_step = whole & (terminated | has_next | ~ends)
    goes_on = is_step & ~ends & _after(is_step)
    if rows.next_obs is not None:
        jumps = goes_on & np.append(_differ(rows.next_obs[:-1], obs[1:]), False)
        report.note(jumps.sum(), "{} next observation(s) differ from the next row: each is a gap.")
        goes_on &= ~jumps
    starts, lasts = np.flatnonzero(is_step & ~_before(goes_on)), np.flatnonzero(is_step & ~goes_on)
    opens = _before(ends, True)[starts]

    idle = whole & ~is_step
    state_only = idle & _before(is_step & ~ends)
    report.drop("no action", no_action.sum())
    report.drop("no reward", (~whole & ~no_action).sum())
    report.drop("an unfinished episode's only row", (idle & ~state_only).sum())
    if not len(starts):
        raise UserError(
            f"No row can be used ({reasons(report.dropped)}). Check the columns' flags."
        )
    # A last row without an action only shows the final state.
    if (share := (~whole & ~(no_action & ends & _before(is_step))).mean()) > _FEW_DROPPED:
        report.warnings.append(
            f"{share:.0%} of the rows lack an action or a reward and were dropped, which biases "
            "every result unless it is by chance. If an empty cell means something, write that in."
        )
    report.note(
        state_only.sum(),
        "{} episode(s) are unfinished. Their last rows serve only as states to bootstrap from.",
    )
    report.note(
        (~opens).sum(), "{} episode(s) go on after a gap, and count as episodes of their own."
    )

    writer = Writer(folder, spec, propensities="propensity" in rows.values)
    lengths, closed = lasts - starts + 1, terminated[lasts]
    blocks = lengths.cumsum() // (_BLOCK_BYTES // (obs[0].nbytes + 100) + 1)
    for low, high in itertools.pairwise([0, *(np.flatnonzero(np.diff(blocks)) + 1), len(starts)]):
        part = slice(low, high)
        sizes = lengths[part] + ~closed[part]
        places = np.repeat(starts[part], sizes) + layout.counting(sizes)
        block = {name: x.take(places, axis=0, mode="clip") for name, x in rows.values.items()}
        if rows.next_obs is not None:
            finals = (sizes.cumsum() - 1)[~closed[part]]
            block["obs"][finals] = rows.next_obs[places[finals] - 1]
            if "mask" in block:  # The source has no mask for these.
                block["mask"][finals] = True
        writer.add(block, lengths[part], closed[part], opens[part])
    writer.finish(report.origin())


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
