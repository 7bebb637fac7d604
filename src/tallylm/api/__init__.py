"""What users call: `fit`, `load`, `mix`, and the `Model` that they return."""

from tallylm.analysis.comparison_page import Comparison
from tallylm.analysis.explanation import Explanation
from tallylm.api.analyze import compare
from tallylm.api.filter import filter_scored
from tallylm.api.fit import demo, fit, update
from tallylm.api.generate import regulated
from tallylm.api.mix import mix
from tallylm.api.model import Model, load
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
