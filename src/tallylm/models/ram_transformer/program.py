"""A program for lines of the form prompt, separator, answer.

`ramnet.RAMTransformer` grows it. After a separator it proposes each token of its answer and then
the end of the line, for as long as the text agrees. A proposal gets the share of the probability
that such proposals earned in the training text, and the model of text gets the rest.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, under
from tallylm._base.errors import InputError, require
from tallylm._io import store
from tallylm.interface import Evidence, State, Stored
from tallylm.models.common import TokenHistory
from tallylm.ramnet.parts import flatten, rebuild
from tallylm.ramnet.transformer import RAMTransformer
from tallylm.text.documents import Documents, Texts, open_characters
from tallylm.text.framing import normalize
from tallylm.text.tokenizers import NO_TOKEN, Framed, Tokenizer

_PREFIX = "program."


class Line(NamedTuple):
    """Positions in an array of tokens."""

    start: int
    separator: int
    answer: int
    stop: int  # of the end marker, or else where the document ends


class Proposals(NamedTuple):
    """For each position: a token or `NO_TOKEN`, and the probability that it is given outright."""

    tokens: Array
    confidence: Array

    @classmethod
    def none(cls, size: int) -> "Proposals":
        return cls(np.full(size, NO_TOKEN, np.int32), np.zeros(size))

    def at(self, positions: Array) -> "Proposals":
        return Proposals(self.tokens[positions], self.confidence[positions])

    def blended(self, log_probs: Array, tokens: Array) -> Array:
        """The text model's scores of these tokens, with the proposals mixed in."""
        logs: Array = log_probs + np.log1p(-self.confidence)
        agreed = tokens == self.tokens
        logs[agreed] = np.logaddexp(logs[agreed], np.log(self.confidence[agreed]))
        return logs


def check_separator(separator: str, tokenizer: Tokenizer) -> None:
    require(not tokenizer.by_subwords, "--separator needs characters or words as --tokens")
    is_token = tokenizer.spec != "word" or separator.split() == [separator]
    require(is_token, "with --tokens word, --separator takes one word, and no white space")


@dataclass(frozen=True, eq=False)
class Answerer:
    tokenizer: Tokenizer
    separator: str
    learner: RAMTransformer
    # How often a proposal was right and wrong: for an answer's first token, and for later ones.
    record: tuple[tuple[int, int], ...] = ((0, 0), (0, 0))

    @classmethod
    def grown(
        cls, docs: Documents, tokenizer: Tokenizer, separator: str, learner: RAMTransformer
    ) -> "Answerer":
        answerer = cls(tokenizer, separator, learner)
        if not (lines := answerer._lines(docs)):
            apart = ", with a space on both sides" * (tokenizer.spec == "word")
            raise InputError(f"no line of the text has the separator {separator!r}{apart}")
        answers = [answerer._symbols(docs.tokens[line.answer : line.stop]) for line in lines]
        share = answerer.learner.fit(answerer._prompts(docs, lines), answers)
        if share < 1:
            progress.warn(f"The program gives the answer on {share:.1%} of the training lines.")
        return answerer.counted_on(docs)

    def counted_on(self, docs: Documents) -> "Answerer":
        record = np.zeros((2, 2), int)
        for _, positions, tokens in self._proposed(docs):
            is_later, is_wrong = np.arange(len(tokens)) > 0, tokens != docs.tokens[positions]
            record += np.bincount(2 * is_later + is_wrong, minlength=4).reshape(2, 2)
        return replace(self, record=tuple(map(tuple, record.tolist())))

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> "Answerer":
        match stored.settings["program"]:
            case {"separator": str(separator), "learner": learner, "record": [first, later]} if (
                separator
            ):
                learner = rebuild(learner, under(_PREFIX, stored.arrays))
            case _:
                raise ValueError("the program lacks its separator or its record")
        if not isinstance(learner, RAMTransformer) or not learner.grown:
            raise ValueError("the program is not a RAM Transformer's")
        learner.describe()  # fails on a part or a symbol that does not exist
        record = tuple((store.count(right), store.count(wrong)) for right, wrong in (first, later))
        answerer = cls(tokenizer, separator, learner, record)
        if not (len(answerer._separator) and ((answerer._confidence < 1).all())):
            raise ValueError("the program's separator or its record is impossible")
        return answerer

    def stored(self) -> Stored:
        learner, arrays = flatten(self.learner)
        settings = {"separator": self.separator, "learner": learner, "record": self.record}
        return Stored({"program": settings}, {_PREFIX + name: a for name, a in arrays.items()})

    def describe(self) -> Mapping[str, Any]:
        first, later = self._confidence.tolist()
        return {
            "separator": repr(self.separator),
            "confidence": {"first_token": first, "later_tokens": later},
            "program": self.learner.describe(),
        }

    def answer(self, text: str) -> str:
        """The rest of the answer to the text's last line, which need not have its separator."""
        (text,) = normalize(Texts.of([text]), self.tokenizer.normalization).strings()
        is_whole = self.tokenizer.unit == "record"
        line = text if is_whole else text.removesuffix("\n").removesuffix("\r").rpartition("\n")[2]
        if self._by_words:
            words = [*line.split(), self.separator]
            cut = words.index(self.separator)
            prompt, begun = words[:cut], words[cut + 1 : -1]
        else:
            prompt, _, begun = map(list, line.partition(self.separator))
        (answer,) = self.learner.answers([prompt])
        if answer is None:
            raise InputError("the model's program has no answer to this prompt")
        if list(answer[: len(begun)]) != begun:
            raise InputError(
                f"the program's answer does not begin with what follows {self.separator!r}"
            )
        return self._joined(answer[len(begun) :])

    def answers(self, texts: Texts) -> list[str | None]:
        """To each whole text, less any separator at its end. A blank one has none."""
        lines = normalize(texts, self.tokenizer.normalization).strings()
        prompts = list(map(self._prompt_of, lines))
        found = self.learner.answers(prompts) if prompts else []
        return [
            self._joined(each) if "".join(prompt).strip() and each is not None else None
            for prompt, each in zip(prompts, found, strict=True)
        ]

    def _prompt_of(self, line: str) -> Sequence[str]:
        if not self._by_words:
            return line.removesuffix(self.separator)
        words = line.split()
        return words[:-1] if words[-1:] == [self.separator] else words

    def proposals(self, docs: Documents) -> Proposals:
        proposals = Proposals.none(len(docs.tokens))
        for _, positions, tokens in self._proposed(docs):
            proposals.tokens[positions] = tokens
            proposals.confidence[positions] = self._confidence[np.sign(np.arange(len(tokens)))]
        return proposals

    def added_to(self, text: Evidence, docs: Documents, positions: Array) -> Evidence:
        """The text model's evidence, with the program and each of its heads as further sources.

        The bits go to the program as far as it supplied the token's probability, and are shared
        evenly with the heads that pointed somewhere.
        """
        proposals, tokens = self.proposals(docs).at(positions), docs.tokens[positions]
        uniform = -math.log(len(self.tokenizer))
        logs = proposals.blended(
            uniform + math.log(2) * text.attribution.sum(axis=1, dtype=float), tokens
        )
        right = tokens == proposals.tokens
        text_bits = text.attribution * (1 - right * proposals.confidence / np.exp(logs))[:, None]
        pointers = np.pad(self._pointers(docs, positions), [(0, 0), (1, 0)])
        speaks = np.column_stack([proposals.tokens != NO_TOKEN, pointers[:, 1:] > 0])
        bits = (logs - uniform) / math.log(2) - text_bits.sum(axis=1)
        shares = speaks / np.maximum(speaks.sum(axis=1, keepdims=True), 1)
        counts, totals, nearest = map(np.asarray, (text.counts, text.totals, text.pointers))
        return Evidence(
            [*text.names, "program", *(f"program: {head}" for head in self._heads)],
            "bits",
            np.hstack([text_bits, bits[:, None] * shares]),
            np.hstack([counts, speaks & right[:, None]]),
            np.hstack([totals, speaks]),
            [
                *text.sentences,
                "The program's answer, which has {token} here {times} in {total}",
                *(f"The program's {head} pointed at {{pointed}}" for head in self._heads),
            ],
            pointers=np.hstack([nearest, pointers]),
        )

    @cached_property
    def _heads(self) -> list[str]:
        return list(self.learner.trace(()))

    def _pointers(self, docs: Documents, wanted: Array) -> Array:
        """`[wanted, heads]`: how many tokens back each head pointed at these positions, or 0."""
        pointers = np.zeros((len(wanted), len(self._heads)), np.int64)
        for line, positions, tokens in self._proposed(docs):
            rows = slice(*np.searchsorted(wanted, [line.answer, line.answer + len(positions)]))
            if len(here := wanted[rows]):
                prompt = docs.tokens[line.start : line.separator]
                starts = np.append(line.start + np.flatnonzero(self._opens_symbol[prompt]), -1)
                steps = np.cumsum(self._opens_symbol[tokens])[here - line.answer] - 1
                for head, trace in enumerate(self.learner.trace(self._symbols(prompt)).values()):
                    pointed = starts.take(np.take(trace, steps, mode="clip"), mode="wrap")
                    pointers[rows, head] = np.where(pointed < 0, 0, here - pointed)
        return pointers

    @property
    def _by_words(self) -> bool:
        return self.tokenizer.spec == "word"

    @cached_property
    def _confidence(self) -> Array:
        right, wrong = np.array(self.record, float).T
        confidence: Array = (right + 0.5) / (right + wrong + 1)
        return confidence

    @cached_property
    def _separator(self) -> Array:
        return self._encoded([self.separator]).tokens

    @cached_property
    def _pieces(self) -> list[bytes]:
        pieces = list(self.tokenizer.pieces)
        if self.tokenizer.spec == "char":
            pieces[self.tokenizer.unknown] = "\ufffd".encode()
        return pieces

    @cached_property
    def _opens_symbol(self) -> Array:
        """By token. A character may take several bytes."""
        return open_characters(bytes(piece[0] if piece else 0 for piece in self._pieces))

    def _symbols(self, tokens: Array) -> Sequence[str]:
        pieces = [self._pieces[token] for token in tokens.tolist()]
        if self._by_words:
            return [piece.decode(errors="replace") for piece in pieces]
        return list(b"".join(pieces).decode(errors="replace"))

    def _joined(self, symbols: Iterable[object]) -> str:
        return (" " * self._by_words).join(map(str, symbols))

    def _encoded(self, texts: Iterable[str], closed: bool = False) -> Documents:
        return self.tokenizer.encode(Framed(Texts.of(texts), closed=closed)).documents

    def _prompts(self, docs: Documents, lines: Sequence[Line]) -> list[Sequence[str]]:
        return [self._symbols(docs.tokens[line.start : line.separator]) for line in lines]

    def _lines(self, docs: Documents) -> list[Line]:
        """Those that have the separator. Where it stands twice, the first counts."""
        tokens, size = docs.tokens, len(self._separator)
        found = np.arange(max(0, len(tokens) - size + 1))
        for offset, token in enumerate(self._separator):
            found = found[tokens[found + offset] == token]
        ends = np.flatnonzero(tokens == self.tokenizer.end)
        starts, stops = np.union1d(docs.offsets, ends + 1), np.union1d(docs.offsets, ends)
        starts, first = np.unique(starts[np.searchsorted(starts, found, "right") - 1], True)
        found = found[first]
        stops = stops[np.searchsorted(stops, found, "right")]
        lines = np.column_stack([starts, found, found + size, stops])[found + size <= stops]
        return list(map(Line._make, lines.tolist()))

    def _answer_tokens(self, prompts: Sequence[Sequence[str]]) -> list[Array]:
        """With the end marker. They are empty where the program has no answer."""
        answers = self.learner.answers(prompts) if prompts else []
        encoded = self._encoded((self._joined(answer or ()) for answer in answers), closed=True)
        return [t[: 0 if a is None else None] for a, t in zip(answers, encoded, strict=True)]

    def _proposed(self, docs: Documents) -> Iterator[tuple[Line, Array, Array]]:
        """For each line: positions and their proposals, up to the first that is wrong."""
        lines = self._lines(docs)
        for line, answer in zip(
            lines, self._answer_tokens(self._prompts(docs, lines)), strict=True
        ):
            document_stop = docs.offsets[np.searchsorted(docs.offsets, line.separator, "right")]
            written = docs.tokens[line.answer : min(line.stop + 1, document_stop)][: len(answer)]
            wrong = np.flatnonzero(written != answer[: len(written)])
            size = wrong[0] + 1 if len(wrong) else len(written)
            yield line, line.answer + np.arange(size), answer[:size]

    def next_proposal(self, line: list[int], known: dict[bytes, Array]) -> Proposals:
        """For the position after a line's first tokens. `known` keeps the last prompt's answer."""
        docs = Documents.of([line])
        for start, separator, first, _ in self._lines(docs):
            if (key := docs.tokens[start:separator].tobytes()) not in known:
                known.clear()
                (known[key],) = self._answer_tokens([self._symbols(docs.tokens[start:separator])])
            answer, step = known[key], len(line) - first
            if step < len(answer) and np.array_equal(answer[:step], docs.tokens[first:]):
                return Proposals(answer[step], self._confidence[min(step, 1)])
        return Proposals(np.array(NO_TOKEN), np.array(0.0))


class AnswerState(TokenHistory):
    """The step path: a state of the text model, with the proposals mixed in."""

    def __init__(self, answerer: Answerer, text: State) -> None:
        super().__init__(len(answerer.tokenizer))
        self._answerer, self._text, self._known = answerer, text, dict[bytes, Array]()

    def push(self, token: int) -> None:
        super().push(token)
        self._text.push(token)

    def rewind(self, count: int) -> None:
        super().rewind(count)
        self._text.rewind(count)

    def next_log_probs(self) -> Array:
        tokens, start = self._tokens, len(self._tokens)
        while start and tokens[start - 1] != self._answerer.tokenizer.end:
            start -= 1
        proposal = self._answerer.next_proposal(tokens[start:], self._known)
        logs = self._text.next_log_probs()
        everywhere = Proposals(*(np.full(len(logs), each) for each in proposal))
        return everywhere.blended(logs, np.arange(len(logs)))
