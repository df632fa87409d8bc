"""The chart of time against error."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .contenders import PRODUCT_FLOOR, SKLEARN, XPCA
from .measure import ACCURATE, Comparison
from .report import duration

_LEAST_ERROR = 1e-9  # smaller errors are drawn here
# A library has a colour and a shape; its second entry (tuned, or on torch) is hollow.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
_SHAPES = "osD^vPX"


def draw(comparisons: list[Comparison], path: Path) -> None:
    comparisons = [c for c in comparisons if any(r.error is not None for r in c.results)]
    if not comparisons:
        return
    columns = min(5, len(comparisons))
    rows = math.ceil(len(comparisons) / columns)
    figure = Figure(figsize=(max(7, 2.5 * columns), 2.8 * rows + 1), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    judged = (r.contender for c in comparisons for r in c.results if r.error is not None)
    libraries = list(dict.fromkeys(name.split(",")[0] for name in judged))
    legend = {}
    for ax, comparison in zip(panels, comparisons, strict=False):
        _panel(ax, comparison, libraries)
        legend |= {line.get_label(): line for line in ax.lines if line.get_label()[0] != "_"}
    for ax in panels[len(comparisons) :]:
        ax.set_visible(False)
    figure.supxlabel("time (left is faster)", size=11)
    figure.supylabel("worst variance error (lower is better)", size=11)
    across = 4 if columns > 3 else 3
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=across, frameon=False)
    figure.savefig(path, dpi=130)


def _panel(ax: Axes, comparison: Comparison, libraries: list[str]) -> None:
    ax.axhspan(ACCURATE, 10, color="#f3f3f3", zorder=0)
    times = []
    for result in comparison.results:
        if result.seconds and result.contender == PRODUCT_FLOOR:
            ax.axvline(result.seconds, color="#888888", ls=":", lw=1, label="one x.T @ x")
            times.append(result.seconds)
        if result.error is None:
            continue
        library, _, variant = result.contender.partition(",")
        index = libraries.index(library) % len(_COLOURS)
        style = {"color": _COLOURS[index], "ms": 11 if variant else 7, "mew": 1.3}
        style |= {"mfc": "none"} if variant else {"zorder": 4 if library == XPCA else 3}
        error = min(1, max(result.error, _LEAST_ERROR))
        ax.plot(result.seconds, error, _SHAPES[index], label=result.contender, **style)
        times.append(result.seconds)
    ax.set(xscale="log", yscale="log", ylim=(_LEAST_ERROR / 4, 4))
    ax.set(xlim=(min(times) / 1.8, max(times) * 1.8), yticks=[1e-8, 1e-6, 1e-4, 1e-2, 1])
    is_narrow = max(times) < 15 * min(times)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3) if is_narrow else (1,), numticks=6))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: duration(seconds)))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.tick_params(labelsize=9)
    ax.tick_params(axis="y", which="minor", left=False)
    ax.spines[["top", "right"]].set_visible(False)
    label, shape, k = comparison.title.rsplit(" ", 2)
    lines = [label, f"{shape} {k}"]
    ours = comparison.find(XPCA)
    if ours and ours.ratio and comparison.baseline == SKLEARN:
        lines.append(f"{ours.ratio:.{1 if ours.ratio < 10 else 0}f}× {SKLEARN}'s speed")
    ax.set_title("\n".join(lines), size=10)
