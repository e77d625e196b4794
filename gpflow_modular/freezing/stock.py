"""Read a GPflow model into a snapshot, without changing it."""

from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import gpflow
import numpy as np
from gpflow import kernels, models
from gpflow.base import TensorType

from ..aliases import Array
from ..blueprints.tree import Value, free
from ..core.bound import solve
from ..core.covariance import Stationary
from ..core.kernels import ModularCoregionalization, check_mixing, mixing_weights
from ..core.posterior import Posterior
from ..core.prior import Jitter, Prior
from ..core.spec import Spec
from ..core.structure import inducing_inputs
from ..data.columns import Columns
from ..data.dataset import Dataset, default_outputs
from ..data.targets import keys_of
from ..errors import UnsupportedModelError
from ..evidence.evidence import Evidence
from ..likelihoods import HeterogeneousLikelihood
from ..likelihoods.heterogeneous import check_likelihood, declared_outputs, targets_in
from ..likelihoods.levels import check_levels, for_output, for_typical_row, level_shapes
from ..numerics.linalg import T, diagonal
from ..prediction.snapshot import Snapshot
from .assemble import row_blocks
from .proof import prove_copy
from .row_weights import row_weights


@dataclass(frozen=True)
class Trained:
    """A model as freezing sees it."""

    snapshot: Snapshot
    # The outputs' names, unless they are only defaults.
    outputs: tuple[str, ...] | None
    num_data: int | None = None
    # The rows that the model itself holds, and whether its inducing points are those rows.
    data: tuple[Array, Array] | None = None
    on_rows: bool = False
    # The modules of a meta-GP.
    evidence: Evidence | None = None
    # Those of the rows, if the likelihood has a level for each.
    weights: Array | None = None


@singledispatch
def read_model(model: object, with_data: bool) -> Trained:
    """:param with_data: whether rows are being given with it."""
    raise UnsupportedModelError(
        f"model is a {type(model).__name__}, but freeze takes a GPflow SVGP, SGPR, GPR or VGP."
    )


def whitened(prior: Prior, q_mu: TensorType, q_sqrt: TensorType, whiten: bool) -> Posterior:
    """GPflow's `q_mu` and `q_sqrt`, in any of their forms."""
    mean, root = _floats(q_mu).T[None], _floats(q_sqrt)
    root = (np.tril(root) if root.ndim == 3 else root.T[..., None] * np.eye(len(root)))[None]
    if whiten:
        return Posterior(mean, root)
    whiteners = np.stack(prior.whiteners, 1)
    return Posterior((whiteners @ mean[..., None])[..., 0], whiteners @ root)


def known_count(num_data: int | TensorType | None) -> int | None:
    return None if num_data is None else int(num_data)


@read_model.register
def _(model: models.svgp.SVGP_deprecated, with_data: bool) -> Trained:
    plain = isinstance(model.inducing_variable, gpflow.inducing_variables.InducingPoints)
    if plain and isinstance(model.kernel, kernels.MultioutputKernel):
        raise UnsupportedModelError(
            "A multi-output kernel with plain InducingPoints has one q over all outputs. Build the "
            "model with SharedIndependentInducingVariables, or use ModularSVGP."
        )
    gp = _describe(model, inducing_inputs(model.inducing_variable, model.q_mu.shape[1]))
    relative = isinstance(model.kernel, ModularCoregionalization)
    prior = Prior.of(gp, gpflow.default_jitter() if relative else _stock_jitter(gp))
    q = whitened(prior, model.q_mu, model.q_sqrt, model.whiten)
    return _trained(model, gp, prior.jitter, q, num_data=known_count(model.num_data))


@read_model.register
def _(model: models.sgpr.SGPR_deprecated, with_data: bool) -> Trained:
    if isinstance(model, models.CGLB):
        raise UnsupportedModelError(
            "A CGLB predicts from all its rows, and not through its inducing points. Freeze a GPR "
            "or an SGPR with its kernel and noise."
        )
    X, Y = _held_data(model)
    gp = _describe(model, inducing_inputs(model.inducing_variable, Y.shape[1]))
    prior = Prior.of(gp, _stock_jitter(gp))
    rows = Dataset(X, Y, Columns.numbers(X.shape[1]), (), row_weights(model.likelihood))
    q = solve(prior, row_blocks(prior.structure, rows, prior.size)).q
    return _trained(model, gp, prior.jitter, q, data=(X, Y))


@read_model.register
def _(model: models.vgp.VGP_deprecated, with_data: bool) -> Trained:
    X, Y = _held_data(model)
    gp = _describe(model, [free(X)] * model.q_mu.shape[1])
    prior = Prior.of(gp, _stock_jitter(gp))
    q = whitened(prior, model.q_mu, model.q_sqrt, True)
    return _trained(model, gp, prior.jitter, q, data=(X, Y), on_rows=True)


@read_model.register
def _(model: models.gpr.GPR_deprecated, with_data: bool) -> Trained:
    """An exact GP is a sparse one whose inducing values are the noisy targets, known for sure."""
    X, Y = _held_data(model)
    gp = _describe(model, [free(X)] * Y.shape[1])
    noise = np.broadcast_to(model.likelihood.conditional_variance(*model.data), Y.shape)
    prior = Prior.of(gp, _stock_jitter(gp, noise.T))
    residual = Y.T - prior.structure.mean(prior.values, X[None], range(Y.shape[1]))[0]
    mean = (residual[:, :, None] @ T(np.stack(prior.whiteners, 1)))[:, :, 0]
    q = Posterior(mean, np.zeros((*mean.shape, 0)))
    return _trained(model, gp, prior.jitter, q, data=(X, Y), on_rows=True)


def _describe(model: models.GPModel, inducing: list[Value] | list[TensorType]) -> Spec:
    kernel, likelihood = model.kernel, model.likelihood
    check_mixing(kernel)
    check_likelihood(likelihood)
    if keys := keys_of(targets_in(likelihood)):
        raise UnsupportedModelError(
            f"The likelihood reads column {keys[0]!r}, which a stock model's inducing points hold "
            "too. Train it as a ModularSVGP, or with fit_module."
        )
    if (weights := row_weights(likelihood)) is not None:
        if hasattr(model, "data") and len(weights) != len(model.data[0]):
            check_levels(likelihood, 1)
        likelihood = for_typical_row(likelihood)
    outputs = len(inducing) if (W := mixing_weights(kernel)) is None else len(_floats(W))
    check_levels(likelihood, outputs)
    # Only the engine's own Gaussian picks out each output's level by itself.
    if level_shapes(likelihood) and type(likelihood) is not gpflow.likelihoods.Gaussian:
        parts = [for_output(likelihood, d, outputs) for d in range(outputs)]
        likelihood = HeterogeneousLikelihood(parts)
    return Spec.of(kernel, model.mean_function, likelihood, inducing)


def _floats(tensor: TensorType) -> Array:
    return np.asarray(tensor).astype(float)


def _held_data(model: models.GPModel) -> tuple[Array, Array]:
    return _floats(model.data[0]), _floats(model.data[1])


def _stock_jitter(gp: Spec, added: Array | None = None) -> Array:
    """What GPflow puts on the diagonal of `K_ZZ`: an absolute jitter, and any noise in the kernel.

    That noise is in a point's variance, but not in its covariance with a copy of itself.
    """
    structure, values = gp.structure, gp.batched
    noise = []
    for covariance, slot in zip(structure.covariances, structure.inducing):
        Z = values[slot]
        covariance.check(values, Z.shape[-1])
        white = np.zeros(Z.shape[1])
        if not isinstance(covariance, Stationary):
            smooth = diagonal(covariance.between(values, Z, Z)[0].copy())
            white = np.maximum(covariance.diagonal(values, Z)[0] - smooth, 0)[0]
        noise.append(white)
    return np.array(noise) + (gpflow.default_jitter() if added is None else added)


def _trained(
    model: models.GPModel, gp: Spec, jitter: Jitter, q: Posterior, **facts: Any
) -> Trained:
    columns = Columns.numbers(gp.Z.shape[1])
    names = declared_outputs(model.likelihood)
    count = len(Snapshot(gp, jitter, q, columns, ()).structure.outputs)
    snapshot = Snapshot(gp, jitter, q, columns, names or default_outputs(count))
    prove_copy(model, snapshot)
    # A GPR has each row's noise on its diagonal already.
    weights = row_weights(model.likelihood) if q.root.size else None
    return Trained(snapshot, names, weights=weights, **facts)
