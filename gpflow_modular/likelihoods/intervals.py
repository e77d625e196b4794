"""Quantiles of an observation: of the likelihood's mixture over the uncertain functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gpflow import likelihoods as stock
from scipy import special

from ..blueprint import inherits, quadrature
from ..inputs import Array
from .continuous import Beta, Gamma, HetGaussian
from .tabulated import on_fractions, on_positive, quantiles, support_of

_TAILS = np.array([0.025, 0.975])
# A subclass that keeps these methods is of its base's family.
_DENSITY = "log_prob", "_log_prob", "_scalar_log_prob", "_distribution"

# Each family as a CDF in (y, conditional mean, conditional variance), which any link provides.
Cdf = Callable[[Array, Array, Array], Array]


def central_interval(
    likelihood: Any, X: Array, f_mean: Array, f_var: Array, mean: Array, var: Array
) -> tuple[Array, Array]:
    """The central 95% of `y`. Real targets of an unknown family get `mean ± 1.96 sd`."""
    family = _family(likelihood)
    if family is None:
        bounds = mean[:, None] + special.ndtri(_TAILS) * np.sqrt(var)[:, None]
        if likelihood is not None and len(X):
            bounds = _within_support(likelihood, X, f_mean, f_var, bounds)
        return bounds[:, 0], bounds[:, 1]
    from scipy.optimize.elementwise import bracket_root, find_root

    cdf, to_y = family
    weights, _, m, v = _mixture(likelihood, X, f_mean, f_var)
    middle, rows = m @ weights, np.arange(len(X))
    width = np.sqrt(v) @ weights + np.abs(m - middle[:, None]) @ weights

    def excess(z: Array, row: Array, probability: float) -> Array:
        y = to_y(z, middle[row], width[row])
        return cdf(y[..., None], m[row], v[row]) @ weights - probability

    ends = []
    for probability, start in zip(_TAILS, (-2.5, 1.5)):
        with np.errstate(all="ignore"):
            args = rows, probability
            bracket = bracket_root(excess, start, start + 1, args=args).bracket
            z = find_root(excess, bracket, args=args, tolerances={"xatol": 1e-5}).x
        y = to_y(z, middle, width)
        ends.append(np.maximum(np.ceil(y - 1), 0) if isinstance(likelihood, stock.Poisson) else y)
    return ends[0], ends[1]


@np.errstate(all="ignore")
def _within_support(likelihood: Any, X: Array, mean: Array, var: Array, rough: Array) -> Array:
    """Bounds `[N, 2]` from the likelihood's own density. `rough` ones serve where it has none."""
    support = support_of(likelihood, X)
    if support == "real":
        return rough
    found = quantiles(likelihood, support, X, _mixture(likelihood, X, mean, var), _TAILS)
    rough = np.maximum(np.round(rough), 0) if support == "counts" else rough
    return np.where(np.isnan(found), rough, found)


def _mixture(
    likelihood: Any, X: Array, mean: Array, var: Array
) -> tuple[Array, Array, Array, Array]:
    """Weights `[S]` and nodes `[N, S, J]` of a grid over the functions, and y's moments at each."""
    if inherits(likelihood, HetGaussian, *_DENSITY):  # f integrates out exactly
        grid = quadrature(1, 20)
        g = mean[:, 1:] + np.sqrt(var[:, 1:]) * np.ravel(grid.Z)
        m = np.broadcast_to(mean[:, :1], g.shape)
        return np.ravel(grid.dZ), np.stack([m, g], -1), m, var[:, :1] + np.exp(g)
    count = mean.shape[1]
    grid = quadrature(count, 40 if count == 1 else 12)
    nodes, weights = np.asarray(grid.Z), np.asarray(grid.dZ)
    kept = weights[:, 0] > 1e-6
    F = mean[:, None] + np.sqrt(var)[:, None] * nodes[kept]
    inputs, flat = np.repeat(X, kept.sum(), 0), F.reshape(-1, count)
    m = np.reshape(likelihood.conditional_mean(inputs, flat), F.shape[:2])
    if inherits(likelihood, stock.StudentT, *_DENSITY):  # its variance may be infinite
        v = np.broadcast_to(np.square(likelihood._scale(X)), m.shape)
    else:
        v = np.reshape(likelihood.conditional_variance(inputs, flat), F.shape[:2])
    return weights[kept, 0] / weights[kept].sum(), F, m, v


def _family(likelihood: Any) -> tuple[Cdf, Cdf] | None:
    """The CDF, and a map onto the support from a standard score, a middle and a width."""
    if inherits(likelihood, HetGaussian, *_DENSITY):
        return lambda y, m, v: special.ndtr((y - m) / np.sqrt(v)), _on_line
    if inherits(likelihood, stock.StudentT, *_DENSITY):
        return lambda y, m, v: special.stdtr(likelihood.df, (y - m) / np.sqrt(v)), _on_line
    if inherits(likelihood, stock.Poisson, *_DENSITY):  # P(count < y), continued between counts
        return lambda y, m, v: special.gammaincc(y, m), lambda z, m, w: on_positive(z, m + 1, w + 1)
    if inherits(likelihood, (Gamma, stock.Gamma, stock.Exponential), *_DENSITY):
        return lambda y, m, v: special.gammainc(m * m / v, y * m / v), on_positive
    if inherits(likelihood, (Beta, stock.Beta), *_DENSITY):
        return _beta_cdf, on_fractions
    return None


def _on_line(z: Array, middle: Array, width: Array) -> Array:
    return middle + z * width


def _beta_cdf(y: Array, m: Array, v: Array) -> Array:
    m = np.clip(m, 1e-12, 1 - 1e-12)
    precision = np.clip(m * (1 - m) / v - 1, 1e-12, 1e12)
    return special.betainc(m * precision, (1 - m) * precision, y)
