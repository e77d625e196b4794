"""One function's prediction under deviations, in NumPy: a mixture over the modules near a row."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from .. import policy
from ..aliases import Array, Numbers
from ..core.blocks import block_length
from ..core.conditional import SharedFunction
from ..core.neighbours import Shares, shares
from ..core.site import alike_in_size
from ..numerics.ops import NUMPY
from ..numerics.threads import each
from .formulas import Conditioned, at_new_site, at_site, condition, interpolator
from .model import Deviations
from .witness import Stack


class Marginals(NamedTuple):
    mean: Array
    variance: Array
    noise: Array


class Mixture:
    """Holds every site conditioned, so that a row costs the same however many modules there are."""

    def __init__(self, shared: SharedFunction, deviations: Deviations) -> None:
        self.shared, self.deviations = shared, deviations
        witnesses = deviations.witnesses
        self.tree = KDTree(deviations.near.points) if len(witnesses) > 1 else None
        # Sites of one size share arrays, which are filled a block at a time.
        groups = alike_in_size([w.site for w in witnesses], 1 << 60)
        self.group, self.place = np.zeros((2, len(witnesses)), int)
        self.arrays = []
        for g, group in enumerate(groups):
            self.group[group], self.place[group] = g, np.arange(len(group))
            self.arrays.append(self._conditioned(group))

    def nearest_site(self, X: Array) -> Array:
        if self.tree is None:
            return np.zeros(len(X))
        near = self.deviations.near
        return near.owner[self.tree.query(near.scaled(X))[1]]

    def marginals(self, X: Array) -> Marginals:
        shared, rows, features = self.shared, len(X), self.shared.features(X)
        nearby = self._shares(X)
        row, slot = np.nonzero(nearby.weight)
        pairs, pair = np.unique(
            nearby.owner[row, slot].astype(int) * rows + row, return_inverse=True
        )
        site, row = np.divmod(pairs, max(rows, 1))
        weight = np.bincount(pair, nearby.weight[nearby.weight > 0], len(pairs))
        shift, variance, support = np.zeros((3, len(pairs)))
        for g, tiles in self._tiles(site):
            stack, *rest, whitener = self._take(g, site[tiles[:, 0]])
            inputs = X[row[tiles]], features[row[tiles]]
            prediction = at_site(
                shared, self.deviations.spread, Conditioned(stack, *rest), whitener, *inputs
            )
            doubt = shared.doubt(prediction.features)
            shift[tiles] = prediction.shift
            variance[tiles] = prediction.local + NUMPY.dot(doubt, doubt)
            support[tiles] = prediction.support

        seen, doubt = nearby.weight.sum(1), shared.doubt(features)
        weight = weight * support * seen[row] / np.bincount(row, weight * support, rows)[row]
        unseen = np.maximum(1 - seen, 0)
        new = at_new_site(shared, self.deviations, X, features)
        mean = np.bincount(row, weight * shift, rows)
        spread = np.bincount(row, weight * (variance + (shift - mean[row]) ** 2), rows)
        spread = spread + unseen * (new + NUMPY.dot(doubt, doubt) + mean**2)
        mean = mean + shared.mean(X) + features @ shared.weights
        return Marginals(mean, np.maximum(spread, 0), nearby.noise)

    def _shares(self, X: Array) -> Shares:
        if self.tree is None:  # the one site that there is, or else a new one
            ones = np.ones((len(X), len(self.deviations.witnesses)))
            return Shares(0 * ones, ones, np.full(len(X), np.nan))
        near = self.deviations.near
        return shares(NUMPY, near, X, self.tree.query(near.scaled(X), policy.NEAREST + 1)[1])

    def _tiles(self, site: Array) -> Iterator[tuple[int, Array]]:
        """The sorted pairs as batches `[sites, length]`, in which a short run repeats its last."""
        rank = np.arange(len(site)) - np.searchsorted(site, site)
        starts = np.flatnonzero(rank % policy.SITE_ROWS == 0)
        counts = np.diff(starts, append=len(site))
        kinds = self.group[site[starts]] * 16 + np.ceil(np.log2(counts)).astype(int)
        for kind in np.unique(kinds):
            runs, g = np.flatnonzero(kinds == kind), kind // 16
            length, size = counts[runs].max(), self.arrays[g][0].shape[1]
            step = max(policy.BLOCK_ENTRIES // 2 // (size * (length + size // 4)), 1)
            for some in (runs[i : i + step] for i in range(0, len(runs), step)):
                yield g, starts[some, None] + np.minimum(np.arange(length), counts[some, None] - 1)

    def _take(self, g: int, sites: Array) -> list[Numbers]:
        places = self.place[sites]
        places = slice(places[0], places[0] + 1) if len(sites) == 1 else places  # needs no copy
        arrays, count = [array[places] for array in self.arrays[g]], len(Stack._fields)
        return [Stack(*arrays[:count]), *arrays[count:]]

    def _conditioned(self, group: list[int]) -> list[Array]:
        deviations = self.deviations
        whole = Stack.of([deviations.witnesses[k] for k in group], deviations.usual)
        step = max(block_length(len(self.shared.weights)) // whole.Z.shape[1], 1)
        spans = [slice(start, start + step) for start in range(0, len(group), step)]

        def of(span: slice) -> list[Array]:
            stack = Stack(*(array[span] for array in whole))
            site = condition(self.shared, deviations.spread, stack)
            whole.R[span], whole.y[span] = site.stack.R, site.stack.y
            return [*site[1:], interpolator(self.shared, stack)]

        arrays: list[Array] = []
        for span, parts in zip(spans, each(of, spans)):
            arrays = arrays or [np.empty((len(group), *part.shape[1:])) for part in parts]
            for array, part in zip(arrays, parts):
                array[span] = part
        return [*whole, *arrays]
