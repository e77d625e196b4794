"""The same GP for inputs and functions in other units."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow_probability as tfp
from gpflow import functions, kernels
from gpflow.likelihoods import Likelihood

from ..aliases import Array
from ..blueprints.build import bind, sketch
from ..blueprints.describe import describe
from ..blueprints.internals import attributes
from ..blueprints.tree import Value, free, is_just_positive
from ..core.covariance import PROFILES
from ..core.functions import RescaledFunction
from ..core.kernels import Rescaled, latent_kernels, mixing_weights
from ..core.spec import Spec
from ..likelihoods.heterogeneous import HeterogeneousLikelihood
from ..prediction.snapshot import Snapshot


@dataclass(frozen=True)
class Scaler:
    """`raw = offset + scale · scaled`, for each scaled column, with its name before and after."""

    offset: Array
    scale: Array
    names: tuple[str, ...] | None = None
    scaled_names: tuple[str, ...] | None = None

    @classmethod
    def identity(cls, count: int) -> "Scaler":
        return cls(np.zeros(count), np.ones(count))

    @property
    def changes_nothing(self) -> bool:
        return not self.offset.any() and bool((self.scale == 1).all())

    def __call__(self, scaled: Array) -> Array:
        return self.offset + self.scale * scaled


def rescaled(snapshot: Snapshot, x: Scaler, f: Scaler, likelihoods: list[Likelihood]) -> Snapshot:
    """The GP of `f(function)` over `x(input)`, with these likelihoods for its outputs."""
    kernel, mean, _, inducing = snapshot.gp.sketch(snapshot.gp.tree)
    latents, W = latent_kernels(kernel, len(inducing)), mixing_weights(kernel)
    gains = f.scale if W is None else np.ones(len(latents))
    latents = [_kernel(latent, x, gain) for latent, gain in zip(latents, gains)]
    if W is not None:
        kernel.kernels, kernel.W = latents, moved_value(W, f.scale[:, None])
    else:
        several = sketch(kernels.SeparateIndependent, active_dims=slice(None), kernels=latents)
        kernel = several if len(latents) > 1 else latents[0]
    likelihood = HeterogeneousLikelihood(likelihoods) if len(likelihoods) > 1 else likelihoods[0]
    raw = {id(Z): free(x(Z.array)) for Z in inducing}
    mean = _mean(mean, x, f.offset, f.scale)
    gp = Spec.of(kernel, mean, likelihood, [raw[id(Z)] for Z in inducing])
    jitter = snapshot.jitter
    jitter = jitter * gains[:, None] ** 2 if isinstance(jitter, np.ndarray) else jitter
    return replace(snapshot, gp=gp, jitter=jitter)


def moved_value(value: Value, gain: float | Array, shift: float | Array = 0.0) -> Value:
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


def _kernel(kernel: kernels.Kernel, x: Scaler, gain: float) -> kernels.Kernel:
    if x.changes_nothing and gain == 1:
        return kernel
    if type(kernel) is kernels.Sum:
        parts = [_kernel(part, x, gain) for part in kernel.kernels]
        return sketch(kernels.Sum, active_dims=kernel.active_dims, kernels=parts)
    if type(kernel) not in (*PROFILES, kernels.White):
        return Rescaled(kernel, x.offset, x.scale, np.array(gain**2))
    fields = attributes(kernel) | {"variance": moved_value(kernel.variance, gain**2)}
    if "lengthscales" in fields:
        fields["lengthscales"] = moved_value(kernel.lengthscales, x.scale[kernel.active_dims])
    return sketch(type(kernel), **fields)


def _mean(mean: functions.Function, x: Scaler, shift: Array, gain: Array) -> functions.Function:
    if type(mean) is functions.Zero:
        return sketch(functions.Constant, c=free(shift)) if shift.any() else mean
    if type(mean) is functions.Constant:
        return sketch(functions.Constant, c=moved_value(mean.c, gain, shift))
    if type(mean) is functions.Linear and x.changes_nothing:
        return sketch(
            functions.Linear, A=moved_value(mean.A, gain), b=moved_value(mean.b, gain, shift)
        )
    return RescaledFunction(mean, x.offset, x.scale, shift, gain)
