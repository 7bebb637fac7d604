"""Our own transformers, plain and looped: one set of parts and one training loop."""

from tallylm.models.transformer.model import GptModel, LoopedModel

__all__ = ["GptModel", "LoopedModel"]
