"""Put a model that was trained on standardised data back into raw units."""

from dataclasses import replace

import numpy as np
from gpflow import functions
from gpflow.likelihoods import Likelihood

from ..blueprints.internals import attributes
from ..blueprints.tree import Value
from ..core.functions import RescaledFunction
from ..data.dataset import Dataset
from ..errors import ArgumentError
from ..evidence.rescale import Scaler, moved_value, rescaled
from ..likelihoods.stock import family_of
from ..prediction.snapshot import Snapshot
from .affine import ScalerLike, read_scaler
from .proof import probe_points, prove_rescaling


def in_raw_units(
    snapshot: Snapshot,
    data: Dataset | None,
    x_scaler: ScalerLike | None,
    y_scaler: ScalerLike | None,
) -> tuple[Snapshot, Dataset | None]:
    structure, columns = snapshot.structure, snapshot.columns
    if not columns.is_plain:
        raise ArgumentError("Scalers suit a model whose columns are all complete numeric inputs.")
    probes = probe_points(snapshot)
    x = read_scaler(x_scaler, probes, "x_scaler")
    y = read_scaler(y_scaler, np.zeros((1, len(snapshot.outputs))), "y_scaler")
    if x.names and columns.names not in (None, x.names, x.scaled_names):
        raise ArgumentError(f"x_scaler has the columns {x.names}, but data has {columns.names}.")
    columns = replace(columns, names=x.names or columns.names)

    parts = [
        _likelihood(snapshot.gp.sketch(output.node), output.column, x, y.offset[d], y.scale[d])
        for d, output in enumerate(structure.outputs)
    ]
    widths = [output.functions.stop - output.functions.start for output in structure.outputs]
    f = Scaler(np.repeat(y.offset, widths), np.repeat(y.scale, widths))
    raw = replace(rescaled(snapshot, x, f, parts), columns=columns)
    prove_rescaling(snapshot, raw, x, y)
    return raw, data and replace(data, X=x(data.X), Y=y(data.Y), columns=columns)


def _likelihood(
    likelihood: Likelihood, column: int, x: Scaler, shift: float, gain: float
) -> Likelihood:
    if (shift, gain) != (0, 1) and not family_of(likelihood).is_location:
        raise ArgumentError(
            f"y_scaler suits Gaussian and Student-t targets, not a {type(likelihood).__name__}."
        )
    for name, part in attributes(likelihood).items():
        factor = gain ** {"variance": 2, "scale": 1}.get(name.removesuffix("_lower_bound"), 0)
        if isinstance(part, functions.Function):
            part = RescaledFunction(part, x.offset, x.scale, 0.0, float(factor))
        elif isinstance(part, Value):
            level = (
                part.array.ravel()[column]
                if part.array.size > 1 and family_of(likelihood).is_location
                else part.array
            )
            part = moved_value(Value(level, part.slot), factor)
        elif isinstance(part, float | np.ndarray) and factor != 1:
            part = part * float(factor)
        setattr(likelihood, name, part)
    return likelihood
