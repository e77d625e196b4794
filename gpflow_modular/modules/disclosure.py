"""The guard against files that give back rows. It is not differential privacy."""

from collections.abc import Iterable

import numpy as np

from ..errors import DisclosureError
from ..inputs import Array

LEAST_ROWS = 5
MOST_LEVERAGE = 0.9
NEAR = 1e-6

UNCHECKED = "it was made without its data at hand, so it is unchecked"
_ON_A_ROW = "sit on a row"
BORROWED = f"its inducing points come from another module, where they may {_ON_A_ROW}"


def points_may_be_rows(risks: Iterable[str]) -> bool:
    """Whether, given these risks, inducing points alone could give something away."""
    return any(_ON_A_ROW in risk or UNCHECKED in risk for risk in risks)


def _shadows(points: Array, X: Array) -> tuple[Array, Array, Array]:
    """`points` and the rows `X` along a slanted line, and the most that "on a row" spans there."""
    extent, slant = np.ptp(X, axis=-2)[..., None], np.sqrt(np.arange(2, 2 + X.shape[-1]))[:, None]
    direction, origin = slant / np.where(extent > 0, extent, np.inf), X[..., :1, :]
    own, rows = (((p - origin) @ direction)[..., 0] for p in (points, X))
    return own, rows, 1.001 * NEAR * slant.sum()


def might_expose(Z: Array, X: Array) -> Array:
    """A quick first look at a batch: False where `exposing` would surely find nothing."""
    own, rows, margin = _shadows(Z, X)
    return np.abs(own[:, :, None] - rows[:, None]).min((1, 2)) <= margin


def exposing(Z: Array, X: Array) -> Array:
    """Which inducing points sit on a row that fewer than five rows share."""
    own, rows, margin = _shadows(Z, X)
    order, near = np.argsort(rows), NEAR * np.ptp(X, axis=0)
    starts, stops = rows[order].searchsorted([own - margin, own + margin])
    found = stops > starts
    for i in np.flatnonzero(found):
        close = np.abs(X[order[starts[i] : stops[i]]] - Z[i]) <= near
        found[i] = 0 < close.all(1).sum() < LEAST_ROWS
    return found


def risks_of(
    X: Array, observed: Iterable[int], Z: Array, leverage: Array, off_rows: bool = False
) -> tuple[str, ...]:
    """Why sites on `Z` could give back the rows `X`.

    :param observed: the number of rows of each output.
    :param off_rows: whether `Z` is already known to sit on no row.
    """
    risks = []
    if not off_rows and (count := exposing(Z, X).sum()):
        risks.append(f"{count} inducing point(s) {_ON_A_ROW}")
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
            f"{what} was not written, as it could disclose rows: {'; '.join(risks[:5])}{more}. "
            "fit_module's defaults pass this guard. Otherwise freeze with the data, on fewer "
            "inducing points that are off the rows; for new rows or refreeze, those are the "
            "meta-GP's num_inducing. If the rows are not secret, pass allow_disclosure=True."
        )
