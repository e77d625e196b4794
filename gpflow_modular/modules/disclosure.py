"""The guard against files that give back rows. It is not differential privacy."""

from collections.abc import Iterable

import numpy as np

from ..errors import DisclosureError
from ..inputs import Array

LEAST_ROWS = 5
MOST_LEVERAGE = 0.9
NEAR = 1e-6

UNCHECKED = "it was made without its data at hand, so it is unchecked"


class RowFinder:
    """Finds the inducing points that sit on fewer than five rows, by a sorted projection."""

    def __init__(self, X: Array) -> None:
        self.X, self.origin = X, X[0]
        extent = X.max(0) - X.min(0)
        self.near = NEAR * extent
        self.direction = np.sqrt(np.arange(2, 2 + len(extent))) / np.where(
            extent > 0, extent, np.inf
        )
        shadows = (X - self.origin) @ self.direction
        self.order = np.argsort(shadows)
        self.shadows = shadows[self.order]

    def exposing(self, Z: Array) -> Array:
        shadows, margin = (Z - self.origin) @ self.direction, 1.001 * self.near @ self.direction
        starts = self.shadows.searchsorted(shadows - margin)
        stops = self.shadows.searchsorted(shadows + margin, "right")
        found = stops > starts
        for i in np.flatnonzero(found):
            close = np.abs(self.X[self.order[starts[i] : stops[i]]] - Z[i]) <= self.near
            found[i] = 0 < close.all(1).sum() < LEAST_ROWS
        return found


def risks_of(
    X: Array, observed: Array, Z: Array, leverage: Array, off_rows: bool = False
) -> tuple[str, ...]:
    """Why sites on `Z` could give back the rows `X`.

    :param observed: the number of rows of each output.
    :param off_rows: whether `Z` is already known to sit on no row.
    """
    risks = []
    if not off_rows and (count := RowFinder(X).exposing(Z).sum()):
        risks.append(f"{count} inducing point(s) sit on a row")
    if (fewest := min(count for count in observed if count)) < LEAST_ROWS * len(Z):
        risks.append(
            f"it has {fewest} rows for {len(Z)} inducing points, fewer than {LEAST_ROWS} for each"
        )
    if count := np.count_nonzero(leverage > MOST_LEVERAGE):
        risks.append(f"{count} isolated row(s) have a leverage above {MOST_LEVERAGE}")
    return tuple(risks)


def guard(what: str, risks: Iterable[str], allow_disclosure: bool) -> None:
    if not allow_disclosure and (risks := list(risks)):
        more = f"; and {len(risks) - 5} more" if len(risks) > 5 else ""
        raise DisclosureError(
            f"{what} was not written, because it could disclose rows: {'; '.join(risks[:5])}{more}. "
            "Use fewer inducing points, placed off the rows (fit_module's defaults do), and freeze "
            "with the data. If the rows are not secret, pass allow_disclosure=True."
        )
