"""A site under deviations, and what it predicts: one set of formulas for NumPy and TensorFlow.

With `v` the whitened inducing values, a site's function is `mean + φ(x)ᵀ v + offset + l(x)`. The
local part `l` holds the rest of the deviation, and all of the shared function that `Z*` leaves out.
"""

from typing import NamedTuple

from .. import policy
from ..aliases import Numbers
from ..core.conditional import SharedFunction
from ..numerics.ops import Ops
from .model import Deviations, Spread
from .witness import OwnKernel, Stack

# On the diagonal of `K − Q`, which is a difference of large numbers, as a share of `K`.
NUGGET = 1e-10
# On that of a module's own kernel, as in its site.
_JITTER = 1e-6


class Conditioned(NamedTuple):
    """A `Stack` whose `R` and `y` are whitened by the noise that the local part adds."""

    stack: Stack
    features: Numbers
    local: Numbers
    # Half the log determinant of that noise's precision.
    log_scale: Numbers


class Prediction(NamedTuple):
    """Beside `mean + φᵀ E[v]`. The shared part's doubt comes on top of `local`."""

    shift: Numbers
    features: Numbers
    local: Numbers
    # A factor on the site's share of the row: its module's own error tells where its rows end,
    # which gains up to 0.02 nats a row on rough maps.
    support: Numbers


def squared_gaps(ops: Ops, rates: Numbers, X: Numbers, Z: Numbers) -> Numbers:
    x, z = ((points - Z[..., :1, :]) * rates[..., None, :] for points in (X, Z))
    gaps = ops.dot(x, x)[..., None] + ops.dot(z, z)[..., None, :] - 2 * x @ ops.transpose(z)
    return ops.maximum(gaps, 1e-12)  # above rounding, and with a root that has a slope


def own_covariance(ops: Ops, kernel: OwnKernel, X: Numbers, Z: Numbers) -> Numbers:
    c = [kernel.shape[..., i, None, None] for i in range(4)]
    r = ops.sqrt(squared_gaps(ops, kernel.rates, X, Z))
    profile = (1 + r * (c[0] + c[1] * r)) * ops.exp(r * (-c[2] - c[3] * r))
    return kernel.variance[..., None, None] * profile


def rough_rates(kernel: OwnKernel, spread: Spread) -> Numbers:
    return kernel.rates * kernel.shape[..., 4:] / spread.stretch


def rough_covariance(
    ops: Ops, kernel: OwnKernel, spread: Spread, X: Numbers, Z: Numbers
) -> Numbers:
    decay = ops.exp(-ops.sqrt(squared_gaps(ops, rough_rates(kernel, spread), X, Z)))
    return spread.rough * kernel.variance[..., None, None] * decay


def whitened(shared: SharedFunction, stack: Stack, noise: Numbers) -> tuple[Stack, Numbers]:
    """The site of the shared function's residual, given the covariance that is added at `Z`."""
    ops, R = shared.ops, stack.R
    widened = R @ noise @ ops.transpose(R)
    whitener = shared.ops.whitener(widened + ops.eye_like(widened) * (1 + 1e-12 * widened))
    residual = stack.y - ops.dot(R, shared.mean(stack.Z)[..., None, :])
    stack = stack._replace(R=whitener @ R, y=ops.dot(whitener, residual[..., None, :]))
    return stack, ops.sum(ops.log(ops.diagonal(whitener)), -1)


def condition(shared: SharedFunction, spread: Spread, stack: Stack) -> Conditioned:
    ops, Z, kernel = shared.ops, stack.Z, stack.kernel
    features, K = shared.features(Z), shared.covariance(Z)
    local = K - features @ ops.transpose(features) + NUGGET * ops.eye_like(K) * K
    local += spread.smooth * own_covariance(ops, kernel, Z, Z)
    local += rough_covariance(ops, kernel, spread, Z, Z)
    stack, log_scale = whitened(shared, stack, local + spread.offset)
    return Conditioned(stack, features, local, log_scale)


def expected_log_site(shared: SharedFunction, spread: Spread, stack: Stack) -> Numbers:
    """`E_q[log t]` with the local part integrated out, summed over the sites, without their `c`."""
    site = condition(shared, spread, Stack(*map(shared.ops.constant, stack)))
    ops, observed = shared.ops, site.stack.R @ site.features
    misfit, doubt = site.stack.y - ops.dot(observed, shared.weights), shared.doubt(observed)
    return ops.sum(site.log_scale) - 0.5 * (ops.sum(misfit * misfit) + ops.sum(doubt * doubt))


def interpolator(shared: SharedFunction, stack: Stack) -> Numbers:
    """The whitener of the module's own kernel on its points, which gives padding no weight."""
    K = own_covariance(shared.ops, stack.kernel, stack.Z, stack.Z)
    added = stack.variance[..., None] * (_JITTER + 1e30 * stack.padding)
    return shared.ops.whitener(K + shared.ops.eye_like(K) * added[..., None])


def at_new_site(
    shared: SharedFunction,
    deviations: Deviations,
    X: Numbers,
    features: Numbers,
    full: bool = False,
) -> Numbers:
    """The prior (co)variance of the offset and the local part."""
    ops, spread = shared.ops, deviations.spread
    usual = OwnKernel(*map(ops.constant, deviations.usual))
    local = _prior(shared, spread, usual, X, features, full)[0] + spread.offset
    return local + deviations.blur * (ops.eye_like(local) if full else 1)


def at_site(
    shared: SharedFunction,
    spread: Spread,
    site: Conditioned,
    whitener: Numbers,
    X: Numbers,
    features: Numbers,
    full: bool = False,
) -> Prediction:
    """At `X [..., n, D]`, given `φ(X)` and the site's `interpolator`.

    A site fits its rows through the module's own interpolation weights `w`. So among the rows the
    local part is `wᵀ l(Z)`, with the module's own error, and in gaps it is `l(x)` itself.
    """
    ops, stack, T = shared.ops, site.stack, shared.ops.transpose

    def pair(left: Numbers, right: Numbers) -> Numbers:
        return left @ T(right) if full else ops.dot(left, right)

    K_module = own_covariance(ops, stack.kernel, X, stack.Z)
    between = shared.covariance(X, stack.Z) - features @ T(site.features) + spread.smooth * K_module
    between += rough_covariance(ops, stack.kernel, spread, X, stack.Z)
    projected = K_module @ T(whitener)
    error = (stack.variance[..., None] - ops.dot(projected, projected)) / stack.reach[..., None]
    near_rows = 1 / (1 + error * error)
    among_rows = (stack.trust[..., None] * near_rows)[..., None]
    in_gap = 1 - among_rows

    interpolation = among_rows * (projected @ whitener)
    interpolated, between = interpolation @ site.local, in_gap * between
    gain = (interpolated + between + spread.offset) @ T(stack.R)
    followed = (gain @ stack.R) @ site.features
    shift = ops.dot(gain, stack.y[..., None, :]) - ops.dot(followed, shared.weights)

    prior, module_prior = _prior(shared, spread, stack.kernel, X, features, full)
    own_share = ops.sqrt(among_rows * (1 + in_gap) * stack.own_share[..., None, None] + 1e-30)
    local = pair(in_gap, in_gap) * prior + spread.offset - pair(gain, gain)
    local += pair(interpolation, interpolated + between) + pair(between, interpolation)
    local += pair(own_share, own_share) * (module_prior - pair(projected, projected))
    local += stack.blur[..., None] * (ops.eye_like(local) if full else 1)
    return Prediction(shift, features - followed, local, near_rows**2 + policy.LEAST_SUPPORT)


def _prior(
    shared: SharedFunction,
    spread: Spread,
    kernel: OwnKernel,
    X: Numbers,
    features: Numbers,
    full: bool,
) -> tuple[Numbers, Numbers]:
    """The (co)variance of the local part, and that of the module's own kernel."""
    ops = shared.ops
    left = ops.maximum(shared.variance(X) - ops.dot(features, features), 0.0)
    left += NUGGET * shared.variance(X)
    if not full:
        K_module = kernel.variance[..., None]
        return left + (spread.smooth + spread.rough) * K_module, K_module
    local = shared.covariance(X) - features @ ops.transpose(features)
    eye, K_module = ops.eye_like(local), own_covariance(ops, kernel, X, X)
    local += spread.smooth * K_module + rough_covariance(ops, kernel, spread, X, X)
    # The exact diagonal: it holds any White term, and no rounding of the gaps.
    variances = left + (spread.smooth + spread.rough) * kernel.variance
    return local * (1 - eye) + eye * variances, K_module * (1 - eye) + eye * kernel.variance
