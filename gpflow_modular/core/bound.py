"""The bound at its best `q`, and its gradient by the hyperparameters.

    L = Σ E_q[log-likelihood of each block] − KL[q ‖ p]

Gaussian evidence gives `q` in closed form, from its `Statistics`. Other rows are replaced by
Gaussian factors, which natural-gradient steps bring to agree with `q`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .. import policy
from ..aliases import Array
from ..numerics.linalg import T, diagonal
from .blocks import Block, Factors
from .posterior import Posterior
from .prior import Prior
from .projection import Passes, Projection, project
from .statistics import Statistics
from .traced import Gradients, accumulate

# The factors of each block's non-Gaussian rows: the state from which the next solve starts.
Memory = list[Factors | None]


@dataclass(frozen=True, eq=False)
class Solution:
    q: Posterior
    precision: Array
    value: Array
    memory: Memory
    gradients: Gradients


def statistics(passes: Passes[Projection], memory: Memory | None = None) -> Statistics:
    def of(index: int, view: Projection) -> Statistics:
        others = memory[index] if memory else None
        return view.statistics(view.block.factors(view.prior.values, others))

    return Statistics.total(passes.map(of))


def reducers(prior: Prior, q: Posterior) -> list[Array]:
    return [T(whitener) @ q.explained[:, i] for i, whitener in enumerate(prior.whiteners)]


def score(
    prior: Prior, passes: Passes[Projection], q: Posterior, active: Array | None = None
) -> tuple[Array, Memory, Gradients]:
    """The expected log-likelihood, the factors that match it, and the likelihood's own gradient."""
    reducing = reducers(prior, q)

    def of(index: int, view: Projection) -> tuple[Array, Factors | None, Gradients]:
        mean, var, _ = view.marginals(q, reducing)
        if not view.block.conjugate:
            var = np.maximum(var, 1e-12 * prior.variances[..., None])
        scored = view.block.score(prior.values, mean, var, active)
        return scored.value, scored.factors, scored.gradients

    value, memory, gradients = np.zeros(prior.count), [], Gradients()
    for block_value, factors, block_gradients in passes.map(of):
        value += block_value
        memory.append(factors)
        accumulate(gradients, block_gradients)
    return value, memory, gradients


def solve(
    prior: Prior,
    blocks: Sequence[Block],
    memory: Memory | None = None,
    tolerance: Array | float = 1e-7,
    gradient: bool = False,
) -> Solution:
    """Find the best `q`, to within `tolerance` nats."""
    passes = project(prior, blocks)
    conjugate = all(block.conjugate for block in blocks)
    if conjugate and not gradient:
        return _in_one_pass(prior, passes)
    if conjugate:
        q, precision = statistics(passes).closed_form(prior)
        solution = Solution(q, precision, -q.kl(), [None] * len(blocks), {})
    else:
        solution = _settle(prior, passes, memory or _first_factors(prior, passes), tolerance)
    if gradient:
        _add_gradient(prior, passes, solution, also_score=conjugate)
    return solution


def _in_one_pass(prior: Prior, passes: Passes[Projection]) -> Solution:
    """For Gaussian evidence: the bound at `v = 0`, plus what the best `q` gains on that."""
    values = []

    def of(index: int, view: Projection) -> tuple[Array, Statistics]:
        value = view.block.score(prior.values, view.mean, view.unexplained()).value
        return value, view.statistics(view.block.factors(prior.values, None))

    def parts() -> Iterator[Statistics]:
        for value, part in passes.map(of):
            values.append(value)
            yield part

    sums = Statistics.total(parts())
    q, precision = sums.closed_form(prior)
    return Solution(q, precision, np.sum(values, 0) + sums.gain(q), [None] * len(values), {})


def unexplained(
    prior: Prior, blocks: Sequence[Block], memory: Memory | None
) -> tuple[Array, Array]:
    """Each function's prior variance that `Z` cannot represent, as a mean over the observations
    weighted by their precision, and the nats that it costs the bound. Both are `[B, J]`."""

    def of(index: int, view: Projection) -> Array:
        beta = np.abs(view.block.factors(prior.values, memory[index] if memory else None)[:, 0])
        sums = np.zeros((2, prior.count, prior.structure.functions))
        sums[:, :, list(view.block.functions)] = beta.sum(2), np.sum(beta * view.unexplained(), 2)
        return sums

    precision, weighted = np.sum(list(project(prior, blocks).map(of)), 0)
    return np.where(precision > 0, weighted / precision, 0), 0.5 * weighted


def _add_gradient(
    prior: Prior, passes: Passes[Projection], solution: Solution, also_score: bool
) -> None:
    """At the best `q`, its own dependence on the hyperparameters adds nothing to the gradient."""
    q, reducing = solution.q, reducers(prior, solution.q)

    def of(index: int, view: Projection) -> tuple[Array | float, Gradients]:
        mean, var, kept = view.marginals(q, reducing)
        beta, t = view.block.factors(prior.values, solution.memory[index]).swapaxes(0, 1)
        gradients = view.pull(q, t - beta * mean, beta, kept)
        if not also_score:
            return 0.0, gradients
        scored = view.block.score(prior.values, mean, var)
        accumulate(gradients, scored.gradients)
        return scored.value, gradients

    for value, gradients in passes.map(of):
        solution.value[:] += value
        accumulate(solution.gradients, gradients)
    for i, whitener in enumerate(prior.whiteners):
        # By K_ZZ it is −½ L⁻ᵀ (μμᵀ + S⁻¹ + S − 2I) L⁻¹.
        inner = q.mean[:, i, :, None] * q.mean[:, i, None] + solution.precision[:, i]
        inner -= q.explained[:, i] + np.eye(prior.size)
        accumulate(solution.gradients, prior.pull(i, -0.5 * T(whitener) @ inner @ whitener))


def _first_factors(prior: Prior, passes: Passes[Projection]) -> Memory:
    """Factors that hold `f` at the prior mean, from where every likelihood is finite."""

    def of(index: int, view: Projection) -> Factors | None:
        if view.block.conjugate:
            return None
        var = np.broadcast_to(1e-2 * np.minimum(prior.variances, 1)[..., None], view.mean.shape)
        factors = view.block.score(prior.values, view.mean, var).factors
        assert factors is not None
        beta = np.abs(factors[:, 0])
        return np.stack([beta, beta * view.mean], 1)

    return list(passes.map(of))


def _settle(
    prior: Prior, passes: Passes[Projection], memory: Memory, tolerance: Array | float
) -> Solution:
    """Natural-gradient ascent. Each problem halves its own step whenever its bound falls."""

    def solved(memory: Memory) -> tuple[Posterior, Array]:
        return statistics(passes, memory).closed_form(prior)

    def scored(memory: Memory, q: Posterior, precision: Array) -> tuple[Solution, Memory]:
        value, targets, gradients = score(prior, passes, q, active)
        return Solution(q, precision, value - q.kl(), memory, gradients), targets

    active, step = np.ones(prior.count, bool), np.ones(prior.count)
    best, targets = scored(memory, *solved(memory))
    if (lost := ~np.isfinite(best.value)).any():  # negative curvature can break a warm start
        memory = _choose(lost, _first_factors(prior, passes), memory)
        best, targets = scored(memory, *solved(memory))
        active = np.isfinite(best.value)
    for _ in range(policy.INNER_STEPS):
        if not active.any():
            break
        share = step[:, None, None, None]
        moved = [a if a is None else a + share * (b - a) for a, b in zip(best.memory, targets)]
        q, precision = solved(moved)
        # A step gains about the distance that it moves `q`, so the last one need not be scored.
        distance = _divergence(best.q, q, precision)
        last = active & (distance < tolerance * step**2)
        best = _choose(
            last, Solution(q, precision, best.value + distance, moved, best.gradients), best
        )
        active &= ~last
        if not active.any():
            break
        trial, trial_targets = scored(moved, q, precision)
        gain = trial.value - best.value
        better = active & (gain > 0)
        best, targets = _choose(better, trial, best), _choose(better, trial_targets, targets)
        active &= ~(np.abs(gain) < tolerance * step) & (step > 1e-6)
        step = np.where(better, np.minimum(1.3 * step, 1), step / 2)
    return best


def _divergence(old: Posterior, new: Posterior, precision: Array) -> Array:
    """`KL[old ‖ new]`, given the precision of `new`."""
    shift, size = (new.mean - old.mean)[..., None], old.mean.shape[-1]
    second_moment = np.eye(size) - old.explained + shift * T(shift)
    log_ratio = np.log(diagonal(new.root) / diagonal(old.root)).sum(2)
    return np.sum(0.5 * (np.sum(precision * second_moment, (2, 3)) - size) + log_ratio, 1)


def _choose(mask: Array, new, old):  # type: ignore[no-untyped-def]
    """`new` for the problems in `mask` and `old` for the rest, through any nesting."""
    if new is None or mask.all():
        return new
    if not mask.any():
        return old
    if isinstance(new, np.ndarray):
        return np.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, old)
    if isinstance(new, list):
        return [_choose(mask, a, b) for a, b in zip(new, old)]
    if isinstance(new, dict):
        return {key: _choose(mask, new[key], old[key]) for key in new}
    fields = new.__dataclass_fields__
    return type(new)(*(_choose(mask, getattr(new, name), getattr(old, name)) for name in fields))
