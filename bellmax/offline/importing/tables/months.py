"""Steps that are months, quarters or weeks, in the spellings that dateutil does not read."""

import re

import numpy as np
from dateutil import parser

from bellmax.offline.importing.tables.cells import Cells

_NAMES = parser.parserinfo()
_YEAR = r"(?P<year>\d{4})"
_UNIT = r"(?P<unit>[QWMH])(?P<number>\d\d?)"
_PERIODS = (rf"{_YEAR}[-/ _]?{_UNIT}", rf"{_UNIT}[-/ _]{_YEAR}")
_DOTTED = r"(?P<number>0?[1-9]|1[0-2])\.(?P<year>(19|20)\d\d)"  # It is also a number.
_SHORT = r"(?P<month>[A-Za-z]{3,9}|\d\d?)(?P<mark>[-/]|\.? ?['\u2019]?)(?P<year>\d\d)"
_MOST_YEARS = 20
_MOST_MONTHS_APART = 6


def has_no_years(cells: Cells) -> bool:
    """Whether the cells are names of months alone."""
    if not cells.is_text or _month(cells.text[0].as_py()) is None:
        return False
    return all(_month(text) is not None for text in cells.codes()[1].to_pylist())


def read(cells: Cells) -> np.ndarray | None:
    """Numbers that sort as the cells do, or None if they are not all of one such spelling."""
    first = [cells.text[0].as_py()]
    for reader in (_named, _periods, _short_years):
        if reader(first) is not None:
            codes, distinct = cells.codes()
            if (found := reader(distinct.to_pylist())) is not None:
                if reader is _short_years and not _are_years(found):
                    cells.refuse(
                        codes == 0, "may end in a day or in a year. Write months as 2024-03."
                    )
                return found[codes]
    return None


def _month(text: str) -> int | None:
    """A month's name as a number from 0 to 11."""
    number = _NAMES.month(text.rstrip("."))
    return None if number is None else number - 1


def _named(texts: list[str]) -> np.ndarray | None:
    found = [_month(text) for text in texts]
    return None if None in found else np.array(found)


def _periods(texts: list[str]) -> np.ndarray | None:
    """`2024-Q1`, `W05 2024`, `2024M03` or `03.2024`."""
    for pattern in (*_PERIODS, _DOTTED):
        matches = [match for text in texts if (match := re.fullmatch(pattern, text.upper()))]
        units = {match.groupdict().get("unit") for match in matches}
        if len(matches) == len(texts) and len(units) == 1:
            return np.array([100 * int(match["year"]) + int(match["number"]) for match in matches])
    return None


def _short_years(texts: list[str]) -> np.ndarray | None:
    """`Jan-24` or `01/24`, as months since the year 0. The years run from 1969 to 2068."""
    found = []
    for text in texts:
        if not (match := re.fullmatch(_SHORT, text)):
            return None
        if match["month"].isdigit():
            month = int(match["month"]) - 1 if match["mark"] in ("-", "/") else None
        else:
            month = _month(match["month"])
        if month is None or not 0 <= month < 12:
            return None
        year = int(match["year"])
        found.append(12 * (year + (1900 if year >= 69 else 2000)) + month)
    return np.array(found)


def _are_years(months: np.ndarray) -> bool:
    """Days that are read as years lie far apart: `Jan-30` and `Jan-31` by twelve months."""
    if not np.isin(months // 12, range(2001, 2032)).all():  # No day has such a number.
        return True
    gaps = np.diff(np.sort(months))
    return gaps.max(initial=0) <= _MOST_MONTHS_APART and np.ptp(months) <= 12 * _MOST_YEARS
