"""Units, origins and a site's own standardisation do not change an answer."""

from functools import cache

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from deploy_cases import GRID, assert_same, rmse, table, wave
from sklearn import compose, pipeline, preprocessing

import gpflow_modular as gm


@cache
def merged(x_scale=1.0, x_offset=0.0, y_scale=1.0, y_offset=0.0):
    parts = (wave(k, 150, 2 * k, 2 * k + 2) for k in range(3))
    modules = gm.fit_modules([(X * x_scale + x_offset, y * y_scale + y_offset) for X, y in parts])
    return gm.MetaGP(modules).fit()


@pytest.mark.parametrize("units", [(1e6, 1.7e9, 1e5, 1e7), (1, 0, 1e-6, 0), (1e-6, 0, 1, -50)])
def test_default_fits_have_no_units(units):
    x_scale, x_offset, y_scale, y_offset = units
    for method in (
        lambda meta: meta.modules[1].predict_y,
        lambda meta: meta.predict_y,
        lambda meta: meta.posterior().predict_f,
        lambda meta: tf.function(meta.predict_y),
        lambda meta: meta.freeze().predict_y,
    ):
        mean, var = method(merged(*units))(GRID * x_scale + x_offset)
        plain_mean, plain_var = method(merged())(GRID)
        np.testing.assert_allclose((mean - y_offset) / y_scale, plain_mean, atol=1e-3)
        np.testing.assert_allclose(var / y_scale**2, plain_var, rtol=1e-2)


def naive(seconds):
    return pd.to_datetime(1_800_000_000 + seconds, unit="s")


@pytest.mark.parametrize(
    "clock",
    [
        lambda seconds: 1.8e9 + seconds,
        naive,
        lambda seconds: naive(seconds).to_numpy("datetime64[s]"),
        lambda seconds: naive(seconds).to_pydatetime().tolist(),
        lambda seconds: pd.DataFrame({"at": naive(seconds)}),
        lambda seconds: pd.Series(naive(seconds).tz_localize("UTC").tz_convert("Asia/Tokyo")),
    ],
)
def test_times_fit_as_seconds_from_zero_do(clock):
    X, y = wave()
    seconds, new = np.round(60 * X[:, 0]).astype(int), np.arange(10, 350, 20)
    expected = gm.fit_module((seconds, y)).predict_y(new)
    module = gm.fit_module((clock(seconds), y))
    assert_same(module.predict_y(clock(new)), expected, 1e-4)
    assert_same(module.predict_y(1.8e9 + new), module.predict_y(clock(new)), 0)


def test_a_missing_time_is_named_by_a_model_that_met_none():
    X = pd.DataFrame({"at": naive(np.arange(30))})
    module = gm.fit_module((X, np.arange(30)))
    with pytest.raises(gm.DataError, match="column 'at', row 29"):
        module.predict(X.mask(X.shift(-1).isna()))


def test_sites_that_standardised_on_their_own_merge_in_raw_units():
    modules = []
    for k in range(2):
        X, y = wave(k, 200, 3 * k, 3 * k + 3)
        X, y = 100 * X + 1000, 20 * y[:, None] + 300
        x_scaler, y_scaler = (preprocessing.StandardScaler().fit(part) for part in (X, y))
        data = x_scaler.transform(X), y_scaler.transform(y)
        model = gpflow.models.SGPR(
            data, gpflow.kernels.RBF(), np.linspace(-1.8, 1.8, 10)[:, None], noise_variance=0.1
        )
        modules.append(gm.freeze(model, x_scaler=x_scaler, y_scaler=y_scaler))
    mean = gm.MetaGP(modules).fit().predict_y(100 * GRID + 1000)[0]
    assert rmse((mean - 300) / 20, np.sin(GRID)) < 0.04


@pytest.mark.parametrize(
    "scaler, kernel, mean, likelihood",
    [
        ("StandardScaler", gpflow.kernels.Matern32, None, gpflow.likelihoods.Gaussian),
        ("MinMaxScaler", gpflow.kernels.Linear, "Linear", gpflow.likelihoods.Gaussian),
        ("RobustScaler", gpflow.kernels.RBF, "Constant", gpflow.likelihoods.StudentT),
        ("MaxAbsScaler", gpflow.kernels.RationalQuadratic, None, gpflow.likelihoods.Gaussian),
    ],
)
def test_a_scaled_module_predicts_as_its_source_unscaled(scaler, kernel, mean, likelihood):
    X, y = table()
    X, y = X * [10, 1e3] + [50, -7], 30 * y.to_numpy()[:, None] + 200
    x_scaler = getattr(preprocessing, scaler)().fit(X)
    data = x_scaler.transform(X), (y - 240) / 15
    mean = {"Linear": gpflow.functions.Linear(np.ones((2, 1)))}.get(
        mean, mean and gpflow.functions.Constant()
    )
    model = gm.ModularSVGP(
        kernel() + gpflow.kernels.White(0.01), likelihood(), data[0][:9] + 0.01, mean_function=mean
    )
    model.q_mu.assign(np.linspace(-1, 1, 9)[:, None])
    module = gm.freeze(model, data, x_scaler=x_scaler, y_scaler=(240, 15))
    scaled_mean, scaled_var = model.predict_y(data[0])
    assert module.columns == ("age", "dose")
    assert_same(module.predict_y(X), (240 + 15 * scaled_mean, 225 * scaled_var), 1e-6)
    assert module.elbo == pytest.approx(model.elbo(data).numpy() - 200 * np.log(15))
    targets_only = gm.freeze(model, data, y_scaler=(240, 15))
    assert_same(targets_only.predict_y(data[0]), module.predict_y(X), 1e-6)


@pytest.mark.parametrize(
    "scaler",
    [
        preprocessing.StandardScaler(),
        preprocessing.PowerTransformer().fit(np.exp(wave()[0])),
        preprocessing.QuantileTransformer(n_quantiles=20).fit(wave()[0]),
        preprocessing.StandardScaler().fit(table()[0]),
        preprocessing.MinMaxScaler(clip=True).fit(wave()[0]),
        *(
            pipeline.make_pipeline(
                preprocessing.FunctionTransformer(step), preprocessing.StandardScaler()
            ).fit(wave()[0])
            for step in (np.log, np.log1p, np.abs, np.round, np.negative)
        ),
        compose.make_column_transformer((preprocessing.StandardScaler(), [1])).fit(np.eye(2)),
        (0.0, 0.0),
        (np.nan, 1.0),
        3.0,
    ],
)
def test_a_scaler_that_cannot_be_undone_is_refused(scaler):
    X, y = wave(rows=20)
    with pytest.raises(gm.ArgumentError, match="x_scaler must be"):
        gm.freeze(gpflow.models.GPR((X, y[:, None]), gpflow.kernels.RBF()), x_scaler=scaler)


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_a_scaler_that_may_count_ticks_of_time_is_refused(unit):
    X, y = wave(rows=20)
    times = pd.DataFrame({"at": naive(np.round(1e6 * X[:, 0])).as_unit(unit)})
    scaler = preprocessing.StandardScaler().fit(times)
    model = gpflow.models.GPR((scaler.transform(times), y[:, None]), gpflow.kernels.RBF())
    with pytest.raises(gm.ArgumentError, match="column 'at'.*Unix seconds"):
        gm.freeze(model, x_scaler=scaler)


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_a_column_transformer_may_move_pass_and_drop_columns(output):
    X, y = table(rows=40)
    X = X.assign(note="text", task=np.arange(40) % 3, dose=1e9 + 60 * X.dose)
    scaler = compose.make_column_transformer(
        (preprocessing.MinMaxScaler(), ["dose"]), ("passthrough", ["age", "task"])
    )
    scaled = scaler.set_output(transform=output).fit_transform(X)
    k = gpflow.kernels
    tasks = k.Coregion(3, 1, active_dims=[2])
    data = np.asarray(scaled, float), y.to_numpy()[:, None]
    model = gpflow.models.GPR(data, k.Matern32(active_dims=[0, 1]) * tasks)
    module = gm.freeze(model, (scaled, y), x_scaler=scaler)
    assert module.columns == ("dose", "age", "task")
    assert_same(module.predict_y(X), model.predict_y(data[0]), 1e-6)


def test_a_likelihood_that_cannot_be_put_into_raw_units_is_refused():
    class Rising(gpflow.likelihoods.Gaussian):
        def _variance(self, X):
            return self.variance + X[..., :1] ** 2

    X, y = wave(rows=20)
    model = gpflow.models.GPR((X, y[:, None]), gpflow.kernels.RBF(), likelihood=Rising())
    for scalers in {"x_scaler": (1, 2)}, {"y_scaler": (1, 2)}:
        with pytest.raises(gm.UnsupportedModelError, match="In raw units.*predict_y"):
            gm.freeze(model, **scalers)


def test_mixed_outputs_are_each_put_into_their_own_units():
    X, y = wave(rows=30)
    Y, kernel = np.c_[y, -y], gm.ModularCoregionalization([gpflow.kernels.RBF()], [[1.0], [-0.5]])
    model = gm.ModularSVGP(kernel, gpflow.likelihoods.Gaussian(), GRID[::5])
    model.q_mu.assign(GRID[::5] / 3)
    module = gm.freeze(model, (X, Y), y_scaler=([1, 2], [10, 0.1]))
    mean, var = np.array(model.predict_y(X))
    assert_same(module.predict_y(X), ([1, 2] + mean * [10, 0.1], var * [100, 0.01]))


def test_counts_take_no_target_scaler():
    model = gm.ModularSVGP(gpflow.kernels.RBF(), gpflow.likelihoods.Poisson(), GRID[::5])
    with pytest.raises(gm.ArgumentError, match="not a Poisson"):
        gm.freeze(model, (GRID, np.ones(25)), y_scaler=(1, 2))
