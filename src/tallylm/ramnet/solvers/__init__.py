"""Machines that learn from prompts and answers. To them, symbols are only ever equal or not."""

from tallylm.ramnet.solvers.base import Solver
from tallylm.ramnet.solvers.chainer import Chainer
from tallylm.ramnet.solvers.rewriter import Rewriter
from tallylm.ramnet.solvers.story_reader import StoryReader
from tallylm.ramnet.solvers.sweeps import Sorter, Transducer
from tallylm.ramnet.solvers.tree_folder import TreeFolder

__all__ = ["Chainer", "Rewriter", "Solver", "Sorter", "StoryReader", "Transducer", "TreeFolder"]
