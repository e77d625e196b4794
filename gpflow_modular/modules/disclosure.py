"""The guard against files that give back rows. It is not differential privacy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..data import Dataset
from ..engine.blocks import Site
from ..engine.structure import Output
from ..errors import DisclosureError
from ..inputs import Array
from ..snapshot import Snapshot
from .risks import Risk, RiskKind

LEAST_ROWS = 5
MOST_LEVERAGE = 0.9
NEAR = 1e-6


@dataclass(frozen=True, eq=False)
class Release:
    """Rows, and what a file would say about them."""

    data: Dataset
    outputs: Sequence[Output]
    # One for each function, and all their inducing points.
    sites: Sequence[Site]
    Z: Array
    # Each row's highest leverage in any site.
    leverage: Array
    # Makes the GP that the file predicts with, for the few checks that need it.
    source: Callable[[], Snapshot]
    # Whether `Z` is already known to give back no row.
    off_rows: bool = False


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


def risks_of(release: Release) -> tuple[Risk, ...]:
    """Why a file could give back the rows."""
    risks, Z = [], release.Z
    if not release.off_rows and (count := exposing(Z, release.data.X).sum()):
        risks.append(Risk(RiskKind.POINT_ON_ROW, f"{count} inducing point(s) sit on a row"))
    observed = np.sum(~np.isnan(release.data.Y), 0)
    if (fewest := observed[observed > 0].min()) < LEAST_ROWS * len(Z):
        text = f"it has {fewest} rows for {len(Z)} inducing points, fewer than {LEAST_ROWS}"
        risks.append(Risk(RiskKind.FEW_ROWS, f"{text} for each"))
    if count := np.count_nonzero(release.leverage > MOST_LEVERAGE):
        text = f"{count} isolated row(s) have a leverage above {MOST_LEVERAGE}"
        risks.append(Risk(RiskKind.LEVERAGE, text))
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
