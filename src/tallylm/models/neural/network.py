"""The network of `gpt` and `looped`, built up from its blocks to its logits.

    embedding -> prelude blocks -> loop (`looped` only) -> coda block -> norm -> logits

The loop runs one block again and again, with its input injected each time. Model files store the
names of the parameters and buffers here, so those must not change.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding, gelu, linear, pad, silu

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm.models.neural.attention import Attention, Cache, Layout, View, pick
from tallylm.models.neural.design import Shape

_EXPERTS_A_TOKEN = 2
_BALANCING_STEP = 1e-3  # of an expert's routing bias, after each training step
_HALT_AT = 0.99  # the total halting probability at which a token stops looping
_SETTLED = 0.02  # the share of its length by which a state that has settled moves in a loop
_SIGNAL_PAIRS = 16  # sines and cosines that tell the block which loop it is in
_LEAST_DECAY = -12.0  # below this, the share of the state that is kept rounds to 1


def _skips_work(x: Tensor) -> bool:
    """Whether to pick out the tokens that need a layer. A GPU would stand idle for the answer."""
    return x.device.type == "cpu"


def _new_norm(shape: Shape) -> nn.Module:
    if shape.norm == "rms":
        return nn.RMSNorm(shape.width, 1e-6)
    return nn.LayerNorm(shape.width, elementwise_affine=shape.norm == "layer", bias=False)


class _FeedForward(nn.Module):
    def __init__(self, shape: Shape, hidden: int) -> None:
        super().__init__()
        self.activation = shape.activation
        self.up = nn.Linear(shape.width, hidden * (1 + (self.activation == "swiglu")), shape.biases)
        self.out = nn.Linear(hidden, shape.width, False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.activation == "swiglu":
            gate, value = x.chunk(2, -1)
            x = silu(gate) * value
        else:
            x = gelu(x) if self.activation == "gelu" else x.relu()
        output: Tensor = self.out(x)
        return output


class Experts(nn.Module):
    """Each token goes to one expert that is always on, and to two that a router picks."""

    balance: Tensor
    load: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.router = nn.Linear(shape.width, shape.experts, False)
        self.routed = nn.ModuleList(
            _FeedForward(shape, shape.expert_hidden) for _ in range(shape.experts)
        )
        self.always = _FeedForward(shape, _EXPERTS_A_TOKEN * shape.expert_hidden)
        self.register_buffer("balance", torch.zeros(shape.experts))
        self.register_buffer("load", torch.zeros(shape.experts), persistent=False)

    def forward(self, x: Tensor, counted: Tensor | None = None) -> Tensor:
        """`counted` masks the tokens that add to an expert's load."""
        tokens = x.flatten(0, -2)
        scores = self.router(tokens).float()
        chosen = (scores + self.balance).topk(_EXPERTS_A_TOKEN).indices
        weights = scores.gather(1, chosen).softmax(1)
        if self.training:
            uses = torch.zeros_like(scores).scatter_(1, chosen, 1.0)
            self.load += (uses if counted is None else uses * counted.reshape(-1, 1)).sum(0)
        output: Tensor = self.always(tokens).to(x.dtype)
        if not _skips_work(x):
            gates = torch.zeros_like(scores).scatter(1, chosen, weights).to(x.dtype)
            for expert, gate in zip(self.routed, gates.T[..., None], strict=True):
                output = output.addcmul(gate, expert(tokens))
            return output.view(x.shape)
        order, sizes = chosen.flatten().argsort(stable=True), chosen.flatten().bincount()
        for expert, slots in zip(self.routed, order.split(sizes.tolist()), strict=False):
            rows = slots // _EXPERTS_A_TOKEN
            added = expert(tokens.index_select(0, rows)) * weights.view(-1, 1)[slots]
            output = output.index_add(0, rows, added.to(x.dtype))
        return output.view(x.shape)

    def rebalance(self) -> Tensor:
        """Nudge the choice toward idle experts. Return each one's share since the last call."""
        self.balance += _BALANCING_STEP * (self.load.mean() - self.load).sign()
        shares = self.load / self.load.sum().clamp(min=1)
        self.load.zero_()
        return shares


class _Block(nn.Module):
    def __init__(self, shape: Shape, experts: bool = False) -> None:
        super().__init__()
        self.dropout = shape.dropout
        self.attention_norm, self.attention = _new_norm(shape), Attention(shape)
        self.feed_norm = _new_norm(shape)
        self.feed = Experts(shape) if experts else _FeedForward(shape, shape.hidden)

    def forward(self, x: Tensor, view: View, loop: int = 0, needed: Tensor | None = None) -> Tensor:
        """`needed` masks the positions whose output is read. Others may skip the feed-forward."""
        x = pick(x, view.wanted) + self._dropped(self.attention(self.attention_norm(x), view, loop))
        if needed is None or not _skips_work(x):
            feed, normed = self.feed, self.feed_norm(x)
            added = feed(normed, needed) if isinstance(feed, Experts) else feed(normed)
            return x + self._dropped(added)
        rows, tokens = needed.flatten().nonzero()[:, 0], x.flatten(0, 1)
        if not len(rows):
            return x
        added = self._dropped(self.feed(self.feed_norm(tokens.index_select(0, rows))))
        return tokens.index_add(0, rows, added.to(x.dtype)).view(x.shape)

    def _dropped(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout) if self.dropout and self.training else x


@dataclass
class LoopTrace:
    """What the loop did, for those who study it."""

    counts: Sequence[int] = ()  # the loop counts whose logits are wanted, from one pass
    logits: dict[int, Tensor] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)  # of the loop, had it stopped there
    states: list[Tensor] = field(default_factory=list)  # before the first loop, and after each
    settles: bool = False  # whether each token stops once it and those before it have settled
    spent: Tensor | None = None  # if so, the loops that each token ran
    weights: list[Tensor] = field(default_factory=list)  # of each loop in the output, if it halts


class _Loop(nn.Module):
    """With input e and state h, one loop is

    gated:  h = Norm(Block(sigmoid(a) h + b e))
    stable: h = exp(-exp(a + delta)) h + b e + Block(Norm(h + e + the loop's signal))
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        count = 1 if shape.shared else shape.loops
        self.blocks = nn.ModuleList(_Block(shape, shape.experts > 0) for _ in range(count))
        self.norm = _new_norm(shape)
        self.keep = nn.Parameter(torch.zeros(width))
        self.inject = nn.Parameter(torch.full([width], 1.0 if shape.loop == "gated" else 0.1))
        if shape.loop == "stable":
            self.delta = nn.Parameter(torch.zeros(1))
        if shape.lora_rank:
            self.lora_down = nn.Linear(width, shape.lora_rank, False)
            self.lora_up = nn.Linear(shape.lora_rank, width, False)
            self.lora_gains = nn.Parameter(torch.ones(shape.loops, shape.lora_rank))
        if shape.halting:
            self.halt = nn.Linear(width, 1)

    def forward(
        self, x: Tensor, view: View, loops: int, real: Tensor | None, trace: LoopTrace | None
    ) -> Tensor:
        """`real` masks the positions that are not padding."""
        given = state = self.norm(x) if self.shape.loop == "gated" else x
        injected = self.inject * given
        halting = _Halting(state, real) if self.shape.halting and loops else None
        if trace and trace.settles:
            return self._until_settled(given, injected, view, loops, real, trace)
        if trace:
            trace.states.append(state)
        for loop in range(loops):
            needed, last = None, loop == loops - 1
            # A cache or a trace needs even the states that no token here will read.
            if halting and not trace and (last or not view.cache):
                needed = halting.needed(last)
                if not view.cache and _skips_work(x) and not needed.any():
                    break
            # However deep a run is, gradients go through as many loops as the shape has.
            learns = torch.is_grad_enabled() and loops - loop <= self.shape.loops
            with torch.set_grad_enabled(learns):
                state = self._once(state, given, injected, view, loop, needed)
            if trace and loop + 1 in trace.counts:
                trace.outputs[loop + 1] = halting.stopped(state) if halting else state
            if halting:
                weight = halting.add(state, self.halt(state).float().sigmoid(), last)
                if trace:
                    trace.weights.append(weight[..., 0])
            if trace:
                trace.states.append(state)
        return (halting.output if halting else state).to(x.dtype)

    def _until_settled(
        self,
        given: Tensor,
        injected: Tensor,
        view: View,
        most: int,
        real: Tensor | None,
        trace: LoopTrace,
    ) -> Tensor:
        """A token that waits for an earlier one may stand still, so it cannot stop before that."""
        state, running = given, torch.ones_like(given[..., 0], dtype=torch.bool)
        running, trace.spent = running if real is None else real, torch.zeros_like(running).long()
        for loop in range(most):
            if not running.any():
                break
            moved = self._once(state, given, injected, view, loop, running)
            moves = (moved - state).norm(dim=2) > _SETTLED * state.norm(dim=2)
            state, trace.spent = moved.where(running[..., None], state), trace.spent + running
            running = running & ((moves & running).cumsum(1) > 0)
        return state

    def retention(self) -> Tensor:
        """The share of the state that each channel keeps. It is below 1, so loops are stable."""
        if self.shape.loop == "gated":
            return self.keep.sigmoid()
        return (-(self.keep.float() + self.delta).clamp(_LEAST_DECAY, 20).exp()).exp()

    def _once(
        self,
        state: Tensor,
        given: Tensor,
        injected: Tensor,
        view: View,
        loop: int,
        needed: Tensor | None,
    ) -> Tensor:
        block, gated = self.blocks[0 if self.shape.shared else loop], self.shape.loop == "gated"
        carried = injected.addcmul(self.retention(), state)
        if gated:
            update = block(carried, view, loop, needed)
        else:
            joined = (state + given + self._signal(loop, state.device)).to(given.dtype)
            update = block(self.norm(joined), view, loop, needed)
        if self.shape.lora_rank:
            gains = self.lora_gains[min(loop, self.shape.loops - 1)]
            update = update + self.lora_up(self.lora_down(update) * gains)
        result: Tensor = self.norm(update) if gated else (carried + update).to(given.dtype)
        return result

    def _signal(self, loop: int, device: torch.device) -> Tensor:
        angles = loop * 10_000 ** -(torch.arange(_SIGNAL_PAIRS, device=device) / _SIGNAL_PAIRS)
        return pad(torch.cat([angles.sin(), angles.cos()]), (0, self.shape.width - 2 * len(angles)))


class _Halting:
    """Adaptive computation time (Graves, 2016). Each token's weights sum to 1 for any count."""

    def __init__(self, state: Tensor, real: Tensor | None) -> None:
        self.output = torch.zeros_like(state, dtype=torch.float32)
        self._spent = self.output[..., :1].clone()
        self._running = self._spent == 0 if real is None else real[..., None]

    def needed(self, last: bool) -> Tensor:
        """Tokens that still run, and those that such a token will attend to in the next loop."""
        running = self._running[..., 0]
        return running if last else running.flip(1).cumsum(1).flip(1) > 0

    def stopped(self, state: Tensor) -> Tensor:
        """The output, were this the last loop."""
        return self.output.addcmul((1 - self._spent) * self._running, state)

    def add(self, state: Tensor, halt_prob: Tensor, last: bool) -> Tensor:
        stops = (self._spent + halt_prob >= _HALT_AT) | last
        weight = torch.where(stops, 1 - self._spent, halt_prob) * self._running
        self.output = self.output.addcmul(weight, state)
        self._spent, self._running = self._spent + weight, self._running & ~stops
        return weight


class Transformer(nn.Module):
    def __init__(self, shape: Shape, vocabulary: int) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Parameter(torch.randn(vocabulary, shape.width))
        if shape.positions in ("learned", "digits"):
            # The position embeddings. As digits, ten rows are units and the rest are tens.
            rows = shape.context if shape.positions == "learned" else 11 + shape.context // 10
            self.places = nn.Parameter(0.3 * torch.randn(rows, shape.width))
        self.layout = Layout(shape, vocabulary)
        self.prelude = nn.ModuleList(_Block(shape) for _ in range(shape.layers - 1))
        self.loop = None if shape.loop == "none" else _Loop(shape)
        self.coda = _Block(shape)
        self.norm = _new_norm(shape)
        self.head = None if shape.tied else nn.Linear(shape.width, vocabulary, shape.biases)
        blocks: list[Any] = [*self.prelude, self.coda]
        middle = self.loop.blocks[-1] if self.loop else blocks[(len(blocks) - 1) // 2]
        cast(_Block, middle).attention.is_middle = True
        self._initialise()

    @classmethod
    def seeded(cls, shape: Shape, vocabulary: int, seed: int) -> "Transformer":
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed % 2**63)
            return cls(shape, vocabulary).eval()

    def forward(
        self,
        tokens: Tensor,
        wanted: Tensor | None = None,
        loops: int | None = None,
        cache: Cache | None = None,
        trace: LoopTrace | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """The logits after each token, or after the `wanted` positions of each row.

        Any padding must follow the text. `positions` stand in for the tokens' indices, though not
        in rotary angles.
        """
        loops = self.shape.loops if loops is None else loops
        self.shape.check_loops(loops)
        require(not cache or cache.loops == loops, "a cache serves one loop count only")
        start = cache.length if cache else 0
        stop = start + tokens.shape[1]
        require(stop <= self.shape.context, f"the input passes the context of {self.shape.context}")
        indices = torch.arange(start, stop, device=tokens.device)
        positions = indices[None] if positions is None else positions
        x = self._embed(tokens, positions)  # [rows, tokens, width]
        view, last_view = self.layout(tokens, positions, wanted, cache)
        for block in self.prelude:
            x = block(x, view)
        if self.loop:
            real = None if wanted is None else indices - start <= wanted.amax(1, keepdim=True)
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

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = embedding(tokens, self.tokens)
        if self.shape.positions == "learned":
            x = x + embedding(positions, self.places)
        elif self.shape.positions == "digits":
            digits = torch.stack([positions % 10, 10 + positions // 10])
            x = x + embedding(digits, self.places).sum(0)
        return dropout(x, self.shape.dropout, self.training)

    def _read_out(self, x: Tensor, view: View) -> Tensor:
        x = self.norm(self.coda(x, view))
        return self.head(x) if self.head else linear(x, self.tokens)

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
