"""From the noisy sums of sites on one basis to a Gaussian site for each.

With `A = Σ φφᵀ` and `b = Σ φ y`, the least-squares weights solve `A w = b`. The sums are added up
before anything is thrown away, as the signal grows with the sites and the noise with their root.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from ... import policy
from ...aliases import Array
from ...core.site import Site
from ...data.columns import Columns
from .axes import Range
from .basis import row_weights
from .release import Release
from .stand_ins import Margins, matched

InverseLink = Callable[[Array], Array]


class Reading(NamedTuple):
    """What one release says, in raw units."""

    site: Site
    # So many rows are all but surely behind it.
    rows: int
    # The function's level and variance, and the variance of one row's evidence on it.
    moments: Array
    noise: float


def count_of(release: Release) -> tuple[float, float]:
    """The number of rows, and its error. Each row's features and weight add up to 1."""
    extra = (policy.TARGET_SIZE / policy.CONSTANT_SIZE) ** 2
    count = np.trace(release.sums[:-1, :-1]) + extra * release.sums[0, 0]
    return count, release.noise * np.sqrt(2 * (len(release.sums) - 2 + (1 + extra) ** 2))


def margins_of(release: Release) -> Margins:
    return Margins(release.basis, release.sums[:-1, :-1], release.noise)


def readings(
    releases: Sequence[Release], columns: Columns, link: InverseLink | None
) -> list[Reading]:
    """:param link: from the function to the second class's probability, if there are classes."""
    pool = _Pool(releases, columns)
    target = Range(*releases[0].target)
    size = np.clip(policy.POINTS_A_FEATURE * len(pool.kept), *policy.PRIVATE_POINTS)
    cells, Z = pool.margins.points(size if pool.is_heard else 1, columns)
    everything = releases[0].basis.features(cells)
    features = everything[:, pool.kept]
    weighed = features.T * matched(features, row_weights(everything), pool.A, pool.noise)
    gram = weighed @ features + policy.FAINT_SHARE * pool.noise * np.eye(len(pool.kept))
    # What the mean target at the points makes of each direction of `w`.
    seen = pool.directions.T @ np.linalg.solve(gram, weighed)
    if link is None:
        slope, offset = np.array([[1], [-target.middle]]) / target.half
        moments = [target.middle + target.half * pool.mean, target.half**2 * pool.explained]
    else:
        f, slope, offset = _tangent(
            link, features, seen / pool.sd[:, None], pool.estimate / pool.sd
        )
        moments = [f.mean(), f.var() + 1e-3]
    noise = pool.residual / np.mean(np.square(slope))
    found = []
    for rows, share, estimate in zip(pool.rows, pool.shares, pool.estimates()):
        root = share**0.5 / pool.sd
        site = Site(Z, root[:, None] * seen * slope, root * (estimate - np.sum(seen * offset, 1)))
        found.append(Reading(site, round(rows) if pool.is_heard else 1, np.array(moments), noise))
    return found


class _Pool:
    """The least-squares fit of all sites' rows, along the directions that stand above the noise."""

    def __init__(self, releases: Sequence[Release], columns: Columns) -> None:
        basis, noises = releases[0].basis, np.array([release.noise for release in releases])
        counts, errors = np.transpose([count_of(release) for release in releases])
        self.rows = np.maximum(counts - policy.CLEAR_SUM * errors, 1)
        # A site that is nearly all noise must not drown the rest.
        weights = self.rows / (noises**2 + policy.SAMPLING_NOISE * self.rows)
        weights /= weights.max()
        self.shares = weights * self.rows / (weights @ self.rows)
        self.parts = [weight * release.sums for weight, release in zip(weights, releases)]
        sums, noise = np.sum(self.parts, 0), float(np.linalg.norm(weights * noises))
        self.margins = Margins(basis, sums[:-1, :-1], noise)

        kept = np.diag(sums)[:-1] > policy.CLEAR_FEATURE * noise
        kept[self.margins.marks] &= [
            (column := columns.each[columns.position(key)]).fill is not None
            or None in column.levels
            for key in basis.keys
        ]
        self.is_heard = bool(self.rows.max() > 1 and kept[0])
        self.kept = np.union1d(0, np.flatnonzero(kept & self.is_heard))
        A, b = sums[np.ix_(self.kept, self.kept)], sums[self.kept, -1] / policy.TARGET_SIZE
        self.A, self.noise = A, noise
        strengths, directions = np.linalg.eigh(A)
        strengths[-1] = max(strengths[-1], noise)
        # Noise alone makes eigenvalues of up to twice this.
        clear = strengths >= min(policy.NOISE_EDGE * noise * len(A) ** 0.5, strengths[-1])
        self.strengths, self.directions = strengths[clear], directions[:, clear]
        self.estimate = b @ self.directions / self.strengths
        self.w = self.directions @ self.estimate

        total = max(A[0, 0], noise) / policy.CONSTANT_SIZE**2
        self.mean = np.clip(b[0] / policy.CONSTANT_SIZE / total, -1, 1)
        # The noise in `b`, and that in `A` times the weights.
        blur = noise**2 * (policy.TARGET_SIZE**-2 + self.w @ self.w)
        fitted = b @ self.w - blur * np.sum(1 / self.strengths)
        left, error = sums[-1, -1] / policy.TARGET_SIZE**2 - fitted, 2**0.5 * blur / noise
        self.residual = _mean_within_unit(left / total, error / total)
        self.explained = np.clip(fitted / total - self.mean**2, 0.01 * self.residual, 1)
        sampling = self.residual * total / (weights @ self.rows) * (self.shares @ weights)
        self.sd = np.sqrt(min(sampling, 1e6) * self.strengths + blur) / self.strengths
        if not self.is_heard:
            self.sd = self.sd + policy.UNHEARD_SD

    def estimates(self) -> Array:
        """Each site's own: one Newton step from the pool's, which is their mean by `shares`."""
        slopes = [
            part[self.kept, -1] / policy.TARGET_SIZE - part[np.ix_(self.kept, self.kept)] @ self.w
            for part in self.parts
        ]
        return self.estimate + slopes @ self.directions / np.outer(self.shares, self.strengths)


def _mean_within_unit(estimate: float, error: float) -> float:
    """The mean of a number between 0 and 1, given a noisy measurement of it."""
    ends = -estimate / error, (1 - estimate) / error
    return float(np.clip(stats.truncnorm.mean(*ends, estimate, error), 1e-6, 1))


def _tangent(link: InverseLink, features: Array, seen: Array, y: Array) -> tuple[Array, ...]:
    """The `f` at the points that best explains `y = seen · t + noise`, where `t = 2 link(f) − 1`.

    Also the slope and the offset of `t` as a straight line in `f` there.
    """
    features = features / np.sqrt(np.mean(np.sum(features**2, 1)))
    prior = np.eye(features.shape[1]) / policy.LOG_ODDS_SD**2

    def at(w: Array) -> tuple[Array, Array, Array]:
        f = features @ w
        return f, (link(f + 1e-4) - link(f - 1e-4)) / 1e-4, 2 * link(f) - 1

    def misfit(w: Array) -> Array:
        return np.append(seen @ at(w)[2] - y, np.sqrt(prior) @ w)

    def slopes(w: Array) -> Array:
        return np.vstack([seen * at(w)[1] @ features, np.sqrt(prior)])

    f, slope, t = at(optimize.least_squares(misfit, np.zeros(len(prior)), slopes, max_nfev=50).x)
    return f, slope, t - slope * f
