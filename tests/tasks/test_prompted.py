import json
from itertools import accumulate
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch

import tallylm
from tallylm.models.neural.network import Transformer
from tallylm.tasks import prompted_study as study
from tallylm.tasks.addition import addition_example
from tallylm.tasks.brackets import OPENERS, Brackets, balanced_string, first_error
from tallylm.tasks.custom import Custom
from tallylm.tasks.prompted import Example, PromptTask, Split
from tallylm.tasks.prompted_rows import Coder
from tallylm.tasks.prompted_study import measure

from support import jsonl, write

QUICK = {"width": 16, "heads": 2, "hidden": 24, "batch_tokens": 128, "validations": 2}
SETTINGS = [word for name, value in QUICK.items() for word in ("--set", f"{name}={value}")]


class LastLetter(PromptTask):
    """Name the last letter."""

    symbols = "abcd"

    def draw(self, rng, level):
        prompt = rng.choices(self.symbols, k=rng.randint(1, 5))
        return Example(prompt, prompt[-1:])

    def splits(self, rng):
        return {"all": Split([self.draw(rng, 1) for _ in range(self.examples)])}


@pytest.mark.parametrize(
    ("text", "answer"), [("([)]", "02"), ("(()(", "04"), ("))", "00"), ("([{}])", "--")]
)
def test_worked_examples(text, answer):
    assert first_error(text) == answer


@pytest.mark.parametrize(("generator", "mean_height"), [("cap", 8.2), ("peak", 19.8)])
def test_generators_reach_their_stated_depths(generator, mean_height):
    rng = Random(0)
    texts = [balanced_string(rng, rng.randint(19, 40), 20, generator) for _ in range(1500)]
    heights = [max(accumulate(1 if c in OPENERS else -1 for c in text)) for text in texts]
    assert {first_error(text) for text in texts} == {"--"}
    assert max(heights) <= 20
    assert np.mean(heights) == pytest.approx(mean_height, abs=0.25)


def test_half_are_broken_and_counting_finds_which():
    splits = Brackets(examples=100).splits(Random(0))
    answers = [example.answer for split in splits.values() for example in split.examples]
    assert answers.count("--") / len(answers) == pytest.approx(0.5, abs=0.04)
    assert all(text.startswith(tuple(OPENERS)) or a == "00" for text, a in splits["cap 2"].examples)
    assert Brackets(variant="balanced").facts()["counting_shortcut"] == 1
    assert Coder(Brackets.symbols).vocabulary == 20


def test_sums_are_written_lowest_digit_first():
    prompt, answer = addition_example(Random(0), 3)
    assert (len(prompt), len(answer)) == (7, 4)
    assert int(answer[::-1]) == sum(map(int, prompt.split("+")))


def test_accuracy_is_that_of_greedy_decoding():
    task, coder = LastLetter(**QUICK), Coder("abcd")
    network = Transformer.seeded(task.study.shape, coder.vocabulary, 0).requires_grad_(False)
    network.head.weight.normal_(generator=torch.Generator().manual_seed(3))
    network.head.bias[:2] = -100
    examples = []
    for prompt, _ in task.splits(Random(0))["all"].examples[:60]:
        tokens, answer = coder.rows([Example(prompt, "")]).inputs[0].tolist(), ""
        while len(answer) < 9 and (token := network(torch.tensor([tokens]))[0, -1].argmax()) != 2:
            tokens, answer = [*tokens, token], answer + "abcd"[token - 3]
        examples += [Example(prompt, answer), Example(prompt, answer + "a")] * (len(answer) < 9)
    assert len(examples) > 10
    assert measure(network, task.study.rows, examples, [4])["accuracy"] == [0.5]


@pytest.mark.parametrize("options", [{}, {"model": "gpt"}, {"shared": False, "loops": 2}])
def test_a_plug_in_task_is_learned(options):
    result = tallylm.task(LastLetter, seeds=1, examples=60, steps=100, **QUICK, **options)
    assert result.score == 1
    assert 0.1 < result.baseline < 0.4
    assert len(result.table["all"]) == (1 if options else 6)


def test_brackets_writes_its_figures_and_plots(cli):
    command = [
        "task",
        "brackets",
        "--steps",
        4,
        "--examples",
        2,
        *SETTINGS,
        "--set",
        "halting=true",
    ]
    result = json.loads(cli(*command, "--seeds", 2, "--threads", 2, "--json"))
    names = sorted(path.name for path in Path("brackets-results").iterdir())
    assert names == ["accuracy.png", "fixed-point.png", "result.json", "training.png"]
    assert result == json.loads(Path("brackets-results/result.json").read_text())
    scored = [row for name, row in result["table"].items() if name.startswith(("cap", "peak"))]
    assert len(scored) == 16
    assert result["score"] == min(row[f"{n} loops"] for row in scored for n in (4, 8, 16, 32))
    assert len(result["detail"]["cosine"]["peak 20"]) == 32
    assert 1 <= result["detail"]["halts_after"]["peak 20"] <= 32

    assert "nest of 35" in cli(*command, "--seeds", 1, "--seed", 1, "--threads", 1)
    alone = json.loads(Path("brackets-results-2/result.json").read_text())
    assert alone["detail"]["runs"][0]["splits"] == result["detail"]["runs"][1]["splits"]


def test_a_killed_run_keeps_its_folder_for_itself(cli, monkeypatch):
    def die(*arguments):
        raise KeyboardInterrupt

    command = ["task", "addition", "--seeds", 1, "--examples", 2, *SETTINGS, "--json", "--steps"]
    with monkeypatch.context() as patch:
        patch.setattr(study, "measure", die)
        cli(*command, 3, status=130)
    assert json.loads(cli(*command, 4))["folder"] == "addition-results-2"
    assert json.loads(cli(*command, 3))["folder"] == "addition-results"
    assert "Resuming at step 3" in cli.err
    cli(*command, 3, "--model", "gpt", "-o", "addition-results")
    names = sorted(path.name for path in Path("addition-results").iterdir())
    assert names == ["accuracy.png", "result.json", "training.png"]


def test_a_small_file_still_gets_enough_steps(here):
    path = write("a.jsonl", jsonl({"prompt": str(n), "answer": n % 7} for n in range(100)))
    assert Custom(train=path, test=path).study.recipe.steps == 600


def test_joint_training_reports_both_tasks():
    table = tallylm.task("joint", seeds=1, examples=1, steps=2, model="gpt", **QUICK).table
    assert {"peak 20", "5 digits"} < table.keys()


def test_a_users_own_files(cli):
    pairs = [(f"{a} $ = {b}", b) for a in range(12) for b in range(4)]
    records = [{"Prompt": prompt, "answer": answer} for prompt, answer in pairs]
    write("own/train.jsonl", "\ufeff" + jsonl(records[:40]).replace("\n", "\r\n\r\n"))
    write("own/test.csv", "prompt;answer\n" + "".join(f"{p};{a}\n" for p, a in pairs[39:]))
    command = [
        "task",
        "custom",
        "--data",
        "own",
        "--seeds",
        1,
        "--steps",
        100,
        "--model",
        "gpt",
        *SETTINGS,
    ]
    result = json.loads(cli(*command, "--json"))
    assert result["score"] == 1
    assert result["detail"]["test_prompts_seen_in_training"] == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "a"}', "line 1: no field 'answer'"),
        ('{"prompt": "a", "answer": null}', "line 1: the answer must be text"),
        (json.dumps({"prompt": "a" * 2000, "answer": "b"}), "limit of 1,024"),
        ("\n", "no examples"),
    ],
    ids=["missing", "null", "long", "empty"],
)
def test_bad_files_are_named(content, cause, cli):
    path = write("a.jsonl", content)
    assert cause in cli.refuses("task", "custom", "--train", path, "--test", path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--list"),
        (["chess"], "no task 'chess'"),
        (["custom"], "--train and --test"),
        (["brackets", "--variant", "odd"], "--variant takes"),
        (["brackets", "--model", "ram"], "gpt or looped"),
        (["addition", "--seeds", 0], "--seeds"),
    ],
)
def test_mistakes_are_named(arguments, cause, cli, here):
    assert cause in cli.refuses("task", *arguments)
    assert not list(here.iterdir())


def test_custom_takes_fields_by_name(cli):
    path = write("io.csv", "Input,Output\nab,ba\ncd,dc\n")
    files = "--train", path, "--test", path, "--model", "ram-transformer", "--seeds", 1
    assert "--field" in cli.refuses("task", "custom", *files)
    assert "--answer" in cli.refuses("task", "custom", *files, "--field", "input")
    task = Custom(train=path, test=path, field="input", answer="output", model="ram-transformer")
    assert task.test == [Example("ab", "ba"), Example("cd", "dc")]
    assert "itself" in cli.refuses("task", "custom", *files, "--field", "a", "--answer", "A")


def test_a_custom_prompt_keeps_its_final_newline(here):
    rows = [{"prompt": "ab\n", "answer": "\nba"}, {"prompt": "c", "answer": True}]
    path = write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    task = Custom(train=path, test=path, model="ram-transformer")
    assert task.test == [("ab\n", "\nba"), ("c", "true")]
