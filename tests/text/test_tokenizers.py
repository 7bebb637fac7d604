import re

import numpy as np
import pytest

import tallylm
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Framed, new_tokenizer, restore_tokenizer

from support import prose

AWKWARD = "a\0b\u00a0c \f d\x1f\te\r\u2028 naïve 中文 😀 <unk> </s> <|endoftext|>\n\n  end"


def random_texts(seed):
    rng = np.random.default_rng(seed)
    alphabet = [*"aab  \n\t\r\f\v\x01\x1f!é中😀\u00a0", "\0", "longlonglong"]
    return [
        "".join(alphabet[i] for i in rng.integers(0, len(alphabet), size))
        for size in rng.integers(0, 40, 50)
    ]


def learn(spec, texts, unit="stream"):
    return new_tokenizer(spec, unit).learn([Framed(Texts.of(texts))])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("unit", ["stream", "record"])
@pytest.mark.parametrize(("spec", "pattern"), [("word", r"\n|[^ \t-\r]+"), ("char", r"(?s).")])
def test_splitting_matches_a_regular_expression(seed, unit, spec, pattern):
    texts, others = random_texts(seed), random_texts(seed + 100)
    tokenizer, docs = learn(spec, texts, unit)
    pieces = [re.findall(pattern, text) for text in texts]
    assert [[tokenizer.vocabulary[token] for token in doc] for doc in docs] == pieces
    restored = restore_tokenizer(spec, unit, tokenizer.arrays())
    assert np.array_equal(restored.encode(Framed(Texts.of(texts))).documents.tokens, docs.tokens)
    known = set(tokenizer.vocabulary)
    unknown = [sum(piece not in known for piece in re.findall(pattern, text)) for text in others]
    assert restored.encode(Framed(Texts.of(others))).oov.tolist() == unknown


def test_a_large_vocabulary_keeps_the_order_of_first_appearance():
    words = [f"w{n}" for n in range(200_000)]
    tokenizer, docs = learn("word", [" ".join(words + words[::-1])])
    assert list(tokenizer.vocabulary[2:]) == words
    assert docs.tokens[-1] == 2


@pytest.mark.parametrize("spec", ["byte", "char+byte", "bpe:400"])
def test_lossless_tokenizers_give_any_text_back(spec):
    tokenizer, _ = learn(spec, [prose()[:5000] + "中中"])
    text = AWKWARD + prose()[:40_000]
    docs, oov, _ = tokenizer.encode(Framed(Texts.of([text])))
    assert "".join(map(tokenizer.printer(""), docs.tokens.tolist())) == text
    assert oov == 0


def test_common_characters_are_single_tokens_and_rare_ones_bytes():
    tokenizer, docs = learn("char+byte", ["中中é"])
    assert [tokenizer.vocabulary[token] for token in docs.tokens] == [
        "中",
        "中",
        "<0xC3>",
        "<0xA9>",
    ]


def test_a_literal_unk_is_not_counted_or_spelled():
    tokenizer, _ = learn("word", ["a"])
    docs, oov, spelling = tokenizer.encode(Framed(Texts.of(["<unk>", "b", "bbbb"])))
    assert docs.tokens.tolist() == [tokenizer.unknown] * 3
    assert oov.tolist() == [0, 1, 1]
    assert spelling[0] == 0 < spelling[1] < spelling[2]


@pytest.mark.parametrize("spec", ["words", "bpe:", "bpe:10", "bpe:x", "hf:"])
def test_a_bad_name_is_refused(spec):
    with pytest.raises(tallylm.OptionError, match="bpe:SIZE"):
        new_tokenizer(spec, "stream")


def hub_tokenizer(name):
    try:
        return new_tokenizer(f"hf:{name}", "stream")
    except tallylm.OptionError as error:
        pytest.skip(str(error))


def test_gpt2_tokens_are_those_of_the_library(tmp_path):
    import tokenizers

    ours = hub_tokenizer("openai-community/gpt2")
    theirs = tokenizers.Tokenizer.from_str(ours.definition)
    assert (
        ours.encode(Framed(Texts.of([prose()]))).documents.tokens.tolist()
        == theirs.encode(prose()).ids
    )
    theirs.save(str(tmp_path / "tokenizer.json"))
    tallylm.fit(prose()[:100], tokens=f"hf:{tmp_path}", output=tmp_path / "m.tally")
    (tmp_path / "tokenizer.json").unlink()
    model = tallylm.load(tmp_path / "m.tally")
    assert len(model.vocabulary) == 50_257
    assert np.exp(model.next_log_probs("Once")).sum() == pytest.approx(1)
    assert np.isfinite(model.score(AWKWARD).bits_per_byte).all()


def test_a_lossy_hub_tokenizer_counts_its_unknowns_and_gains_a_newline():
    tokenizer = hub_tokenizer("google-bert/bert-base-uncased")
    docs, oov, spelling = tokenizer.encode(Framed(Texts.of(["hello 😀\n"])))
    assert [tokenizer.vocabulary[token] for token in docs.tokens] == ["hello", "[UNK]", "\n"]
    assert oov == 1
    assert spelling > 10
