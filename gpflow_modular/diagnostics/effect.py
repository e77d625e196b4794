"""What a change in one column does to the shared function, on average over some rows."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy import special

from .. import policy
from ..aliases import Array, Inputs
from ..core.conditional import SharedFunction
from ..data.columns import ColumnKey, Columns
from ..data.inputs import read_cells
from ..data.tables import Table
from ..deviations.formulas import at_site, condition
from ..deviations.model import Deviations
from ..deviations.stack import Stack
from ..errors import ArgumentError, DataError, check_level, listing
from ..numerics.ops import NUMPY
from ..numerics.threads import computing
from ..prediction.gaps import Gaps
from ..prediction.snapshot import Snapshot
from .heterogeneity import RandomEffect, Target

# One site, as each function has it.
Site: TypeAlias = Sequence[Deviations]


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

    def between(
        self, pairs: Sequence[tuple[float | None, float]], level: float, sites: Sequence[Site] = ()
    ) -> Array:
        """The estimate, its sd and its interval, `[contrasts, J, 4]`.

        :param pairs: each contrast's cells, before and after. None is each row's own.
        :param sites: each is a contrast of the one pair, in place of the shared function's.
        """
        snapshot, found = self.snapshot, []
        ends = [[self._inputs(cell) for cell in pair] for pair in pairs]
        for j, shared in enumerate(snapshot.conditional.functions):
            known = snapshot.deviations[j].known if snapshot.deviations else ()
            if len(known) > 1:
                inputs = snapshot.columns.inputs_of(self.position)
                inputs = [i for i in inputs if snapshot.columns.inputs[i].holds != "empty"]
                random = RandomEffect(snapshot, j, inputs)
                targets = _targets(
                    random, ends, [site[j] for site in sites], snapshot.deviations[j]
                )
                posterior = random.posterior(targets)
            else:  # the sites are taken to be alike, so `q` says all
                means, features, left = map(np.array, zip(*(_average(shared, *X) for X in ends)))
                moments = (
                    means + features @ shared.weights,
                    left + np.sum(shared.doubt(features) ** 2, 1),
                )
                posterior = np.ones(1), *(np.resize(m, (1, len(sites) or len(m))) for m in moments)
            table = _summary(*posterior, level)
            # An input that was the same at every point of every site shows no effect.
            constant = (
                np.ptp(np.concatenate([w.site.Z for w in known] or [np.nan * ends[0][0]]), axis=0)
                == 0
            )
            unknown = [(constant & (before != after).any(0)).any() for before, after in ends]
            table[np.resize(unknown, len(table))] = np.nan, np.inf, -np.inf, np.inf
            found.append(table)
        return np.stack(found, 1)

    def _inputs(self, cell: float | None) -> Array:
        cells = self.cells.copy()
        cells[:, self.position] = cells[:, self.position] if cell is None else cell
        return Gaps(NUMPY, self.snapshot.gp.Z).filled(self.snapshot.columns.encode(cells))


@computing()
def effect(
    snapshot: Snapshot,
    X: Inputs,
    column: ColumnKey,
    values: Sequence[object],
    level: float,
    sites: Sequence[Site] = (),
) -> pd.DataFrame:
    """A row for each function, and that for each of the `sites` if there are any."""
    check_level(level)
    if isinstance(values, str) or not isinstance(values, Collection) or len(values) != 2:
        raise ArgumentError(
            f"values must be two values of the column, before and after, not {values!r}."
        )
    contrast = Contrast(snapshot, X, column)
    before, after = map(contrast.code, values)
    rows = contrast.between([(before, after)], level, sites)
    index = snapshot.function_names * len(rows)
    return pd.DataFrame(rows.reshape(-1, 4), index, ["estimate", "sd", "lower", "upper"])


def _sampled(before: Array, after: Array, most: int) -> tuple[Array, Array]:
    """At most so many rows of each end, and the weights that give their mean difference."""
    rows = np.linspace(0, len(before) - 1, min(len(before), most)).astype(int)
    return np.concatenate([before[rows], after[rows]]), np.repeat([-1, 1], len(rows)) / len(rows)


def _average(shared: SharedFunction, before: Array, after: Array) -> tuple[float, Array, float]:
    """The shared function's contrast as `mean + features · v + N(0, variance)`."""
    chunks = np.array_split(np.arange(len(after)), -(-len(after) // policy.QUADRATURE_ROWS))
    features = sum((shared.features(after[c]) - shared.features(before[c])).sum(0) for c in chunks)
    X, signs = _sampled(before, after, policy.EFFECT_ROWS)
    represented = signs @ shared.features(X)
    left = max(signs @ shared.covariance(X, X) @ signs - represented @ represented, 0.0)
    return np.mean(shared.mean(after) - shared.mean(before)), features / len(after), left


def _targets(
    random: RandomEffect,
    ends: Sequence[Sequence[Array]],
    sites: Sequence[Deviations],
    everyone: Deviations,
) -> list[Target]:
    """The shared function's contrasts, or else the first of those at each of the sites."""
    shared, targets = random.shared, []
    averages = [_average(shared, *pair) for pair in ends]
    if not sites:
        nowhere = condition(shared, Stack.of(everyone.witnesses[-1:]))
        return [Target(*one, 0 * random.basis(ends[0][0])[0], nowhere) for one in averages]
    (mean, features, _), (X, signs) = averages[0], _sampled(*ends[0], policy.SITE_EFFECT_ROWS)
    sampled, loadings = (
        shared.features(X),
        np.diff([random.basis(x).mean(0) for x in ends[0]], axis=0)[0],
    )
    for own in sites:
        if own.known[1:]:
            raise ArgumentError(
                f"That module holds the sites {listing(w.name for w in own.known)}. Name one."
            )
        site = condition(shared, Stack.of(own.witnesses[:1]))
        at = at_site(shared, site, X[None], sampled[None], full=True)
        # The random effect is added to the site's function, as the shared one is.
        change = (at.direct[0] - 1) * random.basis(X) + at.weights[0] @ random.basis(site.stack.Z)[
            0
        ]
        own_features = features + signs @ (at.features[0] - sampled)
        variance = max(signs @ at.local[0] @ signs, 0.0)
        targets.append(
            Target(
                mean + signs @ at.shift[0], own_features, variance, loadings + signs @ change, site
            )
        )
    return targets


def _summary(weights: Array, means: Array, variances: Array, level: float) -> Array:
    """The mean, sd and central interval `[T, 4]` of mixtures of normals `[G, T]`."""
    mean, sds, tails = weights @ means, np.sqrt(variances), np.array([[1 - level], [1 + level]]) / 2
    sd = np.sqrt(weights @ (variances + (means - mean) ** 2))
    # By Chebyshev's inequality each end is within these, and bisection then finds it.
    low, high = (mean + sign * sd / np.sqrt(tails[0]) + 0 * tails for sign in (-1, 1))
    for _ in range(60):
        middle = (low + high) / 2
        below = weights @ special.ndtr((middle[:, None] - means) / sds) < tails
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return np.column_stack([mean, sd, *low])
