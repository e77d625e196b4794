"""The one step that sees the rows: `Σ ψψᵀ` with `ψ = (features, target)`, plus Gaussian noise.

`‖ψ‖ ≤ 1`, so one row changes the sum by `‖ψψᵀ‖ = ‖ψ‖² ≤ 1`. It is added up in whole numbers, as
rounding would make that bound inexact.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from ... import policy
from ...aliases import Array
from ...data.columns import ColumnKey
from .axes import Range
from .basis import Basis, budget_weights
from .budget import Privacy

# The whole number that stands for 1 in `ψ`. A block's sums are then exact in floats.
_UNIT, _BLOCK_ROWS = 1 << 14, 4096
SENSITIVITY = _UNIT**2


@dataclass(frozen=True, eq=False)
class Release:
    """All that a private module knows of its rows. Only `sums` depends on them."""

    # The total over all releases of these rows.
    privacy: Privacy
    inputs: tuple[ColumnKey, ...]
    # The targets that −1 and 1 stand for. Two classes are 0 and 1.
    target: tuple[float, float]
    sums: Array
    # The sd of the noise on each sum off the diagonal.
    noise: float

    @classmethod
    def of(
        cls, privacy: Privacy, inputs: tuple[ColumnKey, ...], target: Range, exact: Array
    ) -> "Release":
        """:param exact: the rows' `exact_sums`."""
        add_noise, sd = mechanism(privacy.epsilon, privacy.delta)
        noisy = np.reshape(add_noise(exact.ravel()), exact.shape) / SENSITIVITY
        ends = target.low, target.high
        return cls(privacy, inputs, ends, (noisy + noisy.T) / 2, sd / SENSITIVITY / 2**0.5)

    @cached_property
    def basis(self) -> Basis:
        return Basis.of(self.privacy, self.inputs)

    def after(self, earlier: "Release") -> "Release":
        """With what an earlier release of the same rows knew, and cost."""
        total = replace(self, privacy=self.privacy.after(earlier.privacy))
        if (self.basis, self.target) != (earlier.basis, earlier.target):
            return total
        share = earlier.noise**2 / (self.noise**2 + earlier.noise**2)
        sums = share * self.sums + (1 - share) * earlier.sums
        return replace(total, sums=sums, noise=self.noise * share**0.5)


def exact_sums(basis: Basis, cells: Array, y: Array) -> Array:
    """In units of `1 / SENSITIVITY`. A row without a target adds nothing.

    :param y: the targets, within [−1, 1].
    """
    size, seen = len(basis.sizes) + 1, ~np.isnan(y)
    cells, y, sums = cells[seen], y[seen], np.zeros((size, size), np.int64)
    # Rounding moves each entry by at most a half.
    length = _UNIT - size**0.5
    for start in range(0, len(y), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        features = basis.features(cells[block])
        rows = np.column_stack([features, policy.TARGET_SIZE * y[block]])
        rows = np.rint(rows * (length * np.sqrt(budget_weights(features)))[:, None])
        sums += (rows.T @ rows).astype(np.int64)
    return sums


@lru_cache(maxsize=64)
def mechanism(epsilon: float, delta: float) -> tuple[Callable[[Array], list[int]], float]:
    """OpenDP's discrete Gaussian mechanism with the least noise for this budget, and its scale."""
    try:
        import opendp.prelude as dp
    except ImportError as error:
        raise ImportError(
            'Private modules need OpenDP: install "gpflow_modular[privacy]".'
        ) from error
    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T=float)

    def at(scale: float) -> "dp.Measurement":
        gaussian = dp.m.make_gaussian(*space, scale=scale)
        return dp.c.make_fix_delta(dp.c.make_zCDP_to_approxDP(gaussian), delta)

    # The textbook scale is always enough, and OpenDP's accounting finds less.
    epsilon, tail = min(epsilon, policy.MOST_EPSILON), -np.log(delta)
    enough = float(SENSITIVITY * (np.sqrt(tail + epsilon) + np.sqrt(tail)) / (2**0.5 * epsilon))
    cost, scale = (float(SENSITIVITY), (epsilon, delta)), enough / 2
    if not at(scale).check(*cost):
        scale = dp.binary_search_param(at, *cost, bounds=(scale, enough))
    return at(scale), scale
