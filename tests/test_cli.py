import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

import tallylm

from support import held_out_prose, prose, rows, write


def test_commands_give_what_python_gives(cli):
    train, test = write("train.txt", prose()[:9000]), write("test.txt", held_out_prose())
    assert "held out" in cli("fit", train, "-o", "m.tally", "--seed", 3)
    model = tallylm.fit(train, seed=3)
    result = json.loads(cli("eval", "m.tally", test, "--window", 64, "--no-recency", "--json"))
    assert result == asdict(model.evaluate(test, window=64, recency=False))
    protocol = {
        "tokenizer": "char+byte",
        "docs": "file",
        "window": 64,
        "stride": 64,
        "adapt": False,
        "recency": False,
    }
    assert result["protocol"] == protocol
    scored = rows(cli("score", "m.tally", test))
    assert [row["lm_log_prob"] for row in scored] == model.score(test).log_prob.tolist()
    assert (
        cli("generate", "m.tally", "--prompt", "A", "--seed", 5)
        == model.generate("A", seed=5) + "\n"
    )
    assert "recovered" in cli("info", "m.tally")
    cli("eval", "m.tally", train)
    assert "fitted on about 100%" in cli.err


def test_a_plug_in_works_with_every_command(cli):
    text = write("a.txt", "aaab")
    cli("fit", text, "-o", "m.tally", "--model", "unigram_plugin:Unigram", "--set", "added=1e-9")
    assert json.loads(cli("eval", "m.tally", text, "--json"))["perplexity"] == pytest.approx(
        1.7548, abs=1e-3
    )
    assert cli("generate", "m.tally", "--temperature", 0, "--length", 3) == "aaa\n"
    assert rows(cli("score", "m.tally", text))[0]["lm_tokens"] == 5


def test_a_kind_from_an_entry_point(here, monkeypatch):
    write("plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1\n")
    write("plugin-1.dist-info/entry_points.txt", "[tallylm.models]\nuni = unigram_plugin:Unigram\n")
    monkeypatch.syspath_prepend(here)
    tallylm.fit("ab", "uni", output="m.tally")
    assert tallylm.load("m.tally").kind == "uni"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit missing.txt -o m.tally", "no file missing.txt"),
        ("fit empty.txt -o m.tally", "no text"),
        ("fit MODEL -o m.tally", "is a model file"),
        ("fit a.txt", "--output"),
        ("fit a.txt -o a.txt", "is an input"),
        ("fit empty.txt -o a.txt", "a.txt is no model"),
        ("fit a.txt -o -", "not to standard output"),
        ("fit a.txt -o m.tally --rejects m.tally", "written twice"),
        ("fit a.txt -o m.tally --vocab-from empty.txt", "--vocab-from has no text"),
        ("fit a.txt -o m.tally --encoding undefined", "--encoding"),
        ("eval MODEL . --rejects a.txt", "in an input folder"),
        ("eval MODEL a.txt --rejects MODEL", "is no list of rejects"),
        ("score MODEL a.txt -o out.parquet.gz", "end the name in .parquet"),
        ("fit a.txt -o nowhere/m.tally", "no folder nowhere"),
        ("fit a.txt -o m.tally --model lstm", "no model kind 'lstm'"),
        ("fit a.txt -o m.tally --model no.such:Kind", "cannot import"),
        ("fit a.txt -o m.tally --alpha 1", "--alpha is not an option of --model ram"),
        ("fit a.txt -o m.tally --model beam --orders x", "--orders"),
        ("fit a.txt -o m.tally --docs page", "--docs takes"),
        ("fit a.txt -o m.tally --encoding klingon", "--encoding"),
        ("fit a.txt -o m.tally --threads 0", "--threads"),
        ("eval a.txt a.txt", "not a tallylm model"),
        ("eval missing.tally a.txt", "no model file"),
        ("eval MODEL empty.txt", "no text"),
        ("eval MODEL a.txt --window 0", "--window"),
        ("eval MODEL a.txt --window 4 --stride 5", "--stride"),
        ("eval MODEL a.txt --rejects a.txt", "is an input"),
        ("score MODEL a.txt -o a.txt", "is an input"),
        ("score MODEL a.txt -o MODEL", "is an input"),
        ("generate MODEL --temperature hot", "--temperature"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(cli, ram_file, arguments, cause):
    write("a.txt", "some text"), write("empty.txt", "")
    assert cause in cli.refuses(*(ram_file if a == "MODEL" else a for a in arguments.split()))
    assert sorted(path.name for path in Path().iterdir()) == ["a.txt", "empty.txt"]
    assert Path("a.txt").read_text() == "some text"


def test_demo(cli):
    lines = cli("demo").splitlines()
    losses = {line.split()[0]: float(line.split()[2]) for line in lines[3:5]}
    assert losses["ram"] < losses["beam"]
    assert len("".join(lines[7:])) > 300


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, check=True, **options
    )


@pytest.mark.parametrize("command", [[], ["fit"], ["generate"], ["task"]])
def test_help_imports_no_kernels(command):
    imported = python("-X", "importtime", "-m", "tallylm", *command, "--help").stderr
    assert b"click" in imported
    assert b"numba" not in imported
    assert b"numpy" not in imported


def test_a_pipe_in_any_locale(ram_file):
    plain = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    done = python("-m", "tallylm", "score", ram_file, "-", input="snow ☃\n".encode(), env=plain)
    assert json.loads(done.stdout)["text"] == "snow ☃"


def test_progress_bars_appear_on_a_terminal(cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    cli("fit", write("a.txt", prose()[:3000]), "-o", "m.tally")
    assert "Training the gate" in cli.err


def test_a_second_arpa_file_is_cut_into_the_same_tokens(cli):
    write("a.txt", "the cat\nsat on\n")
    cli("fit", "a.txt", "--model", "kn", "--tokens", "char", "-o", "a.arpa")
    against = "--against", "a.arpa", "--tokens", "char"
    assert (
        json.loads(
            cli("filter", "a.arpa", "a.txt", "-o", "b.txt", "--keep", 1, *against, "--json")
        )["cut_off"]
        == 0
    )


def test_an_order_past_its_limit_does_not_wait_for_the_text(cli):
    for kind, option in (("kn", "--order"), ("beam", "--orders")):
        assert option in cli.refuses(
            "fit", "absent.txt", "-o", "m.tally", "--model", kind, option, 999
        )


def test_a_kind_in_the_current_folder_is_found(cli):
    write("a.txt", "a b"), write("local_kind.py", "from unigram_plugin import Unigram")
    before = list(sys.path)
    cli("fit", "a.txt", "-o", "m.tally", "--model", "local_kind:Unigram")
    assert sys.path == before


def test_a_count_model_imports_no_slow_library():
    code = """
import sys, tallylm.cli.commands, tallylm.api.trainer
for kind in "ram", "kn", "beam", "ram-transformer", "token-clusters", "bit-clusters":
    tallylm.interface.find_kind(kind)
print(*{"matplotlib", "torch", "transformers", "pyarrow", "dask", "jinja2"} & sys.modules.keys())
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not run.stdout.split()
