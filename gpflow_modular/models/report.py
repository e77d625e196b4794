"""What each module adds to a meta-GP, and whether it agrees with the others. No data is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from ..engine.blocks import Site, Sites
from ..engine.linalg import T, cholesky, diagonal, invert_lower
from ..engine.prior import Prior
from ..engine.projection import Projection
from ..engine.threads import each
from ..inputs import Array, spread
from ..modules.evidence import Evidence
from ..modules.frozen import FrozenModule
from ..snapshot import Snapshot

# The chance that a clean set of modules raises any flag.
_FALSE_ALARMS = 0.01
_MOST_ROUNDS = 5


@dataclass(frozen=True)
class _Seen:
    """Modules of one shape, as `y = A v + e` with `v` the whitened inducing values.

    `A` is `[K, r, Q M]`; `missed [K, r, r]` is the covariance of what `Z*` does not represent.
    """

    A: Array
    y: Array
    missed: Array


def report(snapshot: Snapshot, evidence: Evidence, new_rows: FrozenModule | None) -> pd.DataFrame:
    count, prior = len(evidence.modules), snapshot.prior
    evidence = evidence.plus([new_rows] if new_rows else [])
    own: dict[str, dict[int, Site]] = {module.name: {} for module in evidence.modules}
    for name, output in zip(snapshot.outputs, prior.structure.outputs):
        for member, its_sites in zip(evidence.members.get(name, []), evidence.sites(name)):
            own[member.module.name].update(enumerate(its_sites, output.functions.start))
    sites = list(own.values())
    groups = _groups(sites)

    def by_module(of_group: Callable[[list[int]], Array]) -> Array:
        found = np.concatenate(list(each(of_group, groups)), -1)
        return found[..., np.argsort(np.concatenate(groups))]

    def see(group: list[int]) -> _Seen:
        return _see(prior, [sites[k] for k in group])

    def sums(kept: Array) -> tuple[Array, Array]:
        """`L⁻ᵀ` with `L Lᵀ = B`, and the posterior mean, given the modules kept."""

        def of(group: list[int]) -> tuple[Array, Array]:
            seen = see(group)
            A, y = seen.A[kept[group]].reshape(-1, seen.A.shape[2]), seen.y[kept[group]].ravel()
            return A.T @ A, y @ A

        precision, shift = np.eye(prior.size * len(prior.Z)), np.zeros(prior.size * len(prior.Z))
        for own_precision, own_shift in each(of, groups):
            precision += own_precision
            shift += own_shift
        root = invert_lower(cholesky(precision[None]))[0].T
        return root, root @ (shift @ root)

    def measure(kept: Array) -> Array:
        root, mean = sums(kept)
        return by_module(lambda group: _measure(see(group), root, mean, kept[group]))

    information, influence, conflict, unrepresented = measure(np.ones(len(sites), bool))
    threshold, rounds = -special.ndtri(_FALSE_ALARMS / count), min(_MOST_ROUNDS, (count - 1) // 2)
    conflict = _blame(conflict, lambda kept: measure(kept)[2], threshold, rounds)

    table = pd.DataFrame(
        {
            "rows": pd.array([module.num_data for module in evidence.modules], "Int64"),
            "information": information,
            "influence": influence,
            "conflict": conflict,
            "flagged": conflict > threshold,
            "unrepresented": unrepresented,
            "coarse": by_module(lambda group: _coarse(snapshot, [sites[k] for k in group])),
        },
        pd.Index(list(own), name="module"),
    )
    return table.iloc[:count]


def _blame(
    conflict: Array, against: Callable[[Array], Array], threshold: float, rounds: int
) -> Array:
    """One bad module makes its honest neighbours look wrong, so the worst are set aside in turn.

    :param against: each module's conflict with those that a mask keeps.
    """
    kept, rivals = np.ones(len(conflict), bool), np.full(len(conflict), -np.inf)
    for _ in range(rounds):
        before, worst = conflict, np.argmax(np.where(kept, conflict, -np.inf))
        if before[worst] <= threshold:
            break
        kept[worst] = False
        conflict = against(kept)
        cleared = kept & (before > threshold) & (conflict <= threshold)
        if cleared.any():
            # If setting aside either of two modules clears the other, both stay under suspicion.
            rival, instead = np.argmax(np.where(cleared, before, -np.inf)), kept.copy()
            instead[[worst, rival]] = True, False
            if against(instead)[worst] <= threshold:
                rivals[rival] = before[rival]
    return np.maximum(conflict, rivals)


def _groups(sites: Sequence[dict[int, Site]]) -> list[list[int]]:
    """Runs of modules whose sites have one shape, each short enough to work on at once."""
    alike: dict[tuple[tuple[int, int], ...], list[int]] = {}
    for k, own in enumerate(sites):
        alike.setdefault(tuple((j, len(site.Z)) for j, site in own.items()), []).append(k)
    groups = []
    for shape, own_modules in alike.items():
        step = max(2048 // sum(size for _, size in shape), 1)
        groups += [own_modules[i : i + step] for i in range(0, len(own_modules), step)]
    return groups


def _within(prior: Prior, function: int, Z: Array) -> Array:
    """A function's prior covariance on each of a stack of point sets `[K, m, D]`."""
    K = np.zeros((*Z.shape[:2], Z.shape[1]))
    for q in prior.latents_of([function]):
        own = prior.structure.covariances[q].within(prior.values, Z[None])[0][0]
        K += prior.W[0, function, q] ** 2 * own
    return K


def _see(prior: Prior, modules: Sequence[dict[int, Site]]) -> _Seen:
    blocks = [Sites.stack(j, [own[j] for own in modules]) for j in modules[0]]
    ends = np.cumsum([block.y.shape[2] for block in blocks])
    A = np.zeros((len(modules), ends[-1], len(prior.Z), prior.size))
    y, missed = np.zeros(A.shape[:2]), np.zeros((len(modules), ends[-1], ends[-1]))
    for block, end in zip(blocks, ends):
        view, R, rows = Projection(prior, block), block.R[0], slice(end - block.y.shape[2], end)
        for q, own in zip(view.latents, view.A):
            A[:, rows, q] = prior.W[0, block.function, q] * own[0].T.reshape(*R.shape[:2], -1)
        y[:, rows] = block.y[0] - view.mean.reshape(R.shape[:2])
        flat = A[:, rows].reshape(*R.shape[:2], -1)
        whole = R @ _within(prior, block.function, block.Z[0]) @ T(R)
        missed[:, rows, rows] = whole - flat @ T(flat)
    return _Seen(A.reshape(*y.shape, -1), y, missed)


def _measure(seen: _Seen, root: Array, mean: Array, kept: Array) -> Array:
    """Information, influence, conflict and the unrepresented share, `[4, K]`."""
    whitened = (seen.A.reshape(-1, len(root)) @ root).reshape(seen.A.shape)
    leverage, directions = np.linalg.eigh(whitened @ T(whitened))
    residual = ((seen.y - seen.A @ mean)[:, None] @ directions)[:, 0]
    # The variance of each pseudo-observation given the other modules, beside its unit noise.
    inflation = np.where(kept[:, None], 1 / np.maximum(1 - leverage, 1e-15), 1 + leverage)
    surprise = np.where(kept[:, None], inflation, 1) * residual
    conflict = _conflict(
        seen, directions @ surprise[..., None], (directions * inflation[:, None]) @ T(directions)
    )
    missed = np.maximum(np.einsum("kii->k", seen.missed), 0)
    return np.stack(
        [
            0.5 * np.log(inflation).sum(1),
            np.sqrt(np.maximum(np.sum(leverage * surprise**2, 1), 0)),
            conflict,
            missed / (missed + np.sum(seen.A**2, (1, 2))),
        ]
    )


def _conflict(seen: _Seen, surprise: Array, covariance: Array) -> Array:
    """A normal score for residuals `[K, r, 1]`, to whose `covariance` the missed part is added."""
    # Directions in which noise outweighs any signal cannot tell, and would dilute those that can.
    signal, directions = np.linalg.eigh(seen.A @ T(seen.A) + seen.missed)
    telling = signal >= np.minimum(signal[:, -1:], 1)
    directions *= telling[:, None]
    surprise, covariance = (
        T(directions) @ surprise,
        T(directions) @ (covariance + seen.missed) @ directions,
    )
    diagonal(covariance)[:] += ~telling
    chi2 = np.maximum(np.sum(surprise * np.linalg.solve(covariance, surprise), (1, 2)), 0)
    return _normal_score(chi2, telling.sum(1))


def _normal_score(chi2: Array, freedom: Array) -> Array:
    """The `z` with the same upper tail. Neighbours that disagree are ranked far out in it."""
    a, x = freedom / 2, chi2 / 2
    tail = special.gammaincc(a, x)
    log_tail, far = np.log(np.clip(tail, 1e-300, 1 - 1e-15)), tail < 1e-300
    a, x = a[far], x[far]
    log_tail[far] = a * np.log(x) - x - special.gammaln(a) - np.log(x - a + 1)
    return -special.ndtri_exp(log_tail)


def _coarse(snapshot: Snapshot, modules: Sequence[dict[int, Site]]) -> Array:
    """Whether, between a module's own inducing points, the meta-GP's kernel lets `f` stray from
    their interpolation by more than the meta-GP's claimed sd, and by over 3% of the prior sd."""
    coarse = np.zeros(len(modules), bool)
    for function in modules[0]:
        Z = np.stack([own[function].Z for own in modules])
        if (size := Z.shape[1]) < 2:
            continue
        scaled = (Z - Z[:, :1]) / np.where((sd := spread(Z)) > 0, sd, 1)[:, None]
        gaps = (
            np.sum(scaled**2, 2)[:, None] - 2 * scaled @ T(scaled) + np.diag(np.full(size, np.inf))
        )
        between = (Z + np.take_along_axis(Z, gaps.argmin(2)[..., None], 1)) / 2
        K = _within(snapshot.prior, function, np.concatenate([Z, between], 1))
        variance = snapshot.prior.variances[0, function]
        own = invert_lower(cholesky(K[:, :size, :size] + 1e-8 * variance * np.eye(size)))
        stray = np.einsum("kii->k", K[:, size:, size:]) - np.sum(
            (own @ K[:, :size, size:]) ** 2, (1, 2)
        )
        claimed = snapshot.predict_f(between.reshape(-1, Z.shape[2]))[1][:, function]
        coarse |= stray / size > np.maximum(claimed.reshape(len(Z), -1).mean(1), 1e-3 * variance)
    return coarse
