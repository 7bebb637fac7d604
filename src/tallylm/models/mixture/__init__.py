"""A blend of models that share a tokenizer."""

from tallylm.models.mixture.model import Mixture

__all__ = ["Mixture"]
