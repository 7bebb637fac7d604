"""A folder's finished files are skipped, and nothing else is."""

import errno
import os
from pathlib import Path

import pytest

import tallylm
from tallylm._io.files import replacing
from tallylm.corpus import score as scoring

from support import jsonl, rows, sentences, write


@pytest.fixture
def scored(monkeypatch):
    """Run a job, and return the names of the files that it scored."""
    for number in range(3):
        write(f"in/{number}.jsonl", jsonl({"text": s, "b": "b"} for s in sentences(4, number)))
    names, score = [], scoring._write
    monkeypatch.setattr(scoring, "_write", lambda *a: (names.append(a[1].path.stem), score(*a)))

    def run(model, **options):
        names.clear()
        model.score_files("in", "out/", **options)
        return "".join(names)

    return run


def test_only_what_changed_is_scored_again(kn, scored):
    assert (scored(kn), scored(kn, threads=1)) == ("012", "")
    whole = Path("out/1.jsonl").read_bytes()
    os.utime("in/0.jsonl"), os.utime("out/0.jsonl", (1, 1))
    write("out/1.jsonl", whole[: whole.index(b"\n") + 1])
    write("in/2.jsonl", Path("in/2.jsonl").read_bytes().replace(b"w1", b"w2"))
    assert scored(kn) == "12"
    assert Path("out/1.jsonl").read_bytes() == whole
    Path("out/0.jsonl").unlink(), write("out/.2.jsonl.done", '{"from')
    assert scored(kn) == "02"


def test_another_model_or_option_is_never_taken_for_finished(kn, scored, hf):
    others = [tallylm.fit(text, "kn") for text in ("a b", "a c")]
    for model in (kn, *others, tallylm.load(hf), kn):
        assert (scored(model), scored(model)) == ("012", "")
    for options in ({"prefix": "x_"}, {"field": "b"}, {"recency": True}, {"encoding": "latin-1"}):
        assert (scored(kn, **options), scored(kn)) == ("012", "012")


def test_new_weights_under_an_old_name_are_another_model(scored, hf):
    model = tallylm.load(hf)
    scored(model)
    next(model.core.network.parameters()).data += 1
    assert scored(model) == "012"


def test_rejects_of_skipped_files_are_not_lost(kn, scored):
    write("in/1.jsonl", '{"text": "a"}\nbroken é\n')
    scored(kn, rejects="bad.jsonl")
    first = Path("bad.jsonl").read_text("utf-8")
    assert scored(kn, rejects="bad.jsonl") == ""
    assert Path("bad.jsonl").read_text("utf-8") == first
    assert rows(first)[0]["record"] == "broken é"
    with pytest.raises(tallylm.InputError, match="line 2"):
        scored(kn)


def test_a_full_disk_and_a_kill_leave_nothing_after_the_rerun(kn, scored, monkeypatch):
    calls = iter(range(9))

    def sync(descriptor):
        if next(calls) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match=r"1\.jsonl"):
        scored(kn)
    write("out/.0.jsonl.partial", "cut"), write("out/.2.jsonl.partial", "cut")
    assert scored(kn) == "12"
    names = {name for n in range(3) for name in (f"{n}.jsonl", f".{n}.jsonl.done")}
    assert {path.name for path in Path("out").iterdir()} == names


@pytest.mark.skipif(os.name == "nt", reason="there the second writer is the one refused")
def test_a_later_writer_takes_over():
    earlier = replacing(Path("x"))
    earlier.__enter__().write(b"earlier")
    with replacing(Path("x")) as later:
        later.write(b"later")
        with pytest.raises(OSError, match="another job"):
            earlier.__exit__(None, None, None)
    assert [path.read_bytes() for path in Path().iterdir()] == [b"later"]


def test_the_processes_of_one_job_may_all_write_a_file(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0"), monkeypatch.setenv("RANK", "0")
    with replacing(Path("x")) as first:
        first.write(b"same")
        monkeypatch.setenv("RANK", "1")
        with replacing(Path("x")) as second:
            second.write(b"same")
    assert [path.read_bytes() for path in Path().iterdir()] == [b"same"]
