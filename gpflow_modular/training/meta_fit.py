"""Train a meta-GP, choosing on the way whatever its plan leaves to the package."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ..blueprint import Blueprint
from ..data import Dataset
from ..engine.prior import Posterior
from ..engine.structure import inducing_points, structure_of
from ..engine.traced import Values
from .meta_deviations import learn_deviations
from .meta_inducing import most_inducing, place, steps_to_move
from .meta_plan import Plan, best_posterior, with_default_noise
from .meta_priors import meta_hints, meta_starts
from .new_rows import modules_of, with_learned_likelihoods
from .single import Trainer, batched
from .sizing import Created, sized
from .survey import Survey

_GROWTH_ROUNDS = 4
# So few new rows would not pass the guard on any usual `Z*`, so each may be one of its points.
_FEW_ROWS = 40
# How much looser than the last search the first one is.
_ROUGH = 10


def fit_meta(
    plan: Plan, gp: Blueprint, rows: Dataset | None, trainer: Trainer, deviate: bool
) -> tuple[Plan, Blueprint, Posterior]:
    """The model with deviations if they gain, and otherwise the paper's.

    :param rows: those of the plan's new modules. The paper's model takes them as they are.
    :param deviate: whether to learn deviations, or else keep the plan's.
    """
    found = plan.survey(gp)
    if deviate:
        plan, gp = learn_deviations(plan, gp, found, trainer)
    if rows and plan.spreads is None and len(rows.X) < _FEW_ROWS:
        exact = plan.with_new(modules_of(rows, plan.without_new(), gp, exact=True))
        found = exact.survey(gp)
    gp = with_default_noise(plan, gp)
    if plan.spreads is not None:
        gp = with_learned_likelihoods(plan, gp)
        return plan, gp, best_posterior(plan, gp)
    fit = _PlainFit(plan, gp, found, rows, trainer)
    placing = plan.inducing and structure_of(gp).learns_inducing
    if not deviate:
        if placing:
            fit.place(share=0.5)
        fit.start()
    if placing and plan.num_inducing:
        fit.refine_sized()
    elif placing:
        fit.grow()
    else:
        fit.climb()
        fit.gp = trainer.climb_with_inducing(fit.gp, fit.problem, meta_hints(plan, fit.gp, found))
    return plan, fit.gp, trainer.finish(fit.gp, fit.problem)


def restarted(plan: Plan, gp: Blueprint) -> tuple[Plan, Blueprint]:
    """With the defaults sized from the plan's modules, and not as other evidence has left them."""
    structure, created = structure_of(gp), Created(plan.kernel, plan.mean)
    values = sized(structure, batched(gp), plan.survey(gp).sizes, created)
    gp = Blueprint(gp.tree, tuple(value[0] for value in values))
    # Given points cannot be placed afresh, and may have moved onto rows.
    moved = plan.fitted and not plan.inducing and structure.learns_inducing
    return replace(plan, tainted=plan.tainted or moved), gp


class _PlainFit:
    def __init__(
        self, plan: Plan, gp: Blueprint, found: Survey, rows: Dataset | None, trainer: Trainer
    ) -> None:
        self.plan, self.gp, self.found, self.rows, self.trainer = plan, gp, found, rows, trainer
        self.modules = plan.without_new().evidence
        self._pose()

    def climb(
        self, held: Collection[int] = (), starts: Sequence[Values] = (), slack: float = 1.0
    ) -> None:
        gp, hints = self.gp, meta_hints(self.plan, self.gp, self.found)
        held = [*structure_of(gp).inducing, *held]
        self.gp, _ = self.trainer.climb(gp, self.problem, hints, held, starts, slack)

    def start(self) -> None:
        """A rough fit from the best start, with the functions apart."""
        gp, slot = self.gp, structure_of(self.gp).mixing
        apart = [slot] if slot is not None and self.plan.kernel and _is_diagonal(gp, slot) else []
        self.climb(apart, meta_starts(self.plan, gp, self.found), _ROUGH)

    def place(self, share: float = 1.0) -> bool:
        """Choose `Z*` afresh. Returns whether it has grown, and has room to grow further."""
        before = len(inducing_points(self.gp))
        self.gp = place(self.plan, self.gp, self.found, share=share)
        self._pose()
        room = min(most_inducing(len(structure_of(self.gp).latents)), 0.9 * len(self.found.points))
        return 1.1 * before < len(inducing_points(self.gp)) < room

    def grow(self) -> None:
        """Place `Z*` and learn the hyperparameters in turn, until `Z*` has all that it needs."""
        for _ in range(_GROWTH_ROUNDS):
            growing = self.place()
            self.climb(starts=meta_starts(self.plan, self.gp, self.found)[:1])
            if not growing:
                break

    def refine_sized(self) -> None:
        """Place a `Z*` of given size for the kernel found so far, and move it with the rest."""
        self.place()
        structure = structure_of(self.gp)
        if structure.mixing is not None:
            self.climb(slack=_ROUGH)
        points = sum(block.points.shape[1] for block in self.problem.blocks)
        brief = replace(
            self.trainer, maxiter=min(steps_to_move(self.gp, points), self.trainer.maxiter)
        )
        hints = meta_hints(self.plan, self.gp, self.found)
        self.gp = brief.climb_with_inducing(self.gp, self.problem, hints)

    def _pose(self) -> None:
        gp = self.gp
        sites, _ = self.modules.blocks(
            structure_of(gp), self.plan.outputs, len(inducing_points(gp))
        )
        rows = self.trainer.rows(gp, self.rows) if self.rows else []
        self.problem = self.trainer.problem(gp, [*sites, *rows], self.found.sizes.rows[0])


def _is_diagonal(gp: Blueprint, slot: int) -> bool:
    return np.array_equal(gp.values[slot] != 0, np.eye(len(gp.values[slot])))
