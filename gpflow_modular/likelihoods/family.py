"""What the package needs to know of a likelihood, beyond its density."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from numbers import Integral

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from gpflow.base import MeanAndVariance
from gpflow.likelihoods import Likelihood
from numpy.typing import ArrayLike

from .. import policy
from ..aliases import Array, Numbers
from ..blueprints.describe import describe
from ..blueprints.inherits import inherits
from ..data.columns import ColumnKey
from ..data.targets import Support, Targets
from ..errors import ArgumentError, UnsupportedModelError
from .quantiles import Grid, Outcomes, by_cdf, mixture_quantiles, normal_quantiles
from .tabulated import by_density, probed_support

# A subclass that overrides one of these no longer has its base's link, or its base's `cdf`.
MEAN_METHODS = "_conditional_mean", "_predict_mean_and_var", "_odds"
MOMENT_METHODS = "_predict_mean_and_var", "_conditional_mean", "_conditional_variance"
DENSITY_METHODS = "log_prob", "_log_prob", "_scalar_log_prob", "_distribution"


class Family:
    """Inherit from this before a GPflow likelihood class, and override what you know.

    All of it is optional: see docs/architecture.md.
    """

    # Targets outside this are refused. With None they need only be finite.
    support: Support | None = None
    # The labels, if the targets are classes.
    classes: tuple[Hashable, ...] = ()
    # What the functions stand for, such as "identity", "log" or "logit". Modules of different
    # likelihoods merge if they have the same link, support and classes.
    link: str | None = None
    # Whether the variance is the mean. Real counts often scatter more, which a merge allows for.
    is_poisson = False
    # `(mean, variance) -> −∂²/∂f² log p`, averaged over `f` and `y`, for sites to use in place of
    # each row's own curvature.
    expected_curvature: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None = None

    # A column of `X` that it reads, such as an exposure: a name, or a position in an array. The
    # kernel never sees it, and a file holds none of its values.
    column: ColumnKey | None = None
    column_support: Support = "positive"

    def given(self, X: Numbers) -> Numbers:
        """That column of `X`, as `[..., 1]`."""
        if not isinstance(self.column, Integral):
            raise UnsupportedModelError(
                "Outside gpflow_modular's models, a likelihood needs its column's position, "
                f"not {self.column!r}."
            )
        return X[..., self.column][..., None]

    def admits(self, given: Array, y: Array) -> Array:
        """Which targets are possible beside these values of its column."""
        return np.ones(y.shape, bool)

    def per_unit(self, given: Array, y: Array) -> Array:
        """The targets as if its column were 1, from which `start` is worked out."""
        return y

    def start(self, mean: Array, variance: Array) -> tuple[ArrayLike, ArrayLike]:
        """The functions' typical levels and variances `[B, J]`, from the targets', `[B, 1]`."""
        if self.link == "identity":
            return mean, variance
        return (np.log(mean), 1.0) if self.link == "log" else (0.0, 1.0)

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        """`P(Y ≤ y)` at functions that give `Y` this mean and variance, in NumPy.

        `X` is `[n, D]`, `y` is `[n, 1]`, and the rest are `[n, S]`.
        """
        raise NotImplementedError

    def log_density(self, X: tf.Tensor, mean: tf.Tensor, var: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """The predictive log density."""
        return self._subject.predict_log_density(X, mean, var, y)

    def mean_and_var(self, X: Array, mean: Array, var: Array) -> tuple[Array, Array]:
        """`predict_mean_and_var` in NumPy, which spares small predictions a call of TensorFlow."""
        raise NotImplementedError

    def as_predicted(self, y: Array) -> Array:
        """Targets `[N, 1]` in the columns of `predict_y`."""
        return y

    # The package's side.

    @property
    def codes(self) -> dict[Hashable, float]:
        """The number that stands for each class in a tensor: itself, or for text its position."""
        textual = any(isinstance(label, str) for label in self.classes)
        numbers = np.array(range(len(self.classes)) if textual else self.classes, float)
        return dict(zip(self.classes, numbers))

    @property
    def targets(self) -> Targets:
        name, reading = (
            type(self._subject).__name__,
            (self.column, self.column_support, self.admits),
        )
        return Targets(name, self.support or "real", self.codes, *reading)

    @property
    def predicts_in_numpy(self) -> bool:
        return type(self).mean_and_var is not Family.mean_and_var and self._keeps(
            "mean_and_var", MOMENT_METHODS
        )

    @property
    def is_location(self) -> bool:
        """Whether its one function is in the units of its targets."""
        return self.link == "identity" and function_count(self._subject) == 1

    def sizes(self, mean: Array, var: Array, count: Array) -> tuple[Array, Array]:
        """`start` for moments `[B]` that may be those of constant targets."""
        # Constant targets have no scale but their size.
        var = np.where(var > 0, var, np.where(mean != 0, policy.CONSTANT_SPREAD * mean**2, 1.0))
        if self.support in ("counts", "non-negative") or self.link == "log":
            mean = np.where(mean > 0, mean, 0.5 / np.maximum(count, 1))
        zeros = np.zeros((len(mean), function_count(self._subject)))
        level, variance = self.start(mean[:, None], var[:, None])
        return zeros + np.asarray(level), zeros + np.asarray(variance)

    def meaning(self) -> tuple[Hashable, ...]:
        """What the functions stand for. Modules can be merged only where this is equal."""
        count = f"{function_count(self._subject)} function(s)"
        if self.link and self._keeps("link", MEAN_METHODS):
            return f"{self.link} link", tuple(self.classes) or self.support, count
        return type(self._subject), *self._traits(), count

    def quantiles(self, X: Array, f: Sequence[Array], y: Sequence[Array], tails: Array) -> Array:
        """Those of an observation, `[N, tails]`, from the means and variances of `f` and of `y`."""
        if type(self).cdf is not Family.cdf and self._keeps("cdf", DENSITY_METHODS):
            solve = partial(by_cdf, self.cdf, self.support or "real")
            return mixture_quantiles(solve, self._mixture, X, f, tails)
        rough = normal_quantiles(y[0], y[1], tails)
        declared = self._keeps("support", DENSITY_METHODS) and self.support
        support = declared or probed_support(self._subject, X)
        if support == "real" and not declared:
            return rough
        solve = partial(by_density, self._subject, support)
        tabulated = mixture_quantiles(solve, self._mixture, X, f, tails)
        rough = np.maximum(np.round(rough), 0) if support == "counts" else rough
        return np.where(np.isnan(tabulated), rough, tabulated)

    @property
    def _subject(self) -> Likelihood:
        return self

    def _keeps(self, name: str, methods: Sequence[str]) -> bool:
        """Whether the class that declared `name` still supplies these methods."""
        declaring = next(cls for cls in type(self).__mro__ if name in vars(cls))
        return inherits(self, declaring, *methods)

    def _traits(self) -> list[Hashable]:
        """What else tells two instances of one class apart: GPflow's links, bins and classes."""
        subject = self._subject
        link = getattr(subject, "invlink", getattr(subject, "scale_transform", None))
        if isinstance(link, tfp.bijectors.Bijector):
            link = describe(link).tree
        edges = tuple(np.ravel(getattr(subject, "bin_edges", ())))
        link = link.__class__ if isinstance(link, tf.Module) else link
        traits = link, tuple(self.classes), edges
        return [trait for trait in traits if trait]

    def _mixture(self, X: Array, mean: Array, var: Array, grid: Grid | None = None) -> Outcomes:
        return Outcomes.on_grid(self._subject, X, mean, var, grid)


class OnArrays(Family):
    """A likelihood whose `mean_and_var` takes tensors too."""

    def _predict_mean_and_var(self, X: Numbers, Fmu: Numbers, Fvar: Numbers) -> MeanAndVariance:
        mean, var = self.mean_and_var(X, tf.convert_to_tensor(Fmu), tf.convert_to_tensor(Fvar))
        return tf.identity(mean), var


def column_key(argument: str, key: object) -> ColumnKey:
    """A likelihood's argument as its `column`."""
    if isinstance(key, str) and key:
        return str(key)
    if isinstance(key, Integral) and not isinstance(key, bool):
        return int(key)
    got = repr(key) if key is None or np.isscalar(key) else f"a {type(key).__name__}"
    raise ArgumentError(
        f"{argument} must be the name of a column of X, or its position in an array, not {got}. "
        f'Put the values in X, and give {argument}="name" or {argument}=-1.'
    )


def function_count(likelihood: Likelihood) -> int:
    return likelihood.latent_dim or 1
