"""The batch path and the step path of a network with a limited context.

Past its context a network reads in windows that move on by half their size. Both paths use the
same windows, so they agree at any length. A `Probe` on one attention layer sets the heads'
temperatures and keeps what they attend to, for the regulators.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tallylm._base.arrays import Array, spans
from tallylm._runtime.devices import torch_threads
from tallylm.interface import LanguageModel, TokenScores, TopK
from tallylm.models.common import TokenHistory
from tallylm.text.documents import Documents
from tallylm.text.framing import Blocks, blocks_of, last_window
from tallylm.text.prefixes import shared_length
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer

_LOGITS_AT_ONCE = 1 << 26
_TOKENS_AT_ONCE = {"cpu": 1 << 11, "gpu": 1 << 15}
_NORMALISED_AT_ONCE = 1 << 19  # stays in a CPU's cache
_LISTED_ANYWAY = 32  # tokens that spare a mixture most of a network's slow steps

_active: ContextVar["Probe | None"] = ContextVar("probe", default=None)


def active_probe() -> "Probe | None":
    return _active.get()


@dataclass
class Probe:
    """Tensors are `[rows, heads, queries, keys or size]`."""

    temperatures: Array | None = None  # one for each head
    flatness: float = 0.0  # the share of attention that is spread evenly
    every_query: bool = False  # else only the last one's attention is kept
    weights: Tensor | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        self.weights, token = None, _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def tempered(self, query: Tensor) -> Tensor:
        if self.temperatures is None:
            return query
        return query / query.new_tensor(self.temperatures)[:, None, None]

    def watch(self, query: Tensor, key: Tensor, scale: float | None, mask: Tensor | None) -> None:
        """Keep the weights of softmax attention. Without a `mask` it is causal."""
        query = query if self.every_query else query[:, :, -1:]
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        scores = (query @ key.mT).float() * (scale or query.shape[3] ** -0.5)
        queries, keys = scores.shape[2:]
        if mask is None:
            mask = scores.new_ones(queries, keys).tril(keys - queries).bool()
        mask = mask[..., -queries:, :keys]
        hidden = scores + mask if mask.is_floating_point() else scores.where(mask, -np.inf)
        self.weights = hidden.softmax(3)

    def flattened(self, output: Tensor, value: Tensor) -> Tensor:
        if not self.flatness:
            return output
        counts = value.new_ones(value.shape[2], 1).cumsum(0)
        means = (value.cumsum(2) / counts)[:, :, -output.shape[2] :]
        return output.lerp(
            means.repeat_interleave(output.shape[1] // value.shape[1], 1), self.flatness
        )


class AttentionLog:
    """The `Attends` side of a state. Keys are numbered from the start of its text."""

    def __init__(self) -> None:
        self.probe: Probe | None = None
        self._rows: list[tuple[int, Array]] = []

    def steer_heads(self, temperatures: Array | None = None, flatness: float = 0.0) -> None:
        self.probe, self._rows = Probe(temperatures, flatness), []

    def note_attention(self, length: int) -> None:
        """After a pass with the probe attached, whose last token is number `length`."""
        if self.probe and self.probe.weights is not None:
            self._rows.append((length, self.probe.weights[0, :, -1].float().cpu().numpy()))

    def attention(self, first_key: bool = False) -> Array | None:
        rows, self._rows = self._rows, []
        if not rows:
            return None
        total = np.zeros(
            (len(rows[0][1]), max(max(end, weights.shape[1]) for end, weights in rows))
        )
        for end, weights in rows:
            seen = weights[:, 1 - first_key :]
            end = max(end, weights.shape[1])
            total[:, end - seen.shape[1] : end] += seen
        return total / len(rows)


class IncrementalReader(Protocol):
    """One pass of a network along some rows of tokens."""

    def read(self, inputs: Tensor, keep: int) -> Tensor:
        """Go on through `inputs`. Return the logits after each of the last `keep`."""

    def crop(self, length: int) -> bool:
        """Go back to just after the first `length` inputs, or say that it cannot."""


class FirstInput(int):
    """A token that, pushed first, replaces the start token. A chat opens with one."""


class CausalModel(LanguageModel):
    """The first input of every window is `start_token`."""

    tokenizer: Tokenizer
    start_token: int
    window: int  # inputs, with the start token
    device: torch.device

    @abstractmethod
    def reader(self, cached: bool) -> IncrementalReader:
        """Without `cached`, it is asked to read only once."""

    @property
    def stride(self) -> int:
        return max(1, self.window // 2)

    def least_read(self, lengths: Array) -> Array:
        """For a pass of each length, the inputs to read at once for its first logits to be right.

        Most networks need none. Rows that differ in this cannot be padded to one length.
        """
        return np.zeros_like(lengths)

    def log_probs(self, docs: Documents) -> Array:
        return self._score(docs, 0)[0]

    def score_tokens(self, docs: Documents, top_k: TopK | None = None) -> TokenScores:
        if top_k is None:
            logs, _, top_logs = self._score(docs, 1)
            return TokenScores(logs, logs >= top_logs[:, 0])
        k = top_k.k if top_k.needs_tokens else max(top_k.k, _LISTED_ANYWAY)
        logs, top_tokens, top_logs = self._score(docs, k)
        scores = TokenScores(logs, top_probs=np.exp(top_logs), top_tokens=top_tokens)
        return scores.at(top_k.positions)

    def start(self) -> "CausalState":
        return CausalState(self)

    def _score(self, docs: Documents, k: int) -> tuple[Array, Array, Array]:
        """Each token's score, and the `k` likeliest tokens at its position with theirs."""
        size = len(docs.tokens)
        logs = np.zeros(size)
        top_tokens = np.full((size, k), NO_TOKEN, np.int32)
        top_logs, count = np.full((size, k), -np.inf, np.float32), min(k, len(self.tokenizer))
        rows = _NORMALISED_AT_ONCE if self.device.type == "cpu" else _LOGITS_AT_ONCE
        with torch_threads(), torch.inference_mode():
            for positions, logits in self._logits(docs):
                for span in spans(len(positions), max(1, rows // logits.shape[1])):
                    part = slice(*span)
                    wanted = positions[part] >= 0
                    chosen = positions[part][wanted]
                    targets = torch.tensor(docs.tokens[positions[part], None], device=self.device)
                    normalised = logits[part].float().log_softmax(1)
                    logs[chosen] = normalised.gather(1, targets.long()).cpu().numpy()[wanted, 0]
                    if count:
                        best = normalised.max(1, True) if count == 1 else normalised.topk(count)
                        top_logs[chosen, :count] = best.values.cpu().numpy()[wanted]
                        top_tokens[chosen, :count] = best.indices.cpu().numpy()[wanted]
        return logs, top_tokens, top_logs

    def _logits(self, docs: Documents) -> Iterator[tuple[Array, Tensor]]:
        """Rows of logits, and the position of the token that each predicts, or -1 for none."""
        at_once = _TOKENS_AT_ONCE["cpu" if self.device.type == "cpu" else "gpu"]
        at_once = max(1, min(at_once, _LOGITS_AT_ONCE // len(self.tokenizer)))
        for starts, stops, given in _batches(self._blocks(docs), at_once, self.least_read):
            width = int((stops - starts).max())
            positions = starts[:, None] + np.arange(width)
            # Padding follows the text, where a causal network cannot see it.
            inputs = docs.tokens[np.clip(positions - 1, 0, stops[:, None] - 1)].astype(np.int64)
            inputs[:, 0] = self.start_token
            positions[(positions >= stops[:, None]) | (positions < (starts + given)[:, None])] = -1
            first = max(at_once, int(self.least_read(stops - starts)[0]))
            reader = self.reader(width > first)
            for start, stop in pairwise([0, *range(first, width, at_once), width]):
                keep = int(np.clip(stop - given.min(), 1, stop - start))
                logits = reader.read(torch.tensor(inputs[:, start:stop], device=self.device), keep)
                yield positions[:, stop - keep : stop].ravel(), logits.flatten(0, 1)

    def _blocks(self, docs: Documents) -> Blocks:
        starts, stops, overlap = blocks_of(docs.none_given(), self.window, self.stride)
        owner = np.searchsorted(docs.offsets[:-1], starts, "right") - 1
        given = np.maximum(overlap, (docs.offsets[:-1] + docs.given)[owner] - starts)
        needed = starts + given < stops
        return Blocks(starts[needed], stops[needed], given[needed])


class Follower(AttentionLog):
    """Keeps a reader's cache in step with inputs that grow and shrink."""

    def __init__(self, new_reader: Callable[[], IncrementalReader], device: torch.device) -> None:
        super().__init__()
        self._new_reader, self.device = new_reader, device
        self._reader: IncrementalReader | None = None
        self._read: list[int] = []
        self._logits = torch.zeros(0)

    def logits_after(self, inputs: list[int], skipped: int = 0) -> Tensor:
        """`skipped` tokens of the text stand before the inputs."""
        if inputs != self._read:
            kept = shared_length(self._read, inputs[:-1])
            reader, self._reader = self._reader, None  # an interrupted read leaves none
            probing = self.probe.attached() if self.probe else nullcontext()
            with torch_threads(), torch.inference_mode(), probing:
                if not (reader and kept and (kept == len(self._read) or reader.crop(kept))):
                    reader, kept = self._new_reader(), 0
                self._logits = reader.read(torch.tensor([inputs[kept:]], device=self.device), 1)[
                    0, 0
                ]
            self._reader, self._read = reader, inputs
            self.note_attention(skipped + len(inputs))
        return self._logits


class CausalState(Follower, TokenHistory):
    """Pushing only notes the token. The network catches up when it is next asked to predict."""

    def __init__(self, model: CausalModel) -> None:
        super().__init__(partial(model.reader, True), model.device)
        TokenHistory.__init__(self, len(model.tokenizer))
        self._model = model

    def next_log_probs(self) -> Array:
        model, first, tokens = self._model, self._model.start_token, self._tokens
        if tokens and isinstance(tokens[0], FirstInput):
            first, *tokens = tokens
        window = last_window(tokens, 0, model.window, model.stride)
        skipped = len(tokens) - len(window)
        logits = self.logits_after([model.start_token if skipped else first, *window], skipped)
        return logits.cpu().double().log_softmax(0).numpy()


def _batches(blocks: Blocks, tokens: int, least_read: Callable[[Array], Array]) -> Iterator[Blocks]:
    """Blocks of like length together, so that little is padding."""
    lengths = blocks.stops - blocks.starts
    kinds = least_read(lengths)
    order = np.lexsort((blocks.given, -lengths))
    while len(order):
        longest = lengths[order[0]]
        chosen = order[: max(1, tokens // longest)]
        chosen = chosen[lengths[chosen] >= 0.85 * longest - 2]
        chosen = chosen[kinds[chosen] == kinds[order[0]]]
        yield Blocks(*(column[chosen] for column in blocks))
        order = order[len(chosen) :]
