"""What one module says of one function."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from gpflow import kernels

from ..aliases import Array, Numbers
from ..core.condense import Scatter
from ..core.site import Site
from ..data.align import Alignment

# One formula serves every family, so that a batch can mix them: the first four numbers `c` give
# `(1 + c₀ r + c₁ r²) exp(−c₂ r − c₃ r²)`. The fifth is in proportion to the lengthscale at which
# the families look alike.
SHAPES = {
    kernels.SquaredExponential: (0.0, 0.0, 0.0, 0.5, 1 / 6),
    kernels.Matern52: (5**0.5, 5 / 3, 5**0.5, 0.0, 1.6 / 6),
    kernels.Matern32: (3**0.5, 0.0, 3**0.5, 0.0, 2.2 / 6),
    kernels.Matern12: (0.0, 0.0, 1.0, 0.0, 1.0),
}


class OwnKernel(NamedTuple):
    """A module's kernel, or a stack of them. `rates` are one over the lengthscales."""

    shape: Numbers
    variance: Numbers
    rates: Numbers

    @property
    def likeness(self) -> float:
        """Its lengthscales, over those of a squared exponential that looks alike."""
        return self.shape[4] / SHAPES[kernels.SquaredExponential][4]


class Weighing(NamedTuple):
    """How a site counts in the mixed model, as judged beside the other sites."""

    # The factor on the site's precision, and the noise variance to predict with.
    weight: float = 1.0
    noise: float = 0.0
    # The variance of `f` that the module's points are too few to see.
    unresolved: float = 0.0
    # What is added to the function that the site speaks of.
    shift: float = 0.0
    # How far the module has its region to itself, from 0 to 1.
    solitude: float = 0.0


@dataclass(frozen=True, eq=False)
class Witness:
    name: str
    site: Site
    rows: int
    kernel: OwnKernel
    # Whether the targets were all equal.
    flat: bool = False
    # The function's level, and its variance about that, over the module's region.
    moments: Array = field(default_factory=lambda: np.zeros(2))
    scatter: Scatter = Scatter()
    # The noise variance at each point, as the module predicts it. None unless it is Gaussian.
    own_noise: Array | None = None
    # Whether that is one number, which the module learned from its own rows.
    learned_noise: bool = False
    # Whether the function is in the units of its targets, and not on a link's scale.
    has_units: bool = False
    weighing: Weighing = Weighing()

    @cached_property
    def weighed(self) -> Site:
        root, (Z, R, y) = self.weighing.weight**0.5, self.site.moved(self.weighing.shift).arrays
        return Site(Z, root * R, root * y)

    @property
    def relative_noise(self) -> Array:
        """The noise variance at each point, over its mean."""
        noise = np.ones(len(self.site.Z)) if self.own_noise is None else self.own_noise
        return noise / noise.mean()

    @property
    def gain_in_constant(self) -> float:
        """What its weight adds to the site's `c`."""
        if not self.learned_noise:
            return 0.0
        scatter, weight = self.scatter, self.weighing.weight
        misfit = (scatter.freedom * scatter.residual + self.rows * scatter.missed) / scatter.noise
        return 0.5 * (self.rows * np.log(weight) - (weight - 1) * misfit)

    def aligned(self, alignment: Alignment | None) -> "Witness":
        if alignment is None:
            return self
        kernel = self.kernel._replace(rates=alignment.by_input(self.kernel.rates))
        return replace(
            self, site=replace(self.site, Z=alignment.points(self.site.Z)), kernel=kernel
        )


def usual_kernel(witnesses: Sequence[Witness], inputs: int) -> OwnKernel:
    """The kernel of a typical row's module. A rate is 0 where no module speaks of the column."""
    if not witnesses:
        return OwnKernel(np.zeros(5), 0.0, np.zeros(inputs))
    telling = [w for w in witnesses if len(w.site.Z) > 1 and not w.flat] or witnesses
    rows = np.array([witness.rows for witness in telling], float)
    shapes, variances, rates = map(np.array, zip(*(witness.kernel for witness in telling)))
    weights = rows[:, None] * (rates > 0) * [witness.site.varies for witness in telling]
    logs = np.sum(weights * np.log(np.where(weights > 0, rates, 1)), 0)
    rates = np.exp(logs / np.maximum(weights.sum(0), 1)) * weights.any(0)
    kinds, kind = np.unique(shapes, axis=0, return_inverse=True)
    return OwnKernel(
        kinds[np.bincount(kind, rows).argmax()], np.average(variances, weights=rows), rates
    )
