"""The whole network, from token ids to logits."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding, linear

from tallylm.arrays import Array
from tallylm.errors import require
from tallylm.models.transformer.attention import Layout, View
from tallylm.models.transformer.blocks import Block, new_norm
from tallylm.models.transformer.cache import Cache
from tallylm.models.transformer.design import Shape
from tallylm.models.transformer.looping import Loop, Trace


class Network(nn.Module):
    def __init__(self, shape: Shape, vocabulary: int) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Parameter(torch.randn(vocabulary, shape.width))
        if shape.positions != "none":
            # As digits, ten rows are the units of the index and the rest are its tens.
            rows = shape.context if shape.positions == "learned" else 11 + shape.context // 10
            self.places = nn.Parameter(0.3 * torch.randn(rows, shape.width))
        self.layout = Layout(shape, vocabulary)
        self.prelude = nn.ModuleList(Block(shape) for _ in range(shape.layers - 1))
        self.loop = None if shape.loop == "none" else Loop(shape)
        self.coda = Block(shape)
        self.norm = new_norm(shape)
        self.head = None if shape.tied else nn.Linear(shape.width, vocabulary, shape.biases)
        blocks: list[Any] = [*self.prelude, self.coda]
        middle = self.loop.blocks[-1] if self.loop else blocks[(len(blocks) - 1) // 2]
        cast(Block, middle).attention.is_middle = True
        self._initialise()

    @classmethod
    def seeded(cls, shape: Shape, vocabulary: int, seed: int) -> "Network":
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed % 2**63)
            return cls(shape, vocabulary).eval()

    def forward(
        self,
        tokens: Tensor,
        wanted: Tensor | None = None,
        loops: int | None = None,
        cache: Cache | None = None,
        trace: Trace | None = None,
    ) -> Tensor:
        """The logits after each token, or after the `wanted` places of each row.

        Any padding must follow the text.
        """
        loops = self.shape.loops if loops is None else loops
        self.shape.check_loops(loops)
        require(not cache or cache.loops == loops, "a cache serves one loop count only")
        start = cache.length if cache else 0
        stop = start + tokens.shape[1]
        require(stop <= self.shape.context, f"the input passes the context of {self.shape.context}")
        places = torch.arange(start, stop, device=tokens.device)
        x = self._embed(tokens, places)  # [rows, tokens, width]
        view, last_view = self.layout(tokens, wanted, cache)
        for block in self.prelude:
            x = block(x, view)
        if self.loop:
            real = None if wanted is None else places - start <= wanted.amax(1, keepdim=True)
            x = self.loop(x, view, loops, real, trace)
        logits = self._read_out(x, last_view)
        if trace:
            earlier = (count for count in trace.outputs if count != loops)
            trace.logits = {n: self._read_out(trace.outputs[n], last_view) for n in earlier}
            trace.logits[loops] = logits
        if cache:
            cache.length = stop
        return logits

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def arrays(self) -> dict[str, Array]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def load_arrays(self, arrays: Mapping[str, Array]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(torch.tensor(arrays[name].reshape(tensor.shape)))

    def _embed(self, tokens: Tensor, places: Tensor) -> Tensor:
        x = embedding(tokens, self.tokens)
        if self.shape.positions == "learned":
            x = x + embedding(places, self.places)
        elif self.shape.positions == "digits":
            x = x + embedding(torch.stack([places % 10, 10 + places // 10]), self.places).sum(0)
        return dropout(x, self.shape.dropout, self.training)

    def _read_out(self, x: Tensor, view: View) -> Tensor:
        x = self.norm(self.coda(x, view))
        logits: Tensor = self.head(x) if self.head else linear(x, self.tokens)
        return logits

    def _initialise(self) -> None:
        """`normal` is N(0, 0.02), and `scaled` shrinks it where blocks write, as GPT-2 does.

        `plain` is PyTorch's defaults with a head of zeros, and `zeroed` blocks also write nothing.
        """
        for name, weights in self.named_parameters():
            writes = name.endswith(("out.weight", "head.weight"))
            if self.shape.init in ("plain", "zeroed"):
                if name == "head.weight" or (writes and self.shape.init == "zeroed"):
                    nn.init.zeros_(weights)
            elif name.endswith("bias"):
                nn.init.zeros_(weights)
            elif weights.dim() == 2 and not name.endswith(("lora_gains", "steps")):
                shrunk = writes and self.shape.init == "scaled"
                nn.init.normal_(weights, std=0.02 / math.sqrt(2 * self.shape.layers) ** shrunk)
