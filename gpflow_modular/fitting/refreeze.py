"""A site's next round, for sites that can answer more than once."""

from collections.abc import Callable
from dataclasses import replace

from gpflow.likelihoods import Likelihood

from ..aliases import Array, Data
from ..blueprints.tree import holds
from ..core.bound import solve
from ..core.condense import Scatter, condense, matching_factors, site_constant
from ..core.functions import LocalNoise, Selected, SiteNoise
from ..core.kernels import latent_kernels, mixed
from ..core.spec import Spec
from ..data.align import Alignment, aligned
from ..data.dataset import Dataset, for_training, read_data
from ..errors import ArgumentError, DataError, IncompatibleModulesError, check_type, listing
from ..evidence.evidence import Evidence
from ..evidence.module import FrozenModule
from ..freezing.assemble import Assembly, row_blocks
from ..likelihoods import HeterogeneousLikelihood
from ..likelihoods.stock import targets_of
from ..numerics.threads import computing
from ..prediction.predictor import Predictor
from ..prediction.snapshot import Snapshot
from ..privacy.differential.budget import Privacy
from ..privacy.risks import BORROWED, Risk, points_may_be_rows
from .private import private_module


@computing()
def refreeze(
    module: FrozenModule,
    meta: Predictor,
    data: Data,
    *,
    damping: float = 0.5,
    privacy: Privacy | None = None,
) -> FrozenModule:
    """A module that replaces `module`: its rows, taken at the meta-GP's `q`, `Z` and kernel.

    With deviations they are taken at the prediction for this site, and stay on the module's own
    points and kernel unless it is coarse.

    :param meta: the `MetaGP`, or the module that freezing it gives.
    :param data: the rows that `module` was made from, in raw units.
    :param damping: the share of the old site that is kept. Use 0 for Gaussian targets, where one
        round is exact. Undamped rounds can diverge where sites hold different classes.
    :param privacy: for a private module, the budget of this round. The rows' sums are released
        again and averaged with the earlier ones, and the module carries the total.
    """
    if not isinstance(module, FrozenModule):
        raise ArgumentError(f"module must be a FrozenModule, not a {type(module).__name__}.")
    if not isinstance(meta, Predictor):
        raise ArgumentError(f"meta must be a MetaGP or a frozen one, not a {type(meta).__name__}.")
    if not (isinstance(damping, int | float) and 0 <= damping < 1):
        raise ArgumentError(f"damping must be from 0 up to but not including 1, not {damping!r}.")
    check_type("privacy", privacy, Privacy)
    if module.privacy and not privacy:
        raise ArgumentError(
            f"Module {module.name!r} is private, and another round reads its rows again. Give that "
            "round a budget of its own: refreeze(..., privacy=Privacy(epsilon, delta, bounds))."
        )
    if privacy and not module.privacy:
        raise ArgumentError(
            f"Module {module.name!r} was released without privacy, which no later round can give "
            "it. For a private module, call fit_module(data, privacy=...)."
        )
    if privacy:
        likelihood = module.source.gp.sketch(module.source.structure.likelihood)
        return private_module(data, privacy, likelihood, module.name, module.outputs[0], module)
    whole, source = meta.snapshot(), module.source
    old = Evidence([module], whole.columns)
    if Alignment.between(whole.columns, old.columns):
        raise IncompatibleModulesError(
            f"Module {module.name!r} has columns or levels that meta lacks."
        )
    at, functions = _as_seen_by(module, old, whole)
    # An array keeps the order that the site first gave, though later rounds have the meta-GP's.
    given = source.columns.only(module.given_columns) if module.given_columns else source.columns
    rows = read_data(data, targets_of(source.structure.likelihoods), given, module.outputs)
    rows = for_training(rows, lenient=True).on(source.columns)
    if module.num_data and len(rows.X) - module.num_data not in (0, module.withheld):
        raise DataError(
            f"data has {len(rows.X)} rows, but module {module.name!r} was made from "
            f"{module.num_data}. Pass those very rows, in raw units."
        )
    names = {module.name, *(name for _, name in module.lineage)}
    deviations = tuple(
        function.among(w.name in names for w in function.witnesses) for function in whole.deviations
    )
    site = replace(whole, deviations=deviations) if deviations else whole

    def predict(X: Array) -> list[Array]:
        return [part[:, functions] for part in site.predict_f(X)]

    # On Z* a module would lose its own detail, unless it is too coarse to have any.
    coarse = any(w.blur and not w.counts for function in deviations for w in function.witnesses)
    if deviations and not (coarse or source.deviations or old.scales):
        return _again(
            module,
            source,
            rows,
            lambda X: predict(aligned(X, source.columns, whole.columns)),
            damping,
            (),
            False,
        )
    borrowed = (BORROWED,) * points_may_be_rows(meta.disclosure_risks())
    return _again(module, at, rows.on(whole.columns), predict, damping, borrowed, not deviations)


def _again(
    module: FrozenModule,
    at: Snapshot,
    rows: Dataset,
    predict: Callable[[Array], list[Array]],
    damping: float,
    risks: tuple[Risk, ...],
    at_q: bool,
) -> FrozenModule:
    """The rows as a module on the points and kernel of `at`, taken at the marginals `predict`.

    :param at_q: whether those are the marginals of `at`, so that the bound is to be exact there.
    """
    prior, structure = at.prior, at.structure
    blocks = row_blocks(structure, rows, prior.size)
    expected, factors = matching_factors(prior, at.q, blocks, None if at_q else predict)
    parts = (at.gp.sketch(output.node) for output in structure.outputs)
    old = Evidence([module], at.columns).on_scales_of(dict(zip(module.outputs, parts)))
    kept, _ = old.blocks(structure, module.outputs, prior.size) if damping else ([], 0)
    factors = [(1 - damping) * f for f in factors] + [damping * b.factors([], None) for b in kept]
    condensed = condense(prior, [*blocks, *kept], factors, at.columns.is_study and not at_q)
    alone = solve(prior, condensed.sites)
    q = at.q if at_q else alone.q
    if not at_q:
        expected = matching_factors(prior, q, blocks)[0]
    constant = site_constant(prior, q, condensed.sites, expected)
    # The kept site holds the rest of each row, so a row's leverage is that of its whole weight.
    leverage, scatter = condensed.leverage / (1 - damping), condensed.scatter
    scatter[..., Scatter._fields.index("noise")] *= 1 - damping
    sites, elbo = [condensed.of(0)], alone.value + constant
    assembly = Assembly.of_sites(prior, alone.q, sites, constant, elbo, leverage, scatter)
    facts = assembly.row_facts(0, rows)
    facts |= {"risks": facts["risks"] + risks, "learned_noise": module.learned_noise}
    facts["given_columns"] = module.given_columns or module.columns
    # The first round's identity stays in the lineage, so that no two rounds are merged together.
    lineage = module.lineage or ((module.identity, module.name),)
    return assembly.module(0, module.name, at.columns, module.outputs, lineage=lineage, **facts)


def _as_seen_by(
    module: FrozenModule, evidence: Evidence, meta: Snapshot
) -> tuple[Snapshot, list[int]]:
    """The shared function cut down to the module's outputs, and the functions that those have.

    A site keeps its own noise if sites differ.
    """
    if missing := [name for name in module.outputs if name not in meta.outputs]:
        raise IncompatibleModulesError(
            f"meta lacks module {module.name!r}'s output {listing(missing)}."
        )
    kernel, mean, _, inducing = meta.gp.sketch(meta.gp.tree)
    parts: list[Likelihood] = []
    functions: list[int] = []
    for name, site_output in zip(module.outputs, module.source.structure.outputs):
        output = meta.structure.outputs[meta.outputs.index(name)]
        evidence.check_likelihood(name, output.likelihood, "the meta-GP")
        local = holds(output.node, LocalNoise) or holds(output.node, SiteNoise)
        parts.append(
            module.source.gp.sketch(site_output.node) if local else meta.gp.sketch(output.node)
        )
        functions += range(output.functions.start, output.functions.stop)
    if functions != list(range(meta.structure.functions)):
        kernel = mixed(latent_kernels(kernel, len(inducing)), meta.prior.W[0][functions])
        mean = Selected(mean, meta.structure.functions, functions)
    likelihood = HeterogeneousLikelihood(parts) if len(parts) > 1 else parts[0]
    gp = Spec.of(kernel, mean, likelihood, inducing)
    return Snapshot(gp, meta.jitter, meta.q, meta.columns, module.outputs), functions
