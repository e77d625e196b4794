"""Put a model that was trained on standardised data back into raw units."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow_probability as tfp
from gpflow import functions, kernels

from ..blueprint import Value, attributes, bind, describe, free, is_just_positive, sketch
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
from .affine import Scaler
from .proof import probe_points, prove_rescaling


def in_raw_units(
    snapshot: Snapshot, data: Dataset | None, x_scaler: Any, y_scaler: Any
) -> tuple[Snapshot, Dataset | None]:
    structure, columns = snapshot.structure, snapshot.columns
    probes = probe_points(snapshot)
    x = Scaler.read(x_scaler, probes, "x_scaler")
    y = Scaler.read(y_scaler, np.zeros((1, len(snapshot.outputs))), "y_scaler")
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


def rescaled(snapshot: Snapshot, x: Scaler, f: Scaler, likelihoods: list[Any]) -> Snapshot:
    """The GP of `f(function)` over `x(input)`, with these likelihoods for its outputs."""
    kernel, mean, _, inducing = snapshot.gp.sketch(snapshot.gp.tree)
    latents, W = latent_kernels(kernel, len(inducing)), mixing_weights(kernel)
    gains = f.scale if W is None else np.ones(len(latents))
    latents = [_kernel(latent, x, own) for latent, own in zip(latents, gains)]
    if W is not None:
        kernel.kernels, kernel.W = latents, _moved(W, f.scale[:, None])
    else:
        several = sketch(kernels.SeparateIndependent, _active_dims=slice(None), kernels=latents)
        kernel = several if len(latents) > 1 else latents[0]
    likelihood = HeterogeneousLikelihood(likelihoods) if len(likelihoods) > 1 else likelihoods[0]
    raw = {id(Z): free(x(Z.array)) for Z in inducing}
    mean = _mean(mean, x, f.offset, f.scale)
    gp = describe_gp(kernel, mean, likelihood, [raw[id(Z)] for Z in inducing])
    jitter = snapshot.jitter
    jitter = jitter * gains[:, None] ** 2 if isinstance(jitter, np.ndarray) else jitter
    return replace(snapshot, gp=gp, jitter=jitter)


def _moved(value: Value, gain: Any, shift: Any = 0.0) -> Value:
    """`shift + gain · value`, with the value's bounds and prior moved along."""
    slot, bijectors = value.slot, tfp.bijectors
    moved = np.asarray(shift + gain * value.array)
    if np.all(gain == 1) and not np.any(shift):
        return Value(moved, slot)
    change = bijectors.Chain(
        [bijectors.Shift(np.float64(shift)), bijectors.Scale(np.float64(gain))]
    )
    on_free = slot.prior is not None and slot.prior_on == "unconstrained"
    if on_free or (slot.transform and not is_just_positive(slot)):
        links = [change, *([bind(slot.transform)] if slot.transform else [])]
        slot = replace(slot, transform=describe(bijectors.Chain(links)).tree)
    if slot.prior and not on_free:
        prior = tfp.distributions.TransformedDistribution(bind(slot.prior), change)
        slot = replace(slot, prior=describe(prior).tree)
    return Value(moved, slot)


def _kernel(kernel: Any, x: Scaler, gain: float) -> Any:
    if x.changes_nothing and gain == 1:
        return kernel
    if type(kernel) is kernels.Sum:
        parts = [_kernel(part, x, gain) for part in kernel.kernels]
        return sketch(kernels.Sum, _active_dims=kernel.active_dims, kernels=parts)
    if type(kernel) not in (*PROFILES, kernels.White):
        return Rescaled(kernel, x.offset, x.scale, np.array(gain**2))
    own = attributes(kernel) | {"variance": _moved(kernel.variance, gain**2)}
    if "lengthscales" in own:
        own["lengthscales"] = _moved(kernel.lengthscales, x.scale[kernel.active_dims])
    return sketch(type(kernel), **own)


def _mean(mean: Any, x: Scaler, shift: Array, gain: Array) -> Any:
    if type(mean) is functions.Zero:
        return sketch(functions.Constant, c=free(shift)) if shift.any() else mean
    if type(mean) is functions.Constant:
        return sketch(functions.Constant, c=_moved(mean.c, gain, shift))
    if type(mean) is functions.Linear and x.changes_nothing:
        return sketch(functions.Linear, A=_moved(mean.A, gain), b=_moved(mean.b, gain, shift))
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
            part = _moved(Value(own, part.slot), factor)
        elif isinstance(part, float | np.ndarray) and factor != 1:
            part = part * float(factor)
        setattr(likelihood, name, part)
    return likelihood
