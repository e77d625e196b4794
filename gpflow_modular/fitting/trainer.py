"""The one driver of every search: for a batch, shared hyperparameters, a model or a meta-GP."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .. import policy
from ..aliases import Array
from ..blueprints.tree import Tree
from ..core.coordinates import Coordinates, Hints
from ..core.problems import Accept, Bounds
from ..core.traced import Values
from ..errors import ConvergenceWarning
from ..numerics.lbfgs import maximise


@dataclass(frozen=True)
class Found:
    values: list[Array]
    objective: Array
    converged: Array
    # The objective without its priors.
    bound: Array


class Stage(NamedTuple):
    """A row of `fit_log`. Its seconds are those since the row before."""

    stage: str
    tried: str
    objective: float
    seconds: float
    kept: str


@dataclass
class Trainer:
    """Runs the searches of one fit, each for at most `maxiter` steps, and keeps a log."""

    maxiter: int
    on_step: Callable[[], object] = lambda: None
    # Whether the last search that was meant to level off did.
    converged: bool = field(default=True, init=False)
    # What the bounds leave out, such as the sites' `c`. It is added in the log.
    offset: float = field(default=0.0, init=False)
    log: list[Stage] = field(default_factory=list, init=False)
    _clock: float = field(default_factory=time.perf_counter, init=False)

    def climb(
        self,
        stage: str,
        bounds: Bounds,
        tree: Tree,
        starts: Sequence[Values],
        hints: Hints,
        tolerance: Array,
        steps: int | None = None,
        brief: bool = False,
        restraints: Hints | None = None,
    ) -> Found:
        """Climb from each problem's best start. Parameters that are held keep their first start.

        :param steps: a budget, for a search that need not level off.
        :param brief: whether a few steps that gain little are enough to end it.
        :param restraints: hints for a first climb, whose end is then a start.
        """
        if restraints:
            first = hints | restraints, tolerance, self.maxiter, True
            starts = [
                starts[0],
                self.climb("restrained start", bounds, tree, starts, *first).values,
            ]
        coordinates, everyone = Coordinates(tree, starts[0], hints), np.arange(len(tolerance))
        if not (coordinates.axes and self.maxiter):
            nothing = np.zeros(len(everyone))
            return Found(list(starts[0]), nothing, np.ones(len(everyone), bool), nothing)

        def objective(x: Array, which: Array, gradient: bool = True) -> tuple[Array, Array, Accept]:
            bound, gradients, accept = bounds(coordinates.decode(x, which), which, gradient)
            log_prior, by_x = coordinates.pull(x, which, gradients if gradient else {})
            return bound + log_prior, by_x, accept

        points, chosen = np.stack([coordinates.encode(start) for start in starts]), 0 * everyone
        if len(starts) > 1:
            scores = np.stack([objective(point, everyone, False)[0] for point in points])
            chosen = np.nan_to_num(scores, nan=-np.inf).argmax(0)
        x, most = points[chosen, everyone], min(steps or self.maxiter, self.maxiter)
        patience = int(
            np.clip(x.shape[1] // 3, *(policy.BRIEF_PATIENCE if brief else policy.PATIENCE))
        )
        x, best, converged = maximise(
            objective, x, coordinates.reach(), tolerance, patience, most, self.on_step
        )
        self.converged = self.converged if steps else bool(converged.all())
        end = "until it levelled off" if converged.all() else f"for {most} steps"
        tried = f"{x.shape[1]} parameter(s) from {len(starts)} start(s)"
        self.note(stage, tried, best.sum(), f"start {chosen[0] + 1}, climbed {end}")
        bound = best - coordinates.pull(x, everyone, {})[0]
        return Found(coordinates.decode(x, everyone), best, converged, bound)

    def note(self, stage: str, tried: str, objective: float, kept: str) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.log.append(
            Stage(stage, tried, float(objective + self.offset), self._clock - before, kept)
        )

    def warn(self) -> None:
        if not self.converged:
            message = f"fit stopped at maxiter={self.maxiter} while its bound was still rising."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
