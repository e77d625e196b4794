"""Learn how far a meta-GP's modules deviate from the shared function, and whether that matters."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from ... import policy
from ...aliases import Array
from ...blueprints.tree import POSITIVE, Slot
from ...core.bound import unexplained
from ...core.conditional import Conditional
from ...core.coordinates import moved_by
from ...core.prior import Prior
from ...core.problems import Accept
from ...core.spec import Spec
from ...core.traced import Gradients, Values
from ...deviations.bound import SPREAD, Panel, Solved, panels_of, solve_deviating
from ...deviations.model import Deviations
from ...deviations.witness import Witness
from ...errors import listing
from ...likelihoods.stock import family_of
from ..trainer import Trainer
from .inducing import place
from .levels import centres, is_biased
from .plan import Plan
from .priors import apart, broadened, meta_hints, meta_starts, spread_prior
from .survey import Survey


def learn_deviations(plan: Plan, gp: Spec, survey: Survey, trainer: Trainer) -> tuple[Plan, Spec]:
    """The plan with its sites weighed and any `spreads` that gain, and the GP learned beside."""
    if _split_by_class(plan, gp):
        trainer.note("deviations", "nothing: most sites hold one class", np.nan, "no deviations")
        return replace(plan.weighed(()), spreads=None), gp
    fit = _DeviatingFit(plan, gp, survey, trainer)
    fit.climb("rough deviations", slack=policy.DEVIATION_SLACK)
    if not np.isfinite(fit.value(fit.gp)):  # the paper's model may still be sound
        fit.note("deviations", "their bound, which is not finite", "no deviations")
        return replace(plan.weighed(()), spreads=None), gp
    fit.try_shared_detail()
    fit.weigh()
    larger = fit.placed_in_full()
    reason = fit.reason_to_deviate(larger)
    fit.note(
        "deviations or none",
        f"one function on {len(larger.Z)} points",
        f"deviations, as {reason}" if reason else "no deviations",
    )
    if not reason:
        return replace(fit.plan, spreads=None), larger
    fit.climb("deviations", moving=not plan.default_inducing or bool(plan.num_inducing))
    return fit.plan, fit.gp


def _split_by_class(plan: Plan, gp: Spec) -> bool:
    """Sites that were formed by their class differ by that alone, which is no deviation."""
    return any(
        2 * sum(witness.rows * witness.flat for witness in witnesses)
        > sum(witness.rows for witness in witnesses)
        for name, likelihood in zip(plan.outputs, gp.structure.likelihoods)
        if family_of(likelihood).classes and (witnesses := plan.evidence.witnesses(name))
    )


class _DeviatingFit:
    def __init__(self, plan: Plan, gp: Spec, survey: Survey, trainer: Trainer) -> None:
        self.survey, self.trainer = survey, trainer
        self.placing = plan.default_inducing and gp.structure.learns_inducing
        self.gp = gp = broadened(plan, gp, survey)
        if self.placing:
            few = plan.num_inducing or min(policy.SHARED_INDUCING, len(survey.points))
            self.gp = place(replace(plan, num_inducing=few), gp, survey)
        self.start, self.hint = spread_prior(plan, gp, survey)
        # By rows first, as that is sound whatever the targets' shape.
        self.plan = replace(plan, spreads=self.start).weighed(plan.outputs)
        self.chosen = [_sample(deviations.witnesses) for deviations in self.plan.deviations(gp)]
        self._pose()

    def solved(self, gp: Spec, panels: Sequence[Panel] = (), apart: bool = True) -> Solved:
        spreads = self.plan.spreads if apart else None
        return solve_deviating(Prior.of(gp, self.plan.jitter), panels or self.panels, spreads)

    def value(self, gp: Spec) -> float:
        return self.solved(gp).value

    def note(self, stage: str, tried: str, kept: str) -> None:
        """A decision, beside the objective of the last search."""
        self.trainer.note(stage, tried, self.objective, kept)

    def climb(self, stage: str, slack: float = 1, moving: bool = False) -> None:
        """:param moving: whether the inducing points are trained too."""
        gp, plan, slot = self.gp, self.plan, len(self.gp.values)
        held = [*(() if moving else gp.structure.inducing), *(apart(plan, gp) if slack > 1 else ())]
        structure = gp.holding(held).structure

        hints = meta_hints(plan, gp, self.survey, broad=True)
        free_mixing = moved_by(hints, structure.mixing)

        def evaluate(values: Values, _: Array, gradient: bool) -> tuple[Array, Gradients, Accept]:
            prior = Prior(structure, values[:slot], plan.jitter, gradient and free_mixing)
            solved = solve_deviating(prior, self.panels, values[slot][0], gradient)
            by_spread = {slot: solved.gradients[SPREAD][None]} if gradient else {}
            return np.array([solved.value]), solved.gradients | by_spread, lambda _: None

        assert plan.spreads is not None
        points = sum(panel.points.shape[1] for panel in self.panels)
        best = self.trainer.climb(
            stage,
            evaluate,
            (structure.tree, Slot(slot, POSITIVE)),
            [[*gp.batched, plan.spreads[None]]],
            hints | {slot: self.hint},
            np.array([slack * policy.deviation_tolerance(points) * (1 + moving)]),
            policy.steps_to_move(len(gp.Z) * len(structure.latents), points)
            if moving and self.placing
            else None,
            brief=not moving,
        )
        self.gp, self.objective = gp.at(best.values[:slot]), best.objective[0]
        self.plan = replace(plan, spreads=np.array(best.values[slot][0]))

    def try_shared_detail(self) -> None:
        """Where the deviations took the modules' detail, see if one kernel for all does as well."""
        apart = self.gp, self.plan, self.objective
        spreads = (deviations.spread for deviations in self.plan.deviations(self.gp))
        took = max(spread.smooth + spread.rough for spread in spreads) > policy.TOOK_DETAIL
        if not (took and self.plan.default_kernel):
            return
        to_beat, rows = self.value(self.gp) - policy.LEAST_GAIN, _rows(self.sample)
        start = meta_starts(self.plan, self.gp, self.survey)[0]
        self.gp = self.gp.at(start)
        shrunk = self.start / np.where(self.hint.width > 1, policy.SHRUNK_SPREAD, 1)
        self.plan = replace(self.plan, spreads=shrunk)
        if self.value(self.gp) > to_beat - policy.WITHIN_REACH_A_ROW * rows:
            self.climb("shared detail", slack=policy.DEVIATION_SLACK)
        if not (shared := self.value(self.gp) > to_beat):
            self.gp, self.plan, self.objective = apart
        self.note("whose detail", "one kernel for all", "that" if shared else "each module's own")

    def weigh(self) -> None:
        """Weigh each output's sites by their own noise, unless that is biased."""
        prior, noise_plan = Prior.of(self.gp, self.plan.jitter), self.plan.weighed(())
        q, biased = self.solved(self.gp).q, []
        noise_sample = self._sampled(noise_plan)
        for name, output in zip(self.plan.outputs, prior.structure.outputs):
            by_noise, by_rows = (
                sample[output.functions.start] for sample in (noise_sample, self.sample)
            )
            if not any(witness.learned_noise for witness in by_noise.witnesses):
                continue
            shared = Conditional.of(prior, q).function(output.functions.start)
            Z = [witness.site.Z for witness in by_noise.witnesses]
            points = np.concatenate(Z)
            fitted = shared.mean(points) + shared.features(points) @ shared.weights
            by_site = np.split(fitted, np.cumsum([len(z) for z in Z])[:-1])
            biased += [name] * is_biased(
                by_noise.witnesses, by_rows.witnesses, by_site, by_noise.spread.offset
            )
        before = _weights(self.sample)
        self.plan = self.plan.weighed(biased) if biased else noise_plan
        self._pose()
        self.note(
            "noise levels",
            "each site's own",
            f"by rows for {listing(biased)}" if biased else "those",
        )
        if np.median(_weights(self.sample) / before) > policy.SHARPER:
            self.climb("deviations, weighed again", slack=policy.DEVIATION_SLACK)

    def placed_in_full(self) -> Spec:
        """The GP on the `Z*` that it would have without deviations."""
        placing = self.placing and not self.plan.num_inducing
        return place(self.plan, self.gp, self.survey) if placing else self.gp

    def reason_to_deviate(self, gp: Spec) -> str | None:
        """Why the sites are better not taken as views of one sparse function, if they are."""
        if self.plan.evidence.columns.is_study and len(self.plan.evidence.modules) > 1:
            return "the interval of an effect needs them"
        whole, variances = self.plan.deviations(gp), self.survey.sizes.variance[0]
        # A plain SVGP has no place for the variance of what the sites could not resolve.
        for deviations, variance in zip(whole, variances):
            counts = any(witness.counts for witness in deviations.witnesses)
            allowed = 0 if counts else policy.COARSE_SHARE * (deviations.blur + variance)
            if deviations.blur > allowed:
                return "the modules are coarse"

        def on(by_function: Sequence[Deviations], panels: Sequence[Panel]) -> bool:
            gain = self.solved(gp, panels).value - self.solved(gp, panels, apart=False).value
            return not gain < policy.LEAST_GAIN + policy.LEAST_GAIN_A_ROW * _rows(by_function)

        if on(self.sample, self.panels):
            return "they gain"
        prior, sampled = Prior.of(gp, self.plan.jitter), _rows(self.sample) < _rows(whole)
        sites, _ = self.plan.evidence.blocks(prior.structure, self.plan.outputs, prior.size)
        if not unexplained(prior, sites, None)[1].sum() < policy.MOST_MISSED_A_ROW * _rows(whole):
            return "those points miss too much"
        return "they gain" if sampled and on(whole, panels_of(whole, len(gp.Z))) else None

    def _sampled(self, plan: Plan) -> list[Deviations]:
        return [
            replace(deviations, witnesses=tuple(deviations.witnesses[k] for k in chosen))
            for deviations, chosen in zip(plan.deviations(self.gp), self.chosen)
        ]

    def _pose(self) -> None:
        self.sample = self._sampled(self.plan)
        self.panels = panels_of(self.sample, len(self.gp.Z))
        # The sites' `c` are known by module, so only a sample that is all of them has any.
        whole = _rows(self.sample) == _rows(self.plan.deviations(self.gp))
        self.trainer.offset = self.plan.evidence.constant() if whole else 0.0


def _rows(by_function: Sequence[Deviations]) -> int:
    return sum(witness.rows for deviations in by_function for witness in deviations.witnesses)


def _weights(by_function: Sequence[Deviations]) -> Array:
    levels = [witness.level for deviations in by_function for witness in deviations.witnesses]
    return np.array([level.weight if level else 1.0 for level in levels])


def _sample(witnesses: Sequence[Witness]) -> Array:
    """The positions of clusters of sites, spread evenly and whatever order the sites came in."""
    points = sum(len(witness.site.Z) for witness in witnesses)
    clusters = max(
        round(len(witnesses) * policy.SAMPLE_POINTS / max(points, 1) / policy.SAMPLE_CLUSTER), 2
    )
    if clusters * policy.SAMPLE_CLUSTER >= len(witnesses):
        return np.arange(len(witnesses))
    places = np.round(centres(witnesses), 6)
    seeds = np.lexsort(places.T)[(2 * np.arange(clusters) + 1) * len(places) // (2 * clusters)]
    return np.union1d(KDTree(places).query(places[seeds], policy.SAMPLE_CLUSTER)[1], seeds)
