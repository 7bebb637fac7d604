"""Many generations on one pretrained network at once, each written as if it were alone.

Every job has a thread. When all of them wait for a prediction, their new tokens go through the
network as one sequence, and each attends to its own cache. Jobs with one text share a pass.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor

from tallylm._base.arrays import Array, offsets_of
from tallylm._base.errors import require
from tallylm._runtime.devices import torch_threads
from tallylm.interface import LanguageModel
from tallylm.models.neural.causal import AttentionLog, FirstInput
from tallylm.models.neural.hugging_face import attend, attending_by
from tallylm.models.neural.pretrained import PretrainedModel
from tallylm.text.documents import Documents
from tallylm.text.prefixes import shared_length

Result = TypeVar("Result")
_PACKED = "tallylm_packed"
_JOBS = 192  # at once
_TOKENS_AT_ONCE = 1024
_SPARE = 136  # tokens by which a cache grows: more than an output has
_LOCAL_SPANS = ("sliding_window", "attention_chunk_size", "window_size")


class SharedState(AttentionLog):
    def __init__(self, model: "SharedModel") -> None:
        super().__init__()
        self._model, self.inputs = model, [model.wrapped.start_token]
        self.read: list[int] = []
        self.cache: Tensor | None = None  # [layers, 2, heads, tokens, size]
        self.logs = np.zeros(0)
        self.hidden = np.zeros((0, 0))  # the last hidden state of each token that the pass read
        self.kept, self._apart = 0, False

    def push(self, token: int) -> None:
        if isinstance(token, FirstInput) and len(self.inputs) == 1:
            self.inputs.clear()
        self.inputs.append(token)

    def rewind(self, count: int) -> None:
        del self.inputs[len(self.inputs) - count :]

    def next_log_probs(self) -> Array:
        if self.inputs != self.read:
            window = self._model.wrapped.window
            require(len(self.inputs) <= window, "a prompt passes the model's context")
            self.kept = shared_length(self.read, self.inputs[:-1])
            self._model.wait_for(self)
            self.read = list(self.inputs)
            self.note_attention(len(self.inputs))
        return self.logs

    def sharing_key(self) -> tuple[object, ...]:
        """States that agree in this give the same prediction. Steered heads set one apart."""
        probe = self.probe
        steered = probe and (probe.temperatures is not None or probe.flatness)
        self._apart |= bool(steered)
        return tuple(self.inputs), self.kept, self._apart and id(self)

    def grown_cache(self, key: Tensor, layers: int) -> Tensor:
        if self.cache is None or self.cache.shape[3] < len(self.inputs):
            old, (heads, _, size) = self.cache, key.shape
            self.cache = key.new_empty(layers, 2, heads, len(self.inputs) + _SPARE, size)
            if old is not None:
                self.cache[..., : old.shape[3], :] = old
        return self.cache


class SharedModel(LanguageModel):
    pretrained = True

    def __init__(self, wrapped: PretrainedModel) -> None:
        self.wrapped, self.tokenizer = wrapped, wrapped.tokenizer
        self._lock = threading.Lock()
        self._waiting: list[tuple[SharedState, threading.Event]] = []
        self._running = 1
        self._failure: BaseException | None = None
        self._passing: list[tuple[SharedState, int, int]] = []
        self.chats, self.stop_tokens = wrapped.chats, wrapped.stop_tokens

    def log_probs(self, docs: Documents) -> Array:
        return self.wrapped.log_probs(docs)

    def chat_tokens(self, prompt: str, system: str | None) -> list[int]:
        return self.wrapped.chat_tokens(prompt, system)

    def start(self) -> SharedState:
        return SharedState(self)

    def agrees(self) -> bool:
        """Whether packing leaves this architecture's predictions as they are."""
        config, window = self.wrapped.network.config.get_text_config(), self.wrapped.window
        # Packed attention sees a job's whole text, and one pass holds jobs of every length.
        spans = (getattr(config, name, None) for name in _LOCAL_SPANS)
        is_local = any(span and span < window for span in spans)
        if is_local or self.wrapped.least_read(np.array(window)):
            return False
        layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", ())
        if {*layers} - {"full_attention", "sliding_attention"}:
            return False  # only attention keeps the jobs apart
        states = self.wrapped.start(), self.start()
        try:
            for tokens in ((5, 6, 7), (8,)):
                for state in states:
                    for token in tokens:
                        state.push(token)
                logs = [state.next_log_probs() for state in states]
            return bool(np.allclose(logs[0], logs[1], atol=1e-3))
        except Exception:  # a network that does not attend in the usual way may raise anything
            return False

    def map(self, jobs: Sequence[Callable[[], Result]]) -> Iterator[Result]:
        left = len(jobs)
        self._running, self._failure = min(_JOBS, left), None

        def run(job: Callable[[], Result]) -> Result:
            nonlocal left
            try:
                return job()
            finally:
                with self._lock:
                    left -= 1
                    self._running = min(_JOBS, left)
                self._pass_if_all_wait()

        pool = ThreadPoolExecutor(_JOBS)
        try:
            yield from pool.map(run, jobs)
        except BaseException as error:
            self._failure = error
            self._pass_if_all_wait()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            self._running = 1

    def wait_for(self, state: SharedState) -> None:
        done = threading.Event()
        with self._lock:
            self._waiting.append((state, done))
        self._pass_if_all_wait()
        done.wait()
        if self._failure:
            raise self._failure

    def _pass_if_all_wait(self) -> None:
        with self._lock:
            if not (self._failure or len(self._waiting) >= self._running):
                return
            waiting, self._waiting = self._waiting, []
        try:
            if not self._failure:
                self._predict([state for state, _ in waiting])
        except BaseException as error:
            self._failure = error
        for _, done in waiting:
            done.set()

    def _predict(self, states: list[SharedState]) -> None:
        groups: dict[object, list[SharedState]] = {}
        for state in sorted(states, key=lambda state: state.probe is None):  # a probed one first
            groups.setdefault(state.sharing_key(), []).append(state)
        firsts = [group[0] for group in groups.values()]
        starts = offsets_of([len(state.inputs) - state.kept for state in firsts])[:-1]
        passes = starts // _TOKENS_AT_ONCE
        with torch_threads(), torch.inference_mode():
            for number in np.unique(passes):
                self._pass([firsts[position] for position in np.flatnonzero(passes == number)])
            for first, *others in groups.values():
                assert first.cache is not None
                new = slice(first.kept, len(first.inputs))
                for other in others:
                    cache = other.grown_cache(first.cache[0, 0], len(first.cache))
                    cache[..., new, :] = first.cache[..., new, :]
                    other.logs, other.hidden = first.logs, first.hidden
                    if other.probe and first.probe:
                        other.probe.weights = first.probe.weights

    def _pass(self, states: list[SharedState]) -> None:
        network, device = self.wrapped.placed(), self.wrapped.device
        offsets = offsets_of([len(state.inputs) - state.kept for state in states]).tolist()
        self._passing = list(zip(states, offsets, offsets[1:], strict=False))
        tokens = [token for state in states for token in state.inputs[state.kept :]]
        indices = [
            position for state in states for position in range(state.kept, len(state.inputs))
        ]
        inputs, positions = (torch.tensor([row], device=device) for row in (tokens, indices))
        transformers.AttentionInterface.register(_PACKED, self._attend)
        with attending_by(network.config, _PACKED):
            hidden = network.base_model(inputs, position_ids=positions, use_cache=False)[0][0]
        logits = network.get_output_embeddings()(hidden[[stop - 1 for stop in offsets[1:]]])
        logs = logits[:, : len(self.tokenizer)].log_softmax(1).cpu().numpy()
        for (state, start, stop), row in zip(self._passing, logs, strict=True):
            state.logs, state.hidden = row, hidden[start:stop].cpu().numpy()

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        both, layers, outputs = torch.cat([key, value]), module.config.num_hidden_layers, []
        for state, start, stop in self._passing:
            length = len(state.inputs)
            cache = state.grown_cache(key[0], layers)[module.layer_idx, :, :, :length]
            cache[:, :, state.kept :] = both[:, :, start:stop]
            mask = None
            if state.kept and stop - start > 1:
                mask = key.new_ones(1, 1, stop - start, length).tril(state.kept).bool()
            asking = query[:, :, start:stop]
            outputs.append(
                attend(state.probe, module, asking, cache[:1], cache[1:], mask, **options)
            )
        return torch.cat(outputs, 1), None
