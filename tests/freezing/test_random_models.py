"""A module of any stock model, in any units, predicts as that model, also from a file."""

import gpflow
import numpy as np
import pytest
from gpflow import functions, kernels, models
from support import LIKELIHOODS

import gpflow_modular as gm
from gpflow_modular.likelihoods.ordinal import computable

SEEDS = range(8)
SCALAR = ["StudentT", "Poisson", "Exponential", "Ordinal", "probit", "stock Gamma", "stock Beta"]
PROFILES = "RBF", "Matern12", "Matern32", "Matern52", "Exponential", "RationalQuadratic"


def random_kernel(random, unit, size, variance, depth=2):
    """:param unit: each input's spread, and `size` its distance from 0."""
    if depth and random.random() < 0.5:
        first = random_kernel(random, unit, size, variance, depth - 1)
        if random.random() < 0.5:
            return first * random_kernel(random, unit, size, 1.0, depth - 1)
        noise = [kernels.White(0.05 * variance)] * random.integers(2)
        return kernels.Sum([first, random_kernel(random, unit, size, variance, depth - 1), *noise])
    dims = np.sort(random.permutation(len(unit))[: random.integers(len(unit)) + 1]).tolist()
    lengths = unit[dims] * random.uniform(0.5, 2, len(dims)) * len(dims) ** 0.5
    profile = getattr(kernels, random.choice(PROFILES))
    makers = [
        lambda: profile(variance, lengths, active_dims=dims),
        lambda: profile(variance, lengths.max(), active_dims=dims),
        lambda: kernels.Periodic(kernels.RBF(variance, active_dims=dims), 3 * lengths),
        lambda: kernels.Cosine(variance, 5 * lengths, active_dims=dims),
        lambda: kernels.Linear(variance / size[dims] ** 2 / len(dims), active_dims=dims),
        lambda: kernels.Polynomial(2, 0.5 / size.max() ** 2) * kernels.Constant(variance),
        lambda: kernels.ArcCosine(1, variance, 1 / size[dims] ** 2 / len(dims), active_dims=dims),
    ]
    return makers[random.integers(len(makers))]()


def random_mean(random, size, level, gain):
    slope = functions.Linear(gain * random.normal(size=(len(size), 1)) / size[:, None] / 4, [level])
    square = functions.Polynomial(2, len(size), w=0.1 * gain / max(size.max(), 1) ** 2)
    means = [functions.Zero(), functions.Constant(level), slope, slope + square]
    return means[random.integers(len(means))]


def random_model(seed):
    """A model, its rows, and new inputs."""
    random = np.random.default_rng(seed)
    inputs, kind = random.choice([1, 2, 3, 12]), ["GPR", "SGPR", "SVGP", "VGP"][seed % 4]
    unit = 10 ** random.uniform(-4, 6, inputs)
    origin = unit * random.choice([0, -3, 100], inputs)
    X, Z, new = (origin + unit * random.normal(size=(count, inputs)) for count in (30, 6, 9))
    name = "Gaussian" if "GPR" in kind else random.choice(SCALAR)
    make, draw = LIKELIHOODS[name]
    gain, level = 1.0, 0.3
    if name in ("Gaussian", "StudentT"):
        gain = 10 ** random.uniform(-1.5, 5)
        level = gain * random.choice([0, 50])
    y = draw(np.sin((X - origin) / unit)[:, :1], random)
    data = X, level + gain * y if gain != 1 else y
    size = unit + np.abs(origin)
    parts = {
        "kernel": random_kernel(random, unit, size, gain**2),
        "mean_function": random_mean(random, size, level, gain),
        "likelihood": make(0.3 * gain ** (2 if name == "Gaussian" else 1)) if gain != 1 else make(),
    }
    if kind == "SVGP":
        options = {"whiten": True, "q_diag": random.random() < 0.3}
        model = models.SVGP(inducing_variable=Z, **parts, **options)
    else:
        points = {"inducing_variable": Z} if kind == "SGPR" else {}
        model = getattr(models, kind)(data, **parts, **points)
    if "GPR" not in kind:
        model.q_mu.assign(0.5 * random.normal(size=model.q_mu.shape))
        model.q_sqrt.assign(0.6 * model.q_sqrt)
    return model, data, new


def predictions(model, X):
    f = model.predict_f(X)
    if isinstance(model, gpflow.models.GPModel):  # GPflow's Ordinal gives NaN on some TensorFlows
        return np.array([*f, *computable(model.likelihood).predict_mean_and_var(X, *f)])
    return np.array([*f, *model.predict_y(X)])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_module_predicts_as_its_source(seed, tmp_path):
    model, data, new = random_model(seed)
    expected = predictions(model, new)
    sd = np.sqrt(expected[[1, 1, 3, 3]].max((1, 2), keepdims=True) + expected[0].var())
    unit = sd ** np.reshape([1, 2, 1, 2], (4, 1, 1))
    module = gm.freeze(model, data)
    module.save(tmp_path / "module.gpm", allow_disclosure=True)
    loaded = gm.load(tmp_path / "module.gpm")
    assert np.abs((predictions(module, new) - expected) / unit).max() < 1e-4
    np.testing.assert_array_equal(predictions(loaded, new), predictions(module, new))

    offset, scale = np.random.default_rng(seed).uniform(0.1, 9, (2, new.shape[1])) * new.std(0)
    raw = gm.freeze(model, data, x_scaler=(offset, scale))
    assert np.abs((predictions(raw, offset + scale * new) - expected) / unit).max() < 1e-4
