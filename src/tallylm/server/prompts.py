"""Prompts as text and as token ids, and the scores that `echo` gives them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tallylm.decoding.generation import opening_tokens
from tallylm.decoding.remote.reply import asked_in
from tallylm.evaluation.token_scores import Alternative, alternatives_at, token_scores
from tallylm.interface import LanguageModel
from tallylm.server.errors import check
from tallylm.server.replies import Token
from tallylm.server.schemas import Message
from tallylm.text.documents import Documents
from tallylm.text.prefixes import as_read, tokens_of
from tallylm.text.tokenizers import Tokenizer

BOUNDARY = "</s>"
"""The name of one id past the vocabulary, which only says that a document starts.

Evaluation tools put such a token before a text. The model's own marker will not do, since for most
models it is the newline.
"""
_IMPOSSIBLE = -9999.0  # OpenAI's log of 0, since JSON has no infinity


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    context: list[int]
    """What generation goes on from."""
    is_ids: bool = False
    is_turn: bool = False
    """Whether the model answers it, and does not continue it."""
    earlier: Sequence[str] = ()
    """The other turns of a chat that a regulated reply may be about."""


def tokenize(model: LanguageModel, text: str) -> list[int]:
    tokenizer = model.tokenizer
    return [len(tokenizer)] if text == BOUNDARY else tokens_of(as_read(text, tokenizer), tokenizer)


def detokenize(model: LanguageModel, tokens: Sequence[int], param: str = "tokens") -> str:
    return "".join(map(model.tokenizer.printer(""), _without_boundary(model, tokens, param)))


def _without_boundary(model: LanguageModel, tokens: Sequence[int], param: str) -> list[int]:
    size = len(model.tokenizer)
    # A pretrained model adds its own start token, which clients spell as its end of text.
    boundaries = {size, *(() if model.tokenizer.leads else model.stop_tokens)}
    rest = list(tokens[1:] if tokens and tokens[0] in boundaries else tokens)
    is_inside = min(rest, default=0) >= 0 and max(rest, default=0) < size
    check(is_inside, f"a token is outside the vocabulary of {size:,}; /tokenize gives ids", param)
    return rest


def prompt_of(model: LanguageModel, given: str | list[int]) -> Prompt:
    tokenizer = model.tokenizer
    if isinstance(given, str):
        tokens = tokens_of(as_read(given, tokenizer), tokenizer)
        return Prompt(given, tokens, opening_tokens(model, given, chat=False)[0])
    tokens = _without_boundary(model, given, "prompt")
    is_bare = tokens and tokenizer.unit == "stream"
    context = tokens if is_bare else _documents(tokenizer, tokens)[-1]
    return Prompt(detokenize(model, given, "prompt"), given, context, is_ids=True)


def chat_prompt(model: LanguageModel, messages: Sequence[Message]) -> Prompt:
    """A model with no chat template continues the messages' text."""
    if not model.chats:
        return prompt_of(model, "\n\n".join(message.content for message in messages))
    turns = [("system" if m.role == "developer" else m.role, m.content) for m in messages]
    asked, earlier = asked_in([dict(message) for message in messages])
    context = model.conversation_tokens(turns)
    return Prompt(asked, context, context, is_turn=True, earlier=earlier)


def _documents(tokenizer: Tokenizer, tokens: list[int]) -> list[list[int]]:
    """The tokens after a marker. A model of lines or records starts afresh at each of its own."""
    is_cut = tokenizer.unit != "stream"
    cuts = [at + 1 for at, token in enumerate(tokens) if is_cut and token == tokenizer.end]
    lead = [tokenizer.end] * tokenizer.leads
    return [lead + tokens[start:stop] for start, stop in pairwise([0, *cuts, len(tokens)])]


def scored(model: LanguageModel, prompt: Prompt, top: int) -> list[Token]:
    """The prompt's tokens, with `top` alternatives each."""
    if prompt.is_ids:
        return _scored_ids(model, prompt.tokens, top)
    found = token_scores(model, prompt.text, "", False, top)
    spans = pairwise([0, *(token.end for token in found)])  # a word takes the space before it
    transcript = Transcript(model.tokenizer)
    return [
        transcript.add(token.id, prompt.text[start:stop], token.log_prob, token.top)
        for token, (start, stop) in zip(found, spans, strict=True)
    ]


def _scored_ids(model: LanguageModel, given: list[int], top: int) -> list[Token]:
    tokenizer, tokens = model.tokenizer, _without_boundary(model, given, "prompt")
    boundary = [Token("", 0, None)] * (len(given) - len(tokens))
    if not tokens:
        return boundary
    bare = Documents.of(_documents(tokenizer, tokens))
    docs = Documents(bare.tokens, bare.offsets, np.full(len(bare), tokenizer.leads))
    positions = np.flatnonzero(docs.predicted())
    logs = model.log_probs(docs)[positions]
    tops = alternatives_at(model, docs, positions, logs, top)
    texts = map(tokenizer.printer(""), tokens)
    return [*boundary, *map(Transcript(tokenizer).add, tokens, texts, logs.tolist(), tops)]


class Transcript:
    """Keeps the place in a text, to give each further token its offset."""

    def __init__(self, tokenizer: Tokenizer, text: str = "") -> None:
        self._tokenizer, self._offset, self._last = tokenizer, len(text), text[-1:]

    def add(self, token: int, text: str, log_prob: float, top: Sequence[Alternative]) -> Token:
        """Each alternative is spelled as it would have been in this place."""
        is_spaced = self._tokenizer.spec == "word" and self._last.strip()

        def spelled(other: Alternative) -> str:
            if other.id == token:
                return text
            return " " + other.text if is_spaced and other.id != self._tokenizer.end else other.text

        alternatives = [(spelled(other), max(other.log_prob, _IMPOSSIBLE)) for other in top]
        added = Token(text, self._offset, max(log_prob, _IMPOSSIBLE), alternatives)
        self._offset, self._last = self._offset + len(text), text[-1:] or self._last
        return added
