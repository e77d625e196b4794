"""The meta-GP: one sparse GP over the evidence of many modules."""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Literal

import gpflow
import numpy as np
import pandas as pd
from gpflow.functions import Function
from gpflow.inducing_variables import InducingVariables
from gpflow.kernels import Kernel

from .. import policy
from ..aliases import Data, Inducing, Inputs, Likelihoods
from ..core.seasonal import seasonal_form
from ..core.statistics import Statistics
from ..data.align import Alignment
from ..data.columns import ColumnKey
from ..data.dataset import Dataset
from ..diagnostics.effect import effect
from ..diagnostics.report import report
from ..diagnostics.summary import summary
from ..errors import IncompatibleModulesError, WithheldRowsWarning, check_count, listing
from ..evidence.evidence import Evidence, Modules, as_modules
from ..evidence.module import FrozenModule
from ..fitting.meta.fit import fit_meta
from ..fitting.meta.inducing import place, reaches
from ..fitting.meta.new_rows import NEW_ROWS, modules_of, named, site_name
from ..fitting.meta.plan import Plan, best_posterior, evidence_sums, with_default_noise
from ..fitting.meta.priors import restarted, with_held_values
from ..fitting.meta.set_up import set_up
from ..fitting.trainer import Trainer
from ..freezing.freeze import freeze_rows
from ..freezing.stock import Trained, read_model
from ..likelihoods.heterogeneous import output_likelihoods
from ..numerics.threads import computing
from ..prediction.snapshot import Snapshot
from .base import Notes
from .bridge import (
    Parts,
    inducing_for,
    inducing_points_at,
    likelihood_sketches,
    q_parameters,
    with_defaults,
)
from .planned import PlannedSVGP
from .site import SitePredictor, site_codes


class MetaGP(PlannedSVGP):
    """A `ModularSVGP` whose bound holds the evidence of frozen modules, and optionally new rows.

    Whatever is not given comes from the modules, and `q` starts at its optimum. Modules whose rows
    overlap count those rows twice: that cannot be seen from the modules.

    :param modules: a list of `FrozenModule`, or a dict whose keys become their names.
    :param likelihood: for new rows and for predictions. A dict by output name may set some
        outputs only, and may add outputs that no module covers.
    :param num_inducing: the size of `Z*`. By default it grows until the modules are represented.
    :param deviations: whether `fit` may let each module deviate from the shared function. With
        False, and before any `fit`, every module is an exact view of it.
    :param num_data: the number of new rows, to scale minibatches of them. Modules are never scaled.
    """

    @computing()
    def __init__(
        self,
        modules: Modules | Evidence,
        *,
        kernel: Kernel | None = None,
        likelihood: Likelihoods | None = None,
        mean_function: Function | None = None,
        num_inducing: int | None = None,
        inducing_variable: Inducing | None = None,
        num_latent_gps: int | None = None,
        num_data: int | None = None,
        deviations: bool = True,
    ) -> None:
        check_count("num_data", num_data)
        plan, gp, likelihood = set_up(
            modules if isinstance(modules, Evidence) else Evidence(as_modules(modules)),
            gpflow.default_jitter(),
            kernel=kernel,
            likelihood=likelihood,
            mean_function=mean_function,
            num_inducing=num_inducing,
            inducing_variable=inducing_variable,
            num_latent_gps=num_latent_gps,
            deviations=deviations,
        )
        kernel = gp.build(gp.structure.kernel) if plan.default_kernel else kernel
        if not isinstance(inducing_variable, InducingVariables):
            inducing_variable = inducing_points_at(gp.Z)
        sums = None if gp.structure.deviations else evidence_sums(plan.evidence, plan, gp)
        noise = likelihood_sketches(gp, plan.outputs, plan.default_noise)
        parts = Parts(
            kernel,
            mean_function or gp.build(gp.structure.mean_node),
            with_defaults(likelihood, plan.outputs, noise),
            inducing_for(kernel, inducing_variable),
            *q_parameters(best_posterior(plan, gp, sums)),
            gp.build(gp.tree[4:]),
        )
        notes = Notes(plan.evidence.columns, plan.outputs, plan.jitter)
        self._start(parts, notes, num_data, plan, sums)

    @property
    def modules(self) -> tuple[FrozenModule, ...]:
        return self._plan.modules

    def fit(
        self,
        data: Data | None = None,
        *,
        name: str = NEW_ROWS,
        maxiter: int = policy.MODEL_STEPS,
        batch_size: int | None = None,
        verbose: bool | None = None,
    ) -> "MetaGP":
        """Train on the modules plus this `data`, if any. Rows of an earlier call are forgotten.

        The rows are not stored. A module of them is, and `freeze`, `add` and `remove` carry it on.
        Only values are assigned, so the model keeps its variables.

        :param name: that of the rows' site. `predict` is then for that site, except in regions
            that other modules have to themselves.
        """
        rows, before = None if data is None else self._read(data), self._present_plan()
        plan = before.without_new()
        name = site_name(name, plan)
        with self._training(maxiter, batch_size, verbose) as trainer:
            if plan.is_mixed != bool(self.deviations):  # an old file's, or one of classes
                self._become(self._afresh(replace(plan, fitted=False)))
                plan = self._plan
            gp = self._parts().spec()
            if before.evidence.risks() and not plan.evidence.risks():
                plan, gp = plan.with_taint(gp), restarted(plan, gp)
            free = self._parts().has_free_q()
            if rows and (free or self.deviations):
                shared = None
                if free and self.deviations:
                    gp, q = fit_meta(plan, gp, None, trainer)
                    shared = Snapshot(gp, plan.jitter, q, self._notes.columns, plan.outputs)
                plan = plan.with_new(modules_of(rows, plan, gp, name, shared=shared))
            if free:
                gp, q = fit_meta(plan, gp, rows, trainer, batch_size)
                result = Snapshot(gp, plan.jitter, q, self._notes.columns, plan.outputs)
            else:
                self._fit_with_scipy(rows, trainer)
                result = self.snapshot()
                gp = with_default_noise(plan, result.gp, keep_form=True)
            if rows and not self.deviations:  # they were taken as they are, on Z*
                plan = plan.with_new([named(freeze_rows(result, rows), name)])
            with self._cache.lock:
                self._adopt(gp, result.q if free else None)
                self._take_plan(replace(plan, fitted=True))
        trainer.warn()
        if withheld := sum(module.withheld for module in plan.new_modules):
            message = f"{withheld} isolated row(s) were withheld, as they could be read back."
            warnings.warn(message, WithheldRowsWarning, stacklevel=2)
        return self

    def predict(
        self,
        X: Inputs,
        *,
        site: str | Iterable[str | None] | None = None,
        level: float = 0.95,
        of: Literal["observation", "mean"] = "observation",
    ) -> pd.DataFrame:
        """As for a module, and for the rows' sites if those are known.

        :param site: one name, or one for each row, where None stands for a new site. Without it,
            a row is taken to come from the sites whose rows lay near it.
        """
        if site is None:
            return super().predict(X, level=level, of=of)
        if isinstance(site, str) or not isinstance(site, Iterable):
            return self.for_site(site).predict(X, level=level, of=of)
        snapshot, inputs, index = self._to_predict(X, level, of)
        places, names = site_codes(site, len(inputs), index)
        if not len(inputs):
            return super().predict(X, level=level, of=of)
        tables = []
        for k, predictor in enumerate(self._predictors(names)):
            rows = np.flatnonzero(places == k)
            table = predictor.source.table(inputs[rows], level, of == "mean")
            tables.append(pd.DataFrame(table, rows))
        table = pd.concat(tables).sort_index()
        return table if index is None else table.set_axis(index)

    def for_site(self, name: str) -> SitePredictor:
        """A predictor for rows of the named module, with its deviation and its own noise."""
        return self._predictors([str(name)])[0]

    def for_new_site(self) -> SitePredictor:
        """A predictor for a site that is like the modules' but is none of them."""
        return self._predictors([None])[0]

    def add(self, modules: Modules) -> "MetaGP":
        """A new meta-GP with these modules too, and `q` solved again at the same hyperparameters.

        A new column or level is a new input of the kernel, so then the defaults are learned afresh.
        """
        before = self._carrying()
        return self._with_modules(before, [*before.modules, *as_modules(modules)])

    def remove(self, name: str) -> "MetaGP":
        """A new meta-GP without the named module, and `q` solved again at the same hyperparameters.

        The defaults are learned afresh if a column or level goes with it. So they are if it was the
        last module to fail the disclosure guard, so that a file keeps no trace of its rows.
        """
        before = self._carrying()
        return self._with_modules(before, before.evidence.without(str(name)))

    @computing()
    def _with_modules(self, before: Plan, modules: Sequence[FrozenModule]) -> "MetaGP":
        old, gp = before.evidence, self._parts().spec()
        # Parts that were given have inputs for the columns as they are, so those must stay.
        defaults = before.default_kernel and before.default_mean and before.places_inducing(gp)
        plan = replace(before, evidence=(evidence := old.replaced(modules, defaults, self._keys())))
        if unknown := [name for name in evidence.members if name not in plan.outputs]:
            raise IncompatibleModulesError(
                f"The meta-GP has the output(s) {listing(plan.outputs)}, not {listing(unknown)}. "
                "To take in another output, build a new one: MetaGP([*meta.modules, module])."
            )
        for name, part in zip(plan.outputs, self._schema()[2]):
            evidence.check_likelihood(name, part, "the meta-GP")
        if old.risks() and not evidence.risks():
            return self._afresh(plan.with_taint(gp))
        if evidence.columns.input_names != old.columns.input_names or (
            Alignment.between(old.columns, evidence.columns) and not (defaults and self.deviations)
        ):
            return self._afresh(plan)
        if self.deviations:
            gp = with_held_values(plan, gp)
            gp = place(plan, gp) if plan.places_inducing(gp) else gp
            return self._over(plan, with_default_noise(plan, gp))
        # The paper's model needs to read only the new modules, unless they change what the others
        # say, as private ones do.
        new, addition, sums = modules[len(old.modules) :], None, None
        if new and not reaches(before, gp, evidence.only(new)):
            gp = place(plan, gp)
        elif new and not any(module.release for module in new):
            addition = evidence.only(new)
            earlier = self._sums(lambda: evidence_sums(old, before, gp))
            sums = Statistics.total([earlier, evidence_sums(addition, before, gp)])
        return self._over(plan, with_default_noise(plan, gp, addition), sums)

    @computing()
    def migrated(self, solved: Callable[[FrozenModule], FrozenModule], unsolved: bool) -> "MetaGP":
        """For `load`: with each module `solved`, and itself fitted again if it is `unsolved`."""
        plan, old = self._plan, self._plan.evidence
        modules = list(map(solved, old.modules))
        if any(map(operator.is_not, modules, old.modules)):
            self._plan = plan = replace(plan, evidence=Evidence(modules, old.columns, old.scales))
        if unsolved:
            self._become(self._afresh(replace(plan, fitted=False)))
            plan = replace(self._plan, new_count=plan.new_count, fitted=True)
            self._adopt(*fit_meta(plan, self._parts().spec(), None, Trainer(policy.MODEL_STEPS)))
            self._take_plan(plan)
        return self

    def _become(self, other: "MetaGP") -> None:
        self._start(other._parts(), other._notes, self.num_data, other._plan)

    def _afresh(self, plan: Plan) -> "MetaGP":
        """A new meta-GP with copies of the parts that were given, and new defaults."""
        kernel, mean, likelihood, inducing = gpflow.utilities.deepcopy(self._parts()[:4])
        evidence = plan.evidence
        if not plan.default_inducing and (
            wider := Alignment.between(self._notes.columns, evidence.columns)
        ):
            inducing = wider.points(self._parts().spec().Z)
        parts = zip(plan.outputs, output_likelihoods(likelihood, len(plan.outputs)))
        given = {
            output: part
            for output, part in parts
            if output not in plan.default_noise or output not in plan.evidence.members
        }
        meta = MetaGP(
            evidence,
            kernel=seasonal_form(kernel) if plan.default_kernel else kernel,
            likelihood=likelihood if len(given) == len(plan.outputs) else given or None,
            mean_function=None if plan.default_mean else mean,
            num_inducing=plan.num_inducing if plan.default_inducing else None,
            inducing_variable=None if plan.default_inducing else inducing,
            num_latent_gps=self.q_mu.shape[1],
            num_data=self.num_data,
            deviations=plan.may_deviate,
        )
        meta._plan = replace(meta._plan, tainted=plan.tainted)
        return meta.fit() if plan.fitted else meta

    @computing()
    def report(self) -> pd.DataFrame:
        """A row for each module: what it adds, and whether it can be trusted. See docs/trust.md."""
        return report(self.snapshot(), self._plan.evidence).iloc[: len(self.modules)]

    @computing()
    def effect(
        self, X: Inputs, column: ColumnKey, values: Sequence[object], *, level: float = 0.95
    ) -> pd.DataFrame:
        """The shared function with `column` at `values[1]` less that at `values[0]`, over `X`.

        It is on the link's scale, with a row for each function: `estimate`, `sd`, `lower` and
        `upper`. The interval allows for how far the sites differ, and for the doubt about that.
        """
        return effect(self._with_all_evidence(), X, column, values, level)

    def site_effects(
        self, X: Inputs, column: ColumnKey, values: Sequence[object], *, level: float = 0.95
    ) -> pd.DataFrame:
        """The columns of `effect` for each site, in the modules' order, over the same rows `X`.

        Each draws on the other sites as far as they are alike. With several functions, the index
        is of sites and the functions that they measured.
        """
        snapshot, plan = self._with_all_evidence(), self._plan
        measured = [{witness.name for witness in witnesses} for witnesses in plan.witnesses]
        held = ([m.name, *(name for _, name in m.lineage)] for m in plan.evidence.modules)
        names = [
            name for name in dict.fromkeys(chain(*held)) if any(name in own for own in measured)
        ]
        sites = [predictor.source.deviations for predictor in self._predictors(names)]
        table = effect(snapshot, X, column, values, level, sites)
        if len(measured) == 1:
            return table.set_axis(pd.Index(names, name="site"))
        table.index = pd.MultiIndex.from_product(
            [names, snapshot.function_names], names=["site", "output"]
        )
        return table[[name in own for name in names for own in measured]]

    def summary(self) -> pd.DataFrame:
        """Each variance component, lengthscale and noise level, in plain words and raw units."""
        return summary(self.snapshot())

    def _with_all_evidence(self) -> Snapshot:
        """The mixed model's effects come from its sites, which hold no outside optimiser's rows."""
        if self.deviations:
            self._carrying()
        return self.snapshot()

    @computing()
    def _holding(self, rows: Dataset) -> "MetaGP":
        """A copy with these rows as its new site, at the same hyperparameters."""
        before, gp = self._present_plan().without_new(), self._parts().spec()
        plan = before.with_new(modules_of(rows, before, gp, site_name(NEW_ROWS, before)))
        return self._over(plan, with_default_noise(plan, with_held_values(plan, gp)))

    @computing()
    def _predictors(self, names: Iterable[str | None]) -> list[SitePredictor]:
        state = self.snapshot(), self._present_plan(), self.disclosure_risks()
        return [SitePredictor.of(name, *state) for name in names]

    def _facts(self) -> dict[str, object]:
        plan = self._plan
        rows, new = (
            sum(m.num_data or 0 for m in group) for group in (plan.modules, plan.new_modules)
        )
        facts = {"modules": len(plan.modules), "rows": rows} | ({"new_rows": new} if new else {})
        return facts | super()._facts() | {"deviations": bool(self.deviations)}


@read_model.register
def _(model: MetaGP, with_data: bool) -> Trained:
    plan = model._plan.without_new() if with_data else model._carrying()
    return Trained(model.snapshot(), model.outputs, evidence=plan.evidence)
