"""The path that fits any model on a list of examples. A stand-in shows what a model is given."""

import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

import tallylm
from tallylm.tasks import learners
from tallylm.tasks.base import Example
from tallylm.tasks.brackets import Brackets
from tallylm.tasks.trials import flattened

from support import jsonl, write

QUICK = {"width": 16, "heads": 2, "hidden": 24, "batch_tokens": 128, "validations": 2}
RAM = {"model": "ram-transformer", "seeds": 1}


@pytest.fixture
def fitted(monkeypatch):
    """Puts a model that only memorises in the RAM Transformer's place, and lists each one made."""
    made = []

    class Memoriser:
        def __init__(self, **options):
            self.options, self.asked = options, []
            made.append(self)

        def fit(self, prompts, answers):
            self.prompts, self.known = prompts, dict(zip(prompts, answers, strict=True))
            return 1.0

        def answers(self, prompts):
            self.asked += prompts
            return list(map(self.known.get, prompts))

        def describe(self):
            return [f"recall {len(self.known)} answers"]

        def erase(self):
            self.known = {}

    monkeypatch.setattr(learners, "RAMTransformer", Memoriser)
    return made


@pytest.fixture
def files(here):
    path = write("a.jsonl", jsonl({"prompt": str(n), "answer": n % 7} for n in range(100)))
    return {"train": path, "test": path}


def test_nested_items_are_flattened_with_separators():
    assert flattened([("a", "b"), ("c",), ("d",)], ".", "?") == list("ab.c.d?")
    assert flattened("ab", ".", "?") == ["a", "b"]


def test_babi_is_read_as_plain_words_with_no_supporting_facts(fitted, here):
    for part in ("train", "test"):
        for name in ("qa1_single-supporting-fact", "qa2_two-supporting-facts"):
            write(f"{name}_{part}.txt", "1 Ada ran.\n2 Bo sat.\n3 Who ran? \tAda\t1\n")
    result = tallylm.task("babi", data=here, only="2", **RAM)
    (model,) = fitted
    assert model.known == {("ada", "ran", ".", "bo", "sat", ".", "who", "ran", "?"): ("ada",)}
    assert list(result.table) == ["2 two supporting facts", "mean"]
    assert result.table["mean"] == {"mean": 1, "worst": 1, "baseline": 1}


def test_sorting_is_flat_and_arithmetic_keeps_its_columns(fitted):
    assert "length 64, computed" not in tallylm.task("sorting", examples=1, **RAM).table
    assert "columns" in tallylm.task("arithmetic", examples=1, **RAM).structure
    for prompt, answer in fitted[0].known.items():
        assert "".join(answer).split(",")[:-1] == sorted("".join(prompt).split(",")[:-1])
    assert fitted[1].known[("9", "8"), "="] == ("7", "1")


def test_a_drawn_task_gets_a_fixed_set_and_a_networks_tests(fitted):
    result = tallylm.task("brackets", examples=3, seconds=7, seed=4, **RAM)
    (model,) = fitted
    assert (len(model.prompts), model.options) == (10_000, {"seed": 4, "seconds": 7})
    splits = Brackets(examples=3, model="ram-transformer").splits(Random("test 4")).values()
    assert model.asked == [tuple(e.prompt) for split in splits for e in split.examples]
    assert (result.detail["model"], result.detail["variant"]) == ("ram-transformer", "first-error")


@pytest.mark.parametrize(("control", "score"), [(None, 1), ("renamed", 1), ("erased", 0)])
def test_custom_trains_on_every_row(control, score, fitted, files):
    result = tallylm.task("custom", control=control, **files, **RAM)
    assert (result.score, result.detail["training_examples"]) == (score, 100)
    assert result.detail["programs"] == {"custom": ["recall 100 answers"]}
    assert (("4", "2") in fitted[0].prompts) == (control != "renamed")


def test_shuffled_answers_fall_to_the_baseline(fitted, files):
    assert tallylm.task("custom", control="shuffled", **files, **RAM).score < 0.25


def test_the_command_prints_a_single_program(here, cli):
    path = write("a.jsonl", jsonl({"prompt": str(n**3), "answer": n**3} for n in range(100)))
    options = {"train": path, "test": path} | RAM
    arguments = [word for name, value in options.items() for word in (f"--{name}", value)]
    program = cli("task", "custom", *arguments).partition("program:\n")[2]
    assert program.startswith("  head 1 starts at the left edge")
    assert program.endswith("\n  output: copy the token at head 1\n")


def test_the_ram_transformer_needs_no_pytorch(files):
    code = (
        "import sys, tallylm; tallylm.task('custom', train='a.jsonl', test='a.jsonl', seeds=1, "
        "model='ram-transformer', seconds=1); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("control", [None, "renamed", "erased", "shuffled"])
def test_the_ram_transformer_learns_and_falls_under_the_controls(control):
    options = {"examples": 10, "training_examples": 300, "control": control, **RAM}
    seconds = 2 if control == "shuffled" else None
    result = tallylm.task("chomsky", only="reverse", seconds=seconds, **options)
    learns = control in (None, "renamed")
    assert result.table["reverse"]["exact"] == learns
    assert result.score == 1 if learns else result.score < result.baseline + 0.1


def test_a_specialist_is_named_as_one():
    result = tallylm.task("parity", model="specialist", seeds=1, examples=2)
    assert result.structure.startswith("the specialist Transducer: one sweep")
    assert result.detail["seconds_a_fit"] == result.detail["fits"][0]["seconds"] > 0
    assert tallylm.list_tasks()["scan"].endswith("Default model: specialist.")


@pytest.mark.parametrize("model", ["gpt", "looped"])
def test_a_network_writes_in_batches_what_it_writes_alone(model):
    import torch

    from tallylm.models.neural.design import design_of
    from tallylm.models.neural.network import Transformer
    from tallylm.tasks.network_learner import greedy_answers
    from tallylm.tasks.prompted_rows import END, Coder

    coder, rng = Coder("abcd"), Random(0)
    shape = design_of(model, width=16, heads=2, init="plain").shape
    network = Transformer.seeded(shape, coder.vocabulary, 0).requires_grad_(False)
    network.head.weight.normal_(generator=torch.Generator().manual_seed(3))
    network.head.bias[:END] = -100
    prompts = [rng.choices("abcd", k=rng.randint(0, 12)) for _ in range(40)]
    most, expected = [rng.randint(1, 9) for _ in prompts], []
    for prompt, limit in zip(prompts, most, strict=True):
        tokens, answer = coder.rows([Example(prompt, "")]).inputs[0].tolist(), ()
        while len(answer) < limit:
            if (token := network(torch.tensor([tokens]))[0, -1].argmax()) == END:
                break
            tokens, answer = [*tokens, token], (*answer, "abcd"[token - END - 1])
        expected.append(answer)
    assert len(set(expected)) > 8
    assert greedy_answers(network, coder, prompts, most) == expected


@pytest.mark.parametrize(("control", "score"), [(None, 1), ("erased", 0)])
def test_a_network_learns_a_solvers_task(control, score, here):
    for part in ("train", "test"):
        write(Path(f"tasks_{part}_simple.txt"), "IN: dax OUT: R\nIN: dax fep OUT: R R\n")
    options = {"model": "gpt", "seeds": 1, "steps": 60, "control": control, **QUICK}
    assert tallylm.task("scan", data=here, **options).score == score


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("addition --model ram-transformer --steps 5", "--steps is not an option of task addition"),
        ("joint --model ram-transformer --set width=8", "with --model ram-transformer"),
        ("addition --model ram-transformer --seconds 0", "--seconds must be above 0"),
        ("addition --model specialist", "--model takes ram-transformer, gpt or looped here"),
        ("addition --control erased", "--control needs --model ram-transformer"),
        ("parity --model specialist --seconds 5", "with --model specialist"),
        ("parity --model gpt --loops 2", "needs --model looped"),
        ("custom --training-examples 9", "--training-examples is not an option"),
        ("chomsky --only parity,chess", "not 'chess'"),
        ("chomsky --training-examples 0", "--training-examples must be from 1"),
        ("deduction --model ram-transformer --data .", "needs --model specialist"),
    ],
)
def test_mistakes_are_named(arguments, cause, cli, here):
    assert cause in cli.refuses("task", *arguments.split())
