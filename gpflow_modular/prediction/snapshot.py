"""A trained GP as plain arrays, and what it predicts, in NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import tensorflow as tf
from gpflow.likelihoods import Likelihood

from .. import policy
from ..aliases import Array, Inputs
from ..blueprints.tree import Node
from ..core import traced
from ..core.blocks import block_length
from ..core.conditional import Conditional
from ..core.functions import SiteNoise
from ..core.posterior import Posterior
from ..core.prior import Jitter, Prior
from ..core.spec import Spec
from ..core.structure import Output, Structure
from ..data.columns import Columns
from ..data.inputs import read_inputs
from ..data.tables import Table
from ..deviations.graph import DeviatingSites
from ..deviations.mixture import Mixture
from ..deviations.model import Deviations
from ..errors import NumericalError
from ..likelihoods.family import function_count
from ..likelihoods.heterogeneous import reading_last
from ..likelihoods.means import probability_quantiles, spread_of_mean
from ..likelihoods.ordinal import computable
from ..likelihoods.quantiles import normal_quantiles
from ..likelihoods.stock import family_of, log_density
from ..numerics.ops import NUMPY
from ..numerics.threads import computing, each
from .gaps import Gaps
from .graph import Graph


@dataclass(frozen=True, eq=False)
class Snapshot:
    gp: Spec
    jitter: Jitter
    q: Posterior
    columns: Columns
    outputs: tuple[str, ...]
    # One for each function, or none.
    deviations: tuple[Deviations, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Snapshot, tuple(getattr(self, field.name) for field in fields(self))  # no caches

    @cached_property
    def structure(self) -> Structure:
        return self.gp.structure

    @cached_property
    def prior(self) -> Prior:
        with computing():
            return Prior.of(self.gp, self.jitter)

    @cached_property
    def conditional(self) -> Conditional:
        self.check_finite()
        with computing():
            return Conditional.of(self.prior, self.q)

    @cached_property
    def mixtures(self) -> list[Mixture]:
        with computing():
            return [
                Mixture(self.conditional.function(j), deviations)
                for j, deviations in enumerate(self.deviations)
            ]

    @cached_property
    def _noise_comes_along(self) -> list[bool]:
        """For each output, whether its noise is what its function's mixture finds on the way."""

        def same(output: Output) -> bool:
            variance = output.node["variance"] if output.noise and self.deviations else None
            if not (isinstance(variance, Node) and variance.cls is SiteNoise):
                return False
            deviations = self.deviations[output.functions.start]
            noise = self.gp.values[variance["noise"].index]
            return len(deviations.witnesses) > 1 and np.array_equal(deviations.near.noise, noise)

        return [same(output) for output in self.structure.outputs]

    @cached_property
    def _likelihoods(self) -> dict[Output, Likelihood]:
        """Each that is not Gaussian, with constants for its parameters."""
        outputs = (output for output in self.structure.outputs if not output.noise)
        with tf.init_scope():
            return {o: reading_last(computable(self.gp.constants(o.node))) for o in outputs}

    @cached_property
    def _moments(self) -> dict[Output, Callable[..., Sequence[Array]] | None]:
        families = {output: family_of(part) for output, part in self._likelihoods.items()}
        return {
            o: family.mean_and_var if family.predicts_in_numpy else None
            for o, family in families.items()
        }

    @property
    def function_names(self) -> list[str]:
        return [
            name if function_count(part) == 1 else f"{name}[{j}]"
            for name, part in zip(self.outputs, self.structure.likelihoods)
            for j in range(function_count(part))
        ]

    def check_finite(self) -> None:
        arrays = *self.gp.values, *self.prior.whiteners, self.q.mean, self.q.root
        if not all(np.isfinite(array).all() for array in arrays):
            raise NumericalError(
                "The model's posterior is not finite: a parameter is NaN or infinite, or the "
                "kernel matrix of the inducing points is not positive definite."
            )

    def constants(self) -> tuple[Graph, Likelihood]:
        """The functions and the likelihood, as TensorFlow constants."""
        kernel, mean, likelihood, _ = self.gp.constants(self.gp.tree)
        factors = tf.nest.map_structure(tf.constant, [v[1:] for v in self.conditional.latents])
        conditional = Conditional.of_tensors(kernel, mean, factors)
        return Graph.of(conditional, self._site_tensors), reading_last(computable(likelihood))

    @cached_property
    def _site_tensors(self) -> DeviatingSites:
        return DeviatingSites(self.deviations)

    def read(self, X: Inputs | Table, observations: bool = True) -> Array:
        """The inputs, followed by the likelihoods' columns if observations are to be predicted."""
        return read_inputs(X, self.columns, self.structure.given if observations else ())

    def predict_f(self, X: Array) -> list[Array]:
        return self._by_chunk(lambda X: self._marginals(X)[:2], X)

    def predict_y(self, X: Array) -> list[Array]:
        def chunk(X: Array) -> list[Array]:
            f = self._marginals(X)
            each_output = [self.observation(output, X, *f) for output in self.structure.outputs]
            return [np.concatenate(part, 1) for part in zip(*each_output)]

        return self._by_chunk(chunk, X)

    def log_density(self, X: Array, Y: Array) -> Array:
        def chunk(X: Array, Y: Array) -> list[Array]:
            f = self._marginals(X)
            total = np.zeros(len(X))
            for output, y in zip(self.structure.outputs, Y.T):
                seen = ~np.isnan(y)
                total[seen] += self._log_density(output, *(a[seen] for a in (X, y, *f)))
            return [total]

        return self._by_chunk(chunk, X, Y)[0]

    def table(self, X: Array, level: float, of_mean: bool) -> dict[str, Array]:
        names = []
        for name, output in zip(self.outputs, self.structure.outputs):
            classes = [f"{name}_p_{label}" for label in output.family.classes]
            names += classes or [f"{name}_{what}" for what in ("mean", "sd", "lower", "upper")]
            names += [f"{p}_{end}" for p in classes for end in ("lower", "upper")] * of_mean
        tails = np.array([1 - level, 1 + level]) / 2
        return dict(zip(names, self._by_chunk(lambda X: self._summaries(X, tails, of_mean), X)))

    def _by_chunk(self, function: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
        rows, length = len(arrays[0]), min(block_length(self.prior.size), policy.QUADRATURE_ROWS)
        if rows <= policy.HANDFUL:
            return list(function(*arrays))
        with computing():
            _ = self.mixtures or self.conditional  # once, before the threads want them
            # Rows of one site go together, so that each chunk needs few of the sites.
            order = (
                np.argsort(self.mixtures[0].nearest_site(self._inputs(arrays[0])))
                if self.mixtures
                else None
            )
            spans: list[slice | Array] = [
                slice(start, start + length) for start in range(0, rows, length)
            ]
            spans = spans if order is None else [order[span] for span in spans]
            results: list[Array] = []
            for span, parts in zip(spans, each(lambda s: function(*(a[s] for a in arrays)), spans)):
                results = results or [np.empty((rows, *part.shape[1:])) for part in parts]
                for result, part in zip(results, parts):
                    result[span] = part
        return results

    def _inputs(self, X: Array) -> Array:
        inputs = X[:, : self.columns.width]
        return Gaps(NUMPY, self.gp.Z).filled(inputs) if np.isnan(inputs).any() else inputs

    def _for_likelihood(self, output: Output, X: Array) -> Array:
        return output.beside(self._inputs(X), X[:, self.columns.width :])

    def _marginals(self, X: Array) -> Sequence[Array]:
        """Each function's mean and variance, and under deviations the noise of the sites near."""
        if np.isnan(X := X[:, : self.columns.width]).any():
            return Gaps(NUMPY, self.gp.Z).marginals(self._marginals, X)
        if self.mixtures:
            return [
                np.stack(part, 1)
                for part in zip(*(mixture.marginals(X) for mixture in self.mixtures))
            ]
        mean, var = self.conditional.marginals(X)
        return mean + self.conditional.mean(X), var

    def _through(
        self, output: Output, method: Callable[..., object], X: Array, *cells: Array
    ) -> list[Array]:
        arrays = (cell[None] for cell in (self._for_likelihood(output, X), *cells))
        return [part[0] for part in traced.call(output.node, method, self.prior.values, *arrays)]

    def observation(
        self, output: Output, X: Array, mean: Array, var: Array, noise: Array | None = None
    ) -> Sequence[Array]:
        mean, var = mean[:, output.functions], var[:, output.functions]
        if noise is not None and self._noise_comes_along[self.structure.outputs.index(output)]:
            return mean, var + noise[:, output.functions]
        if output.noise and output.noise.slot is not None:
            levels = output.noise.constant(self.prior.values)
            return mean, var + levels[output.column % len(levels)]
        if output.noise:
            return mean, var + output.noise_at(self.prior.values, self._inputs(X)[None])[0][0].T
        if moments := self._moments[output]:
            return moments(self._for_likelihood(output, X), mean, var)
        return self._through(output, _mean_and_var, X, mean, var)

    def _log_density(self, output: Output, X: Array, y: Array, *f: Array) -> Array:
        if output.noise:
            mean, var = (part[:, 0] for part in self.observation(output, X, *f))
            return -0.5 * (np.log(2 * np.pi * var) + (y - mean) ** 2 / var)
        cells = f[0][:, output.functions], f[1][:, output.functions], y[:, None]
        return self._through(output, log_density, X, *cells)[0] if len(X) else y

    def _summaries(self, X: Array, tails: Array, of_mean: bool) -> list[Array]:
        f, columns = self._marginals(X), []
        for output in self.structure.outputs:
            latent = f[0][:, output.functions], f[1][:, output.functions]
            inputs, classes = self._for_likelihood(output, X), output.family.codes
            if classes:
                labels = [np.full(len(X), code) for code in classes.values()]
                p = np.exp([self._log_density(output, X, y, *f) for y in labels])
                columns += list(p / p.sum(0))
            else:
                mean, var = (part[:, 0] for part in self.observation(output, X, *f))
            if classes and not of_mean:
                continue
            if output.noise:
                var = latent[1][:, 0] if of_mean else var
                columns += [mean, np.sqrt(var), *normal_quantiles(mean, var, tails).T]
                continue
            likelihood = self._likelihoods[output]
            if not len(X):
                columns += [np.zeros(0)] * (2 * len(classes) or 4)
            elif classes:
                columns += list(
                    probability_quantiles(likelihood, inputs, *latent, tails).reshape(len(X), -1).T
                )
            elif of_mean:
                sd, ends = spread_of_mean(likelihood, inputs, *latent, tails)
                columns += [mean, sd, *ends.T]
            else:
                ends = family_of(likelihood).quantiles(inputs, latent, (mean, var), tails)
                columns += [mean, np.sqrt(var), *ends.T]
        return columns


def _mean_and_var(
    likelihood: Likelihood, X: tf.Tensor, mean: tf.Tensor, var: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    return likelihood.predict_mean_and_var(X, mean, var)
