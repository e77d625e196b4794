"""What one module says of one function, and many such as padded arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from gpflow import kernels

from .. import policy
from ..aliases import Array, Numbers
from ..core.condense import Scatter
from ..core.neighbours import Neighbourhood
from ..core.site import Site
from ..data.align import Alignment

# One formula serves every family, so that a batch can mix them: the first four numbers `c` give
# `(1 + c₀ r + c₁ r²) exp(−c₂ r − c₃ r²)`. With the fifth, `exp(−c₄ r)` is a rough look-alike.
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


class Level(NamedTuple):
    """A site's noise, as judged beside the other sites'."""

    # The factor on the site's precision, and the noise variance to predict with.
    weight: float
    noise: float
    # The variance of `f` that the module's points are too few to see.
    blur: float
    # What is added to the function that the site speaks of.
    shift: float = 0.0
    # The factor on its kernel's variance, as the prior of its deviation.
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Witness:
    name: str
    site: Site
    rows: int
    # Whether the targets were all equal.
    flat: bool
    # The function's level, and its variance about that, over the module's region.
    moments: Array
    kernel: OwnKernel
    scatter: Scatter
    # The noise variance at each point, as the module predicts it. None unless it is Gaussian.
    own_noise: Array | None
    # Whether that is one number, which the module learned from its own rows.
    learned_noise: bool
    # Whether the targets are taken as Poisson counts, which real ones often scatter more than.
    counts: bool
    level: Level | None = None

    @cached_property
    def weighed(self) -> Site:
        if self.level is None:
            return self.site
        root, (Z, R, y) = self.level.weight**0.5, self.site.moved(self.level.shift).arrays
        return Site(Z, root * R, root * y)

    @property
    def noise(self) -> Array | None:
        if self.level is None or not self.learned_noise:
            return self.own_noise
        return np.full(len(self.site.Z), self.level.noise)

    @property
    def blur(self) -> float:
        return self.level.blur if self.level else 0.0

    @property
    def gain_in_constant(self) -> float:
        """What its `level` adds to the site's `c`."""
        if self.level is None or not self.learned_noise:
            return 0.0
        missed, noise, residual, freedom, _ = self.scatter
        misfit = (freedom * residual + self.rows * missed) / noise
        return 0.5 * (self.rows * np.log(self.level.weight) - (self.level.weight - 1) * misfit)

    def aligned(self, alignment: Alignment | None) -> "Witness":
        if alignment is None:
            return self
        kernel = self.kernel._replace(rates=alignment.by_input(self.kernel.rates))
        return replace(
            self, site=replace(self.site, Z=alignment.points(self.site.Z)), kernel=kernel
        )


def usual_kernel(witnesses: Sequence[Witness]) -> OwnKernel:
    """The kernel of a typical row's module. A rate is 0 where no module speaks of the column."""
    telling = [witness for witness in witnesses if _tells_its_kernel(witness)] or witnesses
    rows = np.array([witness.rows for witness in telling], float)
    shapes, variances, rates = map(np.array, zip(*(witness.kernel for witness in telling)))
    weights = rows[:, None] * (rates > 0) * [witness.site.varies for witness in telling]
    logs = np.sum(weights * np.log(np.where(weights > 0, rates, 1)), 0)
    rates = np.exp(logs / np.maximum(weights.sum(0), 1)) * weights.any(0)
    kinds, kind = np.unique(shapes, axis=0, return_inverse=True)
    return OwnKernel(
        kinds[np.bincount(kind, rows).argmax()], np.average(variances, weights=rows), rates
    )


def neighbourhood(witnesses: Sequence[Witness], noise: Sequence[Array | None]) -> Neighbourhood:
    """:param noise: at each witness's points. Those without any get the others' mean."""
    known = [(given.mean(), w.rows) for given, w in zip(noise, witnesses) if given is not None]
    usual = sum(level * rows for level, rows in known) / max(sum(rows for _, rows in known), 1)
    filled = [
        np.full(len(w.site.Z), usual) if given is None else given
        for given, w in zip(noise, witnesses)
    ]
    mass = np.concatenate([w.rows * w.site.shares for w in witnesses])
    return Neighbourhood.of([w.site.Z for w in witnesses], mass, np.concatenate(filled))


class Stack(NamedTuple):
    """Weighed sites with leading axes `[...]`: `Z [..., m, D]`, `R [..., r, m]`, `y [..., r]`."""

    Z: Numbers
    R: Numbers
    y: Numbers
    # 1 at the points that only pad a site to the stack's size.
    padding: Numbers
    # The fields of `OwnKernel`.
    shape: Numbers
    variance: Numbers
    rates: Numbers
    # How far the module's own interpolation is followed, and the error at which that is halved.
    trust: Numbers
    reach: Numbers
    # The module's own variance, over the `variance` of its deviation's prior.
    own_share: Numbers
    blur: Numbers

    @classmethod
    def of(cls, witnesses: Sequence[Witness], usual: OwnKernel) -> "Stack":
        sites = Site.stack([witness.weighed for witness in witnesses])
        sizes = np.array([len(witness.site.Z) for witness in witnesses])
        padding = 1.0 * (np.arange(sites.Z.shape[1]) >= sizes[:, None])
        terms = (
            np.array(part) for part in zip(*(site_terms(witness, usual) for witness in witnesses))
        )
        return cls(*sites.arrays, padding, *terms)

    @property
    def kernel(self) -> OwnKernel:
        return OwnKernel(self.shape, self.variance, self.rates)


def site_terms(witness: Witness, usual: OwnKernel) -> tuple[Array | float, ...]:
    """The fields of a `Stack` from `shape` on. What a module could not learn is the usual one's."""
    if not _tells_its_kernel(witness):
        return *usual, 0.0, usual.variance, 1.0, witness.blur
    (shape, variance, rates), scatter = witness.kernel, witness.scatter
    clarity = (variance / scatter.noise / policy.CLEAR_SIGNAL) ** 2 if scatter.missed else 0.0
    rates = np.where(witness.site.varies, rates, usual.rates)
    reach = policy.REACH * scatter.missed or variance
    scale = witness.level.scale if witness.level else 1.0
    trust = clarity / (1 + clarity)
    return shape, scale * variance, rates, trust, scale * reach, 1 / scale, witness.blur


def _tells_its_kernel(witness: Witness) -> bool:
    return len(witness.site.Z) > 1 and not witness.flat
