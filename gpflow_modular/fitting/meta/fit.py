"""Train a meta-GP, choosing on the way whatever its plan leaves to the package."""

from ... import policy
from ...core.coordinates import Hints
from ...core.posterior import Posterior
from ...core.spec import Spec
from ...data.dataset import Dataset
from ..single import SingleFit
from ..trainer import Trainer
from .inducing import place
from .mixed import fit_mixed
from .new_rows import modules_of, with_learned_likelihoods
from .plan import Plan, mixed_posterior, with_default_noise
from .priors import apart, meta_hints, meta_starts, with_held_values


def fit_meta(
    plan: Plan, gp: Spec, rows: Dataset | None, trainer: Trainer, batch_size: int | None = None
) -> tuple[Spec, Posterior]:
    """Train the mixed model if `gp` has deviations, and otherwise the paper's.

    :param rows: those of the plan's new modules. The paper's model takes them as they are.
    """
    gp = with_default_noise(plan, with_held_values(plan, gp), keep_form=True)
    placing = plan.places_inducing(gp)
    if gp.structure.deviations:
        gp = with_learned_likelihoods(plan, place(plan, gp) if placing else gp)
        gp = fit_mixed(plan, gp, trainer) if trainer.maxiter else gp
        (q, bound), trainer.offset = mixed_posterior(plan, gp), plan.constant
        trainer.note("posterior", "the best q", bound, f"{len(gp.Z)} inducing points")
        return gp, q
    if rows and len(rows.X) < policy.FEW_NEW_ROWS:
        plan = plan.with_new(modules_of(rows, plan.without_new(), gp, exact=True))
    fit = _PlainFit(plan, gp, rows, trainer, batch_size)
    if placing:
        fit.place(share=policy.FIRST_INDUCING_SHARE)
    fit.start()
    if placing and plan.num_inducing:
        fit.refine_sized()
    elif placing:
        fit.place()
        starts = meta_starts(plan, fit.gp)[:1]
        fit.climb("hyperparameters", fit.hints, gp.structure.inducing, starts)
    else:
        fit.climb("hyperparameters", fit.hints, gp.structure.inducing)
        fit.move_inducing(fit.hints)
    return fit.gp, fit.finish()


class _PlainFit(SingleFit):
    """The paper's model."""

    def __init__(
        self,
        plan: Plan,
        gp: Spec,
        rows: Dataset | None,
        trainer: Trainer,
        batch_size: int | None,
    ) -> None:
        super().__init__(gp, plan.jitter, trainer, batch_size)
        self.plan, self.rows = plan, rows
        self.modules = plan.without_new().evidence
        self._pose()

    @property
    def hints(self) -> Hints:
        return meta_hints(self.plan, self.gp)

    def start(self) -> None:
        """A rough fit from the best start, with the functions apart."""
        gp = self.gp
        held = [*gp.structure.inducing, *apart(self.plan, gp)]
        starts = meta_starts(self.plan, gp)
        self.climb("rough hyperparameters", self.hints, held, starts, policy.ROUGH_SLACK)

    def place(self, share: float = 1.0) -> None:
        """Choose `Z*` afresh, for the kernel found so far."""
        self.gp = place(self.plan, self.gp, share=share)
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
        self.pose(self.rows, sites, self.plan.survey.sizes.rows[0])
        self.trainer.offset = constant
