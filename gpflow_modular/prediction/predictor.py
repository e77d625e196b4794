"""The prediction methods that modules and models share."""

from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from gpflow.base import MeanAndVariance
from gpflow.conditionals.util import sample_mvn
from gpflow.likelihoods import Likelihood
from gpflow.utilities import assert_params_false
from tensorflow.autograph.experimental import do_not_convert

from ..aliases import Data, Inputs
from ..blueprints.internals import is_taped
from ..data.dataset import read_data
from ..data.inputs import Columns, read_inputs, read_tensor
from ..data.tables import Table, as_table
from ..display import Described
from ..likelihoods.stock import family_of, log_density, targets_of
from ..privacy.risks import Risk
from .graph import Graph
from .snapshot import Snapshot


class Predictor:
    """The prediction methods that modules and models share.

    Plain calls run in NumPy on a snapshot. Calls that are traced or taped, or that want more than
    marginals, run in TensorFlow.
    """

    def snapshot(self) -> Snapshot:
        raise NotImplementedError

    def _latent_snapshot(self) -> Snapshot:
        """A snapshot that is current but for its likelihood, if that is quicker to get."""
        return self.snapshot()

    def disclosure_risks(self) -> tuple[Risk, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _schema(self) -> tuple[Columns, tuple[str, ...] | None, list[Likelihood]]:
        """The columns, the outputs' names if they are known, and each output's likelihood."""
        snapshot = self.snapshot()
        return snapshot.columns, snapshot.outputs, snapshot.structure.likelihoods

    def _in_tensorflow(self) -> tuple[Graph, Likelihood]:
        with tf.init_scope():
            return self.snapshot().constants()

    @do_not_convert
    def predict_f(
        self, Xnew: Inputs, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        """The mean and variance of the latent functions, with GPflow's shapes."""
        if full_cov or full_output_cov or _needs_tensorflow(Xnew):
            graph, _ = self._in_tensorflow()
            X = read_tensor(Xnew, self._schema()[0])
            mean, var = graph(X, full_cov, full_output_cov)
            return mean + graph.conditional.mean(X), var
        snapshot = self._latent_snapshot()
        mean, var = snapshot.predict_f(read_inputs(Xnew, snapshot.columns)[0])
        return tf.constant(mean), tf.constant(var)

    @do_not_convert
    def predict_y(
        self, Xnew: Inputs, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        """The mean and variance of the observations."""
        if full_cov or full_output_cov:
            assert_params_false(self.predict_y, full_cov=full_cov, full_output_cov=full_output_cov)
        if _needs_tensorflow(Xnew):
            X = read_tensor(Xnew, self._schema()[0])
            return self._likelihood_in_tensorflow().predict_mean_and_var(X, *self.predict_f(X))
        snapshot = self.snapshot()
        mean, var = snapshot.predict_y(read_inputs(Xnew, snapshot.columns)[0])
        return tf.constant(mean), tf.constant(var)

    @do_not_convert
    def predict_log_density(
        self, data: Data, full_cov: bool = False, full_output_cov: bool = False
    ) -> tf.Tensor:
        """The log density of each row's observed targets, `[N]`. A dict's rows keep its order."""
        assert_params_false(
            self.predict_log_density, full_cov=full_cov, full_output_cov=full_output_cov
        )
        if _needs_tensorflow(None):
            X, Y = self._tensors(data)
            mean, var = self.predict_f(X)
            return log_density(self._likelihood_in_tensorflow(), X, mean, var, Y)
        columns, outputs, likelihoods = self._schema()
        rows = read_data(data, targets_of(likelihoods), columns, outputs)
        return tf.constant(self.snapshot().log_density(rows.X, rows.Y))

    @do_not_convert
    def predict_f_samples(
        self,
        Xnew: Inputs,
        num_samples: int | None = None,
        full_cov: bool = True,
        full_output_cov: bool = False,
    ) -> tf.Tensor:
        """Draws of the latent functions, with GPflow's shapes."""
        if full_cov and full_output_cov:
            raise NotImplementedError("Samples take full_cov or full_output_cov, not both.")
        # They are drawn in units of the prior sd, as GPflow adds an absolute jitter.
        sd = self._in_tensorflow()[0].prior_sd()
        mean, cov = self.predict_f(Xnew, full_cov, full_output_cov)
        if full_cov:
            mean, cov = tf.linalg.adjoint(mean / sd), cov / sd[:, None, None] ** 2
            return sd * tf.linalg.adjoint(sample_mvn(mean, cov, True, num_samples))
        cov /= sd * (sd[:, None] if full_output_cov else sd)
        return sd * sample_mvn(mean / sd, cov, full_output_cov, num_samples)

    def predict(self, X: Inputs) -> pd.DataFrame:
        """For each output `<name>_mean`, `_sd`, `_lower` and `_upper` (the central 95% of the
        observation), or `<name>_p_<class>` for each of its classes."""
        snapshot = self.snapshot()
        X = as_table(X, "X", snapshot.columns.names)
        index = X.index if isinstance(X, Table) else None
        return pd.DataFrame(snapshot.table(read_inputs(X, snapshot.columns)[0]), index=index)

    def _likelihood_in_tensorflow(self) -> Likelihood:
        return self._in_tensorflow()[1]

    def _tensors(self, data: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """`data` as `(X, Y)`. Values are checked unless they are symbolic or being taped."""
        columns, outputs, likelihoods = self._schema()
        leaves = tf.nest.flatten(data)
        # In a tensor, text labels are positions already.
        coded = any(isinstance(c, str) for part in likelihoods for c in family_of(part).classes)
        coded = coded and all(map(tf.is_tensor, leaves))
        if not (coded or (_needs_tensorflow(None) and any(map(tf.is_tensor, leaves)))):
            rows = read_data(data, targets_of(likelihoods), columns, outputs)
            return tf.constant(rows.X), tf.constant(rows.Y)
        if not isinstance(data, dict):
            X, Y = read_tensor(data[0], columns), tf.cast(data[1], tf.float64)
            return X, tf.ensure_shape(
                Y[:, None] if Y.shape.rank == 1 else Y, [None, len(likelihoods)]
            )
        names, inputs, targets = self.outputs, [], []
        for name, (X, y) in data.items():
            holes = np.where(np.arange(len(names)) == names.index(name), 0, np.nan)
            inputs.append(read_tensor(X, columns))
            targets.append(tf.reshape(tf.cast(y, tf.float64), [-1, 1]) + holes)
        return tf.concat(inputs, 0), tf.concat(targets, 0)


def _needs_tensorflow(X: object) -> bool:
    if is_taped() or not tf.executing_eagerly():
        return True
    return len(getattr(X, "shape", ())) > 2


class FixedPredictor(Predictor, Described):
    """One that holds its snapshot, and so never changes."""

    source: Snapshot
    risks: tuple[Risk, ...]

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.source.outputs

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The inputs' names, in the order that arrays must have; None if it only met arrays."""
        return self.source.columns.names

    @property
    def likelihood(self) -> Likelihood:
        return self.source.gp.build(self.source.structure.likelihood)

    def snapshot(self) -> Snapshot:
        return self.source

    def disclosure_risks(self) -> tuple[Risk, ...]:
        """Why a file of it could give back rows. Empty if it passes the guard."""
        return self.risks
