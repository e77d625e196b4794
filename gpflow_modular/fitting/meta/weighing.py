"""How much each site counts in the mixed model. That depends on the modules alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from ... import policy
from ...aliases import Array
from ...core.condense import Scatter
from ...core.neighbours import Overlap, by_module, metric, own_gaps
from ...data.inputs import standardise
from ...deviations.witness import Weighing, Witness, usual_kernel


def weighed(witnesses: Sequence[Witness]) -> list[Witness]:
    """The witnesses of one function, each with its `Weighing`."""
    if not witnesses:
        return []
    scatter = Scatter(*np.transpose([witness.scatter for witness in witnesses]))
    found, owner = overlap(witnesses), _points(witnesses)[1]
    blur = by_module(owner, 1 - found.alone) * _blur(witnesses)
    gaussian = any(witness.own_noise is not None for witness in witnesses)
    fields = _by_noise(witnesses, scatter, blur) if gaussian else _by_dispersion(scatter)
    # A module's own kernel is no guide where its neighbours see more than it does.
    solitude = by_module(owner, found.claim) * np.minimum(
        (scatter.missed + 1e-300) / (blur + 1e-300), 1
    )
    table = np.transpose([*fields, solitude]).tolist()
    return [replace(witness, weighing=Weighing(*row)) for witness, row in zip(witnesses, table)]


def overlap(witnesses: Sequence[Witness]) -> Overlap:
    """Judged on the inputs that vary within sites, as a site's trait makes no region."""
    points, owner, unit = _points(witnesses)
    varies = np.any([witness.site.varies for witness in witnesses], 0)
    return Overlap.of(standardise(points, points.min(0), unit * varies), owner)


def centres(witnesses: Sequence[Witness]) -> Array:
    """Where each site lies, in units of a site's extent."""
    middles = np.array([witness.site.centre for witness in witnesses])
    return standardise(middles, middles.min(0), _points(witnesses)[2])


def unresolved_shares(witnesses: Sequence[Witness]) -> Array:
    """The share of each Gaussian site's residuals that is signal, as neighbouring rows agree on it.

    Sites too small to show that alone are judged together.
    """
    echo = np.array(
        [witness.scatter.echo * (witness.own_noise is not None) for witness in witnesses]
    )
    pairs = policy.echo_pairs(np.array([witness.rows for witness in witnesses])) * (echo != 0)
    alone = echo * np.sqrt(pairs) > policy.SIGNIFICANT
    count = max(pairs[~alone].sum(), 1)
    together = (echo * pairs)[~alone].sum() / count
    return np.where(
        alone, echo, together * (together * count**0.5 > policy.SIGNIFICANT) * (pairs > 0)
    )


def _points(witnesses: Sequence[Witness]) -> tuple[Array, Array, Array]:
    """All sites' points, the site of each, and a site's extent in each input."""
    points = np.concatenate([witness.site.Z for witness in witnesses])
    owner = np.repeat(np.arange(len(witnesses)), [len(witness.site.Z) for witness in witnesses])
    return points, owner, metric(points, owner, np.ones(len(owner)))


def _blur(witnesses: Sequence[Witness]) -> Array:
    """The variance that each site's points would leave at a typical row, under the usual kernel.

    It is large for a small site beside large ones, whose detail it takes for noise.
    """
    points, owner, _ = _points(witnesses)
    usual = usual_kernel(witnesses, points.shape[1])
    gaps = own_gaps((points - points[0]) * usual.rates * usual.likeness, owner)
    return usual.variance * np.expm1(-(policy.ROW_TO_POINT**2) * by_module(owner, gaps) / 2) ** 2


def _by_noise(witnesses: Sequence[Witness], scatter: Scatter, blur: Array) -> list[Array]:
    """A Gaussian site counts by its residual variance, shrunk towards its neighbours'.

    A noise level stands as it is if it was held, or if all sites were given it in common. Returns
    the fields of `Weighing` up to `shift`.
    """
    rows, points, inputs = np.transpose(
        [(w.rows, len(w.site.Z), w.site.varies.sum()) for w in witnesses]
    )
    own = np.array([np.nan if w.own_noise is None else w.own_noise.mean() for w in witnesses])
    own[np.isnan(own)] = np.average(own[own > 0], weights=rows[own > 0])
    learned = np.array([w.learned_noise for w in witnesses]) & (len(own) == 1 or np.ptp(own) > 0)
    # Points that were moved to suit the rows have fitted some of their noise.
    residual = scatter.residual + scatter.missed * points * inputs / (rows + policy.SPARE_ROWS)
    residual = np.maximum(residual, policy.LEAST_RESIDUAL * scatter.noise)
    residual, freedom = np.where(learned, residual, own), np.where(learned, scatter.freedom, rows)

    ranks = np.arange(min(policy.LEVEL_NEIGHBOURS + 1, len(rows))) + 1
    near = KDTree(places := centres(witnesses)).query(places, ranks)[1]
    # Heavy tails leave a variance fewer degrees of freedom, so that a site does not count for more
    # because it happened to see no large target.
    measured = (freedom * (scatter.tails > 0))[near]
    tails = (np.sum(measured * np.take(scatter.tails, near), 1) + 1e-9) / (measured.sum(1) + 1e-9)
    level, doubtful, neighbours = _shrunk(near, residual, freedom / tails)
    # A prediction takes the larger estimate, and has a Student's variance for the doubt about it.
    total = np.maximum(level, _shrunk(near, residual, freedom)[0])
    total *= 1 + 2 / np.maximum(doubtful - 2, 2)

    # The residuals hold what the points miss, which a prediction adds by itself. The values at the
    # points are off by as much, where that is detail which only the neighbours see.
    blur = np.clip(np.minimum(blur - scatter.missed, level - neighbours), 0, None)
    weight = scatter.noise / (level + blur * rows / points)
    noise = np.maximum(total - blur - scatter.missed, (total - blur) / 3)
    unresolved = unresolved_shares(witnesses) * total - blur - scatter.missed
    unresolved = learned * np.clip(unresolved, 0, policy.MOST_UNRESOLVED * noise)
    noise = np.where(learned, noise - unresolved, own)
    return [np.where(learned, weight, 1), noise, unresolved, 0 * own]


def _shrunk(near: Array, levels: Array, freedom: Array) -> tuple[Array, Array, Array]:
    """Each noise level's posterior mean, its degrees of freedom, and its neighbours' level.

    A level is like those of the sites `near [K, ·]`, under a scaled inverse-χ² prior, or else it is
    unlike them, as that of a better instrument is.
    """
    itself = np.arange(len(levels))[:, None]
    theirs = freedom[near] * (near != itself)
    known = theirs.sum(1) + 1e-9
    pooled = (np.sum(theirs * levels[near], 1) + 1e-9 * levels) / known + np.finfo(float).tiny

    prior = 1 / (1 / policy.LEVEL_FREEDOMS[:, None] + 1 / known)
    a, b = np.maximum(freedom, 1e-9) / 2, prior / 2
    ratio = a * np.maximum(levels / pooled, policy.TIED_LEVEL) / b
    alike = np.exp(a * np.log(ratio) - (a + b) * np.log1p(ratio) - special.betaln(a, b))
    # With few degrees of freedom a level is vague whichever holds.
    unlike = policy.UNLIKE_DENSITY * np.minimum(a, 1)
    best = np.argmax(np.log(alike + unlike).sum(1))
    chance, prior = alike[best] / (alike[best] + unlike), prior[best]
    shrunk = (prior * pooled + freedom * levels) / (prior + freedom)
    return chance * shrunk + (1 - chance) * levels, chance * prior + freedom, pooled


def _by_dispersion(scatter: Scatter) -> list[Array]:
    """Poisson counts whose variance is `φ` times their mean count `1 / φ` as much.

    One `φ` is estimated for all sites. The excess is predicted as a log-normal factor on each row's
    rate, with a mean of 1. Any other likelihood is taken as it is.
    """
    counts = np.asarray(scatter.dispersion) > 0
    freedom = scatter.freedom * counts
    excess = np.sum(freedom * (scatter.dispersion - 1)) / max(np.sum(freedom), 1)
    excess = max(excess, 0) * counts
    # A site's `noise` is one over its mean count.
    variance = counts * np.log1p(
        np.sum(freedom * excess) / np.sum(freedom / (scatter.noise + 1e-300), initial=1e-300)
    )
    return [1 / (1 + excess), 0 * excess, variance, -variance / 2]
