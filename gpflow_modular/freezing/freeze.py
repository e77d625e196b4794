"""Turn a trained model into a module."""

from dataclasses import replace

import numpy as np
from gpflow.models import GPModel

from .. import policy
from ..aliases import Data, OutputNames
from ..core.blocks import SiteBlock
from ..core.bound import score, solve
from ..core.condense import matching_factors, ratio_site, site_constant
from ..core.projection import project
from ..core.site import Site
from ..data.dataset import Dataset, for_training, output_names, read_data
from ..errors import ArgumentError, DataError, UnsupportedModelError
from ..evidence.evidence import Evidence
from ..evidence.module import FrozenModule, checked_name
from ..likelihoods.stock import targets_of
from ..numerics.threads import computing
from ..prediction.snapshot import Snapshot
from ..privacy.risks import UNCHECKED
from .affine import ScalerLike
from .assemble import Assembly, row_blocks
from .row_weights import weighed, weighing_constant
from .scalers import in_raw_units
from .stock import Trained, read_model


@computing()
def freeze(
    model: GPModel,
    data: Data | None = None,
    *,
    name: str | None = None,
    output: OutputNames | None = None,
    x_scaler: ScalerLike | None = None,
    y_scaler: ScalerLike | None = None,
) -> FrozenModule:
    """Copy a trained `SVGP`, `SGPR`, `GPR`, `VGP` or `MetaGP` into a data-free module.

    :param data: the rows, as the model saw them. Give them whenever you can: the site is then
        accurate even if training stopped early, and can be checked for disclosure. Models that
        hold their rows need it only for a DataFrame's names.
    :param output: the output's name, or a list of names.
    :param x_scaler: the fitted affine scikit-learn scaler, or `(offset, scale)`, that made the
        model's inputs; `y_scaler` likewise for Gaussian targets. The module is in raw units.
    """
    name, names = checked_name(name), output_names(output)
    trained = read_model(model, data is not None)
    snapshot, rows = trained.snapshot, _read_rows(trained, data, names)
    snapshot.check_finite()
    if names and len(names) != len(snapshot.outputs):
        raise ArgumentError(
            f"output has {len(names)} name(s) for {len(snapshot.outputs)} output(s)."
        )
    if rows and not trained.evidence:
        snapshot = replace(snapshot, columns=rows.columns, outputs=rows.outputs)
    if x_scaler is not None or y_scaler is not None:
        if trained.evidence:
            raise ArgumentError("A meta-GP is in raw units already: it takes no scaler.")
        snapshot, rows = in_raw_units(snapshot, rows, x_scaler, y_scaler)
    if rows and snapshot.deviations:  # the rows are one more site
        return freeze(model._holding(rows), name=name, output=output)
    if trained.evidence:
        return freeze_evidence(snapshot, trained.evidence, rows, name, names)
    snapshot = replace(snapshot, outputs=names or snapshot.outputs)
    if rows is None:
        return _without_rows(snapshot, name, trained.num_data)
    assemble = _row_by_row if trained.on_rows else _once_settled
    made, rest = assemble(snapshot, rows), weighing_constant(rows, snapshot)
    made = replace(made, constant=made.constant + rest, elbo=made.elbo + rest)
    return _module(made, snapshot, rows, name)


def freeze_rows(snapshot: Snapshot, rows: Dataset) -> FrozenModule:
    """Rows as a module, taken at the snapshot's `q`, which may hold other evidence too."""
    prior = snapshot.prior
    blocks = row_blocks(prior.structure, rows, prior.size)
    return _module(Assembly.of(prior, snapshot.q, blocks), snapshot, rows, None)


def freeze_evidence(
    snapshot: Snapshot,
    evidence: Evidence,
    rows: Dataset | None = None,
    name: str | None = None,
    outputs: tuple[str, ...] | None = None,
) -> FrozenModule:
    """A meta-GP's modules, and any new rows, expressed on its own inducing points.

    With deviations the snapshot holds their sites one by one, and those are the evidence.
    """
    if rows:
        evidence = evidence.plus([freeze_rows(snapshot, rows)])
    prior = snapshot.prior
    if snapshot.deviations:
        assembly = Assembly.apart(snapshot, evidence.constant())
    else:
        blocks, constant = evidence.blocks(prior.structure, snapshot.outputs, prior.size)
        assembly = Assembly.of(prior, snapshot.q, blocks, constant)
    members = [evidence.members.get(output, []) for output in snapshot.outputs]
    witnesses = [evidence.witnesses(output) for output in snapshot.outputs]
    counts = [module.num_data for module in evidence.modules]
    return assembly.module(
        0,
        name,
        snapshot.columns,
        outputs or snapshot.outputs,
        num_data=None if None in counts else sum(count or 0 for count in counts),
        rows=tuple(sum(member.rows for member in group) for group in members),
        flat=tuple(all(witness.flat for witness in group) for group in witnesses),
        learned_noise=(False,) * len(members),
        lineage=evidence.lineage(),
        risks=tuple(evidence.risks()),
        withheld=sum(module.withheld for module in evidence.modules),
    )


def _module(assembly: Assembly, source: Snapshot, rows: Dataset, name: str | None) -> FrozenModule:
    return assembly.module(0, name, source.columns, source.outputs, **assembly.row_facts(0, rows))


def _once_settled(snapshot: Snapshot, rows: Dataset) -> Assembly:
    """Sites at the model's `q`, or at the best `q` if training stopped well short of it.

    A non-Gaussian row is only quadratic near the `q` that it is taken at. Either way the module
    predicts as its source does.
    """
    prior, q = snapshot.prior, snapshot.q
    blocks = row_blocks(prior.structure, rows, prior.size)
    if not all(block.conjugate for block in blocks):
        expected, factors, _ = score(prior, project(prior, blocks), q)
        elbo, slack = expected - q.kl(), policy.SHORTFALL_A_ROW * len(rows.X)
        best = solve(prior, blocks, factors, slack / 10)
        if best.value[0] > elbo[0] + slack:
            return replace(Assembly.of(prior, best.q, blocks), q=q, elbo=elbo)
    return Assembly.of(prior, q, blocks)


def _read_rows(
    trained: Trained, data: Data | None, names: tuple[str, ...] | None
) -> Dataset | None:
    given = trained.data if data is None else data
    if given is None:
        return None
    snapshot = trained.snapshot
    likelihoods = snapshot.structure.likelihoods
    known = trained.outputs or (names if names and len(names) == len(likelihoods) else None)
    rows = read_data(given, targets_of(likelihoods), snapshot.columns, known)
    if data is not None and trained.data:
        pairs = zip((rows.X, rows.Y), trained.data)
        if not all(a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=0) for a, b in pairs):
            raise DataError(
                "data differs from the rows that the model holds. Pass those very rows, with the "
                "columns in the same order and before any unscaling, or leave data out."
            )
        rows = replace(rows, X=trained.data[0], Y=trained.data[1])
    return for_training(weighed(rows, trained.weights, snapshot))


def _without_rows(snapshot: Snapshot, name: str | None, num_data: int | None) -> FrozenModule:
    prior, q = snapshot.prior, snapshot.q
    if prior.structure.functions > 1 or prior.structure.mixing is not None:
        raise UnsupportedModelError(
            "A multi-output or multi-function model needs its data to be frozen, because its q "
            "mixes the evidence on all its functions. Call freeze(model, data)."
        )
    if q.kl()[0] < 1e-8:
        raise UnsupportedModelError(
            "The model is untrained: its q is still the prior, so it holds no evidence. Train it, "
            "or call freeze(model, data)."
        )
    site, constant = ratio_site(prior, q)
    return Assembly.of_sites(prior, q, [(site,)], [constant], [0.0], None).module(
        0,
        name,
        snapshot.columns,
        snapshot.outputs,
        num_data=num_data,
        rows=(num_data or 0,),
        flat=(False,),
        learned_noise=(bool(num_data) and prior.structure.outputs[0].learns_noise,),
        risks=(UNCHECKED,),
    )


def _row_by_row(snapshot: Snapshot, rows: Dataset) -> Assembly:
    """For `GPR` and `VGP`, where each row is an inducing point and nothing is interpolated."""
    prior, q = snapshot.prior, snapshot.q
    if q.root.size:
        expected, factors = matching_factors(
            prior, q, row_blocks(prior.structure, rows, prior.size)
        )
        beta, t = np.concatenate(factors, -1)[0]
    else:
        beta = 1 / np.asarray(snapshot.jitter)
        t = beta * rows.Y.T
    sites = tuple(
        Site(rows.X.copy(), np.diag(root), linear / root) for root, linear in zip(np.sqrt(beta), t)
    )
    if q.root.size:
        blocks = [SiteBlock(function, site[None, None]) for function, site in enumerate(sites)]
        constant, elbo = site_constant(prior, q, blocks, expected), expected - q.kl()
    else:
        log_root = sum(np.log(np.diag(root[0])).sum() for root in prior.roots)
        constant = np.array([0.5 * np.sum(np.log(beta / (2 * np.pi)))])
        elbo = np.array([-0.5 * np.sum(q.mean**2 + np.log(2 * np.pi)) - log_root])
    return Assembly.of_sites(prior, q, [sites], constant, elbo, np.ones((1, len(rows.X))))
