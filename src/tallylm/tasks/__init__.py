"""Benchmark tasks by name."""

from tallylm.tasks.base import Task, TaskResult, list_tasks, task

__all__ = ["Task", "TaskResult", "list_tasks", "task"]
