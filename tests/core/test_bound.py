"""The bounds against the dense reference."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
from gpflow import kernels, likelihoods
from reference import SparseGP
from scipy import special, stats
from support import NOISE, exact_svgp, labels, line, matern, natural_steps, rows, shake

import gpflow_modular as gm

SPANS = [(0.0, 1.5, 4), (1.0, 3.0, 7), (2.5, 4.0, 5)]


def gaussian(y, f):
    return stats.norm.logpdf(y, f, NOISE**0.5)


def logit(y, f):
    return special.log_expit((2 * y - 1) * f)


@pytest.fixture(scope="module")
def sources():
    """Converged stock models that differ in size, kernel, mean and whitening, with their rows."""
    own_kernels = matern(), kernels.Matern52(2.0, 0.5), kernels.Matern12(0.7, 1.1)
    found = []
    for k, (span, kernel) in enumerate(zip(SPANS, own_kernels)):
        data = rows(60 + 30 * k, *span[:2], seed=k)
        model = exact_svgp(data, kernel, line(*span), level=0.4 * k, whiten=k != 1)
        found.append((model, data))
    return found


def meta_over(modules, kernel=None, **options):
    defaults = {"inducing_variable": line(0.1, 3.9, 12)}
    defaults["mean_function"] = gpflow.functions.Constant(0.3)
    return shake(gm.MetaGP(modules, kernel=kernel or matern(1.7, 0.9), **defaults | options))


def lmc(functions):
    W = np.random.default_rng(0).normal(0, 0.6, (functions, 2))
    return gm.ModularCoregionalization([matern(0.8, 0.7), kernels.Matern52(1.3, 1.1)], W)


def printed_bound(meta, models):
    dense = SparseGP(meta)
    return sum(dense.module_term(model) for model in models) - dense.kl()


@pytest.mark.parametrize(
    "kernel", [kernels.SquaredExponential, kernels.Matern12, kernels.Matern32, kernels.Matern52]
)
def test_bound_without_data_is_equation_8(sources, kernel):
    models = [model for model, _ in sources]
    meta = meta_over([gm.freeze(model) for model in models], kernel(1.7, 0.4))
    assert float(meta.elbo()) == pytest.approx(printed_bound(meta, models), abs=1e-4)
    assert float(meta.training_loss()) == pytest.approx(-float(meta.elbo()))


def test_sites_from_data_add_each_modules_own_bound(sources):
    meta = meta_over([gm.freeze(*source) for source in sources])
    own = sum(float(model.elbo(data)) for model, data in sources)
    expected = own + printed_bound(meta, [model for model, _ in sources])
    assert float(meta.elbo()) == pytest.approx(expected, rel=1e-3)


def test_bound_with_new_rows_is_equation_13(sources):
    models, new = [model for model, _ in sources], rows(25, seed=9)
    meta = meta_over([gm.freeze(model) for model in models])
    expected = printed_bound(meta, models) + SparseGP(meta).row_term(*new, gaussian)
    assert float(meta.elbo(new)) == pytest.approx(expected, abs=1e-4)
    assert float(meta.training_loss_closure(new)()) == pytest.approx(-expected, abs=1e-4)


def test_bound_over_classifiers():
    data, new = labels(150), labels(30, seed=1)
    model = gpflow.models.SVGP(matern(2.0), gm.likelihoods.Bernoulli(), line(0, 4, 7))
    natural_steps(model, data, 15, 1.0)
    meta = meta_over([gm.freeze(model)])
    expected = printed_bound(meta, [model]) + SparseGP(meta).row_term(*new, logit)
    assert float(meta.elbo(new)) == pytest.approx(expected, abs=1e-4)
    with_rows = meta_over([gm.freeze(model, data)])
    expected = float(model.elbo(data)) + printed_bound(with_rows, [model])
    assert float(with_rows.elbo()) == pytest.approx(expected, rel=1e-3)


def test_multi_output_bound_is_that_of_sections_a4_and_d(sources):
    names, new = ["a", "b", "a"], rows(20, seed=9)
    modules = [gm.freeze(model, output=name) for (model, _), name in zip(sources, names)]
    meta = meta_over(modules, lmc(2), mean_function=gpflow.functions.Constant([0.3, -0.2]))
    dense = SparseGP(meta)
    terms = [dense.module_term(m, meta.outputs.index(n)) for (m, _), n in zip(sources, names)]
    expected = sum(terms) - dense.kl()
    assert float(meta.elbo()) == pytest.approx(expected, abs=1e-4)
    expected += dense.row_term(*new, gaussian, [1])
    assert float(meta.elbo({"b": new})) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("whiten", [True, False])
def test_heterogeneous_bound(whiten):
    parts = {
        "class": gm.likelihoods.Bernoulli(),
        "level": gm.likelihoods.HetGaussian(),
        "count": likelihoods.Poisson(),
    }
    X, y = rows(30, seed=2)
    data = {"class": labels(20), "level": rows(25, seed=1), "count": (X, np.round(np.exp(y)))}
    likelihood = gm.HeterogeneousLikelihood(parts)
    model = shake(gm.ModularSVGP(lmc(4), likelihood, line(0, 4, 6), whiten=whiten))
    dense = SparseGP(model)
    terms = [
        dense.row_term(*data["class"], logit),
        dense.row_term(
            *data["level"], lambda y, f, g: stats.norm.logpdf(y, f, np.exp(g / 2)), [1, 2]
        ),
        dense.row_term(*data["count"], lambda y, f: stats.poisson.logpmf(y, np.exp(f)), [3]),
    ]
    assert float(model.elbo(data)) == pytest.approx(sum(terms) - dense.kl(), abs=1e-4)


def test_minibatch_bounds_average_to_the_full_one_and_leave_modules_unscaled(sources):
    modules, (X, y) = [gm.freeze(*source) for source in sources], rows(5000, seed=5)
    whole, batched = meta_over(modules), meta_over(modules, num_data=5000)
    batches = tf.data.Dataset.from_tensor_slices((X, y)).batch(100)
    loss = batched.training_loss_closure(iter(batches))
    assert np.mean([loss() for _ in range(50)]) == pytest.approx(-float(whole.elbo((X, y))))
    assert float(batched.elbo()) == pytest.approx(float(whole.elbo()))
