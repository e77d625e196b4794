"""The meta-GP: one sparse GP over the evidence of many modules."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import gpflow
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
from ..errors import IncompatibleModulesError, WithheldRowsWarning, check_count, listing
from ..evidence.evidence import Evidence, Modules, as_modules
from ..evidence.module import FrozenModule
from ..fitting.meta.fit import fit_meta, restarted
from ..fitting.meta.inducing import place, reaches
from ..fitting.meta.new_rows import modules_of
from ..fitting.meta.plan import Plan, best_posterior, evidence_sums, with_default_noise
from ..fitting.meta.set_up import set_up
from ..freezing.freeze import freeze_rows
from ..freezing.stock import Trained, read_model
from ..likelihoods.heterogeneous import output_likelihoods
from ..numerics.threads import computing
from ..prediction.snapshot import Snapshot
from .base import Notes
from .bridge import Parts, inducing_for, inducing_points_at, q_parameters, with_defaults
from .planned import PlannedSVGP
from .site import SitePredictor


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
        sums = evidence_sums(plan.evidence, plan, gp)
        by_name = dict(zip(plan.outputs, output_likelihoods(likelihood, len(plan.outputs))))
        parts = Parts(
            kernel,
            mean_function or gp.build(gp.structure.mean_node),
            with_defaults(
                likelihood, plan.outputs, {name: by_name[name] for name in plan.default_noise}
            ),
            inducing_for(kernel, inducing_variable),
            *q_parameters(best_posterior(plan, gp, sums)),
        )
        self._take_parts(
            parts, Notes(plan.evidence.columns, plan.outputs, plan.jitter), True, num_data
        )
        self._take_plan(plan, sums)

    @property
    def modules(self) -> tuple[FrozenModule, ...]:
        return self._plan.modules

    def fit(
        self,
        data: Data | None = None,
        *,
        maxiter: int = policy.MODEL_STEPS,
        batch_size: int | None = None,
        verbose: bool | None = None,
    ) -> "MetaGP":
        """Train on the modules plus this `data`, if any. Rows of an earlier call are forgotten.

        The rows are not stored. A module of them is, and `freeze`, `add` and `remove` carry it on.
        A default `Z*` is chosen afresh.
        """
        return self._fit(data, self._plan.may_deviate, maxiter, batch_size, verbose)

    def for_site(self, name: str) -> SitePredictor:
        """A predictor for rows of the named module, with its deviation and its own noise."""
        return self._predictor(str(name))

    def for_new_site(self) -> SitePredictor:
        """A predictor for a site that is like the modules' but is none of them."""
        return self._predictor(None)

    @computing()
    def add(self, modules: Modules) -> "MetaGP":
        """A new meta-GP with these modules too, and `q` solved again at the same kernel.

        A default `Z*` moves only if it would miss them. A new column or level is a new input of
        the kernel, so then the defaults are learned afresh.
        """
        before, new, gp = self._carrying(), as_modules(modules), self._parts().spec()
        if not new:
            return self._over(before, gp)
        plan = replace(before, evidence=before.evidence.plus(new))
        if unknown := [name for name in plan.evidence.members if name not in plan.outputs]:
            raise IncompatibleModulesError(
                f"The meta-GP has the output(s) {listing(plan.outputs)}, not {listing(unknown)}. "
                "To take in another output, build a new one: MetaGP([*meta.modules, module])."
            )
        if Alignment.between(before.evidence.columns, plan.evidence.columns):
            return self._afresh(plan, plan.evidence)
        if plan.by_rows is not None:
            plan = plan.weighed(plan.by_rows, before.evidence)
        addition, sums = plan.evidence.only(new), None
        # A private module changes what the others on its basis say.
        private = any(module.release for module in new)
        for name, part in zip(plan.outputs, self._schema()[2]):
            addition.check_likelihood(name, part, "the meta-GP")
        if plan.spreads is None and reaches(before, gp, addition):
            if not private:
                earlier = self._sums(lambda: evidence_sums(before.evidence, before, gp))
                sums = Statistics.total([earlier, evidence_sums(addition, before, gp)])
        elif plan.spreads is None:
            gp = place(plan, gp, plan.survey(gp))
        return self._over(plan, with_default_noise(plan, gp, None if private else addition), sums)

    @computing()
    def remove(self, name: str) -> "MetaGP":
        """A new meta-GP without the named module, and `q` solved again at the same kernel and `Z*`.

        If that was the last module to fail the disclosure guard, all that was learned with it is
        learned again without it, so that a file keeps no trace of its rows.
        """
        before, gp = self._carrying(), self._parts().spec()
        plan = replace(before, evidence=before.evidence.minus(str(name)))
        if not before.evidence.risks() or plan.evidence.risks():
            return self._over(plan, with_default_noise(plan, gp))
        # Its levels go with it, unless given parts have inputs for them.
        defaults = plan.default_kernel and plan.default_mean and plan.default_inducing
        columns = None if defaults and self.levels else plan.evidence.columns
        evidence = Evidence(plan.evidence.modules, columns).in_order_of(before.evidence)
        return self._afresh(replace(plan, tainted=restarted(plan, gp)[0].tainted), evidence)

    def _afresh(self, plan: Plan, evidence: Evidence) -> "MetaGP":
        """A new meta-GP with copies of the parts that were given, and new defaults."""
        kernel, mean, likelihood, inducing = gpflow.utilities.deepcopy(self._parts()[:4])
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
        `upper`. After `fit`, the interval allows for the differences between sites.
        """
        return effect(self.snapshot(), X, column, values, level)

    def _fit(
        self,
        data: Data | None,
        deviate: bool,
        maxiter: int = policy.MODEL_STEPS,
        batch_size: int | None = None,
        verbose: bool | None = None,
    ) -> "MetaGP":
        rows, before = None if data is None else self._read(data), self._present_plan()
        with self._training(maxiter, batch_size, verbose) as trainer:
            plan, gp = before.without_new(), self._parts().spec()
            if before.evidence.risks() and not plan.evidence.risks():
                plan, gp = restarted(plan, gp)
            if free := self._parts().has_free_q():
                plan = plan.with_new(modules_of(rows, plan, gp) if rows else [])
                plan, gp, q = fit_meta(
                    plan, gp, rows, trainer, deviate and trainer.maxiter > 0, batch_size
                )
                result = Snapshot(gp, plan.jitter, q, self._notes.columns, plan.outputs)
            else:
                self._fit_with_scipy(rows, trainer)
                result = self.snapshot()
            if rows and plan.spreads is None:  # they were taken as they are, on Z*
                plan = plan.with_new([freeze_rows(result, rows)])
            elif rows and not free:
                plan = plan.with_new(modules_of(rows, plan, gp))
            with self._cache.lock:
                if free:
                    self._take_fit(plan, gp, q)
                self._take_plan(replace(plan, fitted=True))
        trainer.warn()
        if withheld := sum(module.withheld for module in plan.new_modules):
            message = f"{withheld} isolated row(s) were withheld, as they could be read back."
            warnings.warn(message, WithheldRowsWarning, stacklevel=3)
        return self

    @computing()
    def _holding(self, rows: Dataset) -> "MetaGP":
        """A copy with these rows as its new site, at the same hyperparameters."""
        before, gp = self._present_plan().without_new(), self._parts().spec()
        plan = before.with_new(modules_of(rows, before, gp))
        plan = plan.weighed(plan.by_rows or (), before.evidence)
        return self._over(plan, with_default_noise(plan, gp))

    @computing()
    def _predictor(self, name: str | None) -> SitePredictor:
        risks = self.disclosure_risks()
        return SitePredictor.of(name, self.snapshot(), self._present_plan(), risks)

    def _facts(self) -> dict[str, object]:
        plan = self._plan
        rows, new = (
            sum(m.num_data or 0 for m in group) for group in (plan.modules, plan.new_modules)
        )
        facts = {"modules": len(plan.modules), "rows": rows} | ({"new_rows": new} if new else {})
        return facts | super()._facts() | {"deviations": plan.spreads is not None}


@read_model.register
def _(model: MetaGP, with_data: bool) -> Trained:
    plan = model._plan.without_new() if with_data else model._carrying()
    return Trained(model.snapshot(), model.outputs, evidence=plan.evidence)
