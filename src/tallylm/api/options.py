"""The options that every call which reads text shares."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from tallylm._base.errors import require
from tallylm._io.files import Output
from tallylm._runtime.budget import MEGABYTE, Size, limit_memory, working_bytes
from tallylm._runtime.parallel import Cluster, limit_threads, on_cluster, thread_count
from tallylm.text.formats.outputs import check_rejects, setting_aside
from tallylm.text.formats.readers import Inputs, is_table
from tallylm.text.formats.records import Reading

_BYTES_FOR_A_THREAD = 24 * MEGABYTE


class ReadOptions(TypedDict, total=False):
    docs: str | None
    """What a document is in plain text: `file`, `line` or `paragraph`."""
    field: str
    """The text column of a record, with dots for nesting."""
    encoding: str
    include: str | Sequence[str] | None
    """Globs that narrow a folder."""
    follow_links: bool
    """Read what a folder's links lead to, even outside it."""
    format: str | None
    """For files whose suffix does not tell it."""
    rejects: Output | None
    """Where bad records are set aside. Without it, the first one is an error."""
    threads: int | None


class FitOptions(ReadOptions, total=False):
    memory: Size | None
    """Such as `4G`. By default, three quarters of what the machine or container has."""
    scratch: Output | None
    """The folder for what does not fit in memory. By default, the model's own."""
    cluster: Cluster | None


@contextmanager
def fitting_with(
    options: FitOptions, default_docs: str, texts: Inputs, output: Output | None = None
) -> Iterator[Reading]:
    reading_options: Any = dict(options)
    memory, cluster = reading_options.pop("memory", None), reading_options.pop("cluster", None)
    with (
        limit_memory(memory, scratch_folder(reading_options.pop("scratch", None), output)),
        on_cluster(cluster),
        reading_with(reading_options, default_docs, texts) as reading,
        limit_threads(max(1, min(thread_count(), working_bytes() // _BYTES_FOR_A_THREAD))),
    ):
        yield replace(reading, whole_files=False)  # a long file is never held whole


def scratch_folder(scratch: Output | None, output: Output | None) -> Path | None:
    """The system's folder for temporary files comes last, since it often lies in memory."""
    if scratch is not None:
        return Path(scratch)
    to_file = output is not None and (Path(output).is_file() or not Path(output).exists())
    return Path(output).absolute().parent if output is not None and to_file else None


@contextmanager
def reading_with(options: ReadOptions, default_docs: str, texts: Inputs) -> Iterator[Reading]:
    refuse_unknown(options, ReadOptions.__annotations__)
    include = options.get("include") or ()
    reading = Reading(
        options.get("docs") or default_docs,
        options.get("field", "text"),
        options.get("encoding", "utf-8"),
        [include] if isinstance(include, str) else include,
        "jsonl" if options.get("format") == "json" else options.get("format"),
        follow_links=bool(options.get("follow_links")),
        whole_files=options.get("docs") == "file",
    )
    rejects = Path(name) if (name := options.get("rejects")) else None
    if rejects:
        check_rejects(rejects, paths_among(texts))
    with limit_threads(options.get("threads")), setting_aside(reading, rejects) as reading:
        yield reading


def refuse_unknown(options: Iterable[str], known: Iterable[str], owner: str = "there is") -> None:
    unknown = set(options).difference(known)
    require(not unknown, f"{owner} no option {min(unknown, default='')!r}")


def check_keywords(function: Callable[..., Any], options: Iterable[str], owner: str) -> None:
    """Refuse the options that are not among a function's keyword-only parameters."""
    kinds = {name: each.kind for name, each in inspect.signature(function).parameters.items()}
    if inspect.Parameter.VAR_KEYWORD not in kinds.values():
        for option in options:
            takes = kinds.get(option) is inspect.Parameter.KEYWORD_ONLY
            require(takes, f"--{option.replace('_', '-')} is not an option of {owner}")


def paths_among(texts: Inputs | None) -> list[Path]:
    """The inputs that name files. An iterator is left unread."""
    listed = texts if isinstance(texts, list | tuple | set | frozenset) else [texts]
    return [Path(text) for text in listed if isinstance(text, os.PathLike)]


def as_paths(files: Inputs) -> list[Path]:
    """For calls that take files alone, where a string can only be a name."""
    if isinstance(files, str | os.PathLike):
        return [Path(files)]
    listed = list(files) if isinstance(files, Iterable) and not is_table(files) else [files]
    names = [name for name in listed if isinstance(name, str | os.PathLike)]
    require(
        len(names) == len(listed),
        "this call takes names of files; for a table or texts in memory, use `score`",
    )
    return list(map(Path, names))
