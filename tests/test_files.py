"""Text is read as it was written, or refused with the way out."""

import io

import pytest

from minicpm_edge import InputError, read_documents
from minicpm_edge.files.text import MAX_TEXT_BYTES, decode, read_lines, read_text

LOG = "\x1b[31mERROR\x1b[0m\x0f disk full\n" * 5
AS_WRITTEN = [
    ("gbk", "今天下午三点在会议室开会，请大家准时参加，并带上上个月的工作报告。\n"),
    ("big5", "今天下午三點在會議室開會，請大家準時參加，並帶上上個月的工作報告。\n"),
    ("shift_jis", "今日の午後三時に会議室で打ち合わせがあります。資料を持ってきてください。\n"),
    ("cp1252", "Le café coûte 3 € – c’est très cher pour un élève, n’est-ce pas ?\n"),
    ("utf-16-le", "会议纪要\n时间：2024年3月5日\n地点：一号会议室\n我们讨论了下一步的计划，并决定最近开始实施。\n"),
    ("utf-8", LOG),
    ("utf-8", "GIF89a is a format. Café.\n"),
    ("utf-8", "MZ é\n"),
    ("utf-8", "é" + LOG),
    ("utf-8", "plain words, +and- ~{more~}\n" * 9),
    ("utf-8", "1 +AGE- 2 +AOk-\n"),
    ("utf-8", "plain words\n" * 30000 + "café \ufffd\n"),
]


class Trickle(io.RawIOBase):
    """A pipe that gives one byte at a time, after a first pair."""

    def __init__(self, data):
        self._pieces = iter([data[:2], *(data[at : at + 1] for at in range(2, len(data)))])

    def readable(self):
        return True

    def readinto(self, buffer):
        piece = next(self._pieces, b"")
        buffer[: len(piece)] = piece
        return len(piece)


def lines_of(data, encoding=None, source=Trickle):
    return list(read_lines(io.BufferedReader(source(data)), "the pipe", encoding))


@pytest.mark.parametrize(("encoding", "text"), AS_WRITTEN, ids=lambda value: repr(value[:9]))
def test_a_whole_file_is_detected_and_a_stream_takes_a_named_encoding(encoding, text):
    data = text.encode(encoding)
    assert (decode(data, "f"), lines_of(data, encoding, io.BytesIO)) == (text, text.split("\n")[:-1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_and_line_ends(tmp_path, encoding, newline):
    (tmp_path / "f").write_text("café 茶\nsecond line\n", encoding=encoding, newline=newline)
    assert read_text(tmp_path / "f") == "café 茶\nsecond line\n"
    named = None if encoding in ("utf-8", "utf-8-sig", "utf-16") else encoding
    assert lines_of((tmp_path / "f").read_bytes(), named) == ["café 茶", "second line"]


@pytest.mark.parametrize(
    "data",
    [
        "Résumé\n".encode() * 30 + b"\xff",
        "今天下午三点开会\n".encode() * 9 + b"\xff",
        "It costs £5".encode("cp1252"),
        b"\x89PNG\r\n\0\0\0\rIHDR",
        bytes(range(1, 256)) * 9,
    ],
    ids=["stray", "stray in Chinese", "few words", "picture", "binary"],
)
def test_a_doubtful_file_is_refused_with_the_flag(tmp_path, data):
    (tmp_path / "notes").write_bytes(data)
    with pytest.raises(InputError, match=r"notes .*`encoding`"):
        read_documents(tmp_path / "notes")


def test_a_named_encoding_is_held_to():
    assert decode(b"\xa35", "f", "cp1252") == "£5"
    with pytest.raises(InputError, match="f is not valid utf-8"):
        decode(b"\xa35", "f", "utf-8")


@pytest.mark.parametrize("bad", [b"caf\xe9", "ab".encode("utf-16-le"), b"x" * (2 * MAX_TEXT_BYTES + 9)], ids=len)
def test_a_bad_line_costs_only_itself(bad):
    first, error, last = lines_of("Résumé\n".encode() + bad + "\nZoë".encode(), source=io.BytesIO)
    assert (first, type(error), last) == ("Résumé", InputError, "Zoë")


def test_a_large_file_is_refused_by_name(tmp_path):
    (tmp_path / "notes").write_bytes(b"x" * (MAX_TEXT_BYTES + 1))
    with pytest.raises(InputError, match=r"notes .*4.0 MB"):
        read_text(tmp_path / "notes")
