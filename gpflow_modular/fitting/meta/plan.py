"""A meta-GP's plan, and the posterior and the noise that follow from it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from gpflow.likelihoods import Likelihood

from ...core.bound import statistics
from ...core.posterior import Posterior
from ...core.prior import Prior
from ...core.projection import project
from ...core.spec import Spec
from ...core.statistics import Statistics
from ...data.columns import Columns
from ...deviations.bound import panels_of, solve_mixed
from ...deviations.model import Deviations
from ...deviations.witness import Witness
from ...errors import NumericalError
from ...evidence.evidence import Evidence
from ...evidence.module import FrozenModule
from ...files import schema
from ...files.records import copied
from ...likelihoods import HeterogeneousLikelihood
from ...likelihoods.heterogeneous import output_likelihoods
from ...privacy.risks import Risk
from .defaults import joined
from .noise import default_likelihood, patches_in
from .survey import Survey, survey
from .weighing import weighed

Made = TypeVar("Made")


@dataclass(frozen=True)
class Plan:
    """A meta-GP's evidence and outputs, and which of its parts are the package's to choose."""

    evidence: Evidence
    outputs: tuple[str, ...]
    # How many functions each output has.
    function_counts: tuple[int, ...]
    jitter: float
    # Whether the package made these, and so may size, replace and put weak priors on them.
    default_kernel: bool
    default_mean: bool
    default_inducing: bool
    num_inducing: int | None
    # The outputs whose likelihood comes from the modules.
    default_noise: tuple[str, ...]
    # Whether the mixed model was asked for, and not the paper's.
    may_deviate: bool = True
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

    @cached_property
    def witnesses(self) -> list[list[Witness]]:
        """Those of each function."""
        pairs = zip(self.outputs, self.function_counts)
        return [self.evidence.witnesses(name, j) for name, count in pairs for j in range(count)]

    @property
    def survey(self) -> Survey:
        return self._derived(lambda: survey(self.witnesses, self.evidence), "survey")

    @property
    def deviations(self) -> tuple[Deviations, ...]:
        """Each function's sites, as the mixed model weighs them."""

        def make() -> tuple[Deviations, ...]:
            new, inputs = {module.name for module in self.new_modules}, self.evidence.columns.width
            # Rows are taken to come from the site of the last fit's rows, which comes last.
            return tuple(
                Deviations.of(
                    weighed(own), inputs, len(own) - 1 if own and own[-1].name in new else -1
                )
                for own in self.witnesses
            )

        return self._derived(make, "deviations", self.new_count)

    @property
    def constant(self) -> float:
        """The sum of the sites' `c` in the mixed model."""
        return self.evidence.constant() + sum(own.gain_in_constant for own in self.deviations)

    @property
    def is_mixed(self) -> bool:
        """Whether it calls for the mixed model."""
        return self.may_deviate and not is_split_by_class(self.evidence)

    @property
    def is_resizable(self) -> bool:
        """Whether a fit may change the number of inducing points."""
        return self.default_inducing and not self.num_inducing

    def places_inducing(self, gp: Spec) -> bool:
        """Whether `Z*` is the package's to choose."""
        return self.default_inducing and gp.structure.learns_inducing

    def _derived(self, make: Callable[[], Made], *key: Hashable) -> Made:
        return self.evidence.derived((*key, self.outputs, self.function_counts), make)

    def modules_of_site(self, name: str) -> list[str]:
        """The names of a site's modules. Rows of several outputs make a module of each."""
        names = name, *(f"{name}: {output}" for output in self.outputs)
        return [name for name in names if self.evidence.has(name)]

    def with_taint(self, gp: Spec) -> "Plan":
        """For when evidence that failed the guard has gone. Given points may be on its rows."""
        moved = self.fitted and not self.default_inducing and gp.structure.learns_inducing
        return replace(self, tainted=self.tainted or moved)

    def risks(self) -> list[Risk]:
        of_modules = [risk.within(f"module {m.name!r}") for m in self.modules for risk in m.risks]
        of_rows = [risk.within("the new rows") for m in self.new_modules for risk in m.risks]
        return of_modules + of_rows

    def record(self) -> schema.PlanRecord:
        modules = tuple(module.record() for module in self.evidence.modules)
        return copied(schema.PlanRecord, self, modules=modules)

    @classmethod
    def from_record(cls, record: schema.PlanRecord, columns: Columns, **others: object) -> "Plan":
        if record.new_count >= len(record.modules):
            raise ValueError("its new rows do not fit its modules")
        modules = list(map(FrozenModule.from_record, record.modules))
        return copied(cls, record, evidence=Evidence(modules, columns), **others)


def is_split_by_class(evidence: Evidence) -> bool:
    """Whether most rows are in sites that hold one class each, and not all the same one.

    Such sites differ by how they were formed, and only their contrast shows the function. A random
    intercept would explain that away, so they get the paper's model.
    """
    for name, members in evidence.members.items():
        witnesses = evidence.witnesses(name) if members[0].output.family.classes else []
        flat = [witness for witness in witnesses if witness.flat]
        sides = {bool(witness.site.y @ witness.site.R.sum(1) > 0) for witness in flat}
        if len(sides) > 1 and 2 * sum(w.rows for w in flat) > sum(w.rows for w in witnesses):
            return True
    return False


def evidence_sums(evidence: Evidence, plan: Plan, gp: Spec) -> Statistics:
    prior = Prior.of(gp, plan.jitter)
    return statistics(project(prior, evidence.blocks(prior.structure, plan.outputs, prior.size)[0]))


def best_posterior(plan: Plan, gp: Spec, sums: Statistics | None = None) -> Posterior:
    """:param sums: the `evidence_sums` of the paper's model, if they are at hand."""
    if gp.structure.deviations:
        return mixed_posterior(plan, gp)[0]
    sums = sums or evidence_sums(plan.evidence, plan, gp)
    return _finite(sums.closed_form(Prior.of(gp, plan.jitter))[0])


def mixed_posterior(plan: Plan, gp: Spec) -> tuple[Posterior, float]:
    """The best `q`, and the bound there without the sites' `c`."""
    solved = solve_mixed(Prior.of(gp, plan.jitter), panels_of(plan.deviations, len(gp.Z)))
    return _finite(solved.q), solved.value


def _finite(q: Posterior) -> Posterior:
    if not q.is_finite().all():
        raise NumericalError(
            "The posterior is not finite: check that the kernel suits the modules' units."
        )
    return q


def with_default_noise(
    plan: Plan, gp: Spec, addition: Evidence | None = None, keep_form: bool = False
) -> Spec:
    """With the default likelihoods that the plan's evidence gives.

    :param addition: the plan's last modules, if they are all that has changed.
    :param keep_form: whether a noise variance stays one number, or stays a function.
    """
    structure, parts = gp.structure, {}
    for name, output in zip(plan.outputs, structure.outputs):
        earlier = patches_in(output.likelihood, gp.values) if addition else None
        members = (addition if addition and earlier else plan.evidence).members.get(name)
        if name in plan.default_noise and members:
            sites = plan.deviations[output.functions.start] if structure.deviations else None
            single = output.noise.slot is not None if keep_form and output.noise else None
            parts[name] = default_likelihood(
                members, not structure.has_white, sites, earlier, single
            )
    return with_likelihoods(gp, plan.outputs, parts)


def with_likelihoods(gp: Spec, outputs: Sequence[str], parts: Mapping[str, Likelihood]) -> Spec:
    """With these sketches for the likelihoods of some of its outputs."""
    if not parts:
        return gp
    kernel, mean, likelihood, inducing, *deviations = gp.sketch(gp.tree)
    by_name = dict(zip(outputs, output_likelihoods(likelihood, len(outputs)))) | dict(parts)
    if isinstance(likelihood, HeterogeneousLikelihood):
        likelihood.likelihoods = list(by_name.values())
    else:
        likelihood = joined(by_name)
    return Spec.of(kernel, mean, likelihood, inducing, *deviations)
