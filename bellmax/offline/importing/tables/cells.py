"""What a column's cells mean: numbers, flags or labels."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bellmax.errors import UserError
from bellmax.offline.importing.readers.base import row_name
from bellmax.spaces.columns import ERROR_CELLS, FALSE_WORDS, MISSING_WORDS, TRUE_WORDS, plain_text

_SPACES = " '\u2019\u00a0\u202f"
_MINUS = "\u2212"
_WITH_UNIT = r"^[-+]?[$€£¥]?\s*[-+]?\d[\d.,]*\s*[%$€£¥]?$"
_ROUNDED_ID = r"^\d([.,]\d{1,5})?E\+\d\d$"
_ONES, _ZEROS = (
    ("true", "1", "1.0", "1,0", "1.00", "1,00"),
    ("false", "0", "0.0", "0,0", "0.00", "0,00"),
)
_NULLS = [word.lower() for word in pyarrow.csv.ConvertOptions().null_values]
# A spreadsheet may write -3.62 as (3.62) or as 3.62-.
_ACCOUNTING = rf"^\(\s*([\d.,][\d.,{_SPACES}]*)\)$|^([\d.,][\d.,{_SPACES}]*)[-{_MINUS}]$"
_LARGEST = float(np.finfo(np.float32).max)


def _number(mark: str) -> str:
    point, other = (r"\.", ",") if mark == "point" else (",", ".")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+)"
    return rf"^[-+{_MINUS}]?({whole}({point}\d*)?|{point}\d+)([eE][-+]?\d+)?$"


_NUMBERS = {mark: _number(mark) for mark in ("point", "comma")}


def flags_of(cells: Any) -> np.ndarray:
    """Arrow's booleans as NumPy's, with false for null."""
    return np.array(pc.fill_null(cells, False), bool)


def combinations(codes: Sequence[np.ndarray]) -> np.ndarray:
    """An index for each row that is equal where all of `codes` are, and that sorts as they do."""
    joint, *others = codes
    for other in others:
        distinct, ranks = np.unique(other, return_inverse=True)
        joint = np.unique(joint.astype(np.int64) * len(distinct) + ranks, return_inverse=True)[1]
    return joint


def find_decimal_mark(columns: Iterable["Cells"]) -> str | None:
    """The mark of all the columns whose first rows can be read in only one way."""
    marks = set()
    for column in columns:
        start = column.first(20_000)
        if column.is_text and start.matches("[.,]").any():
            fitting = [mark for mark, fits in start.fits.items() if (fits | start.missing).all()]
            marks |= set(fitting) if len(fitting) == 1 else set()
    return marks.pop() if len(marks) == 1 else None


@dataclasses.dataclass
class Cells:
    """A column of a table.

    Attributes:
      name: its header.
      raw: its cells, as text or in their own type.
      rows: each cell's row number.
      decimal: the file's decimal mark, if that is known.
      parts: the files that the rows are in, if there are several.
    """

    name: str
    raw: pa.ChunkedArray
    rows: np.ndarray
    decimal: str | None = None
    parts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        kind = self.raw.type
        if pa.types.is_nested(kind):
            raise UserError(
                f"Column {self.name!r} holds {kind} values. Give each number a column of its own."
            )
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        self.is_text = not numeric and not pa.types.is_duration(kind) and not self.is_time

    @property
    def is_time(self) -> bool:
        return pa.types.is_timestamp(self.raw.type) or pa.types.is_date(self.raw.type)

    def first(self, count: int) -> "Cells":
        return dataclasses.replace(self, raw=self.raw[:count], rows=self.rows[:count])

    def where(self, kept: np.ndarray) -> "Cells":
        return dataclasses.replace(self, raw=self.raw.filter(kept), rows=self.rows[kept])

    def row(self, place: int | np.integer) -> str:
        return row_name(self.rows[place], self.parts)

    def refuse(self, which: np.ndarray, problem: str) -> None:
        """Raises for the first of the cells marked in `which`, if there is one."""
        if which.any():
            place = int(which.argmax())
            cell = self.text[place].as_py()[:60]
            raise UserError(f"Row {self.row(place)}, column {self.name!r}: {cell!r} {problem}")

    @cached_property
    def text(self) -> pa.ChunkedArray:
        """The cells without outer spaces. A spreadsheet's error, such as #DIV/0!, is empty."""
        text = pc.fill_null(pc.utf8_trim_whitespace(self.raw.cast(pa.string())), "")
        if pc.any(pc.starts_with(text, "#")).as_py():
            return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(ERROR_CELLS)), "", text)
        return text

    @cached_property
    def _signed(self) -> "Cells":
        """The cells, with a leading minus on each negative number."""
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
        """The cells that hold no value if the column holds numbers."""
        return self.is_one_of(MISSING_WORDS) if self.is_text else self.empty

    @cached_property
    def fits(self) -> dict[str, np.ndarray]:
        """For each decimal mark, the cells that are numbers under it."""
        return {mark: self._signed.matches(pattern) for mark, pattern in _NUMBERS.items()}

    def is_one_of(self, words: Iterable[str]) -> np.ndarray:
        return flags_of(pc.is_in(pc.ascii_lower(self.text), pa.array(words)))

    def matches(self, pattern: str) -> np.ndarray:
        return flags_of(pc.match_substring_regex(self.text, pattern))

    def numbers(self, cure: str = "Correct it, or empty the cell.") -> np.ndarray:
        """Reads a column that must hold numbers or flags, as float64 with NaN where missing."""
        if self.is_time:
            self.refuse(~self.empty, "is a time, and a number is needed. Check the column.")
        if (
            self.is_text
            and self.first(100).is_one_of(TRUE_WORDS + FALSE_WORDS).any()
            and self.holds_flags()
        ):
            return np.where(self.missing, np.nan, self.flags())
        if (values := self.numbers_unless_text(cure)) is None:
            self.refuse(
                ~self.missing & ~self.fits[self.decimal or "point"], f"is not a number. {cure}"
            )
            return np.full(len(self.rows), np.nan)
        return values

    def numbers_unless_text(self, cure: str) -> np.ndarray | None:
        """Gives None for dates and for text. A little text among numbers is refused."""
        if self.is_time:
            return None
        values = self._read_text(cure) if self.is_text else _floats(self.raw)
        if values is not None:
            self.refuse(np.abs(values) > _LARGEST, f"is infinite or too large. {cure}")
        return values

    def _read_text(self, cure: str) -> np.ndarray | None:
        if self.decimal != "comma":
            with contextlib.suppress(pa.ArrowInvalid):
                return _floats(self.text)
        known = ~self.missing
        if not known.any() and not self.is_one_of(_NULLS).all():
            return None  # Without a number beside them, words such as "none" are labels.
        text = pc.if_else(known, self._signed.text, None)
        if self.decimal != "comma" or not flags_of(pc.match_substring(text, ".")).any():
            with contextlib.suppress(pa.ArrowInvalid):
                return _floats(
                    pc.replace_substring(text, ",", ".") if self.decimal == "comma" else text
                )
        if self.is_one_of(("true", "1", "false", "0"))[known].all():
            return np.where(known, self.is_one_of(_ONES), np.nan)
        marks = [mark for mark, fits in self.fits.items() if fits[known].all()]
        if not marks:
            usual = max(self.fits.values(), key=np.sum)
            unit = self.matches(_WITH_UNIT) & self.matches("[%$€£¥]")
            if 2 * np.any([*self.fits.values(), unit], axis=0).sum() <= known.sum():
                return None
            self.refuse(unit, "is not a number: it has a unit. Remove the units from the column.")
            self.refuse(known & ~usual, f"is not a number like the column's others. {cure}")
        mark = marks[0] if len(marks) == 1 else self.decimal
        if mark is None:
            self.refuse(
                self.matches(","),
                "may have a decimal comma or a thousands comma. Add --decimal=comma or point.",
            )
        text = pc.replace_substring_regex(
            text, f"^\\+|[{'.' if mark == 'comma' else ','}{_SPACES}]", ""
        )
        return _floats(pc.replace_substring(pc.replace_substring(text, ",", "."), _MINUS, "-"))

    @cached_property
    def _truths(self) -> tuple[np.ndarray, np.ndarray]:
        """The true cells and the false ones. Of pairs such as yes and no, only one may occur."""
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
        """Each cell's index among the distinct texts, and those."""
        encoded = self.text.cast(pa.large_string()).combine_chunks().dictionary_encode()
        return np.asarray(encoded.indices), encoded.dictionary

    def ids(self) -> tuple[pa.ChunkedArray, np.ndarray]:
        """Gives each id's text, which is alike in every file format, and marks the missing ids."""
        text = self.text
        if pa.types.is_floating(self.raw.type):  # Arrow would write a long id with an exponent.
            with contextlib.suppress(pa.ArrowInvalid):
                whole = pc.if_else(self.empty, None, self.raw).cast(pa.int64())
                text = pc.fill_null(whole.cast(pa.string()), "")
        self.refuse(
            self.matches(_ROUNDED_ID),
            "is an id that a spreadsheet has rounded. Export the column as text.",
        )
        void = self.is_one_of((*MISSING_WORDS, "undefined", "(null)"))
        if self.matches(r"^[A-Za-z]{1,4}$")[~void].all():  # Among such codes, NA is one too.
            void &= ~self.is_one_of(["na"])
        # A column with gaps is often saved as floats, so one file may have 7 and another 7.0.
        text = pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
        if self.is_time or self.first(100).matches(r"^\d{4}-\d\d-\d\d[ T]").any():
            text = pc.replace_substring_regex(text, r"([ T]00:00:00)?(\.0+)?$", "")
        return text, void

    def labels(self, limit: int, cure: str) -> tuple[np.ndarray, list[Any]]:
        """Each cell's index among the sorted labels, and those. None, for no value, comes last.

        The labels are numbers if all the cells are, and otherwise text.
        """
        if pc.count_distinct(self.raw.slice(0, 10 * limit).cast(pa.string())).as_py() <= 2 * limit:
            codes, texts = self.codes()
            if len(texts) <= 2 * limit:
                firsts = np.maximum.accumulate(codes).searchsorted(np.arange(len(texts)))
                found = _as_labels(
                    Cells(self.name, pa.chunked_array([texts]), self.rows[firsts], self.decimal)
                )
                labels = [*sorted(set(found) - {None}), *({None} & set(found))]
                if len(labels) <= limit:
                    places = {label: place for place, label in enumerate(labels)}
                    return np.array([places[label] for label in found], np.int32)[codes], labels
        raise UserError(f"Column {self.name!r} has more than {limit:,} different values. {cure}")


def _as_labels(distinct: Cells) -> list[Any]:
    """Gives numbers if all the texts are numbers that differ from each other, or else the texts."""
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
