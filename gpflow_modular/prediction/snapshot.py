"""A trained GP as plain arrays, and what it predicts, in NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import tensorflow as tf
from gpflow.likelihoods import Likelihood

from .. import policy
from ..aliases import Array
from ..blueprints.tree import Node
from ..core import traced
from ..core.blocks import block_length
from ..core.conditional import Conditional
from ..core.functions import SiteNoise
from ..core.posterior import Posterior
from ..core.prior import Jitter, Prior
from ..core.spec import Spec
from ..core.structure import Output, Structure
from ..core.threads import computing, each
from ..data.inputs import Columns
from ..deviations.graph import DeviatingSites
from ..deviations.mixture import Mixture
from ..deviations.model import Deviations
from ..errors import NumericalError
from ..likelihoods.ordinal import computable
from ..likelihoods.quantiles import normal_quantiles
from ..likelihoods.stock import family_of, log_density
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
        factors = [list(map(tf.constant, latent[1:])) for latent in self.conditional.latents]
        conditional = Conditional.of_tensors(kernel, mean, factors)
        return Graph.of(conditional, self._site_tensors), computable(likelihood)

    @cached_property
    def _site_tensors(self) -> DeviatingSites:
        return DeviatingSites(self.deviations)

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

    def table(self, X: Array) -> dict[str, Array]:
        names = [
            f"{name}_{suffix}"
            for name, likelihood in zip(self.outputs, self.structure.likelihoods)
            for suffix in [f"p_{label}" for label in family_of(likelihood).classes]
            or ["mean", "sd", "lower", "upper"]
        ]
        return dict(zip(names, self._by_chunk(self._summaries, X)))

    def _by_chunk(self, function: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
        rows, length = len(arrays[0]), min(block_length(self.prior.size), policy.QUADRATURE_ROWS)
        if rows <= 32:
            return list(function(*arrays))
        with computing():
            _ = self.mixtures or self.conditional  # once, before the threads want them
            # Rows of one site go together, so that each chunk needs few of the sites.
            order = np.argsort(self.mixtures[0].nearest_site(arrays[0])) if self.mixtures else None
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

    def _marginals(self, X: Array) -> Sequence[Array]:
        """Each function's mean and variance, and under deviations the noise of the sites near."""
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
        arrays = (cell[None] for cell in (X, *cells))
        return [part[0] for part in traced.call(output.node, method, self.prior.values, *arrays)]

    def observation(
        self, output: Output, X: Array, mean: Array, var: Array, noise: Array | None = None
    ) -> Sequence[Array]:
        mean, var = mean[:, output.functions], var[:, output.functions]
        if noise is not None and self._noise_comes_along[self.structure.outputs.index(output)]:
            return mean, var + noise[:, output.functions]
        if output.noise:
            return mean, var + output.noise_at(self.prior.values, X[None])[0][0].T
        return self._through(output, _mean_and_var, X, mean, var)

    def _log_density(self, output: Output, X: Array, y: Array, *f: Array) -> Array:
        if output.noise:
            mean, var = (part[:, 0] for part in self.observation(output, X, *f))
            return -0.5 * (np.log(2 * np.pi * var) + (y - mean) ** 2 / var)
        cells = f[0][:, output.functions], f[1][:, output.functions], y[:, None]
        return self._through(output, log_density, X, *cells)[0] if len(X) else y

    def _summaries(self, X: Array) -> list[Array]:
        f, tails = self._marginals(X), np.array([0.025, 0.975])
        columns = []
        for output in self.structure.outputs:
            if classes := output.family.codes:
                labels = [np.full(len(X), code) for code in classes.values()]
                p = np.exp([self._log_density(output, X, y, *f) for y in labels])
                columns += list(p / p.sum(0))
                continue
            mean, var = (part[:, 0] for part in self.observation(output, X, *f))
            latent = f[0][:, output.functions], f[1][:, output.functions]
            if output.noise or not len(X):
                ends = normal_quantiles(mean, var, tails)
            else:
                ends = family_of(self.gp.constants(output.node)).quantiles(
                    X, latent, (mean, var), tails
                )
            columns += [mean, np.sqrt(var), *ends.T]
        return columns


def _mean_and_var(
    likelihood: Likelihood, X: tf.Tensor, mean: tf.Tensor, var: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    return likelihood.predict_mean_and_var(X, mean, var)
