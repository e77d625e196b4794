"""The prediction methods that modules and models share."""

from functools import partial
from typing import Any, Literal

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
from ..data.columns import ColumnKey, Columns
from ..data.dataset import read_data
from ..data.inputs import read_tensor
from ..data.tables import Table, as_table
from ..data.targets import keys_of
from ..display import Described
from ..errors import ArgumentError, check_level
from ..likelihoods.stock import family_of, log_density, targets_of
from ..privacy.risks import Risk
from .graph import Graph
from .snapshot import Snapshot
from .tensors import CellReader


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
            graph, marginal = self._in_tensorflow()[0], not (full_cov or full_output_cov)
            reader = self._reader()
            moments = partial(graph, full_cov=full_cov, full_output_cov=full_output_cov)
            mean, var = reader.predict_f(
                read_tensor(Xnew, reader.columns), moments, graph.conditional.mean, marginal
            )
            return mean, var
        snapshot = self._latent_snapshot()
        mean, var = snapshot.predict_f(snapshot.read(Xnew, observations=False))
        return tf.constant(mean), tf.constant(var)

    @do_not_convert
    def predict_y(
        self, Xnew: Inputs, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        """The mean and variance of the observations."""
        if full_cov or full_output_cov:
            assert_params_false(self.predict_y, full_cov=full_cov, full_output_cov=full_output_cov)
        if _needs_tensorflow(Xnew):
            cells = read_tensor(Xnew, self._schema()[0], self._keys())
            X = self._for_likelihood(cells)
            return self._likelihood_in_tensorflow().predict_mean_and_var(X, *self.predict_f(cells))
        snapshot = self.snapshot()
        mean, var = snapshot.predict_y(snapshot.read(Xnew))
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
            return log_density(
                self._likelihood_in_tensorflow(), self._for_likelihood(X), mean, var, Y
            )
        columns, outputs, likelihoods = self._schema()
        rows = read_data(data, targets_of(likelihoods), columns, outputs)
        return tf.constant(self.snapshot().log_density(rows.with_given, rows.Y))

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

    def predict(
        self, X: Inputs, *, level: float = 0.95, of: Literal["observation", "mean"] = "observation"
    ) -> pd.DataFrame:
        """For each output `<name>_mean`, `_sd`, `_lower` and `_upper`, or `<name>_p_<class>`.

        :param level: the probability of the central interval.
        :param of: `"mean"` gives the sd and the interval of the mean and not of an observation,
            and adds `<name>_p_<class>_lower` and `_upper`.
        """
        check_level(level)
        if of not in ("observation", "mean"):
            raise ArgumentError(f'of must be "observation" or "mean", not {of!r}.')
        snapshot = self.snapshot()
        X = as_table(X, "X", snapshot.columns.names)
        index = X.index if isinstance(X, Table) else None
        return pd.DataFrame(snapshot.table(snapshot.read(X), level, of == "mean"), index=index)

    @property
    def levels(self) -> dict[ColumnKey, tuple[str, ...]]:
        """By category. In a tensor a level is its position, or the number that it is."""
        columns = self._schema()[0]
        return {key: tuple(c.labels) for key, c in zip(columns.keys, columns.each) if c.levels}

    def _reader(self) -> CellReader:
        return CellReader(self._schema()[0], self.snapshot().gp.Z)

    def _keys(self) -> list[ColumnKey]:
        return keys_of(targets_of(self._schema()[2]))

    def _for_likelihood(self, cells: tf.Tensor) -> tf.Tensor:
        return self._reader().for_likelihood(cells, self._keys())

    def _likelihood_in_tensorflow(self) -> Likelihood:
        return self._in_tensorflow()[1]

    def _tensors(self, data: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """`data` as cells and targets. Values are checked unless they are symbolic or taped."""
        columns, outputs, likelihoods = self._schema()
        leaves = tf.nest.flatten(data)
        # In a tensor, text labels are positions already.
        coded = any(isinstance(c, str) for part in likelihoods for c in family_of(part).classes)
        coded = coded and all(map(tf.is_tensor, leaves))
        if not (coded or (_needs_tensorflow(None) and any(map(tf.is_tensor, leaves)))):
            rows = read_data(data, targets_of(likelihoods), columns, outputs)
            return tf.constant(rows.X if rows.cells is None else rows.cells), tf.constant(rows.Y)
        if not isinstance(data, dict):
            X, Y = read_tensor(data[0], columns, self._keys()), tf.cast(data[1], tf.float64)
            return X, tf.ensure_shape(
                Y[:, None] if Y.shape.rank == 1 else Y, [None, len(likelihoods)]
            )
        names, inputs, targets = self.outputs, [], []
        for name, (X, y) in data.items():
            holes = np.where(np.arange(len(names)) == names.index(name), 0, np.nan)
            inputs.append(read_tensor(X, columns, self._keys()))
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
