"""The classes and functions that a file may name."""

from typing import Any, TypeVar

import gpflow
import tensorflow as tf
import tensorflow_probability as tfp

from .. import functions, kernels, likelihoods
from ..errors import ArgumentError, UnregisteredClassError

Registered = TypeVar("Registered")

# The names are part of the file format, so they stay as they are when a library moves a class.
_STOCK: dict[str, tuple[Any, str]] = {
    "gpflow.kernels": (
        gpflow.kernels,
        "ArcCosine ChangePoints Constant Coregion Cosine Exponential Linear "
        "LinearCoregionalization Matern12 Matern32 Matern52 Periodic Polynomial Product "
        "RationalQuadratic SeparateIndependent SharedIndependent SquaredExponential Sum White",
    ),
    "gpflow.functions": (
        gpflow.functions,
        "Additive Constant Identity Linear Polynomial Product SwitchedFunction "
        "SwitchedMeanFunction Zero",
    ),
    "gpflow.likelihoods": (
        gpflow.likelihoods,
        "Bernoulli Beta Exponential Gamma Gaussian HeteroskedasticTFPConditional MultiClass "
        "Ordinal Poisson RobustMax StudentT",
    ),
    "gpflow.links": (gpflow.likelihoods.utils, "inv_probit"),
    "gpflow.quadrature": (gpflow.quadrature, "NDiagGHQuadrature"),
    "gpflow.inducing_variables": (
        gpflow.inducing_variables,
        "InducingPoints SeparateIndependentInducingVariables SharedIndependentInducingVariables",
    ),
    "tf": (tf.math, "exp sigmoid softplus square"),
    "tfp.bijectors": (
        tfp.bijectors,
        "Chain Exp FillTriangular Identity Scale Shift Sigmoid SoftClip Softplus",
    ),
    "tfp.distributions": (
        tfp.distributions,
        "Beta Cauchy Exponential Gamma HalfCauchy HalfNormal InverseGamma Laplace LogNormal Normal "
        "StudentT TruncatedNormal Uniform",
    ),
    "kernels": (kernels, "ModularCoregionalization Rescaled"),
    "functions": (functions, "LocalNoise RescaledFunction Selected"),
    "likelihoods": (likelihoods, " ".join(likelihoods.__all__)),
}

_by_name: dict[str, Any] = {"list": list, "dict": dict, "slice": slice} | {
    f"{prefix}.{name}": getattr(home, name)
    for prefix, (home, names) in _STOCK.items()
    for name in names.split()
}
_names: dict[Any, str] = {item: name for name, item in _by_name.items()}


def register(cls: Registered) -> Registered:
    """Let files hold your own kernel, mean or likelihood class, or link function.

    Call it, or use it as a decorator, before saving and again before loading. The file keeps the
    class's name and the object's attributes: parameters, numbers, text, arrays, and lists of
    these or of other registered objects. Loading restores them without calling `__init__`.
    """
    if not callable(cls) or not getattr(cls, "__name__", "").isidentifier():
        raise ArgumentError(f"register takes a class or a named function, not {cls!r}.")
    if cls not in _names or _names[cls].startswith("user."):
        name = f"user.{cls.__name__}"  # type: ignore[attr-defined]
        _by_name[name], _names[cls] = cls, name
    return cls


def name_of(item: Any) -> str:
    if item not in _names:
        name = getattr(item, "__name__", type(item).__name__)
        raise UnregisteredClassError(
            f"{name} cannot be saved, as files hold known classes and functions only. Call "
            f"gpflow_modular.register({name}) before saving, and again before loading."
        )
    return _names[item]


def named(name: str) -> Any:
    if name not in _by_name:
        own = name.removeprefix("user.")[:80]
        raise UnregisteredClassError(
            f"it needs {own!r}, which is not registered. Define it and call "
            f"gpflow_modular.register({own}) before loading."
        )
    return _by_name[name]
