"""A meta-GP's plan, and the posterior and the noise that follow from it."""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..blueprint import Blueprint, Slot
from ..deviations import bound
from ..deviations.model import Deviations
from ..deviations.witness import Witness
from ..engine.bound import closed_form, statistics
from ..engine.prior import Posterior, Prior
from ..engine.projection import project
from ..engine.structure import describe_gp, structure_of
from ..engine.traced import Gradients
from ..errors import NumericalError
from ..inputs import Array, Columns
from ..likelihoods import HeterogeneousLikelihood
from ..likelihoods.heterogeneous import function_count, output_likelihoods
from ..modules.evidence import Evidence
from ..modules.frozen import FrozenModule
from ..modules.risks import Risk
from .levels import judged
from .meta_defaults import joined
from .noise import default_likelihood, patches_in
from .survey import Survey, survey

# The share by which noise levels may differ and still be one number, at a cost of 0.001 nats a row.
_ALIKE = 0.1


@dataclass(frozen=True)
class Plan:
    """A meta-GP's evidence and outputs, and which of its parts are the package's to choose."""

    evidence: Evidence
    outputs: tuple[str, ...]
    jitter: float
    kernel: bool
    mean: bool
    inducing: bool
    num_inducing: int | None
    # The outputs whose likelihood comes from the modules.
    noise: tuple[str, ...]
    # Whether `fit` may learn deviations, and the `Spread` of each function if it has kept them.
    may_deviate: bool = True
    spreads: Array | None = None
    # Once its sites have been weighed: the outputs whose sites count by their rows.
    by_rows: tuple[str, ...] | None = None
    # How many of the last modules hold the rows of the last `fit`.
    new: int = 0
    fitted: bool = False
    # Whether given inducing points were trained with evidence that failed the guard and is gone.
    tainted: bool = False

    @property
    def modules(self) -> tuple[FrozenModule, ...]:
        return self.evidence.modules[: len(self.evidence.modules) - self.new]

    @property
    def new_modules(self) -> tuple[FrozenModule, ...]:
        return self.evidence.modules[len(self.modules) :]

    def without_new(self) -> "Plan":
        return replace(self, evidence=self.evidence.only(self.modules), new=0) if self.new else self

    def with_new(self, modules: Sequence[FrozenModule]) -> "Plan":
        """With these modules for the rows of a `fit`, in place of any earlier ones."""
        plan = self.without_new()
        return replace(plan, evidence=plan.evidence.plus(modules), new=len(modules))

    def weighed(self, by_rows: Collection[str], start: Evidence | None = None) -> "Plan":
        """:param start: the first modules, if only those after them are to be judged."""
        levels = {}
        for name in self.evidence.members:
            kept = [own.level for own in start.witnesses(name)] if start else []
            levels[name] = (
                kept
                + judged(self.evidence.witnesses(name), name in by_rows, self.spreads is not None)[
                    len(kept) :
                ]
            )
        return replace(self, evidence=self.evidence.weighed(levels), by_rows=tuple(by_rows))

    def witnesses(self, gp: Blueprint) -> list[list[Witness]]:
        return witnesses_by_function(self.evidence, self.outputs, structure_of(gp).likelihoods)

    def deviations(self, gp: Blueprint) -> tuple[Deviations, ...]:
        if self.spreads is None:
            return ()
        return tuple(Deviations.of(*own) for own in zip(self.spreads, self.witnesses(gp)))

    def among(
        self, deviations: Sequence[Deviations], gp: Blueprint, kept: Container[Witness]
    ) -> tuple[Deviations, ...]:
        """This plan's `deviations`, or a copy of them, for rows from some of its witnesses."""
        each = zip(deviations, self.witnesses(gp))
        return tuple(whole.among([w in kept for w in own]) for whole, own in each)

    def survey(self, gp: Blueprint) -> Survey:
        return survey(self.witnesses(gp), self.evidence.rows())

    def risks(self) -> list[Risk]:
        own = [risk.within(f"module {m.name!r}") for m in self.modules for risk in m.risks]
        return own + [risk.within("the new rows") for m in self.new_modules for risk in m.risks]

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _LEARNED} | {
            "modules": [module.record() for module in self.evidence.modules],
            "levels": self.evidence.levels(),
            "defaults": (self.kernel, self.mean, self.inducing, self.num_inducing, self.noise),
        }

    @classmethod
    def from_record(
        cls, record: dict[str, Any], columns: Columns, outputs: tuple[str, ...], jitter: float
    ) -> "Plan":
        modules = [FrozenModule.from_record(own) for own in record["modules"]]
        evidence = Evidence.restored(modules, columns, record["levels"])
        if not 0 <= record["new"] < len(modules):
            raise ValueError("its new rows do not fit its modules")
        learned = {name: record[name] for name in _LEARNED}
        return cls(evidence, outputs, jitter, *record["defaults"], **learned)


_LEARNED = "may_deviate", "spreads", "by_rows", "new", "fitted", "tainted"


def witnesses_by_function(
    evidence: Evidence, outputs: Sequence[str], likelihoods: Sequence[Any]
) -> list[list[Witness]]:
    """Those of each function."""
    return [
        evidence.witnesses(name, offset)
        for name, likelihood in zip(outputs, likelihoods)
        for offset in range(function_count(likelihood))
    ]


def evidence_sums(evidence: Evidence, plan: Plan, gp: Blueprint) -> Gradients:
    prior = Prior.of(gp, plan.jitter)
    return statistics(project(prior, evidence.blocks(prior.structure, plan.outputs, prior.size)[0]))


def best_posterior(plan: Plan, gp: Blueprint, sums: Gradients | None = None) -> Posterior:
    """:param sums: the `evidence_sums` of a plan without deviations, if they are at hand."""
    prior = Prior.of(gp, plan.jitter)
    if plan.spreads is None:
        q, _ = closed_form(prior, sums or evidence_sums(plan.evidence, plan, gp))
    else:
        q = bound.solve(prior, bound.panels_of(plan.deviations(gp), prior.size), plan.spreads).q
    if not q.is_finite().all():
        raise NumericalError(
            "The posterior is not finite: check that the kernel suits the modules' units."
        )
    return q


def with_default_noise(plan: Plan, gp: Blueprint, addition: Evidence | None = None) -> Blueprint:
    """With the default likelihoods that the plan's evidence gives.

    Once fitted they keep their form if they can, so that compiled functions follow.

    :param addition: the plan's last modules, if they are all that has changed.
    """
    structure, deviating, parts = structure_of(gp), plan.spreads is not None, {}
    for name, output in zip(plan.outputs, structure.outputs):
        earlier = patches_in(output.likelihood, gp.values) if addition and not deviating else None
        members = (addition if addition and earlier else plan.evidence).members.get(name)
        if name in plan.noise and members:
            one_number = isinstance(getattr(output.likelihood, "variance", None), Slot)
            alike = 1e-12 if plan.by_rows is None else _ALIKE if one_number else -1
            parts[name] = default_likelihood(
                members, not structure.has_white, earlier, deviating=deviating, alike=alike
            )
    return with_likelihoods(gp, plan.outputs, parts)


def with_likelihoods(gp: Blueprint, outputs: Sequence[str], parts: Mapping[str, Any]) -> Blueprint:
    """With these sketches for the likelihoods of some of its outputs."""
    if not parts:
        return gp
    kernel, mean, likelihood, inducing = gp.sketch(gp.tree)
    own = dict(zip(outputs, output_likelihoods(likelihood, len(outputs)))) | dict(parts)
    if isinstance(likelihood, HeterogeneousLikelihood):
        likelihood.likelihoods = list(own.values())
    else:
        likelihood = joined(own)
    return describe_gp(kernel, mean, likelihood, inducing)
