"""A noise level or an exposure for each row, as a weight on a row of the typical level.

A Gaussian row with variance `v` is one with the mean variance `v̄`, at weight `v̄ / v`. A count `y`
at `w` times the mean exposure is a count `y / w` at the mean exposure, at weight `w`. Either holds
up to a constant, so the site is exact, and the likelihood that a module keeps has no row's value.
"""

from dataclasses import replace

import numpy as np
from gpflow.likelihoods import Gaussian, Likelihood, Poisson
from scipy.special import gammaln, xlogy

from ..aliases import Array
from ..data.dataset import Dataset
from ..errors import DataError
from ..likelihoods.levels import level_shapes
from ..prediction.snapshot import Snapshot


def row_weights(likelihood: Likelihood) -> Array | None:
    """`[N, 1]`, or None unless this is a stock Gaussian or Poisson with a level for each row."""
    for name, shape in level_shapes(likelihood).items():
        if shape[1:] == (1,) and type(likelihood) in (Gaussian, Poisson):
            level = np.asarray(getattr(likelihood, name)).astype(float)
            level = level**2 if name == "scale" else level
            return level / level.mean() if name == "binsize" else level.mean() / level
    return None


def weighed(rows: Dataset, weights: Array | None, snapshot: Snapshot) -> Dataset:
    if weights is None:
        return rows
    if len(weights) != len(rows.X) or not (weights > 0).all():
        raise DataError(
            f"The likelihood has a value for each of {len(weights)} rows, and data has "
            f"{len(rows.X)}. Pass those very rows, in that order, and none whose value is 0."
        )
    counts = snapshot.structure.likelihood.cls is Poisson
    return replace(rows, Y=rows.Y / weights if counts else rows.Y, weights=weights)


def weighing_constant(rows: Dataset, snapshot: Snapshot) -> float:
    """What the rows' own log-likelihood has beyond the weighted one."""
    if (w := rows.weights) is None:
        return 0.0
    total = 0.0
    for output, y in zip(snapshot.structure.outputs, rows.Y.T[..., None]):
        if output.noise:
            noise = output.noise_at(snapshot.prior.values, rows.X[None])[0][0].T
            by_row = (np.log(w) + (w - 1) * np.log(2 * np.pi * noise)) / 2
        else:
            by_row = xlogy(w * y, w) + w * gammaln(y + 1) - gammaln(w * y + 1)
        total += by_row[~np.isnan(y)].sum()
    return total
