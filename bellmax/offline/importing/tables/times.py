"""Reading dates and times with pandas, and sorting an episode's rows by them."""

import contextlib
import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellmax.errors import UserError
from bellmax.offline.importing.cells import Cells
from bellmax.spaces.columns import ISO_DATES

NUMBERS = "numbers"  # Stands in for the date format of steps that are plain numbers.
_ADVICE = "Correct it, or give its format, as in --date_format='%d/%m/%Y %H:%M'."
_MONTH_FORMATS = ("%Y/%m", "%m/%Y", "%m.%Y", "%m-%Y", "%b %Y", "%b-%Y", "%B %Y")
_DOTTED_MONTH = r"^(0?[1-9]|1[0-2])\.(19|20)\d\d$"  # As numbers, these would sort by the month.
_WITH_YEAR = r"^\d\d?[-./ ]+[\pL\d]+[-./ ]+(19|20)\d\d\b|^(19|20)\d\d[-./年]\d\d?\D\d"
_PERIOD = r"^(\d{4})[-/ _]?[QWMHqwmh](\d\d?)$"


def read_dates(cells: Cells, given: str | None, advice: str = _ADVICE) -> dict[str, np.ndarray]:
    """Returns seconds since 1970, or NaN where missing, for each format that fits every cell.

    The result is empty if the column holds no dates. A time without a zone counts as UTC.

    Args:
      cells: the column.
      given: the user's format, which is the only one tried if it fits most cells.
      advice: ends the message about a cell that is not a date, among others that are.
    """
    if cells.is_time:
        stamps = cells.raw.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return {ISO_DATES: np.asarray(stamps, float) / 1e6}
    known = cells.where(~cells.missing)
    codes, distinct = known.codes()
    sample = distinct[:: len(distinct) // 100 + 1].to_pylist()
    fitting = [given] if given and _fits(sample, given) else []
    example = next((text for text in sample if re.search(r"\d", text)), "")
    fitting = fitting or [form for form in _guess_formats(example) if _fits(sample, form)]
    found = {form: _parse(distinct.to_pylist(), form)[codes] for form in fitting}
    if not found:
        if (dated := known.matches(_WITH_YEAR)).sum() > len(dated) / 2:
            known.refuse(dated, f"looks like a date, but no one format fits the column. {advice}")
        return {}
    unread = min(map(np.isnan, found.values()), key=np.sum)
    known.refuse(unread, f"is not a date like the others. {advice}")
    # 24-01-30 may have the year first. That is rare, so it needs the shortest time span.
    found = {form: seconds for form, seconds in found.items() if not np.isnan(seconds).any()}
    shortest = min(found, key=lambda form: np.ptp(found[form]))
    positions = np.cumsum(~cells.missing) - 1
    return {
        form: np.where(cells.missing, np.nan, seconds[positions])
        for form, seconds in found.items()
        if form == shortest or not form.startswith("%y")
    }


def only_reading(cells: Cells, readings: dict[str, np.ndarray]) -> tuple[str, np.ndarray]:
    """Returns the format and the values of a column, and refuses if its readings disagree."""
    (form, seconds), *others = readings.items()
    for other, different in others:
        _refuse_ambiguous(cells, (seconds != different) & ~cells.missing, form, other)
    return form, seconds


def read_steps(cells: Cells, given: str | None) -> dict[str, np.ndarray]:
    """Reads times as `read_dates` does, and numbers, quarters or weeks under `NUMBERS`."""
    starts_with_period = cells.is_text and not given and cells.first(1).matches(_PERIOD)[0]
    if starts_with_period and cells.matches(_PERIOD).all():
        year, part = (pc.replace_substring_regex(cells.text, _PERIOD, x) for x in (r"\1", r"\2"))
        return {NUMBERS: 100 * np.asarray(year.cast("int64")) + np.asarray(part.cast("int64"))}
    if not cells.is_time:
        with contextlib.suppress(pa.ArrowInvalid):  # Nanoseconds would not survive as floats.
            return {NUMBERS: np.asarray((cells.text if cells.is_text else cells.raw).cast("int64"))}
    may_be_dates = cells.is_time or cells.is_text or cells.matches(_DOTTED_MONTH).all()
    dates = read_dates(cells, given) if may_be_dates else {}
    return dates or {NUMBERS: cells.numbers(f"Nor is it a full date. {_ADVICE}")}


def order_rows(
    episode: np.ndarray, columns: list[Cells], readings: list[dict[str, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Sorts the rows by episode and step, and flags those that share both with the row before.

    Of several columns, such as a year and a month, the first sorts first. `readings` are what
    `read_steps` returned for each. Dates are refused if the order depends on how they are read.
    """
    steps = [next(iter(found.values())) for found in readings]
    order = np.lexsort((*steps[::-1], episode))
    for index, (cells, found) in enumerate(zip(columns, readings, strict=True)):
        form, *others = found
        for other in others:
            keys = [*steps[:index], found[other], *steps[index + 1 :]]
            moved = np.lexsort((*keys[::-1], episode)) != order
            _refuse_ambiguous(cells, moved[order.argsort()] | (other == "%b-%d"), form, other)
    repeats = np.all([np.diff(key[order]) == 0 for key in (episode, *steps)], axis=0)
    return order, np.append(False, repeats)


def _refuse_ambiguous(cells: Cells, which: np.ndarray, form: str, other: str) -> None:
    cells.refuse(
        which,
        "does not show which number is the day, the month or the year. Add "
        f"--date_format='{form}' or --date_format='{other}'.",
    )


def _guess_formats(text: str) -> list[str]:
    """Lists the formats that a date like `text` may have."""
    if re.match(r"\d{4}-\d\d(-\d\d([T ][-+\d:.Z]+)?)?$", text):
        return [ISO_DATES]
    if re.fullmatch(r"[A-Za-z]{3}-\d\d", text):
        return ["%b-%y", "%b-%d"]
    if not re.search(r"\d{4}|\d[-./ ]\w+[-./ ]\d\d", text):
        return []
    from pandas.tseries.api import guess_datetime_format

    # pandas guesses a format only from a morning time and a four-digit year.
    text = re.sub(r"(?i)\d\d?(:[\d:.]+\s*)[ap]m", r"01\1AM", text)
    text, is_short = re.subn(r"^(\d\d?[-./ ]\w+[-./ ])(\d\d)(?![\d:])", r"\g<1>20\2", text)
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(text, dayfirst=first) or "" for first in (True, False)]
    guesses += [form.replace("%B", "%b") for form in guesses]  # "May" is both.
    guesses = [form for form in guesses if not re.search(" [A-Z]{3}(?!%z)", form)]  # Unknown zone.
    if is_short:
        guesses = [form.replace("%Y", "%y") for form in guesses]
        guesses += [re.sub(r"^%[dm]([-/])%[dm].%y", r"%y\1%m\1%d", form) for form in guesses]
    # Nobody writes the day before the month after a year, or the month first before a dot.
    usual = [form for form in guesses if "%d" in form and not re.search(r"%Y.?%d|^%m\.", form)]
    return list(dict.fromkeys(usual) or _MONTH_FORMATS)


def _fits(texts: list[str], form: str) -> bool:
    """Returns whether the format can read at least half of the texts."""
    return bool(texts) and bool(np.isnan(_parse(texts, form)).mean() <= 0.5)


def _parse(texts: list[str], form: str) -> np.ndarray:
    """Returns seconds since 1970, or NaN for a text that does not have the format."""
    import pandas as pd

    texts = ["" if text in ("now", "today") else text for text in texts]  # pandas would read them.
    try:
        moments = pd.to_datetime(texts, format=form, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise UserError(f"--date_format={form} is no format of strptime: {error}.") from None
    return np.where(moments.isna(), np.nan, moments.as_unit("us").asi8 / 1e6)
