"""Do the regulators keep text on topic and out of loops, against tuned baselines?"""

from tallylm.tasks.drift.study import Drift

__all__ = ["Drift"]
