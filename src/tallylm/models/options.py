"""The options of each built-in model kind, with their defaults, help and checks.

A kind names its class here as `Options`, and its `fit` begins with `cls.Options(**options)`.
`--help` imports this module, so it must import no NumPy, Numba or PyTorch.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from tallylm._base.errors import require
from tallylm._base.options import Options, Range, Setting

if TYPE_CHECKING:
    from tallylm.models.neural.design import Design

MAX_BEAM_ORDER = 256

WiringSource = str | os.PathLike[str] | Mapping[str, Any]
"""A wiring file, a model file, or the settings themselves."""


@dataclass(frozen=True, kw_only=True)
class _WiredOptions(Options):
    """The options of a kind whose neurons can be rewired.

    Attributes:
        wiring: What each neuron reads: a wiring file, or a model file to take it from.
    """

    wiring: WiringSource | None = None


@dataclass(frozen=True, kw_only=True)
class RamOptions(_WiredOptions):
    """The options of `ram`.

    Attributes:
        effort: For ram, whether to favour speed or quality.
    """

    effort: Literal["fast", "default", "max"] = "default"


@dataclass(frozen=True, kw_only=True)
class RamTransformerOptions(_WiredOptions):
    """The options of `ram-transformer`.

    Attributes:
        separator: For ram-transformer, what stands between a prompt and its answer on each line.
            With it, the model also learns a program that gives the answers.
        seconds: The most time for finding that program.
    """

    separator: str | None = None
    seconds: float | None = None

    def check(self) -> None:
        valid = self.separator is None or (self.separator and "\n" not in self.separator)
        require(valid, "--separator takes text with no line break, such as = or a tab")
        require(self.seconds is None or self.separator, "here --seconds needs --separator")
        require(self.seconds is None or self.seconds > 0, "--seconds must be above 0")


@dataclass(frozen=True, kw_only=True)
class KneserNeyOptions(Options):
    """The options of `kn`.

    Attributes:
        order: For kn, the longest n-gram.
        prune: For kn, a count for each order: n-grams seen no more often are dropped. The last
            count also serves the higher orders.
    """

    order: Annotated[int, Range(1, 64)] = 5
    prune: int | Sequence[int] = 0

    def check(self) -> None:
        counts, order = _as_tuple(self.prune), self.order
        require(0 < len(counts) <= order, f"--prune takes up to {order} counts, one for each order")
        rising = all(a <= b < 2**32 for a, b in pairwise([0, *counts]))
        require(rising, "--prune takes counts from 0 up that never fall, such as 0,0,1")

    @property
    def thresholds(self) -> list[int]:
        """The count to prune at, for each order."""
        counts = _as_tuple(self.prune)
        return [*counts, *[counts[-1]] * (self.order - len(counts))]


@dataclass(frozen=True, kw_only=True)
class BeamOptions(Options):
    """The options of `beam`.

    Attributes:
        orders: For beam, the lengths of context whose predictions are multiplied.
        alpha: For beam, the count added to each symbol.
        tau: For beam, the temperature of the softmax that weighs the orders.
        min_count: For beam, about how often a context must be seen to be trusted.
    """

    orders: int | Sequence[int] = (0, 1, 2, 3, 4, 6, 8, 12, 16)
    alpha: float = 0.05
    tau: float = 0.1
    min_count: float = 1.0

    def check(self) -> None:
        orders = self.order_tuple
        in_range = all(0 <= order <= MAX_BEAM_ORDER for order in orders)
        valid = orders and in_range and len(set(orders)) == len(orders)
        require(valid, f"--orders takes different numbers from 0 to {MAX_BEAM_ORDER}")
        for flag, x in (("alpha", self.alpha), ("tau", self.tau), ("min-count", self.min_count)):
            require(1e-9 <= x <= 1e9, f"--{flag} must be a positive number, from 1e-9 to 1e9")

    @property
    def order_tuple(self) -> tuple[int, ...]:
        """`orders`, however they were given."""
        return _as_tuple(self.orders)


@dataclass(frozen=True, kw_only=True)
class ClustersOptions(_WiredOptions):
    """The options of `token-clusters` and `bit-clusters`. None leaves a size to the kind.

    Attributes:
        context: For the clusters, how many tokens of context they read.
        neurons: For the clusters, how many neurons each has.
        bits: For the clusters, the width of a neuron's address.
    """

    context: Annotated[int | None, Setting(1, 64)] = None
    neurons: Annotated[int | None, Setting(1, 682)] = None
    bits: Annotated[int | None, Setting(1, 64)] = None

    def check(self) -> None:
        sized = (self.context, self.neurons, self.bits) != (None, None, None)
        require(self.wiring is None or not sized, "--wiring already sets context, neurons and bits")


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(Options):
    """What `fit` and the tasks that train a network share.

    Attributes:
        preset: For gpt and looped, a named design of the network and its training.
        steps: For gpt and looped, train for so many steps. By default, as the preset says.
        seconds: For gpt and looped, train for so long.
        loops: For looped, how many loops to train with. By default, as the preset says.
        device: Where a network runs: auto, cpu, cuda, cuda:N or mps.
        settings: Any other setting by name, such as a network's width or a plug-in's options.
    """

    preset: str = "default"
    steps: int | None = None
    seconds: float | None = None
    loops: int | None = None
    device: str = "auto"
    settings: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class TransformerOptions(NetworkOptions):
    """The options of `gpt` and `looped`. `settings` are fields of `Shape` and `Recipe`.

    Attributes:
        checkpoint: Where a killed run resumes from. By default, beside the model file.
        checkpoint_seconds: For gpt and looped, the time between checkpoints.
        extra_loss: For gpt and looped, a function that gives a term to add to the loss.
    """

    kind: ClassVar[str]

    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_seconds: Annotated[float, Setting()] = 30.0
    extra_loss: Annotated[Any, Setting()] = None

    def check(self) -> None:
        self.design()

    def design(self) -> "Design":
        """The preset's network and training recipe, with these options' changes."""
        from tallylm.models.neural.design import design_of

        budget = {"steps": self.steps, "seconds": self.seconds, "loops": self.loops}
        return design_of(self.kind, self.preset, **{**budget, **(self.settings or {})})


class GptOptions(TransformerOptions):
    """The options of `gpt`."""

    kind = "gpt"


class LoopedOptions(TransformerOptions):
    """The options of `looped`."""

    kind = "looped"


def _as_tuple(numbers: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, numbers if hasattr(numbers, "__iter__") else [numbers]))
