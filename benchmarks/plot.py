"""One panel of bars for each figure that has a target and a peer."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import fill

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.figures import OURS, Comparison
from benchmarks.report import number

COLUMNS = 3
OUR_COLOUR, PEER_COLOUR = "#0b6e99", "#b8bec4"


def plot(comparisons: Sequence[Comparison], path: Path) -> None:
    shown = [it for it in comparisons if it.targets and len(it.samples) > 1]
    rows = max(1, -(-len(shown) // COLUMNS))
    figure = Figure(figsize=(4.2 * COLUMNS, 1.7 * rows), layout="constrained")
    # Text stays text and the ids stay the same, so that the file is small and changes only with the figures.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 9}):
        for place, comparison in enumerate(shown, 1):
            _panel(figure.add_subplot(rows, COLUMNS, place), comparison)
        figure.savefig(path, metadata={"Date": None})


def _panel(axes: Axes, comparison: Comparison) -> None:
    figures = {name: value for name in comparison.samples if (value := comparison.figure(name)) is not None}
    colours = [OUR_COLOUR if name == OURS else PEER_COLOUR for name in figures]
    bars = axes.barh([fill(name.replace("`", ""), 22) for name in figures], list(figures.values()), color=colours)
    axes.bar_label(bars, [number(value) for value in figures.values()], padding=3)
    better = "more" if comparison.targets[0].at_least else "less"
    axes.set_title(f"{fill(comparison.work.replace('`', ''), 40)}\n{comparison.unit}; {better} is better", fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
