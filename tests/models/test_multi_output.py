"""Several outputs: trained together, frozen, and merged from modules."""

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gpflow import inducing_variables, kernels, likelihoods
from support import (
    GRID,
    LIKELIHOODS,
    assert_same,
    drawn,
    labels,
    line,
    matern,
    natural_steps,
    pooled,
    rows,
    shake,
    wave,
)

import gpflow_modular as gm
from gpflow_modular.likelihoods import Bernoulli
from gpflow_modular.metrics import nlpd, rmse

GAP = line(1.5, 2.5, 20)


def hetmogp(parts, latents=2, inducing=10):
    likelihood = gm.HeterogeneousLikelihood(parts)
    W = np.random.default_rng(0).normal(0, 0.5, (likelihood.latent_dim, latents))
    kernel = gm.ModularCoregionalization([kernels.RBF(1.0, 0.6 + q) for q in range(latents)], W)
    mean = gpflow.functions.Constant(np.zeros(len(W)))
    model = gm.ModularSVGP(kernel, likelihood, line(0, 4, inducing), mean_function=mean)
    gpflow.set_trainable(model.inducing_variable, False)
    return model


def around_the_gap(make, count, **options):
    return pooled([make(count, 0, 1.2, seed=5, **options), make(count, 2.8, 4, seed=6, **options)])


@pytest.mark.parametrize(
    "names",
    [
        ["Bernoulli", "Poisson", "Gaussian"],
        ["Categorical", "Gamma", "HetGaussian", "Gaussian"],
        ["Bernoulli", "Bernoulli", "Beta"],
        ["HetGaussian", "Bernoulli", "Poisson", "StudentT"],
    ],
    ids=" ".join,
)
def test_mixed_outputs_at_different_inputs_train_freeze_and_merge(names, tmp_path):
    train, test = (
        {f"y{d}": drawn(name, 200, seed=seed + d) for d, name in enumerate(names)}
        for seed in (0, 10)
    )
    model = hetmogp([LIKELIHOODS[name][0]() for name in names])
    batch = {"y1": train["y1"]}  # a minibatch that lacks the other outputs
    with tf.GradientTape() as tape:
        loss = model.training_loss(batch)
    slopes = tape.gradient(loss, model.trainable_variables, unconnected_gradients="zero")
    assert all(np.isfinite(tf.convert_to_tensor(own)).all() for own in [loss, *slopes])

    model.fit(train).save(tmp_path / "model.gpm")
    assert_same(gm.load(tmp_path / "model.gpm"), model, atol=1e-10, method="predict_y")
    meta = gm.MetaGP([model.freeze(train)]).fit()
    for (output, own), name in zip(test.items(), names):
        alone = nlpd(gm.fit_module(train[output], likelihood=LIKELIHOODS[name][0]()), own)
        assert nlpd(model, {output: own}) < alone + 0.03
        assert nlpd(meta, {output: own}) < alone + 0.03


def test_holes_are_not_observed_and_never_class_zero():
    X, level = rows(200)
    Y = pd.DataFrame({"level": level[:, 0], "class": 1.0, "never": np.nan})
    Y.loc[::2, "class"] = Y.loc[::3, "level"] = np.nan
    parts = {"level": likelihoods.Gaussian(), "class": Bernoulli(), "never": likelihoods.Poisson()}
    model = shake(hetmogp(parts))
    by_output = {name: (X[Y[name].notna()], Y[name].dropna()) for name in ("class", "level")}
    assert float(model.elbo((X, Y))) == pytest.approx(float(model.elbo(by_output)))
    assert float(model.elbo((X, Y.iloc[:, ::-1]))) == pytest.approx(
        float(model.elbo((X, Y.values)))
    )
    for own in model.fit((X, Y)), gm.fit_module((X, Y), likelihood=parts):
        table = own.predict(GRID)
        assert np.isfinite(table.values).all() and table["class_p_1"].min() > 0.9
    assert gm.MetaGP([own]).fit().predict(GRID)["class_p_1"].min() > 0.9


def test_only_observed_cells_cost_quadrature():
    sizes = []

    class Counting(Bernoulli):
        def _variational_expectations(self, X, Fmu, Fvar, Y):
            sizes.append(len(Y))
            return super()._variational_expectations(X, Fmu, Fvar, Y)

    hetmogp({"class": Counting(), "level": likelihoods.Gaussian()}).elbo(
        {"class": labels(7), "level": rows(90)}
    )
    assert sizes == [7]


def test_minibatches_with_holes_average_to_the_full_bound():
    X, y = labels(120)
    Y = np.hstack([y, wave(X)])
    Y[:60, 0] = Y[90:, 1] = np.nan
    model = shake(hetmogp([Bernoulli(), likelihoods.Gaussian()]))
    whole, model.num_data = float(model.training_loss((X, Y))), 120
    loss = model.training_loss_closure(iter(tf.data.Dataset.from_tensor_slices((X, Y)).batch(30)))
    assert np.mean([loss() for _ in range(4)]) == pytest.approx(whole)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_input_is_named_by_column_and_row(value):
    X = pd.DataFrame(rows(50, inputs=2)[0], columns=["east", "north"])
    module = gm.fit_module((X, np.ones(50)))
    X.loc[17, "north"] = value
    with pytest.raises(gm.DataError, match=r"(?s)(?=.*north)(?=.*17)"):
        module.predict(X) if np.isnan(value) else gm.fit_module((X, np.ones(50)))


def unrelated(X):
    return np.cos(5 * X + 1)


@pytest.fixture(scope="module")
def abc():
    parts = {
        "A": rows(300, noise=0.1),
        "B": around_the_gap(rows, 100, noise=0.1, f=lambda X: -wave(X)),
        "C": rows(300, noise=0.1, f=unrelated, seed=2),
    }
    modules = {name: gm.fit_module(part, output=name, name=name) for name, part in parts.items()}
    return modules, gm.MetaGP(modules).fit()


def test_a_meta_learns_correlations_from_modules_alone(abc):
    modules, meta = abc
    correlation = meta.output_correlation()
    filled, alone = (rmse(-wave(GAP), own.predict(GAP).B_mean) for own in (meta, modules["B"]))
    shared, apart = (
        rmse(unrelated(GRID), own.predict(GRID).C_mean) for own in (meta, modules["C"])
    )
    print(
        f"A with B {correlation.A.B:.3f}, gap {filled:.3f}/{alone:.3f}, C {shared:.4f}/{apart:.4f}"
    )
    assert correlation.A.B < -0.8 and abs(correlation.A.C) < 0.5
    assert filled < min(0.1, alone / 2)
    assert shared < 1.05 * apart
    np.testing.assert_allclose(meta.kernel.output_correlation(), correlation)


def test_a_multi_output_meta_freezes_and_merges_with_single_output_modules(abc):
    more = gm.fit_module(rows(100, noise=0.1, f=unrelated, seed=3), output="C")
    frozen = abc[1].freeze()
    assert frozen.outputs == ("A", "B", "C")
    assert_same(frozen, abc[1], method="predict_y")
    flat = gm.MetaGP([*abc[0].values(), more]).fit()
    assert_same(
        gm.MetaGP([more, frozen]).fit(), gm.MetaGP([more, *abc[0].values()]).fit(), atol=0.03
    )
    assert_same(abc[1].add([more]).fit(), flat, atol=0.03)
    assert_same(gm.merge([*abc[0].values(), more], fan_in=2), flat, atol=0.03, method="predict_y")


def test_new_rows_for_an_output_that_no_module_covers(abc):
    new = {"D": around_the_gap(labels, 150, f=lambda X: 3 * wave(X) - 1)}
    meta = gm.MetaGP([abc[0]["A"]], likelihood={"D": Bernoulli()}).fit(new)
    assert meta.outputs == meta.freeze().outputs == ("A", "D")
    assert meta.output_correlation().A.D > 0.8
    assert meta.predict([[2.3]]).D_p_1.item() < 0.3
    with pytest.raises(gm.DataError, match="'E'"):
        meta.fit({"E": new["D"]})


def test_a_class_seen_in_the_east_only_is_predicted_in_the_west():
    def odds(X):
        return 2.5 * np.sin(3.5 * X)

    tenure = gm.fit_module(labels(500, 2, 4, f=odds), likelihood=Bernoulli(), output="tenure")
    flat = gm.fit_module(
        labels(900, f=lambda X: -odds(X), seed=1), likelihood=Bernoulli(), output="flat"
    )
    prices = rows(600, f=lambda X: 12 + 0.2 * odds(X), seed=2)
    price = gm.fit_module(prices, likelihood=gm.likelihoods.HetGaussian(), output="price")
    meta, west = (
        gm.MetaGP([tenure, flat, price]).fit(),
        {"tenure": labels(1000, 0, 2, f=odds, seed=3)},
    )
    print(f"western NLPD {nlpd(meta, west):.3f}, alone {nlpd(tenure, west):.3f}")
    assert nlpd(meta, west) < 0.8 * nlpd(tenure, west)


def test_fewer_latents_than_outputs(abc):
    meta = gm.MetaGP(abc[0], num_latent_gps=2).fit()
    assert meta.kernel.W.shape == (3, 2)
    truth = np.hstack([wave(GRID), -wave(GRID), unrelated(GRID)])
    assert rmse(truth, meta.predict_f(GRID)[0]) < 0.05


def test_a_regression_fills_the_gap_in_a_binary_output():
    def odds(X):
        return 3 * np.sin(3.5 * X)

    train, test = around_the_gap(labels, 150, f=odds), labels(500, 1.2, 2.8, seed=7, f=odds)
    model = hetmogp({"level": likelihoods.Gaussian(), "class": Bernoulli()}, inducing=16)
    model.fit({"level": rows(300, f=odds, noise=1.0), "class": train})
    single = gm.ModularSVGP(kernels.RBF(1.0, 0.6), Bernoulli(), line(0, 4, 16)).fit(train)
    joint, alone = nlpd(model, {"class": test}), nlpd(single, test)
    print(f"NLPD in the gap: {joint:.3f} together, {alone:.3f} alone")
    assert joint < 0.8 * alone


STOCK_KERNELS = {
    "coregionalised": lambda: kernels.LinearCoregionalization(
        [matern(), kernels.Matern52(0.5)], [[1.0, 0.4], [-0.6, 0.9]]
    ),
    "separate": lambda: kernels.SeparateIndependent([matern(), kernels.Matern52(0.5)]),
    "shared": lambda: kernels.SharedIndependent(matern(), 2),
}


@pytest.mark.parametrize("separate_points", [False, True])
@pytest.mark.parametrize("name", STOCK_KERNELS)
def test_stock_multi_output_models_freeze(name, separate_points):
    X, y = rows(300)
    data = X, np.hstack([y, rows(300, f=np.cos)[1]])
    points = [inducing_variables.InducingPoints(line(0, 4 + q / 7, 14)) for q in range(2)]
    Z = (
        inducing_variables.SeparateIndependentInducingVariables(points)
        if separate_points
        else inducing_variables.SharedIndependentInducingVariables(points[0])
    )
    model = gpflow.models.SVGP(
        STOCK_KERNELS[name](), likelihoods.Gaussian(0.09), Z, num_latent_gps=2
    )
    module = gm.freeze(natural_steps(model, data, 3, 1.0), data, output=["a", "b"])
    assert_same(module, model, atol=1e-8, method="predict_y")
    assert module.elbo == pytest.approx(float(model.elbo(data)))
    assert_same(gm.MetaGP([module], kernel=model.kernel, inducing_variable=Z), model, atol=0.02)
    assert_same(gm.MetaGP([module]).fit(), model, atol=0.12)
    with pytest.raises(gm.UnsupportedModelError, match="mixes"):
        gm.freeze(model)


def test_coregionalisation_honours_active_dims():
    latents, W = [matern(active_dims=[0]), kernels.RBF(2.0, active_dims=[1])], [[1, 2.0], [-1, 0.5]]
    kernel, X = gm.ModularCoregionalization(latents, W), rows(5, inputs=2)[0]
    expected = np.einsum("qnm,iq,jq->nimj", [own(X) for own in latents], W, W)
    np.testing.assert_allclose(kernel(X, full_cov=True), expected)
    np.testing.assert_allclose(kernel(X), np.einsum("ninj->nij", expected))
    np.testing.assert_allclose(kernel.function_kernel(1)(X), expected[:, 1, :, 1])
    assert kernel.output_correlation()[0, 1] == pytest.approx(1 / (9 * 1.5) ** 0.5)

    ours = shake(gm.ModularSVGP(kernel, likelihoods.Gaussian(), X))
    options = {"q_mu": ours.q_mu, "q_sqrt": ours.q_sqrt, "num_latent_gps": 2}
    stock = gpflow.models.SVGP(kernel, ours.likelihood, ours.inducing_variable, **options)
    for other in stock, stock.posterior(), ours.posterior():
        assert_same(ours, other, X + 0.1)


@pytest.mark.parametrize("W", [np.zeros((2, 1)), np.ones((2, 3)), np.ones(2), [[np.nan]]])
def test_unusable_weights_are_refused(W):
    with pytest.raises(gm.ArgumentError, match="W"):
        gm.ModularCoregionalization([matern()], W)


def test_many_outputs_draw_on_few_latents_and_still_fill_a_gap():
    random, modules = np.random.default_rng(0), []
    for k in range(7):
        x = random.uniform(0, 10 if k else 6, 120)
        y = (1 + k) * np.sin(x + 1.5 * (k % 2)) + random.normal(0, 0.2, 120)
        modules.append(gm.fit_module((x, y), output=f"sensor {k}"))
    meta, gap = gm.MetaGP(modules).fit(), np.linspace(7, 10, 20)
    assert np.count_nonzero(meta.kernel.W, 1).max() <= 4
    assert gm.metrics.rmse(np.sin(gap), meta.predict_f(gap)[0][:, 0]) < 0.2
