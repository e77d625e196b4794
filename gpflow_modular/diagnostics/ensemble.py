"""The committee baselines, which keep every module and combine their predictions."""

from typing import Literal

import numpy as np

from ..aliases import Array, Inputs
from ..data.inputs import read_inputs
from ..errors import ArgumentError, UnsupportedModelError
from ..evidence.evidence import Evidence, Modules, as_modules
from ..evidence.member import Member
from ..numerics.ops import NUMPY
from ..numerics.threads import computing
from ..prediction.gaps import Gaps

_METHODS = ("poe", "gpoe", "bcm", "rbcm")


@computing()
def ensemble_predict(
    modules: Modules, X: Inputs, method: Literal["poe", "gpoe", "bcm", "rbcm"]
) -> tuple[Array, Array]:
    """The mean and variance of `y`, each `[N, 1]`, from a committee of single-output modules.

    With expert `k` predicting `N(m_k, v_k)` for `f` from a prior of variance `p_k`, the committee's
    precision is `Σ β_k / v_k`. The two Bayesian committee machines also divide out each expert's
    prior, to the power `β_k`, and put back one prior, the experts' average.

    - `"poe"` and `"bcm"`: `β_k = 1`.
    - `"rbcm"`: `β_k = ½ log(p_k / v_k)`, the information that the expert has at `x`.
    - `"gpoe"`: the same, normalised to sum to 1.

    Gaussian noise is added afterwards: the experts' own, weighted by `β_k / v_k`.
    """
    if method not in _METHODS:
        raise ArgumentError(f"method must be one of {_METHODS}, not {method!r}.")
    evidence = Evidence(as_modules(modules))
    if any(len(module.sites) > 1 for module in evidence.modules):
        raise UnsupportedModelError("ensemble_predict takes modules of one single-function output.")
    members, *others = evidence.members.values()
    if others:
        raise UnsupportedModelError("ensemble_predict takes modules of one and the same output.")
    largest = max(members, key=lambda member: member.rows)
    X = read_inputs(X, evidence.columns, largest.module.source.structure.given)
    X, given = np.hsplit(X, [evidence.columns.width])
    gaussian = all(member.output.noise for member in members)

    total, precision, shift, noise, prior_precision, prior_shift, prior_mean, prior_var = np.zeros(
        (8, len(X))
    )
    for member in members:
        mean, var, expert_prior_mean, expert_prior_var, expert_noise = _expert(member, X, gaussian)
        beta = (
            1.0
            if method in ("poe", "bcm")
            else np.maximum(0.5 * np.log(expert_prior_var / var), 1e-12)
        )
        total += beta
        precision += beta / var
        shift += beta * mean / var
        noise += beta * expert_noise / var
        prior_precision += beta / expert_prior_var
        prior_shift += beta * expert_prior_mean / expert_prior_var
        prior_mean += expert_prior_mean / len(members)
        prior_var += expert_prior_var / len(members)
    noise /= precision
    if method == "gpoe":
        precision, shift = precision / total, shift / total
    elif method != "poe":
        precision += 1 / prior_var - prior_precision
        shift += prior_mean / prior_var - prior_shift
    mean, var = (shift / precision)[:, None], (1 / precision)[:, None]
    if gaussian:
        return mean, var + noise[:, None]
    X = np.hstack([_as_seen_by(largest, X), given])
    mean, var = largest.module.source.observation(largest.output, X, mean, var)
    return mean, var


def _expert(member: Member, X: Array, gaussian: bool) -> tuple[Array, ...]:
    """The mean and variance of `f`, those of its prior, and the noise."""
    source = member.module.source
    X = _as_seen_by(member, X)
    prior, structure = source.prior, source.structure
    mean, var = (part[:, 0] for part in source.predict_f(X))
    latents = np.array([c.diagonal(prior.values, X[None])[0][0] for c in structure.covariances])
    prior_var = prior.W[0, 0] ** 2 @ latents
    noise = member.output.noise_at(prior.values, X[None])[0][0, 0] if gaussian else 0 * var
    prior_mean = structure.mean(prior.values, X[None], [0])[0][0, 0]
    return mean, np.clip(var, 1e-15 * prior_var, prior_var), prior_mean, prior_var, noise


def _as_seen_by(member: Member, X: Array) -> Array:
    """A module takes a cell that it has no input for to be at the middle of its points."""
    if member.alignment is None:
        return Gaps(NUMPY, member.module.Z).filled(X)
    return member.alignment.back(Gaps(NUMPY, member.alignment.points(member.module.Z)).filled(X))
