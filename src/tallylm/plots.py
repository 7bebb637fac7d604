"""Plots as PNG files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from tallylm.files import replacing

Line = tuple[Sequence[float], Sequence[float]]


def heat_map(path: Path, title: str, shares: Mapping[str, Mapping[str, float]]) -> None:
    """Shares from 0 to 1, by column and then by row, shown as percentages."""
    rows = list(next(iter(shares.values())))
    cells = 100 * np.array([[column[row] for column in shares.values()] for row in rows])
    with _axes(path, title, (3.5 + 0.55 * len(shares), 2.2 + 0.4 * len(rows))) as axes:
        lowest = min(cells.min(), 90)
        image = axes.imshow(cells, cmap="viridis", vmin=lowest, vmax=100, aspect="auto")
        axes.set_xticks(range(len(shares)), list(shares), rotation=45, ha="right")
        axes.set_yticks(range(len(rows)), rows)
        for (row, column), cell in np.ndenumerate(cells):
            colour = "black" if cell > (lowest + 100) / 2 else "white"
            axes.text(column, row, f"{cell:.1f}", ha="center", va="center", color=colour, size=8)
        axes.figure.colorbar(image, label="%")


def curves(
    path: Path,
    title: str,
    x: str,
    y: str,
    lines: Mapping[str, Line],
    log_y: bool = True,
    log_x: bool = False,
) -> None:
    """Lines by name."""
    with _axes(path, title, (8, 4.5)) as axes:
        colours = matplotlib.colormaps["tab20" if len(lines) > 10 else "tab10"]
        for index, (name, line) in enumerate(lines.items()):
            axes.plot(*line, ".-", label=name, color=colours(index % colours.N))
        axes.set(
            xlabel=x,
            ylabel=y,
            xscale="log" if log_x else "linear",
            yscale="log" if log_y else "linear",
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.grid(alpha=0.3)
        axes.figure.legend(loc="outside right center", fontsize=8, frameon=False)


@contextmanager
def _axes(path: Path, title: str, size: tuple[float, float]) -> Iterator[Any]:
    with matplotlib.rc_context({"text.parse_math": False}):  # a name may hold dollar signs
        figure = Figure(size, dpi=120, layout="constrained")
        yield figure.add_subplot(title=title)
        with replacing(path) as file:
            figure.savefig(file, format="png")
