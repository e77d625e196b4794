"""Set a meta-GP up from its modules, on blueprints: without a GPflow variable."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gpflow import kernels

from ..blueprint import Blueprint, describe, free, holds
from ..engine.bound import closed_form, statistics
from ..engine.covariance import Stationary
from ..engine.prior import Posterior, Prior
from ..engine.projection import project
from ..engine.structure import describe_gp, inducing_inputs, structure_of
from ..engine.traced import Gradients
from ..errors import ArgumentError, NumericalError, check_count
from ..inputs import Array
from ..likelihoods.heterogeneous import output_likelihoods
from ..modules.evidence import Evidence
from .meta_defaults import functions_of, kernel_for, mean_for, outputs_and_likelihood
from .noise import Patches, default_likelihood
from .options import check_parts, read_inducing
from .placement import cluster, pivots, standardise
from .single import batched
from .sizing import Created, sized
from .survey import Survey, survey

# The most inducing points that a default `Z*` grows to, for one latent and for all together.
MOST_INDUCING = 512
MOST_INDUCING_VALUES = 1536
# `Z*` is chosen for somewhat shorter lengthscales, so that it does not hold the search back.
_HEADROOM = 0.8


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
    white = holds(describe(kernel).tree, kernels.White)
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
        Z = pivots(
            prior, found.points, weights, int(share * most), 0.02 + 1e-5 * found.sizes.rows[0]
        )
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


def refreshed_likelihoods(
    plan: Plan, gp: Blueprint, evidence: Evidence, addition: Evidence | None
) -> tuple[dict[str, Any], dict[str, Patches | None]]:
    """Sketches of the default likelihoods that other evidence changes, and the new `plan.noise`.

    :param addition: what `evidence` adds to the plan's, if that is the only change.
    """
    sketches, noise = {}, dict(plan.noise)
    for name, patches in plan.noise.items():
        source, earlier = (addition, patches) if addition and patches else (evidence, None)
        if members := source.members.get(name):
            add_white = not structure_of(gp).has_white
            sketches[name], noise[name] = default_likelihood(members, add_white, earlier)
    return sketches, noise
