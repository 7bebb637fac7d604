"""A `RAMTransformer` with no blocks grows a program, which must hold on far longer prompts."""

import pickle
import re
from functools import cache
from itertools import accumulate
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from tallylm import ModelFileError, OptionError, ramnet
from tallylm._io import store
from tallylm._runtime.parallel import limit_threads
from tallylm.ramnet.programs import annealing, columns, links
from tallylm.ramnet.programs.heads import POP, PUSH, Rule, Steered
from tallylm.ramnet.programs.program import Form, Program
from tallylm.ramnet.programs.stream import EDGE, NO_SYMBOL, TOKEN, Stream

LETTERS = "abcdefghij"


def of_strings(function, alphabet=LETTERS):
    def draw(rng, size):
        text = "".join(rng.choices(alphabet, k=size))
        return text, function(text)

    return draw


def recall(rng, size):
    values = {"".join(rng.choices(LETTERS, k=3)): rng.choice("0123456789") for _ in range(size)}
    key = rng.choice(list(values))
    return ",".join(f"{k}={v}" for k, v in values.items()) + "?" + key, values[key]


def expression(rng, size):
    if size < 2:
        return (value := rng.choice("01")), value
    cut, operator = rng.randint(1, size - 1), rng.choice("&|>")
    (left, a), (right, b) = expression(rng, cut), expression(rng, size - cut)
    return f"({left}{operator}{right})", {"&": min(a, b), "|": max(a, b), ">": str(+(a > b))}[
        operator
    ]


def story(rng, size):
    people, places = ["Ann", "Bo", "Cy", "Di"], ["home", "work", "school", "town"]
    moves = [(rng.choice(people), rng.choice(places)) for _ in range(size + 1)]
    asked = rng.choice(moves)[0]
    told = "".join(f"{who} {rng.choice(['is', 'now is'])} at {where} . " for who, where in moves)
    return f"{told}where is {asked} ?".split(), [dict(moves)[asked]]


def running_parity_of_capitals(text):
    odd = accumulate(map(str.isupper, text), lambda a, b: a != b)
    return "".join(c.lower() if flag else "-" for c, flag in zip(text, odd, strict=True))


PROGRAMS = {
    "reverse": of_strings(lambda s: s[::-1]),
    "sort": of_strings(lambda s: "".join(sorted(s))),
    "vowels first": of_strings(lambda s: "".join(sorted(s, key=lambda c: c not in "aei"))),
    "drop vowels": of_strings(lambda s: re.sub("[aei]", "", s)),
    "twice": of_strings(lambda s: s + s),
    "ones modulo 3": of_strings(lambda s: str(s.count("1") % 3), "01"),
    "increment": of_strings(lambda s: f"{int(s, 2) + 1:0{len(s)}b}", "01"),
    "toggle": of_strings(running_parity_of_capitals, "abAB"),
    "count": of_strings(lambda s: str(s.count("a")), "aab"),
    "last words": of_strings(lambda s: " ".join(w[-1] for w in s.split()), "abc  "),
    "recall": recall,
    "expression": expression,
    "story": story,
}


def examples(name, count=400, sizes=(1, 16), seed=0):
    rng = Random(seed)
    return zip(*(PROGRAMS[name](rng, rng.randint(*sizes)) for _ in range(count)), strict=True)


def fitted(prompts, answers, **options):
    model = ramnet.RAMTransformer(**options)
    model.fit(prompts, answers)
    return model


@cache
def grown(name):
    return fitted(*examples(name))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_holds_on_longer_prompts_and_after_saving(name, here):
    model = grown(name)
    prompts, answers = examples(name, 40, (60, 120), seed=1)
    model.save("program.tally")
    for each in (model, ramnet.load("program.tally"), pickle.loads(pickle.dumps(model))):
        assert each.answers(prompts) == list(map(tuple, answers))
        assert each.describe() == model.describe()


def test_a_program_is_told_in_words_and_traced():
    model = fitted(*examples("reverse"))
    assert model.describe() == [
        "head 1 starts at the left edge and goes right to the edge, then 1 left. "
        "After each step it goes 1 left.",
        "output: copy the token at head 1",
    ]
    assert model.trace("abc") == {"head 1": [2, 1, 0, -1]}
    assert model("ünseen 文字") == "字文 neesnü"
    assert model("") == ""


def test_a_few_wrong_answers_do_not_change_the_program():
    prompts, answers = examples("reverse")
    noisy = [answer if n % 20 else "".join(sorted(answer)) for n, answer in enumerate(answers)]
    assert fitted(prompts, noisy, seconds=1)(LETTERS * 9) == (LETTERS * 9)[::-1]


def test_threads_do_not_change_the_program():
    programs = []
    for threads in (1, 3):
        with limit_threads(threads):
            programs.append(fitted(*examples("drop vowels"), seed=5).describe())
    assert programs[0] == programs[1]


def test_an_erased_model_has_no_answer():
    model = fitted(*examples("sort"))
    model.erase()
    assert model.answers(["cab", ""]) == [None, None]


def test_erasing_empties_the_tables_below_the_output_too():
    model = fitted(*examples("expression"))
    assert any("cells by" in line for line in model.describe())
    model.erase()
    assert not any("cells by" in line for line in model.describe())


def test_answers_come_in_the_form_that_they_were_given():
    rng = np.random.default_rng(0)
    rows = [rng.integers(2, size=(rng.integers(1, 9), 4)) for _ in range(50)]
    longer = rng.integers(2, size=(40, 4))
    assert np.array_equal(fitted(rows, [row[::-1] for row in rows])(longer), longer[::-1])
    mixed = [[n % 3, "x", None, n % 5][: 1 + n % 4] for n in range(40)]
    assert fitted(mixed, mixed)([None, 7.5, "y"]) == (None, 7.5, "y")


@pytest.mark.parametrize(
    ("prompts", "answers"),
    [([""], [""]), (["a"], ["b"]), (["", ""], ["x", "x"]), (["ab", "b", ""], ["", "", ""])],
)
def test_the_least_of_examples(prompts, answers):
    assert list(map(fitted(prompts, answers), prompts)) == answers


def test_a_large_vocabulary():
    rng = Random(0)
    prompts = [[f"w{rng.randrange(5000)}" for _ in range(rng.randint(1, 9))] for _ in range(600)]
    model = fitted(prompts, [prompt[1:] for prompt in prompts])
    assert model(["new", "words", "w7"]) == ("words", "w7")


def test_mistakes_are_named():
    with pytest.raises(OptionError, match="a target for each"):
        fitted(["a", "b"], ["a"])
    with pytest.raises(OptionError, match="is a sequence"):
        fitted(["a", "b"], [0, 1])
    with pytest.raises(OptionError, match="fit a RAMTransformer"):
        ramnet.RAMTransformer()("abc")
    with pytest.raises(OptionError, match="a list of prompts"):
        fitted(["ab"], ["ab"]).answers("abc")


@pytest.mark.parametrize(
    ("name", "pattern", "damage"),
    [
        ("ones modulo 3", r"('moves': {'tuple': \[{'tuple': \[)\d", r"\g<1>77"),
        ("drop vowels", r"'part': 'Offset', 'state': {[^}]*}", "'part': 'Tally', 'state': {}"),
        ("reverse", r"'part': 'Offset', 'state': {[^}]*}", "'part': 'Tally', 'state': {}"),
    ],
)
def test_a_file_that_would_send_a_head_astray_is_refused(name, pattern, damage, here):
    grown(name).save("program.tally")
    settings, arrays, _ = store.read(here / "program.tally")
    changed, count = re.subn(pattern, damage, repr(settings))
    assert count
    store.write(here / "damaged.tally", eval(changed), arrays)
    with pytest.raises(ModelFileError, match="damaged"):
        ramnet.load("damaged.tally")


# In "ab,ba,c" the symbols are a=1, b=2, c=3 and the comma 4. Positions 0 and 8 are the edges.
RANK = columns.Rank(((1,), (2,), (3,), (4,)), True)
BY_HAND = [
    (links.Offset(1, 4), [1, 2, 8, 4, 5, 8, 7, 8, 8]),
    (links.Cycle(4), [1, 2, 1, 4, 5, 4, 7, 7, 7]),
    (links.Seek(4, False), [0, 0, 0, 0, 3, 3, 3, 6, 6]),
    (links.Skip(RANK), [4, 1, 3, 6, 5, 5, 8, 8, 8]),
    (links.Match("previous"), [0, 0, 0, 0, 2, 1, 3, 0, 0]),
    (links.Match("next"), [8, 5, 4, 6, 8, 8, 8, 8, 8]),
    (links.Match("first", columns.Read(links.Offset(1)), 4), [0, 5, 2, 0, 2, 5, 0, 0, 0]),
    (links.Ordered(RANK), [1, 5, 4, 6, 7, 2, 8, 3, 8]),
    (links.Extreme(RANK, True), [0, 0, 1, 2, 3, 3, 3, 6, 6]),
    (links.Aligned(4, False), [8, 4, 5, 8, 7, 8, 8, 1, 8]),
    (links.Aligned(NO_SYMBOL, True), [8, 7, 6, 5, 4, 3, 2, 1, 0]),
    (links.Stacked((4,), (1, 2, 3)), [0, 0, 1, 2, 1, 4, 5, 4, 7]),
]


def test_a_steered_head_reads_what_it_pushed():
    """It pushes each letter, and at a comma reads the latest that is left."""
    right = links.Offset(1)
    rules = Rule(TOKEN, 1 << 4 | 1, TOKEN, right, 0, POP), Rule(None, -1, None, right, 0, PUSH)
    head = Steered(links.Chain((right,)), (rules,), 0.0)
    assert Stream([[1, 2, 4, 2, 1, 4, 3]], [6])[head].tolist() == [2, 5, 7, 4, 1, 8]


@pytest.mark.parametrize(("link", "expected"), BY_HAND, ids=lambda value: type(value).__name__)
def test_a_link_points_where_it_should_in_each_prompt(link, expected):
    stream = Stream([[1, 2, 4, 2, 1, 4, 3]] * 2, [1, 1])
    assert stream[link].tolist() == [*expected, *(position + 9 for position in expected)]
    assert stream[TOKEN][:3].tolist() == [0, 1, 2]


def test_new_symbols_take_their_place_in_the_alphabet_whatever_the_batch():
    rng = Random(0)
    words = ["".join(rng.choices("acegikm", k=rng.randint(1, 9))) for _ in range(200)]
    model = fitted(words, ("".join(sorted(word)) for word in words))
    assert model.answers(["zbd", "dbac"]) == [tuple("bdz"), tuple("abcd")]
    assert model("dbac") == "abcd"


def test_a_program_that_explains_little_gives_up_on_an_answer_soon():
    """Its tables only ever say what follows the last symbol written, and so never stop."""
    stream = Stream.of([[1]] * 3 + [[1] * 40], [[1] * 50, [1] * 60, [1] * 70, [1] * 80])
    program = Program(stream, [columns.Previous(1)], Form())
    assert program.most_steps == 81
    assert program.wrong(stream).all()
    assert program.answers([[1] * 400], None) == [None]


def test_annealing_keeps_no_detour_to_a_heads_start():
    """Here the last space is also the second, which a longer prompt would belie."""
    space, prompts = 1, [[2, 1, 3, 3, 1, 2], [3, 3, 1, 2, 1, 2, 2, 3]]
    stream = Stream.of(prompts, prompts)
    ahead, back, end = links.Seek(space, True), links.Seek(space, False), links.Seek(EDGE, True)
    rows = [links.STAY, links.Offset(1), ahead, back, end]
    prices = np.array([0.0, 1, 5, 2, 1])
    problem = SimpleNamespace(offsets=stream.offsets, link_prices=prices)
    for start, cheapest in [([1, 2, 2], [4, 3, 0]), ([0, 2, 0], [0, 2, 0])]:
        found = annealing._cheapest_start(np.array(start), stream.table(rows), problem)
        assert found.tolist() == cheapest
