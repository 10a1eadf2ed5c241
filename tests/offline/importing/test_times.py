"""Written times, against the moments that they were written from."""

import datetime
import random
import runpy

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bellmax
from bellmax import UserError
from bellmax.offline.importing.cells import Cells
from bellmax.offline.importing.tables import times


def column(texts):
    return Cells("t", pa.chunked_array([texts]), np.arange(len(texts)) + 2)


def order(texts, date_format=None):
    cells = column(texts)
    readings = [times.read_steps(cells, date_format)]
    return times.order_rows(np.zeros(len(texts), int), [cells], readings)[0].tolist()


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
        "%m/%d/%y %I:%M:%S %p",
        "%Y-%m-%dT%H:%M:%S%z",
        "%H:%M:%S %d/%m/%Y",
        "%Y%m%dT%H%M%S",
    ],
)
def test_every_date_format_gives_the_right_seconds(form):
    rng = random.Random(0)
    seconds = [rng.randrange(920_000_000, 980_000_000) for _ in range(100)]  # 1999 to 2001.
    hours = [rng.randint(-8, 8) if "%z" in form else 0 for _ in seconds]
    zones = [datetime.timezone(datetime.timedelta(hours=hour)) for hour in hours]
    moments = map(datetime.datetime.fromtimestamp, seconds, zones)
    cells = column([moment.strftime(form) for moment in moments])
    assert times.only_reading(cells, times.read_dates(cells, None))[1].tolist() == seconds


@pytest.mark.parametrize(
    "rising",
    [
        ["2023-12", "2024-01", "2024-10"],
        ["12/2023", "01/2024", "02/2024"],
        ["Dec 2023", "Jan 2024", "Feb 2024"],
        ["12.2023", "1.2024", "10.2024"],
        ["2023Q4", "2024-Q1", "2024 q2"],
        ["2023-W52", "2024-W2", "2024-W10"],
        ["30/01/24", "31/01/24", "01/02/24"],
        ["01.12.21", "01.01.22", "01.06.24"],
        ["2024-03-01", "2024-03-01 00:01", "2024-03-01T00:02:00.5Z"],
    ],
    ids=lambda rising: rising[0],
)
def test_partial_times_keep_their_order(rising):
    assert order(rising[::-1]) == [2, 1, 0]


@pytest.mark.parametrize(
    ("rising", "date_format"),
    [
        (["Nov-23", "Dec-23", "Jan-24"], "%b-%y"),
        (["02/01/2024", "01/02/2024", "01/03/2024"], "%d/%m/%Y"),
        (["12:30 am", "9:05 AM", "12:10 PM"], "%I:%M %p"),
        (["March", "April", "May"], "%B"),
    ],
)
def test_ambiguous_or_yearless_dates_need_a_format(rising, date_format):
    with pytest.raises(UserError, match="--date_format"):
        order(rising[::-1])
    assert order(rising[::-1], date_format) == [2, 1, 0]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["24-01-30", "24-01-31", "24-02-01"], "--date_format='%y-%m-%d'"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "Row 4.*not a date like"),
        (["28/02/2024", "31/02/2024"], "Row 3.*not a date like"),
        (["31 Dec", "1 Jan"], "Row 2.*Nor is it a full date"),
        (["15 Jan 2024", "13:45"], "Row 3.*not a date like"),
        (["2024-01-15", "today"], "Row 3.*not a date like"),
        (["15 Jan 2024 10:00 CST"], "Row 2.*--date_format"),
        (["Dec-30", "Dec-31", "Jan-01"], "which number is the day"),
    ],
)
def test_steps_without_a_certain_order_are_refused(texts, message):
    with pytest.raises(UserError, match=message):
        order(texts)


DAYS = [datetime.date(2024, 1, 3), datetime.date(2024, 1, 14), None]


def import_dates(cells, out="data", **options):
    table = {"x": cells, "a": [0, 1, 0], "r": [1, 2, 3]}
    return bellmax.import_data(table, obs="x", action="a", reward="r", out=out, **options)


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-03", "2024-01-14", ""],
        ["03.01.2024", "14.01.2024", "NA"],
        ["1/3/24", "1/14/24", None],
        DAYS,
        pd.Series(pd.to_datetime(DAYS)),
        pd.Series(pd.to_datetime(DAYS, utc=True)).dt.tz_convert("Asia/Tokyo"),
    ],
    ids=["ISO", "dots", "short", "dates", "timestamps", "a zone"],
)
def test_a_feature_of_dates_becomes_days_since_1970(cells):
    data = import_dates(cells)
    expected = [(day - datetime.date(1970, 1, 1)).days if day else np.nan for day in DAYS]
    np.testing.assert_equal(data.episodes.arrays["obs"][:, 0], expected)
    np.testing.assert_equal([data.spec.pack({"x": cell})[0] for cell in cells], expected)
    for later in ("2025-01-01", datetime.datetime(2025, 1, 1), np.datetime64("2025-01-01", "ns")):
        assert data.spec.pack({"x": later})[0] == 55 * 365 + 14
    assert bellmax.inspect_data(data)["columns"][0]["dates"] == ["2024-01-03", "2024-01-14"]


def test_a_feature_whose_day_and_month_may_be_swapped_needs_its_format():
    cells = ["01/02/1970", "02/01/1970", "01/01/1970"]
    with pytest.raises(UserError, match=r"Row 1, column 'x'.*--date_format"):
        import_dates(cells)
    data = import_dates(cells, date_format="%d/%m/%Y")
    assert data.episodes.arrays["obs"][:, 0].tolist() == [31, 1, 0]
    assert data.spec.pack({"x": "03/02/1970"})[0] == 33
    assert len(import_dates(cells, "labels", categorical="x").spec.columns[0].labels) == 3


@pytest.mark.parametrize(
    "cells", [["10-19", "20-29", "1-9"], ["March", "May", "June"], ["1.2.3", "1.2.4", "v2"]]
)
def test_labels_that_hold_no_full_date_stay_categories(cells):
    assert import_dates(cells).spec.columns[0].labels == tuple(sorted(cells))


def test_dates_in_an_unknown_format_do_not_become_categories():
    cells = [f"0{day}/Jan/1970:12:00" for day in (1, 2, 3)]
    with pytest.raises(UserError, match=r"looks like a date.*--date_format"):
        import_dates(cells)
    data = import_dates(cells, date_format="%d/%b/%Y:%H:%M")
    assert data.episodes.arrays["obs"][:, 0].tolist() == [0.5, 1.5, 2.5]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_policy_and_its_export_score_later_dates(cli):
    """Mail pays before July and a call after it, so a call is right for every later date."""
    days = pd.date_range("2024-01-01", "2024-12-31").repeat(2)
    action = np.tile(["call", "mail"], len(days) // 2)
    table = {
        "x": days.strftime("%d.%m.%Y"),
        "a": action,
        "r": (action == "call") == (days.month > 6),
    }
    data = bellmax.import_data(table, obs="x", action="a", reward="r", out="data")
    run = bellmax.train("dqn", data=data, updates=300, out="run", progress=False)
    rows, expected = {"x": ["02.02.2024", "20.01.2025", "2025-02-01"]}, ["mail", "call", "call"]
    pd.DataFrame(rows).to_csv("new.csv", index=False)
    assert bellmax.predict(run, "new.csv")["action"] == expected
    assert [bellmax.load(run).act({"x": day}) for day in rows["x"]] == expected
    assert cli("export", "run", "--out=export")[0] == 0
    exported = runpy.run_path("export/policy.py")["Policy"]("export")
    assert exported.predict(rows).actions.tolist() == expected
