"""The part of a meta-GP that keeps its GPflow variables and its plan in step."""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import tensorflow as tf
from gpflow.functions import Function
from gpflow.kernels import Kernel
from gpflow.likelihoods import Likelihood
from tensorflow.autograph.experimental import do_not_convert

from ..aliases import Data
from ..blueprints.internals import PartlySaved, is_taped
from ..core.posterior import Posterior
from ..core.spec import Spec
from ..core.statistics import Statistics
from ..deviations.bound import panels_of
from ..deviations.formulas import expected_log_site
from ..deviations.graph import DeviatingSites
from ..errors import UnsupportedModelError
from ..files import schema
from ..fitting.meta.plan import Plan, best_posterior, evidence_sums
from ..prediction.graph import Graph
from ..privacy.risks import Risk, RiskKind
from .bridge import (
    assign_alike,
    inducing_for,
    inducing_points_at,
    likelihood_sketches,
    q_parameters,
    retire,
    with_defaults,
)
from .checkpoint import Learned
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

    kernel: Kernel
    mean: Function
    likelihood: Likelihood
    inducing: bytes
    noise: list[bytes]


class PlannedSVGP(PartlySaved, ModularSVGP):
    """All of `MetaGP` that reads or replaces its plan: its bound, its risks and its files."""

    likelihood: Likelihood
    # A graph that holds rows can train on them at any later time.
    _traced_rows = False
    # Whether any graph holds the sites as they are weighed now.
    _traced_sites = False
    # How often `fit` has changed what a graph would hold as constants.
    _form = 0

    def disclosure_risks(self) -> tuple[Risk, ...]:
        outside = [_TRAINED_OUTSIDE] if self._trained_outside() else []
        return (*self._plan.risks(), *[_TAINTED] * self._plan.tainted, *outside)

    @do_not_convert
    def elbo(self, data: Data | None = None) -> tf.Tensor:
        """`Σ_k E_q[log t_k] + Σ_n E_q[log p(y_n | f_n)] − KL[q ‖ p]`; `n` runs over `data`."""
        graph = self._in_tensorflow()[0]
        bound = self._module_term(graph) - self.prior_kl()
        self._traced_sites |= not tf.executing_eagerly()
        if data is None:
            # Noise that only rows inform has a gradient of 0. GPflow's optimisers refuse None.
            idle = *self.likelihood.trainable_variables, *self.kernel.trainable_variables
            return bound + 0.0 * sum(map(tf.reduce_sum, idle))
        self._taped_rows |= is_taped()
        self._traced_rows |= not tf.executing_eagerly()
        return bound + self._row_term(graph, data)

    def maximum_log_likelihood_objective(self, data: Data | None = None) -> tf.Tensor:
        return self.elbo(data)

    @do_not_convert
    def training_loss(self, data: Data | None = None) -> tf.Tensor:
        return super().training_loss(data)

    def training_loss_closure(
        self, data: Data | tf.data.Iterator | None = None, *, compile: bool = True
    ) -> Callable[[], tf.Tensor]:
        closure = super().training_loss_closure(data, compile=False)
        if not compile:
            return closure
        compiled = tf.function(lambda form: closure(), autograph=False)
        return lambda: compiled(self._form)  # traced again if `fit` has changed the form

    def _left_out(self, of_checkpoint: bool) -> Container[str]:
        return () if of_checkpoint else ("_learned",)  # a SavedModel's graphs hold all that already

    def _take_fit(self, plan: Plan, gp: Spec, q: Posterior) -> None:
        """Assign what can be. If a graph would miss the rest, retire the `q` that it holds."""
        reformed = self._take_noise(gp, plan.default_noise)
        if resized := q.mean.shape[2] != self.q_mu.shape[0]:
            self.inducing_variable = inducing_for(self.kernel, inducing_points_at(gp.Z))
        deviating = plan.spreads is not None or self._plan.spreads is not None
        reweighed = self._traced_sites and plan.evidence.is_weighed()
        if reformed or resized or deviating or reweighed:
            retired, (self.q_mu, self.q_sqrt) = self.q_mu, q_parameters(q)
            retire(retired)
            self._form, self._traced_sites = self._form + 1, False
        self._adopt(gp, q)

    def _take_noise(self, gp: Spec, names: Collection[str]) -> bool:
        """Give these outputs the likelihoods of `gp`. Returns whether any changed its form."""
        others = assign_alike(
            self.likelihood, self.outputs, likelihood_sketches(gp, self.outputs, names)
        )
        self.likelihood = with_defaults(self.likelihood, self.outputs, others)
        return bool(others)

    def _take_plan(self, plan: Plan, sums: Statistics | None = None) -> None:
        """Record that the parameters are now the solution of `plan`."""
        self._plan, self._taped_rows = plan, False
        deviations = () if plan.spreads is None else plan.deviations(self._parts().spec())
        self._sites = DeviatingSites(deviations)
        self._learned = vars(self).get("_learned") or Learned(self)
        objects = self.kernel, self.mean_function, self.likelihood
        self._made = _Made(*objects, self._parts().inducing_bytes(), self._noise_bytes(plan))
        self._note_checked(())
        if sums is not None:
            self._sums(lambda: sums)

    def _present_plan(self) -> Plan:
        """The plan, without its claim to any default that the user has since replaced or set."""
        plan, made = self._plan, self._made
        noise = self.likelihood is made.likelihood and self._noise_bytes(plan) == made.noise
        return replace(
            self._on_own_scales(plan),
            default_kernel=plan.default_kernel and self.kernel is made.kernel,
            default_mean=plan.default_mean and self.mean_function is made.mean,
            default_inducing=plan.default_inducing
            and self._parts().inducing_bytes() == made.inducing,
            default_noise=plan.default_noise if noise else (),
        )

    def _on_own_scales(self, plan: Plan) -> Plan:
        likelihoods = dict(zip(plan.outputs, self._schema()[2]))
        return replace(plan, evidence=plan.evidence.on_scales_of(likelihoods))

    def _noise_bytes(self, plan: Plan) -> list[bytes]:
        defaults = [
            part
            for name, part in zip(plan.outputs, self._schema()[2])
            if name in plan.default_noise
        ]
        trainable = bytes([any(part.trainable_variables for part in defaults)])
        return [trainable, *(mark for mark in fingerprint(defaults) if isinstance(mark, bytes))]

    def _sums(self, make: Callable[[], Statistics]) -> Statistics:
        """The sites' part of the closed form, which holds while the prior and the plan do."""

        def sources() -> tuple[object, ...]:
            return self.kernel, self.mean_function, self.inducing_variable, self._plan.evidence

        return self._cache.get("sums", sources, make)

    def _module_term(self, graph: Graph) -> tf.Tensor:
        def make() -> tuple[list[Any], float]:
            # Statistics keep every block alive, so here few large ones beat many small ones.
            plan, gp = self._plan.without_new(), self._parts().spec()
            if plan.spreads is None:
                return plan.evidence.blocks(gp.structure, self.outputs, 1)
            kept = {witness for witnesses in plan.witnesses(gp) for witness in witnesses}
            return panels_of(
                self._plan.among(self._sites.deviations, gp, kept), 1
            ), plan.evidence.constant()

        with tf.init_scope():
            blocks, constant = self._cache.get("blocks", lambda: self._sites, make)
        functions = graph.conditional.functions
        if deviations := self._sites.deviations:
            terms = (
                expected_log_site(functions[b.function], deviations[b.function].spread, b.stack)
                for b in blocks
            )
        else:
            terms = (functions[b.function].expected_log_site(b.site[0]) for b in blocks)
        return constant + sum(terms)

    def _trained_outside(self) -> bool:
        return (self._taped_rows or self._traced_rows) and not self._is_as_checked()

    def _carrying(self) -> Plan:
        """The plan in which the last fit's rows are modules like any other."""
        if self._trained_outside():
            raise UnsupportedModelError(
                "This meta-GP was trained on rows by another optimiser, and their evidence would "
                "be lost. Call fit(data) or freeze(data) to keep it, or fit() to drop it."
            )
        return replace(self._present_plan(), new_count=0)

    def _over(self, plan: Plan, gp: Spec, sums: Statistics | None = None) -> Self:
        """A copy for another plan, with the `Z*` and the noise of `gp`, and the best `q`."""
        if plan.spreads is None:
            sums = sums or evidence_sums(plan.evidence, plan, gp)
        parts = self._parts().copy_at(gp.Z, best_posterior(plan, gp, sums))
        sketches = likelihood_sketches(gp, plan.outputs, plan.default_noise)
        parts = parts._replace(likelihood=with_defaults(parts.likelihood, plan.outputs, sketches))
        notes = replace(self._notes, columns=plan.evidence.columns)
        meta = self._from_parts(parts, notes, True, self.num_data)
        meta._take_plan(plan, sums)
        return meta

    def record(self) -> schema.Record:
        model = cast(schema.ModelRecord, super().record())
        return schema.MetaRecord(model, self._present_plan().record(), self._trained_outside())

    @classmethod
    def from_record(cls, record: schema.Record) -> Self:
        assert isinstance(record, schema.MetaRecord)
        meta = super().from_record(record.model)
        notes = meta._notes
        plan = Plan.from_record(record.plan, notes.columns, meta.outputs, notes.jitter)
        meta._take_plan(meta._on_own_scales(plan))
        if record.trained_outside:
            meta._taped_rows, meta._notes = True, replace(meta._notes, checked="")
        return meta
