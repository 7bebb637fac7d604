"""Benchmark tasks by name."""

from tallylm.tasks.interface import Task, TaskResult
from tallylm.tasks.running import list_tasks, task

__all__ = ["Task", "TaskResult", "list_tasks", "task"]
