"""The order of an episode's rows, from numbers or from times."""

import contextlib
import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from bellmax.offline.importing.tables import months
from bellmax.offline.importing.tables.cells import Cells, flags_of

_CURE = "Use numbers, or times such as 2024-03-01 13:45:00."
_SECOND = 10**9  # Times are in nanoseconds.
_DAY = 86_400 * _SECOND
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_YEARS = range(1690, 2251)  # Those that 64 bits of nanoseconds hold.

_LOOKS_LIKE_A_TIME = r":|\d[-./]\d+[-./]\d|^\d+[-/]\d+$|\dT\d|[A-Za-z]{3}.*\d|\d.*[A-Za-z]{3}"
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d{1,9}))?)?"
    r"[\s\pZ]*(?:(?P<half>[aApP])\.?[mM]\.?)?"
)
_AROUND_CLOCK = rf"^(?:(?P<before>.*?)[T,:_\s]+)??{_CLOCK}(?P<after>(?:\D.*)?)$"
_CLOCK_ALONE = rf"^T?{_CLOCK}\s*(Z|UTC|[-+]\d\d:?(\d\d)?)?$"
_NUMERIC_DATE = re.compile(r"(\d+)([-./ ])(\d\d?)[-./ ]\d+(?![\d:])")
# What stands in for a part that a date leaves out. Parsing with both shows which parts it has.
_DEFAULT, _OTHER_DEFAULT = datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 3)


class _FixedCentury(parser.parserinfo):
    """Two-digit years run from 1969 to 2068, as in POSIX, whatever the date is today."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if year >= 100 or century_specified:
            return year
        return year + (1900 if year >= 69 else 2000)


_PARSER = parser.parser(_FixedCentury())


def readings(cells: Cells) -> list[np.ndarray]:
    """Numbers that sort as the cells do, none of which is missing.

    There are several if the dates can be read with the day, the month or the year first.
    """
    if cells.is_time:
        return [np.array(cells.raw.cast(pa.timestamp("ns")).cast(pa.int64()))]
    source = cells.text if cells.is_text else cells.raw
    with contextlib.suppress(pa.ArrowInvalid):  # Nanoseconds would not survive as floats.
        return [np.array(source.cast(pa.int64()))]
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")) if cells.is_text else ():
        with contextlib.suppress(pa.ArrowInvalid):
            return [np.array(source.cast(kind).cast(pa.int64()))]
    if cells.is_text and (periods := months.read(cells)) is not None:
        return [periods]
    if not cells.is_text or not cells.first(1).matches(_LOOKS_LIKE_A_TIME)[0]:
        return [cells.numbers(_CURE)]
    return _written_times(cells)


def seconds(cells: Cells, date_format: str | None) -> np.ndarray:
    """Gives dates as seconds since 1970, and numbers as they are."""
    if (numbers := None if cells.is_time else cells.numbers_unless_text(_CURE)) is not None:
        return numbers
    first, *others = readings(cells)
    for other in others:
        cells.refuse(first != other, f"may have the day or the month first. {_CURE}")
    return first / _SECOND


def order_rows(episode: np.ndarray, *columns: Cells) -> tuple[np.ndarray, np.ndarray]:
    """The rows by episode and step, and which of them then share both with the row before.

    Of several columns, such as a year and a month, the first counts most.
    """
    found = [readings(cells) for cells in columns]
    steps = [step for step, *_ in found]
    order = np.lexsort((*steps[::-1], episode))
    for index, cells in enumerate(columns):
        for other in found[index][1:]:
            keys = [*steps[:index], other, *steps[index + 1 :]]
            if len(differing := np.flatnonzero(np.lexsort((*keys[::-1], episode)) != order)):
                cells.refuse(
                    np.arange(len(order)) == order[differing[0]],
                    "may have the year, the day or the month first, and the order depends on it. "
                    "Write dates as 2024-03-01.",
                )
    goes_on = np.diff(episode[order]) == 0
    if goes_round(columns[0]):
        _refuse_wrapping(columns[0], steps[0], order, goes_on)
    for step in steps:
        goes_on &= np.diff(step[order]) == 0
    return order, np.append(False, goes_on)


def goes_round(cells: Cells) -> bool:
    """Whether the cells are times of day or names of months, which start again."""
    return _has_no_dates(cells) or months.has_no_years(cells)


def _refuse_wrapping(
    cells: Cells, step: np.ndarray, order: np.ndarray, goes_on: np.ndarray
) -> None:
    """Refuses to reorder an episode that would be as short if it began at another of its rows."""
    cycle, edge = (_DAY, "midnight") if _has_no_dates(cells) else (12, "New Year")
    if step.max() >= cycle:  # Hours that have gone by.
        return
    starts = np.flatnonzero(np.append(True, ~goes_on))
    gaps = np.append(np.diff(step[order]) * goes_on, 0)
    is_open = np.maximum.reduceat(gaps, starts) >= cycle - np.add.reduceat(gaps, starts)
    is_moved = np.logical_or.reduceat(np.append(goes_on & (np.diff(order) < 0), False), starts)
    cells.refuse(
        np.isin(np.arange(len(order)), order[starts[is_open & is_moved]]),
        f"may be past {edge}, and the order depends on it: without dates, the steps reorder the "
        "file. Add the date, or leave out --step to keep the file's order.",
    )


def _has_no_dates(cells: Cells) -> bool:
    if not cells.is_text or not cells.first(1).matches(_CLOCK_ALONE)[0]:
        return False
    return bool(cells.matches(_CLOCK_ALONE).all())


def _written_times(cells: Cells) -> list[np.ndarray]:
    """dateutil is slow, so it gets each distinct day once, and Arrow reads the times of day."""
    clock, midnights = _split_clock(cells)
    if _has_no_dates(cells):
        midnights = pc.utf8_replace_slice(midnights, 0, 0, "1970-01-01")
    codes, distinct = Cells(cells.name, midnights, cells.rows).codes()
    texts = distinct.to_pylist()

    parts = [_parts_given(text) for text in texts]
    unreadable = np.array([not given for given in parts])
    cells.refuse(unreadable[codes], f"is not a time. {_CURE}")
    yearless = np.array(["year" not in given for given in parts])
    cells.refuse(yearless[codes], f"has no year. {_CURE}")
    unlike = np.array([given != parts[0] for given in parts])
    cells.refuse(unlike[codes], f"is not a date like the column's others. {_CURE}")

    found, misfits = {}, []
    for first in ("day", "month", "year"):
        days = [_read_day(text, first) for text in texts]
        if None in days:
            misfits.append(np.array([day is None for day in days])[codes])
        else:
            found[first] = np.array(days, np.int64)
    if not found:
        cells.refuse(min(misfits, key=np.sum), f"is not a date like the column's others. {_CURE}")
    # 24-01-30 may have the year first. That is rare, so it counts only if the log gets shorter.
    spans = {first: int(days.max()) - int(days.min()) for first, days in found.items()}
    if min(spans, key=spans.__getitem__) != "year":
        found.pop("year", None)
    return [days[codes] + clock for days in np.unique(list(found.values()), axis=0)]


def _split_clock(cells: Cells) -> tuple[np.ndarray, pa.ChunkedArray]:
    """Each cell's time of day, and its text with 00:00 in place of that."""
    parts = pc.extract_regex(cells.text, _AROUND_CLOCK)

    def text(name: str) -> pa.ChunkedArray:
        return pc.struct_field(parts, name)

    def number(digits: pa.ChunkedArray) -> np.ndarray:
        return np.array(pc.fill_null(pc.ascii_lpad(digits, 1, "0").cast(pa.int64()), 0))

    half, hour = pc.ascii_lower(text("half")), number(text("hour"))
    hour = np.where(flags_of(pc.equal(half, "a")), hour % 12, hour)
    hour = np.where(flags_of(pc.equal(half, "p")), hour % 12 + 12, hour)
    seconds = 3600 * hour + 60 * number(text("minute")) + number(text("second"))
    clock = seconds * _SECOND + number(pc.ascii_rpad(text("part"), 9, "0"))
    around = [text(name).cast(pa.string()) for name in ("before", "after")]
    midnights = pc.binary_join_element_wise(*around, " 00:00 ")
    return clock, pc.coalesce(midnights, cells.text)


def _parts_given(text: str) -> list[str]:
    """Which of the year, the month and the day a text holds. None of them, if it is no date."""
    one, other = _parse(text), _parse(text, default=_OTHER_DEFAULT)
    if one is None or other is None:
        return []
    return [part for part in ("year", "month", "day") if getattr(one, part) == getattr(other, part)]


def _read_day(text: str, first: str) -> int | None:
    """The time of a date whose `first` number is the day, month or year, if it can be read so."""
    numeric = _NUMERIC_DATE.search(text)
    if re.match(r"\D*\d{4}", text) or (numeric and int(numeric[1]) > 31):
        first = "year"
    elif numeric and numeric[2] == ".":  # Dates with dots have the day first.
        first = "day"
    moment = _parse(text, first=first)
    if moment is None or moment.year not in _YEARS:
        return None
    if numeric:  # dateutil changes the order unasked where the given one does not fit.
        second = moment.day if first == "month" else moment.month
        if (getattr(moment, first) % 100, second) != (int(numeric[1]) % 100, int(numeric[3])):
            return None
    return (moment - _EPOCH) // datetime.timedelta(microseconds=1) * 1000


def _parse(
    text: str, *, first: str = "month", default: datetime.datetime = _DEFAULT
) -> datetime.datetime | None:
    text = re.sub(r"(GMT|UTC)(?=[-+])", "", text)  # dateutil takes GMT+2 to lie west of Greenwich.
    try:
        return _PARSER.parse(
            text, default, tzinfos=_zone, dayfirst=first == "day", yearfirst=first == "year"
        )
    except (ValueError, ArithmeticError):
        return None


def _zone(name: str | None, offset: int | None) -> datetime.tzinfo:
    """A time without a zone counts as UTC. A name such as CST means different things by country."""
    if name and offset is None:
        raise ValueError(name)
    return datetime.timezone(datetime.timedelta(seconds=offset or 0))
