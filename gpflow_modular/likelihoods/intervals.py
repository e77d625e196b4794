"""Quantiles of an observation: of the likelihood's mixture over the uncertain functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gpflow import likelihoods as stock
from gpflow.quadrature.gauss_hermite import ndgh_points_and_weights
from scipy import special

from ..inputs import Array
from .continuous import Beta, Gamma, HetGaussian

# Each family as a CDF in (y, conditional mean, conditional variance), which any link provides.
Cdf = Callable[[Array, Array, Array], Array]


def central_interval(
    likelihood: Any, X: Array, f_mean: Array, f_var: Array, mean: Array, var: Array
) -> tuple[Array, Array]:
    """The central 95% of `y`. A likelihood of unknown family gets `mean ± 1.96 sd`."""
    half = special.ndtri(0.975) * np.sqrt(var)
    family = _family(likelihood)
    if family is None:
        return mean - half, mean + half
    from scipy.optimize.elementwise import bracket_root, find_root

    cdf, to_y = family
    weights, m, v = _mixture(likelihood, X, f_mean, f_var)
    middle, rows = m @ weights, np.arange(len(X))
    width = np.sqrt(v) @ weights + np.abs(m - middle[:, None]) @ weights

    def excess(z: Array, row: Array, probability: float) -> Array:
        y = to_y(z, middle[row], width[row])
        return cdf(y[..., None], m[row], v[row]) @ weights - probability

    bounds = []
    for probability, start in (0.025, -2.5), (0.975, 1.5):
        with np.errstate(all="ignore"):
            args = rows, probability
            bracket = bracket_root(excess, start, start + 1, args=args).bracket
            z = find_root(excess, bracket, args=args, tolerances={"xatol": 1e-5}).x
        y = to_y(z, middle, width)
        bounds.append(np.maximum(np.ceil(y - 1), 0) if isinstance(likelihood, stock.Poisson) else y)
    return bounds[0], bounds[1]


def _mixture(likelihood: Any, X: Array, mean: Array, var: Array) -> tuple[Array, Array, Array]:
    """Weights `[S]` of a grid over the functions, and the moments `[N, S]` of y at each node."""
    if isinstance(likelihood, HetGaussian):  # f integrates out exactly
        nodes, weights = (np.ravel(a) for a in ndgh_points_and_weights(1, 20))
        v = var[:, :1] + np.exp(mean[:, 1:] + np.sqrt(var[:, 1:]) * nodes)
        return weights, np.broadcast_to(mean[:, :1], v.shape), v
    count = mean.shape[1]
    nodes, weights = map(np.asarray, ndgh_points_and_weights(count, 40 if count == 1 else 12))
    kept = weights[:, 0] > 1e-6
    F = mean[:, None] + np.sqrt(var)[:, None] * nodes[kept]
    inputs, flat = np.repeat(X, kept.sum(), 0), F.reshape(-1, count)
    m = np.reshape(likelihood.conditional_mean(inputs, flat), F.shape[:2])
    if isinstance(likelihood, stock.StudentT):  # its variance may be infinite; its scale is not
        v = np.broadcast_to(np.square(likelihood._scale(X)), m.shape)
    else:
        v = np.reshape(likelihood.conditional_variance(inputs, flat), F.shape[:2])
    return weights[kept, 0] / weights[kept].sum(), m, v


def _family(likelihood: Any) -> tuple[Cdf, Cdf] | None:
    """The CDF, and a map onto the support from a standard score, a middle and a width."""
    if isinstance(likelihood, HetGaussian):
        return lambda y, m, v: special.ndtr((y - m) / np.sqrt(v)), _on_line
    if isinstance(likelihood, stock.StudentT):
        return lambda y, m, v: special.stdtr(likelihood.df, (y - m) / np.sqrt(v)), _on_line
    if isinstance(likelihood, stock.Poisson):  # P(count < y), continued between whole numbers
        return lambda y, m, v: special.gammaincc(y, m), lambda z, m, w: _positive(z, m + 1, w + 1)
    if isinstance(likelihood, Gamma | stock.Gamma | stock.Exponential):
        return lambda y, m, v: special.gammainc(m * m / v, y * m / v), _positive
    if isinstance(likelihood, Beta | stock.Beta):
        return _beta_cdf, lambda z, m, w: special.expit(special.logit(m) + z * w / (m * (1 - m)))
    return None


def _on_line(z: Array, middle: Array, width: Array) -> Array:
    return middle + z * width


def _positive(z: Array, middle: Array, width: Array) -> Array:
    return middle * np.exp(z * np.log1p(width / middle))


def _beta_cdf(y: Array, m: Array, v: Array) -> Array:
    m = np.clip(m, 1e-12, 1 - 1e-12)
    precision = np.clip(m * (1 - m) / v - 1, 1e-12, 1e12)
    return special.betainc(m * precision, (1 - m) * precision, y)
