"""What each module adds to a meta-GP, and whether it agrees with the others. No data is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .. import policy
from ..aliases import Array
from ..core.conditional import Conditional
from ..core.site import Site
from ..data.inputs import spread
from ..deviations.formulas import condition
from ..deviations.witness import Stack, Witness
from ..evidence.evidence import Evidence
from ..fitting.meta.levels import unresolved_shares
from ..numerics.linalg import T, cholesky, diagonal, invert_lower
from ..numerics.threads import each
from ..prediction.snapshot import Snapshot
from . import conflict

# A site's witnesses, by function.
Testimony = dict[int, Witness]


@dataclass(frozen=True)
class _Seen:
    """Sites of one shape, as `y = A v + e` with `v` the whitened inducing values and unit noise."""

    A: Array  # [K, r, Q M]
    y: Array
    # What raising each function by 1 would add to `y`, `[K, r, functions]`.
    level: Array
    # The covariance of all that is local. With deviations it is part of `e`, and else left out.
    local: Array
    unrepresented: Array


def report(snapshot: Snapshot, evidence: Evidence) -> pd.DataFrame:
    by_name: dict[tuple[str, str], Testimony] = {}
    for name, output in zip(snapshot.outputs, snapshot.structure.outputs):
        for member in evidence.members.get(name, []):
            for function, witnesses in enumerate(member.witnesses, output.functions.start):
                for witness in witnesses:
                    by_name.setdefault((member.module.name, witness.name), {})[function] = witness
    sites = _Sites(snapshot, list(by_name.values()))
    information, influence, offset, unrepresented, scores = sites.measure(
        np.ones(len(by_name), bool)
    )
    scores = conflict.blamed(scores, lambda kept: sites.measure(kept)[-1])
    table = pd.DataFrame(
        {
            "information": information,
            "influence": influence,
            "offset": offset,
            "offset_sd": [1 / np.linalg.norm(w.weighed.R.sum(1)) for w in sites.first_witnesses],
            "conflict": scores,
            "flagged": scores > conflict.threshold(len(scores)),
            "unrepresented": unrepresented,
            "coarse": sites.coarse(),
        }
    )
    # A frozen meta-GP with deviations holds several sites, and is as suspect as the worst.
    summaries = dict.fromkeys(table, "max") | {"information": "sum", "offset": "mean"}
    table = table.groupby(np.array([module for module, _ in by_name], object)).agg(summaries)
    table = table.reindex(pd.Index([module.name for module in evidence.modules], name="module"))
    table.insert(0, "rows", pd.array([module.num_data for module in evidence.modules], "Int64"))
    if any(budgets := [module.privacy for module in evidence.modules]):
        for name in "epsilon", "delta":
            table[name] = [getattr(budget, name, np.nan) for budget in budgets]
    return table


class _Sites:
    def __init__(self, snapshot: Snapshot, sites: Sequence[Testimony]) -> None:
        self.snapshot, self.sites, prior = snapshot, sites, snapshot.prior
        self.shared = Conditional.of(prior).functions
        self.first_witnesses = [next(iter(site.values())) for site in sites]
        self.size = prior.size * len(prior.Z)
        self.most_variance = [
            policy.MOST_OWN_VARIANCE
            * np.median([w.kernel.variance for w in deviations.witnesses] or 0)
            for deviations in snapshot.deviations
        ]
        alike: dict[tuple[tuple[int, int], ...], list[int]] = {}
        for k, site in enumerate(sites):
            alike.setdefault(tuple((j, len(w.site.Z)) for j, w in site.items()), []).append(k)
        # Runs of sites of one shape, each short enough to work on at once.
        steps = (
            (places, max(2048 // sum(m for _, m in shape), 1)) for shape, places in alike.items()
        )
        self.groups = [
            places[i : i + step] for places, step in steps for i in range(0, len(places), step)
        ]

    def measure(self, kept: Array) -> Sequence[Array]:
        """Information, influence, offset, the unrepresented share and conflict, against `kept`."""

        def sums(group: list[int]) -> tuple[Array, Array]:
            seen = self._see(group)
            A, y = seen.A[kept[group]].reshape(-1, self.size), seen.y[kept[group]].ravel()
            return A.T @ A, y @ A

        precision, shift = np.eye(self.size), np.zeros(self.size)
        for group_precision, group_shift in each(sums, self.groups):
            precision += group_precision
            shift += group_shift
        root = invert_lower(cholesky(precision[None]))[0].T
        mean = root @ (shift @ root)
        measures = self._by_site(lambda group: self._left_out(group, root, mean, kept[group]))
        if not self.snapshot.deviations:
            return list(measures)
        first = self.first_witnesses
        variance = [
            w.learned_noise * (not w.flat) * (w.moments[1] + w.scatter.residual) for w in first
        ]
        outputs, rows = np.array(
            [[next(iter(site)) for site in self.sites], [w.rows for w in first]]
        )
        scores = conflict.against_spread(measures[4:8:2], measures[5:8:2], kept)
        for alike in (outputs == output for output in np.unique(outputs[kept])):
            gains = conflict.against_gains(measures[8, alike], measures[9, alike], kept[alike])
            scales = conflict.against_scales(np.array(variance)[alike], rows[alike], kept[alike])
            scores[alike] = np.max([scores[alike], gains, scales], 0)
        return *measures[:4], scores

    def coarse(self) -> Array:
        """Whether a site's points are too few: by its residuals, or else by the meta's kernel."""
        coarse = self._by_site(self._strays)
        for function in range(len(self.shared)):
            places = [k for k, site in enumerate(self.sites) if function in site]
            if witnesses := [self.sites[k][function] for k in places]:
                unseen = unresolved_shares(witnesses) * [
                    witness.scatter.residual for witness in witnesses
                ]
                levels, variances = np.transpose([witness.moments for witness in witnesses])
                coarse[places] |= unseen > policy.COARSE_SHARE * (
                    unseen + variances.mean() + levels.var()
                )
        return coarse

    def _by_site(self, of_group: Callable[[list[int]], Array]) -> Array:
        by_group = np.concatenate(list(each(of_group, self.groups)), -1)
        return by_group[..., np.argsort(np.concatenate(self.groups))]

    def _left_out(self, group: list[int], root: Array, mean: Array, kept: Array) -> Array:
        """:param root: `L⁻ᵀ` with `L Lᵀ` the precision of `v` given the sites that are kept."""
        seen = self._see(group)
        whitened = (seen.A.reshape(-1, self.size) @ root).reshape(seen.A.shape)
        leverage, directions = np.linalg.eigh(whitened @ T(whitened))
        residual = ((seen.y - seen.A @ mean)[:, None] @ directions)[:, 0]
        # The variance of each pseudo-observation given the other sites, beside its unit noise.
        inflation = np.where(kept[:, None], 1 / np.maximum(1 - leverage, 1e-15), 1 + leverage)
        along = np.where(kept[:, None], inflation, 1) * residual
        surprise, level = directions @ along[..., None], seen.level
        precision = (directions / inflation[:, None]) @ T(directions)
        first = precision @ level[..., :1]
        measures = [
            0.5 * np.log(inflation).sum(1),
            np.sqrt(np.maximum(np.sum(leverage * along**2, 1), 0)),
            np.sum(first * surprise, (1, 2)) / (np.sum(first * level[..., :1], (1, 2)) + 1e-300),
            seen.unrepresented,
        ]
        if self.snapshot.deviations:
            level = level / (np.linalg.norm(level, axis=1, keepdims=True) + 1e-150)
            for deviation in level @ T(level), seen.local:
                measures += conflict.size_along(surprise, precision, deviation)
            pull = (T(whitened) @ surprise)[..., 0] @ root.T
            measures += self._gains(group, mean - kept[:, None] * pull)
        else:
            covariance = (directions * inflation[:, None]) @ T(directions) + seen.local
            measures.append(
                conflict.against_noise(surprise, covariance, seen.A @ T(seen.A) + seen.local)
            )
        return np.stack(measures)

    def _gains(self, group: list[int], means: Array) -> tuple[Array, Array]:
        """The slope of each site's first function on the others' `means` of `v`, and its error."""
        function, prior = next(iter(self.sites[group[0]])), self.snapshot.prior
        shared = self.shared[function]
        Z, R, y = Site.stack([self.sites[k][function].weighed for k in group]).arrays
        means = means.reshape(len(Z), -1, prior.size)[:, prior.latents_of([function])].reshape(
            len(Z), -1, 1
        )
        shape = (R @ (shared.mean(Z)[..., None] + shared.features(Z) @ means))[..., 0]
        level = R.sum(2) / (np.linalg.norm(R.sum(2), axis=1, keepdims=True) + 1e-150)
        shape -= level * np.sum(level * shape, 1, keepdims=True)
        size = np.sum(shape**2, 1) + 1e-6
        return np.sum(shape * y, 1) / size, size**-0.5

    def _see(self, group: list[int]) -> _Seen:
        functions, prior = list(self.sites[group[0]]), self.snapshot.prior
        parts = [self._of_function(j, [self.sites[k][j] for k in group]) for j in functions]
        ends = np.cumsum([y.shape[1] for _, y, *_ in parts])
        A = np.zeros((len(group), ends[-1], len(prior.Z), prior.size))
        level, local = np.zeros((*A.shape[:2], len(parts))), np.zeros((*A.shape[:2], ends[-1]))
        for i, (function, end, (R, y, features, covariance, _)) in enumerate(
            zip(functions, ends, parts)
        ):
            rows = slice(end - y.shape[1], end)
            A[:, rows, prior.latents_of([function])] = (R @ features).reshape(
                *y.shape, -1, prior.size
            )
            level[:, rows, i], local[:, rows, rows] = R.sum(2), R @ covariance @ T(R)
        y = np.concatenate([part[1] for part in parts], 1)
        represented, whole = np.sum([part[4] for part in parts], 0)
        return _Seen(
            A.reshape(*y.shape, -1), y, level, local, np.maximum(1 - represented / whole, 0)
        )

    def _of_function(self, function: int, witnesses: list[Witness]) -> tuple[Array, ...]:
        """`R`, the residual `y`, the features, the local covariance, and two sums of variances."""
        shared = self.shared[function]
        Z, R, y = Site.stack([witness.weighed for witness in witnesses]).arrays
        features, K = shared.features(Z), shared.covariance(Z)
        variances = np.array([np.sum((R @ features) ** 2, (1, 2)), np.sum(R @ K * R, (1, 2))])
        if not self.snapshot.deviations:
            residual = y - (R @ shared.mean(Z)[..., None])[..., 0]
            return R, residual, features, K - features @ T(features), variances
        deviations = self.snapshot.deviations[function]
        stack = Stack.of(witnesses, deviations.usual)
        stack = stack._replace(
            variance=np.minimum(stack.variance * stack.own_share, self.most_variance[function])
        )
        site = condition(shared, deviations.spread, stack)
        return site.stack.R, site.stack.y, features, site.local, variances

    def _strays(self, group: list[int]) -> Array:
        """Whether the meta-GP's kernel lets `f` stray far between a site's own points."""
        coarse, prior = np.zeros(len(group), bool), self.snapshot.prior
        for function in self.sites[group[0]]:
            witnesses = [self.sites[k][function] for k in group]
            Z = np.stack([witness.site.Z for witness in witnesses])
            unmeasured = np.array(
                [witness.own_noise is None or not witness.scatter.echo for witness in witnesses]
            )
            if (size := Z.shape[1]) < 2 or not unmeasured.any():
                continue
            scaled = (Z - Z[:, :1]) / np.where((sd := spread(Z)) > 0, sd, 1)[:, None]
            gaps = np.sum(scaled**2, 2)[:, None] - 2 * scaled @ T(scaled)
            diagonal(gaps)[:] = np.inf
            between = (Z + np.take_along_axis(Z, gaps.argmin(2)[..., None], 1)) / 2
            K = self.shared[function].covariance(np.concatenate([Z, between], 1))
            variance = prior.variances[0, function]
            inverse_root = invert_lower(
                cholesky(K[:, :size, :size] + 1e-8 * variance * np.eye(size))
            )
            stray = diagonal(K)[:, size:].sum(1) - np.sum(
                (inverse_root @ K[:, :size, size:]) ** 2, (1, 2)
            )
            coarse |= unmeasured & (stray / size > policy.COARSE_SHARE * variance)
        return coarse
