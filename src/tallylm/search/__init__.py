"""Wiring search: find which inputs each neuron should read, by tabu search or a genetic algorithm.

This package is the engine alone, and knows nothing of models. `run_search` takes any problem that
can score a genome. `ram`, the weightless models and `ramnet` layers each bring such a problem.
"""

from typing import TYPE_CHECKING, Any

from tallylm.search.engine import Outcome, SearchProblem, Settings, run_search
from tallylm.search.genomes import Genome, Score, Space

if TYPE_CHECKING:
    from tallylm.ramnet.population import search_layer

__all__ = [
    "Genome",
    "Outcome",
    "Score",
    "SearchProblem",
    "Settings",
    "Space",
    "run_search",
    "search_layer",
]


def __getattr__(name: str) -> Any:
    if name == "search_layer":  # `ramnet` builds on this package, so it is imported late
        from tallylm.ramnet.population import search_layer

        return search_layer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
