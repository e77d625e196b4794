"""Train one GP whose `q` is solved for, on rows, sites or both."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .. import policy
from ..aliases import Array
from ..core.blocks import Block, SiteBlock
from ..core.coordinates import Hints, moved_by
from ..core.posterior import Posterior
from ..core.problems import Problems
from ..core.spec import Spec
from ..core.traced import Values
from ..data.dataset import Dataset
from ..errors import NumericalError
from ..freezing.assemble import row_blocks
from .starts.sizing import Created, Moments, Sizes, hints_for
from .starts.starts import Starts, periods_in
from .starts.trend import Sums, Trend
from .trainer import Trainer


@dataclass
class SingleFit:
    gp: Spec
    jitter: float
    trainer: Trainer
    batch_size: int | None = None

    def pose(self, data: Dataset | None, sites: Sequence[SiteBlock] = (), rows: int = 0) -> None:
        """Set the evidence. `rows` are those that it stands for, if it has sites."""
        structure, size = self.gp.structure, len(self.gp.Z)
        length = self.batch_size and max(self.batch_size, policy.LEAST_BLOCK_ROWS)
        blocks: list[Block] = [*sites, *(row_blocks(structure, data, size, length) if data else ())]
        self.observations = sum(block.points.shape[1] for block in blocks)
        self.tolerance = policy.model_tolerance(
            self.observations, size * len(structure.latents), rows
        )
        self.problem = Problems(
            structure, blocks, self.jitter, np.array([self.tolerance / policy.INNER_TIGHTER])
        )

    def climb(
        self,
        stage: str,
        hints: Hints,
        held: Collection[int],
        starts: Sequence[Values] = (),
        slack: float = 1.0,
        steps: int | None = None,
        restraints: Hints | None = None,
    ) -> None:
        """From where it is, or from a better one of `starts`.

        :param slack: how much looser than usual the search is.
        """
        paused, tolerance = self.gp.holding(held), np.array([slack * self.tolerance])
        self.problem.structure, starts = paused.structure, [self.gp.batched, *starts]
        self.problem.free_mixing = moved_by(hints, paused.structure.mixing)
        best = self.trainer.climb(
            stage, self.problem, paused.tree, starts, hints, tolerance, steps, restraints=restraints
        )
        _check_finite(best.objective)
        self.gp = self.gp.at(best.values)

    def move_inducing(self, hints: Hints, steps: int | None = None) -> None:
        """The last stage, in which trainable inducing points move too."""
        if self.gp.structure.learns_inducing:
            self.climb("inducing points", hints, (), slack=policy.ROUGH_SLACK, steps=steps)

    def finish(self) -> Posterior:
        self.problem.structure, limit = self.gp.structure, 1e-4 * self.problem.tolerance[0]
        solution = self.problem.solve(self.gp.batched, np.arange(1), tolerance=limit)[1]
        _check_finite(solution.value)
        self.trainer.note(
            "posterior", "the best q", solution.value[0], f"{len(self.gp.Z)} inducing points"
        )
        return solution.q

    def on_rows(self, data: Dataset) -> tuple[Spec, Posterior]:
        """All of `ModularSVGP.fit`."""
        structure, given, inducing = self.gp.structure, self.gp.batched, len(self.gp.Z)
        stages, size = {"hyperparameters": data}, policy.model_sample_rows(inducing)
        if len(data.X) > 2 * size:
            stages = {"hyperparameters on a sample": data.sample(size)} | stages
        first = next(iter(stages.values()))
        X, Y = first.X[None], structure.per_unit(first.Y, first.given)[None]
        sizes = Sizes.of_rows(structure.likelihoods, Moments.of(X, Y), data.columns)
        trend = Trend.of(Sums.of(X, Y))
        sized = Starts(structure, given, sizes, trend, Created(), periods_in(structure, X, Y))
        starts = sized.usual(policy.scales_to_try(inducing, X.shape[2]))[1:]
        for stage, rows in stages.items():
            sizes = replace(sized.sizes, rows=np.array([len(rows.X)]))
            hints = hints_for(
                structure, starts[-1] if starts else self.gp.batched, sizes, Created()
            )
            self.pose(rows)
            restraints = sized.restraints() if starts else None
            self.climb(stage, hints, structure.inducing, starts, restraints=restraints)
            starts = []
        self.move_inducing(hints)
        return self.gp, self.finish()


def _check_finite(bound: Array) -> None:
    if not np.isfinite(bound).all():
        raise NumericalError(
            "The bound is not finite at the starting parameters, so nothing was changed. Check "
            "that the kernel, mean, likelihood and their priors suit the scale of the data."
        )
