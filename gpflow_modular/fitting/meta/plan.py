"""A meta-GP's plan, and the posterior and the noise that follow from it."""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from gpflow.likelihoods import Likelihood

from ... import policy
from ...aliases import Array
from ...blueprints.tree import Slot
from ...core.bound import statistics
from ...core.posterior import Posterior
from ...core.prior import Prior
from ...core.projection import project
from ...core.spec import Spec
from ...core.statistics import Statistics
from ...data.columns import Columns
from ...deviations.bound import panels_of, solve_deviating
from ...deviations.model import Deviations
from ...deviations.witness import Witness
from ...errors import NumericalError
from ...evidence.evidence import Evidence
from ...evidence.module import FrozenModule
from ...files import schema
from ...files.records import copied
from ...likelihoods import HeterogeneousLikelihood
from ...likelihoods.family import function_count
from ...likelihoods.heterogeneous import output_likelihoods
from ...privacy.risks import Risk
from .defaults import joined
from .levels import judged
from .noise import default_likelihood, patches_in
from .survey import Survey, survey


@dataclass(frozen=True)
class Plan:
    """A meta-GP's evidence and outputs, and which of its parts are the package's to choose."""

    evidence: Evidence
    outputs: tuple[str, ...]
    jitter: float
    # Whether the package made these, and so may size, replace and put weak priors on them.
    default_kernel: bool
    default_mean: bool
    default_inducing: bool
    num_inducing: int | None
    # The outputs whose likelihood comes from the modules.
    default_noise: tuple[str, ...]
    # Whether `fit` may learn deviations, and the `Spread` of each function if it has kept them.
    may_deviate: bool = True
    spreads: Array | None = None
    # Once its sites have been weighed: the outputs whose sites count by their rows.
    by_rows: tuple[str, ...] | None = None
    # How many of the last modules hold the rows of the last `fit`.
    new_count: int = 0
    fitted: bool = False
    # Whether given inducing points were trained with evidence that failed the guard and is gone.
    tainted: bool = False

    @property
    def modules(self) -> tuple[FrozenModule, ...]:
        return self.evidence.modules[: len(self.evidence.modules) - self.new_count]

    @property
    def new_modules(self) -> tuple[FrozenModule, ...]:
        return self.evidence.modules[len(self.modules) :]

    def without_new(self) -> "Plan":
        return (
            replace(self, evidence=self.evidence.only(self.modules), new_count=0)
            if self.new_count
            else self
        )

    def with_new(self, modules: Sequence[FrozenModule]) -> "Plan":
        """With these modules for the rows of a `fit`, in place of any earlier ones."""
        plan = self.without_new()
        return replace(plan, evidence=plan.evidence.plus(modules), new_count=len(modules))

    def weighed(self, by_rows: Collection[str], start: Evidence | None = None) -> "Plan":
        """:param start: the first modules, if only those after them are to be judged."""
        levels = {}
        for name in self.evidence.members:
            kept = [witness.level for witness in start.witnesses(name)] if start else []
            levels[name] = (
                kept
                + judged(self.evidence.witnesses(name), name in by_rows, self.spreads is not None)[
                    len(kept) :
                ]
            )
        return replace(self, evidence=self.evidence.weighed(levels), by_rows=tuple(by_rows))

    def witnesses(self, gp: Spec) -> list[list[Witness]]:
        return witnesses_by_function(self.evidence, self.outputs, gp.structure.likelihoods)

    def deviations(self, gp: Spec) -> tuple[Deviations, ...]:
        if self.spreads is None:
            return ()
        return tuple(Deviations.of(*pair) for pair in zip(self.spreads, self.witnesses(gp)))

    def among(
        self, deviations: Sequence[Deviations], gp: Spec, kept: Container[Witness]
    ) -> tuple[Deviations, ...]:
        """This plan's `deviations`, or a copy of them, for rows from some of its witnesses."""
        pairs = zip(deviations, self.witnesses(gp))
        return tuple(whole.among([w in kept for w in witnesses]) for whole, witnesses in pairs)

    def survey(self, gp: Spec) -> Survey:
        return survey(self.witnesses(gp), self.evidence)

    def risks(self) -> list[Risk]:
        of_modules = [risk.within(f"module {m.name!r}") for m in self.modules for risk in m.risks]
        of_rows = [risk.within("the new rows") for m in self.new_modules for risk in m.risks]
        return of_modules + of_rows

    def record(self) -> schema.PlanRecord:
        modules = tuple(module.record() for module in self.evidence.modules)
        return copied(
            schema.PlanRecord, self, modules=modules, levels=tuple(self.evidence.levels())
        )

    @classmethod
    def from_record(
        cls, record: schema.PlanRecord, columns: Columns, outputs: tuple[str, ...], jitter: float
    ) -> "Plan":
        if record.new_count >= len(record.modules):
            raise ValueError("its new rows do not fit its modules")
        modules = list(map(FrozenModule.from_record, record.modules))
        evidence = Evidence.restored(modules, columns, record.levels)
        return copied(cls, record, evidence=evidence, outputs=outputs, jitter=jitter)


def witnesses_by_function(
    evidence: Evidence, outputs: Sequence[str], likelihoods: Sequence[Likelihood]
) -> list[list[Witness]]:
    """Those of each function."""
    return [
        evidence.witnesses(name, offset)
        for name, likelihood in zip(outputs, likelihoods)
        for offset in range(function_count(likelihood))
    ]


def evidence_sums(evidence: Evidence, plan: Plan, gp: Spec) -> Statistics:
    prior = Prior.of(gp, plan.jitter)
    return statistics(project(prior, evidence.blocks(prior.structure, plan.outputs, prior.size)[0]))


def best_posterior(plan: Plan, gp: Spec, sums: Statistics | None = None) -> Posterior:
    """:param sums: the `evidence_sums` of a plan without deviations, if they are at hand."""
    if plan.spreads is not None:
        return deviating_posterior(plan, gp)[0]
    sums = sums or evidence_sums(plan.evidence, plan, gp)
    return _finite(sums.closed_form(Prior.of(gp, plan.jitter))[0])


def deviating_posterior(plan: Plan, gp: Spec) -> tuple[Posterior, float]:
    """The best `q`, and the bound there without the sites' `c`."""
    panels = panels_of(plan.deviations(gp), len(gp.Z))
    solved = solve_deviating(Prior.of(gp, plan.jitter), panels, plan.spreads)
    return _finite(solved.q), solved.value


def _finite(q: Posterior) -> Posterior:
    if not q.is_finite().all():
        raise NumericalError(
            "The posterior is not finite: check that the kernel suits the modules' units."
        )
    return q


def with_default_noise(plan: Plan, gp: Spec, addition: Evidence | None = None) -> Spec:
    """With the default likelihoods that the plan's evidence gives.

    Once fitted they keep their form if they can, so that compiled functions follow.

    :param addition: the plan's last modules, if they are all that has changed.
    """
    structure, deviating, parts = gp.structure, plan.spreads is not None, {}
    for name, output in zip(plan.outputs, structure.outputs):
        earlier = patches_in(output.likelihood, gp.values) if addition and not deviating else None
        members = (addition if addition and earlier else plan.evidence).members.get(name)
        if name in plan.default_noise and members:
            one_number = isinstance(getattr(output.likelihood, "variance", None), Slot)
            alike = 1e-12 if plan.by_rows is None else policy.ALIKE_NOISE if one_number else -1
            parts[name] = default_likelihood(
                members, not structure.has_white, earlier, deviating=deviating, alike=alike
            )
    return with_likelihoods(gp, plan.outputs, parts)


def with_likelihoods(gp: Spec, outputs: Sequence[str], parts: Mapping[str, Likelihood]) -> Spec:
    """With these sketches for the likelihoods of some of its outputs."""
    if not parts:
        return gp
    kernel, mean, likelihood, inducing = gp.sketch(gp.tree)
    by_name = dict(zip(outputs, output_likelihoods(likelihood, len(outputs)))) | dict(parts)
    if isinstance(likelihood, HeterogeneousLikelihood):
        likelihood.likelihoods = list(by_name.values())
    else:
        likelihood = joined(by_name)
    return Spec.of(kernel, mean, likelihood, inducing)
