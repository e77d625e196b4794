"""Data as people hold it."""

import tracemalloc
from decimal import Decimal

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from deploy_cases import GRID, assert_same, rmse, table, wave, wave_meta

import gpflow_modular as gm


@pytest.fixture(scope="module")
def named():
    return gm.fit_module(table(), name="named")


@pytest.mark.parametrize(
    "shape",
    [
        lambda X, y: (X, y[:, None]),
        lambda X, y: (X, y.tolist()),
        lambda X, y: (X, pd.Series(y)),
        lambda X, y: (X[:, 0], y),
        lambda X, y: [X.tolist(), tuple(y)],
        lambda X, y: (tf.constant(X), tf.Variable(y)),
        lambda X, y: (pd.Series(X[:, 0]), pd.DataFrame(y)),
        lambda X, y: (np.asfortranarray(X), np.array([Decimal(v) for v in y])),
    ],
)
def test_every_shape_of_one_input_and_one_target_gives_one_fit(shape):
    module = gm.fit_module(shape(*wave()))
    assert module.outputs == ("y",)
    assert_same(module.predict_y(GRID[:, 0]), gm.fit_module(wave()).predict_y(GRID))


def test_a_flat_row_of_two_inputs_is_refused(named):
    with pytest.raises(gm.DataError, match=r"single row is \[1, 2\]"):
        named.predict_y(np.array([1.0, 2.0]))


def test_the_callers_arrays_are_left_alone():
    X, y = wave()
    gm.MetaGP([gm.fit_module((X, y))]).fit((X, y))
    assert X.flags.writeable and y.flags.writeable
    assert_same((X, y), wave(), 0)


def test_columns_of_any_numeric_type_are_matched_by_name():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "visits": rng.integers(0, 50, 300),
            "dose": rng.random(300).astype("float32"),
            "smoker": rng.random(300) < 0.5,
            "age": pd.array(rng.integers(20, 80, 300), "Int64"),
            "floor": pd.Categorical(rng.integers(0, 4, 300)),
            "stay": pd.to_timedelta(rng.integers(1, 99, 300), unit="h"),
        }
    )
    y = X.dose + X.smoker + 0.1 * rng.normal(size=300)
    plain = X.assign(stay=X.stay.dt.total_seconds()).to_numpy(float)
    module = gm.fit_module((X, y))
    assert module.columns == tuple(X.columns)
    shuffled = X.iloc[:, ::-1].assign(note="ignored")
    assert_same(module.predict_y(shuffled), module.predict_y(plain), 0)
    numbers = gm.fit_module((X.astype({"floor": int}), y))  # a category is no number
    assert_same(numbers.predict_y(plain), gm.fit_module((plain, y)).predict_y(plain), 1e-6)


def entry_points(module):
    meta = gm.MetaGP([module])
    svgp = gm.ModularSVGP(gpflow.kernels.RBF(), gpflow.likelihoods.Gaussian(), table(5, 8)[0])
    return [
        lambda X, y: module.predict(X),
        lambda X, y: module.predict_f(X, full_cov=True),
        lambda X, y: module.predict_log_density((X, y)),
        lambda X, y: meta.predict_y(X),
        lambda X, y: meta.predict_f_samples(X),
        lambda X, y: meta.posterior().predict_f(X),
        lambda X, y: meta.elbo((X, y)),
        lambda X, y: meta.fit((X, y)),
        lambda X, y: meta.freeze((X, y)),
        lambda X, y: svgp.fit((X, y)),
        lambda X, y: gm.refreeze(module, meta, (X, y)),
        lambda X, y: gm.ensemble_predict([module], X, "poe"),
    ]


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda X: X.drop(columns="dose"), "lacks.*'dose'"),
        (lambda X: X.assign(dose="high"), "'dose'.*'high'"),
        (lambda X: X.assign(age=X.age.astype(str).mask(X.index == 9, "?")), "'age'.*row 9 is '.'"),
        (lambda X: X.assign(dose=X.dose.mask(X.index == 7)), "nan in column 'dose', row 7"),
        (lambda X: X.assign(age=X.age.mask(X.index == 3, np.inf)), "inf in column 'age', row 3"),
        (lambda X: X.assign(age=pd.array([None] * len(X), "Int64")), "column 'age', row 0"),
        (lambda X: X.assign(age=X.age + 1j), "'age'.*complex"),
        (lambda X: pd.concat([X, X.dose], axis=1), "more than one column named 'dose'"),
    ],
)
def test_every_entry_point_names_the_bad_column(named, spoil, message):
    X, y = table(1, 60)
    for call in entry_points(named):
        with pytest.raises(gm.DataError, match=message):
            call(spoil(X), y)


def test_modules_with_columns_in_other_orders_merge_by_name(named):
    X, y = table(1)
    Z = table(2, 15)[0]
    straight, turned = (
        gm.fit_module((own, y), inducing_variable=Z) for own in (X, X[["dose", "age"]])
    )
    assert_same(
        gm.MetaGP([named, turned], inducing_variable=Z).predict_f(X),
        gm.MetaGP([named, straight], inducing_variable=Z).predict_f(X),
        1e-4,
    )


def test_a_series_named_after_another_column_is_refused():
    X, y = table()
    module = gm.fit_module((X.age, y))
    assert_same(module.predict_y(X.age), module.predict_y(X), 0)
    with pytest.raises(gm.DataError, match="lacks.*'age'"):
        module.predict_y(X.dose)


def test_targets_in_another_order_than_their_inputs_are_refused():
    X, y = table()
    with pytest.raises(gm.DataError, match="different orders"):
        gm.fit_module((X, y.sort_values()))


def test_predict_keeps_the_index(named):
    X = table(1, 4)[0].set_axis(list("abcd"))
    assert list(named.predict(X).index) == list("abcd")
    assert named.predict(X.iloc[:0]).shape == (0, 4)


def test_rows_without_a_target_are_not_observed():
    X, y = wave()
    holes = np.where(np.arange(200) % 4, y, np.nan)
    seen = ~np.isnan(holes)
    module = gm.fit_module((X, holes))
    assert module.num_data == 150
    assert_same(module.predict_y(GRID), gm.fit_module((X[seen], y[seen])).predict_y(GRID))


def test_masked_targets_are_not_observed():
    X, y = wave()
    assert gm.fit_module((X, np.ma.masked_where(np.arange(200) < 50, y))).num_data == 150


def test_a_count_that_contradicts_the_inducing_points_is_refused():
    with pytest.raises(gm.ArgumentError, match="25 points, but num_inducing is 8"):
        gm.fit_module(wave(), inducing_variable=GRID, num_inducing=8)


def test_a_class_that_was_not_observed_is_not_scored():
    X, y = wave()
    module = gm.fit_module(
        (X, np.c_[y, y > 0]),
        likelihood=[gpflow.likelihoods.Gaussian(), gm.likelihoods.Bernoulli()],
        num_inducing=4,
    )
    found = gm.metrics.mae(module, (X, np.c_[y, np.full(200, np.nan)]))
    assert found == pytest.approx(np.mean(np.abs(y - module.predict_y(X)[0][:, 0])))


@pytest.mark.parametrize(
    "column, message",
    [
        (pd.DataFrame(index=range(3)), "no columns"),
        (pd.Series(["2024-01-01", "2024-01-02", "Total"]), "row 2 is 'Total'"),
    ],
)
def test_a_table_that_was_read_badly_is_told_why(column, message):
    with pytest.raises(gm.DataError, match=message):
        gm.fit_module((column, [1, 2, 3]))


def test_duplicate_inducing_points_change_nothing():
    def merged(Z):
        options = {"kernel": gpflow.kernels.Matern52(lengthscales=2.0), "inducing_variable": Z}
        noise = gpflow.likelihoods.Gaussian(0.01)
        module = gm.fit_module(wave(), likelihood=noise, hyperparameters="fixed", **options)
        return gm.MetaGP([module], mean_function=gpflow.functions.Zero(), **options)

    Z = np.linspace(0, 6, 10)[:, None]
    twice = np.repeat(Z, 2, 0)
    assert_same(merged(twice).predict_y(GRID), merged(Z).predict_y(GRID), 1e-4)
    default = gm.MetaGP([gm.fit_module(wave(), inducing_variable=twice)], inducing_variable=twice)
    assert rmse(default.fit().predict_y(GRID)[0], np.sin(GRID)) < 0.05


def test_noise_free_targets_are_interpolated():
    mean, var = gm.MetaGP([gm.fit_module(wave(noise=0))]).fit().predict_y(GRID)
    assert rmse(mean, np.sin(GRID)) < 5e-3 and np.all(var > 0)


def test_a_constant_column_changes_nothing():
    X, y = wave()
    meta = gm.MetaGP([gm.fit_module((np.c_[X, np.full(200, 7.0)], y))]).fit()
    assert rmse(meta.predict_y(np.c_[GRID, np.full(25, 7.0)])[0], np.sin(GRID)) < 0.05


@pytest.mark.parametrize("level", [0.0, -3.0, 1e7])
def test_constant_targets_are_predicted(level):
    meta = gm.MetaGP([gm.fit_module((wave()[0], np.full(200, level)))]).fit()
    mean, var = meta.predict_y(GRID)
    np.testing.assert_allclose(mean, level, 1e-6, 1e-6)
    assert np.all((var > 0) & np.isfinite(var))


def test_a_single_class_is_predicted():
    module = gm.fit_module((wave()[0], np.ones(200)), likelihood=gm.likelihoods.Bernoulli())
    assert gm.MetaGP([module]).fit().predict(GRID).y_p_1.min() > 0.9


def test_nan_is_never_predicted_saved_or_exported(tmp_path):
    meta = wave_meta()
    meta.kernel.variance.unconstrained_variable.assign(np.nan)
    for call in (
        lambda: meta.predict_y(GRID),
        lambda: meta.save(tmp_path / "m", allow_disclosure=True),
        lambda: gm.export_saved_model(meta, tmp_path / "m", allow_disclosure=True),
    ):
        with pytest.raises(gm.NumericalError):
            call()
    assert not list(tmp_path.iterdir())


def test_variances_are_not_negative_at_tiny_noise():
    module = gm.fit_module(
        wave(rows=2000, noise=2e-3),
        kernel=gpflow.kernels.RBF(0.5),
        likelihood=gpflow.likelihoods.Gaussian(5e-6),
        hyperparameters="fixed",
    )
    meta = gm.MetaGP([module], inducing_variable=module.Z)
    for predict in module.predict_f, meta.predict_f, meta.posterior().predict_f:
        assert np.min(predict(module.Z)[1]) >= 0


def test_two_million_rows_take_little_memory_beyond_the_result():
    meta, X = wave_meta(), np.linspace(0, 6, 2_000_000)
    tracemalloc.start()
    var = meta.predict_f(X)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The results take 4 X.nbytes, as arrays and as tensors; a whole kernel matrix would take 12.
    assert peak < 4.5 * X.nbytes and np.min(var) >= 0
