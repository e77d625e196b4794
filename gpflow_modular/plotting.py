"""Plots of models and reports. Each draws on `ax`, or on new axes, and returns the axes.

Matplotlib is the extra `plot`, and is imported only when something is drawn.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .aliases import Array, Inputs
from .data.tables import Table, as_table
from .errors import ArgumentError, listing
from .evidence.evidence import Modules, as_modules
from .evidence.module import FrozenModule
from .likelihoods.stock import family_of
from .models.meta import MetaGP
from .models.svgp import ModularSVGP
from .prediction.predictor import Predictor
from .prediction.snapshot import Snapshot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["plot_correlation", "plot_fit", "plot_map", "plot_report"]

# Beyond these, more curves, legend entries or bars only hide each other.
_MOST_CURVES = 100
_MOST_NAMES = 8
_MOST_BARS = 25
_MEASURES = {
    "conflict": "conflict with the other modules (z-score)",
    "information": "information (nats)",
    "influence": "influence on the posterior (sd)",
    "unrepresented": "share that the inducing points miss",
}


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
    _check_choice("output", output, snapshot.outputs)
    classes = list(
        family_of(snapshot.structure.likelihoods[snapshot.outputs.index(output)]).classes
    )
    # Of two classes, the second says it all.
    shown = classes[1:] if len(classes) == 2 else classes
    curves = [f"{output}_p_{label}" for label in shown] or [f"{output}_mean"]
    modules = as_modules(getattr(model, "modules", ()) if modules is None else modules)
    if any(module.Z.shape[1] != 1 for module in modules):
        raise ArgumentError("modules must have one input, as the model has.")
    modules = [module for module in modules if output in module.outputs]
    (low,), (high,) = _extent(snapshot, X, modules)
    times = X is not None and _holds_times(X, snapshot)
    ax = _axes(ax)

    def along(x: Array) -> Array | pd.DatetimeIndex:
        return pd.to_datetime(x, unit="s") if times else x

    named = len(modules) <= _MOST_NAMES and len(curves) == 1
    for k, module in enumerate(modules[:: len(modules) // (_MOST_CURVES + 1) + 1]):
        start, stop = max(module.Z.min(), low), min(module.Z.max(), high)
        if start <= stop:
            x = np.linspace(start, stop, 200)
            values = module.predict(x)[curves].to_numpy()
            lines = ax.plot(
                along(x), values, color=f"C{k if named else 0}", linewidth=3.5, alpha=0.6
            )
            if named or k == 0:
                lines[0].set_label(_text(module.name) if named else "modules")

    x = np.linspace(low, high, 600)
    table, title = model.predict(x), "meta-GP" if isinstance(model, MetaGP) else "model"
    if len(curves) == 1:
        ax.plot(along(x), table[curves[0]], color="black", linewidth=1.2, label=title)
    else:
        for k, (label, curve) in enumerate(zip(shown, curves), 1):
            ax.plot(along(x), table[curve], color=f"C{k}", label=_text(label))
    if not classes:
        band = table[f"{output}_lower"], table[f"{output}_upper"]
        ax.fill_between(along(x), *band, color="0.88", linewidth=0, zorder=0, label="95% interval")
    event = f"{output} = {shown[0]}" if len(shown) == 1 else output
    ax.set(xlabel=_input_names(snapshot)[0], ylabel=_text(f"P({event})" if classes else output))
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
    table = model.predict(np.stack(np.meshgrid(across, up), -1).reshape(-1, 2))
    probabilities = [
        f"{name}_p_{label}"
        for name, likelihood in zip(snapshot.outputs, snapshot.structure.likelihoods)
        for label in family_of(likelihood).classes
    ]
    if column is None:
        classes = family_of(snapshot.structure.likelihoods[0]).classes
        column = table.columns[max(len(classes) - 1, 0)]
    _check_choice("column", column, table.columns)
    scale = {"cmap": "Blues", "levels": np.linspace(0, 1, 11)}
    ax = _axes(ax)
    filled = ax.contourf(
        across,
        up,
        table[column].to_numpy().reshape(len(up), -1),
        **(scale if column in probabilities else {"levels": 12}),
    )
    ax.figure.colorbar(filled, ax=ax)
    xlabel, ylabel = _input_names(snapshot)
    ax.set(xlabel=xlabel, ylabel=ylabel, title=_text(column))
    return ax


def plot_correlation(model: ModularSVGP, *, ax: "Axes | None" = None) -> "Axes":
    """`model.output_correlation()` as a grid of coloured, numbered cells."""
    if not isinstance(model, ModularSVGP):
        raise ArgumentError(f"model must be a MetaGP or ModularSVGP, not a {type(model).__name__}.")
    table = model.output_correlation()
    ax = _axes(ax)
    image = ax.imshow(table.to_numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
    for (row, column), value in np.ndenumerate(table.to_numpy()):
        colour = "white" if abs(value) > 0.6 else "black"
        ax.text(column, row, f"{value:z.2f}", color=colour, ha="center", va="center")
    labels = [_text(label) for label in table.index]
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
    _check_choice("column", column, _MEASURES)
    if not (isinstance(table, pd.DataFrame) and {column, "flagged", "coarse"} <= set(table)):
        raise ArgumentError("report must be a MetaGP, or the table that its report() gave.")
    top = table.nlargest(_MOST_BARS, column)[::-1]
    ax = _axes(ax)
    ax.barh(range(len(top)), top[column], color=np.where(top["flagged"], "C3", "C0"))
    labels = []
    for name, marks in top[["flagged", "coarse"]].iterrows():
        labels.append(_text(f"{name} ({', '.join(marks.index[marks])})" if marks.any() else name))
    ax.set_yticks(range(len(top)), labels)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel(_MEASURES[column])
    if len(top) < len(table):
        ax.set_title(f"The highest {len(top)} of {len(table)} modules")
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _text(name: object) -> str:
    """A name as it is: Matplotlib reads `$...$` as maths, and hides a label that starts in `_`."""
    text = str(name).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _snapshot(model: object, inputs: int) -> Snapshot:
    if not isinstance(model, Predictor):
        raise ArgumentError(
            f"model must be a MetaGP, ModularSVGP or FrozenModule, not a {type(model).__name__}. "
            "Pass a GPflow model through freeze(model, data)."
        )
    snapshot = model.snapshot()
    if snapshot.columns.count != inputs:
        raise ArgumentError(
            f"model has {snapshot.columns.count} input(s), but this plot is for {inputs}. "
            "For a slice through more inputs, draw the columns of model.predict(X)."
        )
    return snapshot


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {listing(choices)}, not {value!r}.")


def _extent(
    snapshot: Snapshot, X: Inputs | None, modules: list[FrozenModule]
) -> tuple[Array, Array]:
    if X is None:
        points = np.concatenate([Z[0] for Z in snapshot.prior.Z] + [m.Z for m in modules])
    else:
        points = snapshot.read(X, observations=False)
    if not len(points) or not np.ptp(points, axis=0).all():
        raise ArgumentError("There is no range to draw: give an X that varies in every column.")
    return points.min(0), points.max(0)


def _holds_times(X: Any, snapshot: Snapshot) -> bool:
    table = as_table(X, "X", snapshot.columns.names)
    column = table.columns[0] if isinstance(table, Table) else np.ravel(X)
    return pd.api.types.infer_dtype(column) in ("datetime64", "datetime", "date", "period")


def _input_names(snapshot: Snapshot) -> list[str]:
    default = ["x"] if snapshot.columns.count == 1 else ["x0", "x1"]
    return [_text(name) for name in snapshot.columns.names or default]
