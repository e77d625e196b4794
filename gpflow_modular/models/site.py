"""A meta-GP's prediction for one of its sites, or for a site that it has not met."""

from dataclasses import dataclass, replace

from ..fitting.meta.noise import default_likelihood
from ..fitting.meta.plan import Plan, with_likelihoods
from ..prediction.predictor import FixedPredictor
from ..prediction.snapshot import Snapshot
from ..privacy.risks import Risk


@dataclass(frozen=True, eq=False, repr=False)
class SitePredictor(FixedPredictor):
    """What `MetaGP.for_site` and `for_new_site` return. It does not follow later changes."""

    # None for a new site.
    name: str | None
    source: Snapshot
    # Those of the meta-GP, as the shared function draws on all its modules.
    risks: tuple[Risk, ...]

    @classmethod
    def of(
        cls, name: str | None, whole: Snapshot, plan: Plan, risks: tuple[Risk, ...]
    ) -> "SitePredictor":
        """For an output that the site did not measure, it is a new one."""
        members = {} if name is None else plan.evidence.of_site(name)
        witnesses = {w for member in members.values() for group in member.witnesses for w in group}
        parts = {
            output: default_likelihood(
                [members[output]] if output in members else everyone,
                not whole.structure.has_white,
                deviating=bool(whole.deviations),
                alike=1e-12 if output in members else 1.0,
            )
            for output, everyone in plan.evidence.members.items()
            if output in plan.default_noise
        }
        gp = with_likelihoods(whole.gp, plan.outputs, parts)
        deviations = plan.among(whole.deviations, whole.gp, witnesses)
        return cls(name, replace(whole, gp=gp, deviations=deviations), risks)

    def _facts(self) -> dict[str, object]:
        inputs = self.columns or self.source.columns.count
        return {"site": self.name or "a new one", "outputs": self.outputs, "inputs": inputs}
