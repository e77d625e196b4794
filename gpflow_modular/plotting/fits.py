"""Plots of what a model predicts."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..aliases import Array, Inputs
from ..data.columns import Columns
from ..data.inputs import read_cells
from ..errors import ArgumentError
from ..evidence.evidence import Modules, as_modules
from ..evidence.module import FrozenModule
from ..likelihoods.stock import family_of
from ..models.meta import MetaGP
from ..prediction.predictor import Predictor
from ..prediction.snapshot import Snapshot
from .axes import along, as_text, axes_for, check_choice, holds_times, snapshot_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


# Beyond these, more curves or legend entries only hide each other.
_MOST_CURVES = 100
_MOST_NAMES = 8


def plot_fit(
    model: Predictor,
    X: Inputs | None = None,
    *,
    modules: Modules | None = None,
    output: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A one-input model's mean and 95% interval, or its class probabilities, over its modules'.

    :param X: inputs whose range is drawn; by default, that of the inducing points. Times give a
        time axis.
    :param modules: those to draw, each over its own range; by default a meta-GP's own.
    :param output: the output to draw, if there are several.
    """
    snapshot = _snapshot(model, inputs=1)
    if output is None and len(snapshot.outputs) == 1:
        (output,) = snapshot.outputs
    check_choice("output", output, snapshot.outputs)
    classes = list(
        family_of(snapshot.structure.likelihoods[snapshot.outputs.index(output)]).classes
    )
    # Of two classes, the second says it all.
    shown = classes[1:] if len(classes) == 2 else classes
    curves = [f"{output}_p_{label}" for label in shown] or [f"{output}_mean"]
    modules = as_modules(getattr(model, "modules", ()) if modules is None else modules)
    if any(len(_numbers(module.source.columns)) != 1 for module in modules):
        raise ArgumentError("modules must have one input, as the model has.")
    modules = [module for module in modules if output in module.outputs]
    (low,), (high,) = _extent(snapshot, X, modules)
    times = holds_times(X, snapshot.columns, _numbers(snapshot.columns)[0])
    ax = axes_for(ax)

    named = len(modules) <= _MOST_NAMES and len(curves) == 1
    for k, module in enumerate(modules[:: len(modules) // (_MOST_CURVES + 1) + 1]):
        start, stop = max(module.Z[:, 0].min(), low), min(module.Z[:, 0].max(), high)
        if start <= stop:
            x = np.linspace(start, stop, 200)
            values = _predicted(module, x)[curves].to_numpy()
            lines = ax.plot(
                along(ax, x, times), values, color=f"C{k if named else 0}", linewidth=3.5, alpha=0.6
            )
            if named or k == 0:
                lines[0].set_label(as_text(module.name) if named else "modules")

    x = np.linspace(low, high, 600)
    table, title = _predicted(model, x), "meta-GP" if isinstance(model, MetaGP) else "model"
    if len(curves) == 1:
        ax.plot(along(ax, x, times), table[curves[0]], color="black", linewidth=1.2, label=title)
    else:
        for k, (label, curve) in enumerate(zip(shown, curves), 1):
            ax.plot(along(ax, x, times), table[curve], color=f"C{k}", label=as_text(label))
    if not classes:
        band = table[f"{output}_lower"], table[f"{output}_upper"]
        ax.fill_between(
            along(ax, x, times), *band, color="0.88", linewidth=0, zorder=0, label="95% interval"
        )
    event = f"{output} = {shown[0]}" if len(shown) == 1 else output
    ax.set(xlabel=_input_names(snapshot)[0], ylabel=as_text(f"P({event})" if classes else output))
    ax.margins(x=0)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def plot_map(
    model: Predictor,
    X: Inputs | None = None,
    *,
    column: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """One column of `model.predict` over the plane of a two-input model.

    :param X: inputs whose range is drawn; by default, that of the inducing points.
    :param column: by default the first output's mean, or the probability of its last class.
    """
    snapshot = _snapshot(model, inputs=2)
    across, up = np.linspace(*_extent(snapshot, X, []), 100).T
    table = _predicted(model, np.stack(np.meshgrid(across, up), -1).reshape(-1, 2))
    probabilities = [
        f"{name}_p_{label}"
        for name, likelihood in zip(snapshot.outputs, snapshot.structure.likelihoods)
        for label in family_of(likelihood).classes
    ]
    if column is None:
        classes = family_of(snapshot.structure.likelihoods[0]).classes
        column = table.columns[max(len(classes) - 1, 0)]
    check_choice("column", column, table.columns)
    scale = {"cmap": "Blues", "levels": np.linspace(0, 1, 11)}
    ax = axes_for(ax)
    filled = ax.contourf(
        across,
        up,
        table[column].to_numpy().reshape(len(up), -1),
        **(scale if column in probabilities else {"levels": 12}),
    )
    ax.figure.colorbar(filled, ax=ax)
    xlabel, ylabel = _input_names(snapshot)
    ax.set(xlabel=xlabel, ylabel=ylabel, title=as_text(column))
    return ax


def _snapshot(model: object, inputs: int) -> Snapshot:
    snapshot = snapshot_of(model)
    if len(_numbers(snapshot.columns)) != inputs or any(c.levels for c in snapshot.columns.each):
        count = len({one.column for one in snapshot.columns.inputs})
        raise ArgumentError(
            f"model has {count} input(s), but this plot is for {inputs}, of numbers. For one "
            "column among more, or for a category, use plot_effect."
        )
    return snapshot


def _numbers(columns: Columns) -> list[int]:
    return [c for c, column in enumerate(columns.each) if column.kind != "aside"]


def _predicted(model: Predictor, values: Array) -> pd.DataFrame:
    """At these values of its inputs, and with 1 for an exposure or a number of trials."""
    columns = model.snapshot().columns
    cells = np.ones((len(values), columns.count))
    cells[:, _numbers(columns)] = values.reshape(len(values), -1)
    return model.predict(cells)


def _extent(
    snapshot: Snapshot, X: Inputs | None, modules: list[FrozenModule]
) -> tuple[Array, Array]:
    count = len(_numbers(snapshot.columns))
    if X is None:
        each = [Z[0] for Z in snapshot.prior.Z] + [module.Z for module in modules]
        points = np.concatenate([Z[:, :count] for Z in each])
    else:
        points = read_cells(X, snapshot.columns)[0][:, _numbers(snapshot.columns)]
        points = points[~np.isnan(points).any(1)]
    if not len(points) or not np.ptp(points, axis=0).all():
        raise ArgumentError("There is no range to draw: give an X that varies in every column.")
    return points.min(0), points.max(0)


def _input_names(snapshot: Snapshot) -> list[str]:
    columns, places = snapshot.columns, _numbers(snapshot.columns)
    default = ["x"] if len(places) == 1 else ["x0", "x1"]
    return [as_text(columns.names[c]) for c in places] if columns.names else default
