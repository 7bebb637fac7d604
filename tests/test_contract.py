from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import tallylm
from tallylm.interface import (
    BUILT_IN_KINDS,
    Evidence,
    LanguageModel,
    ModelKind,
    Stored,
    TokenScores,
)
from tallylm.testing import check_model

from support import TINY, prose
from unigram_plugin import Unigram

NEURAL_KINDS = ["gpt", "looped"]
TABLE_KINDS = [kind for kind in BUILT_IN_KINDS if kind not in NEURAL_KINDS]
FRAMINGS = [
    ("char", "file"),
    ("word", "line"),
    ("bpe:300", "paragraph"),
    ("word", "file"),
    ("byte", "line"),
    ("char+byte", "paragraph"),
]
OTHER_FRAMINGS = [
    framing
    for framing in product(["char", "word", "bpe:300"], ["file", "line", "paragraph"])
    if framing not in FRAMINGS
]


@pytest.mark.parametrize(
    ("kind", "tokens", "docs"),
    [(kind, *framing) for framing in FRAMINGS for kind in TABLE_KINDS]
    + [(kind, *framing) for framing in OTHER_FRAMINGS for kind in ("kn", "beam")],
)
def test_every_kind_keeps_the_contract(kind, tokens, docs):
    check_model(kind, tokens=tokens, docs=docs, bulk=20_000)


@pytest.mark.parametrize("kind", TABLE_KINDS)
def test_with_rows_too_wide_to_scan(kind):
    size = 20_000 if kind.startswith("ram") else 120_000  # these fit far more slowly
    check_model(kind, prose()[:size].split("\n\n"), tokens="word", bulk=10_000)


@pytest.mark.parametrize("kind", TABLE_KINDS)
@pytest.mark.parametrize("texts", [["a"], ["a b", "a c"], ["a b"] * 1000, ["one\ntwo\nthree"]])
def test_on_tiny_and_repetitive_text(kind, texts):
    check_model(kind, texts, bulk=1000)


@pytest.mark.parametrize("kind", NEURAL_KINDS)
@pytest.mark.parametrize(
    ("tokens", "docs"), [("char+byte", "file"), ("word", "line"), ("bpe:300", "paragraph")]
)
def test_transformers_keep_it_past_their_context(kind, tokens, docs):
    check_model(kind, tokens=tokens, docs=docs, bulk=500, **TINY)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt", {"preset": "nanogpt-gpu", "layers": 2, "batch": 4}),
        ("looped", {"preset": "reference", "kv_heads": 1, "expert_hidden": 8, "batch": 4}),
    ],
)
def test_published_designs_keep_it(kind, options):
    check_model(kind, tokens="word", bulk=500, warmup=0, rate=0.02, **TINY, **options)


@pytest.mark.parametrize("texts", [["a"], ["a b"] * 1000])
def test_a_transformer_on_tiny_and_repetitive_text(texts):
    check_model("gpt", texts, bulk=0, **TINY)


def test_a_plug_in():
    check_model("unigram_plugin:Unigram")


def test_a_plain_class_gets_the_defaults_and_keeps_its_attributes():
    class Plain:
        def __init__(self, tokenizer):
            self.tokenizer, self.options = tokenizer, "unrelated"

        @staticmethod
        def check_options(added=1):
            if added < 0:
                raise tallylm.OptionError("added is negative")

        @staticmethod
        def fit(docs, tokenizer, *, seed, added=1):
            return Plain(tokenizer)

    assert tallylm.fit("ab", Plain, added=2).info()["tokenizer"] == "char"
    for options, cause in [({"added": -1}, "negative"), ({"extra": 1}, "extra")]:
        with pytest.raises(tallylm.OptionError, match=cause):
            tallylm.fit("ab", Plain, **options)


class Sound(Unigram, ModelKind):
    """Each entry of `BROKEN` spoils this kind in one way."""


def spoiled(field, change):
    def score_tokens(self, docs, top_k=None):
        scores = LanguageModel.score_tokens(self, docs, top_k)
        return scores._replace(**{field: change(getattr(scores, field))})

    return {"score_tokens": score_tokens}


def all_positions(self, docs, top_k=None):
    return LanguageModel.score_tokens(self, docs, top_k and top_k._replace(positions=None))


def needs_a_token(self, docs, top_k=None):
    docs.tokens.max()
    return LanguageModel.score_tokens(self, docs, top_k)


def rolled(model):
    """Another sound model."""
    return type(model)(model.tokenizer, np.roll(model.logs, 1))


def roll_in_place(model):
    model.logs = np.roll(model.logs, 1)


def update_in_place(self, docs, tokenizer, *, seed):
    new = self.fit(docs, tokenizer, seed=seed)
    roll_in_place(self)
    return new


def unnormalised_update(self, docs, tokenizer, *, seed):
    return type(self)(tokenizer, np.zeros(len(tokenizer)))


def adaptation(scores_of):
    def adapting(self):
        return SimpleNamespace(
            every=1, score_tokens=lambda docs: TokenScores(scores_of(self, docs), docs.tokens > 0)
        )

    return {"adapting": adapting}


class Unforgetting:
    """A state that is never the same after a `rewind`."""

    def __init__(self, model):
        self.logs, self.rewound = model.logs, False

    def next_log_probs(self):
        return np.roll(self.logs, self.rewound)

    def push(self, token):
        pass

    def rewind(self, count):
        self.rewound = True


def off_where(condition):
    """The scores change in batches that meet the condition."""
    return {"log_probs": lambda self, docs: self.logs[docs.tokens] - condition(docs)}


def evidence(attribution_of, **more):
    def method(self, docs, top_k):
        return Evidence(["a"], "share", attribution_of(top_k.positions_in(docs)), **more)

    return {"evidence": method}


def unseeded_fit(cls, docs, tokenizer, *, seed):
    return cls(tokenizer, np.log(np.random.default_rng().dirichlet(np.ones(len(tokenizer)))))


UPDATABLE = {"check_updatable": lambda self: None}
BROKEN = {
    "finite score": off_where(lambda docs: np.inf),
    "sums to 1": {"next_log_probs": lambda self: self.logs + 0.01},
    "step path agree": off_where(lambda docs: 0.01 * np.roll(docs.tokens, -1)),
    "rewind forgets": {"start": lambda self: Unforgetting(self)},
    "later tokens": off_where(lambda docs: (len(docs) == 2) * np.roll(docs.tokens, -30)),
    "neighbouring documents": off_where(lambda docs: len(docs) == 1),
    "batch size": off_where(lambda docs: len(docs) > 10),
    "a hit is": spoiled("hits", np.logical_not),
    "score_tokens gives the scores": spoiled("log_probs", np.negative),
    "at the positions asked for": {"score_tokens": all_positions},
    "top_probs are": spoiled("top_probs", np.fliplr),
    "top_tokens are": spoiled("top_tokens", np.fliplr),
    "no tokens": {"score_tokens": needs_a_token},
    "a row for each position": evidence(lambda at: np.ones((1, 1))),
    "which other positions": evidence(lambda at: np.full((len(at), 1), len(at))),
    "comes with evidence": evidence(lambda at: at[:, None], top_k=TokenScores(np.zeros(0))),
    "heads by keys": {"steer_heads": lambda self: None, "attention": lambda self: np.ones(3)},
    "outcomes": {"outcomes": lambda self, group, min_prob: (np.arange(2), np.full(2, 0.5))},
    "ignores other names": {"with_options": lambda self, recency=True: self},
    "show the change": {"runtime_options": lambda self: {"recency": True}},
    "with_tokenizer": {"with_tokenizer": lambda self, tokenizer: rolled(self)},
    "describe": {"describe": lambda self: {"logs": self.logs}},
    "borrowed": {"borrowed": lambda self: [[1.0]]},
    "stop_tokens": {"stop_tokens": ["."]},
    "chat_tokens": {"chats": True},
    "before it learns": adaptation(lambda model, docs: np.full(len(docs.tokens), docs.tokens[-1])),
    "adapting leaves": {"adapting": roll_in_place},
    "has learned the new text": UPDATABLE,
    "updating leaves": UPDATABLE | {"updated": update_in_place},
    "updated model keeps": UPDATABLE | {"updated": unnormalised_update},
    "a saved model": {"stored": lambda self: Stored(arrays={"logs": rolled(self).logs})},
    "ARPA": {"writes_arpa": True, "default_tokens": "word", "default_docs": "line"},
    "fit takes checkpoint": {"takes_checkpoint": True},
    "and extra_loss": {"takes_extra_loss": True},
    "the same seed": {"fit": classmethod(unseeded_fit)},
    "frozen dataclass": {"Options": dataclass(type("Options", (), {}))},
    "wiring_settings": {"wiring_settings": lambda self: {"context": 1}},
    "wiring_problem": {"searchable": True},
}


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_kind_is_told_the_rule(rule, monkeypatch):
    kind = type("Broken", (Sound,), BROKEN[rule] | {"__module__": __name__})
    monkeypatch.setitem(globals(), "Broken", kind)  # where its model file will look for it
    with pytest.raises(AssertionError, match=f"^broken rule: .*{rule}"):
        check_model(kind, bulk=1000)


def test_the_kind_that_they_spoil_is_sound():
    check_model(Sound, bulk=1000)
