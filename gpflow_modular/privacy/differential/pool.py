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
from .basis import budget_weights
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
    pool, target = _Pool(releases, columns), Range(*releases[0].target)
    size = np.clip(policy.POINTS_A_FEATURE * len(pool.kept), *policy.PRIVATE_POINTS)
    cells, Z = pool.margins.points(size if pool.is_heard else 1, columns)
    everything = releases[0].basis.features(cells)
    features = everything[:, pool.kept]
    weights = matched(features, budget_weights(everything), pool.sums[:-1, :-1], pool.noise)
    # What the mean target at the points makes of its own mean, and of `w`.
    mean = weights / weights.sum()
    weighed = (features[:, 1:] - mean @ features[:, 1:]).T * weights
    gram = weighed @ features[:, 1:] + policy.FAINT_SHARE * pool.noise * np.eye(len(weighed))
    to_w = np.linalg.solve(gram, weighed)

    overall, within = pool.overall, pool.within
    if link is None:
        slope, offset = np.array([[1], [-target.middle]]) / target.half
        moments = [target.middle + target.half * pool.mean, target.half**2 * pool.explained]
    else:
        seen = np.vstack([overall.whitener @ to_w, mean / pool.mean_sd])
        y = np.append(overall.whitener @ overall.w, pool.mean / pool.mean_sd)
        f, slope, offset = _tangent(link, features, seen, y)
        moments = [mean @ f, mean @ (f - mean @ f) ** 2 + 1e-3]
    found, noise = [], within.residual / (mean @ (slope**2 + 0 * mean))
    for k, share in enumerate(pool.shares):
        place, level, sd = pool.level(k)
        seen = np.vstack([share**0.5 * within.whitener @ to_w, (mean + place @ to_w) / sd])
        y = np.append(share**0.5 * within.whitener @ within.own(k, share), level / sd)
        site = Site(Z, seen * slope, y - np.sum(seen * offset, 1))
        found.append(Reading(site, round(pool.rows[k]), np.array(moments), noise))
    return found


class _Pool:
    """The sites' sums, weighed, on the constant, the features above the noise, and `y`."""

    def __init__(self, releases: Sequence[Release], columns: Columns) -> None:
        basis, noises = releases[0].basis, np.array([release.noise for release in releases])
        counts, errors = np.transpose([count_of(release) for release in releases])
        self.rows = np.maximum(counts - policy.CLEAR_SUM * errors, 1)
        # A site that is nearly all noise must not drown the rest.
        weights = self.rows / (noises**2 + policy.SAMPLING_NOISE * self.rows)
        weights /= weights.max()
        self.shares, self.noises = weights * self.rows / (weights @ self.rows), weights * noises
        parts = np.array([weight * release.sums for weight, release in zip(weights, releases)])
        sums, self.noise = parts.sum(0), float(np.linalg.norm(self.noises))
        self.margins = Margins(basis, sums[:-1, :-1], self.noise)

        kept = np.diag(sums)[:-1] > policy.CLEAR_FEATURE * self.noise
        inputs = [columns.each[columns.position(key)] for key in basis.keys]
        kept[self.margins.marks] &= [c.fill is not None or None in c.levels for c in inputs]
        self.is_heard = bool(self.rows.max() > 1 and kept[0])
        self.kept = np.union1d(0, np.flatnonzero(kept & self.is_heard))
        self.parts = parts[:, *np.ix_(*[[*self.kept, -1]] * 2)]
        self.sums = self.parts.sum(0)

        # A row's weight, on average: its scatter enters a sum times that.
        total = max(self.sums[0, 0], self.noise) / policy.CONSTANT_SIZE**2
        self.row_weight = total / (weights @ self.rows) * (self.shares @ weights)
        self.overall = _Fit(self.sums[None], np.array([self.noise]), self.row_weight)
        # A site's own level must not pass for an effect of the inputs in which it differs.
        self.within = _Fit(self.parts, self.noises, self.row_weight)
        self.mean, self.mean_sd = self.overall.level(0)
        self.explained = np.clip(self.overall.fitted, 0.01 * self.within.residual, 1)

    def level(self, k: int) -> tuple[Array, float, float]:
        """Where a site's mean features lie from everyone's, and its mean target with its error."""
        place = (self.within.means[k] - self.overall.means[0])[:-1]
        clear, (level, sd) = self.overall.directions, self.within.level(k)
        return clear @ (place @ clear), level, sd + policy.UNHEARD_SD * (self.rows[k] == 1)


class _Fit:
    """Least squares with an intercept for each part, along the directions above the noise."""

    def __init__(self, parts: Array, noises: Array, row_weight: float) -> None:
        self.noises, self.row_weight, noise = noises, row_weight, np.linalg.norm(noises)
        self.totals = np.maximum(parts[:, 0, 0], policy.CLEAR_SUM * noises)
        pulls = parts[:, 0, 1:] / self.totals[:, None]
        self.means = pulls * policy.CONSTANT_SIZE
        self.centred = parts[:, 1:, 1:] - parts[:, 1:, :1] * pulls[:, None]
        sums = self.centred.sum(0)
        b = sums[:-1, -1] / policy.TARGET_SIZE
        strengths, directions = np.linalg.eigh(sums[:-1, :-1])
        # Taking off the means adds their noise, along them.
        along = noises[:, None] * pulls[:, :-1] @ directions
        covariance = noise**2 * np.eye(len(b)) + along.T @ along
        # Noise alone makes eigenvalues of up to twice its sd times the root of their number.
        clear = strengths > policy.NOISE_EDGE * np.sqrt(len(b) * np.diag(covariance))
        self.strengths, self.directions = strengths[clear], directions[:, clear]
        covariance = covariance[np.ix_(clear, clear)]
        self.w = self.directions @ (b @ self.directions / self.strengths)

        # The noise in `b`, and that in `A` times the weights and the intercepts.
        intercepts = (
            np.clip(self.means[:, -1] / policy.TARGET_SIZE, -1, 1) - self.means[:, :-1] @ self.w
        )
        intercept = np.average(intercepts**2, weights=self.totals) / policy.CONSTANT_SIZE**2
        self.blur = policy.TARGET_SIZE**-2 + self.w @ self.w + intercept
        total = self.totals.sum() / policy.CONSTANT_SIZE**2
        self.fitted = (
            b @ self.w - self.blur * np.sum(np.diag(covariance) / self.strengths)
        ) / total
        left = sums[-1, -1] / policy.TARGET_SIZE**2 / total - self.fitted
        self.residual = _mean_within_unit(left, 2**0.5 * self.blur * noise / total)
        covariance = self.blur * covariance + np.diag(self.residual * row_weight * self.strengths)
        # This times `w` has unit noise.
        root = np.linalg.cholesky(covariance)
        self.whitener = np.linalg.solve(root, (self.directions * self.strengths).T)

    def own(self, k: int, share: float) -> Array:
        """A part's own `w`: one Newton step from everyone's, which is their mean by `share`."""
        slope = self.centred[k, :-1] @ np.append(-self.w, 1 / policy.TARGET_SIZE)
        return self.w + self.directions @ (slope @ self.directions / self.strengths) / share

    def level(self, k: int) -> tuple[float, float]:
        """A part's mean target, and its error."""
        total = self.totals[k] / policy.CONSTANT_SIZE**2
        noise = self.blur * (self.noises[k] / policy.CONSTANT_SIZE / total) ** 2
        sd = np.sqrt(noise + self.residual * self.row_weight / total)
        return np.clip(self.means[k, -1] / policy.TARGET_SIZE, -1, 1), sd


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
