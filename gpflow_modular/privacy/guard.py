"""The guard against files that give back rows. It is not differential privacy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import policy
from ..aliases import Array
from ..core.site import Site
from ..core.structure import Structure
from ..data.dataset import Dataset
from ..data.inputs import spread
from ..errors import DisclosureError, listing
from .rare import rare_inputs
from .risks import Risk, RiskKind
from .standouts import Reader, Repeats, linear_leverage, shadows, usual_range


@dataclass(frozen=True, eq=False)
class Exposure:
    """Rows, and what a file would say about them."""

    data: Dataset
    structure: Structure
    # One for each function, and all their inducing points.
    sites: Sequence[Site]
    Z: Array
    # Each row's highest leverage in any site.
    leverage: Array
    # The mean of the functions `[n, J]` that the file predicts, for the few checks that need it.
    predict: Callable[[Array], Array]
    known: "Known"


class Known(NamedTuple):
    """What `fit_module` has settled already, and need not be checked again."""

    # That the points, the leverages and the levels give back no row. A level that has since lost a
    # row is still a fact about a group.
    points: bool = False
    leverage: bool = False
    levels: bool = False
    repeats: Repeats | None = None


def _shadows(points: Array, X: Array) -> tuple[Array, Array, float]:
    """`points` and the rows `X` along one line, and the most that "on a row" spans there."""
    spots, rows = shadows(X, points, X)
    return spots, rows, 2 * policy.ON_ROW * X.shape[-1]


def might_expose(Z: Array, X: Array) -> Array:
    """A quick first look at a batch: False where `exposing` would surely find nothing."""
    spots, rows, margin = _shadows(Z, X)
    return np.abs(spots[:, :, None] - rows[:, None]).min((1, 2)) <= margin


def exposing(Z: Array, X: Array) -> Array:
    """Which inducing points sit on a row that fewer than five rows share."""
    spots, rows, margin = _shadows(Z, X)
    # Sorting all rows of a large part would cost a tenth of its fit.
    edges = np.append(np.sort(spots), np.inf)
    order = np.flatnonzero(edges[edges.searchsorted(rows - margin)] <= rows + margin)
    order, near = order[np.argsort(rows[order])], policy.ON_ROW * np.ptp(X, axis=0)
    starts, stops = rows[order].searchsorted([spots - margin, spots + margin])
    exposed = stops > starts
    for i in np.flatnonzero(exposed):
        close = np.abs(X[order[starts[i] : stops[i]]] - Z[i]) <= near
        exposed[i] = 0 < close.all(1).sum() < policy.LEAST_ROWS
    return exposed


def row_groups(data: Dataset, known: Repeats | None = None) -> Array:
    """A label for each row, which the few rows that may be one person's share.

    Equal inputs are taken for repeated visits. On a full grid they are the replicates of a design,
    unless their targets are equal too.
    """
    X, holes = data.X, np.isnan(data.Y)
    of_inputs = known or Repeats.of(X)
    repeats = Repeats.of(np.hstack([X, holes])) if holes.any() else of_inputs
    if repeats.count.max() > 1 and of_inputs.on_grid:
        entries = Repeats.of(np.hstack([X, holes, np.nan_to_num(data.Y)]))
        return np.where(repeats.count < policy.LEAST_ROWS, entries.first, np.arange(len(X)))
    return repeats.groups


def by_group(groups: Array, leverage: Array) -> Array:
    """Each row's group's leverage: entering a row twice halves its own, but hides nothing."""
    return np.bincount(groups, leverage)[groups]


def far_groups(X: Array) -> list[Array]:
    """The rows beyond each end of each column's usual range."""
    low, high = usual_range(X)
    beyond = np.hstack([low > X, high < X])
    return [np.flatnonzero(column) for column in beyond.T[beyond.any(0)]]


def far_and_read(far: Sequence[Array], leverage: Array) -> Array:
    """Which rows are in one of the `far_groups` whose targets can be read."""
    exposed = np.zeros(len(leverage), bool)
    for rows in far:
        exposed[rows] |= leverage[rows].sum() > policy.MOST_FAR_LEVERAGE
    return exposed


def risks_of(exposure: Exposure) -> tuple[Risk, ...]:
    """Why a file could give back the rows."""
    risks, Z, data, known = [], exposure.Z, exposure.data, exposure.known
    if not known.points and (count := _points_on_rows(Z, data.X)):
        risks.append(Risk(RiskKind.POINT_ON_ROW, f"{count} inducing point(s) sit on a row"))
    observed = len(data.Y) - np.isnan(data.Y).sum(0)
    if (fewest := observed[observed > 0].min()) < policy.LEAST_ROWS * len(Z):
        text = f"it has {fewest} rows for {len(Z)} inducing points, fewer than {policy.LEAST_ROWS}"
        risks.append(Risk(RiskKind.FEW_ROWS, f"{text} for each"))
    if not known.leverage and (count := _isolated_rows(exposure)):
        text = f"{count} isolated row(s) have so much leverage that their targets can be read"
        risks.append(Risk(RiskKind.LEVERAGE, text))
    if not (data.columns.is_plain or known.levels) and (rare := rare_inputs(data)):
        text = f"{listing(rare)} has a level or an empty cell in under {policy.LEAST_ROWS} rows"
        risks.append(Risk(RiskKind.RARE_LEVEL, text))
    for d, name in enumerate(data.outputs):
        if observed[d] >= policy.LEAST_ROWS and _has_dominant_target(exposure, d, observed[d]):
            text = f"one row dominates the targets of {name!r}, so its value can be read"
            risks.append(Risk(RiskKind.DOMINANT_TARGET, text))
    return tuple(risks)


def _points_on_rows(Z: Array, X: Array) -> int:
    if count := np.count_nonzero(exposing(Z, X)):
        return int(count)
    reader = Reader.of(X)
    return reader.telling_hits(Z) if reader else 0


def may_isolate(leverage: Array, structure: Structure) -> Array:
    """A quick first look at a batch: False where no group of up to four rows can be isolated."""
    return ((policy.LEAST_ROWS - 1) * leverage.max(-1) > policy.MOST_FAR_LEVERAGE) | _has_slopes(
        structure
    )


def _has_slopes(structure: Structure) -> bool:
    return structure.mean.slot is None and not structure.mean.zero


def _isolated_rows(exposure: Exposure) -> int:
    X, leverage, structure = exposure.data.X, exposure.leverage, exposure.structure
    if not may_isolate(leverage, structure):
        return 0
    exposed = (
        by_group(row_groups(exposure.data, exposure.known.repeats), leverage) > policy.MOST_LEVERAGE
    )
    if (far := far_groups(X)) and _has_slopes(structure):
        # A mean's slopes fit a far row too, which no site's leverage shows.
        leverage = np.maximum(leverage, linear_leverage(X))
    return int(np.count_nonzero(exposed | far_and_read(far, leverage)))


def _has_dominant_target(exposure: Exposure, d: int, count: int) -> bool:
    """Whether one row, however often it was entered, all but decides a sum that the file holds."""
    output, X, y = exposure.structure.outputs[d], exposure.data.X, exposure.data.Y[:, d]
    if len(y) > count:
        X, y = X[~np.isnan(y)], y[~np.isnan(y)]
    squares = (y - y.sum() / count) ** 2
    worst, total = squares.argmax(), squares.sum()
    copies = y == y[worst]
    # Most parts end here: this is about the least share of a target that stands out.
    if np.count_nonzero(copies) * squares[worst] <= total / (1.3 + count / policy.OUTLYING_SDS**2):
        return False
    copies[copies] = (X[copies] == X[worst]).all(1)
    if copies.sum() >= policy.LEAST_ROWS or copies.all() or output.family.codes:
        return False
    gap, sd = abs(y[worst] - y[~copies].mean()), spread(y[~copies, None])[0]
    if squares[copies].sum() > policy.MOST_SHARE * total:
        return bool(output.noise or gap > policy.SKEWED_SDS * (sd or 1))
    # In a small part the row drags the mean along, and so its share understates it.
    if gap > policy.WILD_SDS * sd > 0:
        return True
    if not output.noise or gap < policy.OUTLYING_SDS * sd:
        return False

    def residual_squares(rows: Array) -> float:
        return np.sum((y[rows] - exposure.predict(X[rows])[:, output.functions.start]) ** 2)

    # A few of the other rows nearly always settle it.
    allowed = residual_squares(copies) * (1 / policy.MOST_SHARE - 1)
    others = np.flatnonzero(~copies)
    return all(residual_squares(rows) < allowed for rows in (others[:32], others))


def guard(what: str, risks: Iterable[str], allow_disclosure: bool) -> None:
    if not allow_disclosure and (risks := list(risks)):
        more = f"; and {len(risks) - 5} more" if len(risks) > 5 else ""
        raise DisclosureError(
            f"{what} was not written, as it could disclose rows: {'; '.join(risks[:5])}{more}. "
            "fit_module's defaults pass this guard. Otherwise freeze with the data, on fewer "
            "inducing points that are off the rows; for new rows or refreeze, those are the "
            "meta-GP's num_inducing. If the rows are not secret, pass allow_disclosure=True."
        )
