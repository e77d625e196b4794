"""The likelihoods that GPflow lacks. Every stock scalar likelihood works beside them."""

from .binomial import Binomial
from .continuous import Beta, Gamma, HetGaussian
from .discrete import Bernoulli, Categorical
from .family import Family
from .heterogeneous import HeterogeneousLikelihood
from .known_noise import KnownNoise
from .negative_binomial import NegativeBinomial
from .poisson import Poisson

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Family",
    "Gamma",
    "HetGaussian",
    "HeterogeneousLikelihood",
    "KnownNoise",
    "NegativeBinomial",
    "Poisson",
]
