"""Language models that fit on a CPU in seconds.

model = tallylm.fit(["to be or not to be", "that is the question"])
model.score(["to be"]).bits_per_byte
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tallylm._base.errors import (
    ClusterError,
    InputError,
    ModelFileError,
    OptionError,
    SpaceError,
    TallyError,
    TallyWarning,
)

if TYPE_CHECKING:
    from tallylm.api import (
        Comparison,
        Evaluation,
        Explanation,
        FilterReport,
        Model,
        Regulation,
        Scores,
        compare,
        demo,
        filter_scored,
        fit,
        load,
        mix,
        prompt_rules,
        read_trace,
        regulated,
        trace_lines,
        update,
    )
    from tallylm.api.wiring_search import SearchResult, search_wiring
    from tallylm.tasks import TaskResult, list_tasks, task

__version__ = "0.3.0"
__all__ = [
    "ClusterError",
    "Comparison",
    "Evaluation",
    "Explanation",
    "FilterReport",
    "InputError",
    "Model",
    "ModelFileError",
    "OptionError",
    "Regulation",
    "Scores",
    "SearchResult",
    "SpaceError",
    "TallyError",
    "TallyWarning",
    "TaskResult",
    "compare",
    "demo",
    "filter_scored",
    "fit",
    "list_tasks",
    "load",
    "mix",
    "prompt_rules",
    "read_trace",
    "regulated",
    "search_wiring",
    "task",
    "trace_lines",
    "update",
]

_HOMES = {"task": "tallylm.tasks", "search": "tallylm.api.wiring_search"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `tallylm --help` does not wait for Numba.
    if name in __all__:
        home = next((own for word, own in _HOMES.items() if word in name.lower()), "tallylm.api")
        return getattr(import_module(home), name)
    raise AttributeError(f"module 'tallylm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
