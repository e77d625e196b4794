"""Where default inducing points go."""

from collections.abc import Sequence

import numpy as np

from .. import policy
from ..aliases import Array
from ..core.prior import Prior
from ..core.site import Site
from ..data.inputs import standardise
from ..numerics.linalg import T
from ..privacy.standouts import five_nearest, gathered


def stacked_inputs(sites: Sequence[Site]) -> tuple[Array, Array, Array]:
    """The inducing points of all sites, how many each has, and their sd in each, `[K, D]`."""
    Z, sizes = np.concatenate([site.Z for site in sites]), np.array([len(site.Z) for site in sites])
    starts = np.cumsum(sizes) - sizes
    centred = Z - np.repeat(Z[starts], sizes, 0)
    centred -= np.repeat(np.add.reduceat(centred, starts) / sizes[:, None], sizes, 0)
    return Z, sizes, np.sqrt(np.add.reduceat(centred**2, starts) / sizes[:, None])


def nearest(points: Array, centres: Array) -> Array:
    closeness = points @ T(centres)
    closeness -= 0.5 * np.sum(centres**2, -1)[:, None]
    return closeness.argmax(-1)


def totals(labels: Array, weights: Array, count: int) -> Array:
    """The sum of `weights [B, n]` for each label, `[B, count]`."""
    flat = (labels + count * np.arange(len(labels))[:, None]).ravel()
    return np.bincount(flat, weights.ravel(), len(labels) * count).reshape(-1, count)


def cluster(
    points: Array,
    weights: Array,
    count: int,
    seed: int,
    least: int = 0,
    steps: int = policy.LLOYD_STEPS,
) -> Array:
    """Weighted k-means for a batch of point sets `[B, n, D]`. Each set sees the same random draws.

    A centre with fewer than `least` points, or with none, is moved to split a crowded one.
    """
    random = np.random.default_rng(seed)
    batch, by_column = np.arange(len(points)), np.ascontiguousarray(T(points))
    centres = np.empty((len(points), count, points.shape[2]))
    gaps = np.full(weights.shape, 1e6)
    for k, draw in enumerate(random.random(count)):
        running = np.cumsum(weights * (gaps + 1e-12), 1)
        centres[:, k] = points[batch, np.argmax(running > draw * running[:, -1:], 1)]
        np.minimum(gaps, np.sum((by_column - centres[:, k, :, None]) ** 2, 1), out=gaps)
    for step in range(steps):
        labels = nearest(points, centres)
        mass, members = totals(labels, weights, count), totals(labels, weights > 0, count)
        sums = np.stack([totals(labels, weights * c, count) for c in by_column.swapaxes(0, 1)], -1)
        means = np.where(mass[..., None] > 0, sums / mass[..., None], centres)
        starving = members < (max(least, 1) if step < steps - 2 else min(max(least, 1), 2))
        rank = np.maximum(np.cumsum(starving, 1) - 1, 0) % np.maximum(
            np.sum(~starving, 1, keepdims=True), 1
        )
        donors = np.take_along_axis(np.argsort(-members, 1, kind="stable"), rank, 1)
        # Towards one of the points, so that the order of the columns does not matter.
        running = np.cumsum(weights, 1)
        towards = np.argmax(running[:, None] > random.random((count, 1)) * running[:, None, -1:], 2)
        split = 0.98 * means[batch[:, None], donors] + 0.02 * points[batch[:, None], towards]
        centres = np.where(starving[..., None], split, means)
    return centres


def cluster_rows(
    X: Array, weights: Array, unit: Array, count: int, seed: int, least: int = policy.LEAST_MEMBERS
) -> Array:
    """Centres `[B, count, D]` of the weighted rows, with distances measured in `unit [B, D]`."""
    origin, unit = X[:, :1], unit[:, None]
    centres = cluster(standardise(X, origin, unit), weights * 1.0, count, seed, least)
    return origin + centres * unit


def blend(Z: Array, X: Array, weights: Array, unit: Array) -> Array:
    """Centres `[B, M, D]`, with each that has fewer than five rows moved to its five nearest."""
    centres, rows = (standardise(points, X[:, :1], unit[:, None]) for points in (Z, X))
    sparse = totals(nearest(rows, centres), weights > 0, Z.shape[1]) < policy.LEAST_ROWS
    closest = gathered(X - X[:, :1], five_nearest(centres, rows, weights > 0)[1])
    blends = closest.mean(2) + X[:, :1]
    return np.where(sparse[..., None], blends, Z)


def cluster_by_task(
    points: Array,
    weights: Array,
    unit: Array,
    count: int,
    seed: int,
    whole: Sequence[int],
    least: int = 0,
) -> Array:
    """Centres `[count, D]` of weighted `points [n, D]`, each with one task's values in `whole`.

    Every task gets a centre, and the rest go by weight. With fewer centres than tasks, the
    heaviest tasks get them.
    """
    points, weights = points[weights > 0], weights[weights > 0]
    tasks, labels = np.unique(points[:, whole], axis=0, return_inverse=True)
    mass, shares = np.bincount(labels.ravel(), weights), np.zeros(len(tasks), int)
    for _ in range(count):
        shares[np.argmax(mass / np.maximum(shares, 1e-12))] += 1
    centres = []
    for task in np.flatnonzero(shares):
        in_task = labels.ravel() == task
        arrays = points[None, in_task], weights[None, in_task], unit[None]
        centres.append(cluster_rows(*arrays, shares[task], seed, least)[0])
        centres[-1][:, whole] = tasks[task]
    return np.concatenate(centres)


def pivots(
    prior: Prior, points: Array, weights: Sequence[Array], most: int, allowed: float
) -> Array:
    """Pick points greedily until the variance left unexplained costs under `allowed` nats.

    :param weights: for each latent, the precision of the evidence at each point.
    """
    covariances, values, points = prior.structure.covariances, prior.values, points[None]
    jitter = prior.jitter * prior.latent_variances[0]
    white = prior.white()[0]
    left = np.array([c.diagonal(values, points)[0][0] for c in covariances]) - white[:, None]
    factors = np.zeros((len(covariances), most, points.shape[1]))
    chosen: list[int] = []
    while len(chosen) < min(most, points.shape[1]):
        # What the jitter hides cannot be won by any number of points.
        cost = 0.5 * np.sum(weights * np.maximum(left - 2 * jitter[:, None], 0), 0)
        cost[chosen] = 0
        if len(chosen) >= 2 and cost.sum() <= allowed:
            break
        k, best = len(chosen), int(np.argmax(cost >= cost.max() * (1 - 1e-4)))
        chosen.append(best)
        for q, covariance in enumerate(covariances):
            column = covariance.between(values, points[:, [best]], points)[0][0, 0]
            column = column - factors[q, :k, best] @ factors[q, :k]
            factors[q, k] = column / np.sqrt(max(column[best], 0) + jitter[q])
            left[q] -= factors[q, k] ** 2
    return points[0, np.unique(chosen)]
