"""`check_model`: the contract of `tallylm.interface`, as a test to run on any model."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.testing import assert_allclose

from tallylm._base.arrays import Array
from tallylm._base.errors import OptionError
from tallylm._runtime.parallel import limit_threads
from tallylm.api.loading import load
from tallylm.api.model import Model
from tallylm.api.trainer import fit
from tallylm.decoding.generation import state_after
from tallylm.interface import (
    ALL_TOKENS,
    Attends,
    Groups,
    LanguageModel,
    ModelKind,
    TopK,
    distributions,
)
from tallylm.text.documents import Documents, Texts
from tallylm.text.prefixes import tokens_of
from tallylm.text.tokenizers import NO_TOKEN, Framed, Tokenizer

_WORDS = ("the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "café", "and", ".")
_TOP_K = TopK(3, min_prob=0.05)
_SEARCHED_TOKENS = 4000


def check_model(
    model: Model | str | type,
    texts: Sequence[str] | None = None,
    *,
    tolerance: float = 1e-4,
    bulk: int = 50_000,
    **options: Any,
) -> None:
    """Raise `AssertionError`, naming the rule, where a model breaks the contract.

    Every optional method that the model offers is checked too.

    Args:
        model: A fitted model, or a kind's name or class. A kind is fitted twice, to see that
            fitting repeats.
        texts: What to fit and check on. By default, made-up sentences.
        tolerance: How far two log-probabilities may differ and still count as equal.
        bulk: The number of tokens in the largest batch. Lower it for a slow model.
        **options: For `fit`.
    """
    texts = texts or _made_up_texts(200, seed=0)
    fitted = model if isinstance(model, Model) else fit(texts, model, threads=1, **options)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        checks = _Checks(fitted, texts, tolerance, Path(folder))
        checks.both_paths()
        checks.independence(bulk)
        checks.token_scores()
        checks.evidence()
        checks.state_protocols()
        checks.settings_and_facts()
        checks.contexts()
        checks.completions()
        checks.learning()
        checks.files()
        if not isinstance(model, Model):
            checks.fitting(model, options)
            checks.wiring()


@contextmanager
def _rule(rule: str) -> Iterator[None]:
    """Whatever goes wrong in the block breaks this rule."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"broken rule: {rule}\n{type(error).__name__}: {error}") from error


def _holds(condition: object) -> None:
    """Unlike `assert`, this also runs under `python -O`."""
    if not np.all(condition):  # type: ignore[call-overload]
        raise AssertionError("it does not hold")


class _Checks:
    """The rules, on a few probe texts: some from the training text, some new, one empty."""

    def __init__(self, model: Model, texts: Sequence[str], tolerance: float, folder: Path) -> None:
        self.model, self.core, self.texts = model, model.running, texts
        self.tolerance, self.folder = tolerance, folder
        self.probes = [*(text[:300] for text in texts[:2]), *_made_up_texts(2, 1), "", "zebra ☃"]
        self.docs = _encoded(model.tokenizer, self.probes)
        self.positions = np.arange(1, len(self.docs.tokens), 3)
        self.chosen = _TOP_K._replace(positions=self.positions)
        # Two documents that share their first half.
        self.longest = max(self.docs, key=len)
        self.half = len(self.longest) // 2
        self.shared = self.longest[: self.half].tolist()
        self.changed = np.append(self.longest[: self.half], self.longest[self.half :][::-1])
        with _rule("every token has a finite score"):
            self.log_probs = self.core.log_probs(self.docs)
            self.same(np.isfinite(self.log_probs), np.ones(len(self.docs.tokens)))

    def same(self, actual: Array, expected: Array, slack: float = 0.0) -> None:
        _holds(np.shape(actual) == np.shape(expected))
        assert_allclose(actual, expected, rtol=0, atol=self.tolerance + slack)

    def scores_as_before(self, model: LanguageModel | Model) -> None:
        self.same(model.log_probs(self.docs), self.log_probs)

    def paths_agree(self, model: LanguageModel, docs: Documents) -> Array:
        """Return the distribution before each token."""
        with _rule("each distribution sums to 1"):
            steps = np.array([step.copy() for step in distributions(model, docs)])
            self.same(np.exp(steps).sum(axis=1), np.ones(len(steps)))
        with _rule("the batch path and the step path agree"):
            self.same(steps[np.arange(len(steps)), docs.tokens], model.log_probs(docs))
        return steps

    def both_paths(self) -> None:
        self.steps = self.paths_agree(self.core, self.docs)
        self.paths_agree(self.core.with_options(recency=False), self.docs)
        with _rule("rewind forgets"):
            state = state_after(self.core, self.shared)
            for token in self.changed[self.half :].tolist():
                state.push(token)
                state.next_log_probs()
            state.rewind(len(self.changed) - self.half)
            straight = state_after(self.core, self.shared)
            for token in self.longest[self.half :].tolist():
                self.same(state.next_log_probs().copy(), straight.next_log_probs())
                state.push(token)
                straight.push(token)

    def independence(self, bulk: int) -> None:
        with _rule("later tokens never change an earlier score"):
            both = self.core.log_probs(Documents.of([self.longest, self.changed]))
            self.same(*both.reshape(2, -1)[:, : self.half])
        with _rule("neighbouring documents change nothing"):
            alone = [self.core.log_probs(Documents.of([tokens])) for tokens in self.docs]
            self.same(np.concatenate(alone), self.log_probs)
        copies = 1 + bulk // len(self.docs.tokens)
        for threads in (1, 3):
            with _rule("batch size and thread count change nothing"), limit_threads(threads):
                scores = self.core.log_probs(Documents.of(list(self.docs) * copies))
                self.same(scores, np.tile(self.log_probs, copies))

    def token_scores(self) -> None:
        probs = np.exp(self.steps)
        with _rule("a hit is the likeliest token"):
            scores, target = self.core.score_tokens(self.docs), self.log_probs
            second, best = np.sort(self.steps)[:, -2:].T
            misses, hits = best > target + 2 * self.tolerance, second < target - 2 * self.tolerance
            _holds(scores.hits[misses | hits] == hits[misses | hits])
        with _rule("score_tokens gives the scores of log_probs"):
            self.same(scores.log_probs, self.log_probs)
        probs_alone = _TOP_K._replace(k=1, needs_tokens=False)
        for top_k in (_TOP_K, self.chosen, self.chosen._replace(k=0), probs_alone):
            rows, least = top_k.positions_in(self.docs), top_k.min_prob
            with _rule("score_tokens gives the scores of log_probs, at the positions asked for"):
                scores = self.core.score_tokens(self.docs, top_k)
                self.same(scores.log_probs, self.log_probs[rows])
            with _rule("top_probs are the highest probabilities, best first"):
                highest = -np.sort(-np.pad(probs[rows], [(0, 0), (0, top_k.k)]))[:, : top_k.k]
                listed = scores.top_probs if top_k.needs_tokens else scores.top_probs[:, :1]
                self.same(listed.clip(least), highest.clip(least), least / 4)
            with _rule("top_tokens are the tokens of top_probs"):
                if top_k.k and (top_k.needs_tokens or scores.top_tokens.size):
                    tokens = scores.top_tokens
                    true = np.take_along_axis(probs[rows], tokens, 1) * (tokens != NO_TOKEN)
                    self.same(scores.top_probs.clip(least), true.clip(least), least / 4)
        for asked in (None, _TOP_K):
            with _rule("score_tokens takes a text with no tokens"):
                _holds(not len(self.core.score_tokens(Documents.of([[]]), asked).log_probs))

    def contexts(self) -> None:
        model, tokenizer = self.model, self.model.tokenizer
        context, text = "the cat", " sat on"
        with _rule("a score after a context is the sum of the step path"):
            before = tokens_of(context, tokenizer, opened=True)
            state, steps = state_after(self.core.with_options(recency=False), before), []
            for token in tokens_of(context + text, tokenizer, opened=True)[len(before) :]:
                steps.append(state.next_log_probs()[token])
                state.push(token)
            scores = model.score([text, "r"], context=[context, "the ca"], end=False, recency=False)
            self.same(scores.log_prob[0], np.sum(steps), self.tolerance * len(steps))
        with _rule("a score after part of a word is a probability"):
            _holds(-np.inf < scores.log_prob[1] <= 0)
        with _rule("token_scores cover the string, and add up to its score"):
            text = "a cafe\u0301 ☃\r\nmat"
            tokens = model.token_scores(text)
            covered = "".join(token.text for token in tokens)  # word tokens leave out white space
            _holds("".join(covered.split()) == "".join(text.split()))
            total = np.sum([token.log_prob for token in tokens])
            self.same(total, model.score(text, end=False).log_prob[0], self.tolerance * len(tokens))

    def completions(self) -> None:
        prompt = self.probes[0].lstrip()[:12].rstrip()
        with _rule("complete gives a whole word that continues the prompt"):
            words = self.model.complete(prompt, k=1)
            for word in words:
                _holds(word.log_prob <= 0 and (prompt + word.rest)[word.start :] == word.text)
        with _rule("a cursor gives what complete gives, whatever was typed before"):
            cursor = self.model.cursor(prompt + " the")
            cursor.next_log_probs()
            cursor.backspace(4)
            found = np.array([word.log_prob for word in cursor.complete(1)])
            self.same(found, np.array([word.log_prob for word in words]))

    def evidence(self) -> None:
        with _rule("evidence has a row for each position and a column for each source"):
            whole = self.core.evidence(self.docs, _TOP_K)
            if not (part := self.core.evidence(self.docs, self.chosen)) or not whole:
                return
            _holds(len(part.sentences) in (0, len(part.names)))
            for column in (part.attribution, part.counts, part.totals):
                _holds(column is None or column.shape == (len(self.positions), len(part.names)))
        with _rule("evidence does not depend on which other positions are asked for"):
            self.same(part.attribution, whole.attribution[self.positions])
        with _rule("a top_k that comes with evidence is that of score_tokens"):
            if part.top_k:
                scores = self.core.score_tokens(self.docs, self.chosen)
                self.same(part.top_k.top_probs, scores.top_probs)
                self.same(part.top_k.top_tokens, scores.top_tokens)

    def state_protocols(self) -> None:
        state = state_after(self.core, self.shared)
        if isinstance(state, Attends):
            with _rule("attention is heads by keys, and recording it changes no score"):
                state.steer_heads()
                state.next_log_probs()
                weights = state.attention()
                _holds(weights is None or (weights.ndim == 2 and (weights >= 0).all()))
                plain = state_after(self.core, self.shared)
                self.same(state.next_log_probs(), plain.next_log_probs())
        if isinstance(state, Groups):
            with _rule("outcomes, once every group is opened, are the distribution"):
                probs = np.zeros(len(self.core.tokenizer))
                _open_group(state, ALL_TOKENS, _TOP_K.min_prob, 1.0, probs)
                self.same(probs, np.exp(state.next_log_probs()))

    def settings_and_facts(self) -> None:
        core, vocabulary = self.core, range(len(self.core.tokenizer))
        with _rule("with_options takes its runtime_options, and ignores other names"):
            options = {**core.runtime_options(), "no_such_option": 1}
            self.scores_as_before(core.with_options(**options))
        with _rule("with_options gives a new model, whose runtime_options show the change"):
            before = dict(core.runtime_options())
            for name in (name for name, value in before.items() if isinstance(value, bool)):
                flipped = {name: not before[name]}
                _holds(core.with_options(**flipped).runtime_options() == before | flipped)
                _holds(core.runtime_options() == before)
        with _rule("with_tokenizer keeps the scores of the same tokens"):
            self.scores_as_before(core.with_tokenizer(core.tokenizer) or core)
        with _rule("describe gives JSON values"):
            json.dumps(dict(core.describe()))
        with _rule("borrowed gives arrays"):
            _holds([isinstance(array, np.ndarray) for array in core.borrowed()])
        with _rule("stop_tokens are token ids"):
            _holds([isinstance(token, int | np.integer) for token in core.stop_tokens])
        with _rule("a model that chats has chat_tokens in its vocabulary"):
            tokens = core.chat_tokens("the cat", None) if core.chats else []
            _holds([int(token) in vocabulary for token in tokens])

    def learning(self) -> None:
        with _rule("an adaptation scores each token before it learns from it"):
            if (first := self.core.adapting()) and (second := self.core.adapting()):
                one = first.score_tokens(Documents.of([self.longest]))
                other = second.score_tokens(Documents.of([self.changed]))
                _holds(first.every >= 1 and len(one.hits) == len(self.longest))
                self.same(one.log_probs[: self.half], other.log_probs[: self.half])
        with _rule("adapting leaves the model as it was"):
            self.scores_as_before(self.core)
        try:
            self.core.check_updatable()
        except OptionError:
            return
        with _rule("an updated model has learned the new text"):
            updated = self.model.update(self.probes).running
            docs = _encoded(updated.tokenizer, self.probes)
            _holds(not np.array_equal(updated.log_probs(docs), self.log_probs))
        with _rule("updating leaves the old model as it was"):
            self.scores_as_before(self.core)
        with _rule("an updated model keeps the contract"):
            self.paths_agree(updated, docs)

    def files(self) -> None:
        model, tokenizer = self.model, self.model.tokenizer
        with _rule("a saved model gives the same scores"):
            model.save(path := self.folder / "model.tally")
            self.scores_as_before(load(path).with_options(**dict(model.chosen)))
        if self.core.writes_arpa and (tokenizer.spec, tokenizer.unit) == ("word", "line"):
            with _rule("its ARPA file gives the same scores"):
                with (path := self.folder / "model.arpa").open("wb") as file:
                    self.core.write_arpa(file)
                self.same(load(path).score(self.probes).log_prob, model.score(self.probes).log_prob)

    def fitting(self, model: str | type, options: Mapping[str, Any]) -> None:
        kind = cast(ModelKind, self.core)
        with _rule("fit takes checkpoint and extra_loss if the kind says so"):
            more: dict[str, Any] = {"threads": 3 if kind.repeats_across_threads else 1}
            more |= {"checkpoint": self.folder / "resume"} if kind.takes_checkpoint else {}
            more |= {"settings": {"extra_loss": None}} if kind.takes_extra_loss else {}
            again = fit(self.texts, model, **more | dict(options))
        with _rule("the same seed and settings give the same model"):
            self.scores_as_before(again)
        with _rule("Options is a frozen dataclass"):
            _holds(kind.Options is None or kind.Options.__dataclass_params__.frozen)

    def wiring(self) -> None:
        kind: Any = self.core
        docs = _encoded(kind.tokenizer, self.texts)
        docs = docs.section(0, min(len(docs.tokens), _SEARCHED_TOKENS))

        def refits(wiring: Mapping[str, Any], **options: Any) -> None:
            fitted = kind.fit(self.docs, kind.tokenizer, seed=1, wiring=wiring, **options)
            _holds(json.dumps(fitted.wiring_settings()) == json.dumps(wiring))

        with _rule("fit takes wiring_settings as its wiring"):
            if (wiring := kind.wiring_settings()) is not None:
                refits(wiring)
        with _rule("a wiring_problem scores a genome alike each time, and gives its wiring"):
            if not kind.searchable:
                return
            try:
                problem = kind.wiring_problem(
                    docs, kind.tokenizer, seed=0, from_random=False, device=None, wiring=wiring
                )
            except OptionError:  # the text is too short for a search
                return
            self.same(*problem.score([problem.start, problem.start]))
            _holds(problem.final_fit_cost > 0)
            refits(problem.settings_of(problem.start), **problem.kept_options)


def _made_up_texts(count: int, seed: int) -> list[str]:
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(_WORDS, rng.integers(3, 16))) for _ in range(count)]


def _encoded(tokenizer: Tokenizer, texts: Sequence[str]) -> Documents:
    framed = Framed(Texts.of(texts), tokenizer.unit != "stream", True)
    return tokenizer.encode(framed).documents.none_given()


def _open_group(state: Groups, group: int, min_prob: float, mass: float, probs: Array) -> None:
    """Add the probability of each token under `group` to `probs`."""
    ids, shares = (array.tolist() for array in state.outcomes(group, min_prob))
    for outcome, share in zip(ids, shares, strict=True):
        if outcome >= 0:
            probs[outcome] += mass * share
        else:
            _open_group(state, outcome, 0.0, mass * share, probs)
