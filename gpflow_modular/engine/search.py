"""Maximise the bound over the hyperparameters, for a batch of problems."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..blueprint import Tree
from ..inputs import Array
from .blocks import BATCH_ENTRIES, Block
from .bound import Memory, Solution, solve
from .coordinates import Coordinates, Hints
from .lbfgs import maximise
from .prior import Prior
from .structure import Structure
from .threads import each
from .traced import Gradients, Values

Accept = Callable[[Array], None]
# (values, which problems, with gradient?) -> bounds, gradients by slot, and a callback that is
# told which of the points the search accepted.
Evaluate = Callable[[Values, Array, bool], tuple[Array, Gradients, Accept]]


class Problems:
    """The bounds of a batch of GPs on their evidence. Each solve starts from the last accepted."""

    def __init__(
        self, structure: Structure, blocks: Sequence[Block], jitter: float, tolerance: Array
    ) -> None:
        self.structure, self.blocks, self.jitter = structure, blocks, jitter
        self.tolerance = tolerance
        self.memory: Memory | None = None

    def __call__(
        self, values: Values, which: Array, gradient: bool
    ) -> tuple[Array, Gradients, Accept]:
        def run(span: slice) -> tuple[Array, Gradients, Memory]:
            _, solution = self.solve([value[span] for value in values], which[span], gradient)
            return solution.value, solution.gradients, solution.memory

        bounds, gradients, memories = zip(*each(run, self.spans(values, len(which))))

        def accept(good: Array) -> None:
            new = [f[0] if f[0] is None else np.concatenate(f) for f in zip(*memories)]
            self.memory = self.memory or new
            for kept, factors in zip(self.memory, new):
                if kept is not None and factors is not None:
                    kept[which[good]] = factors[good]

        joined = {key: np.concatenate([g[key] for g in gradients]) for key in gradients[0]}
        return np.concatenate(bounds), joined, accept

    def spans(self, values: Values, count: int) -> list[slice]:
        """Runs of problems that are small enough to work on at once."""
        size = values[self.structure.inducing[0]].shape[1]
        entries = size * (size + sum(block.points.shape[1] for block in self.blocks))
        step = max(BATCH_ENTRIES // entries, 1)
        return [slice(start, start + step) for start in range(0, count, step)]

    def solve(
        self, values: Values, which: Array, gradient: bool = False, tolerance: float | None = None
    ) -> tuple[Prior, Solution]:
        prior = Prior(self.structure, values, self.jitter)
        limit = self.tolerance[which] if tolerance is None else tolerance
        return prior, solve(prior, self.blocks_of(which), self.memory_of(which), limit, gradient)

    def memory_of(self, which: Array) -> Memory | None:
        return self.memory and [f if f is None else f[which] for f in self.memory]

    def blocks_of(self, which: Array) -> Sequence[Block]:
        whole = len(which) == len(self.tolerance)
        return self.blocks if whole else [block.take(which) for block in self.blocks]


@dataclass(frozen=True)
class Found:
    values: list[Array]
    objective: Array
    converged: Array
    # The objective without its priors.
    bound: Array


def search(
    evaluate: Evaluate,
    tree: Tree,
    starts: Sequence[Values],
    hints: Hints,
    tolerance: Array,
    maxiter: int,
    on_step: Callable[[], Any] = lambda: None,
) -> Found:
    """Climb from each problem's best start. Parameters that are held keep their first start."""
    coordinates = Coordinates(tree, starts[0], hints)
    everyone = np.arange(len(tolerance))
    if not coordinates.axes:
        nothing = np.zeros(len(everyone))
        return Found(list(starts[0]), nothing, np.ones(len(everyone), bool), nothing)

    def objective(x: Array, which: Array, gradient: bool = True) -> tuple[Array, Array, Accept]:
        bound, gradients, accept = evaluate(coordinates.decode(x, which), which, gradient)
        log_prior, by_x = coordinates.pull(x, which, gradients if gradient else {})
        return bound + log_prior, by_x, accept

    points = np.stack([coordinates.encode(start) for start in starts])
    x = points[0]
    if len(starts) > 1:
        scores = np.stack([objective(point, everyone, False)[0] for point in points])
        x = points[np.nan_to_num(scores, nan=-np.inf).argmax(0), everyone]
    patience = int(np.clip(x.shape[1] // 3, 2, 10))
    x, best, converged = maximise(
        objective, x, coordinates.reach(), tolerance, patience, maxiter, on_step
    )
    bound = best - coordinates.pull(x, everyone, {})[0]
    return Found(coordinates.decode(x, everyone), best, converged, bound)
