"""A module under differential privacy: release the rows' sums, and fit a GP to those."""

from dataclasses import replace

import gpflow
import numpy as np
from gpflow.likelihoods import Gaussian, Likelihood

from .. import policy
from ..aliases import Array, Data
from ..blueprints.tree import as_kept, free, positive
from ..core.condense import Scatter
from ..core.posterior import Posterior
from ..core.spec import Spec
from ..data.columns import pooled_by_group
from ..data.dataset import DEFAULT_OUTPUT, raw_columns
from ..data.inputs import spread
from ..data.labels import as_label
from ..errors import ArgumentError
from ..evidence.evidence import Evidence
from ..evidence.module import FrozenModule, identify
from ..evidence.private import inverse_link
from ..likelihoods import Bernoulli
from ..likelihoods.stock import family_of
from ..prediction.snapshot import Snapshot
from ..privacy.differential.axes import Levels, Range
from ..privacy.differential.basis import Basis
from ..privacy.differential.budget import Bound, Privacy
from ..privacy.differential.pool import count_of, margins_of, readings
from ..privacy.differential.release import Release, exact_sums
from .meta.fit import fit_meta
from .meta.set_up import set_up
from .starts.sizing import default_mean, gaussian, sloped_kernel
from .trainer import Trainer


def private_module(
    data: Data,
    privacy: Privacy,
    likelihood: Likelihood | None,
    name: str | None,
    output: str | None,
    earlier: FrozenModule | None = None,
) -> FrozenModule:
    """:param earlier: a private module of the same rows, which this one replaces."""
    inputs, label, y = raw_columns(data)
    output = output or label or DEFAULT_OUTPUT
    key = next((key for key in (output, label) if key in privacy.bounds), label or output)
    if key in inputs:
        raise ArgumentError(
            f"The target and an input are both named {key!r}, so they would share their bounds. "
            "Name the target with output=."
        )
    likelihood, target, y = _read_target(y, privacy.of(key, "the target"), likelihood)
    basis = Basis.of(privacy, list(inputs))
    release = Release.of(privacy, tuple(inputs), target, exact_sums(basis, basis.cells(inputs), y))
    # From here on, the rows are not touched.
    if not (earlier and earlier.release):
        return module_of(release, likelihood, name, output)
    module = module_of(release.after(earlier.release), likelihood, name, output)
    return replace(module, lineage=earlier.lineage or ((earlier.identity, earlier.name),))


def _read_target(
    column: Array, bound: Bound, likelihood: Likelihood | None
) -> tuple[Likelihood, Range, Array]:
    """The likelihood, the range of its targets, and those within [−1, 1]."""
    if likelihood is None and isinstance(bound, list):
        if len(bound) != 2 or not (isinstance(bound[0], str) or set(bound) == {0, 1}):
            raise ArgumentError(
                f"The target's bounds are the list {bound}. Give a tuple (low, high) for a number, "
                "or likelihood=Bernoulli(classes) for two classes."
            )
        likelihood = Bernoulli(bound) if isinstance(bound[0], str) else Bernoulli()
    if likelihood is None or type(likelihood) is Gaussian:
        if len(bound) != 2 or isinstance(bound[0], str) or not bound[0] < bound[1]:  # type: ignore[operator]
            raise ArgumentError(f"A Gaussian target's bounds must be (low, high), not {bound}.")
        target = Range(*map(float, bound))  # type: ignore[arg-type]
        return gaussian(positive(1.0)), target, target.read(column)
    labels = tuple(map(as_label, classes := family_of(likelihood).classes))
    if set(bound) != set(classes):
        raise ArgumentError(
            f"The target's bounds are {bound}, but the likelihood's classes are {list(classes)}. "
            "Declare them with likelihoods.Bernoulli(classes), or give no likelihood."
        )
    return likelihood, Range(0.0, 1.0), 2 * Levels(labels, False).read(column) - 1


def module_of(
    release: Release, likelihood: Likelihood, name: str | None, output: str
) -> FrozenModule:
    """It predicts as a meta-GP of itself alone would."""
    columns, link = margins_of(release).columns(release.inputs), inverse_link(likelihood)
    ((site, rows, moments, noise),) = readings([release], columns, link)
    kernel, jitter = sloped_kernel(columns.width), gpflow.default_jitter()
    sd = np.sqrt(pooled_by_group(spread(site.Z) ** 2, columns.groups, np.sum))
    kernel.lengthscales = positive(policy.PRIVATE_SCALE * np.where(sd > 0, sd, 1))
    kernel.variance = positive(moments[1])
    likelihood = likelihood if link else gaussian(positive(noise))
    gp = Spec.of(kernel, default_mean(1), likelihood, [free(site.Z)])
    q = Posterior(np.zeros((1, 1, len(site.Z))), np.eye(len(site.Z))[None, None])
    start = FrozenModule(
        *identify([site], name),
        Snapshot(gp, jitter, q, columns, (output,)),
        (site,),
        constant=0.0,
        elbo=0.0,
        num_data=max(round(count_of(release)[0]), 1),
        rows=(rows,),
        moments=moments[None],
        scatter=np.array([Scatter(noise=noise)]),
        flat=(False,),
        learned_noise=(False,),
    )
    plan, gp, _ = set_up(Evidence([start]), jitter)
    trainer = Trainer(policy.PART_STEPS)
    _, gp, q = fit_meta(plan, gp, None, trainer, False, None)
    source = Snapshot(Spec(as_kept(gp.tree), gp.values), jitter, q, columns, (output,))
    return replace(start, source=source, elbo=trainer.log[-1].objective, release=release)
