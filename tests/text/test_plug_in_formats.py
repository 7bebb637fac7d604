import gzip
from importlib import metadata
from pathlib import Path

import pytest

from tallylm.text.formats import sources

from support import rows, write

MODULE = """
class Notes:
    start = r"## \\d"

    def parse(self, record):
        title, _, body = record.partition("\\n")
        if not title.startswith("## "):
            raise ValueError("no title")
        return {"number": int(title[3:]), "text": body.strip()}
"""
NOTES = "".join(f"## {n}\nthe value of é\n## no start\n\n" for n in range(9)) + "## 9\nzxq"
FORMAT = "--format", "notes_format:Notes"


@pytest.fixture(autouse=True, params=[7, 61, 1 << 19])
def module(here, monkeypatch, request):
    monkeypatch.setattr(sources, "CHUNK_BYTES", request.param)
    write("notes_format.py", MODULE)


def test_records_are_scored_with_their_fields(cli, ram_file):
    (
        write("a.notes", NOTES),
        write("b.notes.gz", gzip.compress(f"\ufeff\n{NOTES}".replace("\n", "\r\n").encode())),
    )
    scored = rows(cli("score", ram_file, "a.notes", *FORMAT))
    assert [row["number"] for row in scored] == list(range(10))
    assert [row["text"] for row in scored[-2:]] == ["the value of é\n## no start", "zxq"]
    assert rows(cli("score", ram_file, "b.notes.gz", *FORMAT)) == scored
    cli("score", ram_file, "a.notes", *FORMAT, "-o", "out/")
    assert rows(Path("out/a.notes.jsonl").read_text()) == scored


def test_filter_copies_records_and_sets_bad_ones_aside(cli, ram_file):
    write("a.notes", f"stray\n{NOTES}\n## 1x\nbad\n")
    command = "filter", ram_file, "a.notes", *FORMAT, "--keep", 0.9, "-o", "b.notes"
    assert "a.notes, line 1: no title" in cli.refuses(*command)
    cli(*command, "--rejects", "bad.jsonl")
    assert Path("b.notes").read_text() == NOTES.removesuffix("## 9\nzxq")
    assert [row["line"] for row in rows(Path("bad.jsonl").read_text())] == [1, 40]


def test_an_entry_point_claims_its_suffix(cli, ram_file, monkeypatch, here, request):
    point = metadata.EntryPoint("notes", "notes_format:Notes", "tallylm.formats")
    monkeypatch.setattr(metadata, "entry_points", lambda group: [point] * (group == point.group))
    monkeypatch.syspath_prepend(here)
    sources._installed_formats.cache_clear()
    request.addfinalizer(sources._installed_formats.cache_clear)
    assert len(rows(cli("score", ram_file, write("a.NOTES", NOTES)))) == 10
    assert "notes or module:Class" in cli.refuses("score", ram_file, "a.NOTES", "--format", "x")


@pytest.mark.parametrize("start", [r'r"## \d$"', r'r"(?i)## \d$"', r're.compile(r"## \d$")'])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_start_sees_lines_without_their_ends(cli, ram_file, start, newline):
    name = f"anchored{len(start)}"
    write(f"{name}.py", "import re" + MODULE.replace(r'r"## \d"', start))
    write("a.notes", NOTES.replace("\n", newline).encode())
    scored = rows(cli("score", ram_file, "a.notes", "--format", f"{name}:Notes"))
    assert [row["number"] for row in scored] == list(range(10))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("unclosed", r"## \d", "(", "start is not a regular expression"),
        ("silent", "return {", "{", "parse must return a dictionary"),
    ],
)
def test_a_faulty_format_is_named(cli, ram_file, name, old, new, message):
    write(f"{name}.py", MODULE.replace(old, new))
    write("a.notes", NOTES)
    assert message in cli.refuses("score", ram_file, "a.notes", "--format", f"{name}:Notes")
