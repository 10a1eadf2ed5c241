"""Flagfiles as people write them, and as a run writes its own."""

import json
import random
from pathlib import Path

import pytest

import bellmax
from bellmax.launch.flagfiles import expand_flagfiles
from bellmax.launch.flags import CommandLine
from bellmax.launch.options import option
from bellmax.storage.folder import RunFolder
from tests.helpers import ROOT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_flagfile_may_have_comments_quotes_includes_and_any_usual_encoding(encoding):
    Path("inner").write_text("--seed=1", encoding=encoding)
    lines = [
        "# Caf\xe9",
        "",
        "  --agent = dqn  # the baseline",
        "--steps 1e3 \\",
        '--out="my runs/#1"',
        '--env_args={"a": "b #c"}',
        "--noprogress # quiet",
        "--flagfile=inner",
    ]
    Path("outer").write_bytes("\r\n".join(lines).encode(encoding))
    assert expand_flagfiles(["--flagfile=outer", "--last"]) == [
        "--agent=dqn",
        "--steps=1e3",
        "--out=my runs/#1",
        '--env_args={"a": "b #c"}',
        "--noprogress",
        "--seed=1",
        "--last",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps=5", "Line 1"),
        ("\n--a=1 --b=2", "Line 2"),
        ("--a --b", "Line 1"),
        ("--flagfile=bad", "includes itself"),
    ],
)
def test_malformed_flagfile_is_refused(text, message):
    Path("bad").write_text(text)
    with pytest.raises(bellmax.UserError, match=message):
        expand_flagfiles(["--flagfile=bad"])


def test_included_file_is_looked_for_beside_its_includer_first():
    Path("flags").mkdir()
    Path("flags/outer").write_text("--flagfile=near\n--flagfile=far")
    Path("flags/near").write_text("--a=1")
    Path("near").write_text("--a=2")
    Path("far").write_text("\u2013b=3", encoding="utf-8-sig")
    assert expand_flagfiles(["--flagfile", "flags/outer"]) == ["--a=1", "--b=3"]


@pytest.mark.parametrize(
    ("size", "flag"), [("none", "--agent.memory=none"), ("4", "--agent.memory.size=4")]
)
def test_flagfile_of_an_earlier_release_gets_the_new_name_of_memory_size(cli, size, flag):
    method = ROOT / f"tests/data/recurrent-sweep-format-1/recurrent_ppo-memory_size={size}"
    status, out, _ = cli("train", f"--flagfile={method}/CartPole-v1/seed-0/flags.txt", "--help")
    assert status == 0 and f"  {flag}\n" in out
    assert read("--agent=mine:Agent\n--agent.memory_size=9")[1] == "--agent.memory_size=9"


def read(content):
    Path("flags").write_bytes(content if isinstance(content, bytes) else content.encode())
    return expand_flagfiles(["--flagfile=flags"])


@pytest.mark.parametrize(
    ("line", "value"),
    [
        (r'--out="C:\new\table"', r"C:\new\table"),
        (r'--out="\\server\runs\"', "\\\\server\\runs\\"),
        ('--out="say "hi""  # why', 'say "hi"'),
        ("--out=\u201cmy runs\u201d", "my runs"),
        ("--out=runs#2 # why", "runs#2"),
        ("--out=", ""),
        (r'--out:="a\nb \"c\" #" # why', 'a\nb "c" #'),
    ],
)
def test_only_a_json_string_has_escapes(line, value):
    assert read(line) == [f"--out={value}"]


@pytest.mark.parametrize(
    ("content", "message"), [(r'--out:="C:\data"', "Line 1"), (b"\x89PNG\0\0\0\1", "is not text")]
)
def test_a_bad_escape_and_a_binary_file_are_refused(content, message):
    with pytest.raises(bellmax.UserError, match=message):
        read(content)


@pytest.mark.parametrize(("value", "encoding"), [("São", "cp1252"), ("новые данные", "cp1251")])
def test_a_guessed_encoding_is_named_where_a_value_depends_on_it(value, encoding, caplog):
    assert read(f"# {value}\n--seed=1".encode(encoding)) == ["--seed=1"]
    assert not caplog.text
    assert read(f"--out={value}".encode(encoding)) == [f"--out={value}"]
    assert f"read as {encoding}" in caplog.text


def written(settings):
    RunFolder(".").write_config({"settings": settings})
    return Path("flags.txt").read_text(encoding="utf-8").splitlines()[1:]


def test_a_run_quotes_only_the_values_that_need_it():
    settings = {"a": "C:\\my runs", "b": {"c": 1}, "d": "data/batch #2", "e": "x\ny", "f": [1, 2]}
    assert written(settings) == [
        "--a=C:\\my runs",
        '--b={"c": 1}',
        '--d="data/batch #2"',
        '--e:="x\\ny"',
        "--f=1,2",
    ]


PIECES = [
    *"#\"'\u201c\u201d\u2018\u2019 \\\n\r\t{}=:-a\xe9\u6771\U0001f600\xa0\x85\u2028\x1a\ufeff\0"
]
PIECES += ["", " #", " --x", "--", "//", "} #", "\\n", "--flagfile=a", '{"a": "b #c"}']


def test_every_value_survives_a_runs_flagfile():
    rng = random.Random(0)
    texts = PIECES + ["".join(rng.choices(PIECES, k=rng.randint(2, 6))) for _ in range(20_000)]
    values = texts + [{text: [text]} for text in texts[:2_000]]
    written({f"v{place}": value for place, value in enumerate(values)})
    found = expand_flagfiles(["--flagfile=flags.txt"])
    for place, (value, flag) in enumerate(zip(values, found, strict=True)):
        name, _, text = flag.partition("=")
        assert (name, text if isinstance(value, str) else json.loads(text)) == (
            f"--v{place}",
            value,
        )


def test_flagfile_values_reach_the_command():
    settings = {f"v{place}": piece for place, piece in enumerate(PIECES)}
    written(settings)
    line = CommandLine(["--flagfile=flags.txt"], "Usage")
    line.define([option(name, None, "A value.") for name in settings])
    assert line.given == settings
