"""Train a meta-GP, choosing on the way whatever its plan leaves to the package."""

from dataclasses import replace

from ... import policy
from ...core.coordinates import Hints
from ...core.posterior import Posterior
from ...core.spec import Spec
from ...data.dataset import Dataset
from ..single import SingleFit
from ..starts.sizing import Created, sized
from ..trainer import Trainer
from .deviations import learn_deviations
from .inducing import place
from .new_rows import modules_of, with_learned_likelihoods
from .plan import Plan, deviating_posterior, with_default_noise
from .priors import apart, meta_hints, meta_starts
from .survey import Survey


def fit_meta(
    plan: Plan,
    gp: Spec,
    rows: Dataset | None,
    trainer: Trainer,
    deviate: bool,
    batch_size: int | None,
) -> tuple[Plan, Spec, Posterior]:
    """The model with deviations if they gain, and otherwise the paper's.

    :param rows: those of the plan's new modules. The paper's model takes them as they are.
    :param deviate: whether to learn deviations, or else keep the plan's.
    """
    survey = plan.survey(gp)
    if deviate:
        plan, gp = learn_deviations(plan, gp, survey, trainer)
    if rows and plan.spreads is None and len(rows.X) < policy.FEW_NEW_ROWS:
        exact = plan.with_new(modules_of(rows, plan.without_new(), gp, exact=True))
        survey = exact.survey(gp)
    gp = with_default_noise(plan, gp)
    if plan.spreads is not None:
        gp = with_learned_likelihoods(plan, gp)
        (q, bound), trainer.offset = deviating_posterior(plan, gp), plan.evidence.constant()
        trainer.note("posterior", "the best q", bound, f"{len(gp.Z)} inducing points")
        return plan, gp, q
    fit = _PlainFit(plan, gp, survey, rows, trainer, batch_size)
    placing = plan.default_inducing and gp.structure.learns_inducing
    if not deviate:
        if placing:
            fit.place(share=policy.FIRST_INDUCING_SHARE)
        fit.start()
    if placing and plan.num_inducing:
        fit.refine_sized()
    elif placing:
        fit.place()
        starts = meta_starts(plan, fit.gp, fit.survey)[:1]
        fit.climb("hyperparameters", fit.hints, gp.structure.inducing, starts)
    else:
        fit.climb("hyperparameters", fit.hints, gp.structure.inducing)
        fit.move_inducing(fit.hints)
    return plan, fit.gp, fit.finish()


def restarted(plan: Plan, gp: Spec) -> tuple[Plan, Spec]:
    """With the defaults sized from the plan's modules, and not as other evidence has left them."""
    structure, created = gp.structure, Created(plan.default_kernel, plan.default_mean)
    values = sized(structure, gp.batched, plan.survey(gp).sizes, created)
    gp = gp.at(values)
    # Given points cannot be placed afresh, and may have moved onto rows.
    moved = plan.fitted and not plan.default_inducing and structure.learns_inducing
    return replace(plan, tainted=plan.tainted or moved), gp


class _PlainFit(SingleFit):
    """The paper's model."""

    def __init__(
        self,
        plan: Plan,
        gp: Spec,
        survey: Survey,
        rows: Dataset | None,
        trainer: Trainer,
        batch_size: int | None,
    ) -> None:
        super().__init__(gp, plan.jitter, trainer, batch_size)
        self.plan, self.survey, self.rows = plan, survey, rows
        self.modules = plan.without_new().evidence
        self._pose()

    @property
    def hints(self) -> Hints:
        return meta_hints(self.plan, self.gp, self.survey)

    def start(self) -> None:
        """A rough fit from the best start, with the functions apart."""
        gp = self.gp
        held = [*gp.structure.inducing, *apart(self.plan, gp)]
        starts = meta_starts(self.plan, gp, self.survey)
        self.climb("rough hyperparameters", self.hints, held, starts, policy.ROUGH_SLACK)

    def place(self, share: float = 1.0) -> None:
        """Choose `Z*` afresh, for the kernel found so far."""
        self.gp = place(self.plan, self.gp, self.survey, share=share)
        self._pose()

    def refine_sized(self) -> None:
        """Place a `Z*` of given size for the kernel found so far, and move it with the rest."""
        self.place()
        if (structure := self.gp.structure).mixing is not None:
            self.climb(
                "rough hyperparameters", self.hints, structure.inducing, slack=policy.ROUGH_SLACK
            )
        self.move_inducing(
            self.hints,
            policy.steps_to_move(len(self.gp.Z) * len(structure.latents), self.observations),
        )

    def _pose(self) -> None:
        sites, constant = self.modules.blocks(self.gp.structure, self.plan.outputs, len(self.gp.Z))
        self.pose(self.rows, sites, self.survey.sizes.rows[0])
        self.trainer.offset = constant
