"""Reasoning tasks for the solvers of `ramnet`. A task holds data, never a way to solve it."""
