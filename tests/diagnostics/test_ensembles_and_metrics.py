"""The committee baselines and the scores, against their formulas."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import GRID, NOISE, grid_modules, grid_sgpr, labels, regions, rows

import gpflow_modular as gm
from gpflow_modular.metrics import mae, nlpd, rmse

METHODS = ["poe", "gpoe", "bcm", "rbcm"]


@pytest.mark.parametrize("method", METHODS)
def test_a_committee_follows_its_formula(method):
    """Deisenroth and Ng, "Distributed Gaussian Processes" (2015), for the prior N(0, 1)."""
    modules = grid_modules(regions(3, 60))
    means, variances = np.stack([module.predict_f(GRID) for module in modules], 1)
    gain = -0.5 * np.log(variances)
    beta = {"gpoe": gain / gain.sum(0), "rbcm": gain}.get(method, np.ones_like(gain))
    precision = np.sum(beta / variances, 0) + ("bcm" in method) * (1 - beta.sum(0))
    expected = np.sum(beta * means / variances, 0) / precision, 1 / precision + NOISE
    np.testing.assert_allclose(gm.ensemble_predict(modules, GRID, method), expected, atol=1e-9)


@pytest.mark.parametrize("method", ["poe", "gpoe", "bcm"])
def test_a_committee_of_one_is_that_module(method):
    classifier = gm.fit_module(labels(100), likelihood=gm.likelihoods.Bernoulli())
    for module in gm.fit_module(rows(100)), classifier:
        np.testing.assert_allclose(
            gm.ensemble_predict([module], GRID, method), module.predict_y(GRID)
        )


@pytest.mark.parametrize("method", METHODS)
def test_a_committee_of_unlike_experts_is_sound_near_and_far(method):
    parts = [(X, y + 100) for X, y in regions(4, 80)]
    mean, var = gm.ensemble_predict(gm.fit_modules(parts), np.vstack([GRID, [1e3]]), method)
    assert np.abs(mean - 100).max() < 3 and (var > 0).all() and np.isfinite(var).all()


def test_what_a_committee_cannot_do_is_refused():
    modules = [gm.fit_module(rows(50), output=name, name=name) for name in "ab"]
    with pytest.raises(gm.ArgumentError, match="method"):
        gm.ensemble_predict(modules[:1], GRID, "mean")
    with pytest.raises(gm.UnsupportedModelError, match="output"):
        gm.ensemble_predict(modules, GRID, "poe")


def test_scores_of_arrays_never_broadcast_and_skip_holes():
    y, mean = pd.Series([1.0, 2.0, np.nan]), np.array([[4.0], [-2.0], [0.0]])
    assert (rmse(y, mean), mae(y, mean)) == pytest.approx((12.5**0.5, 3.5))
    assert nlpd(y, mean, [4, 4, 4]) == pytest.approx(-stats.norm.logpdf([3, 4], 0, 2).mean())
    for call in lambda: rmse(y, mean[:2]), lambda: mae([], []), lambda: nlpd(y, mean):
        with pytest.raises(gm.ModularError):
            call()


def test_scores_of_a_model_equal_those_of_its_predictions():
    X, y = rows(50, seed=1)
    y[3] = np.nan
    for model in grid_modules([rows(100)])[0], grid_sgpr([rows(100)]):
        mean, var = model.predict_y(X)
        assert nlpd(model, (X, y[:, 0])) == pytest.approx(nlpd(y, mean, var))
        assert (rmse(model, (X, y)), mae(model, (X, y))) == pytest.approx(
            (rmse(y, mean), mae(y, mean))
        )


@pytest.mark.parametrize("make", [gm.likelihoods.Bernoulli, gm.likelihoods.Categorical])
def test_the_error_of_a_classifier_does_not_depend_on_its_labels(make):
    X, y = labels(100)
    module = gm.fit_module((X, 5 - 6 * y), likelihood=make((5, -1)))
    assert rmse(module, (X, 5 - 6 * y)) == pytest.approx(rmse(y, module.predict(X)["y_p_-1"]))
