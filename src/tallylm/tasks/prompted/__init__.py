"""Tasks of prompts and answers, on which a transformer is trained."""

from tallylm.tasks.prompted.base import Example, PromptTask, Split

__all__ = ["Example", "PromptTask", "Split"]
