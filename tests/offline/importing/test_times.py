"""Written times, against the moments that they were written from."""

import datetime
import random

import numpy as np
import pyarrow as pa
import pytest

from bellmax import UserError
from bellmax.offline.importing.tables import times
from bellmax.offline.importing.tables.cells import Cells


def column(texts):
    return Cells("t", pa.chunked_array([texts]), np.arange(len(texts)) + 2)


def order(texts):
    return times.order_rows(np.zeros(len(texts), int), column(texts))[0].tolist()


@pytest.mark.parametrize(
    "form",
    [
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%d.%m.%y, %H:%M:%S",
        "%Y/%m/%d %H:%M:%S.000",
        "%d %b %Y %H:%M:%S",
        "%d-%b-%y %H:%M:%S",
        "%B %d, %Y at %I:%M:%S\u202f%p",
        "%a %b %d %H:%M:%S UTC %Y",
        "%a, %d %b %Y %H:%M:%S %z",
        "%a %b %d %Y %H:%M:%S GMT%z",
        "%d/%b/%Y:%H:%M:%S %z",
        "%H:%M:%S %d/%m/%Y",
        "%Y%m%dT%H%M%S",
    ],
)
def test_each_spelling_gives_its_moments(form):
    rng = random.Random(0)
    seconds = [rng.randrange(920_000_000, 980_000_000) for _ in range(100)]  # 1999 to 2001.
    hours = [rng.randint(-8, 8) if "%z" in form else 0 for _ in seconds]
    zones = [datetime.timezone(datetime.timedelta(hours=hour)) for hour in hours]
    moments = map(datetime.datetime.fromtimestamp, seconds, zones)
    (found,) = times.readings(column([moment.strftime(form) for moment in moments]))
    assert found.tolist() == [second * 10**9 for second in seconds]


@pytest.mark.parametrize(
    "rising",
    [
        ["2023-12", "2024-01", "2024-10"],
        ["12/2023", "01/2024", "02/2024"],
        ["Dec 2023", "Jan 2024", "Feb 2024"],
        ["Nov-23", "Dec-23", "Jan-24"],
        ["Dec '99", "Jan '00", "February '00"],
        ["12/23", "01/24", "02/24"],
        ["12.2023", "1.2024", "10.2024"],
        ["2023Q4", "2024-Q1", "2024 q2"],
        ["2023-W52", "2024-W2", "2024-W10"],
        ["Mar", "April", "may"],
        ["01/03/2024", "01/03/2024 0:01", "02/03/2024"],
        ["30/01/24", "31/01/24", "01/02/24"],
        ["01.12.21", "01.01.22", "01.06.24"],
        ["12:30 am", "9:05 AM", "12:10 p.m."],
        ["9:00:00.000000001", "9:00:00,000000002", "9:00:00.1"],
        ["09:00+02:00", "08:00Z", "07:00-02"],
        ["0:10:00", "23:00:00", "49:00:00"],
    ],
    ids=lambda rising: rising[0],
)
def test_partial_times_keep_their_order(rising):
    assert order(rising[::-1]) == [2, 1, 0]


def test_a_long_day_without_dates_is_read_if_the_file_agrees():
    assert order(["07:00", "22:00"]) == [0, 1]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/02/2024", "02/01/2024"], "day or the month first"),
        (["24-01-30", "24-01-31", "24-02-01"], "may have the year"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "Row 4.*not a date like"),
        (["28/02/2024", "31/02/2024"], "Row 3.*is not a time"),
        (["31 Dec", "1 Jan"], "Row 2.*has no year"),
        (["15 Jan 2024", "13:45"], "Row 3.*is not a time"),
        (["15 Jan 2024", "Jan 2024"], "Row 3.*not a date like"),
        (["15 Jan 2024 10:00 CST"], "Row 2.*is not a time"),
        (["15 Jan 2024", "15 Jan 9024"], "Row 3.*not a date like"),
        (["22:00", "23:30", "01:00"], "Row 4.*past midnight"),
        (["01:00", "23:30", "22:00"], "past midnight"),
        ([f"{hour % 24}:00" for hour in range(12, 36)], "Row 14.*past midnight"),
        (["Nov", "Dec", "Jan"], "Row 4.*past New Year"),
        (["Jan-30", "Jan-31", "Feb-01"], "in a day or in a year"),
    ],
)
def test_what_has_no_certain_order_is_refused(texts, message):
    with pytest.raises(UserError, match=message):
        order(texts)


def test_each_day_is_parsed_a_few_times_however_many_rows_it_has(monkeypatch):
    calls, parse = [], times._parse
    monkeypatch.setattr(
        times, "_parse", lambda text, **how: calls.append(text) or parse(text, **how)
    )
    texts = [f"13/03/2024 10:{second // 60:02}:{second % 60:02}" for second in range(3600)]
    assert order(texts) == list(range(3600))
    assert len(calls) < 10
