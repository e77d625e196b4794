"""One function of a sparse GP, as the formulas of `formulas.py` want it, in NumPy."""

from collections.abc import Iterable

import numpy as np

from ..engine.covariance import Covariance
from ..engine.linalg import cholesky, invert_lower
from ..engine.prior import Posterior, Prior
from ..inputs import Array
from ..ops import NUMPY, Numbers


class SharedFunction:
    """Given `q`, the features are turned so that its covariance is diagonal."""

    ops = NUMPY

    def __init__(self, prior: Prior, function: int, q: Posterior | None = None) -> None:
        self.prior, self.function = prior, function
        self.latents = list(prior.latents_of([function]))
        self.loadings = prior.W[0, function, self.latents]
        self.maps = [w * prior.whiteners[i][0] for i, w in zip(self.latents, self.loadings)]
        self.weights, self.sd = np.zeros((2, len(self.latents) * prior.size))
        for place, i in enumerate(self.latents if q else ()):
            assert q is not None
            directions, sd, _ = np.linalg.svd(q.root[0, i])
            own = slice(place * prior.size, (place + 1) * prior.size)
            self.weights[own], self.sd[own] = q.mean[0, i] @ directions, sd
            self.maps[place] = directions.T @ self.maps[place]

    def whitener(self, covariance: Array) -> Array:
        return invert_lower(cholesky(covariance))

    def mean(self, X: Array) -> Array:
        found = self.prior.structure.mean(self.prior.values, _flat(X), [self.function])[0]
        return found.reshape(X.shape[:-1])

    def variance(self, X: Array) -> Array:
        each = (own.diagonal(self.prior.values, _flat(X))[0] for own in self._kernels())
        return self._mixed(each).reshape(X.shape[:-1])

    def covariance(self, X: Array, X2: Array | None = None) -> Array:
        """Of a stack of sets `[K, n, D]`, each with itself or with its own of `X2`."""
        if X2 is None:
            return self._mixed(k.within(self.prior.values, X[None])[0][0] for k in self._kernels())
        values = [np.broadcast_to(v, (len(X), *v.shape[1:])) for v in self.prior.values]
        return self._mixed(own.between(values, X, X2)[0] for own in self._kernels())

    def features(self, X: Array) -> Array:
        prior = self.prior
        each = [
            own.between(prior.values, prior.Z[i], _flat(X))[0][0].T @ to_features.T
            for i, own, to_features in zip(self.latents, self._kernels(), self.maps)
        ]
        joined = each[0] if len(each) == 1 else np.concatenate(each, 1)
        return joined.reshape(*X.shape[:-1], len(self.weights))

    def doubt(self, features: Array) -> Array:
        return features * self.sd

    def _kernels(self) -> list[Covariance]:
        return [self.prior.structure.covariances[i] for i in self.latents]

    def _mixed(self, by_latent: Iterable[Array]) -> Numbers:
        return sum(w * w * own for w, own in zip(self.loadings, by_latent))


def _flat(X: Array) -> Array:
    return X.reshape(1, -1, X.shape[-1])
