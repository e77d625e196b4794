"""Put a model that was trained on standardised data back into raw units."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gpflow import functions, kernels

from ..blueprint import Value, attributes, free, positive, sketch
from ..data import Dataset
from ..engine.covariance import PROFILES
from ..engine.structure import describe_gp
from ..errors import ArgumentError
from ..functions import RescaledFunction
from ..inputs import Array
from ..kernels import Rescaled, latent_kernels, mixing_weights
from ..likelihoods import HeterogeneousLikelihood
from ..likelihoods.families import LOCATION
from ..snapshot import Snapshot


@dataclass(frozen=True)
class Scaler:
    """`raw = offset + scale · scaled`, column by column."""

    offset: Array
    scale: Array
    names: tuple[str, ...] | None = None

    @classmethod
    def read(cls, scaler: Any, count: int, what: str) -> "Scaler":
        if scaler is None:
            return cls(np.zeros(count), np.ones(count))
        try:
            if hasattr(scaler, "inverse_transform"):
                return cls._probe(scaler, count)
            offset, scale = (np.broadcast_to(np.ravel(a), count).astype(float) for a in scaler)
            if not (np.isfinite([offset, scale]).all() and (scale > 0).all()):
                raise ValueError("the scale must be positive and finite")
        except (ValueError, TypeError) as error:
            raise ArgumentError(
                f"{what} must be a fitted affine scikit-learn scaler, or (offset, scale), for "
                f"{count} column(s): {error}"
            ) from None
        return cls(offset, scale)

    @classmethod
    def _probe(cls, scaler: Any, count: int) -> "Scaler":
        probes = np.outer([0, 1024, 0.3, -0.7], 1 + np.arange(count))
        probes[2:] **= 3
        raw = np.asarray(scaler.inverse_transform(probes.copy()), float)
        offset, scale = raw[0], (raw[1] - raw[0]) / probes[1]
        if not ((scale > 0).all() and np.allclose((raw - offset) / scale, probes, atol=1e-4)):
            raise ValueError("it does not just shift and scale each column")
        names = getattr(scaler, "feature_names_in_", None)
        return cls(offset, scale, None if names is None else tuple(map(str, names)))

    def __call__(self, scaled: Array) -> Array:
        return self.offset + self.scale * scaled


def in_raw_units(
    snapshot: Snapshot, data: Dataset | None, x_scaler: Any, y_scaler: Any
) -> tuple[Snapshot, Dataset | None]:
    structure, columns = snapshot.structure, snapshot.columns
    x = Scaler.read(x_scaler, columns.count, "x_scaler")
    y = Scaler.read(y_scaler, len(snapshot.outputs), "y_scaler")
    if x.names and columns.names and x.names != columns.names:
        raise ArgumentError(f"x_scaler has the columns {x.names}, but data has {columns.names}.")
    columns = replace(columns, names=columns.names or x.names)

    kernel, mean, likelihood, inducing = snapshot.gp.sketch(snapshot.gp.tree)
    widths = [output.functions.stop - output.functions.start for output in structure.outputs]
    shift, gain = np.repeat(y.offset, widths), np.repeat(y.scale, widths)
    latents, W = latent_kernels(kernel, len(inducing)), mixing_weights(kernel)
    gains = gain if W is None else np.ones(len(latents))
    latents = [_kernel(latent, x, own) for latent, own in zip(latents, gains)]
    if W is not None:
        kernel.kernels, kernel.W = latents, free(gain[:, None] * W.array)
    else:
        several = sketch(kernels.SeparateIndependent, _active_dims=slice(None), kernels=latents)
        kernel = several if len(latents) > 1 else latents[0]

    parts = [
        _likelihood(snapshot.gp.sketch(output.node), output.column, x, y.offset[d], y.scale[d])
        for d, output in enumerate(structure.outputs)
    ]
    likelihood = HeterogeneousLikelihood(parts) if len(parts) > 1 else parts[0]
    raw = {id(Z): free(x(Z.array)) for Z in inducing}
    gp = describe_gp(
        kernel, _mean(mean, x, shift, gain), likelihood, [raw[id(Z)] for Z in inducing]
    )
    jitter = snapshot.jitter
    jitter = jitter * gains[:, None] ** 2 if isinstance(jitter, np.ndarray) else jitter
    rows = data and Dataset(x(data.X), y(data.Y), columns, data.outputs)
    return Snapshot(gp, jitter, snapshot.q, columns, snapshot.outputs), rows


def _kernel(kernel: Any, x: Scaler, gain: float) -> Any:
    if type(kernel) is kernels.Sum:
        parts = [_kernel(part, x, gain) for part in kernel.kernels]
        return sketch(kernels.Sum, _active_dims=kernel.active_dims, kernels=parts)
    if type(kernel) not in (*PROFILES, kernels.White):
        return Rescaled(kernel, x.offset, x.scale, np.array(gain**2))
    own = attributes(kernel) | {"variance": positive(kernel.variance.array * gain**2)}
    if "lengthscales" in own:
        own["lengthscales"] = positive(kernel.lengthscales.array * x.scale[kernel.active_dims])
    return sketch(type(kernel), **own)


def _mean(mean: Any, x: Scaler, shift: Array, gain: Array) -> Any:
    if type(mean) is functions.Zero:
        return sketch(functions.Constant, c=free(shift)) if shift.any() else mean
    if type(mean) is functions.Constant:
        return sketch(functions.Constant, c=free(shift + gain * mean.c.array))
    return RescaledFunction(mean, x.offset, x.scale, shift, gain)


def _likelihood(likelihood: Any, column: int, x: Scaler, shift: float, gain: float) -> Any:
    if (shift, gain) != (0, 1) and not isinstance(likelihood, LOCATION):
        raise ArgumentError(
            f"y_scaler suits Gaussian and Student-t targets, not a {type(likelihood).__name__}."
        )
    for name, part in attributes(likelihood).items():
        factor = gain ** {"variance": 2, "scale": 1}.get(name.removesuffix("_lower_bound"), 0)
        if isinstance(part, functions.Function):
            part = RescaledFunction(part, x.offset, x.scale, 0.0, float(factor))
        elif isinstance(part, Value):
            own = (
                part.array.ravel()[column]
                if part.array.size > 1 and isinstance(likelihood, LOCATION)
                else part.array
            )
            part = Value(own * factor, part.slot)
        elif isinstance(part, float):
            part *= float(factor)
        setattr(likelihood, name, part)
    return likelihood
