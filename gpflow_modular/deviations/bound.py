"""The bound with the deviations integrated out, at its best `q`, and its gradient.

Integrating them out widens a site's noise to `C = I + R (Kʰ + K − Q) Rᵀ`. Whitened by that, the
site is an ordinary one with nothing left unexplained, so `q` keeps its closed form.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .. import policy
from ..aliases import Array
from ..core.blocks import block_length
from ..core.conditional import Conditional
from ..core.covariance import INPUT
from ..core.posterior import Posterior
from ..core.prior import Prior
from ..core.projection import Passes
from ..core.site import alike_in_size
from ..core.statistics import Statistics
from ..core.traced import Gradients, accumulate
from ..numerics.linalg import T, diagonal
from ..numerics.ops import NUMPY
from .formulas import NUGGET, own_covariance, rough_rates, squared_gaps, whitened
from .model import Deviations, Spread
from .witness import Stack

SPREAD = "spread"


@dataclass(frozen=True, eq=False)
class Panel:
    """Sites of one function that are worked on together."""

    function: int
    stack: Stack

    @property
    def points(self) -> Array:
        return self.stack.Z.reshape(1, -1, self.stack.Z.shape[2])

    @cached_property
    def own_covariance(self) -> Array:
        return own_covariance(NUMPY, self.stack.kernel, self.stack.Z, self.stack.Z)


def panels_of(by_function: Sequence[Deviations], inducing: int) -> list[Panel]:
    """:param by_function: the deviations of each function."""
    return [
        Panel(function, Stack.of([deviations.witnesses[k] for k in group], deviations.usual))
        for function, deviations in enumerate(by_function)
        for group in alike_in_size(
            [w.site for w in deviations.witnesses],
            max(block_length(inducing) // 4, policy.SITE_ROWS),
        )
    ]


@dataclass(frozen=True, eq=False)
class Solved:
    q: Posterior
    value: float
    # By slot, and by each function's `Spread` under the key `SPREAD`.
    gradients: Gradients


def solve_deviating(
    prior: Prior, panels: Sequence[Panel], spreads: Array | None, gradient: bool = False
) -> Solved:
    """:param spreads: `[J, ·]`. With None, the sites see the span of `Z*` and nothing else."""
    width = prior.size * len(prior.Z) if gradient else 1 << 30  # one pass need keep nothing
    passes = Passes(lambda panel: _View(prior, panel, spreads), panels, width // 4)
    misfits: list[float] = []

    def statistics() -> Iterator[Statistics]:
        for misfit, part in passes.map(lambda _, view: view.statistics()):
            misfits.append(misfit)
            yield part

    sums = Statistics.total(statistics())
    q, _ = sums.closed_form(prior)
    value = sum(misfits) + sums.gain(q)[0]
    gradients: Gradients = {}
    if gradient:
        covariances = (q.root @ T(q.root))[0]
        for by_slot in passes.map(lambda _, view: view.pull(q.mean[0], covariances)):
            accumulate(gradients, by_slot)
        for i, (whitener,) in enumerate(prior.whiteners):
            # At the best q a turn of the features changes nothing, so their part is symmetric.
            inner = gradients.pop(f"{INPUT} {i}", 0 * whitener)
            by_covariance = -0.25 * whitener.T @ (inner + inner.T) @ whitener
            accumulate(gradients, prior.pull(i, by_covariance[None]))
    return Solved(q, float(value), gradients)


class _View:
    """A panel at given hyperparameters. By latent: `V = L⁻¹ K_*Z` as `[K, m, M]`, and `R̃ V`."""

    def __init__(self, prior: Prior, panel: Panel, spreads: Array | None) -> None:
        self.prior, self.panel, self.spreads = prior, panel, spreads
        shared, stack = Conditional.of(prior).function(panel.function), panel.stack
        self.latents, self.loadings = prior.latents_of([panel.function]), shared.loadings
        self.V, self.left, self._pulls = [], [], []
        noise = np.zeros((*stack.Z.shape[:2], stack.Z.shape[1]))
        for i, loading in zip(self.latents, self.loadings):
            kernel = prior.structure.covariances[i]
            between, pull = kernel.between(prior.values, prior.Z[i], panel.points)
            V = (between[0].T @ prior.whiteners[i][0].T).reshape(*stack.Z.shape[:2], -1)
            self.V.append(V)
            if spreads is not None:
                (K,), pull_within = kernel.within(prior.values, stack.Z[None])
                self.left.append(K - V @ T(V))
                diagonal(self.left[-1])[:] += NUGGET * diagonal(K)
                noise += loading**2 * self.left[-1]
                self._pulls.append((pull, pull_within))
        if spreads is not None:
            self.spread = spread = Spread.of(spreads[panel.function])
            self.rates = rough_rates(stack.kernel, spread)
            self.gaps = np.sqrt(squared_gaps(NUMPY, self.rates, stack.Z, stack.Z))
            self.rough = stack.variance[:, None, None] * np.exp(-self.gaps)
            noise += (
                spread.offset + spread.smooth * panel.own_covariance + spread.rough * self.rough
            )
        self.site, self.log_scale = whitened(shared, stack, noise)
        self.A = [self.site.R @ V for V in self.V]

    def statistics(self) -> tuple[float, Statistics]:
        sums = Statistics()
        A, y, W = [part.reshape(-1, part.shape[2]) for part in self.A], self.site.y, self.loadings
        for a, i in enumerate(self.latents):
            sums.shift[i] = W[a] * (y.ravel() @ A[a])[None]
            for b, k in enumerate(self.latents[: a + 1]):
                if a == b or W[a] * W[b]:
                    sums.precision[i, k] = W[a] * W[b] * (A[a].T @ A[b])[None]
        return self.log_scale.sum() - 0.5 * np.sum(y * y), sums

    def pull(self, means: Array, covariances: Array) -> Gradients:
        """The gradient at fixed `q`. Under `INPUT` and a latent is that by `V`, times `Vᵀ`."""
        prior, R, W, structure = self.prior, self.site.R, self.loadings, self.prior.structure
        misfit = self.site.y - sum(w * A @ means[i] for i, w, A in zip(self.latents, W, self.A))
        alpha = T(R) @ misfit[..., None]
        pulled = [T(R) @ A for A in self.A]
        doubted = [
            (part.reshape(-1, prior.size) @ covariances[i]).reshape(part.shape)
            for i, part in zip(self.latents, pulled)
        ]
        by_noise = alpha * T(alpha) - T(R) @ R
        for w, left, right in zip(W, doubted, pulled):
            by_noise += w * w * (left @ T(right))
        by_noise *= 0.5

        function = self.panel.function
        gradients = structure.mean(prior.values, self.panel.points, [function])[1](
            alpha.reshape(1, 1, -1)
        )
        gradients[SPREAD] = self._by_spread(by_noise)
        by_W = np.zeros_like(prior.W)
        for a, (i, w, V) in enumerate(zip(self.latents, W, self.V)):
            by_V = w * alpha * means[i] - w * w * (doubted[a] + 2 * by_noise @ V)
            by_V, flat = by_V.reshape(-1, prior.size), V.reshape(-1, prior.size)
            pull, pull_within = self._pulls[a]
            by_slot = pull((prior.whiteners[i][0].T @ by_V.T)[None])
            by_slot[structure.inducing[i]] = by_slot.pop(INPUT)
            by_slot[f"{INPUT} {i}"] = by_V.T @ flat
            accumulate(gradients, by_slot)
            accumulate(gradients, pull_within(w * w * by_noise[None]))
            if structure.mixing is not None:
                by_W[0, function, i] = alpha.ravel() @ flat @ means[i] + w * (
                    2 * np.vdot(by_noise, self.left[a]) - np.vdot(doubted[a], V)
                )
        if structure.mixing is not None:
            gradients[structure.mixing] = by_W
        return gradients

    def _by_spread(self, by_noise: Array) -> Array:
        assert self.spreads is not None
        Z, by_rough = self.panel.stack.Z, by_noise * self.rough
        slopes = np.where(self.gaps > 1e-6, by_rough / self.gaps, 0)
        z = (Z - Z[:, :1]) * self.rates[:, None]
        by_rates = 2 * np.sum(z * (slopes.sum(2)[..., None] * z - slopes @ z), (0, 1))
        gradient = np.zeros_like(self.spreads)
        gradient[self.panel.function] = [
            by_noise.sum(),
            np.vdot(by_noise, self.panel.own_covariance),
            by_rough.sum(),
            *self.spread.rough * by_rates / self.spread.stretch,
        ]
        return gradient
