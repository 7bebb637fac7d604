"""What users call: `fit`, `load`, `mix`, and the `Model` that they return."""

from tallylm.api.comparing import compare
from tallylm.api.demonstration import demo
from tallylm.api.filtering import filter_scored
from tallylm.api.fitting import fit, update
from tallylm.api.generating import regulated
from tallylm.api.mixing import mix
from tallylm.api.model import Model, load
from tallylm.corpus.filtering import FilterReport
from tallylm.decoding.regulators.rules import prompt_rules
from tallylm.decoding.regulators.settings import Regulation
from tallylm.decoding.regulators.trace import read_trace, trace_lines
from tallylm.evaluation.explaining import Explanation
from tallylm.evaluation.metrics import Evaluation
from tallylm.evaluation.scores import Scores
from tallylm.reports.comparison import Comparison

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
