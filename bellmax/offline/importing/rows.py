"""The logged rows that a table or arrays yield, and the report of what happened to them."""

import collections
import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.datasets import Writer
from bellmax.errors import UserError, describe, some
from bellmax.hardware import memory
from bellmax.spaces.columns import plain_name

LEFT_OUT = "left out by --share"
_SAMPLED_ROWS = 50_000
_NULL_WORDS = ("null", "nan", "n/a", "#n/a", "\\n")


@dataclasses.dataclass(kw_only=True)
class Rows:
    """N logged rows, with each episode's rows together and in order.

    The arrays are named as in a data set, but a missing action is -1 and a missing reward is NaN.
    """

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    first: np.ndarray  # Flags the rows where the source begins an episode.
    terminated: np.ndarray
    truncated: np.ndarray
    numbers: np.ndarray  # Each row's number in the source.
    name_row: Callable[[int], str] = str  # Writes such a number for a message.
    next_obs: np.ndarray | None = None
    propensity: np.ndarray | None = None
    mask: np.ndarray | None = None
    proposed: np.ndarray | None = None
    names: np.ndarray | None = None
    clusters: np.ndarray | None = None
    times: np.ndarray | None = None

    @property
    def last(self) -> np.ndarray:
        """Flags the last row of each of the source's episodes."""
        return np.append(self.first[1:], True)

    @property
    def ends(self) -> np.ndarray:
        return self.terminated | self.truncated | self.last

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def step_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays that a data set stores for each step."""
        stored = ("obs", "action", "reward", "propensity", "mask", "proposed")
        return {name: x for name, x in self.arrays().items() if name in stored}

    def where(self, kept: np.ndarray) -> "Rows":
        arrays: dict[str, Any] = {name: x[kept] for name, x in self.arrays().items()}
        return dataclasses.replace(self, **arrays)

    def refuse(self, which: np.ndarray, problem: str) -> None:
        """Raises if `which` flags any row. `problem` continues "3 row(s), such as row 7,"."""
        if which.any():
            example = self.name_row(self.numbers[which].min())
            raise UserError(f"{which.sum():,} row(s), such as row {example}, {problem}")


def sample_rows(which: np.ndarray) -> np.ndarray:
    """Returns the flagged rows' indices, or a fixed sample that is enough for statistical tests."""
    rows = np.flatnonzero(which)
    if len(rows) <= _SAMPLED_ROWS:
        return rows
    # A fixed stride could meet every episode at the same step.
    return np.random.default_rng(0).choice(rows, _SAMPLED_ROWS, replace=False)


def require_memory(size: float, task: str, advice: str) -> None:
    """Refuses a `task` that needs `size` bytes, if that is more memory than is available."""
    if size > (available := memory.available_bytes()):
        raise UserError(
            f"{task} needs {size / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is "
            f"available. {advice}, or use a larger machine."
        )


@contextlib.contextmanager
def explaining(problem: str, advice: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns a library's error of these `kinds` into a message that quotes it."""
    try:
        yield
    except UserError:
        raise
    except kinds as error:
        raise UserError(f"{problem} ({describe(error)[:160]}). {advice}") from error


def reasons(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in dropped.items())


class Report:
    """The report of an import, which is stored as the data set's `origin`.

    `inspect` and `ope` repeat the `warnings`, but not the `notes`. `facts` are further entries.
    """

    def __init__(self, source: str, rows_read: int = 0) -> None:
        self.source, self.rows_read = source, rows_read
        self.dropped: collections.Counter[str] = collections.Counter()
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.facts: dict[str, Any] = {}

    def drop(self, reason: str, count: int) -> None:
        if count:
            self.dropped[reason] += int(count)

    def note(self, which: np.ndarray, sentence: str) -> None:
        """Adds a note that starts with the number of flags in `which`, unless that is 0."""
        if which.any():
            self.notes.append(f"{which.sum():,} {sentence}")

    def check_labels(self, name: str, labels: Sequence[Any]) -> None:
        """Points out labels that look like each other, or like a missing value."""
        groups = collections.defaultdict(list)
        texts = [label for label in labels if isinstance(label, str)]
        for text in texts:
            # The key ignores case, character width, spaces, a final dot and trailing zeros.
            key = plain_name(unicodedata.normalize("NFKC", text)).rstrip(".")
            groups[re.sub(r"^(\d+\.\d*?)0+$", r"\1", key).rstrip(".")].append(repr(text))
        if alike := [" and ".join(group) for group in groups.values() if len(group) > 1]:
            self.warnings.append(
                f"In column {name!r}, these count as different labels: {some(alike, 3)}. "
                "If they mean the same, spell them alike."
            )
        if nulls := [text for text in texts if text.lower() in _NULL_WORDS]:
            self.notes.append(
                f"In column {name!r}, {nulls[0]!r} is a label. If it means no value, empty it."
            )

    def finish(self, writer: Writer) -> None:
        """Completes the data set, with this report as its origin."""
        self.drop(LEFT_OUT, writer.left_out)
        origin = {
            "source": self.source,
            "rows_read": self.rows_read,
            "rows_used": self.rows_read - self.dropped.total(),
            "rows_dropped": self.dropped.total(),
            "dropped": self.dropped,
            "notes": self.notes,
            "warnings": self.warnings,
        }
        writer.finish(origin | self.facts)
