"""What users call: `fit`, `load`, `mix`, and the `Model` that they return."""

from tallylm.analysis.comparison_page import Comparison
from tallylm.analysis.explanation import Explanation
from tallylm.api.comparison import compare
from tallylm.api.corpus import filter_scored
from tallylm.api.generation import regulated
from tallylm.api.mixture import mix
from tallylm.api.model import Model, load
from tallylm.api.trainer import demo, fit, update
from tallylm.corpus.filter import FilterReport
from tallylm.decoding.regulators.settings import Regulation, prompt_rules
from tallylm.decoding.regulators.trace import read_trace, trace_lines
from tallylm.evaluation.metrics import Evaluation, Scores

__all__ = [
    "Comparison",
    "Evaluation",
    "Explanation",
    "FilterReport",
    "Model",
    "Regulation",
    "Scores",
    "compare",
    "demo",
    "filter_scored",
    "fit",
    "load",
    "mix",
    "prompt_rules",
    "read_trace",
    "regulated",
    "trace_lines",
    "update",
]
