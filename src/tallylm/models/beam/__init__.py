"""`beam`: EntropyBeam."""

from tallylm.models.beam.model import BeamModel

__all__ = ["BeamModel"]
