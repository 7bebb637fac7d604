"""Wiring search, written once for `ram`, the weightless models and `ramnet` layers."""

from typing import TYPE_CHECKING, Any

from tallylm.search.engine import Outcome, Settings, run_search
from tallylm.search.genomes import Genome, Score, Space

if TYPE_CHECKING:
    from tallylm.ramnet.population import search_layer

__all__ = ["Genome", "Outcome", "Score", "Settings", "Space", "run_search", "search_layer"]


def __getattr__(name: str) -> Any:
    if name == "search_layer":  # `ramnet` builds on this package, so it is imported late
        from tallylm.ramnet.population import search_layer

        return search_layer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
