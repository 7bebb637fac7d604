import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tallylm
from tallylm.corpus import filter as filtering
from tallylm.corpus.cutoffs import ENTRY, apply_cutoffs, find_cutoffs
from tallylm.text.documents import Texts
from tallylm.text.filler import degenerate

from support import held_out_prose, jsonl, labelled, prose, rows, write

GOOD, FAIR, BAD = "the value of the expression", "the dog is an object", "qzx vvk wpl"
LINES = [line for line in held_out_prose().split("\n") if len(set(line)) > 12][:100]


def lines_of(name):
    return Path(name).read_text("utf-8").splitlines()


@pytest.mark.parametrize("groups", [1, 40, 9000])
def test_cut_offs_match_a_stable_sort(groups):
    rng, entries = np.random.default_rng(groups), np.zeros(3000, ENTRY)
    entries["score"], entries["group"] = (
        rng.normal(0, 2, 3000).round(1),
        rng.integers(groups, size=3000),
    )
    wanted = (np.bincount(entries["group"], minlength=groups) * rng.random(groups) + 0.5).astype(
        int
    )
    with tempfile.TemporaryFile() as spool:
        spool.write(entries.tobytes())
        kept = apply_cutoffs(find_cutoffs(spool, wanted), entries["score"], entries["group"])
    for group in set(entries["group"].tolist()):
        members = np.flatnonzero(entries["group"] == group)
        best = members[np.argsort(entries["score"][members], kind="stable")][: wanted[group]]
        assert members[kept[members]].tolist() == sorted(best)


@pytest.mark.parametrize("keep", [0, 0.3, 1])
def test_one_cut_off_across_all_files(cli, kn, kn_file, keep):
    write("in/a.txt", "\n".join(LINES[:60])), write("in/b.txt", "\n".join(LINES[60:]))
    command = "filter", kn_file, "in", "--keep", keep, "--json"
    report = json.loads(cli(*command, "-o", "kept.txt", "--dropped", "rest.txt"))
    scores = kn.score(LINES).bits_per_byte
    best = np.argsort(scores, kind="stable")[: round(keep * len(LINES))]
    assert lines_of("kept.txt") == [LINES[n] for n in sorted(best)]
    assert lines_of("rest.txt") == [line for n, line in enumerate(LINES) if n not in best]
    assert (report["kept"], report["dropped"]) == (len(best), len(LINES) - len(best))
    assert report["cut_off"] == (scores[best[-1]] if keep else None)
    cli(*command, "-o", "out")
    assert lines_of("out/a.txt") + lines_of("out/b.txt") == lines_of("kept.txt")


def test_thresholds(kn):
    good, fair, bad = kn.score([GOOD, FAIR, BAD]).bits_per_byte
    path = write("a.txt", f"{BAD}\n{FAIR}\n{GOOD}\n")
    report = kn.filter(path, "out.txt", min_bits_per_byte=(good + fair) / 2, max_bits_per_byte=fair)
    assert lines_of("out.txt") == [FAIR]
    assert (report.too_low, report.too_high, report.cut_off) == (1, 1, fair)
    assert bad > fair


@pytest.mark.parametrize("kind", ["kn", "ram"])
@pytest.mark.parametrize("limit", [{"keep": 1}, {"max_bits_per_byte": 99}])
def test_blank_and_repetitive_records_never_pass(kn, ram, kind, limit):
    texts = ["", "no, " * 200, "-" * 200, "  ", GOOD, f"{LINES[0]} " * 30]
    path, model = write("a.txt", "\n".join(texts)), {"kn": kn, "ram": ram}[kind]
    report = model.filter(path, "out.txt", **limit)
    assert (lines_of("out.txt"), report.blank, report.repetitive) == ([GOOD], 2, 3)
    assert model.filter(path, "out.txt", keep_repetitive=True, **limit).kept == 4


def test_real_text_is_not_taken_for_repetition():
    paragraphs = [
        part
        for part in prose().split("\n\n")
        if "---" not in part and "***" not in part and "===" not in part
    ]
    others = [
        prose(),
        "No, no, no.",
        "a" + " " * 300 + "b",
        "Мама мыла раму",
        "今天天气很好",
        "1000000",
    ]
    assert not degenerate(Texts.of(others)).any()
    assert degenerate(Texts.of(paragraphs)).mean() < 0.002


@pytest.mark.parametrize(
    ("name", "top", "kept", "dropped", "options"),
    [
        ("a.txt", "", f" {GOOD} \r\n", f"{BAD}\r\n", {}),
        ("a.txt", "", f"{GOOD}\né\n", f"{BAD}\n{BAD}\n", {"docs": "paragraph"}),
        ("a.jsonl", "", f'{{ "text":"{GOOD}", "n": 1.10 }}\r\n', f'{{"text": "{BAD}"}}\n', {}),
        ("a.csv", "\ufeffTitle\r\nn;text\r\n", f'007;"{GOOD}\r\n=""x"""\r\n', f"2;{BAD}\r\n", {}),
        ("a.tsv", "text\tn\n", f"{GOOD}\té\n", f"{BAD}\t2\n", {"encoding": "utf-16"}),
    ],
    ids=range(5),
)
def test_records_stay_unchanged(kn, name, top, kept, dropped, options):
    gap, encoding = "\n" * ("docs" in options), options.get("encoding", "utf-8")
    path = write(name, (top + dropped + gap + kept).encode(encoding))
    other = write(f"2{name}", path.read_bytes())
    kn.filter([path, other], f"kept{name}", keep=0.5, dropped=f"rest{name}", **options)
    assert Path(f"kept{name}").read_bytes() == (top + kept + gap + kept).encode(encoding)
    assert Path(f"rest{name}").read_bytes() == (top + (dropped + gap) * 2).encode(encoding)


def test_parquet_keeps_its_schema(kn):
    table = pa.table({"text": [BAD, GOOD], "n": pa.array([1, 2], pa.int8())}, metadata={"a": "b"})
    pq.write_table(table, "a.parquet")
    kn.filter("a.parquet", "kept.parquet", keep=0.5, dropped="rest.parquet")
    assert pq.read_table("kept.parquet").equals(table[1:], check_metadata=True)
    assert pq.read_table("rest.parquet").equals(table[:1])


def test_each_group_is_cut_on_its_own(cli, kn_file):
    texts = [(GOOD, "en"), (FAIR, "en"), ("der Wert is the", "de"), ("Ausdruck zurück", "de")]
    path = write("a.jsonl", jsonl({"text": text, "meta": {"lang": lang}} for text, lang in texts))
    report = cli("filter", kn_file, path, "-o", "out.jsonl", "--keep", 0.5, "--by", "meta.lang")
    assert [row["text"] for row in rows(Path("out.jsonl").read_text())] == [GOOD, "der Wert is the"]
    assert '"de": records 2, kept 1, share kept 0.5, cut off' in report


def test_against_ranks_by_the_difference(kn):
    general = tallylm.fit([GOOD] * 3, "kn")
    report = kn.filter(write("a.txt", f"{GOOD}\n{FAIR}\n"), "out.txt", keep=0.5, against=general)
    assert lines_of("out.txt") == [FAIR]
    letters = tallylm.fit([GOOD] * 3, "beam")
    report = kn.filter("a.txt", "out.txt", keep=0.5, against=letters)
    assert report.cut_off == kn.score(FAIR).bits_per_byte - letters.score(FAIR).bits_per_byte


def test_rivals_charge_unknown_words_alike():
    digits, letters = (tallylm.fit([text] * 2, "kn") for text in ("a 12 345", "a bc def gh"))

    def difference_in_bits(text):
        report = digits.filter(write("a.txt", text), "out.txt", keep=1, against=letters)
        return report.cut_off * (len(text) + 1)

    bare = (letters.score("a x").log_prob - digits.score("a x").log_prob)[0] / np.log(2)
    # `digits` lacks 3 of the other's words and `letters` 2, beside those that neither has.
    for unknown in ("a 987654321", "a zyxwv"):
        assert difference_in_bits(unknown) == pytest.approx(bare + np.log2(4 / 3))


def test_word_models_tell_spam_from_ham():
    records = labelled("sms")
    train, test = [r for n, r in enumerate(records) if n % 5], records[::5]
    spam, ham = (
        tallylm.fit([r["text"] for r in train if r["label"] == label], "kn")
        for label in ("spam", "ham")
    )
    spam.filter(write("a.jsonl", jsonl(test)), "out.jsonl", max_bits_per_byte=0, against=ham)
    kept = rows(Path("out.jsonl").read_text())
    assert sum((record in kept) == (record["label"] == "spam") for record in test) > 0.97 * len(
        test
    )


@pytest.mark.parametrize("size", [1, 2, 3])
def test_small_groups_keep_their_share(kn, size):
    records = [{"text": text, "site": n // size} for n, text in enumerate(LINES[:90])]
    report = kn.filter(write("a.jsonl", jsonl(records)), "out.jsonl", keep=0.2, by="site")
    best_of_each = kn.score(LINES[:90]).bits_per_byte.reshape(-1, size).min(axis=1)
    kept = kn.score([row["text"] for row in rows(Path("out.jsonl").read_text())]).bits_per_byte
    assert report.kept == 18
    assert sorted(kept) == sorted(best_of_each)[:18]


def test_logs_and_matrices_are_not_taken_for_repetition():
    log = [f"2024-03-01 12:00:{n:02} INFO worker finished the batch, status ok" for n in range(30)]
    structured = ["\n".join(log), *(str(np.eye(n, dtype=int).tolist()) for n in (8, 30))]
    structured += ["\n".join(" ".join(map(str, row)) for row in np.eye(20, dtype=int))]
    loops = ["no, " * 99, "no, no,\n" * 40, f"{log[0]}\n" * 30, "Hi\nthere\n" + "buy now " * 99]
    loops += ["\n".join("no " * n for n in range(5, 30))]
    assert not degenerate(Texts.of(structured)).any()
    assert degenerate(Texts.of(loops)).all()


def test_an_input_that_changes_between_the_passes_is_refused(kn, monkeypatch):
    path, rank = write("a.txt", f"{GOOD}\n{BAD}\n"), filtering._rank

    def rank_then_edit(*arguments):
        cutoffs = rank(*arguments)
        write(path, f"{BAD}\n{GOOD}!\n")
        return cutoffs

    monkeypatch.setattr(filtering, "_rank", rank_then_edit)
    with pytest.raises(tallylm.InputError, match="changed between the two passes"):
        kn.filter(path, "out.txt", keep=0.5)
    assert not Path("out.txt").exists()


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_earlier_scores_can_be_reused(cli, kn, kn_file, suffix):
    path = write("a.txt", "\n".join([*LINES, "", "= a formula"] * 2))
    kn.score_files(path, f"scored.{suffix}", prefix="p_")
    expected = kn.filter(path, "out.txt", keep=0.4).totals()
    rest = f"scored.{suffix} -o out.{suffix} --keep 0.4 --reuse-scores --prefix p_ --json".split()
    assert json.loads(cli("filter", kn_file, *rest)) == json.loads(cli("filter", *rest)) == expected
    tallylm.fit(BAD, "kn", output="other.tally")
    assert "name the model and options that scored it" in cli.refuses(
        "filter", "other.tally", *rest
    )
    assert "--against needs MODEL" in cli.refuses("filter", *rest, "--against", kn_file)


def test_scores_of_whole_files_can_be_reused(beam):
    beam.score_files([write("a.txt", f"{GOOD}\n"), write("b.txt", BAD)], "s.jsonl", docs="file")
    assert beam.filter("s.jsonl", "out.jsonl", keep=0.5, reuse_scores=True).kept == 1


def test_a_pipe_is_read_twice_and_a_bad_record_set_aside_once(cli, kn_file, monkeypatch):
    data = (jsonl([{"text": BAD}]) + "oops\n" + jsonl([{"text": GOOD}])).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    out = cli(
        "filter",
        kn_file,
        "-",
        "--format",
        "jsonl",
        "-o",
        "-",
        "--keep",
        0.5,
        "--rejects",
        "bad.jsonl",
    )
    assert rows(out) == [{"text": GOOD}]
    assert len(lines_of("bad.jsonl")) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.txt -o out.txt", "give --keep"),
        ("a.txt -o out.txt --keep 30", "fraction"),
        ("a.txt -o out.txt --keep 1 --max-bits-per-byte 2", "not both"),
        ("a.txt -o out.txt --max-bits-per-byte nan", "must be a number"),
        ("a.txt -o a.txt --keep 1", "is an input"),
        ("a.txt -o out.txt --dropped out.txt --keep 1", "written twice"),
        ("a.txt -o out.txt --rejects out.txt --keep 1", "written twice"),
        ("a.txt -o out.jsonl --keep 1", "own format"),
        ("a.txt a.csv -o out.txt --keep 1", "give -o a folder"),
        ("a.csv b.csv -o out.csv --keep 1", "b.csv has other columns"),
        ("a.csv -o out.csv --keep 1 --by lang", "a.csv, line 2: no field 'lang'"),
        ("a.csv -o out.csv --keep 1 --reuse-scores", "no field 'lm_bits_per_byte'"),
    ],
)
def test_a_mistake_writes_nothing(cli, kn_file, arguments, cause):
    write("a.txt", "a\n"), write("a.csv", "text\na\n"), write("b.csv", "n,text\n1,a\n")
    assert cause in cli.refuses("filter", kn_file, *arguments.split())
    assert len(list(Path().iterdir())) == 3


def test_a_record_with_no_group_can_be_set_aside(kn):
    path = write("a.jsonl", jsonl([{"text": GOOD, "lang": "en"}, {"text": FAIR}]))
    for _ in range(2):  # the second run may replace the first one's rejects
        assert kn.filter(path, "out.jsonl", keep=1, by="lang", rejects="bad.jsonl").records == 1
    assert "no field 'lang'" in lines_of("bad.jsonl")[0]


def test_each_dropped_record_has_its_reason_and_score(cli, kn, kn_file):
    good, odd = "The value of the object is returned", "zq xv jk qq zzyx wvu"
    lines = [good, "", "é" * 9, "no " * 99, odd]
    scores = kn.score([good, odd])
    limits = "--min-length", 10, "--max-perplexity", scores.perplexity.mean()
    path = write("a.txt", "\n".join(lines))
    report = cli(
        "filter", kn_file, path, "-o", "b.txt", "--reasons", "why.jsonl", *limits, "--json"
    )
    assert Path("b.txt").read_text() == good + "\n"
    assert (json.loads(report)["too_short"], json.loads(report)["high_perplexity"]) == (1, 1)
    why = [(r["line"], r["lm_reason"], r["lm_score"]) for r in rows(Path("why.jsonl").read_text())]
    assert why[:2] == [(2, "blank", None), (3, "too_short", 9)]
    assert why[2][:2] == (4, "repetitive")
    assert why[3] == (5, "high_perplexity", scores.perplexity[1])
    in_memory = kn.filter(lines, min_length=10, max_perplexity=limits[-1])
    assert in_memory.rows == [good]
    assert in_memory.reasons.tolist() == [None, *(reason for _, reason, _ in why)]


def test_records_in_memory_are_cut_as_those_in_a_file_are(kn):
    records = [{"text": line, "group": number % 2} for number, line in enumerate(LINES)]
    expected = kn.filter(write("a.jsonl", jsonl(records)), "b.jsonl", keep=0.4, by="group")
    for given in (records, Path("a.jsonl")):
        report = kn.filter(given, keep=0.4, by="group")
        assert report == expected
        assert report.rows == rows(Path("b.jsonl").read_text())


@pytest.mark.parametrize("limit", [{"keep": 0.5}, {"max_bits_per_byte": 3}])
def test_a_job_into_a_folder_resumes(kn, limit, monkeypatch):
    write("in/a.txt", "\n".join(LINES)), write("in/b.txt", "\n".join(LINES[::-1]))
    judge, calls = filtering.Judge.__call__, []

    def dying(self, batch):
        calls.append(batch)
        if len(calls) == fatal:
            raise KeyboardInterrupt
        return judge(self, batch)

    monkeypatch.setattr(filtering.Judge, "__call__", dying)
    fatal = 0
    expected, batches = kn.filter("in", "whole/", threads=1, **limit), len(calls)
    fatal = 2 * batches - 1
    with pytest.raises(KeyboardInterrupt):
        kn.filter("in", "out/", threads=1, **limit)
    journal = Path("out/.tallylm-filter")
    journal.write_bytes(journal.read_bytes()[:-3])  # as a kill may leave it
    assert kn.filter("in", "out/", threads=1, **limit) == expected
    assert len(calls) - fatal == 3
    assert {p.name: p.read_bytes() for p in Path("out").iterdir()} == {
        p.name: p.read_bytes() for p in Path("whole").iterdir()
    }
