"""Train one GP on its blocks of evidence."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..blueprint import Blueprint
from ..data import Dataset
from ..engine.blocks import Block
from ..engine.coordinates import Hint, Hints
from ..engine.prior import Posterior
from ..engine.search import Problems, search
from ..engine.structure import structure_of
from ..engine.traced import Values
from ..errors import ConvergenceWarning, NumericalError
from ..modules.assemble import row_blocks
from .sizing import Created, Moments, Sizes, hints_for

HELD = Hint(unit=0.0)


@dataclass
class Trainer:
    """Runs the searches of one `fit`, each for at most `maxiter` steps."""

    jitter: float
    maxiter: int
    bar: Any = None
    batch_size: int | None = None
    converged: bool = field(default=True, init=False)

    def problem(self, gp: Blueprint, blocks: Sequence[Block]) -> Problems:
        observations = sum(block.points.shape[1] for block in blocks)
        tolerance = np.array([1e-3 + 2e-6 * observations])
        return Problems(structure_of(gp), blocks, self.jitter, tolerance)

    def rows(self, gp: Blueprint, data: Dataset) -> Sequence[Block]:
        structure = structure_of(gp)
        return row_blocks(structure, data, len(gp.values[structure.inducing[0]]), self.batch_size)

    def climb(
        self,
        gp: Blueprint,
        problem: Problems,
        hints: Hints,
        starts: Sequence[Values] = (),
        slack: float = 1.0,
    ) -> tuple[Blueprint, float]:
        """The best hyperparameters from `gp` or one of `starts`, and the objective there."""
        if not self.maxiter:
            return gp, 0.0
        step = self.bar.update if self.bar is not None else lambda: None
        starts = [batched(gp), *starts]
        found = search(
            problem, gp.tree, starts, hints, slack * problem.tolerance, self.maxiter, step
        )
        _check_finite(np.isfinite(found.objective).all())
        self.converged = bool(found.converged[0])
        return Blueprint(gp.tree, tuple(np.array(v[0]) for v in found.values)), found.objective[0]

    def climb_with_inducing(self, gp: Blueprint, problem: Problems, hints: Hints) -> Blueprint:
        """The last stage, in which trainable inducing points move too."""
        if not any(slot.trainable for slot in gp.tree[3]):
            return gp
        return self.climb(gp, problem, hints, slack=20)[0]

    def finish(self, gp: Blueprint, problem: Problems) -> Posterior:
        limit = 1e-5 * problem.tolerance[0]
        solution = problem.solve(batched(gp), np.arange(1), tolerance=limit)[1]
        _check_finite(np.isfinite(solution.value).all())
        return solution.q

    def fit(self, gp: Blueprint, data: Dataset) -> tuple[Blueprint, Posterior]:
        structure = structure_of(gp)
        sizes = Sizes.of_rows(structure.likelihoods, Moments.of(data.X[None], data.Y[None]))
        hints = hints_for(structure, batched(gp), sizes, Created())
        problem = self.problem(gp, self.rows(gp, data))
        gp, _ = self.climb(gp, problem, hints | dict.fromkeys(structure.inducing, HELD))
        gp = self.climb_with_inducing(gp, problem, hints)
        return gp, self.finish(gp, problem)

    def warn(self) -> None:
        if not self.converged:
            message = f"fit stopped at maxiter={self.maxiter} while its bound was still rising."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)


def batched(gp: Blueprint) -> list[np.ndarray]:
    return [value[None] for value in gp.values]


def _check_finite(finite: Any) -> None:
    if not finite:
        raise NumericalError(
            "The bound is not finite at the starting parameters, so nothing was changed. Check "
            "that the kernel, mean, likelihood and their priors suit the scale of the data."
        )
