"""The noise levels that sites are weighed by. A small site's own level is no evidence."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats
from scipy.spatial import KDTree

from ... import policy
from ...aliases import Array
from ...core.neighbours import metric, shares
from ...deviations.witness import Level, Witness, neighbourhood
from ...numerics.ops import NUMPY


def judged(witnesses: Sequence[Witness], by_rows: bool, deviating: bool) -> list[Level | None]:
    """A level for each site that learned its noise, shrunk towards its neighbours'.

    :param by_rows: give sites that overlap one level, so that each counts by its rows.
    :param deviating: give them one size of deviation. With skewed targets the sites with the
        lowest mean vary least, and would otherwise decide the shared function.
    """
    learned = np.array([witness.learned_noise for witness in witnesses])
    if not learned.any():
        return [_dispersed(witness) for witness in witnesses]
    missed, weighed_by, residual, freedom, _ = np.transpose(
        [witness.scatter for witness in witnesses]
    )
    rows, coordinates = np.array(
        [(witness.rows, witness.site.Z.size) for witness in witnesses], float
    ).T
    # Points that were moved to suit the rows have fitted some of their noise.
    residual = residual + missed * coordinates / (rows + policy.SPARE_ROWS)
    residual = np.maximum(residual, policy.LEAST_RESIDUAL * weighed_by)
    held = [0.0 if witness.own_noise is None else witness.own_noise.mean() for witness in witnesses]
    residual, freedom = np.where(learned, residual, held), np.where(learned, freedom, rows)
    level, freedom = _shrunk(witnesses, residual, freedom * (residual > 0))
    weighed_at, scale = level, np.ones(len(level))
    if by_rows or deviating:
        variance = np.array([witness.kernel.variance for witness in witnesses])
        theirs, variances = _of_overlapping(witnesses, np.array([level, variance]))
        scale = variances / variance if deviating else scale
        if by_rows:  # equal targets are then no sign that a site has no noise
            weighed_at = theirs
            level = np.where([witness.flat for witness in witnesses], theirs, level)
    # An uncertain level has a heavy tail, which a prediction must allow for.
    total = level * freedom / np.maximum(freedom - 2, freedom / 2 + 1e-9) + level * (freedom == 0)
    noise = np.maximum(total - missed, total / 3)
    blur = np.clip(unresolved_shares(witnesses) * total - missed, 0, policy.MOST_BLUR * noise)
    levels = np.transpose([weighed_by / weighed_at, noise, blur, 0 * blur, scale]).tolist()
    return [Level(*fields) if is_learned else None for fields, is_learned in zip(levels, learned)]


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


def is_biased(
    by_noise: Sequence[Witness], by_rows: Sequence[Witness], fitted: Sequence[Array], offset: float
) -> bool:
    """Whether weighing by own levels moves the answer by more than its error.

    It does where targets are skewed, as the sites with the lowest mean then have the least noise.

    :param fitted: the shared function at each site's points, when weighed by rows.
    :param offset: the variance of the sites' offsets.
    """
    ones = [witness.site.R.sum(1) for witness in by_noise]
    precision = np.array([r @ r for r in ones]) + np.finfo(float).tiny
    misfit = [r @ (w.site.y - w.site.R @ f) for r, w, f in zip(ones, by_noise, fitted)] / precision
    weights, others = (
        precision * [w.level.weight if w.level else 1 for w in weighed]
        for weighed in (by_noise, by_rows)
    )
    if np.var(misfit) > policy.SIGNIFICANT * np.mean(1 / weights):
        return False  # the sites differ by far more than their noise, which then weighs little
    contrast = weights / weights.sum() - others / others.sum()
    shift = contrast @ misfit / np.sqrt(contrast**2 @ (offset + 1 / weights) + 1e-300)
    # Skewed targets make that error itself uncertain, but they show in the sites' order too.
    count = len(by_noise)
    ranks = [stats.rankdata(values) - (count + 1) / 2 for values in (weights / others, misfit)]
    order = ranks[0] @ ranks[1] * 12 / (count * (count + 1) * max(count - 1, 1) ** 0.5)
    return bool(
        max(abs(shift), abs(shift + order) / 2**0.5 * (abs(shift) > 1)) > policy.SIGNIFICANT
    )


def _dispersed(witness: Witness) -> Level | None:
    """Counts that scatter more than their likelihood allows are that much less evidence."""
    _, noise, residual, freedom, _ = witness.scatter
    if not (witness.counts and freedom):
        return None
    dispersion = residual / noise / (1 + policy.SIGNIFICANT * (2 / freedom) ** 0.5)
    # The excess is predicted as a log-normal factor on each row's rate, with a mean of 1.
    blur = np.log1p(max(residual - noise, 0))
    return Level(noise / residual, 0.0, blur, -blur / 2) if dispersion > 1 else None


def centres(witnesses: Sequence[Witness]) -> Array:
    """Where each site lies, in units of a site's extent."""
    Z = [witness.site.Z for witness in witnesses]
    owner = np.repeat(np.arange(len(Z)), [len(points) for points in Z])
    middles = np.array([witness.site.centre for witness in witnesses])
    return (middles - middles.min(0)) / metric(np.concatenate(Z), owner, np.ones(len(owner)))


def _shrunk(witnesses: Sequence[Witness], levels: Array, freedom: Array) -> tuple[Array, Array]:
    """Each level's posterior mean and degrees of freedom, by empirical Bayes."""
    places, itself = centres(witnesses), np.arange(len(levels))[:, None]
    ranks = np.arange(min(policy.LEVEL_NEIGHBOURS + 1, len(levels))) + 1
    near = KDTree(places).query(places, ranks)[1]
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
    return chance * shrunk + (1 - chance) * levels, chance * prior + freedom


def _of_overlapping(witnesses: Sequence[Witness], values: Array) -> Array:
    """The mean of each of the sites' `values [·, K]` over all rows that lie where a site's do."""
    near = neighbourhood(witnesses, [None] * len(witnesses))
    tree, means = KDTree(near.points), []
    usual = np.average(values, 1, [witness.rows for witness in witnesses])[:, None]
    # A few points of each will do. Their median leaves out those at a border.
    probes = np.concatenate([w.site.Z[len(w.site.Z) * np.arange(7) // 7] for w in witnesses])
    for X in np.array_split(probes, len(probes) // 4096 + 1):
        nearby = shares(NUMPY, near, X, tree.query(near.scaled(X), policy.NEAREST + 1)[1])
        unseen = np.maximum(1 - 1e-9 - nearby.weight.sum(1), 0)
        means.append(NUMPY.dot(values[:, nearby.owner.astype(int)], nearby.weight) + unseen * usual)
    return np.median(np.concatenate(means, 1).reshape(len(values), -1, 7), 2)
