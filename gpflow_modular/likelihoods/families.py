"""What the package knows of each likelihood: its targets, its link and its functions' size."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp
from gpflow import likelihoods as stock

from ..blueprint import describe, inherits
from ..errors import DataError, listing
from ..inputs import Array, as_numbers
from .continuous import Beta, Gamma, HetGaussian
from .discrete import Bernoulli, Categorical
from .heterogeneous import function_count

_SUPPORTS: list[tuple[Any, str, Callable[[Array], Array]]] = [
    (object, "finite", np.isfinite),
    (stock.Poisson, "whole numbers from 0 up", lambda y: (y >= 0) & (y == np.floor(y))),
    (stock.Exponential, "0 or more", lambda y: y >= 0),
    ((stock.Gamma, Gamma), "above 0", lambda y: y > 0),
    ((stock.Beta, Beta), "strictly between 0 and 1", lambda y: (y > 0) & (y < 1)),
]
# Their function is the location of y itself, in y's units.
LOCATION = (stock.Gaussian, stock.StudentT)
# A subclass that keeps these methods keeps its base's link.
_MEAN = "_conditional_mean", "_predict_mean_and_var"


def classes_of(likelihood: Any) -> dict[Any, float] | None:
    """Each class label with the number that stands for it, or None if there are no classes."""
    if isinstance(likelihood, Categorical):
        return dict(zip(likelihood.classes, likelihood.codes))
    count = getattr(likelihood, "num_bins", getattr(likelihood, "num_classes", 0))
    count = 2 if isinstance(likelihood, stock.Bernoulli) else count
    return {k: float(k) for k in range(count)} or None


def read_targets(column: Any, likelihood: Any, what: str) -> Array:
    """One output as floats, NaN where not observed, checked against the likelihood's support."""
    if classes := classes_of(likelihood):
        return _read_classes(column, classes, what)
    try:
        y = as_numbers(column, what)
    except DataError as error:
        raise DataError(f"{error} For labels, declare the likelihood's classes.") from None
    seen = y[~np.isnan(y)]
    for kinds, support, inside in _SUPPORTS:
        if isinstance(likelihood, kinds) and not inside(seen).all():
            raise DataError(
                f"{what} holds {listing(np.unique(seen[~inside(seen)]).tolist())}, but the targets "
                f"of a {type(likelihood).__name__} likelihood must be {support}."
            )
    return y


def _read_classes(column: Any, classes: dict[Any, float], what: str) -> Array:
    positions, found = pd.factorize(column)
    labels = found.tolist()
    if unknown := [label for label in labels if label not in classes]:
        raise DataError(
            f"{what} holds {listing(unknown)}, but its classes are {listing(classes)}. Declare "
            "the classes, the same at every site: gpflow_modular.likelihoods."
            "Bernoulli(classes=...) or Categorical(classes=...)."
        )
    return np.array([*(classes[label] for label in labels), np.nan])[positions]


def meaning(likelihood: Any) -> tuple[Any, ...]:
    """What the functions stand for. Modules can be merged only where this is equal."""
    if inherits(likelihood, LOCATION, *_MEAN):
        return ("identity link",)
    link = getattr(likelihood, "invlink", getattr(likelihood, "scale_transform", None))
    if inherits(likelihood, Bernoulli, "_odds") or (
        inherits(likelihood, stock.Bernoulli, *_MEAN) and link is tf.sigmoid
    ):
        return "Bernoulli", "logit link", tuple(classes_of(likelihood) or ())
    if type(likelihood) is stock.HeteroskedasticTFPConditional:
        return type(likelihood), describe(likelihood).tree["distribution_class"], _link(link)
    edges = getattr(likelihood, "bin_edges", None)
    traits = [classes_of(likelihood), None if edges is None else np.ravel(edges)]
    known = [*([] if link is None else [_link(link)]), *(tuple(t) for t in traits if t is not None)]
    return type(likelihood), *known, f"{function_count(likelihood)} function(s)"


def _link(link: Any) -> Any:
    """A bijector is known by its arguments too, and another object by its class."""
    if isinstance(link, tfp.bijectors.Bijector):
        return describe(link).tree
    return type(link) if isinstance(link, tf.Module) else link


def describe_meaning(likelihood: Any) -> str:
    traits = [
        str(getattr(getattr(t, "cls", t), "__name__", t)).replace("inv_probit", "probit link")
        for t in meaning(likelihood)
    ]
    name = type(likelihood).__name__
    return f"{name} ({', '.join(trait for trait in traits if trait != name)})"


def function_sizes(likelihood: Any, mean: Array, var: Array, count: Array) -> tuple[Array, Array]:
    """A level and a variance for each function, `[B, J]`, from the moments `[B]` of targets."""
    level = np.zeros((len(mean), function_count(likelihood)))
    variance = np.ones_like(level)
    # Constant targets have no scale but their size.
    var = np.where(var > 0, var, np.where(mean != 0, 1e-4 * mean**2, 1.0))
    log_mean = np.log(np.where(mean > 0, mean, 0.5 / np.maximum(count, 1)))
    if isinstance(likelihood, (*LOCATION, HetGaussian, stock.HeteroskedasticTFPConditional)):
        level[:, 0], variance[:, 0] = mean, var
        level[:, 1:] = np.log(var / 2)[:, None] / (1 if isinstance(likelihood, HetGaussian) else 2)
    elif isinstance(likelihood, Gamma):
        level[:, 0], level[:, 1] = log_mean, np.clip(2 * log_mean - np.log(var), 0, 10)
    elif isinstance(likelihood, Beta):
        level[:, 1] = np.log(np.clip(mean * (1 - mean) / var - 1, 1, 1e4))
    elif isinstance(likelihood, stock.Ordinal):
        level[:], variance[:] = np.mean(likelihood.bin_edges), 1 + np.var(likelihood.bin_edges)
    elif getattr(likelihood, "invlink", None) is tf.exp:
        level[:, 0] = log_mean - np.log(np.mean(getattr(likelihood, "binsize", 1.0)))
    return level, variance
