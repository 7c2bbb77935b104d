"""A report as a chart of speed-ups over stock PyTorch."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from gems_core.bench.report import CHANGING_HOST, GEMS, Report, Row
from gems_core.errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_PEER_STYLES = (("o", "#e69f00"), ("D", "#cc79a7"))
# One very slow peer would otherwise squeeze every bar.
_SLOWEST_SHOWN = 0.25
_ROW_INCHES = 0.19
_WITHOUT_SPEEDUPS = ("variants", CHANGING_HOST)


def chart_format(path: Path) -> str:
    """The format that the file's name asks for. Raises if the chart could not be drawn."""
    suffix = path.suffix.lower()
    if suffix not in (".png", ".svg"):
        raise ConfigError(f"a chart's name must end in .png or .svg, and {path} does not")
    if find_spec("matplotlib") is None:
        raise ConfigError("a chart needs matplotlib: pip install matplotlib")
    return suffix[1:]


def draw(report: Report, file_format: str) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    report = report.printable()
    groups = {kind: rows for kind, rows in report.by_table().items() if kind not in _WITHOUT_SPEEDUPS}
    if not groups:
        raise ConfigError("the report has no speed-up to chart")
    heights = [len(rows) + 1 for rows in groups.values()]
    with rc_context({"text.parse_math": False, "font.size": 8, "svg.hashsalt": "gems"}):
        figure = Figure((8, 1.2 + _ROW_INCHES * sum(heights) + 0.3 * len(groups)), layout="constrained")
        panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        legend: dict[str, Artist] = {}
        for axes, (kind, rows) in zip(panels, groups.items(), strict=True):
            _panel(axes, kind, rows, report.peers)
            handles, labels = axes.get_legend_handles_labels()
            legend.update(zip(labels, handles, strict=True))
        panels[-1].set_xlabel(
            f"speed-up over stock PyTorch (right is faster; marks stop at {_SLOWEST_SHOWN}x)"
        )
        figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=4, frameon=False)
        figure.suptitle(textwrap.fill(report.title, 110))
        image = io.BytesIO()
        figure.savefig(image, format=file_format, dpi=130, metadata={"Date": None})
    return image.getvalue()


def _panel(axes: Axes, kind: str, rows: Sequence[Row], peers: Sequence[str]) -> None:
    ours = {y: x for y, row in enumerate(rows) if (x := row.speedup(GEMS))}
    if ours:
        axes.barh(list(ours), [x - 1 for x in ours.values()], 0.7, left=1, color="#56b4e9", label=GEMS)
    marks = [("copy floor", [row.floor_speedup() for row in rows], ("|", "black"))]
    marks += [
        (peer, [row.speedup(peer) for row in rows], style) for peer, style in zip(peers, cycle(_PEER_STYLES))
    ]
    for label, speedups, (marker, colour) in marks:
        if points := {y: max(x, _SLOWEST_SHOWN) for y, x in enumerate(speedups) if x}:
            size = 80 if marker == "|" else 14
            axes.scatter(
                list(points.values()), list(points), size, colour, marker=marker, label=label, zorder=3
            )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.use_sticky_edges = False
    axes.xaxis.set_major_formatter("{x:.3g}x")
    axes.tick_params(labelbottom=True)
    axes.set_yticks(
        range(len(rows)), [row.name + " (failed)" * bool(row.result(GEMS).failure) for row in rows]
    )
    axes.set_ylim(len(rows) - 0.3, -0.7)
    axes.grid(axis="x", alpha=0.25)
    axes.set_title(kind, loc="left", fontweight="bold")
