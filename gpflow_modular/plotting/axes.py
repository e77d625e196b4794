"""What all plots share."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import pandas as pd

from ..aliases import Array, Inputs
from ..data.cells import as_array
from ..data.columns import Columns
from ..data.tables import Table, as_table
from ..errors import ArgumentError, listing
from ..prediction.predictor import Predictor
from ..prediction.snapshot import Snapshot

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_for(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def as_text(name: object) -> str:
    """A name as it is: Matplotlib reads `$...$` as maths, and hides a label that starts in `_`."""
    text = str(name).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {listing(choices)}, not {value!r}.")


def holds_times(X: Inputs | None, columns: Columns, position: int) -> bool:
    table = as_table(X, "X", columns.names)
    if X is None or (
        isinstance(table, Table)
        and columns.names
        and columns.names[position] not in table.names
        and table.shape[1] > 1
    ):
        return False
    if isinstance(table, Table):
        name = columns.keys[position]
        cells = table.columns[table.names.index(str(name)) if name in table.names else position]
    else:
        cells = as_array(X, "X").reshape(-1, columns.count)[:, position]
    return pd.api.types.infer_dtype(cells) in ("datetime64", "datetime", "date", "period")


def snapshot_of(model: object) -> Snapshot:
    if not isinstance(model, Predictor):
        raise ArgumentError(
            f"model must be a MetaGP, ModularSVGP or FrozenModule, not a {type(model).__name__}. "
            "Pass a GPflow model through freeze(model, data)."
        )
    return model.snapshot()


def along(ax: "Axes", x: Array, times: bool) -> Array | pd.DatetimeIndex:
    """`x` for the horizontal axis. Times get short labels, few enough not to overlap."""
    if not times:
        return x
    from matplotlib import dates

    ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    return pd.to_datetime(x, unit="s")
