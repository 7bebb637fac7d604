"""A byte that a subword tokenizer erases is paid for."""

import math

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

import tallylm
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Framed
from tallylm.text.tokenizers.subwords import SubwordTokenizer

from support import held_out_prose, prose

LETTERS = "abcdefghijklmnopqrstuvwxyz.,é"


def assembled(pieces, normalizer, pre_tokenizer, decoder, **options):
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], **options))
    backend.normalizer, backend.pre_tokenizer, backend.decoder = normalizer, pre_tokenizer, decoder
    return backend


def byte_level(normalizer=None, without=""):
    pieces = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(without))
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return assembled(pieces, normalizer, splitter, decoders.ByteLevel())


def sentence_piece(normalizer=None, extra=(), **options):
    pieces = [*LETTERS, "▁", *extra]
    decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return assembled(pieces, normalizer, pre_tokenizers.Metaspace(), decoder, **options)


def bert():
    pieces = ["[UNK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    backend = tokenizers.Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}))
    backend.normalizer, backend.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.add_special_tokens(["[UNK]"])
    return backend


BYTES = {"extra": [f"<0x{byte:02X}>" for byte in range(256)], "byte_fallback": True}


@pytest.mark.parametrize(
    ("backend", "text", "erased"),
    [
        (bert(), "a cat, a dog.", 0),
        (bert(), "a" + "\u200b" * 40, 120),
        (bert(), "a" + "\ufffd" * 10, 30),
        (bert(), "a" + " " * 100 + "b", 99),
        (bert(), "A CAT", 4),
        (bert(), "café", 2),
        (sentence_piece(), " a cat", 0),
        (sentence_piece(), "a 😀😀 cat", 8),
        (sentence_piece(normalizers.NFKC()), "ａｂ", 6),
        (sentence_piece(normalizers.Strip()), "a" + " " * 9, 9),
        (sentence_piece(**BYTES), "A  😀\u200b", 0),
        (sentence_piece(**BYTES), "a▁▁b", 6),
        (byte_level(), "A  😀\u200b\ufffd e\u0301", 0),
        (byte_level(without="Ą"), "a\x04\x04\x04\x05", 3),
        (byte_level(normalizers.NFC()), "cafe\u0301", 1),
        (byte_level(normalizers.Lowercase()), "A cat", 1),
    ],
)
def test_each_erased_byte_costs_eight_bits(backend, text, erased):
    tokenizer = SubwordTokenizer("hf:test", "line", backend.to_str())
    spelling = tokenizer.encode(Framed(Texts.of([text]), True, True)).spelling
    assert spelling / math.log(2) == pytest.approx(8 * erased)


def test_a_fused_unknown_pays_for_all_its_bytes():
    backend = sentence_piece(extra=["<unk>"], unk_token="<unk>", fuse_unk=True)
    backend.add_special_tokens(["<unk>"])
    tokenizer = SubwordTokenizer("hf:test", "line", backend.to_str())
    _, oov, spelling = tokenizer.encode(Framed(Texts.of(["a " + "😀" * 20])))
    assert oov == 1
    assert spelling == pytest.approx(tokenizer.spelling_cost("😀".encode() * 20))


def test_erased_filler_scores_worse_than_prose(tmp_path):
    bert().save(str(tmp_path / "tokenizer.json"))
    model = tallylm.fit(prose()[:20_000], "kn", tokens=f"hf:{tmp_path}")
    fluent = " ".join(held_out_prose().split()[:30])
    junk = ["the" + filler * 40 + " a" for filler in ("\u200b", "\ufffd", " ")]
    rates = model.score([fluent, *junk]).bits_per_byte
    assert rates[0] < 7 < rates[1:].min()
    assert model.evaluate(junk).bits_per_byte > 7
