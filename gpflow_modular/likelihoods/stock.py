"""The families of GPflow's own likelihoods, which cannot carry theirs."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import tensorflow as tf
from gpflow import likelihoods as stock
from gpflow.likelihoods import Likelihood
from gpflow.likelihoods.utils import inv_probit
from numpy.typing import ArrayLike
from scipy import special

from .. import policy
from ..aliases import Array
from ..blueprints.describe import describe
from ..blueprints.inherits import inherits
from ..data.targets import Support, Targets
from . import poisson
from .family import DENSITY_METHODS, Family
from .levels import level_at
from .quadrature import NODES, expect, on_peak
from .quantiles import Grid, Outcomes, beta_cdf, gamma_cdf, normal_quantiles

_PROBIT_FLOOR = 1e-3


class _Foreign(Family):
    """Any likelihood that is no `Family`. `base` is the stock class that a subclass speaks for."""

    base: type | tuple[type, ...] = Likelihood
    # Those that its `mean_and_var` is written for.
    usual_links: tuple[object, ...] = ()

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood, self.invlink = likelihood, getattr(likelihood, "invlink", None)
        count = getattr(likelihood, "num_bins", getattr(likelihood, "num_classes", 0))
        self.classes = tuple(range(count))

    def start(self, mean: Array, variance: Array) -> tuple[ArrayLike, ArrayLike]:
        if self.invlink is not tf.exp:
            return super().start(mean, variance)
        return np.log(
            np.where(mean > 0, mean, 1) / np.mean(getattr(self.likelihood, "binsize", 1.0))
        ), 1.0

    @property
    def _subject(self) -> Likelihood:
        return self.likelihood

    def _keeps(self, name: str, methods: Sequence[str]) -> bool:
        return inherits(self.likelihood, self.base, *methods)

    @property
    def predicts_in_numpy(self) -> bool:
        """For GPflow's own class, on its usual link and grid."""
        usual = type(self.likelihood) is self.base and self.invlink in self.usual_links
        grid = getattr(self.likelihood, "quadrature", None)
        return usual and getattr(grid, "n_gh", None) == len(NODES)


class _Gaussian(_Foreign):
    base, support, link = stock.Gaussian, "real", "identity"

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        return special.ndtr((y - mean) / np.sqrt(variance))

    def quantiles(self, X: Array, f: Sequence[Array], y: Sequence[Array], tails: Array) -> Array:
        if self._keeps("cdf", DENSITY_METHODS):
            return normal_quantiles(y[0], y[1], tails)
        return super().quantiles(X, f, y, tails)


class _StudentT(_Foreign):
    base, support, link = stock.StudentT, "real", "identity"

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        return special.stdtr(self.likelihood.df, (y - mean) / np.sqrt(variance))

    def _mixture(self, X: Array, mean: Array, var: Array, grid: Grid | None = None) -> Outcomes:
        # Its variance may be infinite, so the square of its scale stands in.
        outcomes, squares = (
            super()._mixture(X, mean, var, grid),
            level_at(self.likelihood, "scale", X),
        )
        return outcomes._replace(variance=np.broadcast_to(squares, outcomes.mean.shape))


class _Heteroskedastic(_Foreign):
    base = stock.HeteroskedasticTFPConditional

    def start(self, mean: Array, variance: Array) -> tuple[ArrayLike, ArrayLike]:
        return np.hstack([mean, np.log(variance / 2) / 2]), np.hstack([variance, variance**0])

    def _traits(self) -> list[Hashable]:
        fields = dict(describe(self.likelihood).tree.fields)
        return [fields.get("distribution_class"), *super()._traits()]


class _Poisson(_Foreign):
    base, support, usual_links = stock.Poisson, "counts", (tf.exp,)

    def __init__(self, likelihood: stock.Poisson) -> None:
        super().__init__(likelihood)
        self.link = "log" if self.invlink is tf.exp else None
        self.is_poisson = bool(self.link) and self._keeps("cdf", DENSITY_METHODS)

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        return special.pdtr(y, mean)

    def mean_and_var(self, X: Array, mean: Array, var: Array) -> tuple[Array, Array]:
        size = np.asarray(self.likelihood.binsize)
        rate = size * expect(np.exp, mean, var)
        return rate, rate + size**2 * expect(np.exp, 2 * mean, 4 * var) - rate**2

    def log_density(self, X: tf.Tensor, mean: tf.Tensor, var: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        on_grid = super().log_density(X, mean, var, y)
        if not self.is_poisson:
            return on_grid
        size = tf.cast(self.likelihood.binsize, tf.float64)
        density, width = on_peak(
            lambda f: poisson.log_mass(size[..., None], f, y[..., None]),
            lambda f: poisson.slopes(size, f, y),
            mean,
            var,
        )
        narrow = tf.reduce_any(width < policy.NARROW_PEAK, -1)
        return tf.where(narrow, tf.reduce_sum(density, -1), on_grid)


class _Gamma(_Foreign):
    base = stock.Gamma
    support: Support = "positive"

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        return gamma_cdf(y, mean, variance)


class _Exponential(_Gamma):
    base, support = stock.Exponential, "non-negative"


class _Beta(_Foreign):
    base, support = stock.Beta, "fractions"

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        return beta_cdf(y, mean, variance)


class _Bernoulli(_Foreign):
    base, usual_links = stock.Bernoulli, (inv_probit, tf.sigmoid)

    def __init__(self, likelihood: stock.Bernoulli) -> None:
        super().__init__(likelihood)
        self.classes, self.link = (0, 1), "logit" if self.invlink is tf.sigmoid else None

    def mean_and_var(self, X: Array, mean: Array, var: Array) -> tuple[Array, Array]:
        if self.link:
            p = expect(special.expit, mean, var)
        else:
            p = _PROBIT_FLOOR + (1 - 2 * _PROBIT_FLOOR) * special.ndtr(mean / np.sqrt(1 + var))
        return p, p * (1 - p)


class _Ordinal(_Foreign):
    base = stock.Ordinal

    def start(self, mean: Array, variance: Array) -> tuple[ArrayLike, ArrayLike]:
        return np.mean(self.likelihood.bin_edges), 1 + np.var(self.likelihood.bin_edges)


_STOCK = (
    _Gaussian,
    _StudentT,
    _Heteroskedastic,
    _Poisson,
    _Gamma,
    _Exponential,
    _Beta,
    _Bernoulli,
    _Ordinal,
)


def family_of(likelihood: Likelihood) -> Family:
    if isinstance(likelihood, Family):
        return likelihood
    return next((cls for cls in _STOCK if isinstance(likelihood, cls.base)), _Foreign)(likelihood)


def targets_of(likelihoods: Iterable[Likelihood]) -> list[Targets]:
    return [family_of(likelihood).targets for likelihood in likelihoods]


def log_density(
    likelihood: Likelihood, X: tf.Tensor, mean: tf.Tensor, var: tf.Tensor, y: tf.Tensor
) -> tf.Tensor:
    return family_of(likelihood).log_density(X, mean, var, y)


def describe_meaning(likelihood: Likelihood) -> str:
    traits = [
        str(getattr(getattr(t, "cls", t), "__name__", t)).replace("inv_probit", "probit link")
        for t in family_of(likelihood).meaning()
    ]
    name = type(likelihood).__name__
    return f"{name} ({', '.join(trait for trait in traits if trait != name)})"
