"""An `SVGP` that trains without tuning, freezes and saves."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gpflow
import numpy as np
import tensorflow as tf

from ..blueprint import Blueprint, describe, slots_of
from ..data import Dataset, default_outputs, read_data
from ..engine.prior import Posterior, Prior
from ..engine.structure import inducing_inputs
from ..engine.threads import computing
from ..errors import DataError, NumericalError, check_count
from ..files.container import PathLike, write_file
from ..inputs import Columns
from ..modules.disclosure import guard
from ..modules.freeze import freeze, freeze_rows
from ..modules.frozen import FrozenModule
from ..modules.risks import UNCHECKED, Risk, risks_from
from ..modules.stock import Trained, known_count, read_model
from ..progress import progress
from ..training.single import Trainer
from .base import BaseSVGP, Notes

_NOT_FITTED = Risk(UNCHECKED.kind, f"{UNCHECKED}; call fit(data)")


class ModularSVGP(BaseSVGP):
    """An `SVGP` with `fit`, `freeze`, `predict` and `save`, and a jitter that has no units.

    It infers `num_latent_gps`, and wraps plain inducing points for a multi-output kernel.
    """

    _KIND = "model"
    _notes: Notes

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
        :param batch_size: the rows worked on at a time, from 512 up. It bounds memory only.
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
            named = rows.outputs != default_outputs(len(rows.outputs))
            outputs = rows.outputs if named else self._notes.outputs
            self._notes = replace(self._notes, columns=rows.columns, outputs=outputs)
            self._note_checked(freeze_rows(self.snapshot(), rows).risks)
        trainer.warn()
        return self

    def freeze(self, data: Any = None, **options: Any) -> FrozenModule:
        """`gpflow_modular.freeze(self, data, **options)`."""
        return freeze(self, data, **options)

    def disclosure_risks(self) -> tuple[Risk, ...]:
        """Why a file of this model could give back rows. Empty if it passes the guard."""
        return self._notes.risks if self._is_as_checked() else (_NOT_FITTED,)

    def save(self, path: PathLike, *, allow_disclosure: bool = False) -> None:
        """Write one `.gpm` file. Raises `DisclosureError` if it could give back rows."""
        guard(f"The {type(self).__name__}", self.disclosure_risks(), allow_disclosure)
        self.snapshot().check_finite()
        write_file(path, self._KIND, self.record())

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
        changes = [
            (sources[slot.index], gp.values[slot.index])
            for slot in slots_of(gp.tree)
            if slot.trainable
            and not np.array_equal(gp.values[slot.index], before.values[slot.index])
        ]
        mean, root = q.mean[0], q.root[0]
        if not self.whiten:
            L = np.concatenate(Prior.of(gp, self._notes.jitter).roots)
            mean, root = (L @ mean[..., None])[..., 0], L @ root
        with self._cache.lock:
            for parameter, value in *changes, (self.q_mu, mean.T), (self.q_sqrt, root):
                parameter.assign(value)

    def _fit_with_scipy(self, rows: Dataset | None, trainer: Trainer) -> None:
        """For a `q` that is diagonal or partly held, which has no closed form."""
        if not (variables := self.trainable_variables) or not trainer.maxiter:
            return
        num_data, self.num_data = self.num_data, None
        closure = self.training_loss_closure(
            rows and (tf.constant(rows.X), tf.constant(rows.Y)), compile=False
        )
        with self._cache.lock:
            result = gpflow.optimizers.Scipy().minimize(
                closure, variables, options={"maxiter": trainer.maxiter}
            )
        self.num_data, trainer.converged = num_data, result.success
        if not np.isfinite(result.fun):
            raise NumericalError("The bound is not finite, so nothing was changed.")

    def _digest(self) -> str:
        arrays = self.q_mu, *inducing_inputs(self.inducing_variable, 1)
        return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()

    def _note_checked(self, risks: tuple[Risk, ...]) -> None:
        self._notes = replace(self._notes, risks=risks, checked=self._digest())

    def _is_as_checked(self) -> bool:
        return self._notes.checked == self._digest()

    def record(self) -> dict[str, Any]:
        notes = self._notes
        risks = [risk.record() for risk in notes.risks]
        return {
            "parts": describe(self._parts()),
            "whiten": bool(self.whiten),
            "num_data": known_count(self.num_data),
            "columns": (notes.columns.count, notes.columns.names),
            "notes": (notes.outputs, notes.jitter, risks, notes.checked),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Any:
        outputs, jitter, risks, checked = record["notes"]
        notes = Notes(Columns(*record["columns"]), outputs, jitter, risks_from(risks), checked)
        parts = record["parts"].build(record["parts"].tree)
        model = cls._from_parts(parts, notes, record["whiten"], record["num_data"])
        model.snapshot().check_finite()
        return model


@read_model.register
def _(model: ModularSVGP, with_data: bool) -> Trained:
    return Trained(model.snapshot(), model._notes.outputs, known_count(model.num_data))
