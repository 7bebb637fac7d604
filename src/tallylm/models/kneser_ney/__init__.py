"""`kn`: interpolated modified Kneser-Ney, and any back-off model from an ARPA file."""

from tallylm.models.kneser_ney.model import KneserNeyModel

__all__ = ["KneserNeyModel"]
