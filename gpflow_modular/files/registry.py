"""The classes and functions that a file may name."""

from types import ModuleType
from typing import Any, TypeVar

import gpflow
import tensorflow as tf
import tensorflow_probability as tfp

from .. import likelihoods
from ..core import functions, kernels, seasonal
from ..errors import ArgumentError, UnregisteredClassError
from .definitions import definition_of

Registered = TypeVar("Registered")

# The names are part of the file format, so they stay as they are when a library moves a class.
_STOCK: dict[str, tuple[ModuleType, str]] = {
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
        "Chain Exp FillTriangular Identity Invert Log NormalCDF Reciprocal Scale Shift Sigmoid "
        "SoftClip SoftmaxCentered Softplus Softsign Square Tanh",
    ),
    "tfp.distributions": (
        tfp.distributions,
        "Beta Cauchy Chi Chi2 Exponential Gamma GeneralizedNormal GeneralizedPareto Gumbel "
        "HalfCauchy HalfNormal HalfStudentT Horseshoe Independent InverseGamma InverseGaussian "
        "Kumaraswamy Laplace Logistic LogitNormal LogLogistic LogNormal MultivariateNormalDiag "
        "MultivariateNormalTriL Normal Pareto PERT StudentT TransformedDistribution Triangular "
        "TruncatedCauchy TruncatedNormal Uniform VonMises Weibull",
    ),
    "kernels": (kernels, "ModularCoregionalization Rescaled SlopedMatern52"),
    "seasonal": (seasonal, "Seasonal"),
    "functions": (functions, "LocalNoise RescaledFunction Selected SiteNoise"),
    "likelihoods": (likelihoods, " ".join(set(likelihoods.__all__) - {"Family"})),
}

_by_name: dict[str, Any] = {"list": list, "dict": dict, "slice": slice} | {
    f"{prefix}.{name}": getattr(home, name)
    for prefix, (home, names) in _STOCK.items()
    for name in names.split()
}
_names: dict[object, str] = {item: name for name, item in _by_name.items()}
# What each registered name stood for when it was registered.
_definitions: dict[str, object] = {}


def register(cls: Registered) -> Registered:
    """Let files hold your own kernel, mean or likelihood class, or link function.

    Call it, or use it as a decorator, before saving and again before loading. The file keeps the
    class's name and the object's attributes: parameters, numbers, text, arrays, and lists of
    these or of other registered objects. Loading restores them without calling `__init__`.

    One name stands for one definition: the same code can be registered again, and other code not.
    """
    if not callable(cls) or not getattr(cls, "__name__", "").isidentifier():
        raise ArgumentError(f"register takes a class or a named function, not {cls!r}.")
    if cls not in _names or _names[cls].startswith("user."):
        name = f"user.{cls.__name__}"  # type: ignore[attr-defined]
        if _by_name.get(name) is not cls:
            definition = definition_of(cls)
            if _definitions.setdefault(name, definition) != definition:
                raise ArgumentError(
                    f"Another {name.removeprefix('user.')}, with other code, is registered, and "
                    "files that name it would load as this one. Give this one another name. If it "
                    "replaces the first, start Python again."
                )
        _by_name[name], _names[cls] = cls, name
    return cls


def name_of(item: object) -> str:
    if item not in _names:
        name = getattr(item, "__name__", type(item).__name__)
        raise UnregisteredClassError(
            f"{name} cannot be saved, as files hold known classes and functions only. Call "
            f"gpflow_modular.register({name}) before saving, and again before loading."
        )
    return _names[item]


def named(name: str) -> Any:
    if name not in _by_name:
        bare_name = name.removeprefix("user.")[:80]
        raise UnregisteredClassError(
            f"it needs {bare_name!r}, which is not registered. Define it and call "
            f"gpflow_modular.register({bare_name}) before loading."
        )
    return _by_name[name]
