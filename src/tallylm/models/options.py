"""The options of each built-in model kind, with their defaults, help and checks.

A kind names its class here as `Options`, and its `fit` begins with `cls.Options.of(**options)`.
`--help` imports this module, so it must import no NumPy, Numba or PyTorch.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from tallylm._base.errors import require
from tallylm._base.options import Help, Options

if TYPE_CHECKING:
    from tallylm.models.neural.design import Design

MAX_BEAM_ORDER = 256

WiringSource = str | os.PathLike[str] | Mapping[str, Any]
"""A wiring file, a model file, or the settings themselves."""


@dataclass(frozen=True, kw_only=True)
class _WiredOptions(Options):
    wiring: Annotated[
        WiringSource | None,
        Help("What each neuron reads: a wiring file, or a model to take it from.", "FILE"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class RamOptions(_WiredOptions):
    """The options of `ram`."""

    effort: Annotated[Literal["fast", "default", "max"], Help("ram: speed or quality.")] = "default"


@dataclass(frozen=True, kw_only=True)
class KneserNeyOptions(Options):
    """The options of `kn`."""

    order: Annotated[int, Help("kn: the longest n-gram.", least=1, most=64)] = 5
    prune: Annotated[
        int | Sequence[int],
        Help("kn: by order, drop n-grams seen at most N times. The last N serves higher orders."),
    ] = 0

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
    """The options of `beam`."""

    orders: Annotated[
        int | Sequence[int], Help("beam: the lengths of context whose predictions it multiplies.")
    ] = (0, 1, 2, 3, 4, 6, 8, 12, 16)
    alpha: Annotated[float, Help("beam: the count added to each symbol.")] = 0.05
    tau: Annotated[float, Help("beam: the temperature among orders.")] = 0.1
    min_count: Annotated[float, Help("beam: the count a context needs to be trusted.")] = 1.0

    def check(self) -> None:
        orders = self.order_tuple
        in_range = all(0 <= order <= MAX_BEAM_ORDER for order in orders)
        require(
            orders and in_range and len(set(orders)) == len(orders),
            f"--orders takes different numbers from 0 to {MAX_BEAM_ORDER}",
        )
        for flag, value in {
            "alpha": self.alpha,
            "tau": self.tau,
            "min-count": self.min_count,
        }.items():
            require(1e-9 <= value <= 1e9, f"--{flag} must be a positive number, from 1e-9 to 1e9")

    @property
    def order_tuple(self) -> tuple[int, ...]:
        """`orders`, however they were given."""
        return _as_tuple(self.orders)


@dataclass(frozen=True, kw_only=True)
class ClustersOptions(_WiredOptions):
    """The options of `token-clusters` and `bit-clusters`. None leaves a size to the kind."""

    context: Annotated[
        int | None, Help("The tokens of context that are read.", least=1, most=64, flag="")
    ] = None
    neurons: Annotated[
        int | None, Help("Clusters: the neurons in each cluster.", least=1, most=682, flag="")
    ] = None
    bits: Annotated[
        int | None, Help("Clusters: the width of an address.", least=1, most=64, flag="")
    ] = None

    def check(self) -> None:
        sized = (self.context, self.neurons, self.bits) != (None, None, None)
        require(self.wiring is None or not sized, "--wiring already sets context, neurons and bits")


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(Options):
    """What `fit` and the tasks that train a network share. None leaves a value to the preset."""

    preset: Annotated[str, Help("gpt, looped: a named design.")] = "default"
    steps: Annotated[
        int | None, Help("gpt, looped: train for N steps.", default="the preset's")
    ] = None
    seconds: Annotated[float | None, Help("gpt, looped: train for so long.")] = None
    loops: Annotated[
        int | None, Help("looped: the loops to train with.", default="the preset's")
    ] = None
    device: Annotated[str, Help("Networks: auto, cpu, cuda, cuda:N or mps.")] = "auto"
    settings: Annotated[
        Mapping[str, Any] | None,
        Help("Any other setting of the model kind, such as a network's width.", flag="--set"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TransformerOptions(NetworkOptions):
    """The options of `gpt` and `looped`. `settings` are fields of `Shape` and `Recipe`."""

    kind: ClassVar[str]

    checkpoint: Annotated[
        str | os.PathLike[str] | None,
        Help("gpt, looped: where a killed run resumes from.", default="beside the model file"),
    ] = None
    checkpoint_seconds: Annotated[
        float, Help("gpt, looped: the time between checkpoints.", flag="")
    ] = 30.0
    extra_loss: Annotated[
        Any, Help("gpt, looped: a function that gives a term to add to the loss.", flag="")
    ] = None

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
