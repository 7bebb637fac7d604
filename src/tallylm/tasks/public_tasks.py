"""Tasks on public reasoning data. Each has a reader and a class.

babi       the 20 bAbI tasks (Weston et al., 2015), with 1,000 training questions each
scan       SCAN (Lake and Baroni, 2018): commands into actions
listops    ListOps (Nangia and Bowman, 2018), with its parse brackets removed
deduction  ProofWriter, and proofs from random Horn rules, deeper than any that were shown
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

from tallylm._base import progress
from tallylm._base.errors import InputError, require
from tallylm.ramnet.solvers import Chainer, Rewriter, StoryReader, TreeFolder
from tallylm.tasks import datasets
from tallylm.tasks.base import Example, Split, TaskResult
from tallylm.tasks.datasets import Location, lines_of, locate, locate_pairs
from tallylm.tasks.learners import Problem
from tallylm.tasks.solver_tasks import GeneratedTask
from tallylm.tasks.trials import ExampleTask, Trial, checked_count, chosen, with_mean

# bAbI
_PASS = 0.95
_TAUGHT = ", taught"
_LINE = re.compile(r"(\d+)\s+([^\t]+)(?:\t+([^\t]+)\t+([\d\s]+))?")

Story = list[tuple[Example, list[int]]]
"""Its questions, each with the numbers of its supporting sentences."""

# SCAN: each split, and its name in the files
_SPLITS = {"simple": "simple", "length": "length", "add jump": "addprim_jump"}

# ListOps
OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "[MIN": min,
    "[MAX": max,
    "[MED": lambda values: int(median(values)),
    "[SM": lambda values: sum(values) % 10,
}
_NAMES, _DIGITS = list(OPERATORS), "0123456789"
_DEEPEST, _SHALLOW = 19, 4

# Deduction
_TRAINED_DEPTH, _TESTED_DEPTHS = 2, (2, 4, 6, 8, 10)
_ANYTHING = ("something", "someone", "it", "they")
_IS = re.compile(r"(?:(.+?) (?:is|are) )?(not )?(\w+)")
_DOES = re.compile(r"(.+?) (does not |do not )?(\w+?)s? (the .+)")
_ALL = re.compile(r"(?:all )?(.+) (?:things|people) are (.+)")

Rule = tuple[str, ...]
"""Its conditions, then its conclusion. A fact has no conditions."""


def read_babi(path: Path) -> list[Story]:
    """A word is a run of letters or digits, in lower case. That is all the parsing there is."""
    stories: list[Story] = []
    sentences: dict[int, tuple[str, ...]] = {}
    for line, where in lines_of(path):
        found = _LINE.fullmatch(line.lower())
        if not found or not (stories or found[1] == "1") or (not found[3] and "?" in line):
            raise InputError(f"{where}: expected a number and a sentence, or a question with tabs")
        if found[1] == "1":
            stories.append([])
            sentences = {}
        words = tuple(re.findall(r"\w+", found[2]))
        if not found[3]:
            sentences[int(found[1])] = words
        elif sentences.keys() >= (supports := set(map(int, found[4].split()))):
            example = Example((*sentences.values(), words), tuple(re.findall(r"\w+", found[3])))
            stories[-1].append((example, [i for i, n in enumerate(sentences) if n in supports]))
        else:
            raise InputError(f"{where}: a supporting fact is not in the story")
    if not any(stories):
        raise InputError(f"{path} holds no questions")
    return stories


class Babi(ExampleTask):
    """bAbI's 20 kinds of question on short stories."""

    default_model = "ram-transformer"
    solver = StoryReader
    reference = "MemNN, with supporting facts: 0.93; MemN2N: 0.876; LSTM: 0.49"
    structure = (
        "sentences of words; rules that find word classes and join names; up to 3 hops to the "
        "latest, earlier, next or all sentences with an equal word; wires for equality, order and "
        "recency; copy a word or recall an answer; lists joined in story order"
    )
    separators = ".", "?"

    def __init__(
        self, *, data: Location | None = None, only: str | None = None, **options: Any
    ) -> None:
        """`only` lists the numbers of the tasks to run."""
        super().__init__(**options)
        found = (re.fullmatch(r"(babi/en/qa(\d+)_(.+)_)train.txt", name) for name in datasets.FILES)
        numbered = sorted((int(match[2]), match[3], match[1]) for match in found if match)
        numbers = chosen(only, [str(number) for number, *_ in numbered])
        patterns = {
            f"{n} {name.replace('-', ' ')}": start + "{}.txt"
            for n, name, start in numbered
            if str(n) in numbers
        }
        self.files = locate_pairs(data, patterns)

    def problems(self, seed: int) -> Iterator[Problem]:
        rng = Random(seed)
        for name, (train, test) in self.files.items():
            stories = read_babi(train)
            questions = [pair for story in rng.sample(stories, len(stories)) for pair in story]
            examples, supports = map(list, zip(*questions, strict=True))
            split = Split([example for story in read_babi(test) for example, _ in story], False)
            yield Problem(name, examples, {name: split})
            if self.is_specialist:
                taught = name + _TAUGHT
                yield Problem(taught, examples, {taught: split}, {"supports": supports})

    def trial(self, seed: int) -> Trial:
        trial = with_mean(super().trial(seed), self.files, "mean")
        if not self.is_specialist:
            return trial
        return with_mean(trial, [name + _TAUGHT for name in self.files], "mean" + _TAUGHT, False)

    def result(self, trials: Sequence[Trial]) -> TaskResult:
        result = super().result(trials)
        table = {name: result.table[name] for name in (*self.files, "mean")}
        detail: dict[str, Any] = {
            "tasks": len(self.files),
            "passed": sum(table[name]["mean"] >= _PASS for name in self.files),
        }
        if self.is_specialist:
            for name, row in table.items():
                row["taught"] = result.table[name + _TAUGHT]["mean"]
            detail["mean_with_supporting_facts"] = table["mean"]["taught"]
        return replace(result, table=table, detail=detail | result.detail)


def read_scan(path: Path) -> list[Example]:
    examples = []
    for line, where in lines_of(path):
        if not (found := re.fullmatch(r"in:\s(.+)\sout:\s(.+)", line.lower())):
            raise InputError(f"{where}: a line reads IN: command OUT: actions")
        examples.append(Example(tuple(found[1].split()), tuple(found[2].split())))
    return examples


class Scan(ExampleTask):
    """SCAN: commands into sequences of actions."""

    default_model = "specialist"
    solver = Rewriter
    reference = "neural-symbolic stack machine: 1.00; plain seq2seq fails length and add jump"
    structure = (
        "SCAN's word order: operators follow a value or stand between two, and one joins "
        "neighbours; a stack; templates; a preference for short templates and for binding from "
        "the left; new words one at a time"
    )

    def __init__(self, *, data: Location | None = None, **options: Any) -> None:
        super().__init__(**options)
        patterns = {name: f"scan/tasks_{{}}_{stem}.txt" for name, stem in _SPLITS.items()}
        self.files = locate_pairs(data, patterns)

    def problems(self, seed: int) -> Iterator[Problem]:
        for name, (train, test) in self.files.items():
            yield Problem(
                name, list(dict.fromkeys(read_scan(train))), {name: Split(read_scan(test))}
            )


def listops_example(rng: Random, deepest: int) -> Example:
    tokens: list[str] = []

    def operator(depth: int) -> int:
        tokens.append(name := _NAMES[rng.getrandbits(2)])
        values = []
        for _ in range(2 + rng.getrandbits(2)):
            if depth > 1 and rng.random() < 0.25:
                values.append(operator(depth - 1))
            else:
                values.append(int(10 * rng.random()))
                tokens.append(_DIGITS[values[-1]])
        tokens.append("]")
        return OPERATORS[name](values)

    value = operator(deepest)
    return Example(tuple(tokens), (_DIGITS[value],))


def depth_of(tokens: Sequence[str]) -> int:
    return max(accumulate(token.startswith("[") - (token == "]") for token in tokens))


def read_listops(path: Path) -> list[Example]:
    examples = []
    for line, where in lines_of(path):
        answer, *tokens = (token for token in line.upper().split() if token not in ("(", ")"))
        if not tokens:
            raise InputError(f"{where}: a line is an answer, a tab and an expression")
        examples.append(Example(tuple(tokens), (answer,)))
    return examples


class ListOps(ExampleTask):
    """ListOps: nested list operations, learned from their answers alone."""

    default_model = "specialist"
    solver = TreeFolder
    reference = "LSTM: 0.744; TreeLSTM, given the parse: 0.987"
    structure = (
        "a stack; lists that open with an operator and close; the answer symbols are the values; "
        "a table is folded along a list, or reads two positions of it, sorted"
    )

    def __init__(
        self, *, data: Location | None = None, examples: int = 90_000, **options: Any
    ) -> None:
        """`examples` are generated to train on, unless `data` also has `train_d20s.tsv`."""
        super().__init__(**options)
        self.examples = checked_count(examples, "--examples")
        test = locate(data, "listops/test_d20s.tsv")
        if test is None:
            raise InputError(f"{data} holds no test_d20s.tsv")
        self.test = test
        self.train = None if data is None else locate(data, "listops/train_d20s.tsv")

    def problems(self, seed: int) -> Iterator[Problem]:
        rng = Random(seed)
        test = read_listops(self.test)
        tested = {example.prompt for example in test}

        def training(deepest: int) -> list[Example]:
            if self.train:
                drawn = [e for e in read_listops(self.train) if depth_of(e.prompt) <= deepest]
            else:
                drawn = [listops_example(rng, deepest) for _ in range(self.examples)]
            return [example for example in drawn if example.prompt not in tested]

        yield Problem("any depth", training(_DEEPEST), {"public test": Split(test)})
        if deep := [example for example in test if depth_of(example.prompt) > _SHALLOW]:
            name = f"its deeper rows, trained to depth {_SHALLOW}"
            yield Problem(f"to depth {_SHALLOW}", training(_SHALLOW), {name: Split(deep)})


class _Statement(NamedTuple):
    subject: str
    predicate: str
    target: str
    denied: bool

    def about(self, thing: str) -> str:
        subject = thing if self.subject in _ANYTHING else self.subject
        return f"{subject} {'not ' * self.denied}{self.predicate} {self.target}"


def read_proofwriter(path: Path) -> list[Example]:
    """ProofWriter's templated English as rules over symbols. Nothing here is learned.

    A statement and its denial are two symbols. A rule about "something" is written out for each
    thing that the story names. The question is the pair of its statement and that one's denial.
    """
    try:
        records = json.loads("\n".join(line for line, _ in lines_of(path)))
        examples = [_example(row["context"], row["question"], row["answer"]) for row in records]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not ProofWriter's JSON: {error!r}") from None
    if not examples:
        raise InputError(f"{path} holds no examples")
    return examples


def _example(context: str, question: str, answer: str) -> Example:
    rules = [_rule(text.strip()) for text in context.lower().split(".") if text.strip()]
    (asked,) = _rule(question.lower().rpartition("?")[2].strip(" ."))
    named = (
        name for rule in (*rules, [asked]) for part in rule for name in (part.subject, part.target)
    )
    things = [name for name in dict.fromkeys(named) if name and name not in _ANYTHING]
    ground = (tuple(part.about(thing) for part in rule) for rule in rules for thing in things)
    both = asked.about(""), asked._replace(denied=not asked.denied).about("")
    return Example((*dict.fromkeys(ground), both), (answer,))


def _rule(sentence: str) -> list[_Statement]:
    if sweeping := _ALL.fullmatch(sentence):
        clauses = [*sweeping[1].split(", "), sweeping[2]]
    else:
        clauses = re.split(" and | then ", sentence.removeprefix("if "))
    statements, subject = [], _ANYTHING[0]
    for clause in clauses:
        if found := _IS.fullmatch(clause):
            statements.append(_Statement(found[1] or subject, found[3], "", bool(found[2])))
        elif found := _DOES.fullmatch(clause):
            statements.append(_Statement(found[1], found[3], found[4], bool(found[2])))
        else:
            raise ValueError(f"cannot read {sentence!r}")
        subject = statements[-1].subject
    return statements


def proof_depths(rules: Sequence[Rule]) -> dict[str, int]:
    """The oracle: each symbol that follows, and the least depth of its proof."""
    depths: dict[str, int] = {}
    for depth in range(len(rules)):
        found = [rule[-1] for rule in rules if depths.keys() >= set(rule[:-1])]
        if depths.keys() >= set(found):
            break
        depths = dict.fromkeys(found, depth) | depths
    return depths


def deduction_example(rng: Random, depth: int) -> Example:
    """Two chains of that depth among other rules, and a question about the end of either.

    One is a proof. The other is a near miss: at one level it needs a symbol that nothing gives.
    """

    def fresh(count: int) -> list[str]:
        return [f"{rng.getrandbits(48):x}" for _ in range(count)]

    while True:
        facts, idle, chains = fresh(3), fresh(3), (fresh(depth + 1), fresh(depth + 1))
        rules: list[Rule] = [(fact,) for fact in facts]
        for steps, broken in zip(chains, (-1, rng.randint(0, depth)), strict=True):
            rules += [(steps[0],)] * (broken != 0)
            for level in range(1, depth + 1):
                others = rng.sample([*facts, *steps[: level - 1]], 2)
                others = [idle[0], others[0]] if level == broken else others
                conditions = [steps[level - 1], *others[: rng.randint(level == broken, 2)]]
                rules.append((*rng.sample(conditions, len(conditions)), steps[level]))
        names = [*facts, *idle, *chains[0], *chains[1]]
        sizes = rng.choices((2, 3, 4), k=rng.randint(0, depth + 3))
        rules += [tuple(rng.sample(names, size)) for size in sizes]
        depths, (proved, missed) = proof_depths(rules), (steps[-1] for steps in chains)
        if depths.get(proved) == depth and missed not in depths:
            goal, answer = rng.choice([(proved, "yes"), (missed, "no")])
            return Example((*rng.sample(rules, len(rules)), (goal,)), (answer,))


class Deduction(GeneratedTask):
    """Proofs from if-then rules, learned at depth 2 and tested to depth 10."""

    default_model = "specialist"
    solver = Chainer
    structure = (
        "a set of proved symbols; bits that say which of a sentence's are in it; a loop until "
        "nothing changes. ProofWriter's English is turned into rules by fixed patterns, and plain "
        "forward chaining answers them all with no training"
    )
    separators = ".", "?"

    def __init__(self, *, data: Location | None = None, **options: Any) -> None:
        """`data` holds ProofWriter's `train.json` and `test.json`, for the specialist."""
        super().__init__(**options)
        self.files: list[tuple[Path, Path]] = []
        if not self.is_specialist:
            require(data is None, "--data is ProofWriter's, which needs --model specialist")
            return
        try:
            self.files = list(locate_pairs(data, {"": "proofwriter/{}.json"}).values())
        except InputError as error:
            if data is not None:
                raise
            progress.warn(f"ProofWriter is left out: {error}")

    def problems(self, seed: int) -> Iterator[Problem]:
        rng = Random(seed)
        tests = {
            f"depth {depth}": Split([deduction_example(rng, depth) for _ in range(self.examples)])
            for depth in _TESTED_DEPTHS
        }
        depths = (rng.randint(0, _TRAINED_DEPTH) for _ in range(2000))
        yield Problem("deduction", [deduction_example(rng, depth) for depth in depths], tests)
        for train, test in (map(read_proofwriter, pair) for pair in self.files):
            tests = {"ProofWriter (computed)": Split(test, False)}
            yield Problem("ProofWriter", rng.sample(train, len(train)), tests)
