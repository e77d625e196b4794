"""Find the cycles in the rows, since no search reaches a period from afar."""

import numpy as np

from ... import policy
from ...aliases import Array


def strongest_periods(X: Array, y: Array, count: int) -> Array:
    """The `count` strongest periods of `y [n]` along each column of `X [n, D]`, `[count, D]`.

    Each is the peak of a periodogram of what a straight line and the earlier ones leave. A column
    with too few values has NaN.
    """
    rows = np.flatnonzero(~np.isnan(y))
    rows = np.random.default_rng(0).permutation(rows)[: policy.PERIOD_ROWS]
    periods = np.full((count, X.shape[1]), np.nan)
    for column, x in enumerate(X[rows].T):
        # Beyond one cycle for two values, evenly spaced rows repeat the peaks below.
        cycles = np.arange(
            1.5, min(len(np.unique(x)) / 2, policy.PERIOD_CYCLES), 1 / policy.PERIOD_OVERSAMPLING
        )
        if not len(cycles):
            continue
        t = (x - x.min()) / np.ptp(x)
        waves, known = np.exp(2j * np.pi * cycles[:, None] * t), [np.ones_like(t), t]
        for k in range(count):
            design = np.stack(known, 1)
            left = y[rows] - design @ np.linalg.lstsq(design, y[rows], rcond=None)[0]
            peak = np.argmax(np.abs(waves @ left))
            periods[k, column] = np.ptp(x) / cycles[peak]
            known += [waves[peak].real, waves[peak].imag]
    return periods
