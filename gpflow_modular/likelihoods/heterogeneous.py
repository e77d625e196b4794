"""One likelihood over outputs of mixed types."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf
from gpflow.base import MeanAndVariance, TensorType
from gpflow.likelihoods import Likelihood, MonteCarloLikelihood, SwitchedLikelihood

from ..blueprints.build import sketch
from ..blueprints.internals import attributes
from ..data.targets import Targets
from ..errors import ArgumentError, UnsupportedModelError, check_type
from .family import function_count
from .levels import check_levels
from .ordinal import computable
from .stock import family_of, log_density, targets_of


class HeterogeneousLikelihood(Likelihood):
    """`p(y | f) = Π_d p_d(y_d | f_d)`, where each part takes its own run of the functions.

    `Y` is `[N, outputs]`, with NaN for "not observed". Predicted means and variances have one
    column for each output, except that a `Categorical` has one for each class.

    :param likelihoods: a list, or a dict by output name.
    """

    # How many columns follow the inputs in `X`, for the parts that name one.
    trailing = 0

    def __init__(self, likelihoods: Sequence[Likelihood] | Mapping[str, Likelihood]) -> None:
        named = isinstance(likelihoods, Mapping)
        given = likelihoods.values() if isinstance(likelihoods, Mapping) else likelihoods
        parts = list(given) if isinstance(given, Iterable) else []
        if not parts or any(part is None or isinstance(part, type(self)) for part in parts):
            raise ArgumentError(
                "likelihoods must be a list or a dict with one plain likelihood for each output."
            )
        for part in parts:
            check_likelihood(part)
            check_levels(part, 1)
        super().__init__(None, sum(map(function_count, parts)), len(parts))
        self.likelihoods = parts
        self.names = tuple(map(str, likelihoods)) if named else None

    def _split(self, *tensors: TensorType) -> Iterator[tuple[Likelihood | tf.Tensor, ...]]:
        start = 0
        for part in self.likelihoods:
            stop = start + function_count(part)
            yield computable(part), *(tensor[..., start:stop] for tensor in tensors)
            start = stop

    def _inputs(self, part: Likelihood, X: TensorType) -> TensorType:
        reads_all = not self.trailing or family_of(part).column is not None
        return X if reads_all else X[..., : -self.trailing]

    def _observed_sum(
        self, of_part: Callable[..., tf.Tensor], X: TensorType, Y: TensorType, *F: TensorType
    ) -> tf.Tensor:
        """A function's sum over the parts, each called on its observed cells alone."""
        Y = tf.cast(Y, tf.float64)
        shape = tf.broadcast_dynamic_shape(tf.shape(F[0])[:-1], tf.shape(Y)[:-1])

        def rows(tensor: TensorType, width: int | tf.Tensor) -> tf.Tensor:
            whole = tf.broadcast_to(tensor, tf.concat([shape, [width]], 0))
            return tf.reshape(whole, [-1, width])

        X, Y = rows(X, X.shape[-1] or tf.shape(X)[-1]), rows(Y, self.observation_dim)
        total = tf.zeros_like(Y[:, 0])
        for d, (part, *latents) in enumerate(self._split(*(rows(f, self.latent_dim) for f in F))):
            seen = tf.where(~tf.math.is_nan(Y[:, d]))
            whole = self._inputs(part, X), *latents, Y[:, d : d + 1]
            cells = [tf.gather_nd(tensor, seen) for tensor in whole]
            total = tf.tensor_scatter_nd_add(total, seen, of_part(part, *cells))
        return tf.reshape(total, shape)

    def _log_prob(self, X: TensorType, F: TensorType, Y: TensorType) -> tf.Tensor:
        return self._observed_sum(lambda part, *cells: part.log_prob(*cells), X, Y, F)

    def _variational_expectations(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        return self._observed_sum(
            lambda part, *cells: part.variational_expectations(*cells), X, Y, Fmu, Fvar
        )

    def _predict_log_density(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        return self._observed_sum(log_density, X, Y, Fmu, Fvar)

    def _conditional_mean(self, X: TensorType, F: TensorType) -> tf.Tensor:
        return tf.concat(
            [part.conditional_mean(self._inputs(part, X), f) for part, f in self._split(F)], -1
        )

    def _conditional_variance(self, X: TensorType, F: TensorType) -> tf.Tensor:
        return tf.concat(
            [part.conditional_variance(self._inputs(part, X), f) for part, f in self._split(F)], -1
        )

    def _predict_mean_and_var(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType
    ) -> MeanAndVariance:
        moments = [
            part.predict_mean_and_var(self._inputs(part, X), m, v)
            for part, m, v in self._split(Fmu, Fvar)
        ]
        means, variances = zip(*moments)
        return tf.concat(means, -1), tf.concat(variances, -1)


def output_likelihoods(likelihood: Likelihood, functions: int) -> list[Likelihood]:
    """One likelihood for each output. A scalar one serves as many as there are functions."""
    if isinstance(likelihood, HeterogeneousLikelihood):
        return list(likelihood.likelihoods)
    return [likelihood] * (1 if likelihood.latent_dim else functions)


def declared_outputs(likelihood: Likelihood) -> tuple[str, ...] | None:
    named = isinstance(likelihood, HeterogeneousLikelihood) and likelihood.names
    return tuple(likelihood.names) if named else None


def check_likelihood(likelihood: object) -> None:
    check_type("likelihood", likelihood, Likelihood)
    if isinstance(likelihood, SwitchedLikelihood):
        raise UnsupportedModelError(
            "SwitchedLikelihood is not supported: use HeterogeneousLikelihood."
        )
    if isinstance(likelihood, MonteCarloLikelihood):
        raise UnsupportedModelError(
            f"{type(likelihood).__name__} is a Monte Carlo likelihood, so its bound is random. "
            "For classes, use gpflow_modular.likelihoods.Categorical."
        )


def reading_last(likelihood: Likelihood) -> Likelihood:
    """A stand-in for inputs that are followed by the column of each part that names one."""
    mixed = isinstance(likelihood, HeterogeneousLikelihood)
    parts = list(likelihood.likelihoods) if mixed else [likelihood]
    naming = [d for d, part in enumerate(parts) if family_of(part).column is not None]
    if not naming:
        return likelihood
    for place, d in enumerate(naming, -len(naming)):
        parts[d] = sketch(type(parts[d]), **attributes(parts[d]) | {"column": place})
    changes = {"likelihoods": parts, "trailing": len(naming)}
    return sketch(type(likelihood), **attributes(likelihood) | changes) if mixed else parts[0]


def targets_in(likelihood: Likelihood | None) -> list[Targets]:
    """Those of each part, or of the one."""
    return targets_of(getattr(likelihood, "likelihoods", [likelihood]) if likelihood else [])
