"""What a meta-GP's evidence says of each function: where it lies, its size and its smoothness."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data import Dataset
from ..engine.covariance import Stationary
from ..inputs import Array, spread
from ..likelihoods.heterogeneous import function_count
from ..modules.evidence import Evidence, Member
from .placement import cluster_rows, move_off_rows, stacked_inputs
from .sizing import LIKE_LENGTHSCALES, STARTING_NOISE, Moments, Sizes

MOST_CANDIDATES = 3072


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


def survey(
    evidence: Evidence,
    outputs: Sequence[str],
    likelihoods: Sequence[Any],
    rows: Dataset | None = None,
) -> Survey:
    """The result does not depend on the order of the modules."""
    places: list[tuple[int, Array, Array]] = []
    found: list[tuple[Any, Any, Array]] = []
    finest = []
    for d, (name, likelihood) in enumerate(zip(outputs, likelihoods)):
        members, sites = evidence.members.get(name, []), evidence.sites(name)
        own = _from_rows(rows, d, likelihood)
        for offset in range(function_count(likelihood)):
            if members:
                places.append((len(found), *_precisions([each[offset] for each in sites])))
            if own:
                sizes, Z = own
                # Rows are taken to have the noise that a fit starts from.
                precision = sizes.rows[0] / len(Z) / (STARTING_NOISE * sizes.variance[0, offset])
                places.append((len(found), Z, np.full(len(Z), precision)))
            finest.append(np.zeros(evidence.columns.count))
            if members:
                level, variance, lengthscales, least = _from_members(members, offset)
                found.append((level, variance, lengthscales))
                finest[-1] = finest[-1] if own else least
            elif own:
                found.append(
                    (
                        sizes.level[0, offset],
                        sizes.variance[0, offset],
                        sizes.lengthscales[0, offset],
                    )
                )
            else:
                found.append((0.0, 1.0, np.full(evidence.columns.count, np.nan)))

    points, labels = np.unique(
        np.concatenate([Z for _, Z, _ in places]), axis=0, return_inverse=True
    )
    functions = np.concatenate([np.full(len(Z), function) for function, Z, _ in places])
    extent = spread(points)
    extent = np.where(extent > 0, extent, 1)
    every = -(-len(points) // MOST_CANDIDATES)
    points = points[::every]
    weights = np.zeros((len(found), len(points)))
    np.add.at(weights, (functions, labels // every), np.concatenate([w for *_, w in places]))
    level, variance, lengthscales = (np.array(own)[None] for own in zip(*found))
    lengthscales = np.where(np.isnan(lengthscales), extent, lengthscales)
    count = (
        sum(m.rows for own in evidence.members.values() for m in own)
        if rows is None
        else len(rows.X)
    )
    return Survey(
        Sizes(level, variance, lengthscales, np.array([count])),
        points,
        weights,
        extent,
        np.array(finest),
    )


def _precisions(sites: Sequence[Any]) -> tuple[Array, Array]:
    """The sites' inducing points, and how much evidence each stands for."""
    each = [np.abs(site.R.sum(1) @ site.R) for site in sites]
    sizes = np.array([len(own) for own in each])
    weights = np.concatenate(each)
    typical = np.repeat(np.add.reduceat(weights, np.cumsum(sizes) - sizes) / sizes, sizes)
    return np.concatenate([site.Z for site in sites]), np.clip(weights, 0.3 * typical, 3 * typical)


def _from_members(members: Sequence[Member], offset: int) -> tuple[Any, Any, Array, Array]:
    """A function's level, variance, typical lengthscales and finest ones."""
    rows = np.array([member.rows for member in members], float)
    moments = [m.module.moments[m.output.functions.start + offset] for m in members]
    levels, variances = np.array(moments).T
    level = np.average(levels, weights=rows)
    variance = np.average(variances + (levels - level) ** 2, weights=rows)

    _, sizes, sd = stacked_inputs([member.sites[offset] for member in members])
    own, likeness = (np.array(part) for part in zip(*(_lengthscales(m, offset) for m in members)))
    own = np.where(likeness[:, None] > 0, own, sd)
    # A module says nothing of a column that it holds constant, or that its kernel ignores.
    weights = rows[:, None] * ((sd > 0) & np.isfinite(own))
    typical = np.exp(np.sum(weights * np.where(weights > 0, np.log(own), 0), 0) / weights.sum(0))
    spacing = sd * (12**0.5 * sizes ** (-1 / np.maximum(np.count_nonzero(sd, 1), 1)))[:, None]
    resolved = np.minimum(spacing, 0.85 * own / likeness[:, None])
    finest = np.nanquantile(
        np.where(weights > 0, resolved, np.where(weights.any(0), np.nan, 0)), 0.25, 0
    )
    return level, variance, typical, finest


def _lengthscales(member: Member, offset: int) -> tuple[Array, float]:
    """Those of the latent that matters most to a function, with its family's factor, or else 0."""
    source, latent = member.module.source, member.output.functions.start + offset
    if source.structure.mixing is not None:
        latent = int(np.argmax(source.prior.W[0, latent] ** 2 * source.prior.latent_variances[0]))
    covariance = source.structure.covariances[latent]
    lengthscales = np.full(source.columns.count, np.nan)
    if not isinstance(covariance, Stationary):
        return lengthscales, 0.0
    lengthscales[covariance.dims] = member.values[covariance.lengthscales]
    return member.aligned(lengthscales), LIKE_LENGTHSCALES[source.structure.latents[latent].cls]


def _from_rows(rows: Dataset | None, output: int, likelihood: Any) -> tuple[Sizes, Array] | None:
    """The sizes of one output's new rows, and centres of them that are not rows themselves."""
    if rows is None or not len(seen := np.flatnonzero(~np.isnan(rows.Y[:, output]))):
        return None
    seen = np.random.default_rng(0).choice(seen, 4096, False) if len(seen) > 4096 else seen
    X, Y = rows.X[None, seen], rows.Y[None, seen, output, None]
    sizes = Sizes.of_rows([likelihood], Moments.of(X, Y))
    count = int(np.clip(len(seen) // 4, min(len(seen), 8), 256))
    Z = cluster_rows(X, np.ones(X.shape[:2]), sizes.lengthscales[:, 0], count, 0, least=0)[0]
    return sizes, move_off_rows(Z, rows.X, 0)[0]
