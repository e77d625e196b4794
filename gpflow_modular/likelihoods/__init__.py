"""The likelihoods that GPflow lacks. Every stock scalar likelihood works beside them."""

from .continuous import Beta, Gamma, HetGaussian
from .discrete import Bernoulli, Categorical
from .family import Family
from .heterogeneous import HeterogeneousLikelihood

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Family",
    "Gamma",
    "HetGaussian",
    "HeterogeneousLikelihood",
]
