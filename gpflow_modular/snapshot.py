"""A trained GP as plain arrays, and every prediction that can be made from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from gpflow.base import MeanAndVariance
from gpflow.utilities import assert_params_false
from tensorflow.autograph.experimental import do_not_convert
from tensorflow.python.eager.record import could_possibly_record

from .blueprint import Blueprint
from .data import read_data
from .engine import traced
from .engine.blocks import block_length
from .engine.prior import Jitter, Posterior, Prior
from .engine.structure import Output, Structure, structure_of
from .engine.threads import computing, each
from .errors import NumericalError
from .inputs import Array, Columns, read_inputs, read_tensor
from .kernels import latent_kernels, mixing_weights
from .likelihoods.families import classes_of
from .likelihoods.intervals import central_interval
from .likelihoods.ordinal import computable
from .posterior import Conditional, moments

# Rows that go through a likelihood's quadrature at a time.
_QUADRATURE_ROWS = 4096


@dataclass(frozen=True, eq=False)
class Snapshot:
    gp: Blueprint
    jitter: Jitter
    q: Posterior
    columns: Columns
    outputs: tuple[str, ...]

    def __reduce__(self) -> Any:
        return Snapshot, tuple(getattr(self, field.name) for field in fields(self))  # no caches

    @cached_property
    def structure(self) -> Structure:
        return structure_of(self.gp)

    @cached_property
    def prior(self) -> Prior:
        with computing():
            return Prior.of(self.gp, self.jitter)

    @cached_property
    def factors(self) -> list[tuple[Array, Array, Array]]:
        """For each latent, what `moments` needs, without the directions that `q` leaves alone."""
        self.check_finite()
        factors = []
        for i, (whitener,) in enumerate(self.prior.whiteners):
            shares, G = np.ones(len(whitener)), whitener
            if self.q.root.size:
                shares, directions = np.linalg.eigh(self.q.explained[0, i])
                kept = np.abs(shares) > 1e-14
                shares, G = shares[kept], directions[:, kept].T @ whitener
            factors.append((self.q.mean[:, i] @ whitener, G, shares[None]))
        return factors

    def check_finite(self) -> None:
        arrays = *self.gp.values, *self.prior.whiteners, self.q.mean, self.q.root
        if not all(np.isfinite(array).all() for array in arrays):
            raise NumericalError(
                "The model's posterior is not finite: a parameter is NaN or infinite, or the "
                "kernel matrix of the inducing points is not positive definite."
            )

    def constants(self) -> tuple[Conditional, Any, Any]:
        """The conditional, mean function and likelihood, as TensorFlow constants."""
        kernel, mean, likelihood, Z = self.gp.constants(self.gp.tree)
        factors = [[tf.constant(part) for part in latent] for latent in self.factors]
        latents = latent_kernels(kernel, len(Z))
        return (
            Conditional(latents, Z, mixing_weights(kernel), factors),
            mean,
            computable(likelihood),
        )

    def predict_f(self, X: Array) -> list[Array]:
        return self._by_chunk(self._marginals, X)

    def predict_y(self, X: Array) -> list[Array]:
        def chunk(X: Array) -> list[Array]:
            f = self._marginals(X)
            each_output = [self.observation(output, X, *f) for output in self.structure.outputs]
            return [np.concatenate(part, 1) for part in zip(*each_output)]

        return self._by_chunk(chunk, X)

    def log_density(self, X: Array, Y: Array) -> Array:
        def chunk(X: Array, Y: Array) -> list[Array]:
            mean, var = self._marginals(X)
            total = np.zeros(len(X))
            for output, y in zip(self.structure.outputs, Y.T):
                seen = ~np.isnan(y)
                total[seen] += self._log_density(output, X[seen], mean[seen], var[seen], y[seen])
            return [total]

        return self._by_chunk(chunk, X, Y)[0]

    def table(self, X: Array) -> dict[str, Array]:
        names = [
            f"{name}_{suffix}"
            for name, likelihood in zip(self.outputs, self.structure.likelihoods)
            for suffix in [f"p_{label}" for label in classes_of(likelihood) or ()]
            or ["mean", "sd", "lower", "upper"]
        ]
        return dict(zip(names, self._by_chunk(self._summaries, X)))

    def _by_chunk(self, function: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
        rows, length = len(arrays[0]), min(block_length(self.prior.size), _QUADRATURE_ROWS)
        if rows <= 32:
            return list(function(*arrays))
        with computing():
            _ = self.factors  # once, before the threads want them
            spans = [slice(start, start + length) for start in range(0, rows, length)]
            results: list[Array] = []
            for span, parts in zip(spans, each(lambda s: function(*(a[s] for a in arrays)), spans)):
                results = results or [np.empty((rows, *part.shape[1:])) for part in parts]
                for result, part in zip(results, parts):
                    result[span] = part
        return results

    def _marginals(self, X: Array) -> tuple[Array, Array]:
        prior, structure, X = self.prior, self.structure, X[None]
        mean, var = np.empty((2, len(prior.Z), X.shape[1]))
        for q, covariance in enumerate(structure.covariances):
            K = covariance.between(prior.values, prior.Z[q], X)[0][0]
            mean[q], removed = moments(K, *self.factors[q])
            var[q] = np.maximum(covariance.diagonal(prior.values, X)[0] - removed, 0)
        if structure.mixing is not None:
            mean, var = prior.W[0] @ mean, prior.W[0] ** 2 @ var
        return (mean + structure.mean(prior.values, X, range(len(mean)))[0][0]).T, var.T

    def _through(self, output: Output, method: Any, X: Array, *cells: Array) -> list[Array]:
        arrays = (cell[None] for cell in (X, *cells))
        return [part[0] for part in traced.call(output.node, method, self.prior.values, *arrays)]

    def observation(self, output: Output, X: Array, mean: Array, var: Array) -> Sequence[Array]:
        mean, var = mean[:, output.functions], var[:, output.functions]
        if output.noise:
            return mean, var + output.noise_at(self.prior.values, X[None])[0][0].T
        return self._through(output, _mean_and_var, X, mean, var)

    def _log_density(self, output: Output, X: Array, mean: Array, var: Array, y: Array) -> Array:
        if output.noise:
            mean, var = (part[:, 0] for part in self.observation(output, X, mean, var))
            return -0.5 * (np.log(2 * np.pi * var) + (y - mean) ** 2 / var)
        cells = mean[:, output.functions], var[:, output.functions], y[:, None]
        return self._through(output, _log_density, X, *cells)[0] if len(X) else y

    def _summaries(self, X: Array) -> list[Array]:
        f_mean, f_var = self._marginals(X)
        columns = []
        for output in self.structure.outputs:
            if classes := classes_of(output.likelihood):
                labels = [np.full(len(X), code) for code in classes.values()]
                p = np.exp([self._log_density(output, X, f_mean, f_var, y) for y in labels])
                columns += list(p / p.sum(0))
                continue
            mean, var = (part[:, 0] for part in self.observation(output, X, f_mean, f_var))
            f = f_mean[:, output.functions], f_var[:, output.functions]
            likelihood = None if output.noise else self.gp.constants(output.node)
            columns += [mean, np.sqrt(var), *central_interval(likelihood, X, *f, mean, var)]
        return columns


def _mean_and_var(likelihood: Any, X: Any, mean: Any, var: Any) -> Any:
    return likelihood.predict_mean_and_var(X, mean, var)


def _log_density(likelihood: Any, X: Any, mean: Any, var: Any, y: Any) -> Any:
    return likelihood.predict_log_density(X, mean, var, y)


class Predicts:
    """The prediction methods that modules and models share.

    Plain calls run in NumPy on a snapshot. Calls that are traced or taped, or that want more than
    marginals, run in TensorFlow.
    """

    def snapshot(self) -> Snapshot:
        raise NotImplementedError

    def _latent_snapshot(self) -> Snapshot:
        """A snapshot that is current but for its likelihood, if that is quicker to get."""
        return self.snapshot()

    def disclosure_risks(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _schema(self) -> tuple[Columns, tuple[str, ...] | None, list[Any]]:
        """The columns, the outputs' names if they are known, and each output's likelihood."""
        own = self.snapshot()
        return own.columns, own.outputs, own.structure.likelihoods

    def _in_tensorflow(self) -> tuple[Conditional, Any, Any]:
        """The conditional, the mean function and the likelihood."""
        with tf.init_scope():
            return self.snapshot().constants()

    @do_not_convert
    def predict_f(
        self, Xnew: Any, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        """The mean and variance of the latent functions, with GPflow's shapes."""
        if full_cov or full_output_cov or _needs_tensorflow(Xnew):
            conditional, mean_function, _ = self._in_tensorflow()
            X = read_tensor(Xnew, self._schema()[0])
            mean, var = conditional(X, full_cov, full_output_cov)
            return mean + mean_function(X), var
        own = self._latent_snapshot()
        mean, var = own.predict_f(read_inputs(Xnew, own.columns)[0])
        return tf.constant(mean), tf.constant(var)

    @do_not_convert
    def predict_y(
        self, Xnew: Any, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        """The mean and variance of the observations."""
        if full_cov or full_output_cov:
            assert_params_false(self.predict_y, full_cov=full_cov, full_output_cov=full_output_cov)
        if _needs_tensorflow(Xnew):
            X = read_tensor(Xnew, self._schema()[0])
            return self._likelihood_in_tensorflow().predict_mean_and_var(X, *self.predict_f(X))
        own = self.snapshot()
        mean, var = own.predict_y(read_inputs(Xnew, own.columns)[0])
        return tf.constant(mean), tf.constant(var)

    @do_not_convert
    def predict_log_density(
        self, data: Any, full_cov: bool = False, full_output_cov: bool = False
    ) -> tf.Tensor:
        """The log density of each row's observed targets, `[N]`. A dict's rows come in its order."""
        assert_params_false(
            self.predict_log_density, full_cov=full_cov, full_output_cov=full_output_cov
        )
        if _needs_tensorflow(None):
            X, Y = self._tensors(data)
            return self._likelihood_in_tensorflow().predict_log_density(X, *self.predict_f(X), Y)
        columns, outputs, likelihoods = self._schema()
        rows = read_data(data, likelihoods, columns, outputs)
        return tf.constant(self.snapshot().log_density(rows.X, rows.Y))

    def predict(self, X: Any) -> pd.DataFrame:
        """For each output `<name>_mean`, `_sd`, `_lower` and `_upper` (the central 95% of the
        observation), or `<name>_p_<class>` for each of its classes."""
        own = self.snapshot()
        index = X.index if isinstance(X, pd.DataFrame | pd.Series) else None
        return pd.DataFrame(own.table(read_inputs(X, own.columns)[0]), index=index)

    def _likelihood_in_tensorflow(self) -> Any:
        return self._in_tensorflow()[2]

    def _tensors(self, data: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """`data` as `(X, Y)`. Values are checked unless they are symbolic or being taped."""
        columns, outputs, likelihoods = self._schema()
        leaves = tf.nest.flatten(data)
        if not (_needs_tensorflow(None) and any(map(tf.is_tensor, leaves))):
            rows = read_data(data, likelihoods, columns, outputs)
            return tf.constant(rows.X), tf.constant(rows.Y)
        if not isinstance(data, dict):
            X, Y = read_tensor(data[0], columns), tf.cast(data[1], tf.float64)
            return X, tf.ensure_shape(
                Y[:, None] if Y.shape.rank == 1 else Y, [None, len(likelihoods)]
            )
        names, inputs, targets = self.outputs, [], []  # type: ignore[attr-defined]
        for name, (X, y) in data.items():
            own = np.where(np.arange(len(names)) == names.index(name), 0, np.nan)
            inputs.append(read_tensor(X, columns))
            targets.append(tf.reshape(tf.cast(y, tf.float64), [-1, 1]) + own)
        return tf.concat(inputs, 0), tf.concat(targets, 0)


def _needs_tensorflow(X: Any) -> bool:
    if could_possibly_record() or not tf.executing_eagerly():
        return True
    return len(getattr(X, "shape", ())) > 2
