from random import Random

import pytest

import tallylm
from tallylm.tasks import learners
from tallylm.tasks.chomsky import GENERATORS, Chomsky, token_accuracy


def lowest_first(bits):
    return int(bits[::-1], 2)


def after_actions(prompt):
    stack = []
    for symbol in prompt:
        if symbol != "x":
            stack.append({"a": "0", "b": "1"}.get(symbol, symbol))
        elif stack:
            stack.pop()
    return "".join(reversed(stack))


def solution(prompt):
    left, right = prompt.split("=")
    (x,) = (x for x in range(5) if eval(left, {"x": x}) % 5 == int(right))
    return x


def missing(prompt):
    twice = prompt.rstrip("#")
    return twice[prompt.index("_") - len(twice) // 2]


def root(prompt):
    bits = ""
    for left in reversed(range((len(prompt) + 1) // 2)):
        bits += str(int(int(bits + "1" + "0" * left, 2) ** 2 <= int(prompt, 2)))
    return bits


def binary(prompt, operator):
    a, b = map(lowest_first, prompt.split(operator))
    return f"{a + b if operator == '+' else a * b:b}"[::-1]


ORACLES = {
    "even-pairs": lambda p: (p.count("01") + p.count("10")) % 2,
    "parity": lambda p: sum(map(int, p)) % 2,
    "cycle-navigation": lambda p: sum(int(step) - 1 for step in p) % 5,
    "simple-arithmetic": lambda p: eval(p) % 5,
    "reverse": lambda p: "".join(reversed(p)),
    "stack-manipulation": after_actions,
    "modular-arithmetic": lambda p: eval(p) % 5,
    "solve-equation": solution,
    "duplicate": lambda p: p + p,
    "missing-duplicate": missing,
    "odds-first": lambda p: "".join(p[i] for i in sorted(range(len(p)), key=lambda i: 1 - i % 2)),
    "binary-addition": lambda p: binary(p, "+"),
    "binary-multiplication": lambda p: binary(p, "*"),
    "square-root": root,
    "bucket-sort": lambda p: "".join(digit * p.count(digit) for digit in "01234"),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_each_answer_is_that_of_a_second_method(name):
    rng = Random(0)
    for length in [*range(3, 42), 499, 500] * 3:
        prompt, answer = GENERATORS[name](rng, length)
        assert len(prompt) == length - (name == "simple-arithmetic" and length % 2 == 0)
        assert answer == str(ORACLES[name](prompt))


@pytest.mark.parametrize(
    ("name", "length", "examples"),
    [
        ("binary-addition", 1, {("0", "0")}),
        ("binary-addition", 2, {("00", "0"), ("10", "1"), ("01", "01")}),
        ("binary-addition", 3, {("1+1", "01")}),
        ("binary-multiplication", 1, {("0", "")}),
        ("binary-multiplication", 2, {("00", "0"), ("10", "0"), ("01", "0")}),
        ("missing-duplicate", 1, {("1", "1")}),
        ("missing-duplicate", 3, {("_0#", "0"), ("0_#", "0"), ("_1#", "1"), ("1_#", "1")}),
        ("solve-equation", 2, {("00", "0")}),
        ("stack-manipulation", 1, {("0", "0"), ("1", "1")}),
        ("square-root", 2, {("01", "1"), ("10", "1"), ("11", "1")}),
    ],
)
def test_the_shortest_examples_are_those_of_the_paper(name, length, examples):
    assert {GENERATORS[name](Random(seed), length) for seed in range(100)} == examples


@pytest.mark.parametrize(
    ("given", "plain", "terminated"),
    [
        ("0110", 1, 1),
        ("0100", 3 / 4, 4 / 5),
        ("01", 2 / 4, 2 / 5),
        ("01101", 1, 4 / 5),
        (None, 0, 0),
    ],
)
def test_each_wanted_token_counts_at_its_position(given, plain, terminated):
    assert token_accuracy(given, "0110", False) == plain
    assert token_accuracy(given, "0110", True) == terminated


def test_it_trains_on_short_strings_and_tests_on_long_ones():
    (problem,) = Chomsky(only="reverse", examples=460).problems(0)
    assert len(problem.train) == 10_000
    assert {len(prompt) for prompt, _ in problem.train} == set(range(1, 41))
    assert [len(prompt) for prompt, _ in problem.tests["reverse"].examples] == [*range(41, 501)]
    assert problem in Chomsky(only="parity,reverse", examples=460).problems(0)


def test_a_network_gets_the_same_examples_but_fewer_long_answers():
    ours, theirs = (
        list(Chomsky(only="parity,reverse", model=model).problems(0))
        for model in ("ram-transformer", "gpt")
    )
    assert (theirs[0], theirs[1].train) == (ours[0], ours[1].train)
    assert theirs[1].tests["reverse"].examples == ours[1].tests["reverse"].examples[2::5]


def test_the_table_has_means_best_seeds_and_counts(monkeypatch):
    class Reverser:
        """Seed 0 reverses. Seed 1 gives up on the last quarter, and so is never exact."""

        def __init__(self, seed):
            self.share = (1, 0.75)[seed]

        def answers(self, prompts):
            return [prompt[::-1][: round(self.share * len(prompt))] for prompt in prompts]

        fit = describe = erase = lambda *_: []

    monkeypatch.setattr(learners, "RAMTransformer", Reverser)
    options = {"seeds": 2, "threads": 1, "training_examples": 50, "examples": 40}
    result = tallylm.task("chomsky", only="reverse,odds-first", **options)
    row = {"mean": 0.875, "worst": 0.75, "baseline": 0.5, "best": 1, "exact": 0.5, "best exact": 1}
    assert result.table["reverse"] == pytest.approx(row, abs=0.02)
    assert result.score == pytest.approx((0.875 + 0.875 / 2) / 2, abs=0.02)
    counts = [result.detail[key] for key in ("tasks", "solved", "solved_by_best_seed")]
    assert counts == [2, 0, 1]
