"""`ram`: RAM neurons and recency neurons, whose tallies a small mixer turns into a prediction."""

from tallylm.models.ram.model import RamModel

__all__ = ["RamModel"]
