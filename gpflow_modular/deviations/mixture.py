"""One function's prediction under the mixed model, in NumPy: a mixture over a row's sites."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from .. import policy
from ..aliases import Array
from ..core.blocks import block_length
from ..core.conditional import SharedFunction
from ..core.neighbours import Shares, shares
from ..numerics.ops import NUMPY
from ..numerics.threads import each
from .formulas import Conditioned, at_site, condition
from .model import Deviations
from .stack import Stack


class Mixture:
    """Holds every site conditioned, so that a row costs the same however many modules there are."""

    def __init__(self, shared: SharedFunction, sites: Deviations) -> None:
        self.shared, self.sites, count = shared, sites, len(sites.witnesses)
        stacks = sites.stacks(block_length(len(shared.weights)), range(count))
        self.conditioned = list(each(lambda pair: condition(shared, pair[1]), stacks))
        # Each site's stack, and its place in that.
        self.group, self.place = np.zeros((2, count), int)
        for g, (positions, _) in enumerate(stacks):
            self.group[positions], self.place[positions] = g, np.arange(len(positions))

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.sites.near.points)

    @cached_property
    def needs_search(self) -> bool:
        """Whether a row's sites or its noise depend on which points are near it."""
        near = self.sites.near
        claimed = (near.claim > 0) & (near.owner != near.fallback)
        return bool(claimed.any() or np.ptp(near.noise[near.mass > 0]) > 1e-12)

    def nearest_site(self, X: Array) -> Array:
        near = self.sites.near
        return near.owner[self.tree.query(near.scaled(X))[1]]

    def shares(self, X: Array) -> Shares:
        """The sites that rows at `X` may come from."""
        near = self.sites.near
        if not self.needs_search:
            return Shares(np.full((len(X), 1), int(near.fallback)), np.ones((len(X), 1)), 1.0)
        return shares(NUMPY, near, X, self.tree.query(near.scaled(X), policy.NEAREST + 1)[1])

    def marginals(self, X: Array, sites: Shares) -> tuple[Array, Array]:
        """The mean and variance `[n]` of the mixture of these sites' predictions."""
        shared, rows, features = self.shared, len(X), self.shared.features(X)
        row, slot = np.nonzero(sites.weight)
        pairs, pair = np.unique(sites.site[row, slot] * rows + row, return_inverse=True)
        weight = np.bincount(pair, sites.weight[row, slot], len(pairs))
        site, row = np.divmod(pairs, max(rows, 1))
        means, variances = np.zeros((2, len(pairs)))
        for conditioned, tiles in self._tiles(site):
            prediction = at_site(shared, conditioned, X[row[tiles]], features[row[tiles]])
            doubt = shared.doubt(prediction.features)
            means[tiles] = prediction.shift + prediction.features @ shared.weights
            variances[tiles] = prediction.local + NUMPY.dot(doubt, doubt)
        mean = np.bincount(row, weight * means, rows)
        variance = np.bincount(row, weight * (variances + (means - mean[row]) ** 2), rows)
        return mean + shared.mean(X), np.maximum(variance, 0)

    def _tiles(self, site: Array) -> Iterator[tuple[Conditioned, Array]]:
        """The sorted pairs as batches `[sites, length]`, in which a short run repeats its last."""
        rank = np.arange(len(site)) - np.searchsorted(site, site)
        starts = np.flatnonzero(rank % policy.SITE_ROWS == 0)
        counts = np.diff(starts, append=len(site))
        kinds = self.group[site[starts]] * 16 + np.ceil(np.log2(counts)).astype(int)
        for kind in np.unique(kinds):
            runs, (stack, *rest) = np.flatnonzero(kinds == kind), self.conditioned[kind // 16]
            length, size = counts[runs].max(), stack.Z.shape[1]
            step = max(policy.BLOCK_ENTRIES // 2 // (size * (length + size // 4)), 1)
            for some in (runs[i : i + step] for i in range(0, len(runs), step)):
                places = self.place[site[starts[some]]]
                taken = slice(places[0], places[0] + 1) if len(some) == 1 else places  # no copy
                chosen = Stack(*(array[taken] for array in stack)), *(a[taken] for a in rest)
                offsets = np.minimum(np.arange(length), counts[some, None] - 1)
                yield Conditioned(*chosen), starts[some, None] + offsets
