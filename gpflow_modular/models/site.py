"""A meta-GP's prediction for one of its sites, or for a site that it has not met."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..aliases import Array, Inputs, PathLike
from ..data.columns import ColumnKey
from ..data.labels import as_label
from ..diagnostics.effect import effect
from ..errors import DataError
from ..files import schema
from ..files.container import write_file
from ..files.records import risk_records, risks_from, source_from, source_record
from ..fitting.meta.noise import default_likelihood, is_uniform, site_noise
from ..fitting.meta.plan import Plan, with_likelihoods
from ..prediction.predictor import FixedPredictor
from ..prediction.snapshot import Snapshot
from ..privacy.guard import guard
from ..privacy.risks import Risk


@dataclass(frozen=True, eq=False, repr=False)
class SitePredictor(FixedPredictor):
    """What `MetaGP.for_site` and `for_new_site` return. It does not follow later changes."""

    # None for a new site.
    name: str | None
    source: Snapshot
    # The meta-GP, and its risks, as the shared function draws on all its modules.
    whole: Snapshot
    risks: tuple[Risk, ...]

    @classmethod
    def of(
        cls, name: str | None, whole: Snapshot, plan: Plan, risks: tuple[Risk, ...]
    ) -> "SitePredictor":
        """For an output that the site did not measure, it is a new one."""
        modules = [] if name is None else plan.modules_of_site(name) or [name]
        members = {o: m for own in modules for o, m in plan.evidence.of_site(own).items()}
        own = {w for member in members.values() for group in member.witnesses for w in group}
        kept = [[witness in own for witness in witnesses] for witnesses in plan.witnesses]
        deviations = tuple(sites.among(mask) for sites, mask in zip(whole.deviations, kept))
        parts = {}
        for output, functions in zip(plan.outputs, whole.structure.outputs):
            j, everyone = functions.functions.start, plan.evidence.members.get(output)
            if j in whole.site_noise:
                variances = whole.site_noise[j][[*kept[j], True]]
                single = is_uniform(deviations[j], variances)
                parts[output] = site_noise(deviations[j], variances, single)
            elif everyone and output in plan.default_noise and not (deviations and functions.noise):
                group = [members[output]] if output in members else everyone
                single = None if output in members else True
                parts[output] = default_likelihood(
                    group, not whole.structure.has_white, single=single
                )
        gp = with_likelihoods(whole.gp, plan.outputs, parts)
        return cls(name, whole.for_rows_of(deviations, gp), whole, risks)

    def effect(
        self, X: Inputs, column: ColumnKey, values: Sequence[object], *, level: float = 0.95
    ) -> pd.DataFrame:
        """As `MetaGP.effect`, at this site. For a new site it is a prediction interval."""
        return effect(self.whole, X, column, values, level, [self.source.deviations])

    def save(self, path: PathLike, *, allow_disclosure: bool = False) -> None:
        """Write one `.gpm` file. It holds the evidence of all sites, which `effect` needs."""
        guard("The site's predictor", self.risks, allow_disclosure)
        sources = map(source_record, (self.source, self.whole))
        write_file(path, schema.PredictorRecord(self.name, *sources, risk_records(self.risks)))

    @classmethod
    def from_record(cls, record: schema.PredictorRecord) -> "SitePredictor":
        sources = source_from(record.source), source_from(record.whole)
        return cls(record.name, *sources, risks_from(record.risks))

    def _facts(self) -> dict[str, object]:
        inputs = self.columns or self.source.columns.count
        return {"site": self.name or "a new one", "outputs": self.outputs, "inputs": inputs}


def site_codes(
    site: Iterable[object], rows: int, index: pd.Index | None
) -> tuple[Array, list[str | None]]:
    """Each row's position among the distinct names, in which None stands for any empty cell."""
    if isinstance(site, pd.Series) and index is not None and not site.index.equals(index):
        if site.index.sort_values().equals(index.sort_values()):
            raise DataError("site has the index of X in another order. Put both in one order.")
    cells = np.ravel(np.array(site if hasattr(site, "__array__") else list(site), object))
    if len(cells) != rows:
        raise DataError(f"site has {len(cells)} name(s), but X has {rows} row(s).")
    codes, names = pd.factorize(cells, use_na_sentinel=False)
    return codes, [None if pd.isna(name) else as_label(name) for name in names]
