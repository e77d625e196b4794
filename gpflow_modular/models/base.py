"""GPflow's `SVGP` interface on the package's posterior, and the bridge to plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import gpflow
import numpy as np
import pandas as pd
import tensorflow as tf
from gpflow.inducing_variables import InducingPoints, InducingVariables
from gpflow.kernels import Kernel
from gpflow.likelihoods import Likelihood
from gpflow.posteriors import PrecomputeCacheType
from tensorflow.autograph.experimental import do_not_convert

from ..aliases import Data, Inducing, Likelihoods
from ..core.kernels import correlation, mixing_weights
from ..core.prior import Prior
from ..core.structure import inducing_inputs
from ..data.columns import Columns
from ..data.dataset import default_outputs
from ..deviations.graph import DeviatingSites
from ..display import Described
from ..errors import ArgumentError, UnsupportedModelError
from ..fitting.options import check_parts, read_inducing
from ..fitting.widen import check_fits_columns
from ..freezing.stock import whitened
from ..likelihoods import HeterogeneousLikelihood
from ..likelihoods.family import function_count
from ..likelihoods.heterogeneous import declared_outputs, output_likelihoods, reading_last
from ..likelihoods.levels import check_levels
from ..likelihoods.ordinal import computable
from ..numerics.threads import computing
from ..prediction.graph import Graph
from ..prediction.interface import ModularPosterior
from ..prediction.predictor import Predictor
from ..prediction.snapshot import Snapshot
from ..prediction.tensors import CellReader
from ..privacy.risks import Risk
from .bridge import Parts, inducing_for
from .watch import Cache


@dataclass(frozen=True)
class Notes:
    """What a model knows beside its parameters."""

    columns: Columns
    # None until the likelihood or the data names them.
    outputs: tuple[str, ...] | None
    jitter: float
    # The disclosure risks found by the last fit, and a digest of the posterior that they are for.
    risks: tuple[Risk, ...] = ()
    checked: str = ""


class BaseSVGP(Predictor, Described, gpflow.models.SVGP):
    """All of `ModularSVGP` that only reads the parameters."""

    num_data: int | tf.Tensor | None
    # Only a meta-GP has any.
    _sites = DeviatingSites(())

    def __init__(
        self,
        kernel: Kernel,
        likelihood: Likelihoods,
        inducing_variable: Inducing,
        **svgp_options: Any,
    ) -> None:
        likelihood = check_parts(kernel, svgp_options.get("mean_function"), likelihood)
        if kernel is None or likelihood is None or inducing_variable is None:
            raise ArgumentError("ModularSVGP needs a kernel, a likelihood and inducing points.")
        Z, columns = read_inducing(inducing_variable, None, None, likelihood)
        if not isinstance(inducing_variable, InducingVariables):
            is_variable = isinstance(inducing_variable, gpflow.Parameter | tf.Variable)
            inducing_variable = InducingPoints(inducing_variable if is_variable else Z)
        latents = svgp_options.pop("num_latent_gps", None)
        if isinstance(kernel, gpflow.kernels.MultioutputKernel):
            if latents not in (None, kernel.num_latent_gps):
                raise ArgumentError(
                    f"num_latent_gps is {latents}, but the kernel has {kernel.num_latent_gps}."
                )
            latents = kernel.num_latent_gps
        latents = latents or function_count(likelihood)
        super().__init__(
            kernel,
            likelihood,
            inducing_for(kernel, inducing_variable),
            num_latent_gps=latents,
            **svgp_options,
        )
        assert columns is not None
        self._notes = Notes(columns, declared_outputs(likelihood), gpflow.default_jitter())
        self._cache = Cache()
        check_fits_columns(kernel, self.mean_function, columns)
        self._check_parts()

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._notes.outputs or default_outputs(len(self._schema()[2]))

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The inputs' names, in the order that arrays must have; None if it only met arrays."""
        return self._notes.columns.names

    def output_correlation(self) -> pd.DataFrame:
        """The prior correlation between the functions, labelled by output."""
        prior, labels = self.snapshot().prior, self.snapshot().function_names
        return pd.DataFrame(correlation(prior.W[0], prior.latent_variances[0]), labels, labels)

    def snapshot(self) -> Snapshot:
        """The model as plain arrays, made anew whenever a parameter has changed."""

        @computing()
        def make() -> Snapshot:
            gp, notes = self._parts().spec(), self._notes
            q = whitened(Prior.of(gp, notes.jitter), self.q_mu, self.q_sqrt, self.whiten)
            return Snapshot(
                gp, notes.jitter, q, notes.columns, self.outputs, self._sites.deviations
            )

        return self._cache.get("snapshot", lambda: (self._latent_state(), self.likelihood), make)

    def _latent_snapshot(self) -> Snapshot:
        return self._cache.get("latent", self._latent_state, self.snapshot)

    def _latent_state(self) -> tuple[object, ...]:
        kernel, mean, _, *rest = self._parts()
        names = self._notes.columns.names, self._notes.outputs
        return kernel, mean, *rest, self.whiten, *names, self._sites

    # GPflow's interface.

    @do_not_convert
    def posterior(
        self, precompute_cache: PrecomputeCacheType | str | None = PrecomputeCacheType.TENSOR
    ) -> ModularPosterior:
        if gpflow.default_float() is not np.float64 or self.q_mu.dtype != tf.float64:
            raise UnsupportedModelError(
                "Bounds, gradients and full covariances need a default_float of float64. Call "
                "gpflow.config.set_default_float(numpy.float64) before you make the model."
            )
        if isinstance(precompute_cache, str):
            precompute_cache = precompute_cache.lower()
        return ModularPosterior(
            self.kernel,
            self.inducing_variable,
            self.q_mu,
            self.q_sqrt,
            self.whiten,
            self.mean_function,
            precompute_cache=PrecomputeCacheType(precompute_cache or PrecomputeCacheType.NOCACHE),
            jitter=self._notes.jitter,
            columns=self._notes.columns,
            sites=self._sites,
        )

    @do_not_convert
    def prior_kl(self) -> tf.Tensor:
        if self.whiten:
            return super().prior_kl()
        means, roots = zip(*((v.mean, v.root) for v in self.posterior(None).latents()))
        return gpflow.kullback_leiblers.gauss_kl(tf.stack(means, 1), tf.stack(roots))

    @do_not_convert
    def elbo(self, data: Data) -> tf.Tensor:
        return self._row_term(self._in_tensorflow()[0], data) - self.prior_kl()

    def maximum_log_likelihood_objective(self, data: Data) -> tf.Tensor:
        return self.elbo(data)

    @do_not_convert
    def training_loss(self, data: Data) -> tf.Tensor:
        return -(self.elbo(data) + self.log_prior_density())

    def training_loss_closure(
        self, data: Data | tf.data.Iterator, *, compile: bool = True
    ) -> Callable[[], tf.Tensor]:
        if isinstance(data, tf.data.Iterator):
            return super().training_loss_closure(data, compile=compile)
        live = data is None or any(isinstance(leaf, tf.Variable) for leaf in tf.nest.flatten(data))
        tensors = data if live else self._tensors(data)

        def closure() -> tf.Tensor:
            return self.training_loss(tensors)

        return tf.function(closure, autograph=False) if compile else closure

    def _row_term(self, graph: Graph, data: Data) -> tf.Tensor:
        X, Y = self._tensors(data)
        likelihood, rows = self._likelihood_in_tensorflow(), tf.shape(X)[0]
        if Y.shape[1] == 1:  # NaN is "not observed"
            seen = ~tf.math.is_nan(Y[:, 0])
            X, Y = X[seen], Y[seen]
        mean, var = self._reader().predict_f(X, graph.marginals, self.mean_function)
        X = self._for_likelihood(X)
        total = tf.reduce_sum(likelihood.variational_expectations(X, mean, var, Y))
        if self.num_data is None:
            return total
        return total * tf.cast(self.num_data, tf.float64) / tf.cast(tf.maximum(rows, 1), tf.float64)

    def _in_tensorflow(self) -> tuple[Graph, Likelihood]:
        return self.posterior(None).graph(), self.likelihood

    def _likelihood_in_tensorflow(self) -> Likelihood:
        parts = self._schema()[2]
        # One likelihood over several columns must skip their holes too, unless it tells them apart.
        same = len(parts) > 1 and parts[0] is self.likelihood
        if same and all(p.shape.num_elements() == 1 for p in self.likelihood.parameters):
            return reading_last(HeterogeneousLikelihood(parts))
        return reading_last(computable(self.likelihood))

    def _reader(self) -> CellReader:
        return CellReader(self._notes.columns, inducing_inputs(self.inducing_variable, 1)[0])

    def _parts(self) -> Parts:
        return Parts(*(getattr(self, name) for name in Parts._fields))

    def _check_parts(self) -> None:
        gp = self._parts().spec()
        # Only the engine's own Gaussian picks out each output's level by itself.
        gaussian = type(self.likelihood) is gpflow.likelihoods.Gaussian
        check_levels(self.likelihood, len(self._schema()[2]) if gaussian else 1)
        for covariance in gp.structure.covariances:
            covariance.check(gp.batched, self._notes.columns.width)

    def _schema(self) -> tuple[Columns, tuple[str, ...] | None, list[Likelihood]]:
        W = mixing_weights(self.kernel)
        functions = self.q_mu.shape[1] if W is None else W.shape[0]
        return (
            self._notes.columns,
            self._notes.outputs,
            output_likelihoods(self.likelihood, functions),
        )

    @classmethod
    def _from_parts(cls, parts: Parts, notes: Notes, whiten: bool, num_data: int | None) -> Self:
        model = cls.__new__(cls)
        model._take_parts(parts, notes, whiten, num_data)
        return model

    def _take_parts(self, parts: Parts, notes: Notes, whiten: bool, num_data: int | None) -> None:
        """What `SVGP.__init__` does, for parts that are made already."""
        kernel, mean, likelihood, inducing, q_mu, q_sqrt = parts
        gpflow.models.GPModel.__init__(self, kernel, likelihood, mean, q_mu.shape[1])
        self.num_data, self.whiten, self.inducing_variable = num_data, whiten, inducing
        self.q_mu, self.q_sqrt = q_mu, q_sqrt
        self._notes, self._cache = notes, Cache()

    def _facts(self) -> dict[str, object]:
        return {
            "outputs": {n: type(part).__name__ for n, part in zip(self.outputs, self._schema()[2])},
            "inputs": self.columns or self._notes.columns.count,
            "inducing": self.q_mu.shape[0],
            "kernel": type(self.kernel).__name__,
        }
