"""The order of an episode's rows, from numbers or from times."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellmax.errors import UserError
from bellmax.importing.tables.cells import Cells, flags_of

_TIME = (
    r"^(?:(?P<a>\d{1,4})(?P<mark>[-./])(?P<b>\d\d?)[-./](?P<c>\d{1,4}))?[T, ]*"
    r"(?:(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d{1,9}))?)?)?"
    r"\s*(?P<half>[aApP][mM])?\s*(?:Z|UTC|(?P<sign>[-+])(?P<zone>\d\d):?(?P<zone_minute>\d\d)?)?$"
)
_CURE = "Use numbers, or times such as 2024-03-01 13:45:00."


def readings(cells: Cells) -> list[np.ndarray]:
    """Numbers that sort as the cells do, none of which is missing.

    There are two if the dates can be read with the day first and with the month first.
    """
    if cells.is_time:
        return [np.array(cells.raw.cast(pa.timestamp("ns")).cast(pa.int64()))]
    source = cells.text if cells.is_text else cells.raw
    with contextlib.suppress(pa.ArrowInvalid):  # Nanoseconds would not survive as floats.
        return [np.array(source.cast(pa.int64()))]
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")) if cells.is_text else ():
        with contextlib.suppress(pa.ArrowInvalid):
            return [np.array(source.cast(kind).cast(pa.int64()))]
    if not cells.is_text or not cells.first(1).matches(r":|\d[-./]\d+[-./]\d")[0]:
        return [cells.numbers(_CURE)]
    return _written_times(cells)


def _written_times(cells: Cells) -> list[np.ndarray]:
    parts = pc.extract_regex(cells.text, _TIME)
    cells.refuse(flags_of(pc.is_null(parts)), f"is not a time. {_CURE}")

    def text(name: str) -> pa.ChunkedArray:
        return pc.ascii_lower(pc.struct_field(parts, name))

    def number(name: str, digits: int = 0) -> np.ndarray:
        padded = pc.ascii_lpad(pc.ascii_rpad(text(name), digits, "0"), 1, "0")
        return np.array(padded.cast(pa.int64()))

    def equals(name: str, word: str) -> np.ndarray:
        return flags_of(pc.equal(text(name), word))

    hour = np.where(equals("half", ""), number("hour"), number("hour") % 12) + 12 * equals(
        "half", "pm"
    )
    zone = (60 * number("zone") + number("zone_minute")) * np.where(equals("sign", "-"), -1, 1)
    clock = ((60 * hour + number("minute") - zone) * 60 + number("second")) * 10**9 + number(
        "part", 9
    )
    a, b, c = number("a"), number("b"), number("c")
    if equals("mark", "").all():
        return [clock]
    year_first, dotted = a > 31, equals("mark", ".")
    year = np.where(year_first, a, np.where(c < 100, c + 2000, c))
    found, problems = [], []
    for day_first in (dotted | True, dotted):  # Dates with dots always have the day first.
        month = np.where(year_first | day_first, b, a)
        day = np.where(year_first, c, np.where(day_first, a, b))
        problems.append(
            (month < 1) | (month > 12) | (day < 1) | (day > 31) | (abs(year - 1970) > 280)
        )
        days = (12 * (year - 1970) + month - 1).astype("M8[M]").astype("M8[D]").astype(int) + day
        if not problems[-1].any():
            found.append(days * 86_400 * 10**9 + clock)
    if not found:
        cells.refuse(min(problems, key=np.sum), f"is not a date like the column's others. {_CURE}")
    return found


def order_rows(episode: np.ndarray, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """The rows by episode and step, and which of them then share both with the row before."""
    step, *others = readings(cells)
    order = np.lexsort((step, episode))
    for other in others:
        if len(differing := np.flatnonzero(np.lexsort((other, episode)) != order)):
            place = order[differing[0]]
            raise UserError(
                f"Row {cells.rows[place]}, column {cells.name!r}: {cells.text[place].as_py()!r} "
                "may have the day or the month first, and the order depends on it. Write dates "
                "as 2024-03-01."
            )
    same = (np.diff(episode[order]) == 0) & (np.diff(step[order]) == 0)
    return order, np.append(False, same)
