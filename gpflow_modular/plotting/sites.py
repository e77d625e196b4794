"""Plots of a merge: its sites, and how its outputs go together."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from ..errors import ArgumentError, check_level
from ..models.meta import MetaGP
from ..models.svgp import ModularSVGP
from .axes import as_text, axes_for, check_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Beyond this, more bars or names only hide each other.
_MOST_BARS = 25
_MEASURES = {
    "conflict": "conflict with the other modules (z-score)",
    "information": "information (nats)",
    "influence": "influence on the posterior (sd)",
    "unrepresented": "share that the inducing points miss",
}


def plot_correlation(model: ModularSVGP, *, ax: "Axes | None" = None) -> "Axes":
    """`model.output_correlation()` as a grid of coloured, numbered cells."""
    if not isinstance(model, ModularSVGP):
        raise ArgumentError(f"model must be a MetaGP or ModularSVGP, not a {type(model).__name__}.")
    table = model.output_correlation()
    ax = axes_for(ax)
    image = ax.imshow(table.to_numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
    for (row, column), value in np.ndenumerate(table.to_numpy()):
        colour = "white" if abs(value) > 0.6 else "black"
        ax.text(column, row, f"{value:z.2f}", color=colour, ha="center", va="center")
    labels = [as_text(label) for label in table.index]
    ax.set_xticks(range(len(table)), labels, rotation=30, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(table)), labels)
    ax.figure.colorbar(image, ax=ax, label="prior correlation", ticks=[-1, 0, 1])
    return ax


def plot_report(
    report: MetaGP | pd.DataFrame, *, column: str = "conflict", ax: "Axes | None" = None
) -> "Axes":
    """A bar for each of the modules that are highest in one column of the report.

    :param report: a `MetaGP`, or the table that its `report()` gave.
    """
    table = report.report() if isinstance(report, MetaGP) else report
    check_choice("column", column, _MEASURES)
    if not (isinstance(table, pd.DataFrame) and {column, "flagged", "coarse"} <= set(table)):
        raise ArgumentError("report must be a MetaGP, or the table that its report() gave.")
    top = table.nlargest(_MOST_BARS, column)[::-1]
    ax = axes_for(ax)
    ax.barh(range(len(top)), top[column], color=np.where(top["flagged"], "C3", "C0"))
    labels = []
    for name, marks in top[["flagged", "coarse"]].iterrows():
        labels.append(as_text(f"{name} ({', '.join(marks.index[marks])})" if marks.any() else name))
    ax.set_yticks(range(len(top)), labels)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel(_MEASURES[column])
    if len(top) < len(table):
        ax.set_title(f"The highest {len(top)} of {len(table)} modules")
    return ax


def plot_sites(
    meta: MetaGP, *, output: str | None = None, level: float = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """Each site's offset from what the others predict, with the interval that its own rows give it.

    :param output: the output whose sites are drawn; by default the first.
    """
    if not isinstance(meta, MetaGP):
        raise ArgumentError(f"meta must be a MetaGP, not a {type(meta).__name__}.")
    check_level(level)
    check_choice("output", output := output or meta.outputs[0], meta.outputs)
    table = meta.report()[[module.outputs[0] == output for module in meta.modules]].sort_values(
        "offset"
    )
    ax, half = axes_for(ax), special.ndtri((1 + level) / 2) * table["offset_sd"]
    colours, places = np.where(table["flagged"], "C3", "C0"), np.arange(len(table))
    ax.hlines(places, table["offset"] - half, table["offset"] + half, colours)
    ax.scatter(table["offset"], places, min(36, 1500 / max(len(table), 1)), colours, zorder=3)
    named = places if len(table) <= _MOST_BARS else np.flatnonzero(table["flagged"])[:_MOST_BARS]
    ax.set_yticks(named, [as_text(name) for name in table.index[named]])
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set(xlabel=f"offset in {as_text(output)}, on the link's scale", ylabel=f"{len(table)} sites")
    return ax
