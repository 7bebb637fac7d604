import json
import random
from itertools import product

import numpy as np
import pytest

import tallylm
from tallylm.decoding.generation import state_after
from tallylm.text.prefixes import tokens_of

from support import prose

NEWS = [
    *["the United States, and don't go"] * 4,
    *["in the United States."] * 3,
    *["the United Stars (café) shine"] * 2,
    "the United Kingdom",
    "мы живём в Москве",
]
TOKENS = ["char", "byte", "word", "bpe:300"]


def texts_of(words):
    return [word.text for word in words]


@pytest.fixture(scope="module", params=TOKENS)
def news(request):
    return tallylm.fit(NEWS * 5, "kn", order=12, tokens=request.param, docs="line")


@pytest.mark.parametrize(
    ("prompt", "text", "rest"),
    [
        ("the United Sta", "States", "tes"),
        ("the United ", "States", "States"),
        ("the United States", "States", ""),
        ("one line\r\nthe United States,", "and", " and"),
        ("the United States, and do", "don't", "n't"),
        ("the United States, and don'", "don't", "t"),
        ("the United Stars (", "café", "café"),
        ("мы живём в Мо", "Москве", "скве"),
        ("", "the", "the"),
    ],
)
def test_whole_words_with_any_tokens(news, prompt, text, rest):
    words = news.complete(prompt, k=3)
    assert (words[0].text, words[0].rest) == (text, rest)
    assert all((prompt + word.rest)[word.start :] == word.text for word in words)
    logs = [word.log_prob for word in words]
    assert logs == sorted(logs, reverse=True)
    assert np.exp(logs).sum() <= 1 + 1e-9


def test_a_word_adds_up_over_the_marks_that_follow_it():
    model = tallylm.fit(NEWS, "kn", order=2)
    probs = dict(zip(model.vocabulary, np.exp(model.next_log_probs("United")), strict=True))
    states, stars = probs["States,"] + probs["States."], probs["Stars"]
    words = model.complete("United Sta")
    assert texts_of(words) == ["States", "Stars"]
    assert np.exp([word.log_prob for word in words]) == pytest.approx(
        np.array([states, stars]) / (states + stars)
    )
    assert model.complete("United Zz") == []
    after_unknown = model.complete("Zzz,", k=1)[0]
    assert (after_unknown.rest, after_unknown.start) == (" " + after_unknown.text, 5)


def test_the_search_finds_what_trying_every_word_finds():
    rng = random.Random(0)
    text = " ".join(
        "".join(rng.choices("abc", [5, 3, 1], k=rng.randint(1, 4))) for _ in range(2000)
    )
    model = tallylm.fit(text, tokens="char", effort="fast")
    rests = ["".join(each) for size in range(6) for each in product("abc", repeat=size)]
    logs = model.score([rest + " " for rest in rests], context="ab a", end=False).log_prob
    best = np.argsort(-logs)[:8]
    words = model.complete("ab a", k=8)
    assert texts_of(words) == ["a" + rests[index] for index in best]
    assert [word.log_prob for word in words] == pytest.approx(logs[best], abs=0.01)


@pytest.fixture(scope="module", params=["char+byte", "byte", "bpe:300"])
def holder(request):
    """A model that holds its text."""
    return tallylm.fit(NEWS * 5, tokens=request.param, docs="line")


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("the United Sta", {"States", "Stars"}),
        ("the United States", {"States"}),
        ("the United Zz", set()),
        ("THE UNITED KIN", {"KINGDOM"}),
        ("Shi", {"Shine"}),
        ("and don’", {"don’t"}),
        ("Stars (cafe\u0301", {"cafe\u0301"}),
        ("мы живём в Мо", {"Москве"}),
        ("Stan and the United Sta", {"States", "Stars", "Stan"}),
        ("Stan, " + "the United Kingdom, " * 60 + "Sta", {"States", "Stars", "Stan"}),
    ],
    ids=lambda value: ascii(value)[:24] if isinstance(value, str) else "",
)
def test_ram_makes_up_no_word(holder, prompt, words):
    assert set(texts_of(holder.complete(prompt, k=8))) == words


def test_a_word_is_offered_with_one_apostrophe_alone(holder):
    assert sum(word[:3] == "don" for word in texts_of(holder.complete("and don", k=8))) == 1


def test_words_with_the_rarest_letters_are_known():
    rare = [f"qu{chr(0xAC00 + n)}z" for n in range(300)]  # more than the held text tells apart
    words = random.Random(0).choices(["the", "cat", "sat", "on", "mat"], k=5000)
    model = tallylm.fit(" ".join([*words, *rare, "left—right", *rare[::-1], "so—so"]))
    assert all(texts_of(model.complete(word[:3])) == [word] for word in rare[::37] + rare[-1:])
    assert texts_of(model.complete("the rig")) == ["right"]


@pytest.mark.parametrize("tokens", ["char", "byte", "bpe:270"])
def test_without_spaces_a_word_ends_where_the_model_is_unsure(tokens):
    cities, deeds = ["北京", "上海", "广州"], ["工作", "学习", "旅游", "吃饭"]
    lines = [f"我们在{city}{deed}。" for city in cities for deed in deeds]
    model = tallylm.fit(lines * 9, "kn", order=12, tokens=tokens, docs="line")
    assert sorted(texts_of(model.complete("我们在", k=3))) == sorted(cities)
    assert model.complete("我们在北")[0].rest == "京"


@pytest.mark.parametrize(
    ("tokens", "docs"), [("char+byte", "file"), ("word", "line"), ("bpe:400", "file")]
)
def test_a_cursor_follows_any_edits(tokens, docs, ram):
    model = ram if docs == "file" and tokens == "char+byte" else None
    model = model or tallylm.fit(prose()[:9000].split("\n"), "kn", tokens=tokens, docs=docs)
    rng, source, cursor = (
        random.Random(0),
        " ".join(prose()[:30_000].split()),
        model.cursor(recency=True),
    )
    text = ""
    for _ in range(60):
        start, size = rng.randrange(20_000), rng.choice([1, 1, 3, 40, 700])
        edit = rng.choice(["type", "type", "type", "backspace", "replace"])
        if edit == "type":
            cursor.type(more := source[start : start + size] + "\n" * (rng.random() < 0.1))
            text += more
        elif edit == "backspace":
            cursor.backspace(size)
            text = text[:-size]
        else:
            cursor.replace(text := text[: len(text) // 3] + "é" + text[len(text) // 3 + 1 :])
        read = text.rpartition("\n")[2] if docs == "line" else text
        fresh = state_after(model.running, tokens_of(read, model.tokenizer, opened=True))
        assert cursor.text == text
        np.testing.assert_allclose(cursor.next_log_probs(), fresh.next_log_probs(), atol=1e-5)
        if size == 3:
            assert cursor.complete(2) == model.cursor(text, recency=True).complete(2)


def test_mistakes_leave_a_cursor_as_it_was(ram):
    cursor = ram.cursor("the")
    for call, value in [
        (cursor.type, 3),
        (cursor.type, "\ud800"),
        (cursor.backspace, -1),
        (cursor.complete, 0),
        (cursor.accept, "x"),
    ]:
        with pytest.raises(tallylm.TallyError):
            call(value)
    assert cursor.text == "the"


def test_the_command(cli):
    tallylm.fit(NEWS, "kn", output="news.tally")
    lines = cli("complete", "news.tally", "--prompt", "the United Sta").splitlines()
    assert [line.split("\t")[0] for line in lines] == ["States", "Stars"]
    printed = cli("complete", "news.tally", "--prompt", "the United Sta", "-k", 1, "--json")
    assert [word["rest"] for word in json.loads(printed)["completions"]] == ["tes"]
