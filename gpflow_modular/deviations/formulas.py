"""A site of the mixed model, and what it predicts: one set of formulas for NumPy and TensorFlow.

With `v` the whitened inducing values, the function of site `k` is `mean + φ(x)ᵀ v + l(x)`. Its
local part `l` is independent of the other sites', and has the kernel

    k_local = (k_g − φᵀφ) + k_deviation + regional_weight · k_regional

The first term is the part of the shared function that `Z*` leaves out. The last is the detail of a
region that the module has to itself: see `stack.py`.
"""

from typing import NamedTuple

from ..aliases import Numbers
from ..core.conditional import SharedFunction
from .stack import Stack, own_interpolation, regional_covariance

# On the diagonal of `K − Q`, which is a difference of large numbers, as a share of `K`.
NUGGET = 1e-10


class Conditioned(NamedTuple):
    """Sites with their local part integrated out, which leaves `y = R Φ v + N(0, I)`."""

    # Its `R` and `y` are whitened, and its `y` has the mean function taken off.
    stack: Stack
    # `Φ = φ(Z)`, `[..., m, F]`, and `k_local(Z, Z)`.
    features: Numbers
    local: Numbers
    # `−½ log |C|`, where `C = I + R k_local(Z, Z) Rᵀ` is the covariance that was whitened.
    log_scale: Numbers


class Prediction(NamedTuple):
    """`f_k(X) = mean(X) + shift + features · v + N(0, local)`, given the site's evidence."""

    shift: Numbers
    features: Numbers
    local: Numbers
    # Anything that is added to `f_k`, as `φᵀ v` is, counts by `direct [..., n, 1]` at `X` and by
    # `weights [..., n, m]` at the site's points.
    direct: Numbers
    weights: Numbers


def whitened(shared: SharedFunction, stack: Stack, local: Numbers) -> tuple[Stack, Numbers]:
    """`L⁻¹ R` and `L⁻¹ (y − R mean(Z))`, where `L Lᵀ = I + R local Rᵀ`, and `−log |L|`."""
    ops, R = shared.ops, stack.R
    widened = R @ local @ ops.transpose(R)
    whitener = shared.ops.whitener(widened + ops.eye_like(widened) * (1 + 1e-12 * widened))
    residual = stack.y - ops.dot(R, shared.mean(stack.Z)[..., None, :])
    stack = stack._replace(R=whitener @ R, y=ops.dot(whitener, residual[..., None, :]))
    return stack, ops.sum(ops.log(ops.diagonal(whitener)), -1)


def condition(shared: SharedFunction, stack: Stack) -> Conditioned:
    """Integrate the local part out of each site of the stack."""
    ops, deviation = shared.ops, shared.deviation
    features, K = shared.features(stack.Z), shared.covariance(stack.Z)
    local = K - features @ ops.transpose(features) + NUGGET * ops.eye_like(K) * K
    local += deviation.kernel.covariance(stack.Z)
    local += deviation.regional_weight * regional_covariance(ops, stack, stack.Z, False)[0]
    stack, log_scale = whitened(shared, stack, local)
    return Conditioned(stack, features, local, log_scale)


def expected_log_site(shared: SharedFunction, stack: Stack) -> Numbers:
    """`Σ_k E_q[log N(y_k | R_k Φ_k v, C_k)]`, without the terms in `2π` and the sites' `c`."""
    site = condition(shared, stack)
    ops, observed = shared.ops, site.stack.R @ site.features
    misfit, doubt = site.stack.y - ops.dot(observed, shared.weights), shared.doubt(observed)
    return ops.sum(site.log_scale) - 0.5 * (ops.sum(misfit * misfit) + ops.sum(doubt * doubt))


def at_site(
    shared: SharedFunction, site: Conditioned, X: Numbers, features: Numbers, full: bool = False
) -> Prediction:
    """The site's function at `X [..., n, D]`, from `φ(X)`. A new site is one with `R = 0`.

    What is predicted is `direct · f_k(X) + interpolation · f_k(Z)`, plus the error of that
    interpolation. Unless the module has its region to itself, that is just `f_k(X)`. Its local
    part is conditioned on the site as in any GP regression.

    :param full: whether `local` is a covariance `[..., n, n]`, or only its diagonal.
    """
    ops, stack, T, deviation = shared.ops, site.stack, shared.ops.transpose, shared.deviation

    def pair(left: Numbers, right: Numbers) -> Numbers:
        return left @ T(right) if full else ops.dot(left, right)

    # `k_local` between `X` and `Z`, and within `X`.
    regional, within = regional_covariance(ops, stack, X, full)
    between = shared.covariance(X, stack.Z) - features @ T(site.features)
    between += deviation.kernel.covariance(X, stack.Z) + deviation.regional_weight * regional
    prior, within = shared.variance(X), deviation.regional_weight * within
    variance = ops.maximum(prior - ops.dot(features, features), 0.0) + NUGGET * prior
    variance += deviation.kernel.variance(X) + stack.unresolved[..., None]
    if full:  # the exact diagonal holds any White term, and no rounding of the distances
        K = shared.covariance(X) - features @ T(features) + deviation.kernel.covariance(X)
        variance = K * (1 - ops.eye_like(K)) + ops.eye_like(K) * variance[..., None]

    direct, interpolation, error = own_interpolation(ops, stack, X, full)
    between, interpolated = direct * between, interpolation @ site.local
    gain = (between + interpolated) @ T(stack.R)
    local = pair(direct, direct) * (variance + within) + error - pair(gain, gain)
    local += pair(interpolation, between + interpolated) + pair(between, interpolation)
    shift = ops.dot(gain, stack.y[..., None, :]) + (direct[..., 0] - 1) * shared.mean(X)
    shift += ops.dot(interpolation, shared.mean(stack.Z)[..., None, :])
    weights = interpolation - gain @ stack.R
    return Prediction(shift, direct * features + weights @ site.features, local, direct, weights)
