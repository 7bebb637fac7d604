"""Each token of one text, with its offsets in the string as it was given and its score."""

import re
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm.evaluation.conditional import Conditions, Continued, continued
from tallylm.interface import LanguageModel, TopK
from tallylm.text.documents import Documents, Texts, open_characters, utf8
from tallylm.text.folding import fold_with_origins
from tallylm.text.framing import FOLDED_FORMS
from tallylm.text.graphemes import before_normalizing
from tallylm.text.prefixes import as_read
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer
from tallylm.text.tokenizers.base import NO_TEXT

_MIN_PROBS = (1e-3, 1e-6, 1e-30)  # a model is asked for less likely tokens only where it must be
_FINER_MIN_PROBS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-30)  # where a pass costs only what is left
_UNREAD = re.compile("^\ufeff|\r(?=\n)")
_LAST_WORD = re.compile(r"(?:\S+|\n)\Z", re.ASCII)


class Alternative(NamedTuple):
    r"""One of the likeliest tokens at a position. Part of a character is written as in `\xe2`.

    Examples:
        >>> [each.text for each in model.token_scores("the dog", top=2)[1].top]
        ['cat', 'dog']
    """

    text: str
    log_prob: float
    id: int


class ScoredToken(NamedTuple):
    """What `Model.token_scores` gives for each token. `text` is the string's `[start:end]`.

    Where a character takes several tokens, the first has it and the others have no text.

    Examples:
        >>> token = model.token_scores("the dog ran", top=1)[2]
        >>> token.text, token.start, token.end, token.top[0].text
        ('ran', 8, 11, 'sat')
    """

    text: str
    start: int
    end: int
    log_prob: float
    id: int
    """Its index in `Model.vocabulary`."""
    top: tuple[Alternative, ...]
    """The likeliest tokens at its position, best first."""


def token_scores(
    model: LanguageModel, text: str, context: str, end: bool, top: int
) -> list[ScoredToken]:
    tokenizer = model.tokenizer
    read = as_read(text, tokenizer)
    whole = continued(model, [read], Conditions([context], end))
    docs = whole.encoded.documents
    positions = np.flatnonzero(docs.predicted())
    if not len(positions):
        return []
    logs, tokens = model.log_probs(docs)[positions], docs.tokens[positions].tolist()
    tops = alternatives_at(model, docs, positions, logs, top)
    stops = _stops_in(read, whole, tokenizer, end)[positions]
    # The first token answers for any before it that spell the context again.
    first = min(int(np.searchsorted(stops, 0, "right")), len(stops) - 1) if context else 0
    logs[first] = min(logs[: first + 1].sum() - whole.known[0], 0)
    ends = _as_typed(stops.clip(0), text, read, tokenizer.normalization).tolist()
    scored, start = [], 0
    for row in range(first, len(tokens)):
        stop = ends[row]
        if tokenizer.spec == "word" and (word := _LAST_WORD.search(text, start, stop)):
            start = word.start()
        log_prob = float(logs[row])
        scored.append(ScoredToken(text[start:stop], start, stop, log_prob, tokens[row], tops[row]))
        start = stop
    return scored


def _stops_in(text: str, whole: Continued, tokenizer: Tokenizer, end: bool) -> Array:
    """The byte of `text` before which each token ends. For the context's it is 0 or less."""
    docs, lines = whole.encoded.documents, list(map(utf8, whole.joined))
    stops, size = np.empty(len(docs.tokens), np.int64), len(utf8(text))
    origin = size + 1 - sum(len(line) + 1 for line in lines)
    for line, start, stop in zip(lines, docs.offsets, docs.offsets[1:], strict=False):
        ends = tokenizer.token_stops(line + b"\n" * (end and tokenizer.joins_line_end))
        stops[start:stop] = origin + len(line) + 1  # an end marker has the line's newline
        stops[start + tokenizer.leads : stop][: len(ends)] = origin + ends
        origin += len(line) + 1
    return stops.clip(max=size)


def _as_typed(stops: Array, text: str, read: str, form: str) -> Array:
    """From bytes of the text as it was `read`, to characters of the string that was given."""
    typed, normal = utf8(_UNREAD.sub("", text)), utf8(read)
    if form in FOLDED_FORMS:
        origins = fold_with_origins(Texts.of_bytes([typed]), form, trims=False)[1]
        stops = np.append(0, origins)[stops]
    elif typed != normal:
        stops = before_normalizing(stops, typed, normal)
    characters = np.searchsorted(np.flatnonzero(open_characters(typed)), stops)
    unread = [match.start() + 1 for match in _UNREAD.finditer(text)]
    ends: Array = np.delete(np.arange(len(text) + 1), unread)[characters]
    return ends


def alternatives_at(
    model: LanguageModel, docs: Documents, positions: Array, logs: Array, k: int
) -> list[tuple[Alternative, ...]]:
    if not (k := min(k, len(model.tokenizer))):
        return [()] * len(positions)
    tokens, probs = np.empty((len(positions), k), np.int64), np.empty((len(positions), k))
    rows = np.arange(len(positions))
    for min_prob in _FINER_MIN_PROBS if model.scores_sparsely else _MIN_PROBS:
        found = model.score_tokens(docs, TopK(k, min_prob, positions[rows]))
        tokens[rows], probs[rows] = found.top_tokens, found.top_probs
        rows = rows[(tokens[rows, -1] == NO_TOKEN) | (probs[rows, -1] < min_prob)]
        if not len(rows):
            break
    # The text's own token has its exact score here too, so that the two can be compared.
    is_own = tokens == docs.tokens[positions, None]
    top_logs = np.where(is_own, logs[:, None], np.log(probs.clip(1e-300, 1)))
    order = (
        np.arange(len(tokens))[:, None],
        np.lexsort((tokens, top_logs, tokens != NO_TOKEN))[:, ::-1],
    )
    ids, ranked = tokens[order].ravel().tolist(), top_logs[order].ravel().tolist()
    texts = {token: text_of(token, model.tokenizer) for token in set(ids)}
    flat = list(map(Alternative, map(texts.__getitem__, ids), ranked, ids))
    sizes = (tokens != NO_TOKEN).sum(axis=1).tolist()
    return [tuple(flat[k * row : k * row + size]) for row, size in enumerate(sizes)]


def text_of(token: int, tokenizer: Tokenizer) -> str:
    """A token's text, or a marker's name."""
    data = tokenizer.token_bytes[token]
    if data == NO_TEXT or tokenizer.spec == "word":
        return tokenizer.vocabulary[token] or "</s>"
    return data.decode(errors="backslashreplace")
