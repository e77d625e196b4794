"""What a meta-GP must remember, and carry along, beside its parameters."""

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support import GRID, line, matern, regions, rows

import gpflow_modular as gm


@pytest.fixture(scope="module")
def modules():
    return gm.fit_modules(dict(zip("ab", regions(2, 200))))


def descend(meta, loss):
    gpflow.optimizers.Scipy().minimize(loss, meta.trainable_variables, options={"maxiter": 2})


def test_a_checkpoint_restores_the_kernel_family_that_fit_chose(modules, tmp_path):
    fitted, fresh = gm.MetaGP(modules, num_inducing=10).fit(), gm.MetaGP(modules, num_inducing=10)
    assert type(fitted.kernel) is not type(fresh.kernel)
    path = tf.train.Checkpoint(model=fitted).save(str(tmp_path / "meta"))
    tf.train.Checkpoint(model=fresh).restore(path).assert_consumed()
    np.testing.assert_allclose(fresh.predict_y(GRID), fitted.predict_y(GRID), atol=1e-12)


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
