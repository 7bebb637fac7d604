"""The contract that every model kind must keep, as a test to run on your own."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.testing import assert_allclose

from tallylm._base.arrays import Array
from tallylm._runtime.parallel import limit_threads
from tallylm.api import Model, fit, load
from tallylm.interface import ModelKind, RanksTokens
from tallylm.text.documents import Documents, Texts
from tallylm.text.tokenizers import Framed

_WORDS = ("the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "café", "and", ".")


def check_model(
    model: Model | str | type[ModelKind],
    texts: Sequence[str] | None = None,
    *,
    tolerance: float = 1e-4,
    bulk: int = 50_000,
    **options: Any,
) -> None:
    """Raise `AssertionError`, naming the rule, where a model breaks the contract.

    Given a kind's name or class, fit it on `texts` with `options`, twice, to see that fitting
    repeats. Given a fitted model, check it on `texts`. Without `texts`, made-up ones serve.
    `bulk` is the number of tokens in its largest batch; lower it for a slow model.
    """
    texts = texts or _made_up_texts(200, seed=0)
    if isinstance(model, Model):
        fitted = model
    else:
        fitted = fit(texts, model, threads=1, **options)
        threads = 3 if cast(ModelKind, fitted.core).repeats_across_threads else 1
        again = fit(texts, model, threads=threads, **options)
    probes = [*(text[:300] for text in texts[:2]), *_made_up_texts(2, seed=1), "", "zebra ☃"]
    opened = fitted.tokenizer.unit != "stream"
    documents = list(fitted.tokenizer.encode(Framed(Texts.of(probes), opened, True)).documents)
    docs = Documents.of(documents)

    def same(actual: Array, expected: Array, rule: str) -> None:
        assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=rule)

    expected = fitted.log_probs(docs)
    same(np.isfinite(expected), np.ones(len(docs.tokens)), "every token has a finite score")
    for variant in (fitted, fitted.with_options(recency=False)):
        steps = np.concatenate([_distributions(variant, tokens) for tokens in documents])
        same(np.exp(steps).sum(axis=1), np.ones(len(steps)), "each distribution sums to 1")
        stepped = steps[np.arange(len(steps)), docs.tokens]
        same(stepped, variant.log_probs(docs), "the batch path and the step path agree")
        if variant is fitted and isinstance(fitted.core, RanksTokens):
            margin = steps.max(axis=1) - stepped
            clear = (margin > tolerance) | (np.sort(steps)[:, -2] < stepped - tolerance)
            hits = fitted.core.log_probs_and_hits(docs)[1]
            same(hits[clear], margin[clear] == 0, "a hit is the likeliest token")

    longest = max(documents, key=len)
    half = len(longest) // 2
    changed = np.concatenate([longest[:half], longest[half:][::-1]])
    both = fitted.log_probs(Documents.of([longest, changed])).reshape(2, -1)
    same(both[1, :half], both[0, :half], "later tokens never change an earlier score")
    same(
        _rewound(fitted, changed, longest, half), _distributions(fitted, longest), "rewind forgets"
    )

    alone = np.concatenate([fitted.log_probs(Documents.of([tokens])) for tokens in documents])
    same(alone, expected, "neighbouring documents change nothing")
    copies = 1 + bulk // len(docs.tokens)
    for threads in (1, 3):
        with limit_threads(threads):
            scores = fitted.log_probs(Documents.of(documents * copies))
        same(scores, np.tile(expected, copies), "batch size and thread count change nothing")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        fitted.save(Path(folder) / "model.tally")
        loaded = load(Path(folder) / "model.tally").with_options(**dict(fitted.chosen))
        same(loaded.log_probs(docs), expected, "a saved model gives the same scores")
    if not isinstance(model, Model):
        same(again.log_probs(docs), expected, "the same seed and settings give the same model")


def _made_up_texts(count: int, seed: int) -> list[str]:
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(_WORDS, rng.integers(3, 16))) for _ in range(count)]


def _distributions(model: Model, tokens: Array) -> Array:
    return _rewound(model, tokens[:0], tokens, 0)


def _rewound(model: Model, detour: Array, tokens: Array, shared: int) -> Array:
    """The distribution before each of `tokens`, with a detour pushed and rewound on the way."""
    state = model.start()
    steps = np.empty((len(tokens), len(model.tokenizer)))
    for position, token in enumerate(tokens.tolist()):
        if position == shared:
            for wrong in detour[shared:].tolist():
                state.push(wrong)
                state.next_log_probs()
            state.rewind(len(detour) - shared)
        steps[position] = state.next_log_probs()
        state.push(token)
    return steps
