"""What users call: `fit`, `load`, `mix`, and the `Model` that they return."""

from tallylm.api.demonstration import demo
from tallylm.api.fitting import fit, update
from tallylm.api.mixing import mix
from tallylm.api.model import Model, load
from tallylm.corpus.filtering import FilterReport
from tallylm.evaluation.metrics import Evaluation
from tallylm.evaluation.scores import Scores

__all__ = ["Evaluation", "FilterReport", "Model", "Scores", "demo", "fit", "load", "mix", "update"]
