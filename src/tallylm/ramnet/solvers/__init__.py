"""Machines that learn from prompts and answers. To them, symbols are only ever equal or not."""

from tallylm.ramnet.solvers.base import Solver, Sorter, StoryReader, Transducer
from tallylm.ramnet.solvers.machines import Chainer, Rewriter, TreeFolder

__all__ = ["Chainer", "Rewriter", "Solver", "Sorter", "StoryReader", "Transducer", "TreeFolder"]
