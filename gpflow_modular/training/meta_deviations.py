"""Learn how far a meta-GP's modules deviate from the shared function, and whether that matters."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from ..blueprint import POSITIVE, Blueprint, Slot, holding
from ..deviations.bound import SPREAD, Panel, Solved, panels_of, solve
from ..deviations.model import Deviations
from ..deviations.shared import SharedFunction
from ..deviations.witness import Witness
from ..engine.bound import unexplained
from ..engine.prior import Prior
from ..engine.search import Accept, search
from ..engine.structure import inducing_points, structure_of
from ..engine.traced import Gradients, Values
from ..inputs import Array
from ..likelihoods.families import classes_of
from .levels import COARSE_SHARE, centres, is_biased
from .meta_inducing import place, steps_to_move
from .meta_plan import Plan
from .meta_priors import broadened, meta_hints, meta_starts, spread_prior
from .single import Trainer, batched
from .survey import Survey

# The shared function's inducing points while it is learned. The sites hold the finer detail.
FEW_INDUCING = 128
# There are few hyperparameters, so they are learned on sites with this many points in all, taken
# in clusters, in which the sites can be compared with their neighbours.
_SAMPLE_POINTS = 4096
_CLUSTER = 4
# Nats, and nats a row, that the deviations or a larger `Z*` must gain to be worth their time.
_LEAST_GAIN = 5.0
_LEAST_GAIN_A_ROW = 0.001
_LARGER_GAIN_A_ROW = 0.02
# Where `Z*` misses more nats a row than this, the paper's bound would bend the kernel to hide that.
_MOST_MISSED_A_ROW = 0.2
# Deviations of this share of a module's variance hold its detail. One kernel for all is then
# climbed from as well, if it starts within these nats a row.
_TOOK_DETAIL = 0.3
_WITHIN_REACH_A_ROW = 0.01
# One very noisy site blurs all the others while they count by rows. What was learned then is
# learned again if the typical site turns out this many times as precise.
_SHARPER = 4
# A `Z*` may not hold sites' points times its own size past this, which bounds the memory.
_MOST_ENTRIES = 1 << 25


def learn_deviations(
    plan: Plan, gp: Blueprint, found: Survey, trainer: Trainer
) -> tuple[Plan, Blueprint]:
    """The plan with its sites weighed and any `spreads` that gain, and the GP learned beside."""
    if _split_by_class(plan, gp):
        return replace(plan.weighed(()), spreads=None), gp
    fit = _DeviatingFit(plan, gp, found, trainer)
    fit.climb(slack=5)
    if not np.isfinite(fit.solved(fit.gp).value):  # the paper's model may still be sound
        return replace(plan.weighed(()), spreads=None), gp
    fit.try_shared_detail()
    fit.weigh()
    larger = fit.placed_in_full()
    if not fit.gains(larger):
        return replace(fit.plan, spreads=None), larger
    fit.climb(moving=not plan.inducing or bool(plan.num_inducing))
    return fit.plan, larger if fit.needs(larger := fit.on_points_of(larger)) else fit.gp


def _split_by_class(plan: Plan, gp: Blueprint) -> bool:
    """Sites that were formed by their class differ by that alone, which is no deviation."""
    return any(
        2 * sum(own.rows * own.flat for own in witnesses) > sum(own.rows for own in witnesses)
        for name, likelihood in zip(plan.outputs, structure_of(gp).likelihoods)
        if classes_of(likelihood) and (witnesses := plan.evidence.witnesses(name))
    )


class _DeviatingFit:
    def __init__(self, plan: Plan, gp: Blueprint, found: Survey, trainer: Trainer) -> None:
        self.found, self.trainer = found, trainer
        self.placing = plan.inducing and structure_of(gp).learns_inducing
        self.gp = gp = broadened(plan, gp, found)
        if self.placing:
            few = plan.num_inducing or min(FEW_INDUCING, len(found.points))
            self.gp = place(replace(plan, num_inducing=few), gp, found)
        self.start, self.hint = spread_prior(plan, gp, found)
        # By rows first, as that is sound whatever the targets' shape.
        self.plan = replace(plan, spreads=self.start).weighed(plan.outputs)
        self.chosen = [_sample(own.witnesses) for own in self.plan.deviations(gp)]
        self._pose()

    def solved(self, gp: Blueprint, panels: Sequence[Panel] = (), apart: bool = True) -> Solved:
        spreads = self.plan.spreads if apart else None
        return solve(Prior.of(gp, self.plan.jitter), panels or self.panels, spreads)

    def climb(self, slack: float = 1, moving: bool = False) -> None:
        """:param moving: whether the inducing points are trained too."""
        gp, plan, slot = self.gp, self.plan, len(self.gp.values)
        tree = holding(gp.tree, () if moving else structure_of(gp).inducing)
        structure = structure_of(Blueprint(tree, gp.values))

        def evaluate(values: Values, _: Array, gradient: bool) -> tuple[Array, Gradients, Accept]:
            prior = Prior(structure, values[:slot], plan.jitter)
            own = solve(prior, self.panels, values[slot][0], gradient)
            by_spread = {slot: own.gradients[SPREAD][None]} if gradient else {}
            return np.array([own.value]), own.gradients | by_spread, lambda _: None

        assert plan.spreads is not None
        points = sum(panel.points.shape[1] for panel in self.panels)
        brief = moving and self.placing
        best = search(
            evaluate,
            (tree, Slot(slot, POSITIVE)),
            [[*batched(gp), plan.spreads[None]]],
            meta_hints(plan, gp, self.found, broad=True) | {slot: self.hint},
            np.array([slack * (0.005 + 1e-4 * points) * (1 + moving)]),
            min(steps_to_move(gp, points), self.trainer.maxiter) if brief else self.trainer.maxiter,
            self.trainer.on_step,
        )
        if not brief:
            self.trainer.converged = bool(best.converged[0])
        *values, spreads = (np.array(value[0]) for value in best.values)
        self.gp, self.plan = Blueprint(gp.tree, tuple(values)), replace(plan, spreads=spreads)

    def try_shared_detail(self) -> None:
        """Where the deviations took the modules' detail, see if one kernel for all does as well."""
        apart = self.gp, self.plan
        spreads = (own.spread for own in self.plan.deviations(self.gp))
        took = max(own.smooth + own.rough for own in spreads) > _TOOK_DETAIL
        if not (took and self.plan.kernel):
            return
        to_beat, rows = self.solved(self.gp).value - _LEAST_GAIN, _rows(self.sample)
        start = meta_starts(self.plan, self.gp, self.found)[0]
        self.gp = Blueprint(self.gp.tree, tuple(value[0] for value in start))
        self.plan = replace(self.plan, spreads=self.start / np.where(self.hint.width > 1, 30, 1))
        if self.solved(self.gp).value > to_beat - _WITHIN_REACH_A_ROW * rows:
            self.climb(slack=5)
        if not self.solved(self.gp).value > to_beat:
            self.gp, self.plan = apart

    def weigh(self) -> None:
        """Weigh each output's sites by their own noise, unless that is biased."""
        prior, own_plan = Prior.of(self.gp, self.plan.jitter), self.plan.weighed(())
        q, biased = self.solved(self.gp).q, []
        each_own = self._sampled(own_plan)
        for name, output in zip(self.plan.outputs, prior.structure.outputs):
            own, by_rows = (each[output.functions.start] for each in (each_own, self.sample))
            if not any(witness.learned_noise for witness in own.witnesses):
                continue
            shared = SharedFunction(prior, output.functions.start, q)
            Z = [witness.site.Z for witness in own.witnesses]
            points = np.concatenate(Z)
            fitted = shared.mean(points) + shared.features(points) @ shared.weights
            by_site = np.split(fitted, np.cumsum([len(z) for z in Z])[:-1])
            biased += [name] * is_biased(
                own.witnesses, by_rows.witnesses, by_site, own.spread.offset
            )
        self.plan, before = self.plan.weighed(biased) if biased else own_plan, _weights(self.sample)
        self._pose()
        if np.median(_weights(self.sample) / before) > _SHARPER:
            self.climb(slack=5)

    def placed_in_full(self) -> Blueprint:
        """The GP on the `Z*` that it would have without deviations."""
        placing = self.placing and not self.plan.num_inducing
        return place(self.plan, self.gp, self.found) if placing else self.gp

    def on_points_of(self, other: Blueprint) -> Blueprint:
        if not self.placing or self.plan.num_inducing:
            return self.gp
        return self.gp.with_values({structure_of(other).inducing[0]: inducing_points(other)})

    def gains(self, gp: Blueprint) -> bool:
        """Whether the sites are likelier with deviations than as views of one sparse function."""
        whole, variances = self.plan.deviations(gp), self.found.sizes.variance[0]
        # A plain SVGP has no place for the variance of what the sites could not resolve.
        for own, variance in zip(whole, variances):
            counts = any(witness.counts for witness in own.witnesses)
            if own.blur > (0 if counts else COARSE_SHARE * (own.blur + variance)):
                return True

        def on(each: Sequence[Deviations], panels: Sequence[Panel]) -> bool:
            gain = self.solved(gp, panels).value - self.solved(gp, panels, apart=False).value
            return not gain < _LEAST_GAIN + _LEAST_GAIN_A_ROW * _rows(each)

        if on(self.sample, self.panels):
            return True
        prior, sampled = Prior.of(gp, self.plan.jitter), _rows(self.sample) < _rows(whole)
        sites, _ = self.plan.evidence.blocks(prior.structure, self.plan.outputs, prior.size)
        if not unexplained(prior, sites, None)[1].sum() < _MOST_MISSED_A_ROW * _rows(whole):
            return True
        return sampled and on(whole, panels_of(whole, len(inducing_points(gp))))

    def needs(self, larger: Blueprint) -> bool:
        """Whether to take the other `Z*`: overlapping sites share only the detail that it holds."""
        size, whole = len(inducing_points(larger)), self.plan.deviations(larger)
        points = sum(len(witness.site.Z) for own in whole for witness in own.witnesses)
        if larger is self.gp or points * size * len(structure_of(larger).latents) > _MOST_ENTRIES:
            return False
        price = _LARGER_GAIN_A_ROW * _rows(self.sample) * (size > len(inducing_points(self.gp)))
        return self.solved(larger).value > self.solved(self.gp).value + price - 1

    def _sampled(self, plan: Plan) -> list[Deviations]:
        return [
            replace(own, witnesses=tuple(own.witnesses[k] for k in chosen))
            for own, chosen in zip(plan.deviations(self.gp), self.chosen)
        ]

    def _pose(self) -> None:
        self.sample = self._sampled(self.plan)
        self.panels = panels_of(self.sample, len(inducing_points(self.gp)))


def _rows(each: Sequence[Deviations]) -> int:
    return sum(witness.rows for own in each for witness in own.witnesses)


def _weights(each: Sequence[Deviations]) -> Array:
    return np.array([w.level.weight if w.level else 1.0 for own in each for w in own.witnesses])


def _sample(witnesses: Sequence[Witness]) -> Array:
    """The positions of clusters of sites, spread evenly and whatever order the sites came in."""
    points = sum(len(own.site.Z) for own in witnesses)
    clusters = max(round(len(witnesses) * _SAMPLE_POINTS / max(points, 1) / _CLUSTER), 2)
    if clusters * _CLUSTER >= len(witnesses):
        return np.arange(len(witnesses))
    places = np.round(centres(witnesses), 6)
    seeds = np.lexsort(places.T)[(2 * np.arange(clusters) + 1) * len(places) // (2 * clusters)]
    return np.union1d(KDTree(places).query(places[seeds], _CLUSTER)[1], seeds)
