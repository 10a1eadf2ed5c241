"""Reading a column's cells as numbers, flags, ids or labels."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bellmax.errors import UserError
from bellmax.spaces.columns import ERROR_CELLS, FALSE_WORDS, MISSING_WORDS, TRUE_WORDS, plain_text

_SPACES = " '\u2019\u00a0\u202f"
_MINUS = "\u2212"
_WITH_UNIT = r"^[-+]?[$€£¥]?\s*[-+]?\d[\d.,]*\s*[%$€£¥]?$"
_ROUNDED_ID = r"^\d([.,]\d{1,5})?E\+\d\d$"
_ONES = ("true", "1", "1.0", "1,0", "1.00", "1,00")
_ZEROS = ("false", "0", "0.0", "0,0", "0.00", "0,00")
_NULLS = [word.lower() for word in pyarrow.csv.ConvertOptions().null_values]
# A spreadsheet may write -3.62 as (3.62) or as 3.62-.
_ACCOUNTING = rf"^\(\s*([\d.,][\d.,{_SPACES}]*)\)$|^([\d.,][\d.,{_SPACES}]*)[-{_MINUS}]$"
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _number_pattern(mark: str) -> str:
    point, other = (r"\.", ",") if mark == "point" else (",", ".")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+)"
    return rf"^[-+{_MINUS}]?({whole}({point}\d*)?|{point}\d+)([eE][-+]?\d+)?$"


_NUMBERS = {mark: _number_pattern(mark) for mark in ("point", "comma")}


def flags_of(cells: pa.ChunkedArray) -> np.ndarray:
    """Converts Arrow's booleans to NumPy's. Null becomes false."""
    return np.array(pc.fill_null(cells, False), bool)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


@dataclasses.dataclass
class Cells:
    """A column of a table.

    Attributes:
      name: its header.
      raw: its cells, as text or in their own type.
      rows: each cell's row number.
      decimal: the file's decimal mark, if that is known.
      name_row: writes a row number for a message.
    """

    name: str
    raw: pa.ChunkedArray
    rows: np.ndarray
    decimal: str | None = None
    name_row: Callable[[int], str] = str

    def __post_init__(self) -> None:
        kind = self.raw.type
        if pa.types.is_nested(kind):
            raise UserError(
                f"Column {self.name!r} holds {kind} values. Give each number a column of its own."
            )
        self.is_time = pa.types.is_timestamp(kind) or pa.types.is_date(kind)
        self.is_text = not (is_number(kind) or pa.types.is_duration(kind) or self.is_time)

    def first(self, count: int) -> "Cells":
        return dataclasses.replace(self, raw=self.raw[:count], rows=self.rows[:count])

    def where(self, kept: np.ndarray) -> "Cells":
        return dataclasses.replace(self, raw=self.raw.filter(kept), rows=self.rows[kept])

    def row(self, index: int | np.integer) -> str:
        return self.name_row(self.rows[index])

    def refuse(self, which: np.ndarray, problem: str) -> None:
        """Raises an error that quotes the first cell flagged in `which`, if there is one."""
        if which.any():
            index = int(which.argmax())
            cell = self.text[index].as_py()[:60]
            raise UserError(f"Row {self.row(index)}, column {self.name!r}: {cell!r} {problem}")

    @cached_property
    def text(self) -> pa.ChunkedArray:
        """The cells as trimmed text. A spreadsheet's error, such as #DIV/0!, becomes empty."""
        text = pc.fill_null(pc.utf8_trim_whitespace(self.raw.cast(pa.string())), "")
        if pc.any(pc.starts_with(text, "#")).as_py():
            return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(ERROR_CELLS)), "", text)
        return text

    @cached_property
    def _signed(self) -> "Cells":
        """The same column, with negative numbers such as (3.62) rewritten as -3.62."""
        if not self.matches(f"[-){_MINUS}]$").any():
            return self
        signed = pc.replace_substring_regex(self.text, _ACCOUNTING, r"-\1\2")
        return dataclasses.replace(self, raw=signed)

    @cached_property
    def empty(self) -> np.ndarray:
        if self.is_text:
            return flags_of(pc.equal(self.text, ""))
        return flags_of(pc.is_null(self.raw, nan_is_null=True))

    @cached_property
    def missing(self) -> np.ndarray:
        """Flags the cells that count as missing among numbers, such as empty ones and NA."""
        return self.is_one_of(MISSING_WORDS) if self.is_text else self.empty

    @cached_property
    def fits(self) -> dict[str, np.ndarray]:
        """Flags the cells that are valid numbers, for each decimal mark."""
        return {mark: self._signed.matches(pattern) for mark, pattern in _NUMBERS.items()}

    def is_one_of(self, words: Iterable[str]) -> np.ndarray:
        return flags_of(pc.is_in(pc.ascii_lower(self.text), pa.array(words)))

    def matches(self, pattern: str) -> np.ndarray:
        return flags_of(pc.match_substring_regex(self.text, pattern))

    def repeats_header(self) -> np.ndarray:
        # Files that were joined end to end have a byte-order mark before each header.
        text = pc.utf8_ltrim(pc.utf8_lower(self.text), "\ufeff")
        return flags_of(pc.equal(text, self.name.lower().lstrip("\ufeff")))

    def decimal_mark(self) -> str | None:
        """Returns "point" or "comma", if the first rows are numbers with only that decimal mark."""
        start = self.first(20_000)
        if not self.is_text or not start.matches("[.,]").any():
            return None
        marks = [mark for mark, fits in start.fits.items() if (fits | start.missing).all()]
        return marks[0] if len(marks) == 1 else None

    def probabilities(self) -> np.ndarray:
        values = self.numbers()
        self.refuse((values <= 0) | (values > 1 + 1e-6), "is not a probability in (0, 1].")
        return values

    def numbers(self, advice: str = "Correct it, or empty the cell.") -> np.ndarray:
        """Reads a column that must hold numbers or flags, as float64 with NaN where missing."""
        if self.is_time:
            self.refuse(~self.empty, "is a time, and a number is needed. Check the column.")
        has_words = self.is_text and self.first(100).is_one_of(TRUE_WORDS + FALSE_WORDS).any()
        if has_words and self.holds_flags():
            return np.where(self.missing, np.nan, self.flags())
        if (values := self.numbers_unless_text(advice)) is None:
            is_text = ~self.missing & ~self.fits[self.decimal or "point"]
            self.refuse(is_text, f"is not a number. {advice}")
            return np.full(len(self.rows), np.nan)
        return values

    def numbers_unless_text(self, advice: str) -> np.ndarray | None:
        """Reads numbers, or returns None for dates and text. Text among numbers is refused."""
        if self.is_time:
            return None
        values = self._read_text(advice) if self.is_text else _floats(self.raw)
        if values is not None:
            self.refuse(np.abs(values) > _FLOAT32_MAX, f"is infinite or too large. {advice}")
        return values

    def _read_text(self, advice: str) -> np.ndarray | None:
        if self.decimal != "comma":
            with contextlib.suppress(pa.ArrowInvalid):
                return _floats(self.text)
        known = ~self.missing
        if not known.any() and not self.is_one_of(_NULLS).all():
            return None  # Without a number beside them, words such as "none" are labels.
        text = pc.if_else(known, self._signed.text, None)
        with contextlib.suppress(pa.ArrowInvalid):  # Arrow is quick, if no digits are grouped.
            if self.decimal != "comma":
                return _floats(text)
            if not flags_of(pc.match_substring(text, ".")).any():
                return _floats(pc.replace_substring(text, ",", "."))
        if self.is_one_of(("true", "1", "false", "0"))[known].all():
            return np.where(known, self.is_one_of(_ONES), np.nan)
        marks = [mark for mark, fits in self.fits.items() if fits[known].all()]
        if not marks:
            usual = max(self.fits.values(), key=np.sum)
            unit = self.matches(_WITH_UNIT) & self.matches("[%$€£¥]")
            if 2 * np.any([*self.fits.values(), unit], axis=0).sum() <= known.sum():
                return None
            self.refuse(unit, "is not a number: it has a unit. Remove the units from the column.")
            self.refuse(known & ~usual, f"is not a number like the column's others. {advice}")
        mark = marks[0] if len(marks) == 1 else self.decimal
        if mark is None:
            self.refuse(
                self.matches(","),
                "may have a decimal comma or a thousands comma. Add --decimal=comma or point.",
            )
        thousands = "." if mark == "comma" else ","
        text = pc.replace_substring_regex(text, rf"^\+|[{thousands}{_SPACES}]", "")
        return _floats(pc.replace_substring(pc.replace_substring(text, ",", "."), _MINUS, "-"))

    @cached_property
    def _truths(self) -> tuple[np.ndarray, np.ndarray]:
        """Flags the true cells and the false ones. Only one pair like yes and no may occur."""
        words = pc.unique(pc.ascii_lower(self.text)).to_pylist()
        pairs = zip(TRUE_WORDS[1:], FALSE_WORDS[1:], strict=True)
        yes, no = max(pairs, key=lambda pair: sum(word in words for word in pair))
        return self.is_one_of((*_ONES, yes)), self.is_one_of((*_ZEROS, no)) | self.missing

    def flags(self) -> np.ndarray:
        """Reads a column that must be true or false. An empty cell is false."""
        self.refuse(~np.any(self._truths, axis=0), "is neither true nor false. Use 1 and 0.")
        return self._truths[0]

    def holds_flags(self) -> bool:
        return bool(np.any(self._truths, axis=0).all())

    def codes(self) -> tuple[np.ndarray, pa.Array]:
        """Returns each cell's index among the distinct texts, and those texts."""
        encoded = self.text.cast(pa.large_string()).combine_chunks().dictionary_encode()
        return np.asarray(encoded.indices), encoded.dictionary

    def ids(self) -> tuple[pa.ChunkedArray, np.ndarray]:
        """Returns each id as text that is the same in every file format, and flags missing ids."""
        text = self.text
        if pa.types.is_floating(self.raw.type):  # Arrow would write a long id with an exponent.
            with contextlib.suppress(pa.ArrowInvalid):
                whole = pc.if_else(self.empty, None, self.raw).cast(pa.int64())
                text = pc.fill_null(whole.cast(pa.string()), "")
        rounded = self.matches(_ROUNDED_ID)
        self.refuse(rounded, "is an id that a spreadsheet has rounded. Export the column as text.")
        missing = self.is_one_of((*MISSING_WORDS, "undefined", "(null)"))
        if self.matches(r"^[A-Za-z]{1,4}$")[~missing].all():  # Among short codes, NA is a code.
            missing &= ~self.is_one_of(["na"])
        # A column with gaps is often saved as floats, so one file may have 7 and another 7.0.
        text = pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
        if self.is_time or self.first(100).matches(r"^\d{4}-\d\d-\d\d[ T]").any():
            text = pc.replace_substring_regex(text, r"([ T]00:00:00)?(\.0+)?$", "")
        return text, missing

    def labels(self, limit: int, advice: str) -> tuple[np.ndarray, list[Any]]:
        """Returns each cell's index among the sorted labels, and the labels, with None last.

        The labels are numbers if all the cells are, and otherwise text.
        """
        if pc.count_distinct(self.raw.slice(0, 10 * limit).cast(pa.string())).as_py() <= 2 * limit:
            codes, texts = self.codes()
            if len(texts) <= 2 * limit:
                firsts = np.maximum.accumulate(codes).searchsorted(np.arange(len(texts)))
                distinct = pa.chunked_array([texts])
                found = _as_labels(dataclasses.replace(self, raw=distinct, rows=self.rows[firsts]))
                labels = [*sorted(set(found) - {None}), *({None} & set(found))]
                if len(labels) <= limit:
                    indices = {label: index for index, label in enumerate(labels)}
                    return np.array([indices[label] for label in found], np.int32)[codes], labels
        raise UserError(f"Column {self.name!r} has more than {limit:,} different values. {advice}")


def _as_labels(distinct: Cells) -> list[Any]:
    """Returns numbers if all the texts are different numbers, and otherwise the texts."""
    texts, known = distinct.text.to_pylist(), ~distinct.is_one_of(_NULLS)
    numeric = known.any() and not distinct.matches(rf"^0\d|{_ACCOUNTING}").any()
    if marks := [mark for mark, fits in distinct.fits.items() if numeric and fits[known].all()]:
        cells = dataclasses.replace(distinct.where(known), decimal=distinct.decimal or marks[0])
        numbers = dict(zip(cells.text.to_pylist(), cells.numbers().tolist(), strict=True))
        labels = {text: _number_label(text, value) for text, value in numbers.items()}
        # A column with gaps is often saved as floats, so 7 and 7.0 are one label.
        if len(set(labels.values())) == len({re.sub(r"[.,]0$", "", text) for text in labels}):
            return [labels.get(text) for text in texts]
    return [plain_text(re.sub(r'^"(.*)"$', r"\1", text)) or None for text in texts]


def _number_label(text: str, value: float) -> float:
    if text.isdecimal():  # A long id would not survive as a float.
        return int(text)
    return int(value) if value.is_integer() else value


def _floats(cells: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_duration(cells.type):
        cells = cells.cast(pa.int64())
    return np.array(pc.fill_null(cells.cast(pa.float64(), safe=False), np.nan))
