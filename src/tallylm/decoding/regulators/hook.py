"""The regulators inside `transformers`' own `model.generate`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tallylm.decoding.generation import Reshape
from tallylm.decoding.regulators.settings import Regulation
from tallylm.decoding.regulators.setup import regulator_for
from tallylm.decoding.regulators.trace import Record, write_trace
from tallylm.errors import require
from tallylm.models.neural.causal import Follower
from tallylm.models.neural.hugging_face import NetworkReader
from tallylm.models.pretrained import PretrainedModel

_UNSUPPORTED = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_END = -1  # stands for a stopping criterion that has been met


class Hook:
    """What `tallylm.regulated` returns. `trace` holds the records of the last call."""

    def __init__(
        self,
        tokenizer: Any,
        settings: Regulation,
        anchors: Sequence[str],
        request: str | None,
        path: Path | None,
        streamer: Any,
    ) -> None:
        self._tokenizer, self._settings, self._anchors = tokenizer, settings, anchors
        self._request, self._path, self._streamer = request, path, streamer
        self._model: PretrainedModel | None = None
        self.trace: list[Record] = []

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        config, mask = generation_config, model_kwargs.get("attention_mask")
        require(not model.config.is_encoder_decoder, "the regulators need a decoder-only model")
        require((config.num_beams or 1) == 1, "the regulators do not work with beam search")
        plain = all(model_kwargs.get(name) is None for name in ("inputs_embeds", "pixel_values"))
        require(plain, "the regulators need a prompt of tokens alone")
        for name in _UNSUPPORTED:
            require(not getattr(config, name, False), f"the regulators do not give {name}")
        require(len(input_ids) == 1 or not self._streamer, "a streamer takes one prompt at a time")
        if not (self._model and self._model.network is model):
            self._model = PretrainedModel.around(model.name_or_path, model, self._tokenizer)
        self.trace, rows = [], []
        for number, row in enumerate(input_ids.tolist()):
            padding = 0 if mask is None else int(mask[number].argmax())
            writer = _Writer(self._model, row, padding, logits_processor, stopping_criteria, config)
            rows.append(row + self._continued(self._model, writer, config.max_length - len(row)))
        if self._path:
            write_trace(self._path, self.trace)
        filler = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        longest = max(map(len, rows))
        sequences = input_ids.new_tensor([row + [filler] * (longest - len(row)) for row in rows])
        if config.return_dict_in_generate:
            return transformers.generation.GenerateDecoderOnlyOutput(sequences=sequences)
        return sequences

    def _continued(self, model: PretrainedModel, writer: "_Writer", length: int) -> list[int]:
        request, chat = self._request_in(model, writer.tokens[writer.padding :])
        facts = {"model": f"hf:{model.name}", "seed": torch.initial_seed()}
        regulator = regulator_for(
            model, writer, request, chat, self._settings, self._anchors, facts
        )
        new: list[int] = []
        with self._streaming(writer.tokens) as show:
            for node in regulator.run(length):
                new += node.tokens
                show(node.tokens)
        self.trace += regulator.trace.records
        stop = regulator.end_token
        return new if stop is None or stop == _END else [*new, stop]

    @contextmanager
    def _streaming(self, prompt: list[int]) -> Iterator[Callable[[list[int]], None]]:
        def show(tokens: list[int]) -> None:
            if self._streamer:
                self._streamer.put(torch.tensor(tokens))

        show(prompt)
        try:
            yield show
        finally:
            if self._streamer:
                self._streamer.end()

    def _request_in(self, model: PretrainedModel, tokens: list[int]) -> tuple[str, bool]:
        """The prompt's text, less the chat template around a user's last turn."""
        text = self._tokenizer.decode(tokens)
        if model.chats:
            before, after = model.chat_frame()
            if text.endswith(after) and before in text:
                return self._request or text.removesuffix(after).rpartition(before)[2], True
        return self._request or self._tokenizer.decode(tokens, skip_special_tokens=True), False


class _Writer:
    """Draws as the library does, through the caller's own processors."""

    def __init__(
        self,
        model: PretrainedModel,
        tokens: list[int],
        padding: int,
        processors: Any,
        criteria: Any,
        config: Any,
    ) -> None:
        self.tokenizer, self.tokens, self.padding = model.tokenizer, list(tokens), padding
        ends = config._eos_token_tensor
        self.stops: Collection[int] = {_END, *([] if ends is None else ends.tolist())}
        self.state = Follower(lambda: NetworkReader(model.network, True), model.network.device)
        self._processors, self._criteria, self._samples = processors, criteria, config.do_sample
        self._context, self._window = len(tokens), model.window

    def draw(self, reshape: Reshape | None = None, exact: bool = False) -> int:
        ids = torch.tensor([self.tokens], device=self.state.device)
        if len(self.tokens) > self._context and self._criteria(ids, None).all():
            return _END
        if len(self.tokens) - self.padding > self._window:
            return _END
        scores = self.state.logits_after(self.tokens[self.padding :])[None].float().clone()
        # What forbids tokens comes before the gates, and what narrows the draw after them.
        for processor in self._processors:
            if reshape and type(processor).__name__.endswith("Warper"):
                scores, reshape = self._reshaped(scores, reshape), None
            if reshape or not exact:
                scores = processor(ids, scores)
        if reshape:
            scores = self._reshaped(scores, reshape)
        if self._samples or exact:
            return int(torch.multinomial(scores.softmax(1), 1))
        return int(scores.argmax())

    def push(self, token: int) -> None:
        self.tokens.append(token)

    def rewind(self, count: int) -> None:
        del self.tokens[len(self.tokens) - count :]

    @staticmethod
    def _reshaped(scores: Tensor, reshape: Reshape) -> Tensor:
        return scores.new_tensor(reshape(scores[0].cpu().double().numpy()))[None]
