"""What `fit_module` makes of open rows, tasks, booleans and likelihoods that hold arrays."""

import gpflow
import numpy as np
import pandas as pd
import pytest
from gpflow import functions, kernels, likelihoods
from support import GRID, assert_same, error_to, labels, line, matern, rows, sd_of

import gpflow_modular as gm
from gpflow_modular.fitting import single
from gpflow_modular.metrics import nlpd


def test_a_large_part_on_few_points_takes_the_smoother_kernel():
    x = np.random.default_rng(0).uniform(0, 12, 8000)
    y = np.sin(2 * np.pi * x) + np.random.default_rng(1).normal(0, 0.2, len(x))
    module = gm.fit_module((x, y), num_inducing=35)
    assert type(module.kernel) is gpflow.kernels.SquaredExponential
    assert gm.metrics.rmse(np.sin(2 * np.pi * x), module.predict_f(x)[0]) < 0.03


def test_open_rows_give_an_exact_gp_that_needs_the_flag_to_be_saved(tmp_path):
    X, y = rows(30)
    X[0], X[1] = 50.0, X[2]
    (module,) = gm.fit_modules([(X, y)], allow_disclosure=True)
    noise = module.likelihood.variance.numpy()
    exact = gpflow.models.GPR((X, y), module.kernel, module.mean_function, noise_variance=noise)
    assert_same(module, exact, np.vstack([GRID, X[:1]]), atol=1e-3)
    assert module.withheld == 0
    with pytest.raises(gm.DisclosureError):
        module.save(tmp_path / "open.gpm")
    module.save(tmp_path / "open.gpm", allow_disclosure=True)


@pytest.mark.parametrize("options", [{"allow_disclosure": True}, {"num_inducing": 10}, {}])
def test_a_few_runs_of_a_simulator_are_interpolated_or_doubted(options):
    X = line(0, 2 * np.pi, 10)
    module, between = gm.fit_module((X, np.sin(X)), **options), line(0.1, 6.2, 50)
    table = module.predict(between)
    assert np.mean(np.abs(table.y_mean - np.sin(between[:, 0])) < 2 * table.y_sd) > 0.9
    assert not options or error_to(np.sin, module, between) < 0.01


def test_open_rows_get_more_points_only_where_they_help():
    def rough(X):
        return np.sin(9 * X[:, :1]) * np.cos(7 * X[:, 1:])

    data, test = (rows(300, 0, 2, f=rough, inputs=2, noise=0.05, seed=seed) for seed in (0, 1))
    guarded, opened = gm.fit_module(data), gm.fit_module(data, allow_disclosure=True)
    assert nlpd(opened, test) < nlpd(guarded, test) - 0.2
    assert len(gm.fit_module(rows(300), allow_disclosure=True).Z) <= 60


def test_the_flag_must_be_a_boolean():
    with pytest.raises(gm.ArgumentError, match="allow_disclosure"):
        gm.fit_module(rows(30), allow_disclosure="no")


@pytest.mark.parametrize("count", [None, 5])
def test_every_task_gets_points_with_whole_indices(count):
    random = np.random.default_rng(0)
    task = random.permutation(np.repeat(range(5), [90, 50, 30, 22, 8]))
    X = np.column_stack([task, random.uniform(0, 6, 200)])
    f = np.sin(X[:, 1]) * (task - 1.5) + task
    kernel = kernels.Matern52(active_dims=[1]) * kernels.Coregion(5, 2, active_dims=[0])
    module = gm.fit_module((X, f + random.normal(0, 0.1, 200)), kernel=kernel, num_inducing=count)
    assert set(module.Z[:, 0]) == {0, 1, 2, 3, 4}
    assert count or (gm.metrics.rmse(module, (X, f)) < 0.1 and not module.disclosure_risks())


@pytest.mark.parametrize(
    "wrap", [np.asarray, list, pd.Series, lambda y: pd.Series(y, dtype="boolean")]
)
def test_booleans_are_classes(wrap):
    X, y = labels(100)
    expected = gm.fit_module((X, y), likelihood=gm.likelihoods.Bernoulli())
    assert_same(gm.fit_module((X, wrap(y[:, 0] > 0))), expected, method="predict_y")


def test_only_booleans_without_a_likelihood_are_classes():
    X, y = labels(100)
    both = gm.fit_module((X, pd.DataFrame({"share": y[:, 0], "sick": y[:, 0] > 0})))
    assert list(both.predict(GRID))[3:] == ["share_upper", "sick_p_0", "sick_p_1"]
    assert "y_mean" in gm.fit_module((X, y > 0), likelihood=likelihoods.Gaussian()).predict(GRID)


@pytest.mark.parametrize("variance", [np.array([0.01, 4.0]), functions.Constant([0.01, 4.0])])
def test_a_noise_level_for_each_output_is_honoured(variance):
    X, y = rows(100)
    options = {"likelihood": likelihoods.Gaussian(variance), "hyperparameters": "fixed"}
    module = gm.fit_module((X, np.hstack([y, y])), **options)
    noise = module.predict_y(GRID)[1] - sd_of(module, GRID) ** 2
    np.testing.assert_allclose(noise, np.tile([0.01, 4.0], (len(GRID), 1)))


class Weighted(likelihoods.StudentT):
    def __init__(self, weights):
        super().__init__()
        self.weights = weights


@pytest.mark.parametrize("make", [likelihoods.Gaussian, Weighted])
def test_a_flat_array_with_a_value_for_each_row_is_refused(make):
    with pytest.raises(gm.UnsupportedModelError, match="each row"):
        gm.fit_module(labels(60), likelihood=make(np.linspace(1, 2, 60)))


def test_gpflows_heteroskedastic_likelihood_learns_the_noise():
    X = line(0, 4, 300)
    y = 100 * np.random.default_rng(0).normal(np.sin(X), 0.1 * np.exp(X / 2))
    module = gm.fit_module((X, y), likelihood=likelihoods.HeteroskedasticTFPConditional())
    np.testing.assert_allclose(module.predict([1.0, 3.0]).y_sd, [16.5, 44.8], rtol=0.25)


def test_fits_and_predictions_of_new_sizes_are_not_traced_again():
    traced = []

    class Counting(likelihoods.Bernoulli):
        def _scalar_log_prob(self, X, F, Y):
            traced.append(F.shape)
            return super()._scalar_log_prob(X, F, Y)

    def use(size):
        gm.fit_module(labels(size), likelihood=Counting()).predict_log_density(labels(size - 39))
        return len(traced)

    assert 0 < use(40) == use(57) == use(90)


def test_batch_size_bounds_the_rows_at_a_time_and_not_the_result(monkeypatch):
    lengths, split = [], single.row_blocks

    def recorded(*arguments):
        blocks = split(*arguments)
        lengths.append([block.points.shape[1] for block in blocks])
        return blocks

    def fit(**options):
        model = gm.ModularSVGP(matern(), gm.likelihoods.Bernoulli(), line(0, 4, 6))
        gpflow.set_trainable(model.inducing_variable, False)
        return model.fit(labels(1300), **options)

    monkeypatch.setattr(single, "row_blocks", recorded)
    whole = fit()
    assert_same(whole, fit(batch_size=600))
    assert lengths == [[1300], [600, 600, 100]]
    assert_same(whole, fit(), atol=0)


def test_open_rows_get_the_smoothness_that_fits_them():
    X = line(0, 4, 40)
    smooth, kinked = gm.fit_modules([(X, np.sin(X)), (X, abs(X - 1.3))], allow_disclosure=True)
    assert (type(smooth.kernel), type(kinked.kernel)) == (kernels.RBF, kernels.Matern52)
