"""The meta-GP: one sparse GP over the evidence of many modules."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gpflow
import numpy as np
import pandas as pd
import tensorflow as tf
from gpflow.inducing_variables import InducingVariables
from tensorflow.autograph.experimental import do_not_convert
from tensorflow.python.eager.record import could_possibly_record

from ..blueprint import Blueprint
from ..data import Dataset
from ..deviations.bound import panels_of
from ..deviations.graph import DeviatingSites
from ..engine.prior import Posterior
from ..engine.structure import inducing_inputs, inducing_points, structure_of
from ..engine.threads import computing
from ..engine.traced import Gradients, accumulate
from ..errors import (
    IncompatibleModulesError,
    UnsupportedModelError,
    WithheldRowsWarning,
    check_count,
    listing,
)
from ..likelihoods.heterogeneous import output_likelihoods
from ..modules.evidence import Evidence, as_modules
from ..modules.freeze import freeze_rows
from ..modules.frozen import FrozenModule
from ..modules.risks import Risk, RiskKind
from ..modules.stock import Trained, read_model
from ..posterior import Conditional, DeviatingConditional
from ..snapshot import Snapshot
from ..training.meta_fit import fit_meta, restarted
from ..training.meta_plan import (
    Plan,
    best_posterior,
    evidence_sums,
    place,
    reaches,
    set_up,
    with_default_noise,
)
from ..training.new_rows import modules_of
from .base import Notes, inducing_for
from .building import assign_alike, inducing_points_at, q_parameters, with_defaults
from .checkpoint import Learned
from .report import report
from .site import SitePredictor
from .site_bound import site_term
from .svgp import ModularSVGP
from .watch import fingerprint

_TAINTED = Risk(
    RiskKind.BORROWED_POINTS,
    "its inducing points were trained with rows that failed the guard and have been removed; "
    "build it anew from its modules",
)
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
    :param deviations: whether `fit` may let each module deviate from the shared function. With
        False, and before any `fit`, every module is an exact view of it.
    :param num_data: the number of new rows, to scale minibatches of them. Modules are never scaled.
    """

    _KIND = "meta"
    likelihood: gpflow.likelihoods.Likelihood
    # A graph that holds rows can train on them at any later time.
    _traced_rows = False
    # Whether any graph holds the sites as they are weighed now.
    _traced_sites = False
    # How often `fit` has changed what a graph would hold as constants.
    _form = 0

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
        deviations: bool = True,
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
            deviations=deviations,
        )
        kernel = kernel or gp.build(structure_of(gp).kernel)
        if not isinstance(inducing_variable, InducingVariables):
            inducing_variable = inducing_points_at(inducing_points(gp))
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
        return self._plan.modules

    def fit(
        self,
        data: Any = None,
        *,
        maxiter: int = 1000,
        batch_size: int | None = None,
        verbose: bool | None = None,
    ) -> "MetaGP":
        """Train on the modules plus this `data`, if any. Rows of an earlier call are forgotten.

        The rows are not stored. A module of them is, and `freeze`, `add` and `remove` carry it on.
        A default `Z*` is chosen afresh.
        """
        return self._fit(data, self._plan.may_deviate, maxiter, batch_size, verbose)

    def for_site(self, name: str) -> SitePredictor:
        """A predictor for rows of the named module, with its deviation and its own noise."""
        return self._predictor(str(name))

    def for_new_site(self) -> SitePredictor:
        """A predictor for a site that is like the modules' but is none of them."""
        return self._predictor(None)

    @computing()
    def add(self, modules: Any) -> "MetaGP":
        """A new meta-GP with these modules too, and `q` solved again at the same kernel.

        A default `Z*` moves only if it would miss them.
        """
        before, new, gp = self._carrying(), as_modules(modules), self._describe()
        if not new:
            return self._over(before, gp)
        plan = replace(before, evidence=before.evidence.plus(new))
        if unknown := [name for name in plan.evidence.members if name not in plan.outputs]:
            raise IncompatibleModulesError(
                f"The meta-GP has the output(s) {listing(plan.outputs)}, not {listing(unknown)}. "
                "To take in another output, build a new one: MetaGP([*meta.modules, module])."
            )
        if plan.by_rows is not None:
            plan = plan.weighed(plan.by_rows, before.evidence)
        addition, sums = plan.evidence.only(new), None
        for name, part in zip(plan.outputs, self._schema()[2]):
            addition.check_likelihood(name, part, "the meta-GP")
        if plan.spreads is None and reaches(before, gp, addition):
            sums = dict(self._sums(lambda: evidence_sums(before.evidence, before, gp)))
            accumulate(sums, evidence_sums(addition, before, gp))
        elif plan.spreads is None:
            gp = place(plan, gp, plan.survey(gp))
        return self._over(plan, with_default_noise(plan, gp, addition), sums)

    @computing()
    def remove(self, name: str) -> "MetaGP":
        """A new meta-GP without the named module, and `q` solved again at the same kernel and `Z*`.

        If that was the last module to fail the disclosure guard, all that was learned with it is
        learned again without it, so that a file keeps no trace of its rows.
        """
        before, gp = self._carrying(), self._describe()
        plan = replace(before, evidence=before.evidence.minus(name))
        if not before.evidence.risks() or plan.evidence.risks():
            return self._over(plan, with_default_noise(plan, gp))
        kernel, mean, likelihood, inducing = gpflow.utilities.deepcopy(self._parts()[:4])
        parts = zip(plan.outputs, output_likelihoods(likelihood, len(plan.outputs)))
        given = {
            output: part
            for output, part in parts
            if output not in plan.noise or output not in plan.evidence.members
        }
        meta = MetaGP(
            Evidence(plan.evidence.modules, plan.evidence.columns).in_order_of(before.evidence),
            kernel=None if plan.kernel else kernel,
            likelihood=likelihood if len(given) == len(plan.outputs) else given or None,
            mean_function=None if plan.mean else mean,
            num_inducing=plan.num_inducing if plan.inducing else None,
            inducing_variable=None if plan.inducing else inducing,
            num_latent_gps=self.q_mu.shape[1],
            num_data=self.num_data,
            deviations=plan.may_deviate,
        )
        meta._plan = replace(meta._plan, tainted=restarted(plan, gp)[0].tainted)
        return meta.fit() if plan.fitted else meta

    @computing()
    def report(self) -> pd.DataFrame:
        """A row for each module: what it adds, and whether it can be trusted. See docs/trust.md."""
        return report(self.snapshot(), self._plan.evidence).iloc[: len(self.modules)]

    def disclosure_risks(self) -> tuple[Risk, ...]:
        outside = [_TRAINED_OUTSIDE] if self._trained_outside() else []
        return (*self._plan.risks(), *[_TAINTED] * self._plan.tainted, *outside)

    @do_not_convert
    def elbo(self, data: Any = None) -> tf.Tensor:
        """`Σ_k E_q[log t_k] + Σ_n E_q[log p(y_n | f_n)] − KL[q ‖ p]`; `n` runs over `data`."""
        conditional = self._in_tensorflow()[0]
        bound = self._module_term(conditional) - self.prior_kl()
        self._traced_sites |= not tf.executing_eagerly()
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
        closure = super().training_loss_closure(data, compile=False)
        if not compile:
            return closure
        compiled = tf.function(lambda form: closure(), autograph=False)
        return lambda: compiled(self._form)  # traced again if `fit` has changed the form

    def _trackable_children(self, save_type: Any = "checkpoint", **options: Any) -> Any:
        children = dict(super()._trackable_children(save_type, **options))
        if save_type != "checkpoint":  # a SavedModel's graphs hold all that already
            del children["_learned"]
        return children

    def _fit(
        self,
        data: Any,
        deviate: bool,
        maxiter: int = 1000,
        batch_size: int | None = None,
        verbose: bool | None = None,
    ) -> "MetaGP":
        rows, before = None if data is None else self._read(data), self._present_plan()
        with self._training(maxiter, batch_size, verbose) as trainer:
            plan, gp = before.without_new(), self._describe()
            if before.evidence.risks() and not plan.evidence.risks():
                plan, gp = restarted(plan, gp)
            if free := self._has_free_q():
                plan = plan.with_new(modules_of(rows, plan, gp) if rows else [])
                plan, gp, q = fit_meta(plan, gp, rows, trainer, deviate and trainer.maxiter > 0)
                result = Snapshot(gp, plan.jitter, q, self._notes.columns, plan.outputs)
            else:
                self._fit_with_scipy(rows, trainer)
                result = self.snapshot()
            if rows and plan.spreads is None:  # they were taken as they are, on Z*
                plan = plan.with_new([freeze_rows(result, rows)])
            elif rows and not free:
                plan = plan.with_new(modules_of(rows, plan, gp))
            with self._cache.lock:
                if free:
                    self._take_fit(plan, gp, q)
                self._take_plan(replace(plan, fitted=True))
        trainer.warn()
        if withheld := sum(module.withheld for module in plan.new_modules):
            message = f"{withheld} isolated row(s) were withheld, as they could be read back."
            warnings.warn(message, WithheldRowsWarning, stacklevel=3)
        return self

    @computing()
    def _holding(self, rows: Dataset) -> "MetaGP":
        """A copy with these rows as its new site, at the same hyperparameters."""
        before, gp = self._present_plan().without_new(), self._describe()
        plan = before.with_new(modules_of(rows, before, gp))
        plan = plan.weighed(plan.by_rows or (), before.evidence)
        return self._over(plan, with_default_noise(plan, gp))

    def _take_fit(self, plan: Plan, gp: Blueprint, q: Posterior) -> None:
        """Assign what can be. If a graph would miss the rest, retire the `q` that it holds."""
        reformed = self._take_noise(gp, plan.noise)
        if resized := q.mean.shape[2] != self.q_mu.shape[0]:
            self.inducing_variable = inducing_for(
                self.kernel, inducing_points_at(inducing_points(gp))
            )
        deviating = plan.spreads is not None or self._plan.spreads is not None
        reweighed = self._traced_sites and plan.evidence.is_weighed()
        if reformed or resized or deviating or reweighed:
            retired = self.q_mu.unconstrained_variable
            self.q_mu, self.q_sqrt = q_parameters(q)
            retired.assign(np.nan * retired)
            self._form, self._traced_sites = self._form + 1, False
        self._adopt(gp, q)

    def _take_noise(self, gp: Blueprint, names: Collection[str]) -> bool:
        """Give these outputs the likelihoods of `gp`. Returns whether any changed its form."""
        others = assign_alike(self.likelihood, self.outputs, _sketches(gp, self.outputs, names))
        self.likelihood = with_defaults(self.likelihood, self.outputs, others)
        return bool(others)

    def _take_plan(self, plan: Plan, sums: Gradients | None = None) -> None:
        """Record that the parameters are now the solution of `plan`."""
        self._plan, self._taped_rows = plan, False
        deviations = () if plan.spreads is None else plan.deviations(self._describe())
        self._sites = DeviatingSites(deviations)
        self._learned = vars(self).get("_learned") or Learned(self)
        objects = self.kernel, self.mean_function, self.likelihood
        self._made = _Made(*objects, self._inducing_bytes(), self._noise_bytes(plan))
        self._note_checked(())
        if sums is not None:
            self._sums(lambda: sums)

    def _present_plan(self) -> Plan:
        """The plan, without its claim to any default that the user has since replaced or set."""
        plan, made = self._plan, self._made
        noise = self.likelihood is made.likelihood and self._noise_bytes(plan) == made.noise
        return replace(
            self._on_own_scales(plan),
            kernel=plan.kernel and self.kernel is made.kernel,
            mean=plan.mean and self.mean_function is made.mean,
            inducing=plan.inducing and self._inducing_bytes() == made.inducing,
            noise=plan.noise if noise else (),
        )

    def _on_own_scales(self, plan: Plan) -> Plan:
        likelihoods = dict(zip(plan.outputs, self._schema()[2]))
        return replace(plan, evidence=plan.evidence.on_scales_of(likelihoods))

    def _noise_bytes(self, plan: Plan) -> list[bytes]:
        defaults = [own for name, own in zip(plan.outputs, self._schema()[2]) if name in plan.noise]
        trainable = bytes([any(own.trainable_variables for own in defaults)])
        return [trainable, *(mark for mark in fingerprint(defaults) if isinstance(mark, bytes))]

    def _inducing_bytes(self) -> bytes:
        return np.asarray(inducing_inputs(self.inducing_variable, 1)[0]).tobytes()

    def _sums(self, make: Callable[[], Gradients]) -> Gradients:
        """The sites' part of the closed form, which holds while the prior and the plan do."""

        def sources() -> tuple[Any, ...]:
            return self.kernel, self.mean_function, self.inducing_variable, self._plan.evidence

        return self._cache.get("sums", sources, make)

    def _module_term(self, conditional: Conditional) -> tf.Tensor:
        def make() -> tuple[list[Any], float]:
            # Gradients keep every block alive, so here few large ones beat many small ones.
            plan, gp = self._plan.without_new(), self._describe()
            if plan.spreads is None:
                return plan.evidence.blocks(structure_of(gp), self.outputs, 1)
            own = {witness for each in plan.witnesses(gp) for witness in each}
            each = [whole.among(own.__contains__) for whole in self._sites.deviations]
            return panels_of(each, 1), plan.evidence.constant()

        with tf.init_scope():
            blocks, constant = self._cache.get("blocks", lambda: self._sites, make)
        if isinstance(conditional, DeviatingConditional):
            return constant + sum(conditional.site_term(b.function, b.stack) for b in blocks)
        return constant + sum(site_term(conditional, self.mean_function, b) for b in blocks)

    @computing()
    def _predictor(self, name: str | None) -> SitePredictor:
        risks = self.disclosure_risks()
        return SitePredictor.of(name, self.snapshot(), self._present_plan(), risks)

    def _trained_outside(self) -> bool:
        return (self._taped_rows or self._traced_rows) and not self._is_as_checked()

    def _carrying(self) -> Plan:
        """The plan in which the last fit's rows are modules like any other."""
        if self._trained_outside():
            raise UnsupportedModelError(
                "This meta-GP was trained on rows by another optimiser, and their evidence would "
                "be lost. Call fit(data) or freeze(data) to keep it, or fit() to drop it."
            )
        return replace(self._present_plan(), new=0)

    def _over(self, plan: Plan, gp: Blueprint, sums: Gradients | None = None) -> "MetaGP":
        """A copy for another plan, with the `Z*` and the noise of `gp`, and the best `q`."""
        if plan.spreads is None:
            sums = sums or evidence_sums(plan.evidence, plan, gp)
        kernel, mean, likelihood, inducing = gpflow.utilities.deepcopy(self._parts()[:4])
        if inducing_points(gp).tobytes() != self._inducing_bytes():
            inducing = inducing_for(kernel, inducing_points_at(inducing_points(gp)))
        likelihood = with_defaults(
            likelihood, plan.outputs, _sketches(gp, plan.outputs, plan.noise)
        )
        parts = kernel, mean, likelihood, inducing, *q_parameters(best_posterior(plan, gp, sums))
        notes = replace(self._notes, columns=plan.evidence.columns)
        meta = self._from_parts(parts, notes, True, self.num_data)
        meta._take_plan(plan, sums)
        return meta

    def record(self) -> dict[str, Any]:
        outside = {"trained_outside": self._trained_outside()}
        return super().record() | self._present_plan().record() | outside

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Any:
        meta = super().from_record(record)
        notes = meta._notes
        plan = Plan.from_record(record, notes.columns, meta.outputs, notes.jitter)
        meta._take_plan(meta._on_own_scales(plan))
        if record["trained_outside"]:
            meta._taped_rows, meta._notes = True, replace(meta._notes, checked="")
        return meta

    def _facts(self) -> dict[str, Any]:
        plan = self._plan
        rows, new = (sum(m.num_data or 0 for m in own) for own in (plan.modules, plan.new_modules))
        facts = {"modules": len(plan.modules), "rows": rows} | ({"new_rows": new} if new else {})
        return facts | super()._facts() | {"deviations": plan.spreads is not None}


def _sketches(gp: Blueprint, outputs: Sequence[str], names: Collection[str]) -> dict[str, Any]:
    """The likelihoods of some outputs."""
    each = zip(outputs, structure_of(gp).outputs)
    return {name: gp.sketch(output.node) for name, output in each if name in names}


@read_model.register
def _(model: MetaGP, with_data: bool) -> Trained:
    plan = model._plan.without_new() if with_data else model._carrying()
    return Trained(model.snapshot(), model.outputs, evidence=plan.evidence)
