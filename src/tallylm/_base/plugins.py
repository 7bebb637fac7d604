"""Classes by name: built in, registered as entry points, or given as `module:Class`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from tallylm._base.errors import OptionError, needing_extra, require


class Registry(NamedTuple):
    what: str
    group: str
    built_in: Mapping[str, str]

    def targets(self) -> dict[str, str]:
        from importlib import metadata

        installed = metadata.entry_points(group=self.group)
        return dict(self.built_in) | {
            p.name: p.value for p in installed if p.name not in self.built_in
        }

    def find(self, name: str, methods: Sequence[str]) -> Any:
        target = self.built_in.get(name, name)
        if ":" not in target:
            known = ", ".join(targets := self.targets())
            require(
                name in targets, f"there is no {self.what} {name!r}; choose {known} or module:Class"
            )
            target = targets[name]
        try:
            with needing_extra("neural", f"the {self.what} {name!r}"), _looking_here(":" in name):
                found = resolve_name(target)
        except OptionError:
            raise
        except (ImportError, AttributeError, ValueError) as error:
            raise OptionError(f"cannot import the {self.what} {name!r}: {error}") from None
        fits = isinstance(found, type) and all(hasattr(found, method) for method in methods)
        needed = " and ".join(f"`{method}`" for method in methods)
        require(fits, f"{name!r} is not a {self.what}: it needs {needed}")
        return found


@contextmanager
def _looking_here(named: bool) -> Iterator[None]:
    """A module that the user names may lie in the current folder. It shadows nothing installed."""
    added = [str(Path.cwd())] * named
    sys.path += added
    try:
        yield
    finally:
        for folder in added:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
