"""L-BFGS for many independent problems at once, each with its own history and line search."""

from collections.abc import Callable

import numpy as np

from ..aliases import Array
from .linalg import T

# (points, which problems) -> values, gradients, and a callback told which points were accepted.
Objective = Callable[[Array, Array], tuple[Array, Array, Callable[[Array], None]]]


def maximise(
    objective: Objective,
    x: Array,
    reach: Array,
    tolerance: Array,
    patience: int,
    maxiter: int,
    on_step: Callable[[], object],
) -> tuple[Array, Array, Array]:
    """Climb from `x [B, P]`, by at most `reach` a step in each coordinate.

    A problem has converged when its last `patience` steps together gained less than `tolerance`.
    Returns the points, their values, and which converged within `maxiter` steps.
    """
    count, size = x.shape
    x = x.copy()
    value, gradient, accept = objective(x, np.arange(count))
    active = np.isfinite(value) & np.isfinite(gradient).all(1)
    accept(active)
    history = _History(count, size, depth=min(2 * size, 30))
    history.scale[:] = 1 / np.maximum(np.abs(gradient).max(1), 1)
    gains = np.full((count, patience), np.inf)
    steps, converged = np.zeros(count, int), np.zeros(count, bool)
    move = _shorten(history.scale[:, None] * gradient, reach)

    while (which := np.flatnonzero(active)).size:
        new_value, new_gradient, accept = objective(x[which] + move[which], which)
        gain, promised = new_value - value[which], np.sum(move[which] * gradient[which], 1)
        good = (gain >= 1e-4 * promised) & np.isfinite(gain) & np.isfinite(new_gradient).all(1)
        accept(good)

        back, on = which[~good], which[good]
        parabola = np.nan_to_num(0.5 * promised / (promised - gain), nan=0.1)
        move[back] *= np.clip(parabola[~good], 0.1, 0.5)[:, None]
        converged[back] = ~(promised[~good] > 0.1 * tolerance[back] / patience)

        history.record(on, move[on], gradient[on] - new_gradient[good])
        x[on] += move[on]
        value[on], gradient[on] = new_value[good], new_gradient[good]
        gains[on, steps[on] % patience] = gain[good]
        steps[on] += 1
        move[on] = _shorten(history.direction(on, gradient[on]), reach[on])
        ahead = np.sum(move[on] * gradient[on], 1)
        converged[on] = np.maximum(gains[on].sum(1), ahead) < tolerance[on]
        active &= ~converged & (steps < maxiter)
        on_step()
    return x, value, converged


def _shorten(move: Array, reach: Array) -> Array:
    return move / np.maximum(np.max(np.abs(move) / reach, 1, keepdims=True), 1)


class _History:
    """The latest steps and gradient changes of each problem, newest first."""

    def __init__(self, count: int, size: int, depth: int) -> None:
        self.steps, self.changes = np.zeros((2, count, depth, size))
        self.weights, self.scale = np.zeros((count, depth)), np.ones(count)

    def record(self, which: Array, step: Array, change: Array) -> None:
        curvature, norm = np.sum(step * change, 1), np.sum(change * change, 1)
        curved = curvature > 1e-10 * np.sqrt(norm * np.sum(step * step, 1))
        # Where the slope only grew, the history misleads: drop it and stride further.
        self.scale[which[~curved]] *= 4
        self.weights[which[~curved]] = 0
        which = which[curved]
        self.scale[which] = (curvature / norm)[curved]
        for past, new in (self.steps, step), (self.changes, change), (self.weights, 1 / curvature):
            past[which, 1:] = past[which, :-1]
            past[which, 0] = new[curved]

    def direction(self, which: Array, gradient: Array) -> Array:
        """The two-loop recursion, with each loop as one triangular system."""
        depth, move = np.count_nonzero(self.weights[which].any(0)), gradient[..., None]
        steps, changes = self.steps[which, :depth], self.changes[which, :depth]
        weights, overlaps = self.weights[which, :depth, None], steps @ T(changes)
        first = np.eye(depth) + weights * np.tril(overlaps, -1)
        shares = np.linalg.solve(first, weights * (steps @ move))
        move = self.scale[which, None, None] * (move - T(changes) @ shares)
        second = np.eye(depth) + weights * np.triu(T(overlaps), 1)
        shares = np.linalg.solve(second, shares - weights * (changes @ move))
        return (move + T(steps) @ shares)[..., 0]
