"""What a change in one column does to the shared function, on average over some rows."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import special

from .. import policy
from ..aliases import Array, Inputs
from ..core.conditional import SharedFunction
from ..data.columns import ColumnKey, Columns
from ..data.inputs import read_cells, spread, standardise
from ..data.tables import Table
from ..deviations.bound import panels_of
from ..deviations.formulas import Conditioned, condition
from ..errors import ArgumentError, DataError, check_level, listing
from ..numerics.linalg import T
from ..numerics.ops import NUMPY
from ..prediction.gaps import Gaps
from ..prediction.snapshot import Snapshot


class Contrast:
    """Rows as cells, in which one column can be set to other values."""

    def __init__(self, snapshot: Snapshot, X: Inputs | Table, column: ColumnKey) -> None:
        self.snapshot, columns = snapshot, snapshot.columns
        self.position = columns.position(column)
        self.key, self.column = columns.keys[self.position], columns.each[self.position]
        if self.column.kind in ("aside", "blank"):
            raise ArgumentError(
                f"Column {self.key!r} is no input with values: it is the likelihood's, or was "
                "empty at every site, or had only levels that the guard hid as too rare."
            )
        each = [
            replace(c, optional=True) if k == self.position else c
            for k, c in enumerate(columns.each)
        ]
        self.cells = read_cells(X, replace(columns, each=tuple(each), takes_empty=True))[0]
        if not len(self.cells):
            raise DataError("X has no rows to average the effect over.")

    def code(self, value: object) -> float:
        """A value of the column as a cell."""
        alone = Columns((self.column,), (str(self.key),), True)
        ((cell,),) = read_cells(pd.DataFrame({str(self.key): [value]}), alone, "values")[0]
        if np.isnan(cell) and not self.column.levels and self.column.fill is None:
            raise ArgumentError(f"Column {self.key!r} had too few empty cells to show an effect.")
        if self.column.levels and not (
            cell in self.column.codes or (np.isnan(cell) and None in self.column.levels)
        ):
            raise ArgumentError(
                f"Column {self.key!r} has the levels {listing(self.column.levels)}, not {value!r}."
            )
        return cell

    def between(self, before: float | None, after: float, level: float) -> Array:
        """For each function the estimate, its sd and its interval. None is each row's value."""
        ends = [self._inputs(before), self._inputs(after)]
        found = []
        for j, shared in enumerate(self.snapshot.conditional.functions):
            (m0, f0), (m1, f1) = (_averages(shared, X) for X in ends)
            variance = np.sum(shared.doubt(f1 - f0) ** 2) + _remainder(shared, *ends)
            estimate, sd = m1 - m0 + (f1 - f0) @ shared.weights, np.sqrt(variance)
            half = sd * special.stdtrit(self._freedom(j, f1 - f0, variance), (1 + level) / 2)
            found.append([estimate, sd, estimate - half, estimate + half])
        return np.array(found)

    def _inputs(self, cell: float | None) -> Array:
        cells = self.cells.copy()
        cells[:, self.position] = cells[:, self.position] if cell is None else cell
        return Gaps(NUMPY, self.snapshot.gp.Z).filled(self.snapshot.columns.encode(cells))

    def _freedom(self, function: int, contrast: Array, variance: float) -> float:
        """Satterthwaite's degrees of freedom.

        How far sites differ is known from the sites alone, so the part of the variance that comes
        from their deviations has only as many as they leave.
        """
        if not self.snapshot.deviations or len(self.snapshot.deviations[function].witnesses) < 2:
            return np.inf
        shared = self.snapshot.conditional.function(function)
        weights = shared.doubt(shared.doubt(contrast))
        offset = self.snapshot.deviations[function].spread.offset
        by_site = []
        for site in self._conditioned[function]:
            # The estimate's slope on each site's function at its points.
            pull = T(site.stack.R) @ (site.stack.R @ site.features @ weights)[..., None]
            by_site.append((T(pull) @ (site.local + offset) @ pull).ravel())
        from_sites = np.concatenate(by_site).sum()
        return (
            self._spare_sites(function) * (variance / (from_sites + 1e-300 + 1e-9 * variance)) ** 2
        )

    def _spare_sites(self, function: int) -> int:
        """The sites, less one for their level and one for each trait that tells them apart."""
        sites = [witness.site for witness in self.snapshot.deviations[function].witnesses]
        traits = np.array([site.Z[0] for site in sites])[
            :, ~np.any([site.varies for site in sites], 0)
        ]
        traits = standardise(traits, traits[0], spread(traits))
        return max(len(sites) - 1 - (np.linalg.matrix_rank(traits) if traits.size else 0), 1)

    @cached_property
    def _conditioned(self) -> list[list[Conditioned]]:
        functions, deviations = self.snapshot.conditional.functions, self.snapshot.deviations
        panels = panels_of(deviations, len(self.snapshot.gp.Z))
        return [
            [condition(shared, deviations[j].spread, p.stack) for p in panels if p.function == j]
            for j, shared in enumerate(functions)
        ]


def effect(
    snapshot: Snapshot, X: Inputs, column: ColumnKey, values: Sequence[object], level: float
) -> pd.DataFrame:
    check_level(level)
    if isinstance(values, str) or not isinstance(values, Collection) or len(values) != 2:
        raise ArgumentError(
            f"values must be two values of the column, before and after, not {values!r}."
        )
    contrast = Contrast(snapshot, X, column)
    before, after = map(contrast.code, values)
    rows = contrast.between(before, after, level)
    return pd.DataFrame(rows, snapshot.function_names, ["estimate", "sd", "lower", "upper"])


def _averages(shared: SharedFunction, X: Array) -> tuple[float, Array]:
    """The mean function and the features, over the rows."""
    chunks = np.array_split(X, -(-len(X) // policy.QUADRATURE_ROWS))
    return shared.mean(X).mean(), np.sum(
        [shared.features(chunk).sum(0) for chunk in chunks], 0
    ) / len(X)


def _remainder(shared: SharedFunction, before: Array, after: Array) -> float:
    """The variance of the part of the contrast that `Z*` cannot represent."""
    rows = np.linspace(0, len(before) - 1, min(len(before), policy.EFFECT_ROWS)).astype(int)
    X, signs = (
        np.concatenate([before[rows], after[rows]]),
        np.repeat([-1, 1], len(rows)) / len(rows),
    )
    represented = signs @ shared.features(X)
    return max(signs @ shared.covariance(X, X) @ signs - represented @ represented, 0.0)
