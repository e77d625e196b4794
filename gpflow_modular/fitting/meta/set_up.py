"""Set a meta-GP up from its modules, on blueprints: without a GPflow variable."""

import numpy as np
from gpflow import kernels
from gpflow.functions import Function
from gpflow.kernels import Kernel
from gpflow.likelihoods import Likelihood

from ... import policy
from ...aliases import Inducing, Likelihoods
from ...blueprints.describe import describe
from ...blueprints.tree import free, holds
from ...core.covariance import Stationary
from ...core.seasonal import Seasonal
from ...core.spec import Spec
from ...core.structure import inducing_inputs
from ...data.targets import keys_of
from ...errors import ArgumentError, check_count
from ...evidence.evidence import Evidence
from ...likelihoods.heterogeneous import output_likelihoods, targets_in
from ..options import check_parts, read_inducing
from ..starts.seasons import place_in_time
from ..starts.sizing import Created, sized
from ..widen import check_fits_columns, copy_of
from .defaults import functions_of, kernel_for, mean_for, outputs_and_likelihood
from .inducing import place
from .plan import Plan, witnesses_by_function
from .survey import survey


def set_up(
    evidence: Evidence,
    jitter: float,
    *,
    kernel: Kernel | None = None,
    likelihood: Likelihoods | None = None,
    mean_function: Function | None = None,
    num_inducing: int | None = None,
    inducing_variable: Inducing | None = None,
    num_latent_gps: int | None = None,
    deviations: bool = True,
    headroom: float = policy.HEADROOM,
) -> tuple[Plan, Spec, Likelihood]:
    """A plan and a starting GP. Also the likelihood, with sketches for the parts not given."""
    likelihood = check_parts(kernel, mean_function, likelihood)
    check_count("num_latent_gps", num_latent_gps)
    if not isinstance(deviations, bool | np.bool_):
        raise ArgumentError(f"deviations must be True or False, not {deviations!r}.")
    if (columns := evidence.columns.beside(keys_of(targets_in(likelihood)))) != evidence.columns:
        evidence = Evidence(evidence.modules, columns).in_order_of(evidence)
    # A new seasonal kernel gives the form alone, and is sized like a default.
    form = copy_of(kernel) if isinstance(kernel, Seasonal) and kernel.time is None else None
    kernel = None if form else kernel
    check_fits_columns(kernel, mean_function, columns)
    Z, _ = read_inducing(inducing_variable, num_inducing, columns, likelihood)
    white = holds(describe(kernel).tree, kernels.White)
    outputs, likelihood, noise = outputs_and_likelihood(evidence, likelihood, not white)
    parts = output_likelihoods(likelihood, len(outputs))
    evidence = evidence.on_scales_of(dict(zip(outputs, parts)))
    plan = Plan(
        evidence,
        outputs,
        jitter,
        kernel is None,
        mean_function is None,
        Z is None,
        num_inducing,
        noise,
        bool(deviations),
    )
    by_function = functions_of(evidence, outputs, parts)
    latents = (
        kernel.num_latent_gps if isinstance(kernel, kernels.MultioutputKernel) else len(by_function)
    )
    if kernel is not None and num_latent_gps not in (None, latents):
        raise ArgumentError(f"num_latent_gps is {num_latent_gps}, but the kernel has {latents}.")
    latents = num_latent_gps or latents

    surveyed = survey(witnesses_by_function(evidence, outputs, parts), evidence)
    copies: list[int] = []
    mean_copied = False
    if kernel is None:
        kernel, copies = kernel_for(by_function, surveyed.sizes, columns, latents, form)
        place_in_time(kernel, columns)
    if mean_function is None:
        mean_function, mean_copied = mean_for(by_function)
    given = hasattr(inducing_variable, "num_inducing")
    inducing = (
        inducing_inputs(inducing_variable, latents)
        if given
        else [free(surveyed.points[:: len(surveyed.points) // 8 + 1] if Z is None else Z)] * latents
    )
    gp = Spec.of(kernel, mean_function, likelihood, inducing)

    structure = gp.structure
    values = sized(
        structure,
        gp.batched,
        surveyed.sizes,
        Created(plan.default_kernel, plan.default_mean and not mean_copied),
    )
    kept = {
        slot
        for q in copies
        if isinstance(c := structure.covariances[q], Stationary)
        for slot in (c.variance, c.lengthscales)
    }
    gp = gp.with_values({slot: value[0] for slot, value in enumerate(values) if slot not in kept})
    return plan, place(plan, gp, surveyed, headroom) if plan.default_inducing else gp, likelihood
