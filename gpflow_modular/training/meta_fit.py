"""Set up and train a meta-GP, on blueprints: without a GPflow variable."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gpflow import kernels

from ..blueprint import Blueprint, attributes, describe, free, parts_of, positive, sketch, slots_of
from ..data import Dataset
from ..engine.bound import closed_form, statistics, unexplained
from ..engine.coordinates import Hint, Hints
from ..engine.covariance import Stationary
from ..engine.prior import Posterior, Prior
from ..engine.projection import project
from ..engine.structure import describe_gp, inducing_inputs, structure_of
from ..engine.traced import Gradients
from ..errors import ArgumentError, NumericalError, check_count
from ..inputs import Array
from ..kernels import latent_kernels, mixed
from ..likelihoods.heterogeneous import output_likelihoods
from ..modules.evidence import Evidence
from .meta_defaults import functions_of, kernel_for, mean_for, outputs_and_likelihood
from .noise import Patches
from .placement import cluster, pivots, standardise
from .recipe import check_parts, read_inducing
from .single import Trainer, batched
from .sizing import Created, hints_for, sized
from .survey import Survey, survey

# The most inducing points that a default `Z*` grows to, for one latent and for all together.
MOST_INDUCING = 512
MOST_INDUCING_VALUES = 1536
# `Z*` is chosen for somewhat shorter lengthscales, so that it does not hold the search back.
_HEADROOM = 0.8
_GROWTH_ROUNDS = 4
# How much looser than the last search the first ones are.
_ROUGH = 10
# The families of a default kernel, each with the relative lengthscale at which they look alike.
_FAMILIES = {kernels.SquaredExponential: 1.0, kernels.Matern52: 1.6, kernels.Matern32: 2.2}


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
    # The outputs whose likelihood comes from the modules, with their noise patches if Gaussian.
    noise: dict[str, Patches | None]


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
    headroom: float = _HEADROOM,
) -> tuple[Plan, Blueprint, Any]:
    """A plan and a starting GP. Also the likelihood, with sketches for the parts not given."""
    likelihood = check_parts(kernel, mean_function, likelihood)
    check_count("num_latent_gps", num_latent_gps)
    Z, _ = read_inducing(inducing_variable, num_inducing, evidence.columns)
    white = any(
        getattr(part, "cls", None) is kernels.White for part in parts_of(describe(kernel).tree)
    )
    outputs, likelihood, noise = outputs_and_likelihood(evidence, likelihood, not white)
    parts = output_likelihoods(likelihood, len(outputs))
    plan = Plan(
        evidence,
        outputs,
        jitter,
        kernel is None,
        mean_function is None,
        Z is None,
        num_inducing,
        noise,
    )
    each = functions_of(evidence, outputs, parts)
    latents = kernel.num_latent_gps if isinstance(kernel, kernels.MultioutputKernel) else len(each)
    if kernel is not None and num_latent_gps not in (None, latents):
        raise ArgumentError(f"num_latent_gps is {num_latent_gps}, but the kernel has {latents}.")
    latents = num_latent_gps or latents

    found = survey(evidence, outputs, parts)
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


def place(plan: Plan, gp: Blueprint, found: Survey, headroom: float = _HEADROOM) -> Blueprint:
    """`gp` with a default `Z*`: as many points as were asked for, or as the evidence needs."""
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
    most = min(MOST_INDUCING, max(MOST_INDUCING_VALUES // len(prior.Z), 32))
    one_grid = all(
        len(site.Z) == len(found.points) for m in plan.evidence.modules for site in m.sites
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
        Z = pivots(prior, found.points, weights, most, 0.02 + 1e-5 * found.sizes.rows[0])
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
    points = standardise(found.points, found.points[0], unit)
    shares = np.round(np.sqrt(weights / weights.max()), 4) + 1e-4
    return found.points[0] + unit * cluster(points[None], shares[None], count, 0, steps=20)[0]


def evidence_sums(evidence: Evidence, plan: Plan, gp: Blueprint) -> Gradients:
    prior = Prior.of(gp, plan.jitter)
    return statistics(project(prior, evidence.blocks(prior.structure, plan.outputs, prior.size)[0]))


def best_posterior(plan: Plan, gp: Blueprint, sums: Gradients) -> Posterior:
    q, _ = closed_form(Prior.of(gp, plan.jitter), sums)
    if not q.is_finite().all():
        raise NumericalError(
            "The posterior is not finite: check that the kernel suits the modules' units."
        )
    return q


def fit_meta(
    plan: Plan, gp: Blueprint, rows: Dataset | None, trainer: Trainer
) -> tuple[Blueprint, Posterior]:
    """Hyperparameters first; then a default `Z*` in turn with them; last, a `Z*` of given size."""
    fit = _MetaFit(plan, gp, rows, trainer)
    placing = plan.inducing and gp.tree[3][0].trainable
    if placing:
        fit.place()
    fit.start()
    for _ in range(_GROWTH_ROUNDS):
        grew = placing and fit.place() > 1.1
        fit.gp, _ = fit.climb(fit.gp)
        if not grew:
            break
    if plan.num_inducing or not plan.inducing:
        fit.gp = trainer.climb_with_inducing(fit.gp, fit.problem, fit.hints(fit.gp))
    return fit.gp, trainer.finish(fit.gp, fit.problem)


class _MetaFit:
    def __init__(self, plan: Plan, gp: Blueprint, rows: Dataset | None, trainer: Trainer) -> None:
        self.plan, self.gp, self.rows, self.trainer = plan, gp, rows, trainer
        self.found = survey(plan.evidence, plan.outputs, structure_of(gp).likelihoods, rows)
        self.created = Created(plan.kernel, plan.mean)
        self._pose()

    def hints(self, gp: Blueprint) -> Hints:
        hints = hints_for(structure_of(gp), batched(gp), self.found.sizes, self.created)
        return hints | _mixing_prior(self.plan, gp, self.found)

    def climb(self, gp: Blueprint, held: Any = (), **options: Any) -> tuple[Blueprint, float]:
        held = [*structure_of(gp).inducing, *held]
        return self.trainer.climb(gp, self.problem, self.hints(gp), held, **options)

    def place(self) -> float:
        """Choose `Z*` afresh. Returns the factor by which it grew."""
        slot = structure_of(self.gp).inducing[0]
        before, self.gp = self.gp, place(self.plan, self.gp, self.found)
        self._pose()
        return len(self.gp.values[slot]) / len(before.values[slot])

    def start(self) -> None:
        """A rough fit with the functions apart, from the best lengthscale and in the best family."""
        gp, structure, sizes = self.gp, structure_of(self.gp), self.found.sizes
        if not self.plan.kernel:
            self.gp, _ = self.climb(gp, slack=_ROUGH)
            return
        # Small modules only see short lengthscales, so longer ones are tried too.
        longer = np.maximum(self.found.extent / sizes.lengthscales, 1)
        powers = (0, 0.25, 0.5, 0.75) if longer.max() > 2 else (0,)
        sizing = replace(self.created, likelihood=True)
        starts = [sized(structure, batched(gp), sizes.shortened(longer**p), sizing) for p in powers]
        apart = [structure.mixing] if _is_diagonal(gp) else []
        # A default Z* follows the kernel, so what it misses for now is not held against a family.
        growing = self.plan.inducing and not self.plan.num_inducing

        def rough_fit(gp: Blueprint, starts: Any = ()) -> tuple[Blueprint, float]:
            gp, reached = self.climb(gp, apart, starts=starts, slack=_ROUGH)
            if growing:
                prior = Prior.of(gp, self.plan.jitter)
                reached += unexplained(prior, self.problem.blocks, self.problem.memory)[1].sum()
            return gp, reached

        self.gp, best = rough_fit(gp, starts)
        for other, reached in map(rough_fit, _other_families(self.gp)):
            if reached > best + 1:
                self.gp = other
                break

    def _pose(self) -> None:
        gp, plan = self.gp, self.plan
        structure = structure_of(gp)
        sites, _ = plan.evidence.blocks(
            structure, plan.outputs, len(gp.values[structure.inducing[0]])
        )
        rows = self.trainer.rows(gp, self.rows) if self.rows else []
        self.problem = self.trainer.problem(gp, [*sites, *rows])


def _other_families(gp: Blueprint) -> Iterator[Blueprint]:
    """`gp` with smoother latents, then with rougher ones, unless the user has set any of them."""
    structure = structure_of(gp)
    families = {node.cls for node in structure.latents}
    untouched = all(slot.trainable and not slot.prior for slot in slots_of(structure.kernel))
    if not untouched or not families <= set(_FAMILIES):
        return
    for family in [own for own in _FAMILIES if {own} != families]:
        kernel, *rest = gp.sketch(gp.tree)
        latents = [
            sketch(
                family,
                **attributes(own)
                | {
                    "lengthscales": positive(
                        own.lengthscales.array * _FAMILIES[family] / _FAMILIES[type(own)]
                    )
                },
            )
            for own in latent_kernels(kernel, len(structure.latents))
        ]
        yield describe_gp(
            latents[0] if structure.mixing is None else mixed(latents, kernel.W.array), *rest
        )


def _is_diagonal(gp: Blueprint) -> bool:
    slot = structure_of(gp).mixing
    return slot is not None and np.array_equal(gp.values[slot] != 0, np.eye(len(gp.values[slot])))


def _mixing_prior(plan: Plan, gp: Blueprint, found: Survey) -> Hints:
    """A default `W` leans towards no sharing."""
    slot = structure_of(gp).mixing
    if slot is None or not plan.kernel:
        return {}
    J, Q = gp.values[slot].shape
    sd = np.sqrt(found.sizes.variance[0])
    unit = sd[:, None] / sd[np.arange(Q) % J]
    return {slot: Hint(0.3 * unit, 0 * unit, unit)}
