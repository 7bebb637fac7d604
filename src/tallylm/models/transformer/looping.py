"""One block run again and again, with its input injected each time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tallylm.models.transformer.attention import View
from tallylm.models.transformer.blocks import Block, new_norm
from tallylm.models.transformer.design import Shape

_HALT_AT = 0.99
_SIGNAL_PAIRS = 16
_LEAST_DECAY = -12.0  # below this, the share of the state that is kept rounds to 1


@dataclass
class Trace:
    """What the loop did, for those who study it."""

    counts: Sequence[int] = ()  # the loop counts whose logits are wanted, from one pass
    logits: dict[int, Tensor] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)  # of the loop, had it stopped there
    states: list[Tensor] = field(default_factory=list)  # before the first loop, and after each
    weights: list[Tensor] = field(default_factory=list)  # of each loop in the output, if it halts


class Loop(nn.Module):
    """With input e and state h, one loop is

    gated:  h = Norm(Block(sigmoid(a) h + b e))
    stable: h = exp(-exp(a + delta)) h + b e + Block(Norm(h + e + the loop's signal))
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        count = 1 if shape.shared else shape.loops
        self.blocks = nn.ModuleList(Block(shape, shape.experts > 0) for _ in range(count))
        self.norm = new_norm(shape)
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
        self, x: Tensor, view: View, loops: int, real: Tensor | None, trace: Trace | None
    ) -> Tensor:
        """`real` masks the places that are not padding."""
        given = state = self.norm(x) if self.shape.loop == "gated" else x
        injected = self.inject * given
        halting = _Halting(state, real) if self.shape.halting and loops else None
        if trace:
            trace.states.append(state)
        for loop in range(loops):
            needed, last = None, loop == loops - 1
            # A cache or a trace needs even the states that no token here will read.
            if halting and not trace and (last or not view.cache):
                needed = halting.needed(last)
                if not view.cache and not needed.any():
                    break
            # However deep a run is, gradients go through as many loops as the shape has.
            with torch.set_grad_enabled(
                torch.is_grad_enabled() and loops - loop <= self.shape.loops
            ):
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

    def add(self, state: Tensor, chance: Tensor, last: bool) -> Tensor:
        stops = (self._spent + chance >= _HALT_AT) | last
        weight = torch.where(stops, 1 - self._spent, chance) * self._running
        self.output = self.output.addcmul(weight, state)
        self._spent, self._running = self._spent + weight, self._running & ~stops
        return weight
