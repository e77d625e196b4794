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
from .placement import cluster_rows, move_off_rows
from .sizing import Moments, Sizes

MOST_CANDIDATES = 3072


@dataclass(frozen=True)
class Survey:
    sizes: Sizes
    # Candidates for inducing points `[n, D]`, and each function's precision at them `[J, n]`.
    points: Array
    weights: Array
    # The sd of the inputs, or 1 for a constant column.
    extent: Array


def survey(
    evidence: Evidence,
    outputs: Sequence[str],
    likelihoods: Sequence[Any],
    rows: Dataset | None = None,
) -> Survey:
    """The result does not depend on the order of the modules."""
    places: list[tuple[int, Array, Array]] = []
    found: list[tuple[Any, Any, Array]] = []
    for d, (name, likelihood) in enumerate(zip(outputs, likelihoods)):
        members, sites = evidence.members.get(name, []), evidence.sites(name)
        own = _from_rows(rows, d, likelihood)
        for offset in range(function_count(likelihood)):
            if members:
                places.append((len(found), *_precisions([each[offset] for each in sites])))
            if own:
                sizes, Z = own
                # Rows are taken to have the noise that a fit starts from.
                precision = 5 * sizes.rows[0] / len(Z) / sizes.variance[0, offset]
                places.append((len(found), Z, np.full(len(Z), precision)))
            if members:
                found.append(_from_members(members, offset))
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
    return Survey(Sizes(level, variance, lengthscales, np.array([count])), points, weights, extent)


def _precisions(sites: Sequence[Any]) -> tuple[Array, Array]:
    """The sites' inducing points, and how much evidence each stands for."""
    each = [np.abs(site.R.sum(1) @ site.R) for site in sites]
    sizes = np.array([len(own) for own in each])
    weights = np.concatenate(each)
    typical = np.repeat(np.add.reduceat(weights, np.cumsum(sizes) - sizes) / sizes, sizes)
    return np.concatenate([site.Z for site in sites]), np.clip(weights, 0.3 * typical, 3 * typical)


def _from_members(members: Sequence[Member], offset: int) -> tuple[float, float, Array]:
    rows = np.array([member.rows for member in members], float)
    levels, variances = np.array(
        [m.module.moments[m.output.functions.start + offset] for m in members]
    ).T
    level = np.average(levels, weights=rows)
    logs = np.log([_lengthscales(member, offset) for member in members])
    # A module says nothing of a column that it holds constant.
    varies = np.array([(m.sites[offset].Z != m.sites[offset].Z[0]).any(0) for m in members])
    weights = rows[:, None] * (varies & np.isfinite(logs))
    lengthscales = np.exp(np.sum(weights * np.nan_to_num(logs), 0) / weights.sum(0))
    return level, np.average(variances + (levels - level) ** 2, weights=rows), lengthscales


def _lengthscales(member: Member, offset: int) -> Array:
    """Those of the latent that matters most to a function, or else the spread of its region."""
    source, latent = member.module.source, member.output.functions.start + offset
    if source.structure.mixing is not None:
        latent = int(np.argmax(source.prior.W[0, latent] ** 2 * source.prior.latent_variances[0]))
    covariance = source.structure.covariances[latent]
    if not isinstance(covariance, Stationary):
        return spread(member.sites[offset].Z)
    lengthscales = np.full(source.columns.count, np.nan)
    lengthscales[covariance.dims] = member.values[covariance.lengthscales]
    return member.aligned(lengthscales)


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
