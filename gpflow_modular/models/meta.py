"""The meta-GP: one sparse GP over the evidence of many modules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gpflow
import numpy as np
import pandas as pd
import tensorflow as tf
from gpflow.inducing_variables import (
    InducingPoints,
    InducingVariables,
)
from tensorflow.autograph.experimental import do_not_convert
from tensorflow.python.eager.record import could_possibly_record

from ..blueprint import Blueprint
from ..engine.blocks import Sites
from ..engine.prior import Posterior
from ..engine.structure import inducing_inputs, inducing_points, structure_of
from ..engine.threads import computing
from ..engine.traced import Gradients, accumulate
from ..errors import (
    IncompatibleModulesError,
    UnsupportedModelError,
    check_count,
    listing,
)
from ..likelihoods.heterogeneous import output_likelihoods
from ..modules.disclosure import exposing
from ..modules.evidence import Evidence, as_modules
from ..modules.freeze import freeze_rows
from ..modules.frozen import FrozenModule
from ..modules.risks import Risk, RiskKind, points_may_be_rows
from ..modules.stock import Trained, read_model
from ..training.meta_fit import fit_meta
from ..training.meta_plan import (
    Plan,
    best_posterior,
    evidence_sums,
    place,
    refreshed_likelihoods,
    set_up,
)
from ..training.survey import survey
from .base import Notes, inducing_for
from .building import q_parameters, with_defaults
from .family import Family
from .report import report
from .site_bound import site_term
from .svgp import ModularSVGP
from .watch import fingerprint

_TRAINED_OUTSIDE = Risk(
    RiskKind.UNCHECKED,
    "it was trained on rows by an outside optimiser, so it is unchecked; call fit(data), or fit() "
    "to go back to the modules alone",
)


@dataclass(frozen=True)
class _Made:
    """The objects and values that a plan was made for."""

    kernel: Any
    mean: Any
    likelihood: Any
    inducing: bytes
    noise: list[bytes]


class MetaGP(ModularSVGP):
    """A `ModularSVGP` whose bound holds the evidence of frozen modules, and optionally new rows.

    Whatever is not given comes from the modules, and `q` starts at its optimum. Modules whose rows
    overlap count those rows twice: that cannot be seen from the modules.

    :param modules: a list of `FrozenModule`, or a dict whose keys become their names.
    :param likelihood: for new rows and for predictions. A dict by output name may set some
        outputs only, and may add outputs that no module covers.
    :param num_inducing: the size of `Z*`. By default it grows until the modules are represented.
    :param num_data: the number of new rows, to scale minibatches of them. Modules are never scaled.
    """

    _KIND = "meta"
    # A graph that holds rows can train on them at any later time.
    _traced_rows = False

    @computing()
    def __init__(
        self,
        modules: Any,
        *,
        kernel: Any = None,
        likelihood: Any = None,
        mean_function: Any = None,
        num_inducing: int | None = None,
        inducing_variable: Any = None,
        num_latent_gps: int | None = None,
        num_data: int | None = None,
    ) -> None:
        check_count("num_data", num_data)
        plan, gp, likelihood = set_up(
            modules if isinstance(modules, Evidence) else Evidence(as_modules(modules)),
            gpflow.default_jitter(),
            kernel=kernel,
            likelihood=likelihood,
            mean_function=mean_function,
            num_inducing=num_inducing,
            inducing_variable=inducing_variable,
            num_latent_gps=num_latent_gps,
        )
        kernel = kernel or gp.build(structure_of(gp).kernel)
        if not isinstance(inducing_variable, InducingVariables):
            inducing_variable = InducingPoints(inducing_points(gp))
        sums = evidence_sums(plan.evidence, plan, gp)
        own = dict(zip(plan.outputs, output_likelihoods(likelihood, len(plan.outputs))))
        parts = (
            kernel,
            mean_function or gp.build(structure_of(gp).mean_node),
            with_defaults(likelihood, plan.outputs, {name: own[name] for name in plan.noise}),
            inducing_for(kernel, inducing_variable),
            *q_parameters(best_posterior(plan, gp, sums)),
        )
        self._take_parts(
            parts, Notes(plan.evidence.columns, plan.outputs, plan.jitter), True, num_data
        )
        self._take_plan(plan, sums)

    @property
    def modules(self) -> tuple[FrozenModule, ...]:
        return self._plan.evidence.modules

    def fit(
        self,
        data: Any = None,
        *,
        maxiter: int = 1000,
        batch_size: int | None = None,
        verbose: bool | None = None,
    ) -> "MetaGP":
        """Train on the modules plus this `data`, if any. Rows of an earlier call are forgotten.

        The rows are not stored. Their projection on `Z*` is, and `freeze`, `save`, `add` and
        `remove` carry it on as one more module. A default `Z*` is chosen afresh.
        """
        rows, plan = None if data is None else self._read(data), self._present_plan()
        with self._training(maxiter, batch_size, verbose) as trainer:
            if self._has_free_q():
                self._adopt(*fit_meta(plan, self._describe(), rows, trainer))
            else:
                self._fit_with_scipy(rows, trainer)
            new_rows = freeze_rows(self.snapshot(), rows) if rows else None
            self._take_plan(plan, new_rows=new_rows)
        trainer.warn()
        return self

    @computing()
    def add(self, modules: Any) -> "MetaGP":
        """A new meta-GP with these modules too, and `q` solved again at the same kernel and `Z*`.

        If they reach into a new region, call `fit` on it, so that a default `Z*` follows them.
        """
        new = [*self._carried(), *as_modules(modules)]
        plan = self._present_plan()
        evidence = plan.evidence.plus(new)
        if unknown := [name for name in evidence.members if name not in plan.outputs]:
            raise IncompatibleModulesError(
                f"The meta-GP has the output(s) {listing(plan.outputs)}, not {listing(unknown)}. "
                "To take in another output, build a new one: MetaGP([*meta.modules, module])."
            )
        if not new:
            return self._over(evidence)
        addition = Evidence(new, evidence.columns)
        for name, part in zip(plan.outputs, self._schema()[2]):
            addition.check_likelihood(name, part, "the meta-GP")
        # The tempering of constant targets depends on all other modules.
        whole = any(any(module.flat) for module in evidence.modules)
        return self._over(evidence, None if whole else addition)

    @computing()
    def remove(self, name: str) -> "MetaGP":
        """A new meta-GP without the named module, and `q` solved again.

        A default `Z*` stays too, unless it has points of that module which may be its rows.
        """
        before = self._plan.evidence.plus(self._carried())
        evidence = before.minus(name)
        gone = next(module for module in before.modules if module.name == name)
        gp = self._describe()
        if self._plan.inducing and points_may_be_rows(gone.risks):
            own = Evidence([gone], evidence.columns).members.values()
            points = np.concatenate([site.Z for (member,) in own for site in member.sites])
            if exposing(inducing_points(gp), points).any():
                found = survey(evidence, self.outputs, structure_of(gp).likelihoods)
                return self._over(
                    evidence, moved=place(replace(self._plan, evidence=evidence), gp, found)
                )
        return self._over(evidence)

    @computing()
    def report(self) -> pd.DataFrame:
        """A row for each module: what it adds, and whether it can be trusted. See docs/trust.md."""
        return report(self.snapshot(), self._plan.evidence, self._new_rows)

    def disclosure_risks(self) -> tuple[Risk, ...]:
        outside = [_TRAINED_OUTSIDE] if self._trained_outside() else []
        return (*self._plan.evidence.risks(), *self._notes.risks, *outside)

    @do_not_convert
    def elbo(self, data: Any = None) -> tf.Tensor:
        """`Σ_k E_q[log t_k] + Σ_n E_q[log p(y_n | f_n)] − KL[q ‖ p]`; `n` runs over `data`."""
        conditional = self._in_tensorflow()[0]
        with tf.init_scope():
            blocks, constant = self._cache.get("blocks", None, self._blocks)
        bound = constant - self.prior_kl()
        bound += sum(site_term(conditional, self.mean_function, block) for block in blocks)
        if data is None:
            # Noise that only rows inform has a gradient of 0. GPflow's optimisers refuse None.
            idle = *self.likelihood.trainable_variables, *self.kernel.trainable_variables
            return bound + 0.0 * sum(map(tf.reduce_sum, idle))
        self._taped_rows |= could_possibly_record()
        self._traced_rows |= not tf.executing_eagerly()
        return bound + self._row_term(conditional, data)

    def maximum_log_likelihood_objective(self, data: Any = None) -> tf.Tensor:
        return self.elbo(data)

    @do_not_convert
    def training_loss(self, data: Any = None) -> tf.Tensor:
        return super().training_loss(data)

    def training_loss_closure(
        self, data: Any = None, *, compile: bool = True
    ) -> Callable[[], tf.Tensor]:
        return super().training_loss_closure(data, compile=compile)

    def _trackable_children(self, save_type: Any = "checkpoint", **options: Any) -> Any:
        children = dict(super()._trackable_children(save_type, **options))
        if save_type != "checkpoint":  # a SavedModel's graphs hold the kernel's family already
            del children["_family"]
        return children

    def _blocks(self) -> tuple[list[Sites], float]:
        # Gradients keep every block alive, so here few large ones beat many small ones.
        return self._plan.evidence.blocks(structure_of(self._describe()), self.outputs, 1)

    def _take_plan(
        self,
        plan: Plan,
        sums: Gradients | None = None,
        new_rows: FrozenModule | None = None,
    ) -> None:
        """Record that the parameters are now the solution of `plan`, and of any new rows."""
        self._plan, self._new_rows, self._taped_rows = plan, new_rows, False
        self._family = Family(self.kernel)
        objects = self.kernel, self.mean_function, self.likelihood
        self._made = _Made(*objects, self._inducing_bytes(), self._noise_bytes(plan))
        own = [risk.within("the new rows") for risk in new_rows.risks] if new_rows else []
        self._note_checked(tuple(own))
        if sums is not None:
            self._cache.get("sums", self._prior_parts(), lambda: sums)

    def _present_plan(self) -> Plan:
        """The plan, without its claim to any default that the user has since replaced or set."""
        plan, made = self._plan, self._made
        noise = self.likelihood is made.likelihood and self._noise_bytes(plan) == made.noise
        return replace(
            plan,
            kernel=plan.kernel and self.kernel is made.kernel,
            mean=plan.mean and self.mean_function is made.mean,
            inducing=plan.inducing and self._inducing_bytes() == made.inducing,
            noise=plan.noise if noise else {},
        )

    def _noise_bytes(self, plan: Plan) -> list[bytes]:
        defaults = [own for name, own in zip(plan.outputs, self._schema()[2]) if name in plan.noise]
        return [mark for mark in fingerprint(defaults) if isinstance(mark, bytes)]

    def _inducing_bytes(self) -> bytes:
        return np.asarray(inducing_inputs(self.inducing_variable, 1)[0]).tobytes()

    def _prior_parts(self) -> tuple[Any, ...]:
        return self.kernel, self.mean_function, self.inducing_variable

    def _trained_outside(self) -> bool:
        return (self._taped_rows or self._traced_rows) and not self._is_as_checked()

    def _carried(self) -> list[FrozenModule]:
        """The last fit's rows, as a module."""
        if self._trained_outside():
            raise UnsupportedModelError(
                "This meta-GP was trained on rows by another optimiser, and their evidence would "
                "be lost. Call fit(data) or freeze(data) to keep it, or fit() to drop it."
            )
        return [self._new_rows] if self._new_rows else []

    def _over(
        self, evidence: Evidence, addition: Evidence | None = None, moved: Blueprint | None = None
    ) -> "MetaGP":
        """A copy over other evidence.

        :param addition: what it adds to ours, if that is all; only this is then worked on.
        :param moved: this GP on other inducing points.
        """
        before, gp = self._present_plan(), moved or self._describe()
        if addition is None:
            sums = evidence_sums(evidence, before, gp)
        else:
            sums = dict(
                self._cache.get(
                    "sums", self._prior_parts(), lambda: evidence_sums(before.evidence, before, gp)
                )
            )
            accumulate(sums, evidence_sums(addition, before, gp))
        kernel, mean, likelihood, inducing = gpflow.utilities.deepcopy(self._parts()[:4])
        if moved:
            inducing = inducing_for(kernel, InducingPoints(inducing_points(moved)))
        defaults, noise = refreshed_likelihoods(before, gp, evidence, addition)
        likelihood = with_defaults(likelihood, before.outputs, defaults)
        plan = replace(before, evidence=evidence, noise=noise)
        parts = kernel, mean, likelihood, inducing, *q_parameters(best_posterior(plan, gp, sums))
        meta = self._from_parts(
            parts, replace(self._notes, columns=evidence.columns), True, self.num_data
        )
        meta._take_plan(plan, sums)
        return meta

    def _adopt(self, gp: Blueprint, q: Posterior) -> None:
        Family(self.kernel).become([latent.cls for latent in structure_of(gp).latents])
        if q.mean.shape[2] != self.q_mu.shape[0]:
            self.inducing_variable = inducing_for(self.kernel, InducingPoints(inducing_points(gp)))
            self.q_mu, self.q_sqrt = q_parameters(q)
        super()._adopt(gp, q)

    def record(self) -> dict[str, Any]:
        plan = self._present_plan()
        modules = *self.modules, *([self._new_rows] if self._new_rows else [])
        return super().record() | {
            "modules": [module.record() for module in modules],
            "defaults": (
                plan.kernel,
                plan.mean,
                plan.inducing,
                plan.num_inducing,
                tuple(plan.noise),
            ),
            "trained_outside": self._trained_outside(),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Any:
        meta = super().from_record(record)
        modules = [FrozenModule.from_record(own) for own in record["modules"]]
        kernel, mean, inducing, count, noise = record["defaults"]
        notes = meta._notes
        evidence = Evidence(modules, notes.columns)
        noise = dict.fromkeys(noise)
        plan = Plan(evidence, meta.outputs, notes.jitter, kernel, mean, inducing, count, noise)
        meta._take_plan(plan)
        if record["trained_outside"]:
            meta._taped_rows, meta._notes = True, replace(meta._notes, checked="")
        return meta

    def _facts(self) -> dict[str, Any]:
        rows = sum(module.num_data or 0 for module in self.modules)
        new = {"new_rows": self._new_rows.num_data} if self._new_rows else {}
        return {"modules": len(self.modules), "rows": rows, **new, **super()._facts()}


@read_model.register
def _(model: MetaGP, with_data: bool) -> Trained:
    evidence = model._plan.evidence.plus([] if with_data else model._carried())
    return Trained(model.snapshot(), model.outputs, evidence=evidence)
