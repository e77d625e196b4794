"""The papers' bounds in dense NumPy, with explicit inverses and nothing from the package.

Equation numbers are those of the supplement to "Modular Gaussian Processes for Transfer Learning"
(Moreno-Muñoz, Artés-Rodríguez and Álvarez, 2021).
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.linalg import inv, slogdet

JITTER = 1e-6

PROFILES = {
    "SquaredExponential": lambda r: np.exp(-(r**2) / 2),
    "Matern12": lambda r: np.exp(-r),
    "Matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "Matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
}


def gram(kernel, A, B):
    """A stationary kernel's matrix, from its parameters alone."""
    steps = (A[:, None] - B)[..., kernel.active_dims] / kernel.lengthscales.numpy()
    profile = PROFILES[type(kernel).__name__]
    return kernel.variance.numpy() * profile(np.sqrt(np.sum(steps**2, -1)))


def expected_log_normal(m, S, mean, covariance):
    """`E log N(u | mean, covariance)` under `u ~ N(m, S)`: section B."""
    precision = inv(covariance)
    square = np.trace(precision @ S) + (m - mean) @ precision @ (m - mean)
    return -0.5 * (square + slogdet(2 * np.pi * covariance)[1])


@dataclass
class Latent:
    """`q(u) = N(mu, S)` at `Z`, beside the prior `N(0, K)`."""

    kernel: object
    Z: np.ndarray
    K: np.ndarray
    mu: np.ndarray
    S: np.ndarray

    def kl(self):
        own = expected_log_normal(self.mu, self.S, self.mu, self.S)
        return own - expected_log_normal(self.mu, self.S, 0, self.K)

    def at(self, X):
        """Equation 11, whose covariance is misprinted with a minus."""
        weights = gram(self.kernel, X, self.Z) @ inv(self.K)
        return weights @ self.mu, gram(self.kernel, X, X) + weights @ (self.S - self.K) @ weights.T


class SparseGP:
    """An SVGP's parameters. The package's jitter is a share of the variance, GPflow's is not."""

    def __init__(self, model, relative_jitter=True):
        kernels = getattr(model.kernel, "kernels", [model.kernel])
        Z = getattr(model.inducing_variable, "inducing_variable", model.inducing_variable).Z.numpy()
        self.W = model.kernel.W.numpy() if hasattr(model.kernel, "W") else np.eye(len(kernels))
        level = model.mean_function.c.numpy() if model.mean_function.parameters else 0.0
        self.level = np.broadcast_to(level, len(self.W))
        self.latents = []
        for kernel, mu, root in zip(kernels, model.q_mu.numpy().T, model.q_sqrt.numpy()):
            jitter = JITTER * (kernel.variance.numpy() if relative_jitter else 1)
            K = gram(kernel, Z, Z) + jitter * np.eye(len(Z))
            if model.whiten:
                mu, root = np.linalg.cholesky(K) @ mu, np.linalg.cholesky(K) @ root
            self.latents.append(Latent(kernel, Z, K, mu, root @ root.T))

    def kl(self):
        return sum(latent.kl() for latent in self.latents)

    def at(self, X, function=0):
        """Section A.4: the contrastive posterior of one function."""
        means, covariances = map(np.array, zip(*(latent.at(X) for latent in self.latents)))
        w = self.W[function]
        return self.level[function] + w @ means, np.tensordot(w**2, covariances, 1)

    def module_term(self, source, function=0):
        """`E_qC[log q_k − log p_k]` of equation 8, for the single-output model `source`."""
        own = SparseGP(source, relative_jitter=False)
        (u,), (level,) = own.latents, own.level
        m, S = self.at(u.Z, function)
        return expected_log_normal(m, S, level + u.mu, u.S) - expected_log_normal(m, S, level, u.K)

    def row_term(self, X, y, log_density, functions=(0,)):
        """`Σ_n E_q[log p(y_n | f_n)]` of equation 13, on a Gauss-Hermite grid."""
        marginals = [(m, np.sqrt(np.diag(S))) for m, S in (self.at(X, j) for j in functions)]
        nodes, weights = np.polynomial.hermite_e.hermegauss(30)
        total = 0.0
        for cell in product(range(len(nodes)), repeat=len(functions)):
            f = [m + sd * nodes[i] for (m, sd), i in zip(marginals, cell)]
            total += np.prod(weights[list(cell)] / weights.sum()) * log_density(y.ravel(), *f).sum()
        return total
