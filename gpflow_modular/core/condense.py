"""Condense evidence into one site for each function, on the inducing points of a trained GP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gpflow.likelihoods import Likelihood

from .. import policy
from ..aliases import Array
from ..data.inputs import spread
from ..numerics.linalg import T, invert_lower
from . import traced
from .blocks import Block, Factors, RowBlock, SiteBlock
from .bound import reducers, score
from .interpolation import Regression
from .posterior import Posterior
from .prior import Prior
from .projection import Passes, Projection, project
from .site import Site


class Scatter(NamedTuple):
    """How the rows lay about a site. All are variances of `f` but two, and 0 where unknown."""

    # What the module's kernel leaves open between its points, on average over the rows.
    missed: float = 0.0
    # The noise that the site was weighed by, and that which its residuals show.
    noise: float = 0.0
    residual: float = 0.0
    # The residuals' degrees of freedom, and their correlation between neighbouring rows.
    freedom: float = 0.0
    echo: float = 0.0


@dataclass(frozen=True, eq=False)
class Condensed:
    """A batch's sites, a block for each function, and each row's leverage `[B, N]`."""

    sites: list[SiteBlock]
    leverage: Array
    # The fields of `Scatter`, `[B, J, ·]`.
    scatter: Array

    def of(self, problem: int) -> tuple[Site, ...]:
        return tuple(block.site[problem, 0].trimmed() for block in self.sites)


def exact_factors(prior: Prior, blocks: Sequence[Block]) -> list[Factors] | None:
    """Those of `matching_factors`, if they do not depend on `q`."""
    if prior.structure.has_white or not all(block.conjugate for block in blocks):
        return None
    return [block.factors(prior.values, None) for block in blocks]


def matching_factors(
    prior: Prior,
    q: Posterior,
    blocks: Sequence[Block],
    predict: Callable[[Array], Sequence[Array]] | None = None,
) -> tuple[Array, list[Factors]]:
    """The expected log-likelihood at `q`, and factors with its slopes but no negative curvature.

    :param predict: gives the rows' marginals `[n, J]`, if not those of `q`.
    """
    reducing = reducers(prior, q)
    white = np.einsum("bjq,bq->bj", prior.W**2, prior.white())[:, None, :, None]

    def of(index: int, view: Projection) -> tuple[Array, Factors]:
        block = view.block
        mean, var, _ = view.marginals(q, reducing)
        if isinstance(block, SiteBlock):
            return block.score(prior.values, mean, var).value, block.factors(prior.values, None)
        if predict:
            mean, var = (part.T[None] for part in predict(block.points[0]))
        var = np.maximum(var, 1e-12 * prior.variances[..., None])
        scored = block.score(prior.values, mean, var)
        if scored.factors is not None:
            _floor_curvature(prior, block, scored.factors, mean, var)
        factors = block.factors(prior.values, scored.factors)
        # A White term is noise between the rows and the smooth function that the site speaks of.
        return scored.value, factors / (1 + white * factors[:, :1]) if white.any() else factors

    values, factors = zip(*Passes(lambda b: Projection(prior, b), blocks, 1 << 30).map(of))
    return np.sum(values, 0), list(factors)


def _expected_curvature(likelihood: Likelihood, mean: tf.Tensor, var: tf.Tensor) -> tf.Tensor:
    return likelihood.expected_curvature(mean, var)


def _floor_curvature(
    prior: Prior, rows: RowBlock, factors: Factors, mean: Array, var: Array
) -> None:
    """Raise `β` row by row, and `t` with it, so that each row's slope at the mean stays."""
    for d, output in enumerate(prior.structure.outputs):
        span, weight = output.functions, rows.weight[:, d, None]
        beta = factors[:, 0, span]
        if output.family.expected_curvature:
            cells = T(mean[:, span]), T(var[:, span])
            beta = weight * T(
                traced.call(output.node, _expected_curvature, prior.values, *cells)[0]
            )
        beta = np.maximum(beta, weight * policy.LEAST_CURVATURE / prior.variances[:, span, None])
        factors[:, 1, span] += (beta - factors[:, 0, span]) * mean[:, span]
        factors[:, 0, span] = beta


def condense(
    prior: Prior, blocks: Sequence[Block], factors: Sequence[Factors], linear: bool = False
) -> Condensed:
    """Sites with `RᵀR = Σ β w wᵀ` and `Rᵀy = Σ t w`, in the raw units of `f`."""
    functions = range(prior.structure.functions)
    fits = (Regression(prior, function, blocks, factors, linear) for function in functions)
    sites, leverage, scatter = zip(*map(_condense_one, fits))
    return Condensed(list(sites), np.max(leverage, 0), np.stack(scatter, 1))


def _condense_one(fit: Regression) -> tuple[SiteBlock, Array, Array]:
    weights, evidence, count = fit.weights, fit.evidence, len(fit.shift)
    strengths, directions, shift = fit.strengths, fit.directions, fit.shift
    R = fit.root * T(directions) @ weights.whitener
    y = fit.inverse @ shift + R @ T(weights.mean(weights.Z))

    site = SiteBlock(weights.function, Site(weights.Z, R, y[..., 0])[:, None])
    if not any(isinstance(block, RowBlock) for block, _ in evidence):
        return site, np.zeros((count, 0)), np.zeros((count, len(Scatter._fields)))
    fitted = T(directions @ (T(directions) @ shift / (1 + strengths[..., None])))

    def of_rows(index: int, A: Array) -> Array | None:
        block, factors = evidence[index]
        if not isinstance(block, RowBlock):
            return None
        beta, t = factors[:, 0], factors[:, 1]
        predicted = (fitted @ A + weights.mean(block.points))[:, 0]
        residual = np.where(beta > 0, (t - beta * predicted) / np.sqrt(beta), 0)
        missed = beta * weights.missed(block.points, A)
        return np.stack([beta, residual, fit.leverage(index, A), missed])

    row_blocks = [(a, b) for a, (b, _) in zip(fit.passes.map(of_rows), evidence) if a is not None]
    beta, residual, leverage, missed = np.concatenate([arrays for arrays, _ in row_blocks], 2)
    rows, total = np.count_nonzero(beta, 1), beta.sum(1)
    freedom = np.maximum(rows - np.maximum(np.sum(strengths / (1 + strengths), 1), 1), 0)
    variance, noise = weights.variance[:, 0], rows / total
    missed = np.maximum(missed.sum(1) / total, policy.ROUGHNESS * variance)
    if weights.metric is not None:
        missed = np.minimum(missed, policy.LINEAR_MISSED * noise)
    scatter = [  # the fields of `Scatter`
        missed,
        noise,
        noise * np.sum(residual**2, 1) / freedom,
        freedom,
        _echo(row_blocks[0][1].points, row_blocks[0][0][1], policy.echo_pairs(rows)),
    ]
    return site, leverage, np.nan_to_num(np.stack(scatter, 1), posinf=0)


def neighbouring(X: Array, seen: Array, values: Array, pairs: Array) -> tuple[Array, Array]:
    """The values `[B, n]` of so many rows that are `seen`, and those of each one's nearest row.

    Both are 0 past a problem's own number of pairs.
    """
    rows, probes, sd = seen.sum(1)[:, None], np.arange(pairs.max()), spread(X)[:, None]
    counted = (probes < pairs[:, None]) & (rows > 1)
    places = np.minimum(probes * rows // np.maximum(pairs, 1)[:, None], X.shape[1] - 1)
    probes = np.take_along_axis(np.argsort(~seen, 1, kind="stable"), places, 1)
    x = (X - X[:, :1]) / np.where(sd > 0, sd, np.inf)
    near = np.take_along_axis(x, probes[..., None], 1) @ T(x)
    near -= np.where(seen, 0.5 * np.einsum("bnd,bnd->bn", x, x), np.inf)[:, None]
    np.put_along_axis(near, probes[..., None], -np.inf, 2)
    probed, nearest = (np.take_along_axis(values, i, 1) for i in (probes, near.argmax(2)))
    return np.where(counted, probed, 0), np.where(counted, nearest, 0)


def _echo(X: Array, residual: Array, pairs: Array) -> Array:
    """The correlation between some rows' residuals and their nearest rows'. Noise has none."""
    probed, nearest = neighbouring(X, residual != 0, residual, pairs)
    return 2 * np.sum(probed * nearest, 1) / np.sum(probed**2 + nearest**2, 1)


def ratio_site(prior: Prior, q: Posterior) -> tuple[Site, float]:
    """The site `q/p` of one single-function GP, and the `c` that makes `E_q[log t]` its KL."""
    mean, root, whitener = q.mean[0, 0], q.root[0, 0], prior.whiteners[0][0]
    directions, sds, _ = np.linalg.svd(root)
    strengths = np.maximum(sds**-2 - 1, policy.LEAST_CURVATURE)
    along = directions.T @ mean
    R = np.sqrt(strengths)[:, None] * directions.T @ whitener
    y = (1 + strengths) * along / np.sqrt(strengths)
    constant = q.kl()[0] + 0.5 * np.sum(along**2 / strengths + strengths * sds**2)
    y = y + R @ prior.structure.mean(prior.values, prior.Z[0], [0])[0][0, 0]
    if white := prior.white()[0, 0]:
        blur = invert_lower(np.linalg.cholesky(np.eye(len(R)) + white * R @ R.T))
        R, y, constant = blur @ R, blur @ y, constant + np.log(np.diag(blur)).sum()
    return Site(prior.Z[0][0].copy(), R, y), float(constant)


def site_constant(prior: Prior, q: Posterior, sites: Sequence[SiteBlock], expected: Array) -> Array:
    """The `c` at which the sites give the GP's own prediction its expected log-likelihood."""
    return expected - score(prior, project(prior, sites), q)[0]


def function_moments(prior: Prior, q: Posterior) -> Array:
    """Each function's level and its variance about it, over the inducing points: `[B, J, 2]`."""
    Z = prior.Z[0]
    nothing = np.zeros((len(Z), 0, 0))
    view = Projection(prior, RowBlock(prior.structure, Z, nothing, nothing))
    mean, var, _ = view.marginals(q, reducers(prior, q))
    variance = np.maximum(mean.var(2) + var.mean(2), 1e-9 * prior.variances)
    return np.stack([mean.mean(2), variance], -1)
