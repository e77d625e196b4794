"""Train one GP on its blocks of evidence."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..blueprint import Blueprint, holding
from ..data import Dataset
from ..engine.blocks import Block
from ..engine.coordinates import Hints
from ..engine.prior import Posterior
from ..engine.search import Problems, search
from ..engine.structure import inducing_points, structure_of
from ..engine.traced import Values
from ..errors import ConvergenceWarning, NumericalError
from ..modules.assemble import row_blocks
from .sizing import Created, Moments, Sizes, hints_for
from .starts import Starts, periods_in, scales_to_try
from .trend import Sums, Trend

# How much tighter `q` is solved for than the hyperparameters are.
_INNER = 10


@dataclass
class Trainer:
    """Runs the searches of one `fit`, each for at most `maxiter` steps."""

    jitter: float
    maxiter: int
    on_step: Callable[[], Any]
    batch_size: int | None = None
    converged: bool = field(default=True, init=False)

    def problem(self, gp: Blueprint, blocks: Sequence[Block], rows: int = 0) -> Problems:
        """:param rows: those that any sites among the blocks stand for."""
        # Small problems are solved tightly. On large ones the last nat is dear and changes nothing.
        observations = sum(block.points.shape[1] for block in blocks)
        inducing = len(inducing_points(gp)) * len(structure_of(gp).latents)
        tolerance = (
            1e-3 + 1e-4 * observations * min(observations / 5000, 1) + (inducing / 1500) ** 2
        )
        tolerance += 5e-6 * rows * min(rows / 1e6, 1)
        return Problems(structure_of(gp), blocks, self.jitter, np.array([tolerance / _INNER]))

    def rows(self, gp: Blueprint, data: Dataset) -> Sequence[Block]:
        # Smaller blocks would save no memory to speak of, and cost a call each.
        length = self.batch_size and max(self.batch_size, 512)
        return row_blocks(structure_of(gp), data, len(inducing_points(gp)), length)

    def climb(
        self,
        gp: Blueprint,
        problem: Problems,
        hints: Hints,
        held: Collection[int] = (),
        starts: Sequence[Values] = (),
        slack: float = 1.0,
    ) -> tuple[Blueprint, float]:
        """The best hyperparameters from `gp` or one of `starts`, and the objective there.

        :param held: slots to keep as they are.
        :param slack: how much looser than usual the search is.
        """
        if not self.maxiter:
            return gp, 0.0
        tree = holding(gp.tree, held)
        problem.structure = structure_of(Blueprint(tree, gp.values))
        tolerance = slack * _INNER * problem.tolerance
        starts = [batched(gp), *starts]
        found = search(problem, tree, starts, hints, tolerance, self.maxiter, self.on_step)
        _check_finite(np.isfinite(found.objective).all())
        self.converged = bool(found.converged[0])
        return Blueprint(gp.tree, tuple(np.array(v[0]) for v in found.values)), found.objective[0]

    def climb_with_inducing(self, gp: Blueprint, problem: Problems, hints: Hints) -> Blueprint:
        """The last stage, in which trainable inducing points move too."""
        if not structure_of(gp).learns_inducing:
            return gp
        return self.climb(gp, problem, hints, slack=10)[0]

    def finish(self, gp: Blueprint, problem: Problems) -> Posterior:
        problem.structure = structure_of(gp)
        limit = 1e-4 * problem.tolerance[0]
        solution = problem.solve(batched(gp), np.arange(1), tolerance=limit)[1]
        _check_finite(np.isfinite(solution.value).all())
        return solution.q

    def fit(self, gp: Blueprint, data: Dataset) -> tuple[Blueprint, Posterior]:
        structure = structure_of(gp)
        inducing = len(inducing_points(gp))
        # Most of the way is found on a sample, at a fraction of the cost of each step.
        sample, rows = max(3000, 24 * inducing), len(data.X)
        stages = [data]
        if rows > 2 * sample:
            stages.insert(0, data.sample(sample))
        X, Y = stages[0].X[None], stages[0].Y[None]
        sizes, trend = (
            Sizes.of_rows(structure.likelihoods, Moments.of(X, Y)),
            Trend.of(Sums.of(X, Y)),
        )
        sized = Starts(structure, batched(gp), sizes, trend, Created(), periods_in(structure, X, Y))
        starts = sized.usual(scales_to_try(inducing, X.shape[2]))[1:]
        for stage in stages:
            own = replace(sized.sizes, rows=np.array([len(stage.X)]))
            hints = hints_for(structure, starts[-1] if starts else batched(gp), own, Created())
            problem = self.problem(gp, self.rows(gp, stage))
            gp, starts = self.climb(gp, problem, hints, structure.inducing, starts)[0], []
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
