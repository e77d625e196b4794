"""What a meta-GP's evidence says of each function: where it lies, its size and its smoothness."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ... import policy
from ...aliases import Array
from ...data.columns import pooled_by_group
from ...data.inputs import spread
from ...deviations.witness import Witness, usual_kernel
from ...evidence.evidence import Evidence
from ..placement import stacked_inputs
from ..starts.sizing import Sizes


@dataclass(frozen=True)
class Survey:
    sizes: Sizes
    # Candidates for inducing points `[n, D]`, and each function's precision at them `[J, n]`.
    points: Array
    weights: Array
    # The sd of the inputs, or 1 for a constant column.
    extent: Array
    # The shortest squared-exponential lengthscales `[J, D]` that the evidence can speak of. A site
    # takes `f` to be smooth between its points, and would make any rougher kernel look too good.
    finest: Array


def survey(by_function: Sequence[Sequence[Witness]], evidence: Evidence) -> Survey:
    """From each function's witnesses. The result does not depend on their order."""
    sites = [(j, witness.site) for j, witnesses in enumerate(by_function) for witness in witnesses]
    points, labels = np.unique(np.concatenate([s.Z for _, s in sites]), axis=0, return_inverse=True)
    sizes = np.array([len(site.Z) for _, site in sites])
    groups = evidence.columns.groups
    extent = np.sqrt(pooled_by_group(spread(points) ** 2, groups, np.sum))
    extent = np.where(extent > 0, extent, 1)

    precision = np.abs(np.concatenate([site.precision for _, site in sites]))
    # Smooth modules have interpolation weights of both signs, so theirs is rough point by point.
    typical = np.repeat(np.add.reduceat(precision, np.cumsum(sizes) - sizes) / sizes, sizes)
    every = -(-len(points) // policy.MOST_CANDIDATES)
    weights = np.zeros((len(by_function), len(points[::every])))
    cells = np.repeat([j for j, _ in sites], sizes), labels // every
    np.add.at(weights, cells, np.clip(precision, *np.outer(policy.PRECISION_RANGE, typical)))

    finest = np.array([_finest(witnesses, extent, evidence) for witnesses in by_function])
    finest = pooled_by_group(finest, groups, np.min)
    each_size = zip(
        *(
            _size(witnesses, np.maximum(extent, least))
            for witnesses, least in zip(by_function, finest)
        )
    )
    level, variance, lengthscales = (np.array(column)[None] for column in each_size)
    lengthscales = pooled_by_group(lengthscales, groups, np.median)
    noise = [
        np.median([witness.scatter.noise for witness in witnesses] or 0)
        for witnesses in by_function
    ]
    varies = np.any([site.varies for _, site in sites], 0)
    slopes = (
        np.where(varies, policy.SLOPE_SD, policy.TRAIT_SLOPE_SD)
        * np.sqrt(variance + noise)[..., None]
        / extent
    )
    sized = Sizes(
        level,
        variance,
        lengthscales,
        np.array([evidence.rows()]),
        groups,
        slopes,
        points.mean(0)[None],
    )
    return Survey(sized, points[::every], weights, extent, finest)


def _finest(witnesses: Sequence[Witness], extent: Array, evidence: Evidence) -> Array:
    """The lower quartile of the sites' spacing, or of their own lengthscales where shorter."""
    if not witnesses:
        return 0 * extent
    _, sizes, sd = stacked_inputs([witness.site for witness in witnesses])
    # A category's rows lie apart by all of its levels together.
    spread_out = np.sqrt(pooled_by_group(sd**2, evidence.columns.groups, np.sum))
    spacing = (
        spread_out * (12**0.5 * sizes ** (-1 / np.maximum(np.count_nonzero(sd, 1), 1)))[:, None]
    )
    rates = np.array([witness.kernel.rates * witness.kernel.likeness for witness in witnesses])
    single = np.array(
        [[len(witness.site.Z) == 1 < witness.rows and not witness.flat] for witness in witnesses]
    )
    speaks = ((sd > 0) | single) & (rates > 0)
    reach = policy.RESOLVED_SCALE / np.where(speaks, rates, 1)
    if len(witnesses) == 1 and any(
        module.learned_kernel and module.name == witnesses[0].name for module in evidence.modules
    ):  # its rows chose its lengthscales, and its site alone knows no better
        spacing = reach
    # One point stands for rows within that reach, over which `f` varies no more than they do.
    within = np.array([[witness.moments[1] + witness.scatter.residual] for witness in witnesses])
    slower = np.maximum(_size(witnesses, extent)[1] / (within + 1e-300), 1) ** 0.5
    resolved = np.where(single, reach * slower, np.minimum(spacing, reach))
    resolved = np.where(speaks, resolved, np.where(speaks.any(0), np.nan, 0))
    return np.nanquantile(resolved, policy.RESOLVING_SITES, 0)


def _size(witnesses: Sequence[Witness], extent: Array) -> tuple[float, float, Array]:
    """A function's level, its variance about that, and its typical lengthscales."""
    if not witnesses:
        return 0.0, 1.0, extent
    rows = [witness.rows for witness in witnesses]
    levels, variances = np.transpose([witness.moments for witness in witnesses])
    level, rates = np.average(levels, weights=rows), usual_kernel(witnesses).rates
    variance = np.average(variances + (levels - level) ** 2, weights=rows)
    return level, variance, 1 / np.where(rates > 0, rates, 1 / extent)
