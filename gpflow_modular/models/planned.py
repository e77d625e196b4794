"""The part of a meta-GP that keeps its GPflow variables and its plan in step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, cast

import gpflow
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from gpflow.functions import Function
from gpflow.kernels import Kernel
from gpflow.likelihoods import Likelihood
from tensorflow.autograph.experimental import do_not_convert

from ..aliases import Array, Data
from ..blueprints.internals import is_taped
from ..blueprints.variables import Resizable
from ..core.blocks import block_length
from ..core.spec import Spec
from ..core.statistics import Statistics
from ..deviations.formulas import expected_log_site
from ..deviations.graph import SiteTensors
from ..deviations.stack import Stack
from ..errors import UnsupportedModelError
from ..files import schema
from ..fitting.meta.mixed import default_priors
from ..fitting.meta.plan import Plan, best_posterior, evidence_sums
from ..likelihoods.family import function_count
from ..prediction.graph import Graph
from ..privacy.risks import Risk, RiskKind
from .base import Notes
from .bridge import (
    Parts,
    inducing_for,
    inducing_points_at,
    likelihood_sketches,
    q_parameters,
    with_defaults,
)
from .checkpoint import SameSites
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


class PlannedSVGP(ModularSVGP):
    """All of `MetaGP` that reads or replaces its plan: its bound, its risks and its files."""

    likelihood: Likelihood
    # A graph that holds rows can train on them at any later time.
    _traced_rows = False

    def disclosure_risks(self) -> tuple[Risk, ...]:
        outside = [_TRAINED_OUTSIDE] if self._trained_outside() else []
        return (*self._plan.risks(), *[_TAINTED] * self._plan.tainted, *outside)

    @do_not_convert
    def elbo(self, data: Data | None = None) -> tf.Tensor:
        """`Σ_k E_q[log t_k] + Σ_n E_q[log p(y_n | f_n)] − KL[q ‖ p]`; `n` runs over `data`."""
        graph = self._in_tensorflow()[0]
        bound = self._module_term(graph) - self.prior_kl()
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
        return super().training_loss_closure(data, compile=compile)

    @do_not_convert
    def log_prior_density(self) -> tf.Tensor:
        """That of the priors that you set, and in the mixed model of the default ones."""
        if not self.deviations:
            return super().log_prior_density()
        sources: list[gpflow.Parameter] = []
        with tf.init_scope():
            plan, gp = self._present_plan(), self._parts().spec(sources)

        def make() -> dict[int, tuple[Array, Array]]:
            now = replace(plan, evidence=self._plan.evidence, new_count=self._plan.new_count)
            return default_priors(now, gp.with_Z(self._parts().spec().Z))

        key = gp.tree, plan.default_kernel, plan.default_mean
        total = super().log_prior_density()
        for slot, (centre, width) in self._sites.tensors(key, make).items():
            value, positive = (
                sources[slot],
                not isinstance(sources[slot].bijector, tfp.bijectors.Identity),
            )
            score = (tf.math.log(value / centre) if positive else value - centre) / width
            total -= 0.5 * tf.reduce_sum(score**2)
        return total

    def _trackable_children(self, save_type: str = "checkpoint", **options: object) -> object:
        children = super()._trackable_children(save_type, **options)
        if save_type != "checkpoint":  # a SavedModel's graphs hold their own sites
            children.pop("_same_sites", None)
        return children

    def __setstate__(self, state: dict[str, object]) -> None:
        """A copy of a variable has a fixed size, so those that `fit` may resize are made anew."""
        vars(self).update(state)
        self.q_mu, self.q_sqrt = self._parts().live(isinstance(self.q_mu, Resizable))[4:6]

    def _start(
        self,
        parts: Parts,
        notes: Notes,
        num_data: int | None,
        plan: Plan,
        sums: Statistics | None = None,
    ) -> None:
        """Become the meta-GP that has these parts as the solution of `plan`."""
        self._take_parts(parts.live(plan.is_resizable), notes, True, num_data)
        self._sites = SiteTensors((), live=True)
        self._take_plan(plan, sums)

    def _take_plan(self, plan: Plan, sums: Statistics | None = None) -> None:
        """Record that the parameters are now the solution of `plan`."""
        self._plan, self._taped_rows = plan, False
        objects = self.kernel, self.mean_function, self.likelihood
        self._made = _Made(*objects, self._parts().inducing_bytes(), self._noise_bytes(plan))
        self._sites.assign(plan.deviations if self.deviations else ())
        self._same_sites = SameSites(m.identity for m in plan.evidence.modules if self.deviations)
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
        """`Σ_k E_q[log t_k]` over the modules, which leaves out the rows of the last fit."""
        functions = graph.conditional.functions
        if self.deviations:
            by_function, constant = self._sites.tensors("modules", self._module_stacks)
            pairs = zip(functions, by_function)
            return constant + sum(expected_log_site(f, one) for f, own in pairs for one in own)
        with tf.init_scope():
            evidence, gp = self._plan.without_new().evidence, self._parts().spec()
            # Gradients keep every block alive, so here few large ones beat many small ones.
            blocks, constant = evidence.blocks(gp.structure, self.outputs, 1)
        return constant + sum(functions[b.function].expected_log_site(b.site[0]) for b in blocks)

    def _module_stacks(self) -> tuple[list[list[Stack]], Array]:
        """Each function's sites of the modules, and the sum of their `c`."""
        plan, stacks = self._plan.without_new(), []
        constant = plan.evidence.constant()
        for sites, own in zip(self._sites.deviations, plan.witnesses):
            stacks.append([stack for _, stack in sites.stacks(block_length(4), range(len(own)))])
            constant += sum(witness.gain_in_constant for witness in sites.known[: len(own)])
        return stacks, np.array(constant)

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
        """A copy for another plan, with the values and the noise of `gp`, and the best `q`."""
        if not self.deviations:
            sums = sums or evidence_sums(plan.evidence, plan, gp)
        kernel, mean, likelihood, inducing, _, _, deviations = self._parts()
        copies = gpflow.utilities.deepcopy((kernel, mean, likelihood, inducing, deviations))
        kernel, mean, likelihood, inducing, deviations = copies
        if gp.Z.tobytes() != self._parts().inducing_bytes():
            inducing = inducing_for(kernel, inducing_points_at(gp.Z))
        sketches = likelihood_sketches(gp, plan.outputs, plan.default_noise)
        likelihood = with_defaults(likelihood, plan.outputs, sketches)
        q = best_posterior(plan, gp, sums)
        parts = Parts(kernel, mean, likelihood, inducing, *q_parameters(q), deviations)
        parts.assign(gp, q)
        meta, notes = (
            object.__new__(type(self)),
            replace(self._notes, columns=plan.evidence.columns),
        )
        meta._start(parts, notes, self.num_data, plan, sums)
        return meta

    def record(self) -> schema.Record:
        model = cast(schema.ModelRecord, super().record())
        return schema.MetaRecord(model, self._present_plan().record(), self._trained_outside())

    @classmethod
    def from_record(cls, record: schema.Record) -> Self:
        assert isinstance(record, schema.MetaRecord)
        meta = super().from_record(record.model)
        notes, counts = meta._notes, tuple(map(function_count, meta._schema()[2]))
        others = {"outputs": meta.outputs, "function_counts": counts, "jitter": notes.jitter}
        plan = meta._on_own_scales(Plan.from_record(record.plan, notes.columns, **others))
        meta._start(meta._parts(), notes, meta.num_data, plan)
        if record.trained_outside:
            meta._taped_rows, meta._notes = True, replace(meta._notes, checked="")
        return meta
