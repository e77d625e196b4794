"""Set a meta-GP up from its modules, on blueprints: without a GPflow variable."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gpflow import kernels

from ..blueprint import Blueprint, Slot, describe, free, holds
from ..deviations import bound
from ..deviations.model import Deviations
from ..deviations.witness import Witness
from ..engine.bound import closed_form, statistics, unexplained
from ..engine.covariance import Stationary
from ..engine.prior import Posterior, Prior
from ..engine.projection import project
from ..engine.structure import describe_gp, inducing_inputs, structure_of
from ..engine.traced import Gradients
from ..errors import ArgumentError, NumericalError, check_count
from ..inputs import Array, Columns
from ..likelihoods import HeterogeneousLikelihood
from ..likelihoods.heterogeneous import function_count, output_likelihoods
from ..modules.evidence import Evidence
from ..modules.frozen import FrozenModule
from ..modules.risks import Risk
from .levels import judged
from .meta_defaults import functions_of, joined, kernel_for, mean_for, outputs_and_likelihood
from .noise import default_likelihood, patches_in
from .options import check_parts, read_inducing
from .placement import cluster, cluster_by_task, pivots, standardise
from .single import batched
from .sizing import Created, sized
from .survey import Survey, survey
from .terms import index_columns

# The most inducing points that a default `Z*` grows to, for one latent and for all together.
MOST_INDUCING = 512
MOST_INDUCING_VALUES = 1536
# `Z*` is chosen for somewhat shorter lengthscales, so that it does not hold the search back.
_HEADROOM = 0.8
# Nats a row that `Z*` may miss of an added module, beyond a multiple of what it misses of the rest.
_MISSED_A_ROW = 0.01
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
                kept + judged(self.evidence.witnesses(name), name in by_rows)[len(kept) :]
            )
        return replace(self, evidence=self.evidence.weighed(levels), by_rows=tuple(by_rows))

    def witnesses(self, gp: Blueprint) -> list[list[Witness]]:
        return _witnesses(self.evidence, self.outputs, structure_of(gp).likelihoods)

    def deviations(self, gp: Blueprint) -> tuple[Deviations, ...]:
        if self.spreads is None:
            return ()
        return tuple(Deviations.of(*own) for own in zip(self.spreads, self.witnesses(gp)))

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


def _witnesses(
    evidence: Evidence, outputs: Sequence[str], likelihoods: Sequence[Any]
) -> list[list[Witness]]:
    """Those of each function."""
    return [
        evidence.witnesses(name, offset)
        for name, likelihood in zip(outputs, likelihoods)
        for offset in range(function_count(likelihood))
    ]


def set_up(
    evidence: Evidence,
    jitter: float,
    *,
    kernel: Any = None,
    likelihood: Any = None,
    mean_function: Any = None,
    num_inducing: int | None = None,
    inducing_variable: Any = None,
    num_latent_gps: int | None = None,
    deviations: bool = True,
    headroom: float = _HEADROOM,
) -> tuple[Plan, Blueprint, Any]:
    """A plan and a starting GP. Also the likelihood, with sketches for the parts not given."""
    likelihood = check_parts(kernel, mean_function, likelihood)
    check_count("num_latent_gps", num_latent_gps)
    if not isinstance(deviations, bool | np.bool_):
        raise ArgumentError(f"deviations must be True or False, not {deviations!r}.")
    Z, _ = read_inducing(inducing_variable, num_inducing, evidence.columns)
    white = holds(describe(kernel).tree, kernels.White)
    outputs, likelihood, noise = outputs_and_likelihood(evidence, likelihood, not white)
    parts = output_likelihoods(likelihood, len(outputs))
    evidence = evidence.on_scales_of(dict(zip(outputs, parts)))
    plan = Plan(
        evidence,
        outputs,
        jitter,
        kernel is None,
        mean_function is None,
        Z is None,
        num_inducing,
        noise,
        bool(deviations),
    )
    each = functions_of(evidence, outputs, parts)
    latents = kernel.num_latent_gps if isinstance(kernel, kernels.MultioutputKernel) else len(each)
    if kernel is not None and num_latent_gps not in (None, latents):
        raise ArgumentError(f"num_latent_gps is {num_latent_gps}, but the kernel has {latents}.")
    latents = num_latent_gps or latents

    found = survey(_witnesses(evidence, outputs, parts), evidence.rows())
    copies: list[int] = []
    mean_copied = False
    if kernel is None:
        kernel, copies = kernel_for(each, found.sizes, evidence.columns.count, latents)
    if mean_function is None:
        mean_function, mean_copied = mean_for(each)
    given = hasattr(inducing_variable, "num_inducing")
    inducing = (
        inducing_inputs(inducing_variable, latents)
        if given
        else [free(found.points[:8] if Z is None else Z)] * latents
    )
    gp = describe_gp(kernel, mean_function, likelihood, inducing)

    structure = structure_of(gp)
    values = sized(
        structure, batched(gp), found.sizes, Created(plan.kernel, plan.mean and not mean_copied)
    )
    kept = {
        slot
        for q in copies
        if isinstance(c := structure.covariances[q], Stationary)
        for slot in (c.variance, c.lengthscales)
    }
    gp = gp.with_values({slot: value[0] for slot, value in enumerate(values) if slot not in kept})
    return plan, place(plan, gp, found, headroom) if plan.inducing else gp, likelihood


def most_inducing(latents: int) -> int:
    return min(MOST_INDUCING, max(MOST_INDUCING_VALUES // latents, 32))


def place(
    plan: Plan, gp: Blueprint, found: Survey, headroom: float = _HEADROOM, share: float = 1.0
) -> Blueprint:
    """`gp` with a default `Z*`: as many points as were asked for, or as the evidence needs.

    :param share: of the usual cap on its size.
    """
    structure = structure_of(gp)
    stationary = [c for c in structure.covariances if isinstance(c, Stationary)]
    roomy = {c.lengthscales: gp.values[c.lengthscales] * headroom for c in stationary}
    prior = Prior.of(
        gp.with_values(
            roomy | {structure.inducing[0]: found.points[:: len(found.points) // 16 + 1]}
        ),
        plan.jitter,
    )
    weights = prior.W[0].T ** 2 @ found.weights
    most = most_inducing(len(prior.Z))
    one_grid = all(
        len(own.site.Z) == len(found.points) for each in plan.witnesses(gp) for own in each
    )
    if plan.num_inducing == len(found.points) or (
        not plan.num_inducing and one_grid and len(found.points) <= most
    ):
        Z = found.points
    elif plan.num_inducing:
        Z = _spread_over(
            found, gp, stationary, prior.latent_variances[0] @ weights, plan.num_inducing
        )
    else:
        Z = pivots(
            prior, found.points, weights, int(share * most), 0.02 + 1e-5 * found.sizes.rows[0]
        )
        # A task that looks like the others needs no point now, but may come to differ from them.
        if whole := index_columns(structure.kernel, structure.mean_node, Z.shape[1]):
            first = np.unique(np.concatenate([Z, found.points])[:, whole], True, axis=0)[1] - len(Z)
            Z = np.concatenate([Z, found.points[first[first >= 0]]])
    return gp.with_values({structure.inducing[0]: Z})


def _spread_over(
    found: Survey, gp: Blueprint, stationary: list[Stationary], weights: Array, count: int
) -> Array:
    unit = np.full(len(found.extent), np.inf)
    for covariance in stationary:
        unit[covariance.dims] = np.minimum(
            unit[covariance.dims], gp.values[covariance.lengthscales]
        )
    unit = np.where(np.isfinite(unit), unit, found.extent)
    shares = np.round(np.sqrt(weights / weights.max()), 4) + 1e-4
    structure = structure_of(gp)
    if whole := index_columns(structure.kernel, structure.mean_node, len(unit)):
        return cluster_by_task(found.points, shares, unit, count, 0, whole)
    points = standardise(found.points, found.points[0], unit)
    return found.points[0] + unit * cluster(points[None], shares[None], count, 0, steps=20)[0]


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


def reaches(plan: Plan, gp: Blueprint, addition: Evidence) -> bool:
    """Whether `Z*` is the user's, or represents further modules about as well as the plan's."""
    if not (plan.inducing and structure_of(gp).learns_inducing):
        return True
    prior = Prior.of(gp, plan.jitter)

    def missed(evidence: Evidence) -> float:
        blocks, _ = evidence.blocks(prior.structure, plan.outputs, prior.size)
        return unexplained(prior, blocks, None)[1].sum() / max(evidence.rows(), 1)

    own = missed(addition) - _MISSED_A_ROW
    return own < 0 or own < 3 * missed(plan.evidence)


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
