"""The mixed model's priors, and the search for its hyperparameters."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from ... import policy
from ...aliases import Array
from ...blueprints.tree import slots_of
from ...core.coordinates import Hint, Hints, moved_by
from ...core.mixed import SharedKernel
from ...core.prior import Prior
from ...core.problems import Accept
from ...core.spec import Spec
from ...core.traced import Gradients, Values
from ...deviations.bound import panels_of, solve_mixed
from ...deviations.witness import Witness
from ..trainer import Trainer
from .inducing import place
from .plan import Plan
from .priors import apart, meta_hints, restarted
from .sharing import leaning_on_others
from .weighing import centres


def mixed_hints(plan: Plan, gp: Spec) -> Hints:
    """The log-normal priors of the mixed model's hyperparameters, beside the usual hints.

    Each is sized from all modules together, so that no site's own estimate sets its weight.
    """
    survey, structure = plan.survey, gp.structure
    sizes, hints = survey.sizes, meta_hints(plan, gp, broad=True)
    for q, node in enumerate(structure.latents):
        if node.cls is SharedKernel and plan.default_kernel:
            variance = sizes.variance[:, q % structure.functions]
            for name, share in policy.SHARED_MEDIANS.items():
                hints[node[name].index] = _prior(share * variance)
    for j, (node, witnesses) in enumerate(zip(structure.tree[4:], plan.witnesses)):
        # One site alone has nothing to differ from.
        scale = 1.0 if len(witnesses) > 1 else policy.NO_DEVIATION
        units = {
            "intercept_variance": survey.row_variance[j, None],
            "slope_variances": survey.row_variance[j] / survey.extent[None] ** 2,
            "variance": sizes.variance[:, j],
            "regional_weight": np.ones(1),
        }
        for name, unit in units.items():
            ties = sizes.groups if unit.ndim > 1 else ()
            hints[node[name].index] = _prior(scale * policy.DEVIATION_MEDIANS[name] * unit, ties)
        hints[node["lengthscales"].index] = Hint(centre=sizes.lengthscales[:, j], ties=sizes.groups)
    return hints


def default_priors(plan: Plan, gp: Spec) -> dict[int, tuple[Array, Array]]:
    """By slot, the centre and sd of each prior that `fit` adds; by its log if it is positive."""
    hints, priors = mixed_hints(plan, gp), {}
    for slot in slots_of(gp.tree):
        hint = hints.get(slot.index, Hint())
        if slot.trainable and not slot.prior and hint.centre is not None:
            # Elements that are tied share one prior.
            fellows = np.equal.outer(hint.ties, hint.ties).sum(1) if hint.ties else 1
            arrays = np.broadcast_arrays(hint.centre, hint.width * fellows**0.5)
            centre, width = (array.reshape(gp.values[slot.index].shape) for array in arrays)
            priors[slot.index] = centre, width
    return priors


def _prior(median: Array, ties: tuple[int, ...] = ()) -> Hint:
    return Hint(policy.VARIANCE_WIDTH**0.5, median, policy.VARIANCE_WIDTH, ties=ties)


def at_medians(plan: Plan, gp: Spec, factor: float) -> Spec:
    """With the trainable deviations at the medians of their priors, the variances times `factor`.

    A default kernel's rough term is set too.
    """
    hints, shared = mixed_hints(plan, gp), gp.structure.latents * plan.default_kernel
    factors = {node["rough_variance"]: 1.0 for node in shared if node.cls is SharedKernel}
    for node in gp.tree[4:]:
        factors |= {node[name]: factor for name in policy.DEVIATION_MEDIANS}
        factors[node["lengthscales"]] = 1.0
    medians = {slot: np.asarray(hints[slot.index].centre)[0] for slot in factors if slot.trainable}
    return gp.with_values({slot.index: factors[slot] * value for slot, value in medians.items()})


def fit_mixed(plan: Plan, gp: Spec, trainer: Trainer) -> Spec:
    """Maximise the marginal likelihood times the priors.

    Defaults start afresh, so the result does not depend on how the meta-GP came by its modules.
    """
    Z, inducing, few = gp.Z, gp.structure.inducing, gp
    if plan.places_inducing(gp) and len(Z) > policy.SHARED_INDUCING:
        few = place(replace(plan, num_inducing=policy.SHARED_INDUCING), gp)
    starts = [
        at_medians(plan, restarted(plan, few, breadth), factor)
        for breadth, factor in policy.MIXED_STARTS
    ]
    held = [*inducing, *apart(plan, starts[0])]
    gp = _climb("rough variance components", plan, starts, held, trainer, policy.MIXED_SLACK)
    starts = [gp, leaning_on_others(plan, gp)] if apart(plan, gp) else [gp]
    gp = _climb("variance components", plan, starts, inducing * plan.default_inducing, trainer)
    if few.Z is not Z:
        gp = _climb(
            "the same on all inducing points", plan, [gp.with_Z(Z)], inducing, trainer, last=True
        )
    return gp


def _climb(
    stage: str,
    plan: Plan,
    starts: Sequence[Spec],
    held: Sequence[int],
    trainer: Trainer,
    slack: float = 1.0,
    last: bool = False,
) -> Spec:
    """One search, from the best of the `starts`, with the slots `held` still.

    :param slack: how much looser than usual it is.
    :param last: whether it only refines an earlier one, and so has a budget of steps.
    """
    gp, chosen = starts[0], [_sample(function.known) for function in plan.deviations]
    structure, hints = gp.holding(held).structure, mixed_hints(plan, gp)
    panels = panels_of(plan.deviations, len(gp.Z), chosen)
    free_mixing = moved_by(hints, structure.mixing)
    # The sites' `c` are known by module, so only a sample that is all of them has any.
    trainer.offset = plan.constant * (list(map(len, chosen)) == list(map(len, plan.witnesses)))

    def evaluate(values: Values, _: Array, gradient: bool) -> tuple[Array, Gradients, Accept]:
        prior = Prior(structure, values, plan.jitter, gradient and free_mixing)
        solved = solve_mixed(prior, panels, gradient)
        return np.array([solved.value]), solved.gradients, lambda _: None

    points = sum(panel.points.shape[1] for panel in panels)
    tolerance = np.array([slack * policy.mixed_tolerance(points)])
    steps = policy.steps_to_refine(len(gp.Z), points) if last else None
    values = [start.batched for start in starts]
    best = trainer.climb(stage, evaluate, structure.tree, values, hints, tolerance, steps, True)
    return gp.at(best.values)


def _sample(witnesses: Sequence[Witness]) -> list[int]:
    """The positions of clusters of sites, spread evenly and whatever order the sites came in."""
    points = sum(len(witness.site.Z) for witness in witnesses)
    clusters = max(
        round(len(witnesses) * policy.SAMPLE_POINTS / max(points, 1) / policy.SAMPLE_CLUSTER), 2
    )
    if clusters * policy.SAMPLE_CLUSTER >= len(witnesses):
        return list(range(len(witnesses)))
    places = centres(witnesses)
    seeds = np.lexsort(places.T)[(2 * np.arange(clusters) + 1) * len(places) // (2 * clusters)]
    return np.union1d(KDTree(places).query(places[seeds], policy.SAMPLE_CLUSTER)[1], seeds).tolist()
