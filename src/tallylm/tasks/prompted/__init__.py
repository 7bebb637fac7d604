"""Tasks of prompts and answers, on which a transformer is trained."""

from tallylm.tasks.interface import Example, Split
from tallylm.tasks.prompted.base import PromptTask

__all__ = ["Example", "PromptTask", "Split"]
