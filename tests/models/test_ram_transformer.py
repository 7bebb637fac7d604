import json
import math
from random import Random

import numpy as np
import pytest

import tallylm
from tallylm import ramnet
from tallylm.api.program import model_of_program
from tallylm.models.ram_transformer import blend, model
from tallylm.testing import check_model

from support import SMALL_HEADS, encode, held_out_prose, jsonl, prose, write

KIND = "ram-transformer"


@pytest.fixture(scope="module")
def text_model():
    return tallylm.fit(prose()[:60_000], KIND)


def strings(count, longest, seed=0, letters="abcdé"):
    rng = Random(seed)
    return ["".join(rng.choices(letters, k=rng.randint(1, longest))) for _ in range(count)]


@pytest.fixture(scope="module")
def reverser(tmp_path_factory):
    """The file of a model that has learned `abc=>cba`."""
    path = tmp_path_factory.mktemp("models") / "reverse.tally"
    lines = [f"{text}=>{text[::-1]}" for text in strings(100, 8)]
    tallylm.fit(lines, KIND, docs="line", separator="=>", wiring=SMALL_HEADS, output=path)
    return path


def test_it_is_near_ram_and_beats_kneser_ney(text_model, ram):
    kneser_ney = tallylm.fit(prose()[:60_000], "kn", tokens="char+byte", docs="file", order=6)
    ours, best, plain = (
        each.evaluate(held_out_prose()).cross_entropy for each in (text_model, ram, kneser_ney)
    )
    assert ours < 1.1 * best
    assert ours < 0.9 * plain


def test_a_table_learns_the_frequency_in_its_cell():
    """A neuron that has always seen one left turn, where three in four turns go right."""
    paths = blend.Paths(np.arange(4001), np.arange(4000) % 4 > 0)
    readings, beliefs = np.full(4000, 2 << 13 | 128 - 20, np.uint16), np.zeros(4000, np.float32)
    blend.correct(blend.learn_table(readings, paths, beliefs, True), readings, paths, beliefs)
    assert beliefs == pytest.approx(math.log(3), abs=0.05)


def test_heads_copy_what_the_tables_never_saw(text_model):
    (word,) = strings(1, 60, seed=5, letters="qxzjkvw")
    text = f"{word} and {word}"
    with_heads, without = (
        text_model.explain(text, recency=recency).bits[-10:].mean() for recency in (True, False)
    )
    assert with_heads < 1 < 4 < without


def test_evidence_has_the_counts_and_where_a_head_pointed():
    fitted = tallylm.fit("abacad" * 3 + "ab", KIND, tokens="char", wiring=SMALL_HEADS)
    explanation = fitted.explain("cabdab")
    sources = {source["name"]: source for source in list(explanation.records())[-1]["decided_by"]}
    assert (sources["last token"]["counted"], sources["last token"]["of"]) == (4, 10)
    head = sources["head 1: last token"]
    assert (head["pointed_at"], head["tokens_back"]) == ("b", 3)
    assert head["counted"] == head["of"] == pytest.approx(64 / (64 + 3), abs=0.001)
    gained = math.log2(len(fitted.vocabulary)) - explanation.bits
    assert explanation.evidence.attribution.sum(axis=1) == pytest.approx(gained, abs=1e-4)


def test_scores_do_not_depend_on_where_a_long_text_is_cut(text_model, monkeypatch):
    docs = encode(text_model, "(" + held_out_prose()[:3000], "a second text")
    whole = text_model.log_probs(docs)
    monkeypatch.setattr(model, "_SECTION", 700)
    assert (text_model.log_probs(docs) == whole).all()


@pytest.mark.usefixtures("here")
def test_info_says_what_each_part_reads(cli):
    wiring = {"tables": ["1-2 4 rare", "1:6 once"], "heads": [["1-3", 8, 64]]}
    tallylm.fit("a b c", KIND, wiring=wiring, output="m.tally")
    assert [line.removeprefix("program").strip() for line in cli("info", "m.tally").split("\n")][
        -7:-3
    ] == [
        "table 0 counts how often each token occurs",
        "table 1 counts the next token by the last 2 tokens and the token 4 back and the last "
        "uncommon token",
        "table 2 counts the next token by the class of the last token (6 bits), and close repeats "
        "only once",
        "head 1 finds the nearest 8 positions that agree on the last 3 tokens, and reads the next "
        "token; one 64 back counts half",
    ]


def test_a_search_finds_the_token_that_matters():
    rng, letters = np.random.default_rng(0), list("abcde")
    for _ in range(9000):
        letters.append(letters[-5] if rng.random() < 0.7 else rng.choice(list("abcdefgh")))
    train, test = "".join(letters[:8000]), "".join(letters[8000:])
    options = {"tokens": "char", "wiring": {"tables": ["1"]}}
    found = tallylm.search_wiring(train, KIND, evaluations=120, **options).model
    plain = tallylm.fit(train, KIND, **options)
    assert found.evaluate(test).cross_entropy < 0.8 * plain.evaluate(test).cross_entropy


@pytest.mark.parametrize("separator", ["=>", ""])
def test_generate_gives_the_whole_answer_and_stops(cli, reverser, separator):
    prompt = "abc" * 150 + "☃d"
    assert cli("generate", reverser, "--prompt", prompt + separator) == prompt[::-1] + "\n"


def test_generate_finishes_an_answer_that_was_begun(reverser):
    assert tallylm.load(reverser).generate("ab=>ba\nabcd=>dc") == "ba"


def test_generate_never_samples_in_place_of_an_answer(reverser):
    fitted = tallylm.load(reverser)
    assert [fitted.generate(prompt) for prompt in ("abc\n", "abc\r\n", "")] == ["cba", "cba", ""]
    assert fitted.generate("e\u0301an\u0303") == "ñaé"
    with pytest.raises(tallylm.InputError, match="does not begin with what follows '=>'"):
        fitted.generate("abc=>x")


def test_the_programs_confidence_is_its_record(reverser):
    fitted = tallylm.load(reverser)
    confidence = fitted.info()["confidence"]["first_token"]
    assert confidence == pytest.approx(100.5 / 101)
    plain = tallylm.fit(
        [f"{text}=>{text[::-1]}" for text in strings(100, 8)], KIND, docs="line", wiring=SMALL_HEADS
    )
    expected = (1 - confidence) * np.exp(plain.next_log_probs("abc=>"))
    expected[fitted.vocabulary.index("c")] += confidence
    assert np.exp(fitted.next_log_probs("abc=>")) == pytest.approx(expected)
    assert fitted.next_log_probs("abc=>d") == pytest.approx(plain.next_log_probs("abc=>d"))


@pytest.mark.usefixtures("here")
def test_explain_shows_where_the_programs_heads_pointed(cli, reverser):
    text = write("a.txt", "abcd=>dcba\n")
    records = json.loads(cli("explain", reverser, text, "--json"))["by_token"]
    pointed = [
        {
            (s["pointed_at"], s["tokens_back"])
            for s in record["decided_by"]
            if "program: " in s["name"]
        }
        for record in records[6:10]
    ]
    assert all(map(set.__contains__, pointed, [("d", 3), ("c", 5), ("b", 7), ("a", 9)]))
    assert "at 'b', 7 back" in cli("explain", reverser, text)


@pytest.mark.parametrize(
    ("tokens", "docs"), [("char+byte", "line"), ("char", "file"), ("word", "paragraph")]
)
def test_with_a_program_it_keeps_the_contract(tokens, docs):
    prompts = [" ".join(text) for text in strings(60, 6)]
    texts = [f"{prompt} = {prompt[::-1]}" for prompt in prompts]
    texts[1] = f"{texts[1]} b = a\n{texts[2]}\n="
    options = {"separator": "=" if tokens == "word" else " = ", "wiring": SMALL_HEADS}
    check_model(tallylm.fit(texts[2:], KIND, tokens=tokens, docs=docs, **options), texts, bulk=500)


@pytest.mark.parametrize(("tokens", "letters"), [("char", "ab\t\n"), ("word", ["go", "=>", "up"])])
@pytest.mark.usefixtures("here")
def test_a_program_that_was_grown_elsewhere(tokens, letters):
    rng, glue = Random(0), " " * (tokens == "word")
    prompts = [rng.choices(letters, k=rng.randint(1, 6)) for _ in range(60)]
    learner, answers = ramnet.RAMTransformer(), [prompt[::-1] for prompt in prompts]
    learner.fit(prompts, answers)
    model_of_program(learner, zip(prompts, answers, strict=True), tokens).save("m.tally")
    prompt, loaded = [*letters, "x", *letters[:2]], tallylm.load("m.tally")
    assert loaded.generate(glue.join(prompt)) == glue.join(prompt[::-1])
    assert loaded.info()["confidence"]["first_token"] == pytest.approx(60.5 / 61)


@pytest.mark.usefixtures("here")
def test_a_custom_task_saves_what_it_learned(cli):
    records = [{"prompt": text, "answer": text * 2} for text in strings(80, 8)]
    files = (
        "--train",
        write("a.jsonl", jsonl(records[:70])),
        "--test",
        write("b.jsonl", jsonl(records)),
    )
    cli("task", "custom", *files, "--model", KIND, "--seeds", 1, "-o", "run")
    assert cli("generate", "run/model.tally", "--prompt", "badcab" * 9) == "badcab" * 18 + "\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"separator": "="}, "no line of the text has the separator '='"),
        ({"separator": ""}, "takes text with no line break"),
        ({"separator": "\t", "tokens": "word"}, "no white space"),
        ({"separator": "b", "tokens": "bpe:300"}, "characters or words"),
        ({"wiring": {"heads": [["1", 0, 8]]}}, "is not a head"),
        ({"wiring": {"layers": 9}}, "1 to 4 layers"),
    ],
)
def test_mistakes(options, cause):
    with pytest.raises(tallylm.TallyError, match=cause):
        tallylm.fit("a b c", KIND, **options)
