import io
import json
import sys
from pathlib import Path

import pytest

import tallylm
from tallylm.text.formats import sources
from tallylm.text.formats.readers import read_inputs
from tallylm.text.formats.records import Reading

from support import jsonl, read, rows, write

TEXT = "First line\nsecond, café\n\n \nthird ☃\n"


@pytest.fixture(params=[3, 1 << 19], autouse=True)
def chunk_size(request, monkeypatch, here):
    monkeypatch.setattr(sources, "CHUNK_BYTES", request.param)


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz", ".zst", ".zstd"])
@pytest.mark.parametrize("saved", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n")])
def test_however_a_file_is_saved_it_reads_the_same(suffix, saved):
    with sources.write_bytes(Path(f"a.txt{suffix}")) as file:
        file.write(saved.encode())
    path = Path(f"a.txt{suffix}")
    assert read(path, "file") == [TEXT]
    assert read(path) == ["First line", "second, café", "", " ", "third ☃"]
    assert read(path, "paragraph") == ["First line\nsecond, café", "third ☃"]


def test_line_numbers():
    path = write("a.txt", "\n\na\nb\n\n\nc\n\nd")
    for docs, expected in [("line", [*range(1, 10)]), ("paragraph", [3, 7, 9])]:
        assert [n for batch in read_inputs(path, Reading(docs)) for n in batch.lines] == expected


def test_only_a_newline_ends_a_line():
    assert read(write("a.txt", "a\fb\0c\u2028d\re\nf")) == ["a\fb\0c\u2028d\re", "f"]


def test_strings_and_paths_mix_in_any_iterable():
    assert read(iter(["a", write("b.txt", "b\nc"), "\ufeffd\r\ne"])) == ["a", "b", "c", "d\ne"]
    with pytest.raises(tallylm.InputError, match="not bytes"):
        read([b"a"])


def test_standard_input(monkeypatch):
    import gzip

    data = gzip.compress(jsonl([{"text": "a"}]).encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
    assert read(Path("-"), format="jsonl") == ["a"]


def test_bytes_that_are_not_utf8():
    path = write("old.txt", "one\ntwo\ncafé\n".encode("latin-1"))
    with pytest.raises(tallylm.InputError, match=r"old\.txt, line 3.*`encoding`"):
        read(path)
    assert read(path, encoding="latin-1")[2] == "café"
    assert read(write("wide.txt", TEXT.encode("utf-16")), "file", encoding="utf-16") == [TEXT]


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst", ".zstd"])
def test_a_cut_archive_is_an_error(suffix):
    with sources.write_bytes(Path(f"a{suffix}")) as file:
        file.write(TEXT.encode() * 50)
    with pytest.raises(tallylm.InputError, match=f"cannot read a{suffix}"):
        read(write(f"a{suffix}", Path(f"a{suffix}").read_bytes()[:-9]))


def test_jsonl_fields():
    content = '\ufeff{"Text": "a\\r\\nb", "m": {"body": "x"}, "n": NaN}\r\n'
    content += '\r\n{"text": "", "m": {"body": "y"}}'
    path = write("a.JSONL", content)
    assert read(path) == ["a\nb", ""]
    assert read(path, field="m.body") == ["x", "y"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('{"id": 1, "body": "a"}', "no field 'text'.*'id', 'body'"),
        ('{"id": 1, "text": 5}', "holds 5, not text.*'id'"),
        ('{"text": null}', "holds null"),
        ('{"text": ["a", "b"]}', "list of tokens"),
        ("[" * 2000, "not valid JSON"),
    ],
    ids=range(7),
)
def test_a_bad_record_is_named_or_set_aside(line, message, beam):
    path = write("a.jsonl", f'{{"text": "a"}}\n{line}\n{{"text": "b"}}\n')
    with pytest.raises(tallylm.InputError, match=rf"a\.jsonl, line 2: .*{message}"):
        beam.score_files(path, "out.jsonl")
    assert [file.name for file in Path().iterdir()] == ["a.jsonl"]
    beam.score_files(path, "out.jsonl", rejects="bad.jsonl")
    assert [row["text"] for row in rows(Path("out.jsonl").read_text())] == ["a", "b"]
    rejected = json.loads(Path("bad.jsonl").read_text())
    assert (rejected["line"], rejected["record"]) == (2, line)


def test_a_folder_of_notes(cli, ram):
    for name in ("b.md", "a/z.txt", "a/y", "c.txt"):
        write(f"notes/{name}", name)
    write("notes/.DS_Store", b"\0\0\0\1Bud1")
    write("notes/.git/config", "hidden")
    write("notes/photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)))
    write("notes/package.json", '{\n "name": "x"\n}')
    write("notes/old.tar", b"a.txt" + bytes(95) + b"text " * 500)
    write("notes/paper.pdf", "%PDF-1.4 stream")
    ram.save("notes/yesterday.tally")
    Path("notes/a/loop").symlink_to(Path("notes").absolute())
    assert read(Path("notes")) == ["a/y", "a/z.txt", "b.md", "c.txt"]
    assert read(Path("notes"), include=["*.TXT"]) == ["a/z.txt", "c.txt"]
    cli("fit", "notes", "-o", "notes/yesterday.tally", "--model", "beam")
    assert (
        "Skipped 7 in notes: 1 JSON with no text under --field (package.json); 2 hidden; "
        "1 model (yesterday.tally); 3 not text (old.tar, paper.pdf, photo.png)."
    ) in cli.err


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_text_in_another_encoding_is_not_skipped_in_silence(encoding):
    write("notes/a.txt", "fine")
    write("notes/b.txt", "café".encode(encoding))
    with pytest.raises(tallylm.InputError, match=r"b\.txt.*`encoding`"):
        read(Path("notes"))


def test_a_name_decides_compression_and_json_is_json_lines():
    assert read(write("a.txt", "BZh is a word")) == ["BZh is a word"]
    assert read(write("c4.json", jsonl([{"text": "a"}]))) == ["a"]


def test_old_line_ends_and_utf16_with_no_mark(monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_BYTES", 40)
    assert read(write("mac.txt", "one\rtwo\r" * 20)) == ["one", "two"] * 20
    with pytest.raises(tallylm.InputError, match="`encoding`"):
        read(write("wide.txt", "some plain text".encode("utf-16-le")))


def test_a_file_name_passed_as_a_string_is_pointed_out():
    with pytest.warns(UserWarning, match="pass a Path"):
        assert read(str(write("a.txt", "text"))) == ["a.txt"]
