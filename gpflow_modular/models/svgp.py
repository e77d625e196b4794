"""An `SVGP` that trains without tuning, freezes and saves."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import gpflow
import numpy as np
import pandas as pd
import tensorflow as tf
from gpflow.inducing_variables import (
    InducingPoints,
    InducingVariables,
    SharedIndependentInducingVariables,
)
from gpflow.posteriors import PrecomputeCacheType
from tensorflow.autograph.experimental import do_not_convert

from ..blueprint import Blueprint, describe, slots_of
from ..data import Dataset, default_outputs, read_data
from ..display import Described
from ..engine.prior import Posterior, Prior
from ..engine.structure import describe_gp, inducing_inputs, structure_of
from ..engine.threads import computing
from ..errors import ArgumentError, DataError, NumericalError, check_count
from ..files.container import PathLike, write_file
from ..inputs import Columns
from ..kernels import correlation
from ..likelihoods.heterogeneous import declared_outputs, function_count, output_likelihoods
from ..likelihoods.ordinal import computable
from ..modules.disclosure import UNCHECKED, guard
from ..modules.freeze import freeze, freeze_rows
from ..modules.frozen import FrozenModule
from ..modules.stock import Trained, known_count, read_model, whitened
from ..posterior import Conditional, ModularPosterior
from ..progress import progress
from ..snapshot import Predicts, Snapshot
from ..training.recipe import check_parts, read_inducing
from ..training.single import Trainer
from .watch import Cache


@dataclass(frozen=True)
class Notes:
    """What a model knows beside its parameters."""

    columns: Columns
    # None until the likelihood or the data names them.
    outputs: tuple[str, ...] | None
    jitter: float
    # The disclosure risks found by the last fit, and a digest of the posterior that they are for.
    risks: tuple[str, ...] = ()
    checked: str = ""


class ModularSVGP(Predicts, Described, gpflow.models.SVGP):
    """An `SVGP` with `fit`, `freeze`, `predict` and `save`, and a jitter that has no units.

    It infers `num_latent_gps`, and wraps plain inducing points for a multi-output kernel.
    """

    def __init__(
        self, kernel: Any, likelihood: Any, inducing_variable: Any, **svgp_options: Any
    ) -> None:
        likelihood = check_parts(kernel, svgp_options.get("mean_function"), likelihood)
        if kernel is None or likelihood is None or inducing_variable is None:
            raise ArgumentError("ModularSVGP needs a kernel, a likelihood and inducing points.")
        Z, columns = read_inducing(inducing_variable, None, None)
        if not isinstance(inducing_variable, InducingVariables):
            inducing_variable = InducingPoints(
                inducing_variable
                if tf.is_tensor(inducing_variable) and inducing_variable.shape.rank == 2
                else Z
            )
        latents = svgp_options.pop("num_latent_gps", None)
        if isinstance(kernel, gpflow.kernels.MultioutputKernel):
            if latents not in (None, kernel.num_latent_gps):
                raise ArgumentError(
                    f"num_latent_gps is {latents}, but the kernel has {kernel.num_latent_gps}."
                )
            latents = kernel.num_latent_gps
            if isinstance(inducing_variable, InducingPoints):
                inducing_variable = SharedIndependentInducingVariables(inducing_variable)
        latents = latents or function_count(likelihood)
        super().__init__(
            kernel, likelihood, inducing_variable, num_latent_gps=latents, **svgp_options
        )
        assert columns is not None
        self._notes = Notes(columns, declared_outputs(likelihood), gpflow.default_jitter())
        self._cache = Cache()
        self._check_parts()

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._notes.outputs or default_outputs(len(self._schema()[2]))

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The inputs' names, in the order that arrays must have; None if it only met arrays."""
        return self._notes.columns.names

    def fit(
        self,
        data: Any,
        *,
        maxiter: int = 1000,
        batch_size: int | None = None,
        verbose: bool | None = None,
    ) -> "ModularSVGP":
        """Maximise the bound on `data`, with `q` solved for and L-BFGS on whatever is trainable.

        :param maxiter: the most steps of each stage: hyperparameters first, then with `Z` too.
        :param batch_size: the rows worked on at a time. It bounds memory, and not the result.
        :param verbose: whether to show progress; by default, on long runs that someone can see.
        """
        if data is None:
            raise DataError("fit needs data: a pair (X, y), or a dict {output: (X, y)}.")
        rows = self._read(data)
        with self._training(maxiter, batch_size, verbose) as trainer:
            if self._has_free_q():
                self._adopt(*trainer.fit(self._describe(), rows))
            else:
                self._fit_with_scipy(rows, trainer)
            self._notes = replace(
                self._notes,
                columns=rows.columns,
                outputs=rows.outputs
                if rows.outputs != default_outputs(len(rows.outputs))
                else self._notes.outputs,
            )
            self._note_checked(freeze_rows(self.snapshot(), rows).risks)
        trainer.warn()
        return self

    def freeze(self, data: Any = None, **options: Any) -> FrozenModule:
        """`gpflow_modular.freeze(self, data, **options)`."""
        return freeze(self, data, **options)

    def disclosure_risks(self) -> tuple[str, ...]:
        """Why a file of this model could give back rows. Empty if it passes the guard."""
        return self._notes.risks if self._is_as_checked() else (f"{UNCHECKED}; call fit(data)",)

    def save(self, path: PathLike, *, allow_disclosure: bool = False) -> None:
        """Write one `.gpm` file. Raises `DisclosureError` if it could give back rows."""
        guard(f"The {type(self).__name__}", self.disclosure_risks(), allow_disclosure)
        self.snapshot().check_finite()
        write_file(path, self._KIND, self.record())

    def output_correlation(self) -> pd.DataFrame:
        """The prior correlation between the functions, labelled by output."""
        prior = self.snapshot().prior
        labels = [
            name if function_count(part) == 1 else f"{name}[{j}]"
            for name, part in zip(self.outputs, prior.structure.likelihoods)
            for j in range(function_count(part))
        ]
        return pd.DataFrame(correlation(prior.W[0], prior.latent_variances[0]), labels, labels)

    def snapshot(self) -> Snapshot:
        """The model as plain arrays, made anew whenever a parameter has changed."""

        @computing()
        def make() -> Snapshot:
            gp, notes = self._describe(), self._notes
            q = whitened(Prior.of(gp, notes.jitter), self.q_mu, self.q_sqrt, self.whiten)
            return Snapshot(gp, notes.jitter, q, notes.columns, self.outputs)

        notes = self._notes.columns.names, self._notes.outputs
        return self._cache.get("snapshot", (self._parts(), self.whiten, notes), make)

    # GPflow's interface.

    @do_not_convert
    def posterior(self, precompute_cache: Any = PrecomputeCacheType.TENSOR) -> ModularPosterior:
        return ModularPosterior(
            self.kernel,
            self.inducing_variable,
            self.q_mu,
            self.q_sqrt,
            self.whiten,
            self.mean_function,
            precompute_cache=gpflow.posteriors._validate_precompute_cache_type(precompute_cache),
            jitter=self._notes.jitter,
            columns=self._notes.columns,
        )

    @do_not_convert
    def predict_f_samples(
        self,
        Xnew: Any,
        num_samples: int | None = None,
        full_cov: bool = True,
        full_output_cov: bool = False,
    ) -> tf.Tensor:
        return self.posterior(None).sample(Xnew, num_samples, full_cov, full_output_cov)

    @do_not_convert
    def prior_kl(self) -> tf.Tensor:
        if self.whiten:
            return super().prior_kl()
        _, means, roots = zip(*self.posterior(None).whitened())
        return gpflow.kullback_leiblers.gauss_kl(tf.concat(means, 1), tf.stack(roots))

    @do_not_convert
    def elbo(self, data: Any) -> tf.Tensor:
        return self._row_term(self._in_tensorflow()[0], data) - self.prior_kl()

    def maximum_log_likelihood_objective(self, data: Any) -> tf.Tensor:
        return self.elbo(data)

    @do_not_convert
    def training_loss(self, data: Any) -> tf.Tensor:
        return -(self.elbo(data) + self.log_prior_density())

    def training_loss_closure(self, data: Any, *, compile: bool = True) -> Callable[[], tf.Tensor]:
        if isinstance(data, tf.data.Iterator):
            return super().training_loss_closure(data, compile=compile)
        live = data is None or any(isinstance(leaf, tf.Variable) for leaf in tf.nest.flatten(data))
        tensors = data if live else self._tensors(data)

        def closure() -> tf.Tensor:
            return self.training_loss(tensors)

        return tf.function(closure, autograph=False) if compile else closure

    def _row_term(self, conditional: Conditional, data: Any) -> tf.Tensor:
        X, Y = self._tensors(data)
        if not hasattr(self.likelihood, "likelihoods") and Y.shape[1] == 1:  # NaN is "not observed"
            seen = ~tf.math.is_nan(Y[:, 0])
            rows, X, Y = tf.shape(X)[0], X[seen], Y[seen]
        else:
            rows = tf.shape(X)[0]
        mean, var = conditional.marginals(X)
        total = tf.reduce_sum(
            computable(self.likelihood).variational_expectations(
                X, mean + self.mean_function(X), var, Y
            )
        )
        if self.num_data is None:
            return total
        return total * tf.cast(self.num_data, tf.float64) / tf.cast(tf.maximum(rows, 1), tf.float64)

    def _in_tensorflow(self) -> tuple[Conditional, Any, Any]:
        return self.posterior(None).conditional(), self.mean_function, self.likelihood

    def _likelihood_in_tensorflow(self) -> Any:
        return computable(self.likelihood)

    # Between GPflow's parameters and the engine's arrays.

    def _parts(self) -> tuple[Any, ...]:
        return (
            self.kernel,
            self.mean_function,
            self.likelihood,
            self.inducing_variable,
            self.q_mu,
            self.q_sqrt,
        )

    def _describe(self, sources: list[Any] | None = None) -> Blueprint:
        inducing = inducing_inputs(self.inducing_variable, self.q_mu.shape[1])
        return describe_gp(self.kernel, self.mean_function, self.likelihood, inducing, sources)

    def _check_parts(self) -> None:
        gp = self._describe()
        for covariance in structure_of(gp).covariances:
            covariance.check([value[None] for value in gp.values], self._notes.columns.count)

    def _schema(self) -> tuple[Columns, tuple[str, ...] | None, list[Any]]:
        functions = self.kernel.W.shape[0] if hasattr(self.kernel, "Kgg") else self.q_mu.shape[1]
        return (
            self._notes.columns,
            self._notes.outputs,
            output_likelihoods(self.likelihood, functions),
        )

    def _read(self, data: Any) -> Dataset:
        columns, outputs, likelihoods = self._schema()
        return read_data(data, likelihoods, columns, outputs).observed()

    def _has_free_q(self) -> bool:
        """Whether `q` may be any Gaussian, so that it can be solved for."""
        parts = self.q_mu, self.q_sqrt
        return (
            all(getattr(p, "trainable", False) and p.prior is None for p in parts)
            and len(self.q_sqrt.shape) == 3
        )

    @contextmanager
    def _training(
        self, maxiter: int, batch_size: int | None, verbose: bool | None
    ) -> Iterator[Trainer]:
        """A trainer. If anything goes wrong, the model is put back as it was."""
        check_count("maxiter", maxiter, 0)
        check_count("batch_size", batch_size)
        state, values = dict(vars(self)), [(v, v.numpy()) for v in self.variables]
        try:
            with progress("Fitting", " steps", verbose=verbose) as bar, computing():
                yield Trainer(
                    self._notes.jitter, 1000 if maxiter is None else maxiter, bar.update, batch_size
                )
        except BaseException:
            for name, value in state.items():
                if vars(self)[name] is not value:
                    setattr(self, name, value)
            for variable, value in values:
                variable.assign(value)
            raise

    def _adopt(self, gp: Blueprint, q: Posterior) -> None:
        sources: list[Any] = []
        before = self._describe(sources)
        for slot in slots_of(gp.tree):
            if slot.trainable and not np.array_equal(
                gp.values[slot.index], before.values[slot.index]
            ):
                sources[slot.index].assign(gp.values[slot.index])
        mean, root = q.mean[0], q.root[0]
        if not self.whiten:
            L = np.concatenate(Prior.of(gp, self._notes.jitter).roots)
            mean, root = (L @ mean[..., None])[..., 0], L @ root
        self.q_mu.assign(mean.T)
        self.q_sqrt.assign(root)

    def _fit_with_scipy(self, rows: Dataset | None, trainer: Trainer) -> None:
        """For a `q` that is diagonal or partly held, which has no closed form."""
        if not (variables := self.trainable_variables) or not trainer.maxiter:
            return
        num_data, self.num_data = self.num_data, None
        closure = self.training_loss_closure(
            rows and (tf.constant(rows.X), tf.constant(rows.Y)), compile=False
        )
        result = gpflow.optimizers.Scipy().minimize(
            closure, variables, options={"maxiter": trainer.maxiter}
        )
        self.num_data, trainer.converged = num_data, result.success
        if not np.isfinite(result.fun):
            raise NumericalError("The bound is not finite, so nothing was changed.")

    def _digest(self) -> str:
        arrays = self.q_mu, *inducing_inputs(self.inducing_variable, 1)
        return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()

    def _note_checked(self, risks: tuple[str, ...]) -> None:
        self._notes = replace(self._notes, risks=risks, checked=self._digest())

    def _is_as_checked(self) -> bool:
        return self._notes.checked == self._digest()

    # Files and display.

    _KIND = "model"

    def record(self) -> dict[str, Any]:
        notes = self._notes
        return {
            "parts": describe(self._parts()),
            "whiten": bool(self.whiten),
            "num_data": known_count(self.num_data),
            "columns": (notes.columns.count, notes.columns.names),
            "notes": (notes.outputs, notes.jitter, notes.risks, notes.checked),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Any:
        notes = Notes(Columns(*record["columns"]), *record["notes"])
        parts = record["parts"].build(record["parts"].tree)
        model = cls._from_parts(parts, notes, record["whiten"], record["num_data"])
        model.snapshot().check_finite()
        return model

    @classmethod
    def _from_parts(cls, parts: Any, notes: Notes, whiten: bool, num_data: Any) -> Any:
        model = cls.__new__(cls)
        model._take_parts(parts, notes, whiten, num_data)
        return model

    def _take_parts(self, parts: Any, notes: Notes, whiten: bool, num_data: Any) -> None:
        """What `SVGP.__init__` does, for parts that are made already."""
        kernel, mean, likelihood, inducing, q_mu, q_sqrt = parts
        gpflow.models.GPModel.__init__(self, kernel, likelihood, mean, q_mu.shape[1])
        self.num_data, self.whiten, self.inducing_variable = num_data, whiten, inducing
        self.q_mu, self.q_sqrt = q_mu, q_sqrt
        self._notes, self._cache = notes, Cache()

    def _facts(self) -> dict[str, Any]:
        return {
            "outputs": {n: type(part).__name__ for n, part in zip(self.outputs, self._schema()[2])},
            "inputs": self.columns or self._notes.columns.count,
            "inducing": self.q_mu.shape[0],
            "kernel": type(self.kernel).__name__,
        }


@read_model.register
def _(model: ModularSVGP, with_data: bool) -> Trained:
    return Trained(model.snapshot(), model._notes.outputs, known_count(model.num_data))
