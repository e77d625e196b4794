"""The bounds of a batch of GPs, as a search wants them."""

from collections.abc import Callable, Sequence

import numpy as np

from .. import policy
from ..aliases import Array
from ..numerics.threads import each
from .blocks import Block
from .bound import Memory, Solution, solve
from .prior import Prior
from .structure import Structure
from .traced import Gradients, Values

Accept = Callable[[Array], None]
# (values, which problems, with gradient?) -> bounds, gradients by slot, and a callback that is
# told which of the points the search accepted.
Bounds = Callable[[Values, Array, bool], tuple[Array, Gradients, Accept]]


class Problems:
    """The bounds of a batch of GPs on their evidence. Each solve starts from the last accepted."""

    def __init__(
        self, structure: Structure, blocks: Sequence[Block], jitter: float, tolerance: Array
    ) -> None:
        self.structure, self.blocks, self.jitter = structure, blocks, jitter
        self.tolerance = tolerance
        self.memory: Memory | None = None
        # The entries of a trainable `W` that the search moves.
        self.free_mixing: Array | bool = True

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
        step = max(policy.BATCH_ENTRIES // entries, 1)
        return [slice(start, start + step) for start in range(0, count, step)]

    def solve(
        self, values: Values, which: Array, gradient: bool = False, tolerance: float | None = None
    ) -> tuple[Prior, Solution]:
        prior = Prior(self.structure, values, self.jitter, gradient and self.free_mixing)
        limit = self.tolerance[which] if tolerance is None else tolerance
        return prior, solve(prior, self.blocks_of(which), self.memory_of(which), limit, gradient)

    def memory_of(self, which: Array) -> Memory | None:
        return self.memory and [f if f is None else f[which] for f in self.memory]

    def blocks_of(self, which: Array) -> Sequence[Block]:
        whole = len(which) == len(self.tolerance)
        return self.blocks if whole else [block.take(which) for block in self.blocks]
