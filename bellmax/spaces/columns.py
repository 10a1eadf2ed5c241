"""Encoding the columns of a table for a policy. Exported policies include a copy of this file."""

import contextlib
import dataclasses
import datetime
import math
import unicodedata
import warnings
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

# These are read as 1 and 0 only where a number is required. They never decide what a column holds.
TRUE_WORDS = ("true", "t", "yes", "y", "on", "wahr", "vrai", "ja", "oui")
FALSE_WORDS = ("false", "f", "no", "n", "off", "falsch", "faux", "nein", "non")
ERROR_CELLS = (
    "#div/0!",
    "#n/a",
    "#name?",
    "#null!",
    "#num!",
    "#ref!",
    "#value!",
    "#spill!",
    "#calc!",
)
# These stand for a missing value among numbers. Among text they are labels like any other.
MISSING_WORDS = ("", "na", "n/a", "nan", "<na>", "nat", "null", "none", "\\n", "-", ".", "?")
ISO_DATES = "ISO8601"
DAY_SECONDS = 86_400
_SHOWN_LABELS = 5


def plain_text(text: Any) -> str:
    """Strips outer spaces, and normalises accents to Unicode's NFC form."""
    return unicodedata.normalize("NFC", str(text).strip())


def plain_name(name: Any) -> str:
    """Normalises a column's name, so that case and extra spaces do not matter."""
    return " ".join(plain_text(name).casefold().split())


def read_number(value: Any) -> float:
    """Converts a raw value to a number, or to NaN if it is missing. "yes" is 1 and "no" is 0."""
    word = plain_name(value)
    if word in MISSING_WORDS + ERROR_CELLS:
        return math.nan
    return float(word in TRUE_WORDS) if word in TRUE_WORDS + FALSE_WORDS else float(value)


def read_date(value: Any, date_format: str) -> float:
    """Converts a date to days since 1970 in UTC. A number counts as those days already.

    Text may have `date_format` or ISO 8601. A time without a zone counts as UTC.
    """
    text = plain_text(value)
    for form in (date_format, ISO_DATES, "%Y-%m", "%Y-%m-%d"):
        with contextlib.suppress(ValueError):
            if form == ISO_DATES:
                moment = datetime.datetime.fromisoformat(text)
            else:
                moment = datetime.datetime.strptime(text, form)
            return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() / DAY_SECONDS
    return read_number(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Column:
    """One column of a table, which becomes one element of an observation.

    Attributes:
      name: its header, normalised by `plain_name`.
      labels: for a categorical column, the values seen in training. None stands for an empty cell.
      filler: the value that replaces a missing number, if none was missing in training.
      span: the lowest and the highest number seen in training, if they are known.
      date_format: for dates, their format in the data. They are stored as days since 1970.
    """

    name: str
    labels: tuple[Any, ...] = ()
    filler: float | None = None
    span: tuple[float, float] | None = dataclasses.field(default=None, compare=False, repr=False)
    date_format: str | None = dataclasses.field(default=None, compare=False, repr=False)

    @cached_property
    def _indices(self) -> dict[Any, int]:
        return {label: index for index, label in enumerate(self.labels)}

    def index(self, value: Any) -> int:
        """Returns the index of a category, or -1 if it was not seen in training."""
        spellings: list[Any] = [plain_text(value)]
        if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
            spellings = [None]
        with contextlib.suppress(ValueError, TypeError):
            spellings.append(int(str(value)))
        with contextlib.suppress(ValueError, TypeError):
            number = read_number(value)
            spellings.append(None if math.isnan(number) else number)
            spellings.append(str(number).removesuffix(".0"))  # 10.0 is "10" among text labels.
        return next((self._indices[s] for s in spellings if s in self._indices), -1)

    def is_far(self, numbers: Any) -> Any:
        """Flags the numbers that lie beyond `span` by more than half its width."""
        low, high = self.span or (-math.inf, math.inf)
        margin = (high - low) / 2 + 1e-6 * max(abs(low), abs(high))
        return (numbers < low - margin) | (numbers > high + margin)

    def show(self, number: float) -> str:
        """Formats a number for a message, as a date if the column holds dates."""
        return str(np.datetime64(math.floor(number), "D")) if self.date_format else f"{number:.6g}"

    def encode(self, value: Any) -> float:
        """Encodes one value as `encode_many` does, but quickly if it needs no warning."""
        if self.labels:
            if (index := self.index(value)) >= 0:
                return index
        else:
            number = self._number(value)
            is_unexpected_gap = math.isnan(number) and self.filler is not None
            if not is_unexpected_gap and not self.is_far(number):
                return number
        return self.encode_many([value])[0]

    def encode_many(self, values: np.ndarray | list[Any]) -> np.ndarray:
        """Converts B raw values to the network's float32 inputs: numbers, NaN or category indices.

        It warns once about each of these: unseen categories, missing values in a column that had
        none in training, and numbers far outside the training data.

        Raises:
          ValueError: if a value is not a finite number. The message names the first such row.
        """
        if self.labels:
            return self._encode_labels(values)
        with np.errstate(over="ignore"):
            numbers = self._numbers(values).astype(np.float32)
        if (infinite := np.isinf(numbers)).any():
            raise ValueError(f"Row {infinite.argmax()}: {self.name} is infinite or too large")
        if (far := self.is_far(numbers)).any():
            low, high = map(self.show, self.span or ())
            advice = "Train on later data" if self.date_format else "Check its unit"
            problem = f"{self.name} lies far outside the training data's {low} to {high}"
            _warn(problem, far, f", so the action is a guess. {advice}.")
        if self.filler is not None and (missing := np.isnan(numbers)).any():
            _warn(f"{self.name} was never missing in the data, so its mean is used", missing)
            numbers[missing] = self.filler
        return numbers

    def _encode_labels(self, values: np.ndarray | list[Any]) -> np.ndarray:
        distinct, codes = _factorize(values)
        indices = np.array([self.index(value) for value in distinct], np.float32)
        if unseen := [distinct[code] for code in np.flatnonzero(indices < 0)]:
            shown = ", ".join(map(repr, unseen[:_SHOWN_LABELS]))
            if len(unseen) > _SHOWN_LABELS:
                shown += f" and {len(unseen) - _SHOWN_LABELS:,} more"
            problem = f"{self.name} = {shown} was not in the data, so the column is ignored"
            _warn(problem, indices[codes] < 0)
        return indices[codes]

    def _numbers(self, values: np.ndarray | list[Any]) -> np.ndarray:
        if isinstance(values, np.ndarray):
            return values
        kinds = set(map(type, values)) - {type(None)}
        if all(issubclass(kind, int | float | np.integer | np.floating) for kind in kinds):
            return np.array(values, float)
        distinct, codes = _factorize(values)
        numbers = np.empty(len(distinct))
        for code, value in enumerate(distinct):
            try:
                numbers[code] = self._number(value)
            except ValueError as error:
                raise ValueError(f"Row {(codes == code).argmax()}: {error}") from None
        return numbers[codes]

    def _number(self, value: Any) -> float:
        try:
            return read_date(value, self.date_format) if self.date_format else read_number(value)
        except (ValueError, TypeError):
            kind = "a date such as 2024-03-01" if self.date_format else "a number"
            raise ValueError(f"{self.name} must be {kind}, not {value!r}") from None


def row_values(names: tuple[str, ...], row: Any) -> Sequence[Any]:
    """Returns a row's raw values in the order of `names`. The row is a mapping or a sequence."""
    if hasattr(row, "items"):
        named = dict(row.items())
        return [named[key] for key in _find_keys(names, tuple(named))]
    values = np.asarray(row, object).ravel().tolist()
    if len(values) != len(names):
        raise ValueError(f"expected a mapping, or {len(names)} values, and got {len(values)}")
    return values


def encode_row(columns: Sequence[Column], row: Any) -> np.ndarray:
    """Packs a row, which is a mapping by name or a sequence in the order of `columns`."""
    names = tuple(column.name for column in columns)
    values = np.asarray(row_values(names, row), object).ravel()  # A cell may be a list of one.
    if len(values) != len(columns):
        raise ValueError(f"expected {len(columns)} values, and got {len(values)}")
    return np.array([c.encode(v) for c, v in zip(columns, values, strict=True)], np.float32)


@lru_cache(maxsize=64)
def _find_keys(names: tuple[str, ...], keys: tuple[Any, ...]) -> list[Any]:
    """Finds the row's key for each column name. It is cached, since most rows share their keys."""
    spelt = {plain_name(key): key for key in keys}
    if absent := [name for name in names if name not in spelt]:
        raise ValueError(f"it lacks {', '.join(absent[:8])}; use None for a missing value")
    return [spelt[name] for name in names]


def _factorize(values: np.ndarray | list[Any]) -> tuple[list[Any], np.ndarray]:
    """Returns the distinct values, and each row's index among them."""
    if isinstance(values, np.ndarray):
        distinct, codes = np.unique(values, return_inverse=True)
        return distinct.tolist(), codes
    # By type and text, since 1, 1.0 and True are equal but spelt differently, and NaN is unequal.
    seen: dict[tuple[type, str], int] = {}
    found = [seen.setdefault((type(value), str(value)), len(seen)) for value in values]
    codes = np.array(found, np.intp)
    first_rows = np.unique(codes, return_index=True)[1]
    return [values[row] for row in first_rows], codes


def _warn(problem: str, rows: np.ndarray, ending: str = ".") -> None:
    """Warns about a problem, and counts the flagged `rows` of a batch that have it."""
    where = f" in {rows.sum():,} row(s)" if len(rows) > 1 else ""
    warnings.warn(problem + where + ending, stacklevel=2)
