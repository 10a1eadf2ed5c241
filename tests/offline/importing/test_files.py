"""Encodings and compression, against the labels that the files were written from."""

import bz2
import gzip
import lzma
import zipfile
from pathlib import Path

import pytest

import bellmax
from bellmax import UserError
from bellmax.offline.importing import text

ROLES = {"obs": "x", "action": "a", "reward": "r"}
PACKERS = {"gz": gzip.compress, "GZ": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}


def table(labels):
    return "x,a,r\n" + "".join(f"{row},{label},1\n" for row, label in enumerate(labels))


def labels_in(content, name="logs.csv", **options):
    Path(name).write_bytes(content)
    return set(bellmax.import_data(name, out="data", **ROLES | options).spec.action_labels)


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        *(("cp1252", [word, "b"]) for word in ("São Paulo", "niño", "£5", "°C", "à", "€€€€")),
        ("cp1252", ["crème brûlée", "déjà été", "coração", "Þórður"]),
        ("cp1251", ["отправить письмо", "позвонить завтра", "подождать"]),
        ("cp1251", ["да", "нет"]),
        ("cp1253", ["κλήση πελάτη", "αποστολή μηνύματος"]),
        ("cp1255", ["להתקשר ללקוח", "לשלוח מכתב"]),
        ("cp1256", ["اتصل بالعميل", "أرسل رسالة"]),
        ("cp874", ["โทรหาลูกค้า", "ส่งอีเมล"]),
        ("cp932", ["電話する", "メールを送る", "何もしない"]),
        ("gb18030", ["打电话给客户", "发送邮件", "不采取行动"]),
        ("cp949", ["고객에게 전화", "이메일 보내기"]),
        ("cp950", ["打電話給客戶", "發送郵件", "不採取行動"]),
    ],
)
def test_a_code_page_is_detected_and_reported(encoding, labels, caplog):
    assert labels_in(table(labels).encode(encoding)) == set(labels)
    assert f"read as {encoding}, which gives '{labels[0].split()[0]}" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_is_read_without_a_warning(encoding, caplog):
    labels = {"Łódź", "東京", "\U0001f600"}
    assert labels_in(table(labels).encode(encoding)) == labels
    assert "read as" not in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_many_blocks_into_the_file(encoding, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 100)
    assert labels_in(table(["go"] * 5_000 + ["niño"]).encode(encoding)) == {"go", "niño"}


def test_encodings_that_are_mixed_far_apart_are_refused(monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 100)
    with pytest.raises(UserError, match=r"one encoding.*--encoding"):
        labels_in(table(["é"] + ["go"] * 499).encode() + b"1,\xe9,1\n")


@pytest.mark.parametrize(("encoding", "label"), [("cp1250", "Łódź"), ("cp1254", "müşteri")])
def test_a_code_page_that_looks_western_can_be_named(encoding, label):
    assert labels_in(table([label, "b"]).encode(encoding), encoding=encoding) == {label, "b"}


def test_a_named_encoding_is_taken_and_checked():
    content = table(["go"] * 5_000 + ["Łódź"]).encode("cp1250")
    for encoding, message in (
        ("utf-8", "--encoding"),
        ("hex", "no encoding"),
        ("x", "no encoding"),
    ):
        with pytest.raises(UserError, match=message):
            labels_in(content, encoding=encoding)
    assert labels_in(content, encoding="cp1250") == {"go", "Łódź"}


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_read_and_broken_ones_refused(suffix):
    plain, name = table(["go", "niño"] * 500).encode("cp1252"), f"logs [1].csv.{suffix}"
    packed = PACKERS[suffix](plain)
    for broken in (packed[:-20], plain):
        with pytest.raises(UserError, match="cannot be unpacked"):
            labels_in(broken, name)
    assert labels_in(packed, name) == {"go", "niño"}


def test_a_zip_archive_is_refused():
    with zipfile.ZipFile("logs.zip", "w") as archive:
        for name in ("may.csv", "june.csv"):
            archive.writestr(name, table(["go"]))
    with pytest.raises(UserError, match="not a text table"):
        bellmax.import_data("logs.zip", out="data", **ROLES)


def test_rows_are_numbered_as_in_a_spreadsheet_below_a_title_of_two_lines():
    with pytest.raises(UserError, match="Row 5 has 4 cells"):
        labels_in(b'"Logs\nof May"\n\nx,a,r\n1,go,1\n1,go,1,1\n')


@pytest.mark.parametrize(("mark", "separator"), [(" ", None), (" ", "space"), ("~", "~")])
def test_any_character_may_be_the_separator(mark, separator):
    content = table(['"no call"', "go"]).replace(",", mark).encode()
    assert labels_in(content, separator=separator) == {"no call", "go"}


def test_cells_may_be_aligned_with_spaces():
    assert labels_in(b'  x  a          r \n  1  "no  call"  1 \n 10  go         0 \n') == {
        "no  call",
        "go",
    }


def test_a_file_without_a_header_gets_numbered_columns():
    with pytest.raises(UserError, match="--headerless"):
        labels_in(b"T,2,8\nI,5,12\n")
    roles = {"obs": "c2", "action": "c1", "reward": "c3", "headerless": True}
    assert labels_in(b"T,2,8\nI,5,12\n", **roles) == {"T", "I"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1,go,1\nx,a,r\n2,stop,0\n", "rows of data above"),
        (b"x,a,r\n1,go,1\n2;stop;0\n", "Row 3 .*Separate its cells with ','"),
        (b'x,a,r\n1,go,1\n"2,stop,0"\n', "Row 3 has 1 cells"),
    ],
)
def test_a_row_is_never_taken_for_a_title_or_a_remark(content, message):
    with pytest.raises(UserError, match=message):
        labels_in(content)


def test_the_error_for_an_unknown_separator_names_the_flag():
    with pytest.raises(UserError, match=r"one cell, 'x~a~r'.*--separator"):
        labels_in(b"x~a~r\n1~go~1\n")
