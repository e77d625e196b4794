"""The part of a meta-GP that keeps its GPflow variables and its plan in step."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import gpflow
import numpy as np
import tensorflow as tf
from tensorflow.autograph.experimental import do_not_convert
from tensorflow.python.eager.record import could_possibly_record

from ..blueprint import Blueprint
from ..conditional import Conditional, DeviatingConditional
from ..deviations.bound import panels_of
from ..deviations.graph import DeviatingSites
from ..engine.prior import Posterior
from ..engine.structure import inducing_inputs, inducing_points, structure_of
from ..engine.traced import Gradients
from ..errors import UnsupportedModelError
from ..modules.risks import Risk, RiskKind
from ..training.meta_plan import Plan, best_posterior, evidence_sums
from .base import inducing_for
from .building import assign_alike, inducing_points_at, q_parameters, with_defaults
from .checkpoint import Learned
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


class PlannedSVGP(ModularSVGP):
    """All of `MetaGP` that reads or replaces its plan: its bound, its risks and its files."""

    _KIND = "meta"
    likelihood: gpflow.likelihoods.Likelihood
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
            return panels_of(
                self._plan.among(self._sites.deviations, gp, own), 1
            ), plan.evidence.constant()

        with tf.init_scope():
            blocks, constant = self._cache.get("blocks", lambda: self._sites, make)
        if isinstance(conditional, DeviatingConditional):
            return constant + sum(conditional.site_term(b.function, b.stack) for b in blocks)
        return constant + sum(site_term(conditional, self.mean_function, b) for b in blocks)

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

    def _over(self, plan: Plan, gp: Blueprint, sums: Gradients | None = None) -> Self:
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


def _sketches(gp: Blueprint, outputs: Sequence[str], names: Collection[str]) -> dict[str, Any]:
    """The likelihoods of some outputs."""
    each = zip(outputs, structure_of(gp).outputs)
    return {name: gp.sketch(output.node) for name, output in each if name in names}
