"""What a meta-GP must remember, and carry along, beside its parameters."""

from concurrent.futures import ThreadPoolExecutor

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from safetensors.numpy import load_file
from support import GRID, assert_same, labels, line, matern, regions, rows

import gpflow_modular as gm


@pytest.fixture(scope="module")
def modules():
    return gm.fit_modules(dict(zip("ab", regions(2, 200))))


def descend(meta, loss):
    gpflow.optimizers.Scipy().minimize(loss, meta.trainable_variables, options={"maxiter": 2})


def test_damping_does_not_hide_an_isolated_row():
    X, y = rows(200)
    X[0], y[0] = 12, 7.77
    with pytest.warns(gm.WithheldRowsWarning):
        module = gm.fit_module((X, y))
    meta = gm.MetaGP([module], kernel=matern(), inducing_variable=line(0.01, 12.01, 13))
    for _ in range(3):
        module = gm.refreeze(module, meta, (X, y))
        assert any("leverage" in risk for risk in module.disclosure_risks())


def test_refreeze_refuses_other_rows(modules):
    with pytest.raises(gm.DataError, match="900 rows"):
        gm.refreeze(modules[0], gm.MetaGP(modules), rows(900))


def test_rows_do_not_leave_as_inducing_points_once_their_module_is_gone(modules, tmp_path):
    secret = rows(20, 2, 4)
    exact = gm.freeze(gpflow.models.GPR(secret, matern(), noise_variance=0.09), name="exact")
    meta = gm.MetaGP([modules[0], exact]).fit()
    assert np.isin(meta.inducing_variable.Z.numpy(), secret[0]).any()
    with pytest.raises(gm.DisclosureError, match="another module"):
        gm.refreeze(modules[0], meta, regions(2, 200)[0]).save(tmp_path / "leak.gpm")
    without = meta.remove("exact")
    without.save(tmp_path / "clean.gpm")
    assert not np.isin(without.inducing_variable.Z.numpy(), secret[0]).any()


def test_a_new_output_beside_the_default_one_survives_a_file(modules, tmp_path):
    meta = gm.MetaGP(modules, likelihood={"b": gpflow.likelihoods.Gaussian()}, num_inducing=8)
    meta.fit({"b": rows(200, seed=5)}).save(tmp_path / "meta.gpm")
    np.testing.assert_allclose(gm.load(tmp_path / "meta.gpm").predict_y(GRID), meta.predict_y(GRID))
    assert meta.freeze().outputs == ("y", "b")


def test_only_training_on_rows_makes_a_meta_gp_unchecked(modules):
    meta, data = gm.MetaGP(modules, num_inducing=8), rows(100, seed=5)
    meta.elbo(data)
    descend(meta, meta.training_loss)
    assert not meta.disclosure_risks()
    closure = meta.training_loss_closure(data)
    closure()
    assert not meta.fit().disclosure_risks()
    descend(meta, closure)
    assert "outside optimiser" in meta.disclosure_risks()[0]


def test_add_keeps_a_noise_that_was_set(modules):
    meta = gm.MetaGP(modules[:1])
    meta.likelihood.variance.assign(0.5)
    assert meta.add(modules[1]).likelihood.variance.numpy() == pytest.approx(0.5)


def test_a_meta_gp_of_arrays_freezes_with_a_frame():
    meta = gm.MetaGP([gm.fit_module(rows(100, inputs=2))], num_inducing=8)
    X, y = rows(100, inputs=2, seed=1)
    assert meta.freeze((pd.DataFrame(X, columns=["a", "b"]), y)).num_data == 200


def test_text_classes_work_in_an_eager_closure():
    X, y = rows(60)
    data = X, np.where(y > 0.5, "own", "rent")
    likelihood = gm.likelihoods.Bernoulli(("own", "rent"))
    model = gm.ModularSVGP(matern(), likelihood, line(0, 4, 5)).fit(data, maxiter=0)
    loss = model.training_loss_closure(data, compile=False)().numpy()
    assert loss == pytest.approx(model.training_loss(data).numpy())


def test_coarse_modules_do_not_make_a_default_kernel_rough():
    random = np.random.default_rng(0)
    X = random.normal(size=(4000, 2))
    y = 5 * np.sin(1.8 * X[:, 1] + X[:, 0] ** 2) + X[:, 0] > random.logistic(size=len(X))
    (X, y), test = (X[:3000], y[:3000]), (X[3000:], y[3000:])
    parts = [(X[own], y[own]) for own in (X > 0) @ [1, 2] == np.arange(4)[:, None]]
    meta = gm.MetaGP(gm.fit_modules(parts, likelihood=gm.likelihoods.Bernoulli(), num_inducing=9))
    before = gm.metrics.nlpd(meta, test)
    assert gm.metrics.nlpd(meta.fit(), test) < before + 0.03


def file_of(meta, tmp_path):
    meta.save(tmp_path / "meta.gpm")
    return load_file(tmp_path / "meta.gpm")["numbers"]


@pytest.mark.parametrize("how", ["remove", "remove rows", "forget rows"])
def test_a_file_keeps_no_trace_of_refused_evidence_that_is_gone(modules, how, tmp_path):
    def after(secret):
        if how == "remove":
            exact = gpflow.models.GPR(secret, matern(), noise_variance=0.09)
            return gm.MetaGP([*modules, gm.freeze(exact, name="exact")]).fit().remove("exact")
        meta = gm.MetaGP(modules).fit(secret)
        assert meta.disclosure_risks()
        return meta.fit() if how == "forget rows" else meta.remove(meta.add([]).modules[-1].name)

    first, second = (file_of(after(rows(12, 3, 7, seed=seed)), tmp_path) for seed in (1, 2))
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_given_points_that_were_trained_with_refused_rows_stay_refused(modules):
    meta = gm.MetaGP(modules, inducing_variable=line(0, 7, 12)).fit(rows(12, 4, 7)).fit()
    assert "removed" in meta.disclosure_risks()[0]


def test_a_loaded_meta_gp_still_knows_the_rows_of_its_last_fit(modules, tmp_path):
    new = rows(300, seed=5)
    meta = gm.MetaGP(modules).fit(new)
    meta.save(tmp_path / "meta.gpm")
    loaded = gm.load(tmp_path / "meta.gpm")
    assert loaded.modules == meta.modules and len(loaded.add([]).modules) == 3
    assert_same(loaded.fit(new), meta.fit(new), atol=1e-6)


def test_one_new_row_does_not_resize_the_inducing_points():
    many = gm.fit_modules(regions(30, 2000), num_inducing=6)
    sizes = [gm.MetaGP(many).fit(data).q_mu.shape[0] for data in (None, rows(1))]
    assert abs(sizes[0] - sizes[1]) <= 2


def test_what_every_site_held_stays_held():
    kernel = gpflow.kernels.Periodic(gpflow.kernels.RBF(), period=3.0)
    mean = gpflow.functions.Linear([[0.25]], [0.0])
    gpflow.set_trainable([kernel.period, mean.A], False)
    meta = gm.MetaGP(gm.fit_modules(regions(3, 100), kernel=kernel, mean_function=mean)).fit()
    held = meta.kernel.period.numpy(), meta.mean_function.A.numpy().item()
    assert held == pytest.approx((3.0, 0.25), abs=1e-12)
    assert meta.kernel.base_kernel.variance.trainable

    scale = matern(lengthscales=0.37)
    gpflow.set_trainable(scale.lengthscales, False)
    meta = gm.MetaGP(gm.fit_modules(regions(3, 100), kernel=scale)).fit()
    assert meta.kernel.lengthscales.numpy() == pytest.approx(0.37, abs=1e-12)


@pytest.mark.parametrize("options", [{}, {"num_inducing": 12}])
def test_a_task_column_stays_whole_and_every_task_has_points(options):
    def part(seed):
        X, y = rows(150, seed=seed)
        task = np.arange(150)[:, None] % 3
        return np.hstack([X, task]), y * (1.5 - task)

    tasks = gpflow.kernels.Coregion(3, 1, active_dims=[1])
    kernel = gpflow.kernels.Matern52(active_dims=[0]) * tasks
    meta = gm.MetaGP(gm.fit_modules([part(0), part(1)], kernel=kernel), **options).fit(part(2))
    assert set(meta.inducing_variable.Z.numpy()[:, 1]) == {0, 1, 2}
    assert gm.metrics.rmse(meta, part(3)) < 0.4


def test_a_site_keeps_its_own_order_of_columns_round_after_round():
    def part(seed, columns):
        X, y = labels(300, seed=seed)
        table = pd.DataFrame({"a": X[:, 0], "b": 100 + np.random.default_rng(seed + 9).random(300)})
        return table[columns], y

    likelihood, (X, y) = gm.likelihoods.Bernoulli(), part(1, ["b", "a"])
    first, module = (
        gm.fit_module(own, likelihood=likelihood) for own in (part(0, ["a", "b"]), (X, y))
    )
    meta = gm.MetaGP([first, module])
    module = gm.refreeze(module, meta, (X.to_numpy(), y))
    assert_same(*(gm.refreeze(module, meta, (own, y)) for own in (X, X.to_numpy())), X)


def test_predictions_during_a_fit_are_those_from_before_or_after(modules):
    meta, seen = gm.MetaGP(modules), []
    before = np.hstack(meta.predict_y(GRID))
    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(meta.fit, rows(300, 4, 8))
        while not fitting.done():
            seen.append(np.hstack(meta.predict_y(GRID)))
    after = np.hstack(fitting.result().predict_y(GRID))
    assert seen and all(np.allclose(own, before) or np.allclose(own, after) for own in seen)


def test_a_compiled_prediction_of_a_default_meta_gp_follows_a_fit_or_fails_clearly(modules):
    sized, free = gm.MetaGP(modules, num_inducing=12), gm.MetaGP(modules)
    follows, fails = (tf.function(own.predict_y) for own in (sized, free))
    before, _ = follows(GRID), fails(GRID)
    assert not np.allclose(sized.fit().predict_y(GRID), before, atol=1e-4)
    np.testing.assert_allclose(follows(GRID), sized.predict_y(GRID), atol=1e-9)
    free.fit(rows(300, 4, 8))
    with pytest.raises(tf.errors.InvalidArgumentError, match="make it again"):
        fails(GRID)


def test_a_url_is_not_taken_for_a_local_folder(modules, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gm.ArgumentError, match="URL"):
        modules[0].save("ram://models/north.gpm")
    assert not list(tmp_path.iterdir())
