"""GPflow's posterior interface, from a model's parameters to its `Graph`."""

from collections.abc import Sequence

import gpflow
import tensorflow as tf
from gpflow import inducing_variables, posteriors
from gpflow.base import MeanAndVariance, TensorType
from tensorflow.autograph.experimental import do_not_convert

from ..aliases import Inputs
from ..core.conditional import Conditional, Latent, TensorKernel
from ..core.kernels import ModularCoregionalization, covariance, latent_kernels
from ..core.structure import inducing_inputs
from ..data.columns import Columns
from ..data.inputs import read_tensor
from ..deviations.graph import DeviatingSites
from ..numerics.ops import TENSORFLOW
from .graph import Graph
from .tensors import CellReader

_RETIRED = (
    "q is not finite. If fit has changed the meta-GP's form since this function or posterior was "
    "made, make it again"
)
_STALE = "The model was trained after this posterior was made. Make it again, or update_cache()"


class ModularPosterior(posteriors.BasePosterior):
    """GPflow's posterior interface, with jitter relative to each latent's variance."""

    def __init__(
        self,
        *arguments: object,
        jitter: float | None = None,
        columns: Columns | None = None,
        sites: DeviatingSites | None = None,
        **options: object,
    ) -> None:
        self.jitter = gpflow.default_jitter() if jitter is None else jitter
        self.columns, self.sites = columns, sites or DeviatingSites(())
        super().__init__(*arguments, **options)

    @do_not_convert
    def predict_f(
        self, Xnew: Inputs, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        return super().predict_f(self._read(Xnew), full_cov, full_output_cov)

    @do_not_convert
    def fused_predict_f(
        self, Xnew: Inputs, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        return super().fused_predict_f(self._read(Xnew), full_cov, full_output_cov)

    def latents(self) -> list[Latent]:
        """At the parameters' present values, and differentiable in them."""
        count, latents = self.q_mu.shape[1], []
        pairs = zip(latent_kernels(self.kernel, count), inducing_inputs(self.X_data, count))
        for q, (kernel, points) in enumerate(pairs):
            Z = tf.convert_to_tensor(points)
            K = covariance(kernel, Z, Z)
            jitter = self.jitter * tf.reduce_mean(tf.linalg.diag_part(K))
            basis = TENSORFLOW.whitener(K + jitter * TENSORFLOW.eye_like(K))
            mean = tf.debugging.check_numerics(self.q_mu[:, q], _RETIRED)
            root = tf.convert_to_tensor(self.q_sqrt)
            root = tf.linalg.diag(root[:, q]) if root.shape.rank == 2 else root[q]
            if not self.whiten:
                mean, root = tf.linalg.matvec(basis, mean), basis @ root
            latents.append(Latent(TensorKernel(kernel), Z, basis, mean, root))
        return latents

    def graph(self, factors: Sequence[Sequence[tf.Tensor]] | None = None) -> Graph:
        """:param factors: cached ones, in place of those of the present values."""
        factors = factors or [latent[1:] for latent in self.latents()]
        return Graph.of(
            Conditional.of_tensors(self.kernel, self.mean_function, factors), self.sites
        )

    def _read(self, X: Inputs) -> TensorType:
        if self.columns is None:
            return X
        cells = read_tensor(X, self.columns)
        return CellReader(self.columns, inducing_inputs(self.X_data, 1)[0]).inputs(cells)

    @do_not_convert
    def _precompute(self) -> tuple[posteriors.PrecomputedValue, ...]:
        turned = (latent.turned(TENSORFLOW) for latent in self.latents())
        parts = map(tf.stack, zip(*((v.basis, v.mean, v.root) for v in turned)))
        cached = tf.convert_to_tensor(self.q_mu), *parts
        return tuple(posteriors.PrecomputedValue(t, (False,) * t.shape.rank) for t in cached)

    @do_not_convert
    def _conditional_fused(
        self, Xnew: TensorType, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        return self.graph()(Xnew, full_cov, full_output_cov)

    @do_not_convert
    def _conditional_with_precompute(
        self,
        cache: tuple[tf.Tensor, ...],
        Xnew: TensorType,
        full_cov: bool = False,
        full_output_cov: bool = False,
    ) -> MeanAndVariance:
        points = enumerate(inducing_inputs(self.X_data, self.q_mu.shape[1]))
        # The kernel is read as it is now, and with older factors it would give nonsense.
        with tf.control_dependencies(
            [tf.debugging.Assert(tf.reduce_all(cache[0] == self.q_mu), [_STALE])]
        ):
            factors = [[tf.identity(Z), *(part[q] for part in cache[1:])] for q, Z in points]
        return self.graph(factors)(Xnew, full_cov, full_output_cov)


posteriors.get_posterior_class.add(
    (
        ModularCoregionalization,
        (
            inducing_variables.SharedIndependentInducingVariables,
            inducing_variables.SeparateIndependentInducingVariables,
        ),
    ),
    lambda kernel, inducing_variable: ModularPosterior,
)
