"""Tables as people save them, against the plain lists that they were written from."""

import csv
import datetime
import gzip
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bellmax
from bellmax import UserError
from bellmax.hardware import memory
from tests.helpers import episodes_of

ROLES = {"episode": "id", "step": "t", "obs": "x", "action": "a", "reward": "r"}
HEADER = ["id", "t", "f_1", "f_2", "city", "vip", "a", "r", "done"]
FULL = ROLES | {"obs": "f_*,city,vip", "terminated": "done", "last_row": "step"}
DROPS = {"missing_reward": "drop", "missing_action": "drop", "missing_id": "drop"}
CITIES = ["NA", "Zürich", "a;b", "c,d", 'say "hi"', "two\nlines", "null"]
TIME_FORMS = ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S+02:00", "%d.%m.%Y %H:%M", "%Y/%m/%d %I:%M %p"]

quarters = st.integers(-20_000, 20_000).map(lambda n: n / 4)
steps = st.tuples(
    quarters,
    st.none() | quarters,
    st.sampled_from(CITIES),
    st.booleans(),
    st.sampled_from(["NA", "go", "stop"]),
    quarters,
)
logs = st.lists(
    st.tuples(st.lists(steps, min_size=2, max_size=4), st.booleans()), min_size=1, max_size=4
)
styles = st.fixed_dictionaries(
    {
        "marks": st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|.", ",,"]),
        "grouped": st.booleans(),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
        "title": st.sampled_from(["", "Export of May\n", "sep=;\n\nLogs, all; r\n,,,\n"]),
        "header": st.sampled_from([str, str.upper, " {} ".format]),
        "flags": st.sampled_from([("0", "1"), ("FALSE", "TRUE"), ("false", "True")]),
        "missing": st.sampled_from(["", "NA", "NaN", "null", " "]),
        "time": st.sampled_from([None, *TIME_FORMS]),
        "newline": st.sampled_from(["\n", "\r\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "blanks": st.integers(0, 3),
        "random": st.randoms(),
    }
)


def rows_of(episodes):
    """One episode pins the labels and the kinds of the columns."""
    episodes = [*episodes, ([(0.5, 1.5, city, False, "go", 0.5) for city in CITIES], True)]
    return [
        [f"e{number}", time, *step, ended and time == len(steps) - 1]
        for number, (steps, ended) in enumerate(episodes)
        for time, step in enumerate(steps)
    ]


def save(rows, style):
    (delimiter, mark), random = style["marks"], style["random"]

    def spell(name, value):
        if value is None:
            return style["missing"]
        if isinstance(value, bool):
            return style["flags"][value]
        if isinstance(value, float):
            text = f"{value:,}" if style["grouped"] else str(value)
            return text.translate(str.maketrans(".,", ",.")) if mark == "," else text
        if name == "t" and style["time"]:
            moment = datetime.datetime(2023, 12, 31, 11) + datetime.timedelta(hours=7 * value)
            return moment.strftime(style["time"])
        return str(7 * value - 5 if name == "t" else value)

    columns = random.sample(range(len(HEADER)), len(HEADER))
    lines = [[spell(HEADER[i], row[i]) for i in columns] for row in rows]
    lines += [[], [""] * len(HEADER), [" "]][: style["blanks"]]
    random.shuffle(lines)
    text = io.StringIO()
    options = {
        "delimiter": delimiter,
        "lineterminator": style["newline"],
        "quoting": style["quoting"],
    }
    csv.writer(text, **options).writerows([[style["header"](HEADER[i]) for i in columns], *lines])
    return (style["title"] + text.getvalue()).encode(style["encoding"])


@pytest.mark.slow
@given(logs, styles)
def test_any_spelling_gives_the_data_set_of_the_clean_table(episodes, style):
    rows = rows_of(episodes)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "logs.csv")).write_bytes(save(rows, style))
        messy = bellmax.import_data(path, out=f"{folder}/messy", **FULL)
        columns = dict(zip(HEADER, zip(*rows, strict=True), strict=True))
        clean = bellmax.import_data(columns, out=f"{folder}/clean", **FULL)
        assert (messy.fingerprint, messy.spec.fields) == (clean.fingerprint, clean.spec.fields)
    origin = messy.origin
    assert (origin["rows_used"], origin["rows_dropped"]) == (len(rows), style["blanks"])
    assert origin["rows_read"] == len(rows) + style["blanks"]


@pytest.mark.slow
@given(
    st.lists(
        st.lists(
            st.tuples(st.sampled_from([0, 2, 3, None]), st.booleans()), min_size=1, max_size=5
        ),
        max_size=4,
    ),
    st.randoms(),
    st.sampled_from(["step", "state"]),
)
def test_episodes_equal_those_of_a_list_model(episodes, random, last_row):
    """An action of None stands for a row without a reward."""
    episodes, rows, expected = [*episodes, [(0, True)]], [], []
    for number, episode in enumerate(episodes):
        running = []
        for time, (action, done) in enumerate(episode):
            x = 10.0 * number + time
            rows.append([number, time, x, action or 0, None if action is None else -x, done])
            is_open = time == len(episode) - 1 and not done
            if is_open and action is not None and last_row == "step":
                running.append(((x,), action, -x))
            if action is None or is_open:
                expected.append((running, (x,)))
                running = []
            else:
                running.append(((x,), action, -x))
                if done:
                    expected.append((running, ()))
                    running = []
    random.shuffle(rows)
    table = pd.DataFrame(rows, columns=["id", "t", "x", "a", "r", "done"])
    with tempfile.TemporaryDirectory() as folder:
        data = bellmax.import_data(
            table, out=f"{folder}/data", terminated="done", last_row=last_row, **ROLES | DROPS
        )
        assert episodes_of(data) == sorted(item for item in expected if item[0])
    assert data.origin["rows_used"] + sum(data.origin["dropped"].values()) == len(rows)


def load(text, out="data", **changes):
    Path("logs.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return bellmax.import_data("logs.csv", out=out, **ROLES | changes)


def test_with_no_end_column_the_last_row_ends_the_episode():
    data = load("id,t,x,a,r\n1,10,2,up,5\n1,9,1,down,4\n")
    assert episodes_of(data) == [([((1,), "down", 4), ((2,), "up", 5)], ())]
    assert any("last row ends it" in note for note in data.origin["notes"])


def test_without_episode_ids_each_row_is_an_episode_in_any_order():
    first = load("x,a,r\n1,0,1\n2,3,0\n1,0,1\n", episode=None, step=None)
    assert episodes_of(first) == [([((1,), 0, 1)], ())] * 2 + [([((2,), 3, 0)], ())]
    second = load("x,a,r\n2,3.0,0\n1,0,1\n1,0,1\n", "other", episode=None, step=None)
    third = load("x,a,r\n2,3,0\n2,3,0\n1,0,1\n", "third", episode=None, step=None)
    assert first.fingerprint == second.fingerprint != third.fingerprint


def test_next_observations_keep_an_unfinished_episodes_last_step_and_show_gaps():
    text = "id,t,x,x2,a,r,d\n1,0,1,2,0,1,0\n1,1,2,3,0,2,0\n1,5,7,8,0,3,0\n"
    with pytest.raises(UserError, match=r"row 3, have a next observation.*--gaps=split"):
        load(text, next_obs="x2", terminated="d")
    assert episodes_of(load(text, next_obs="x2", terminated="d", gaps="split")) == [
        ([((1,), 0, 1), ((2,), 0, 2)], (3,)),
        ([((7,), 0, 3)], (8,)),
    ]


def test_a_last_row_without_an_action_is_the_terminal_state():
    assert episodes_of(load("id,t,x,a,r\n1,0,1,up,4\n1,1,2,,\n")) == [([((1,), "up", 4)], ())]


def test_labels_that_look_alike_are_pointed_out():
    data = load("id,t,x,a,r\n1,0,1,go,1\n1,1,2,GO,1\n")
    assert any("'GO' and 'go'" in note for note in data.origin["warnings"])


@pytest.mark.parametrize(
    "texts",
    [["N", "F"], ["no", "yes"], ["10", "20", "none"], ["1.1", "1.10"], ["-", "?"], ["(1)", "-1"]],
)
def test_a_label_is_its_text(texts):
    rows = "".join(f"{i},0,{text},{text},1\n" for i, text in enumerate(texts))
    has_digits = any(map(str.isdigit, "".join(texts)))
    data = load("id,t,x,a,r\n" + rows, categorical="x" if has_digits else None)
    assert data.spec.action_labels == data.spec.columns[0].labels == tuple(sorted(texts))
    assert [data.spec.pack({"x": text})[0] for text in sorted(texts)] == list(range(len(texts)))


def test_yes_and_no_are_read_where_a_flag_or_a_number_is_required():
    data = load("id,t,x,a,r,d\n1,0,1,go,no,No\n1,1,2,go,yes,Yes\n", terminated="d")
    assert episodes_of(data) == [([((1,), "go", 0), ((2,), "go", 1)], ())]


@pytest.mark.parametrize("mark", ".,")
def test_a_spreadsheets_negative_numbers_and_errors_are_read(mark):
    cells = [text.replace(".", mark) for text in ("(3.62)", "3.5-", "#DIV/0!", "1.25")]
    rows = "".join(f"1;{t};{cell};0;{cell}\n" for t, cell in enumerate(cells))
    arrays = load("id;t;x;a;r\n" + rows, missing_reward="zero").episodes.arrays
    np.testing.assert_allclose(arrays["obs"][:, 0], [-3.62, -3.5, np.nan, 1.25])
    np.testing.assert_allclose(arrays["reward"], [-3.62, -3.5, 0, 1.25])


def test_empty_rewards_must_be_explained():
    text = "id,t,x,a,r\n" + "".join(f"{i},0,1,0,{'' if i % 2 else 8}\n" for i in range(200))
    with pytest.raises(UserError, match=r"such as row 3, have no reward.*--missing_reward"):
        load(text)
    zero, drop = (bellmax.inspect_data(load(text, x, missing_reward=x)) for x in ("zero", "drop"))
    assert (zero["mean_return"], drop["mean_return"]) == (4, 8)
    assert drop["warnings"][0].startswith("50% of the rows")


def test_an_outlier_gets_a_warning():
    text = "".join(f"{i},0,{-999999 if i == 7 else i},0,1\n" for i in range(200))
    found = bellmax.inspect_data(load("id,t,x,a,r\n" + text))
    assert "-999999 in row 9" in found["warnings"][0]
    assert found["columns"] == [
        {"name": "x", "missing": 0, "categories": 0, "min": -999999, "max": 199}
    ]


def test_every_dropped_row_has_its_reason():
    text = "id,t,x,a,r,d\n1,0,1,0,1,1\n1,0,1,0,1,1\n\nid,t,x,a,r,d\n,0,1,0,1,1\n2,,1,0,1,1\n"
    text += "3,0,1,,1,1\n4,0,1,0,NA,1\n5,0,1,0,1,0\nEnd\n"
    origin = load(text, terminated="d", last_row="state", duplicates="drop", **DROPS).origin
    assert (origin["rows_read"], origin["rows_used"]) == (10, 1)
    assert list(origin["dropped"].values()) == [1] * 9


def test_the_files_other_columns_settle_a_thousands_mark():
    assert episodes_of(load("id;t;x;a;r\n1;0;1.500;0;2,5\n")) == [([((1500,), 0, 2.5)], ())]
    assert episodes_of(load("id;t;x;a;r\n1;0;1,500;0;2\n", "b", decimal="comma"))[0][0][0][0] == (
        1.5,
    )


def test_parquet_frames_and_compressed_files_agree():
    times = pd.to_datetime(["2024-01-02", "2024-01-01", "2024-01-01"])
    frame = pd.DataFrame(
        {"id": [1, 1, 2], "t": times, "x": [0.1, None, 3], "r": [True, False, True]}
    )
    frame["a"] = pd.Categorical(["NA", "b", "NA"])
    frame.to_parquet("logs.parquet")
    Path("logs.tsv.gz").write_bytes(gzip.compress(frame.to_csv(sep="\t").encode()))
    sources = (frame, "logs.parquet", "logs.tsv.gz")
    found = [bellmax.import_data(x, out=str(i), **ROLES) for i, x in enumerate(sources)]
    assert len({data.fingerprint for data in found}) == 1
    assert found[0].spec.action_labels == ("NA", "b")


GOOD = "id,t,x,a,r\n1,0,1,0,1\n1,1,2,1,0\n"


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (
            "Title\n\n" + GOOD + "\nnote\n1,2,oops,0,1",
            {},
            "Row 8, column 'x': 'oops' is not a number",
        ),
        (GOOD + "1,2,3,0,inf", {}, "Row 4, column 'r': 'inf' is infinite"),
        ("id,t,x,a,r\n1,0,5%,0,1", {}, "Row 2, column 'x': '5%' is not a number"),
        ("id,t,x,a,r\n1,0,5,0,good", {}, "Row 2, column 'r': 'good' is not a number"),
        ("id;t;x;a;r\n1;0;1,500;0;1", {}, "Row 2, column 'x'.*--decimal"),
        (GOOD + "1,1,9,0,1", {}, "Row 4, column 't': '1' is also the step of row 3"),
        (GOOD + "1,1,2,1,0", {}, "such as row 4, repeat.*--duplicates=drop"),
        (GOOD + "1,,2,1,0", {}, "Row 4, column 't'.*--missing_id=drop"),
        (GOOD + "2,0,2,NA,0", {}, "such as row 4, have no action.*--missing_action"),
        ("id,t,x,a,r\n1,0,1,0,N\n1,1,1,0,F", {}, "column 'r'.*is not a number"),
        (GOOD + "1,2,3,5,0,1", {}, "Row 4 has 6 cells"),
        (GOOD + "1,2,3", {}, "Row 4 has 3 cells.*'a'"),
        ("id,t,x,a,r\n1,01/02/2024,1,0,1\n1,02/01/2024,1,0,1", {}, "--date_format=.%d/%m/%Y. or"),
        ("id,t,x,a,r\n1,2024-01-01,1,0,1\n1,soon,1,0,1", {}, "Row 3, column 't': 'soon'"),
        (GOOD, {"terminated": "x", "obs": "t"}, "Row 3, column 'x': '2' is neither true nor false"),
        (GOOD, {"propensity": "t"}, "Row 2, column 't': '0' is not a probability"),
        (GOOD, {"episode": None, "terminated": "r"}, "Row 3.*--episode or --next_obs"),
        (GOOD, {"reward": "rr"}, "no column 'rr' for --reward. Did you mean r?"),
        (GOOD, {"obs": "f_*"}, "no column 'f_\\*' for --obs"),
        (GOOD, {"obs": "x,r"}, "--obs holds the reward"),
        (GOOD, {"obs": None}, "needs --obs. The columns are 'id'"),
        (GOOD, {"actoin": "a"}, "Did you mean --action?"),
        ("id,t,x,X,a,r\n1,0,1,1,0,1", {}, "2 columns are named"),
        ("id,t,x,a,r\n", {}, "a header and no rows"),
        ("id,t,x,a,r", {}, "a header and no rows"),
        ("", {}, "is empty"),
        (b"PK\x03\x04", {}, "Save it as CSV"),
        (GOOD.encode() + "1,2,3,é,1\n".encode() + b"1,3,3,\xe9,1", {}, "--encoding"),
        (GOOD + "".join(f"2,{i},1,{i}.5,1\n" for i in range(99)), {}, "continuous"),
        (
            "id,t,x,a,r\n" + "".join(f"1,{i},u{i},0,1\n" for i in range(20_001)),
            {},
            "more than 20,000",
        ),
    ],
    ids=lambda value: value[-25:] if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_with_its_row_and_leaves_no_files(text, changes, message):
    with pytest.raises(UserError, match=message):
        load(text, "new/data", **changes)
    assert [path.name for path in Path().iterdir()] == ["logs.csv"]


def test_a_table_too_large_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 100)
    with pytest.raises(UserError, match="GB of memory"):
        load(GOOD)


def test_thousands_of_categories_and_long_ids_keep_their_labels():
    ids = [10**18 + i for i in range(5_000)]
    data = load("id,t,x,a,r\n" + "".join(f"{i},0,{i},0,1\n" for i in ids), categorical="x")
    assert data.spec.columns[0].labels == tuple(ids)
    assert np.array_equal(data.spec.pack({" X": ids[77]}), [77])


def test_nothing_is_overwritten_but_the_same_import_may_be_repeated():
    first = load(GOOD)
    assert load(GOOD).fingerprint == first.fingerprint
    with pytest.raises(UserError, match="already holds something else"):
        load(GOOD + "2,0,1,0,1")
    assert bellmax.Dataset("data").fingerprint == first.fingerprint
