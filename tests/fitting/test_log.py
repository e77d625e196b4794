"""`fit_log`, and what was made before a `fit`."""

import time

import gpflow
import numpy as np
import pytest
import tensorflow as tf
from support import GRID, assert_same, line, matern, regions, rows

import gpflow_modular as gm


@pytest.fixture(scope="module")
def unlike():
    return gm.fit_modules(
        [(X, y + k) for k, (X, y) in enumerate(rows(80, seed=s) for s in range(4))]
    )


def test_a_models_log_ends_at_its_bound_and_adds_up_to_its_time():
    model, data = gm.ModularSVGP(matern(), gpflow.likelihoods.Gaussian(), line(0, 4, 8)), rows(200)
    assert model.fit_log.empty
    start = time.perf_counter()
    log = model.fit(data).fit_log
    assert 0 < log["seconds"].sum() < time.perf_counter() - start
    assert list(log) == ["stage", "tried", "objective", "seconds", "kept"]
    assert list(log["stage"]) == [
        "restrained start",
        "hyperparameters",
        "inducing points",
        "posterior",
    ]
    assert log["objective"].iloc[-1] == pytest.approx(float(model.elbo(data)))


def test_a_meta_gps_log_says_whether_it_kept_deviations(unlike):
    alike = gm.fit_modules([rows(80, seed=seed) for seed in range(4)])
    for modules, kept in (unlike, "deviations, as they gain"), (alike, "no deviations"):
        meta = gm.MetaGP(modules).fit()
        log = meta.fit_log.set_index("stage")
        assert log.loc["deviations or none", "kept"] == kept
        assert log.loc["posterior", "objective"] == pytest.approx(float(meta.elbo()))


def test_a_failed_fit_keeps_the_log_of_the_last():
    model = gm.ModularSVGP(matern(), gpflow.likelihoods.Gaussian(), line(0, 4, 8)).fit(rows(50))
    before = model.fit_log
    with pytest.raises(gm.NumericalError):
        model.fit((GRID, 1e200 * GRID))
    assert model.fit_log.equals(before)


def test_a_checkpoint_object_made_before_a_fit_saves_the_fitted_model(unlike, tmp_path):
    meta = gm.MetaGP(unlike)
    checkpoint = tf.train.Checkpoint(model=meta)
    meta.fit()
    restored = gm.MetaGP(unlike, num_inducing=meta.q_mu.shape[0])
    tf.train.Checkpoint(model=restored).restore(checkpoint.save(tmp_path / "meta"))
    assert_same(restored, meta)


def test_a_checkpoint_saved_before_a_fit_restores_that_state_or_is_refused(unlike, tmp_path):
    for options in {"num_inducing": 12}, {}:
        meta, before = gm.MetaGP(unlike, **options), gm.MetaGP(unlike, **options)
        path = tf.train.Checkpoint(model=meta).save(tmp_path / "meta")
        if meta.fit().q_mu.shape == before.q_mu.shape:
            tf.train.Checkpoint(model=meta).restore(path)
            assert_same(meta, before)
        else:
            with pytest.raises(ValueError, match="shape"):
                tf.train.Checkpoint(model=meta).restore(path)


@pytest.mark.parametrize("deviating", [False, True])
def test_an_optimiser_on_earlier_variables_trains_the_model_or_fails(unlike, deviating):
    options = {} if deviating else {"inducing_variable": line(0, 4, 8), "deviations": False}
    meta = gm.MetaGP(unlike if deviating else gm.fit_modules(regions(2, 60)), **options)
    variables, loss = meta.trainable_variables, meta.training_loss_closure()
    meta.fit().q_mu.assign(meta.q_mu + 1)
    before = float(loss())

    def optimise():
        gpflow.optimizers.Scipy().minimize(loss, variables, options={"maxiter": 5})

    if deviating:
        with pytest.raises(ValueError, match="not connected"):
            optimise()
    else:
        optimise()
        assert float(loss()) < before - 1
    assert np.isfinite(meta.predict_y(GRID)).all()


def test_a_posterior_from_before_a_fit_is_refused(unlike):
    meta = gm.MetaGP(unlike)
    posterior = meta.posterior()
    meta.fit()
    with pytest.raises(tf.errors.InvalidArgumentError, match="trained after"):
        posterior.predict_f(line(0, 4, 3))
