"""Generated data, stock GPflow models to compare with, and shared assertions."""

import gpflow
import numpy as np
from scipy.special import expit

import gpflow_modular as gm

GRID = np.linspace(0.1, 3.9, 39)[:, None]


def line(low, high, count):
    return np.linspace(low, high, count)[:, None]


def wave(X):
    return np.sin(2 * X[:, :1]) + 0.3 * X[:, :1]


def rows(count, low=0.0, high=4.0, *, seed=0, noise=0.3, f=wave, inputs=1):
    random = np.random.default_rng(seed)
    X = random.uniform(low, high, (count, inputs))
    return X, f(X) + noise * random.normal(size=(count, 1))


def labels(count, low=0.0, high=4.0, *, seed=0, f=lambda X: 2 * np.sin(2 * X)):
    random = np.random.default_rng(seed)
    X = random.uniform(low, high, (count, 1))
    return X, (random.random((count, 1)) < expit(f(X))).astype(float)


def regions(count, size, make=rows, **options):
    """`count` parts of `size` rows that tile the inputs from 0 to 4."""
    edges = np.linspace(0, 4, count + 1)
    return [make(size, edges[k], edges[k + 1], seed=k, **options) for k in range(count)]


def pooled(parts):
    return tuple(np.concatenate(own) for own in zip(*parts))


def matern(variance=1.0, lengthscales=0.8, **options):
    return gpflow.kernels.Matern32(variance, lengthscales, **options)


SHARED_Z = line(0.013, 3.987, 10)
NOISE = 0.09


def on_shared_grid():
    """Options that put modules and meta-GPs on one kernel, mean and set of inducing points."""
    zero = gpflow.functions.Zero()
    return {"kernel": matern(), "mean_function": zero, "inducing_variable": SHARED_Z}


def grid_modules(parts):
    likelihood = gpflow.likelihoods.Gaussian(NOISE)
    return gm.fit_modules(parts, likelihood=likelihood, hyperparameters="fixed", **on_shared_grid())


def grid_meta(modules):
    meta = gm.MetaGP(modules, **on_shared_grid())
    hold_prior(meta)
    return meta


def grid_sgpr(parts):
    return gpflow.models.SGPR(pooled(parts), matern(), SHARED_Z, noise_variance=NOISE)


def hold_prior(model):
    gpflow.set_trainable([model.kernel, model.mean_function, model.inducing_variable], False)


def exact_svgp(data, kernel, Z, *, noise=NOISE, level=0.0, whiten=True):
    """A stock Gaussian SVGP whose `q` is the optimum."""
    mean = gpflow.functions.Constant(level)
    sgpr = gpflow.models.SGPR(data, kernel, Z, noise_variance=noise, mean_function=mean)
    mu, S = (part.numpy() for part in sgpr.compute_qu())
    root = np.linalg.cholesky(S)
    if whiten:
        L = np.linalg.cholesky(kernel(Z) + gpflow.default_jitter() * np.eye(len(Z)))
        mu, root = np.linalg.solve(L, mu), np.linalg.solve(L, root)
    return gpflow.models.SVGP(
        kernel, sgpr.likelihood, Z, mean_function=mean, q_mu=mu, q_sqrt=root[None], whiten=whiten
    )


def natural_steps(model, data, steps, gamma=0.7):
    optimiser, loss = gpflow.optimizers.NaturalGradient(gamma), model.training_loss_closure(data)
    for _ in range(steps):
        optimiser.minimize(loss, [(model.q_mu, model.q_sqrt)])
    return model


def shake(model, seed=0):
    """Move `q` off its optimum, where errors in a bound would cancel."""
    random = np.random.default_rng(seed)
    model.q_mu.assign(model.q_mu + 0.1 * random.normal(size=model.q_mu.shape))
    model.q_sqrt.assign(model.q_sqrt + np.tril(0.02 * random.normal(size=model.q_sqrt.shape)))
    return model


def assert_same(first, second, X=GRID, atol=1e-6, method="predict_f"):
    for own, other in zip(getattr(first, method)(X), getattr(second, method)(X)):
        assert np.isfinite(own).all()
        np.testing.assert_allclose(own, other, rtol=0, atol=atol)


def error_to(truth, model, X=GRID):
    return float(np.sqrt(np.mean((model.predict_f(X)[0].numpy() - truth(X)) ** 2)))


def sd_of(model, X):
    return np.sqrt(model.predict_f(X)[1].numpy())


def for_each_likelihood():
    """By name: a likelihood's maker, and a draw of targets given a signal of about unit size."""
    own, stock = gm.likelihoods, gpflow.likelihoods

    def coin(f, random):
        return 1.0 * (random.random(f.shape) < expit(2 * f))

    def fraction(f, random):
        return random.beta(20 * expit(f), 20 * expit(-f))

    def grade(f, random):
        return 1.0 * np.digitize(f + 0.4 * random.normal(size=f.shape), [-0.5, 0.5])

    return {
        "Gaussian": (stock.Gaussian, lambda f, r: r.normal(f, 0.3)),
        "StudentT": (stock.StudentT, lambda f, r: f + 0.3 * r.standard_t(3, f.shape)),
        "Poisson": (stock.Poisson, lambda f, r: 1.0 * r.poisson(np.exp(f + 2))),
        "Exponential": (stock.Exponential, lambda f, r: r.exponential(np.exp(f))),
        "Ordinal": (lambda: stock.Ordinal(np.array([-0.5, 0.5])), grade),
        "probit": (stock.Bernoulli, coin),
        "stock Gamma": (stock.Gamma, lambda f, r: r.gamma(4, np.exp(f))),
        "stock Beta": (stock.Beta, fraction),
        "Bernoulli": (own.Bernoulli, coin),
        "Categorical": (lambda: own.Categorical(3), grade),
        "HetGaussian": (own.HetGaussian, lambda f, r: r.normal(f, 0.3 * np.exp(f / 2))),
        "Gamma": (own.Gamma, lambda f, r: r.gamma(4, np.exp(f))),
        "Beta": (own.Beta, fraction),
    }


LIKELIHOODS = for_each_likelihood()


def drawn(name, count, low=0.0, high=4.0, *, seed=0):
    """Rows that suit the named likelihood, all from one signal."""
    random = np.random.default_rng(seed)
    X = random.uniform(low, high, (count, 1))
    return X, LIKELIHOODS[name][1](np.sin(2 * X), random)
