"""The columns of a table as a policy reads them. Exported policies carry a copy of this file."""

import contextlib
import dataclasses
import math
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

TRUE_WORDS = ("true", "t", "yes", "y", "on", "wahr", "vrai", "ja", "oui")
FALSE_WORDS = ("false", "f", "no", "n", "off", "falsch", "faux", "nein", "non")
# These stand for a missing value among numbers. Among text they are labels like any other.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n", "-", ".", "?")


def plain_text(text: Any) -> str:
    """Text without outer spaces, and with accents in their usual form."""
    return unicodedata.normalize("NFC", str(text).strip())


def plain_name(name: Any) -> str:
    """A column's name without regard to case and stray spaces."""
    return " ".join(plain_text(name).casefold().split())


def read_number(value: Any) -> float:
    """A raw value as a number, or NaN if it is missing."""
    word = plain_name(value)
    if word in MISSING_WORDS:
        return math.nan
    return float(word in TRUE_WORDS) if word in TRUE_WORDS + FALSE_WORDS else float(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Column:
    """One element of an observation.

    Attributes:
      name: its header, as `plain_name` gives it.
      labels: of a categorical column, the numbers or texts seen. None stands for an empty cell.
      filler: of numbers that were never missing in the data, what replaces a missing one.
    """

    name: str
    labels: tuple[Any, ...] = ()
    filler: float | None = None

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {label: place for place, label in enumerate(self.labels)}

    def place(self, value: Any) -> int:
        """The index of a category, or -1 for one that was never seen."""
        spellings: list[Any] = [plain_text(value)]
        if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
            spellings = [None]
        with contextlib.suppress(ValueError, TypeError):
            spellings.append(int(str(value)))
        with contextlib.suppress(ValueError, TypeError):
            number = read_number(value)
            spellings.append(None if math.isnan(number) else number)
        return next((self._places[s] for s in spellings if s in self._places), -1)

    def encode(self, value: Any) -> float:
        if self.labels:
            if (place := self.place(value)) < 0:
                _report(f"{self.name} = {value!r} was not in the data, so the column is ignored.")
            return place
        try:
            number = read_number(value)
        except (ValueError, TypeError):
            raise ValueError(f"{self.name} must be a number, not {value!r}") from None
        if math.isnan(number) and self.filler is not None:
            _report(f"{self.name} was never missing in the data, so its mean stands in.")
            return self.filler
        return number


def encode_row(columns: Sequence[Column], row: Any) -> np.ndarray:
    """A packed observation from a mapping by name, or from values in the order of `columns`."""
    if isinstance(row, Mapping) or hasattr(row, "items"):
        named = {plain_name(name): value for name, value in row.items()}
        if absent := [column.name for column in columns if column.name not in named]:
            raise ValueError(f"it lacks {', '.join(absent[:8])}; use None for a missing value")
        row = [named[column.name] for column in columns]
    values = np.asarray(row, object).ravel()
    if len(values) != len(columns):
        raise ValueError(f"expected a mapping, or {len(columns)} values, and got {len(values)}")
    return np.array([c.encode(v) for c, v in zip(columns, values, strict=True)], np.float32)


def _report(message: str) -> None:
    warnings.warn(message, stacklevel=2)
