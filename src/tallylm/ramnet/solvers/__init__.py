"""Machines that learn from prompts and answers. To them, symbols are only ever equal or not."""

from tallylm.ramnet.solvers.base import Solver, Sorter, Transducer
from tallylm.ramnet.solvers.machines import Chainer, Rewriter, TreeFolder
from tallylm.ramnet.solvers.story_reader import StoryReader

__all__ = ["Chainer", "Rewriter", "Solver", "Sorter", "StoryReader", "Transducer", "TreeFolder"]
