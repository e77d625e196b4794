"""Make modules from a batch of trained GPs and the evidence behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gpflow import functions

from ..aliases import Array
from ..blueprints.tree import Tree, as_kept
from ..core.blocks import Block, RowBlock, block_length
from ..core.bound import Solution
from ..core.condense import (
    Scatter,
    condense,
    exact_factors,
    function_moments,
    matching_factors,
    site_constant,
)
from ..core.posterior import Posterior
from ..core.prior import Prior
from ..core.site import Site
from ..core.spec import Spec
from ..core.structure import Structure
from ..core.traced import Values
from ..data.columns import Columns
from ..data.dataset import Dataset
from ..data.inputs import spread
from ..deviations.bound import panels_of, solve_deviating
from ..deviations.model import Deviations
from ..errors import NumericalError
from ..evidence.module import FrozenModule, all_inputs, identify
from ..prediction.snapshot import Snapshot
from ..privacy.guard import Exposure, Known, risks_of


def row_blocks(
    structure: Structure, data: Dataset, inducing: int, length: int | None = None
) -> list[RowBlock]:
    length = length or block_length(inducing)
    blocks = RowBlock.split(
        structure,
        data.X[None],
        data.Y[None],
        length,
        None if data.given is None else data.given[None],
    )
    if data.weights is None:
        return blocks
    weights = np.split(data.weights[:, 0], range(length, len(data.X), length))
    return [replace(block, weight=block.weight * weight) for block, weight in zip(blocks, weights)]


@dataclass(frozen=True, eq=False)
class Assembly:
    """A batch's sites, and what else its modules need, problem by problem."""

    prior: Prior
    q: Posterior
    sites: list[tuple[Site, ...]]
    constant: Array
    elbo: Array
    leverage: Array
    scatter: Array
    moments: Array
    # The tree and the values of the GPs that the modules predict with.
    tree: Tree
    values: Values
    deviations: tuple[Deviations, ...] = ()

    @classmethod
    def of_sites(
        cls,
        prior: Prior,
        q: Posterior,
        sites: list[tuple[Site, ...]],
        constant: Any,
        elbo: Any,
        leverage: Any,
        scatter: Array | None = None,
    ) -> "Assembly":
        unknown = np.zeros((prior.count, prior.structure.functions, len(Scatter._fields)))
        tree = as_kept(prior.structure.tree)
        return cls(
            prior,
            q,
            sites,
            constant,
            elbo,
            leverage,
            unknown if scatter is None else scatter,
            function_moments(prior, q),
            tree,
            prior.values,
        )

    @classmethod
    def of(
        cls, prior: Prior, q: Posterior, blocks: Sequence[Block], constant: float = 0.0
    ) -> "Assembly":
        """:param constant: the sum of the `c` of any sites among the blocks."""
        expected, factors = matching_factors(prior, q, blocks)
        return cls._condensing(prior, q, blocks, factors, expected + constant)

    @classmethod
    def solved(
        cls, prior: Prior, solution: Solution, blocks: Sequence[Block], linear: bool
    ) -> "Assembly":
        """The same, but Gaussian rows need no further pass."""
        q = solution.q
        if factors := exact_factors(prior, blocks):
            expected = solution.value + q.kl()
        else:
            expected, factors = matching_factors(prior, q, blocks)
        return cls._condensing(prior, q, blocks, factors, expected, linear)

    @classmethod
    def apart(cls, meta: Snapshot, constant: float) -> "Assembly":
        """A meta-GP with deviations, whose sites stay apart in those.

        :param constant: the sum of their `c`.
        """
        prior = meta.prior
        witnesses = [w for function in meta.deviations for w in function.witnesses]
        Z = prior.Z[0][0].copy()
        sites = (Site(Z, np.zeros((0, len(Z))), np.zeros(0)),) * len(meta.deviations)
        spreads = np.array([function.vector for function in meta.deviations])
        bound = (
            solve_deviating(prior, panels_of(meta.deviations, prior.size), spreads).value + constant
        )
        raw = constant - sum(witness.gain_in_constant for witness in witnesses)
        assembly = cls.of_sites(prior, meta.q, [sites], [raw], [bound], None)
        return replace(assembly, deviations=meta.deviations)

    @classmethod
    def _condensing(
        cls,
        prior: Prior,
        q: Posterior,
        blocks: Sequence[Block],
        factors: Values,
        expected: Array,
        linear: bool = False,
    ) -> "Assembly":
        condensed = condense(prior, blocks, factors, linear)
        sites = [condensed.of(problem) for problem in range(prior.count)]
        constant = site_constant(prior, q, condensed.sites, expected)
        elbo = expected - q.kl()
        return cls.of_sites(prior, q, sites, constant, elbo, condensed.leverage, condensed.scatter)

    def row_facts(self, problem: int, data: Dataset, known: Known | None = None) -> dict[str, Any]:
        """What a module records of the rows that it was made from."""
        targets = data.Y.T
        observed = tuple(len(y) - np.count_nonzero(np.isnan(y)) for y in targets)
        sites = self.sites[problem]
        exposure = Exposure(
            data,
            self.prior.structure,
            sites,
            all_inputs(sites),
            self.leverage[problem, : len(data.X)],
            lambda X: self.source(problem, data.columns, data.outputs).predict_f(X)[0],
            known or Known(),
        )
        return {
            "num_data": len(data.X),
            "rows": observed,
            "flat": tuple(bool(np.fmax.reduce(y) == np.fmin.reduce(y)) for y in targets),
            "learned_noise": tuple(output.learns_noise for output in self.prior.structure.outputs),
            "risks": risks_of(exposure),
            "input_sd": spread(data.X) if self._hides_slopes(len(exposure.Z), data) else None,
        }

    def _hides_slopes(self, points: int, data: Dataset) -> bool:
        mean = self.prior.structure.mean_node
        learned = mean.cls is functions.Linear and bool(mean["A"].trainable)
        return learned and points <= data.X.shape[1]

    def source(self, problem: int, columns: Columns, outputs: tuple[str, ...]) -> Snapshot:
        """The GP that a module predicts with."""
        gp = Spec(self.tree, tuple(np.array(value[problem]) for value in self.values))
        q = self.q.take(problem)
        return Snapshot(gp, self.prior.jitter, q, columns, outputs, self.deviations)

    def module(
        self,
        problem: int,
        name: str | None,
        columns: Columns,
        outputs: tuple[str, ...],
        **facts: Any,
    ) -> FrozenModule:
        constant, elbo = float(self.constant[problem]), float(self.elbo[problem])
        if not np.isfinite(constant + elbo):
            raise NumericalError(
                "The bound is not finite. Check that the kernel, mean and likelihood suit the "
                "scale of the data."
            )
        source = self.source(problem, columns, outputs)
        sites = self.sites[problem]
        facts |= {"moments": self.moments[problem].copy(), "scatter": self.scatter[problem].copy()}
        held = [witness.site for function in self.deviations for witness in function.witnesses]
        return FrozenModule(*identify(held or sites, name), source, sites, constant, elbo, **facts)
