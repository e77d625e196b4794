"""Train a meta-GP, choosing on the way whatever its plan leaves to the package."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gpflow import kernels

from ..blueprint import Blueprint, attributes, positive, sketch, slots_of
from ..data import Dataset
from ..engine.bound import unexplained
from ..engine.coordinates import Hint, Hints
from ..engine.covariance import Stationary
from ..engine.prior import Posterior, Prior
from ..engine.structure import describe_gp, inducing_points, structure_of
from ..engine.traced import Values
from ..kernels import latent_kernels, mixed
from .meta_plan import Plan, most_inducing, place
from .single import Trainer, batched
from .sizing import LIKE_LENGTHSCALES, Created, hints_for, sized
from .survey import Survey, survey

_GROWTH_ROUNDS = 4
# How much looser than the last search the first ones are.
_ROUGH = 10
# What `Z*` may miss, in nats: in all for a rougher family to be tried, and a row before it doubles.
_LITTLE_MISSED = 10.0
_MISSED_A_ROW = 0.01
# Multiplications to spend on moving a default `Z*` of given size, beyond its first steps.
_BUDGET = 5e8
# The families that a default kernel may move between.
FAMILIES = (kernels.SquaredExponential, kernels.Matern52, kernels.Matern32)


def fit_meta(
    plan: Plan, gp: Blueprint, rows: Dataset | None, trainer: Trainer
) -> tuple[Blueprint, Posterior]:
    """A rough fit of the hyperparameters, and then a fine one together with `Z*`."""
    fit = _MetaFit(plan, gp, rows, trainer)
    placing = plan.inducing and structure_of(gp).learns_inducing
    if placing:
        fit.place(share=0.5)
    fit.start()
    if placing and plan.num_inducing:
        fit.refine_sized()
    elif placing:
        fit.grow()
    else:
        fit.gp, _ = fit.climb(fit.gp)
        fit.gp = trainer.climb_with_inducing(fit.gp, fit.problem, fit.hints(fit.gp))
    return fit.gp, trainer.finish(fit.gp, fit.problem)


class _MetaFit:
    def __init__(self, plan: Plan, gp: Blueprint, rows: Dataset | None, trainer: Trainer) -> None:
        self.plan, self.gp, self.rows, self.trainer = plan, gp, rows, trainer
        self.found = survey(plan.evidence, plan.outputs, structure_of(gp).likelihoods, rows)
        self.created = Created(plan.kernel, plan.mean)
        self._pose()

    def hints(self, gp: Blueprint) -> Hints:
        structure = structure_of(gp)
        hints = hints_for(structure, batched(gp), self.found.sizes, self.created)
        for q, (node, own) in enumerate(zip(structure.latents, structure.covariances)):
            if self.plan.kernel and isinstance(own, Stationary):
                floor = (
                    self.found.finest[q % structure.functions, own.dims]
                    * LIKE_LENGTHSCALES[node.cls]
                )
                floor = floor if gp.values[own.lengthscales].size == len(floor) else floor.min()
                hints[own.lengthscales] = replace(hints[own.lengthscales], floor=floor)
        return hints | _mixing_prior(self.plan, gp, self.found)

    def climb(self, gp: Blueprint, held: Any = (), **options: Any) -> tuple[Blueprint, float]:
        held = [*structure_of(gp).inducing, *held]
        return self.trainer.climb(gp, self.problem, self.hints(gp), held, **options)

    def place(self, share: float = 1.0) -> bool:
        """Choose `Z*` afresh. Returns whether it has grown, and has room to grow further."""
        slot = structure_of(self.gp).inducing[0]
        before, self.gp = self.gp, place(self.plan, self.gp, self.found, share=share)
        self._pose()
        room = min(most_inducing(len(structure_of(self.gp).latents)), 0.9 * len(self.found.points))
        return 1.1 * len(before.values[slot]) < len(self.gp.values[slot]) < room

    def grow(self) -> None:
        """Place `Z*` and learn the hyperparameters in turn, until `Z*` has all that it needs."""
        for _ in range(_GROWTH_ROUNDS):
            growing = self.place()
            self.gp, _ = self.climb(self.gp, starts=self.starts(self.gp)[:1])
            if not growing:
                break
        if self.trainer.maxiter and self.missed(self.gp) > _MISSED_A_ROW * self.found.sizes.rows[0]:
            self.place(share=2)  # too dear to search on, but worth predicting with

    def refine_sized(self) -> None:
        """Place a `Z*` of given size for the kernel found so far, and move it with the rest."""
        self.place()
        structure = structure_of(self.gp)
        if structure.mixing is not None:
            self.gp, _ = self.climb(self.gp, slack=_ROUGH)
        # Points that were placed well gain most in their first steps, so these have a budget.
        points = sum(block.points.shape[1] for block in self.problem.blocks)
        cost = points * (len(inducing_points(self.gp)) * len(structure.latents)) ** 2
        steps = min(int(np.clip(_BUDGET / cost, 30, 100)), self.trainer.maxiter)
        brief = replace(self.trainer, maxiter=steps)
        self.gp = brief.climb_with_inducing(self.gp, self.problem, self.hints(self.gp))

    def missed(self, gp: Blueprint) -> float:
        """The nats that the bound loses to what `Z*` does not represent."""
        prior = Prior.of(gp, self.plan.jitter)
        return unexplained(prior, self.problem.blocks, self.problem.memory)[1].sum()

    def starts(self, gp: Blueprint) -> list[Values]:
        """The modules' own lengthscales, and longer ones, which small modules cannot see."""
        sizes, sizing = self.found.sizes, replace(self.created, likelihood=True)
        longer = np.maximum(self.found.extent / sizes.lengthscales, 1)
        powers = (0, 0.25, 0.5, 0.75) if longer.max() > 2 else (0,)
        scales = [longer**power for power in powers] if self.plan.kernel else []
        return [sized(structure_of(gp), batched(gp), sizes.shortened(s), sizing) for s in scales]

    def start(self) -> None:
        """A rough fit with the functions apart, from the best start and in the best family."""
        gp = self.gp
        if not self.plan.kernel:
            self.gp, _ = self.climb(gp, slack=_ROUGH)
            return
        apart = [structure_of(gp).mixing] if _is_diagonal(gp) else []
        # A default Z* follows the kernel, so what it misses is not held against a rough family.
        growing = self.plan.inducing and not self.plan.num_inducing

        def rough_fit(gp: Blueprint, starts: Any = ()) -> tuple[Blueprint, float, float]:
            gp, reached = self.climb(gp, apart, starts=starts, slack=_ROUGH)
            missed = self.missed(gp)
            return gp, reached + missed * (growing and not _is_smoothest(gp)), missed

        self.gp, best, missed = rough_fit(gp, self.starts(gp))
        for other in _other_families(self.gp):
            # Points that are too few already would be still shorter for a rougher kernel.
            if growing or missed < _LITTLE_MISSED or _is_smoothest(other):
                other, reached, _ = rough_fit(other)
                if reached > best + 1:
                    self.gp = other
                    break

    def _pose(self) -> None:
        gp, plan = self.gp, self.plan
        structure = structure_of(gp)
        sites, _ = plan.evidence.blocks(structure, plan.outputs, len(inducing_points(gp)))
        rows = self.trainer.rows(gp, self.rows) if self.rows else []
        self.problem = self.trainer.problem(gp, [*sites, *rows], self.found.sizes.rows[0])


def _other_families(gp: Blueprint) -> Iterator[Blueprint]:
    """`gp` with smoother latents, then with rougher ones, unless the user has set any of them."""
    structure = structure_of(gp)
    families = {node.cls for node in structure.latents}
    untouched = all(slot.trainable and not slot.prior for slot in slots_of(structure.kernel))
    if not untouched or not families <= set(FAMILIES):
        return
    for family in [own for own in FAMILIES if {own} != families]:
        kernel, *rest = gp.sketch(gp.tree)
        latents = [
            _as_family(own, family) for own in latent_kernels(kernel, len(structure.latents))
        ]
        kernel = latents[0] if structure.mixing is None else mixed(latents, kernel.W.array)
        yield describe_gp(kernel, *rest)


def _as_family(kernel: Any, family: type) -> Any:
    ratio = LIKE_LENGTHSCALES[family] / LIKE_LENGTHSCALES[type(kernel)]
    lengthscales = positive(kernel.lengthscales.array * ratio)
    return sketch(family, **attributes(kernel) | {"lengthscales": lengthscales})


def _is_smoothest(gp: Blueprint) -> bool:
    return all(latent.cls is FAMILIES[0] for latent in structure_of(gp).latents)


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
