from random import Random

import pytest

from tallylm.tasks.chomsky import GENERATORS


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
