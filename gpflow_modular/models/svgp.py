"""An `SVGP` that trains without tuning, freezes and saves."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import gpflow
import numpy as np
import pandas as pd
import tensorflow as tf

from .. import policy
from ..aliases import Data, PathLike
from ..blueprints.describe import describe
from ..core.posterior import Posterior
from ..core.prior import Prior
from ..core.spec import Spec
from ..data.dataset import Dataset, default_outputs, for_training, read_data
from ..display import progress
from ..errors import DataError, NumericalError, check_count
from ..evidence.module import FrozenModule
from ..files import schema
from ..files.container import write_file
from ..files.records import columns_from, columns_record, copied, risk_records, risks_from
from ..fitting.single import SingleFit
from ..fitting.trainer import Stage, Trainer
from ..freezing.freeze import freeze, freeze_rows
from ..freezing.stock import Trained, known_count, read_model
from ..likelihoods.stock import targets_of
from ..numerics.threads import computing
from ..privacy.guard import guard
from ..privacy.risks import UNCHECKED, Risk
from .base import BaseSVGP, Notes
from .bridge import Parts, all_or_nothing

_NOT_FITTED = Risk(UNCHECKED.kind, f"{UNCHECKED}; call fit(data)")


@dataclass(frozen=True)
class FitLog:
    """Being no tuple, it stays out of TensorFlow's tracking."""

    stages: tuple[Stage, ...] = ()


class ModularSVGP(BaseSVGP):
    """An `SVGP` with `fit`, `freeze`, `predict` and `save`, and a jitter that has no units.

    It infers `num_latent_gps`, and wraps plain inducing points for a multi-output kernel.
    """

    _notes: Notes
    _log = FitLog()

    def fit(
        self,
        data: Data,
        *,
        maxiter: int = policy.MODEL_STEPS,
        batch_size: int | None = None,
        verbose: bool | None = None,
    ) -> "ModularSVGP":
        """Maximise the bound on `data`, with `q` solved for and L-BFGS on whatever is trainable.

        :param maxiter: the most steps of each stage: hyperparameters first, then with `Z` too.
        :param batch_size: the rows worked on at a time, from 512 up. It bounds memory only.
        :param verbose: whether to show progress; by default, on long runs that someone can see.
        """
        if data is None:
            raise DataError("fit needs data: a pair (X, y), or a dict {output: (X, y)}.")
        rows = self._read(data)
        with self._training(maxiter, batch_size, verbose) as trainer:
            if self._parts().has_free_q():
                single = SingleFit(self._parts().spec(), self._notes.jitter, trainer, batch_size)
                self._adopt(*single.on_rows(rows))
            else:
                self._fit_with_scipy(rows, trainer)
            named = rows.outputs != default_outputs(len(rows.outputs))
            outputs = rows.outputs if named else self._notes.outputs
            self._notes = replace(self._notes, columns=rows.columns, outputs=outputs)
            self._note_checked(freeze_rows(self.snapshot(), rows).risks)
        trainer.warn()
        return self

    @property
    def fit_log(self) -> pd.DataFrame:
        """A row for each stage of the last `fit`. A model that was loaded or derived has none."""
        return pd.DataFrame(self._log.stages, columns=Stage._fields)

    def freeze(self, data: Data | None = None, **options: Any) -> FrozenModule:
        """`gpflow_modular.freeze(self, data, **options)`."""
        return freeze(self, data, **options)

    def disclosure_risks(self) -> tuple[Risk, ...]:
        """Why a file of this model could give back rows. Empty if it passes the guard."""
        return self._notes.risks if self._is_as_checked() else (_NOT_FITTED,)

    def save(self, path: PathLike, *, allow_disclosure: bool = False) -> None:
        """Write one `.gpm` file. Raises `DisclosureError` if it could give back rows."""
        guard(f"The {type(self).__name__}", self.disclosure_risks(), allow_disclosure)
        self.snapshot().check_finite()
        write_file(path, self.record())

    def _read(self, data: Data) -> Dataset:
        columns, outputs, likelihoods = self._schema()
        return for_training(read_data(data, targets_of(likelihoods), columns, outputs))

    @contextmanager
    def _training(
        self, maxiter: int, batch_size: int | None, verbose: bool | None
    ) -> Iterator[Trainer]:
        """A trainer. If anything goes wrong, the model is put back as it was."""
        check_count("maxiter", maxiter, 0)
        check_count("batch_size", batch_size)
        with (
            all_or_nothing(self),
            progress("Fitting", " steps", verbose=verbose) as bar,
            computing(),
        ):
            trainer = Trainer(policy.MODEL_STEPS if maxiter is None else maxiter, bar.update)
            yield trainer
        self._log = FitLog(tuple(trainer.log))

    def _adopt(self, gp: Spec, q: Posterior) -> None:
        roots = None if self.whiten else np.concatenate(Prior.of(gp, self._notes.jitter).roots)
        with self._cache.lock:
            self._parts().assign(gp, q, roots)

    def _fit_with_scipy(self, rows: Dataset | None, trainer: Trainer) -> None:
        """For a `q` that is diagonal or partly held, which has no closed form."""
        if not (variables := self.trainable_variables) or not trainer.maxiter:
            return
        num_data, self.num_data = self.num_data, None
        closure = self.training_loss_closure(
            rows
            and (tf.constant(rows.X if rows.cells is None else rows.cells), tf.constant(rows.Y)),
            compile=False,
        )
        with self._cache.lock:
            result = gpflow.optimizers.Scipy().minimize(
                closure, variables, options={"maxiter": trainer.maxiter}
            )
        self.num_data, trainer.converged = num_data, result.success
        trainer.note(
            "all parameters", "SciPy's L-BFGS, as q is not free", -result.fun, f"{result.nit} steps"
        )
        if not np.isfinite(result.fun):
            raise NumericalError("The bound is not finite, so nothing was changed.")

    def _note_checked(self, risks: tuple[Risk, ...]) -> None:
        self._notes = replace(self._notes, risks=risks, checked=self._parts().digest())

    def _is_as_checked(self) -> bool:
        return self._notes.checked == self._parts().digest()

    def record(self) -> schema.Record:
        return copied(
            schema.ModelRecord,
            self._notes,
            parts=describe(self._parts()),
            whiten=bool(self.whiten),
            num_data=known_count(self.num_data),
            columns=columns_record(self._notes.columns),
            risks=risk_records(self._notes.risks),
        )

    @classmethod
    def from_record(cls, record: schema.Record) -> Self:
        assert isinstance(record, schema.ModelRecord)
        notes = copied(
            Notes, record, columns=columns_from(record.columns), risks=risks_from(record.risks)
        )
        parts = Parts(*record.parts.build(record.parts.tree))
        model = cls._from_parts(parts, notes, record.whiten, record.num_data)
        model.snapshot().check_finite()
        return model


@read_model.register
def _(model: ModularSVGP, with_data: bool) -> Trained:
    return Trained(model.snapshot(), model._notes.outputs, known_count(model.num_data))
