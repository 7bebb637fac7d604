"""Fitting within memory and disk."""

import errno
import gc
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tallylm
from benchmarks.tools import TALLYLM, peak_bytes
from tallylm._runtime import budget, scratch
from tallylm._runtime.parallel import limit_threads
from tallylm.models.ram import RamModel
from tallylm.models.ram import memory as ram_memory
from tallylm.tables.ngrams import estimate_ngrams
from tallylm.text.documents import Texts
from tallylm.text.formats import sources
from tallylm.text.tokenizers import Framed, new_tokenizer

from support import SMALL_WIRING, encode, held_out_prose, jsonl, prose, sentences, write


@pytest.fixture
def squeeze(monkeypatch):
    """From then on every array is on disk, and shards, merges and windows are tiny."""

    def tighten(working=3e-4):
        monkeypatch.setattr(budget, "_HELD", 0)
        monkeypatch.setattr(budget, "_WORKING", working)
        monkeypatch.setattr(scratch, "_SMALLEST_TRACKED", 2000)
        monkeypatch.setattr(scratch, "_CHUNK", 1500)
        monkeypatch.setattr(sources, "CHUNK_BYTES", 4000)

    return tighten


@pytest.mark.parametrize(
    "options",
    [
        "--model kn",
        "--model kn --prune 1,1,2",
        "--model kn --docs file --tokens char --order 3",
        "--model kn --docs paragraph --vocab-size 300",
        "--model beam --orders 0,2,5",
    ],
)
def test_the_budget_changes_no_byte_of_the_model(cli, squeeze, options):
    (
        write("in/a.txt", prose()[:60_000].replace("\n", "\r\n")),
        write("in/b.txt", prose()[60_000:70_000]),
    )
    write("new.txt", held_out_prose() + "é中")
    files = []
    for memory in ("4G", "256M"):
        cli("fit", "in", "-o", "m.tally", "--memory", memory, *options.split())
        assert ("Spilling" in cli.err) == (memory == "256M")
        files.append([Path("m.tally").read_bytes()])
        if "prune" not in options:
            cli("update", "m.tally", "new.txt", "-o", "m.tally", "--memory", memory)
            files[-1].append(Path("m.tally").read_bytes())
        squeeze()
    assert files[0] == files[1]
    assert sorted(path.name for path in Path().iterdir()) == ["in", "m.tally", "new.txt"]


def test_a_long_file_beside_records_stays_one_document(here, squeeze):
    inputs = [write("a.txt", prose()[:20_000]), write("b.jsonl", jsonl([{"text": "a b"}]))]
    whole = tallylm.fit(inputs, "kn", docs="file")
    squeeze()
    pieces = tallylm.fit(inputs, "kn", docs="file", memory="256M")
    assert np.array_equal(whole.core.trie.words, pieces.core.trie.words)


def test_ram_on_disk_is_as_good_and_prunes_to_its_share(cli, squeeze, monkeypatch):
    text, wiring = write("a.txt", prose()[:30_000]), SMALL_WIRING | {"vectors": 0, "matches": []}
    wiring |= {"counted": ["1", "1-2 once:64", "1-4", "1-12"], "lessons": 30_000}
    free = tallylm.fit(text, wiring=wiring, output="free.tally")
    squeeze(0.02)
    spilled = tallylm.fit(text, wiring=wiring, memory="256M")
    monkeypatch.setattr(ram_memory, "_TABLES_SHARE", 60_000 / 2**28)
    cli("fit", text, "--wiring", "free.tally", "--memory", "256M", "-o", "pruned.tally")
    assert "Pruned the tables" in cli.err
    pruned = tallylm.load("pruned.tally")
    assert pruned.core.members[0].network.tables.nbytes <= 60_000
    assert pruned.info()["pruned"]["1-12"] >= 2
    assert pruned.update("more text").info()["pruned"] == pruned.info()["pruned"]
    assert "pruned" not in spilled.info()
    losses = [model.evaluate(held_out_prose()).cross_entropy for model in (free, spilled, pruned)]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert losses[0] < losses[2] < 1.15 * losses[0]


def test_matches_are_sought_in_the_end_of_a_text_that_is_over_their_share(cli, monkeypatch):
    text, wiring = prose()[:20_000], {"counted": ["1"], "matches": [[6, 2]], "hidden": [8]}
    tallylm.fit("a b", wiring=wiring, output="wired.tally")
    monkeypatch.setattr(ram_memory, "_INDEX_SHARE", 32_000 / 2**28)
    cli("fit", write("a.txt", text), "--wiring", "wired.tally", "--memory", "256M", "-o", "m.tally")
    assert "only the last 8,000 of" in cli.err
    early, late = tallylm.load("m.tally").score([text[2000:2300], text[-900:-600]]).bits_per_byte
    assert late < early / 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count mapped pages otherwise")
def test_resident_memory_stays_inside(here):
    rng = np.random.default_rng(0)
    lines = rng.integers(97, 123, (250_000, 16, 3), np.uint8)
    lines[:, :, 2], lines[:, -1, 2] = ord(" "), ord("\n")
    text = write("a.txt", lines.tobytes())
    tallylm.fit(sentences(50), "kn").update("a b")  # compiling takes memory of its own
    fit = [*TALLYLM, "fit", text, "--model", "kn", "-o", "m.tally", "--memory", "320M"]
    peaks = (peak_bytes(*fit) for _ in range(2))
    assert any(peak < 1.1 * 320 * 2**20 for peak in peaks)
    assert Path("m.tally").stat().st_size > 150 * 2**20


def test_a_job_that_cannot_fit_names_a_size_that_does(cli, monkeypatch):
    write("a.txt", prose()[:20_000])
    assert "needs --memory 256M" in cli.refuses("fit", "a.txt", "-o", "m.tally", "--memory", "1M")
    monkeypatch.setattr(ram_memory, "_FOR_A_TOKEN", 10_000)
    fit = "fit", "a.txt", "-o", "m.tally", "--effort", "fast", "--memory"
    needed = cli.refuses(*fit, "300M").split("--memory ")[1].partition(",")[0]
    assert not Path("m.tally").exists()
    cli(*fit, needed)


def test_too_many_words_are_refused_with_the_need_of_all(cli):
    write("a.txt", " ".join(map(str, range(600_000))))
    fit = "fit", "a.txt", "-o", "m.tally", "--tokens", "word", "--memory", "256M"
    cli(*fit, status=2)
    assert re.search(r"about (59|60)\d,\d+ words needs --memory (1.9|2)G", cli.err)
    cli("fit", write("b.txt", "1 2"), *fit[2:], "--vocab-from", "a.txt", status=2)
    assert re.search(r"words needs --memory (1.9|2)G", cli.err)
    write("a.txt", " ".join(map(str, range(60_000))))  # these can be stored, but not fitted
    assert "needs --memory 342M" in cli.refuses(*fit)


def test_threads_do_not_change_ram_where_the_budget_binds(here, squeeze):
    squeeze(0.03)
    wiring = SMALL_WIRING | {"vectors": 0, "lessons": 1000}
    for threads in (1, 4):
        with limit_threads(threads), budget.limit_memory("256M", None):
            tokenizer, docs = new_tokenizer("char", "stream").learn(
                [Framed(Texts.of([prose()[:40_000]]))]
            )
            model = RamModel.fit(docs, tokenizer, wiring=wiring)
        np.save(f"{threads}.npy", model.log_probs(docs.section(0, 200)))
    assert np.array_equal(np.load("1.npy"), np.load("4.npy"))


@pytest.mark.parametrize("kind", ["kn", "ram"])
def test_too_little_disk_is_refused_before_counting(cli, squeeze, monkeypatch, kind):
    write("a.txt", prose()[:20_000]), squeeze()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 50_000))
    cli("fit", "a.txt", "-o", "m.tally", "--model", kind, "--memory", "256M", status=2)
    assert "on disk, and" in cli.err
    assert "has 49K; name another folder with --scratch" in cli.err


def test_a_disk_that_fills_later_leaves_the_old_model(cli, squeeze, monkeypatch):
    write("a.txt", prose()[:20_000]), write("m.tally", "old"), squeeze()

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    cli("fit", "a.txt", "-o", "m.tally", "--model", "kn", "--memory", "256M", status=2)
    assert "--scratch" in cli.err
    assert {path.name for path in Path().iterdir()} == {"a.txt", "m.tally"}
    assert Path("m.tally").read_text() == "old"


def test_the_estimate_of_ngrams_is_near():
    model = tallylm.fit(prose(), "kn", tokens="char", docs="file")
    estimate = estimate_ngrams(encode(model, prose()), 5)
    assert estimate == pytest.approx(sum(model.info()["ngrams"]), rel=0.05)


def test_freed_arrays_give_their_memory_back(tmp_path):
    with budget.limit_memory("256M", tmp_path):
        for _ in range(3):
            near, far = (scratch.zeros(20 << 20, np.uint8) for _ in range(2))
            assert near.base is None
            assert far.base is not None
            assert not far.any()
            del near, far
            gc.collect(0)
    assert not list(tmp_path.iterdir())


def test_sizes(cli):
    spellings = ("512M", "512mb", "0.5G", " 512 MiB", 2**29, "524288k")
    assert set(map(budget.parse_size, spellings)) == {2**29}
    assert budget.parse_size("50%") == pytest.approx(budget.machine_memory() / 2)
    assert budget.parse_size("999T") == budget.machine_memory()
    for bad in ("lots", "-1G", "", "4X"):
        assert "such as 4G" in cli.refuses("fit", "a", "-o", "m.tally", "--memory", bad)
    assert "no folder" in cli.refuses("fit", "a", "-o", "m.tally", "--scratch", "absent")


def test_a_container_or_batch_job_sets_the_default(here):
    write("root/job/memory.max", "300000000\n"), write("root/job/step/memory.max", "max\n")
    assert budget.machine_memory(write("v2", "0::/job/step\n"), Path("root")) == 300_000_000
    write("root/memory/memory.limit_in_bytes", "400000000\n")
    assert budget.machine_memory(write("v1", "4:memory:/docker/1\n"), Path("root")) == 400_000_000


@pytest.mark.skipif(os.name == "nt", reason="pages cannot be let go there")
def test_letting_pages_go_keeps_no_other_mapping_alive():
    advised = []

    class Mapping:
        def madvise(self, advice):
            advised.append(advice)
            owned.clear()

    owned = [budget.releasable(Mapping()) for _ in range(3)]
    budget._release_pages()
    assert len(advised) == 1
