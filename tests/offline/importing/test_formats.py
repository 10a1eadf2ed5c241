"""Workbooks, JSON Lines and folders, against the plain table that they were written from."""

import contextlib
import datetime
import gzip
import json
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import bellmax
from bellmax import UserError
from bellmax.offline.importing.options import FileOptions
from bellmax.offline.new_rows import NewRows
from bellmax.spaces.columns import Column
from bellmax.spaces.spec import Spec
from tests.helpers import episodes_of

ROLES = {"episode": "id", "step": "t", "obs": "x", "action": "a", "reward": "r"}
HEADER = ["id", "t", "x", "a", "r"]
ROWS = [[7, 0, 1.125, "call", 1], [7, 1, None, "mail", 2.5], [8, 0, 3, "call", 0]]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def load(source, out="data", **changes):
    return bellmax.import_data(source, out=out, **ROLES | changes)


@pytest.fixture
def clean():
    return load(pd.DataFrame(RECORDS), "clean").fingerprint


def workbook(sheets, merged=()):
    pytest.importorskip("python_calamine")
    book = pytest.importorskip("openpyxl").Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save("logs.xlsx")
    return "logs.xlsx"


@pytest.mark.filterwarnings("error:.*merged:DeprecationWarning")
def test_a_workbook_may_have_titles_remarks_and_merged_cells(clean):
    day = datetime.datetime(2024, 1, 31)
    rows = [
        ["Logs of May"],
        [],
        [None, "ID", "t", " x", "a", "r"],
        [None, 7, day + datetime.timedelta(hours=9), None, "mail", "2.5"],
        [None, None, day, 1.125, "call ", 1],
        [],
        [None, "8", day, 3, "call", 0],
        [None, "Source: sales"],
    ]
    data = load(workbook({"Notes": [["Read me"]], "May": rows}, merged=["B4:B5"]))
    assert (data.fingerprint, data.origin["rows_read"]) == (clean, 5)


def test_an_ods_workbook_is_read_although_its_merged_cells_cannot_be(clean):
    def cell(value):
        text = f'office:value-type="string" office:string-value="{value}"'
        return f"<table:table-cell {'' if value is None else text}></table:table-cell>"

    rows = (f"<table:table-row>{''.join(map(cell, x))}</table:table-row>" for x in (HEADER, *ROWS))
    with zipfile.ZipFile("logs.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="May">{"".join(rows)}</table:table>')
    assert load("logs.ods").fingerprint == clean


def test_an_ambiguous_workbook_needs_its_sheet(clean):
    path = workbook({"April": [HEADER, ROWS[0]], "May": [HEADER, *ROWS]})
    with pytest.raises(UserError, match=r"'April', 'May'\. Name one with --sheet"):
        load(path)
    with pytest.raises(UserError, match=r"no sheet 'Mai'\. Did you mean May"):
        load(path, sheet="Mai")
    assert load(path, sheet="may").fingerprint == clean


def test_a_workbook_with_mixed_decimal_marks_or_damage_is_refused():
    path = workbook({"May": [HEADER, ROWS[0], [7, 1, "2,5", "mail", 1]]})
    with pytest.raises(UserError, match=r"Row 3, column 'x'"):
        load(path)
    Path(path).write_bytes(Path(path).read_bytes()[:-200])
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        load(path)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("logs.jsonl", lines(RECORDS).encode()),
        ("logs.txt", lines(RECORDS).replace("\n", "\r\n\r\n").encode()),
        ("logs.ndjson.gz", gzip.compress(lines(RECORDS).encode("utf-16"), mtime=0)),
        ("logs.json", json.dumps(RECORDS, indent=2).encode()),
        (
            "logs.jsonl",
            lines(RECORDS).replace(' "x": null,', "").replace(": 3,", ': "3",').encode(),
        ),
    ],
    ids=["plain", "blank lines", "packed", "an array", "gaps and text"],
)
def test_every_form_of_json_gives_the_same_data_set(name, content, clean):
    Path(name).write_bytes(content)
    assert load(name).fingerprint == clean


def test_nested_objects_become_columns_and_long_ids_stay_distinct():
    records = [{"id": 2**70 + i, "t": 0, "s": {"u": i, "v": 5}, "a": 0, "r": 1} for i in (0, 1)]
    Path("logs.jsonl").write_text(lines(records))
    expected = [([((i, 5), 0, 1)], ()) for i in (0, 1)]
    assert episodes_of(load("logs.jsonl", obs="s.*")) == expected
    nested = [record | {"id": place} for place, record in enumerate(records)]
    pq.write_table(pa.Table.from_pylist(nested), "logs.parquet")
    assert episodes_of(load("logs.parquet", "parquet", obs="s.*")) == expected


@pytest.mark.parametrize(
    ("last", "message"),
    [('{"id": 9, "t"', "Line 4 .* not JSON"), ("5", "Row 4 .* object"), ('{"r":1,"r":2}', "twice")],
)
def test_bad_json_is_refused(last, message):
    Path("logs.jsonl").write_text(lines(RECORDS) + last)
    with pytest.raises(UserError, match=message):
        load("logs.jsonl")


def folder(files):
    for name, content in files.items():
        (path := Path("parts", name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            pq.write_table(pa.table(content), path)
    return "parts"


def test_csv_parts_are_read_in_natural_order_with_their_columns_matched_by_name():
    files = {"p10.csv": "R;id;a;f_2;f_1\n2,5;1;go;5;2\n", "p2.csv": "id,f_1,a,r\n1,1,go,1\n"}
    path = folder(files | {"p3.csv": "id,f_1,a,r\n", "_SUCCESS": "x", "README.txt": "id,a,r\n"})
    with pytest.raises(UserError, match=r"README\.txt.*--files='\*\.csv\*'"):
        load(path, step=None, obs="f_1")
    with pytest.raises(UserError, match=r"p2\.csv has no column 'f_2'"):
        load(path, step=None, obs="f_*", files="*.csv")
    data = load(path, step=None, obs="f_1", files="*.csv")
    assert episodes_of(data) == [([((1,), "go", 1), ((2,), "go", 2.5)], ())]


def test_no_file_is_left_out_for_its_name():
    names = ("desktop", "schema", "success", "mobile")
    files = {f"{name}.csv": f"id,t,x,a,r\n{name},0,1,{name},1\n" for name in names}
    assert set(load(folder(files)).spec.action_labels) == set(names)


def test_parquet_parts_may_differ_in_type_and_have_partition_folders(clean):
    files = {
        "id=7/t=0/part.parquet": {"x": [1.125], "a": ["call"], "r": [1]},
        "id=7/t=1/part.parquet": {"x": [None], "a": pa.array(["mail"], "large_string"), "r": [2.5]},
        "id=8/t=0/000000_0": {"x": ["3"], "a": pa.array(["call"]).dictionary_encode(), "r": [0]},
    }
    assert load(folder(files), files="*").fingerprint == clean


PART = "id,t,x,a,r\n1,0,1,go,1\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.csv": "id,t,x,a,r\n2,0,1,go,1\n2,1,1,go,oops\n"}, "Row 3 of b.csv, column 'r'"),
        ({"b.csv": PART + "2,0\n"}, "b.csv: Row 3 has 2 cells"),
        ({"legend.csv": "column,meaning\nx,age\n"}, "legend.csv has no column"),
        ({"a.parquet": {"x": [1]}}, "several kinds"),
        ({"_delta_log/0.json": "{}"}, "Delta"),
        ({"metadata/v1.metadata.json": "{}"}, "Iceberg"),
    ],
)
def test_bad_folders_are_refused(files, message):
    with pytest.raises(UserError, match=message):
        load(folder({"a.csv": PART} | files))


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16), pa.binary()], ids=str)
def test_ids_may_be_uuids_or_bytes(kind, clean):
    ids = pa.array([uuid.UUID(int=2**127 + row[0]).bytes for row in ROWS], pa.binary(16))
    table = pa.Table.from_pylist(RECORDS).set_column(0, "id", ids.cast(kind))
    pq.write_table(table, "logs.parquet")
    assert load("logs.parquet").fingerprint == clean


def read_new_rows(path, *columns):
    spec = Spec(fields=(), columns=columns, action_sizes=(2,))
    with contextlib.closing(NewRows(path, FileOptions(), spec)) as rows:
        return rows.observations(), dict(rows.other_columns())


def test_new_rows_may_spell_a_flag_as_yes_or_no():
    Path("today.csv").write_text("id,vip\n1,yes\n2,No\n3,1\n4,0\n5,F\n")
    obs, _ = read_new_rows("today.csv", Column(name="vip", filler=0.5))
    assert obs[:, 0].tolist() == [1, 0, 1, 0, 0]


def test_new_rows_are_read_as_the_importer_reads_them():
    text = "Today\n\nWho;X;city\n007;1,5;Köln\n;;\nWho;X;city\n008;NA;Bonn\n"
    Path("today.csv").write_bytes(text.encode("cp1252"))
    x, city = Column(name="x"), Column(name="city", labels=("Bonn", "Köln"))
    obs, others = read_new_rows("today.csv", x, city)
    np.testing.assert_equal(obs, [[1.5, 1], [np.nan, 0]])
    assert others == {"Who": ["007", "008"]}
    Path("today.jsonl").write_text(lines([{"x": 1, "ok": ["a", "b"]}]))
    obs, others = read_new_rows("today.jsonl", x)
    assert (obs.tolist(), others) == ([[1]], {"ok": [["a", "b"]]})
    with pytest.raises(UserError, match=r"Cannot read absent\.csv"):
        read_new_rows("absent.csv", x)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("logs.npz", {"obs": "x"}),
        ("logs.csv", ROLES | {"pictures": True}),
        ("logs.csv", ROLES | {"sheet": "May"}),
        ("run", {"last_row": "step"}),
    ],
)
def test_a_flag_for_another_kind_of_source_is_refused(source, options):
    Path("logs.csv").write_text(PART)
    Path("logs.npz").touch()
    Path("run/checkpoints").mkdir(parents=True)
    with pytest.raises(UserError, match=f"--{list(options)[-1]} is for"):
        bellmax.import_data(source, out="data", **options)


_DIED, _CUT = np.array([0, 1, 0, 0, 0, 1], bool), np.array([0, 0, 0, 1, 0, 0], bool)
_STEPS = {"observations": np.arange(6.0), "actions": np.arange(6) % 2, "rewards": np.ones(6)}


@pytest.mark.parametrize(
    "ends",
    [
        {"terminateds": _DIED, "truncateds": _CUT},
        {"terminals": _DIED, "episode_terminals": _DIED | _CUT},
        {"dones": _DIED | _CUT, "timeouts": _CUT},
        {"dones": _DIED | _CUT, "terminated": _DIED},
        {"dones": _DIED, "truncations": _CUT},
    ],
    ids=" and ".join,
)
def test_other_libraries_end_flags_tell_terminations_from_time_limits(ends):
    data = bellmax.import_data(_STEPS | ends, last_row="state", out="data")
    assert sorted(data.episodes.index["terminated"].tolist()) == [False, True, True]


def test_end_flags_that_cannot_be_read_are_refused():
    with pytest.raises(bellmax.UserError, match="from episode_starts"):
        bellmax.import_data(_STEPS | {"episode_starts": np.roll(_DIED, 1)}, out="data")
