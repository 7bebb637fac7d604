"""No command loses a file or an update, and none scores from a file that changed under it."""

import errno
import gzip
import io
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest

import tallylm
from tallylm._io import files, store

from support import SMALL_ARPA, jsonl, prose, rows, write

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.timeout(120)]

OTHERS = {
    "other.tally": None,
    "model-with-no-suffix": None,
    "model.jsonl": None,
    "lm.arpa": SMALL_ARPA,
    "page.html": "<!DOCTYPE html><p>mine",
    "photo.png": b"\x89PNG\r\n\x1a\n",
    "table.parquet.bak": b"PAR1\x15\x04",
    "train.py": "print(1)\n",
    "package.json": '{\n  "name": "mine"\n}\n',
    "archive": b"PK\x03\x04\x14\0",
}


@pytest.fixture
def model():
    write("a.txt", "a b\nb c\n")
    return tallylm.fit(["a b c"], "kn", output="m.tally")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", OTHERS)
def test_records_never_replace_another_kind_of_file(cli, model, name):
    write(name, OTHERS[name] or Path("m.tally").read_bytes())
    before = contents()
    for command in (
        f"score m.tally a.txt -o {name}",
        f"score m.tally a.txt --rejects {name}",
        f"filter m.tally a.txt --keep 1 -o {name}",
        f"filter m.tally a.txt --keep 1 -o kept.txt --dropped {name}",
        f"generate m.tally --regulate --trace {name}",
    ):
        assert "overwritten" in cli.refuses(*command.split())
    assert contents() == before


def test_each_result_replaces_only_its_own_kind(cli, model):
    write("notes.md", "My notes.\n"), write("data.tally", jsonl([{"text": "a"}]))
    assert "is plain text" in cli.refuses("score", "m.tally", "a.txt", "-o", "notes.md")
    assert "is a JSON file" in cli.refuses("fit", "a.txt", "-o", "data.tally")
    assert "named as a model" in cli.refuses("score", "m.tally", "a.txt", "-o", "new.tally")
    write("out/a.txt.jsonl", Path("m.tally").read_bytes())
    assert "is a model" in cli.refuses("score", "m.tally", "a.txt", "-o", "out/")
    for _ in range(2):
        cli("score", "m.tally", "a.txt", "-o", "scores")
        cli("filter", "m.tally", "a.txt", "--keep", 1, "-o", "kept")
    assert len(rows(Path("scores").read_text())) == 2


@pytest.mark.parametrize(
    "command",
    [
        "filter m.tally - --keep 0.5 -o a.txt < a.txt",
        "filter m.tally /dev/stdin --keep 0.5 -o a.txt < a.txt",
        "filter m.tally - --keep 0.5 -o - --dropped a.txt < a.txt",
        "filter m.tally a.txt --keep 0.5 -o linked.txt",
        "score m.tally a.txt >> a.txt",
    ],
)
def test_an_input_is_known_under_any_name(model, command):
    os.link("a.txt", "linked.txt")
    before = contents()
    run = subprocess.run(f"{sys.executable} -m tallylm {command}", shell=True, capture_output=True)
    assert (run.returncode, contents()) == (2, before)
    assert b"is an input" in run.stderr


def test_a_task_does_not_replace_another_program_s_result(cli):
    write("out/result.json", '{"accuracy": 1}')
    assert "no task's result" in cli.refuses("task", "parity", "-o", "out")


def test_of_two_updates_at_once_one_fails(model):
    both_have_read = Barrier(2)

    def update(word):
        def texts():
            both_have_read.wait()
            yield word

        try:
            return word if tallylm.update("m.tally", texts(), "m.tally") else None
        except (tallylm.ModelFileError, OSError):
            return None

    with ThreadPoolExecutor(2) as pool:
        [winner] = filter(None, pool.map(update, ["x", "y"]))
    assert set(tallylm.load("m.tally").vocabulary) & {"x", "y"} == {winner}


def test_saving_an_update_notices_another_but_not_its_own(model):
    first, second = (tallylm.load("m.tally").update(word) for word in "xy")
    first.save("m.tally"), first.save("m.tally"), first.update("z").save("m.tally")
    with pytest.raises(tallylm.ModelFileError, match="another job has replaced"):
        second.save("m.tally")
    second.save("elsewhere.tally")
    assert tallylm.load("m.tally").vocabulary[-2:] == ("x", "z")


def test_copying_over_a_loaded_model_changes_no_score(ram, ram_file, beam):
    shutil.copy(ram_file, "m.tally")
    loaded, lines = tallylm.load("m.tally"), prose()[:3000].split("\n")
    beam.save("other.tally"), shutil.copy("other.tally", "m.tally")
    assert np.array_equal(loaded.score(lines).log_prob, ram.score(lines).log_prob)


@pytest.mark.parametrize("other", ["a b d", "a", "a b c d e f g h"])
def test_a_mapped_model_that_is_overwritten_gives_no_result(model, monkeypatch, other):
    monkeypatch.setattr(store, "LARGEST_COPY", 0)
    loaded = tallylm.load("m.tally")
    tallylm.fit([other], "kn", output="m.tally")  # a rename, which does no harm
    assert loaded.score("a b").log_prob == model.score("a b").log_prob
    loaded = tallylm.load("m.tally")
    model.save("other.tally"), shutil.copy("other.tally", "m.tally")
    for call in (loaded.score, loaded.evaluate, loaded.generate, loaded.explain, loaded.update):
        with pytest.raises(tallylm.ModelFileError, match="overwritten while in use"):
            call("a")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads the process's mappings")
@pytest.mark.parametrize("largest_copy", [0, store.LARGEST_COPY])
def test_an_update_in_place_lets_go_of_the_old_file(ram_file, monkeypatch, here, largest_copy):
    monkeypatch.setattr(store, "LARGEST_COPY", largest_copy)
    shutil.copy(ram_file, "m.tally")
    replace, mapped = Path.replace, []

    def noting_replace(path, target):
        mapped.append(str(here / "m.tally") in Path("/proc/self/maps").read_text())
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", noting_replace)
    tallylm.update("m.tally", "More text.", "m.tally")
    assert mapped == [False]


@pytest.mark.parametrize("kind", ["kn", "beam", "token-clusters", "bit-clusters"])
def test_info_says_that_the_text_can_be_recovered(kind):
    assert "can be recovered" in tallylm.fit(prose()[:2000], kind).info()["privacy"]


@pytest.mark.parametrize("inputs", ["in", "in/*"])
def test_a_renamed_input_is_counted_once(model, inputs):
    write("in/a.txt", "a b\n"), write("in/b.txt", "b c\n")
    write("gone.txt", "c a\n"), model.score_files("gone.txt", "out/"), Path("gone.txt").unlink()
    model.score_files(list(Path().glob(inputs)), "out/")
    Path("in/a.txt").rename("in/c.txt")
    model.score_files(list(Path().glob(inputs)), "out/")
    assert tallylm.filter_scored("out", "all.jsonl", keep=1).records == 3
    texts = sorted(row["text"] for row in rows(Path("all.jsonl").read_text()))
    assert texts == ["a b", "b c", "c a"]


def test_an_input_that_is_renamed_and_extended_or_packed_is_counted_once(model):
    write("in/a.txt", "a b\n"), write("in/b.txt", "b c\n"), model.score_files("in", "out")
    Path("in/a.txt").unlink(), write("in/c.txt", "a b\nc a\n")
    Path("in/b.txt").unlink(), write("in/b.txt.gz", gzip.compress(b"b c\n"))
    model.score_files("in", "out")
    assert tallylm.filter_scored("out", "all.jsonl", keep=1).records == 3


def test_the_scores_of_an_input_that_is_still_there_are_kept(model, monkeypatch):
    write("one/a.txt", "a b\n"), write("two/b.txt", "a b\n")
    model.score_files("one/a.txt", "out/")
    monkeypatch.chdir("two")
    model.score_files("b.txt", "../out/")
    assert Path("../out/a.txt.jsonl").exists()


def test_a_rerun_replaces_text_that_opens_like_json(model):
    write("a.txt", 'a b c\n{"zxq": 1}\n')
    for _ in range(2):
        model.filter("a.txt", "kept.txt", keep=0.5, dropped="rest.txt")
    assert Path("rest.txt").read_text() == '{"zxq": 1}\n'


def test_a_file_with_no_receipt_is_named_and_never_removed(model):
    write("in/a.txt", "a b\n"), write("out/copy.txt", "a b\n")
    with pytest.warns(tallylm.TallyWarning, match=r"did not write: out/copy\.txt"):
        model.filter("in", "out", keep=1)
    assert sorted(os.listdir("out")) == ["a.txt", "copy.txt"]  # noqa: PTH208


@pytest.mark.parametrize("output", ["out.txt", "new/folder/"])
@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_place_that_cannot_be_written_is_named_before_scoring(
    cli, model, monkeypatch, output, code
):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(tempfile, "TemporaryFile", fail)
    monkeypatch.setattr(tallylm.Model, "log_probs", None)
    message = cli.refuses("filter", "m.tally", "a.txt", "--keep", 1, "-o", output)
    assert f"cannot write {Path(output)}: {os.strerror(code)}" in message


def test_too_small_a_disk_is_named_before_scoring(cli, model, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=3)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "needs 8B on disk" in cli.refuses("score", "m.tally", "a.txt", "-o", "out.jsonl")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is always full")
def test_a_full_disk_is_blamed_on_the_right_file(cli, model):
    write("a.txt", "a b\n" * io.DEFAULT_BUFFER_SIZE)
    command = "filter m.tally a.txt --keep 1 -o /dev/full --dropped rest.txt"
    assert "/dev/full: No space" in cli.refuses(*command.split())
    assert not list(Path().glob("*rest*"))


def test_a_lock_that_another_program_holds_does_not_hang_a_write(monkeypatch):
    monkeypatch.setattr(files, "_LOCK_TRIES", 2)
    with files._locked(Path()), files.replacing(Path("a")) as file:
        file.write(b"x")
    assert Path("a").read_bytes() == b"x"


def test_python_callers_hear_what_the_command_line_says(model, caplog):
    caplog.set_level(logging.INFO, "tallylm")
    path = write("a.jsonl", jsonl([{"text": "a"}]) + "oops\n")
    with pytest.warns(tallylm.TallyWarning, match="Set 1 bad record aside") as caught:
        model.score(path, rejects="bad.jsonl")
    assert caught[0].filename == __file__
    assert "bad record" in caplog.text
    with pytest.warns(tallylm.TallyWarning, match="fitted on about 100% of the tuning text"):
        tallylm.mix([model, model], ["a b c"])
