"""Wiring search, written once for `ram`, the weightless models and `ramnet` layers."""

from tallylm.search.engine import Outcome, Settings, run_search
from tallylm.search.genomes import Genome, Space
from tallylm.search.layers import search_layer
from tallylm.search.methods import Score

__all__ = ["Genome", "Outcome", "Score", "Settings", "Space", "run_search", "search_layer"]
