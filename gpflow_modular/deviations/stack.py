"""Many sites of the mixed model as padded arrays, and what each takes from its module's kernel.

That kernel is used only as far as the module has its region to itself, or shares it with a small
part of all modules, which is its `solitude`. Where the sites of a study overlap, it is not used.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import policy
from ..aliases import Array, Numbers
from ..core.site import Site
from ..data.inputs import spread
from ..numerics.linalg import T, diagonal
from ..numerics.ops import NUMPY, Ops
from .witness import Witness


class Stack(NamedTuple):
    """Weighed sites with leading axes `[...]`: `Z [..., m, D]`, `R [..., r, m]`, `y [..., r]`."""

    Z: Numbers
    R: Numbers
    y: Numbers
    # The fields of the module's `OwnKernel`, with a rate of 0 for each input that it has constant.
    shape: Numbers
    variance: Numbers
    rates: Numbers
    solitude: Numbers
    # The variance that its interpolation leaves at a typical row, or 0 if that is not known.
    missed: Numbers
    # The variance of `f` that the module's points are too few to see.
    unresolved: Numbers
    # The inverse Cholesky factor of the kernel that interpolates, `[..., m, m]`.
    whitener: Numbers = None
    # Under the rough kernel `K`, `slopesᵀ f(Z)` are the whitened slopes of `f` over the points,
    # and `by_slope = K slopes`. Both are `[..., m, D]`.
    slopes: Numbers = None
    by_slope: Numbers = None

    @classmethod
    def of(cls, witnesses: Sequence[Witness]) -> "Stack":
        sites = Site.stack([witness.weighed for witness in witnesses])
        sizes = np.array([len(witness.site.Z) for witness in witnesses])
        is_point = np.arange(sites.Z.shape[1]) < sizes[:, None]
        stack = cls(*sites.arrays, *map(np.array, zip(*map(_own_terms, witnesses))))
        K = _interpolating(NUMPY, stack, sites.Z, sites.Z)
        diagonal(K)[:] += np.where(is_point, 1e-10, 1e30)  # padding gets no weight
        slopes, by_slope = _slopes(stack, is_point[..., None])
        return stack._replace(whitener=NUMPY.whitener(K), slopes=slopes, by_slope=by_slope)


def regional_covariance(ops: Ops, stack: Stack, X: Numbers, full: bool) -> tuple[Numbers, Numbers]:
    """`k_regional` between `X [..., n, D]` and the site's points, and within `X`.

    It is a Matérn-½ kernel with the module's own variance and lengthscales, as real maps are
    rougher than the kernel that few points favour. It is conditioned on having no slope over the
    site's points, so a site's own estimate of a linear effect never sets that effect's prior.

    :param full: whether the second is a covariance, or only its diagonal.
    """
    size, rough = (stack.solitude * stack.variance)[..., None], _rough(ops, stack, X, stack.Z)
    sloping = rough @ stack.slopes
    between = size[..., None] * (rough - sloping @ ops.transpose(stack.by_slope))
    if not full:
        return between, size * (1 - ops.dot(sloping, sloping))
    return between, size[..., None] * (_rough(ops, stack, X, X) - sloping @ ops.transpose(sloping))


def own_interpolation(
    ops: Ops, stack: Stack, X: Numbers, full: bool
) -> tuple[Numbers, Numbers, Numbers]:
    """The weights on `f(X)`, `[..., n, 1]`, those on `f(Z)`, and the (co)variance that they miss.

    A module fitted its rows through its own interpolation between its points, so among those rows
    that predicts best. It gives way to `f(X)` itself where its error outgrows that at the rows,
    and wherever an input that the module had constant has another value.
    """
    projected = _interpolating(ops, stack, X, stack.Z) @ ops.transpose(stack.whitener)
    variance, missed = stack.variance[..., None], policy.REACH * stack.missed[..., None]
    error = variance * (1 + policy.ROUGHNESS + policy.LEVEL_WEIGHT - ops.dot(projected, projected))
    is_constant = ops.indicator(stack.rates == 0)[..., None, :]
    unmoved = ops.dot(ops.indicator(stack.Z[..., :1, :] != X), is_constant) == 0
    share = stack.solitude[..., None] * ops.indicator(unmoved & (missed > 0))
    share = share / (1 + (error / (missed + 1e-100)) ** 2)
    direct, weights = (1 - share)[..., None], share[..., None] * (projected @ stack.whitener)
    if not full:
        return direct, weights, share * (2 - share) * error
    root = ops.sqrt(share * (2 - share) * variance + 1e-300)[..., None]
    K = _interpolating(ops, stack, X, X) - projected @ ops.transpose(projected)
    return direct, weights, root * K * ops.transpose(root)


def _own_terms(witness: Witness) -> tuple[Array | float, ...]:
    """The fields of a `Stack` from `shape` to `unresolved`."""
    (shape, variance, rates), weighing = witness.kernel, witness.weighing
    rates = rates * witness.site.varies if witness.rows else rates
    missed = min(witness.scatter.missed, policy.MOST_MISSED * variance) * (not witness.flat)
    return shape, variance, rates, weighing.solitude, missed, weighing.unresolved


def _distances(ops: Ops, stack: Stack, X: Numbers, Z: Numbers) -> Numbers:
    """In the module's lengthscales. They stay above 0, so that their root has a slope."""
    x, z = ((points - Z[..., :1, :]) * stack.rates[..., None, :] for points in (X, Z))
    squares = ops.dot(x, x)[..., None] + ops.dot(z, z)[..., None, :] - 2 * x @ ops.transpose(z)
    return ops.sqrt(ops.maximum(squares, 1e-12))


def _interpolating(ops: Ops, stack: Stack, X: Numbers, Z: Numbers) -> Numbers:
    """The module's own correlation, with a trace of roughness as its site had.

    The constant makes the weights sum to about 1.
    """
    r, c = _distances(ops, stack, X, Z), [stack.shape[..., i, None, None] for i in range(4)]
    own = (1 + r * (c[0] + c[1] * r)) * ops.exp(r * (-c[2] - c[3] * r))
    return own + policy.ROUGHNESS / (1 + r) + policy.LEVEL_WEIGHT


def _rough(ops: Ops, stack: Stack, X: Numbers, Z: Numbers) -> Numbers:
    rate = policy.REGIONAL_RATE * stack.shape[..., 4, None, None]
    return ops.exp(-rate * _distances(ops, stack, X, Z))


def _slopes(stack: Stack, is_point: Array) -> tuple[Array, Array]:
    """`B (Bᵀ K B)^(−½)` and `K` times that, where `B` holds each site's centred points."""
    sd, moved = spread(stack.Z)[:, None], stack.Z - stack.Z[:, :1]
    centre = moved.sum(1, keepdims=True) / is_point.sum(1, keepdims=True)
    B = (moved - centre) * is_point / np.where(sd > 0, sd, np.inf)
    by_slope = _rough(NUMPY, stack, stack.Z, stack.Z) @ B
    variances, directions = np.linalg.eigh(T(B) @ by_slope)
    seen = variances > 1e-10 * variances[:, -1:]
    root = directions / np.sqrt(np.where(seen, variances, np.inf))[:, None]
    return B @ root, by_slope @ root
