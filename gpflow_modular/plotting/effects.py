"""A partial effect."""

from typing import TYPE_CHECKING

import numpy as np

from .. import policy
from ..aliases import Inputs
from ..data.columns import ColumnKey
from ..diagnostics.effect import Contrast
from ..errors import ArgumentError, check_level
from ..numerics.threads import computing
from ..prediction.predictor import Predictor
from .axes import along, as_text, axes_for, check_choice, holds_times, snapshot_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@computing()
def plot_effect(
    model: Predictor,
    X: Inputs,
    column: ColumnKey,
    *,
    output: str | None = None,
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """The shared function along one column, averaged over `X`, on the link's scale, with its band.

    It is measured from the rows as they are, or for a category from its first level.

    :param output: the output, or one function of it such as `"y[1]"`; by default the first.
    """
    check_level(level)
    snapshot, names = snapshot_of(model), snapshot_of(model).function_names
    output = f"{output}[0]" if f"{output}[0]" in names else output or names[0]
    check_choice("output", output, names)
    contrast = Contrast(snapshot, X, column)
    values, labels = contrast.cells[:, contrast.position], contrast.column.labels
    if not (labels or len(distinct := np.unique(values[~np.isnan(values)])) > 1):
        raise ArgumentError(f"There is no range to draw: give an X that varies in {column!r}.")
    if labels:
        grid = np.array(contrast.column.codes)
    else:
        grid = distinct if len(distinct) == 2 else np.linspace(distinct[0], distinct[-1], 60)
    contrast.cells = contrast.cells[:: -(-len(values) * len(grid) // policy.PLOTTED_EFFECT_ROWS)]
    start = grid[0] if labels or len(grid) == 2 else None
    estimate, _, lower, upper = np.transpose(
        [contrast.between(start, x, level)[names.index(output)] for x in grid]
    )
    ax = axes_for(ax)
    if start is None:
        x = along(ax, grid, holds_times(X, snapshot.columns, contrast.position))
        ax.fill_between(x, lower, upper, color="0.88", linewidth=0)
        ax.plot(x, estimate, color="black")
        ax.margins(x=0)
    else:
        ax.errorbar(range(len(grid)), estimate, [estimate - lower, upper - estimate], fmt="ko")
        texts = [as_text(label) for label in labels or (f"{x:g}" for x in grid)]
        ax.set_xticks(range(len(grid)), texts, rotation=30, ha="right", rotation_mode="anchor")
        ax.margins(x=0.2)
    ax.axhline(0, color="0.5", linewidth=0.8)
    ax.set(xlabel=as_text(contrast.key), ylabel=f"effect on {as_text(output)} (link scale)")
    return ax
