"""Empty cells in a column that has no input to mark them, as few rows or none had any."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..aliases import Numbers
from ..numerics.ops import Ops


class Gaps(NamedTuple):
    """Such a cell is taken to be anywhere among the inducing points `Z`."""

    ops: Ops
    Z: Numbers

    @property
    def centre(self) -> Numbers:
        return self.ops.mean(self.Z, 0)

    def filled(self, X: Numbers) -> Numbers:
        return self.ops.where(self.ops.isnan(X), self.centre, X)

    def marginals(
        self, function: Callable[[Numbers], Sequence[Numbers]], X: Numbers
    ) -> list[Numbers]:
        """`function(X [n, D])`, a mean, a variance and any more, with the doubt that they add."""
        ops, rows = self.ops, self.ops.shape(X)[0]
        cells, X = ops.argwhere(ops.isnan(X)), self.filled(X)
        variances = ops.mean((self.Z - self.centre) ** 2, 0)
        steps = ops.gather(ops.eye_like(X) * ops.sqrt(variances), cells[:, 1])
        start = ops.gather(X, cells[:, 0])
        mean, var, *rest = function(ops.concatenate([X, start + steps, start - steps], 0))
        up, down = ops.split(mean[rows:], 2, 0)
        var = ops.add_at(var[:rows], cells[:, 0], (up - down) ** 2 / 4)
        return [mean[:rows], var, *(part[:rows] for part in rest)]
