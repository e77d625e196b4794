"""Subclasses and unusual settings are honoured as GPflow honours them, or refused by name."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from gpflow import functions, kernels, likelihoods, models
from scipy import stats
from support import GRID, NOISE, SHARED_Z, assert_same, grid_meta, labels, line, matern, rows, shake

import gpflow_modular as gm
from gpflow_modular.core.kernels import Rescaled, covariance
from gpflow_modular.likelihoods.stock import family_of

DATA = rows(60)
tfd = tfp.distributions


def reloaded(module, tmp_path):
    module.save(tmp_path / "module.gpm", allow_disclosure=True)
    return gm.load(tmp_path / "module.gpm")


class Warped(kernels.Matern32):
    def scale(self, X):
        return None if X is None else super().scale(tf.square(X) / 4)


class Tapered(kernels.RBF):
    def K(self, X, X2=None):
        other = X if X2 is None else X2
        return super().K(X, X2) * tf.tensordot(X, other, [[-1], [-1]])

    def K_diag(self, X):
        return super().K_diag(X) * X[..., 0] ** 2


class Halved(kernels.Sum):
    def __call__(self, X, X2=None, **options):
        return super().__call__(X, X2, **options) / 2


class Nugget(kernels.White):
    pass


class RisingNugget(kernels.White):
    def K(self, X, X2=None):
        return tf.linalg.diag(self.K_diag(X)) if X2 is None else super().K(X, X2)

    def K_diag(self, X):
        return self.variance * X[..., 0]


KERNELS = {
    "own scale": Warped,
    "own K": Tapered,
    "own sum": lambda: Halved([matern(), kernels.Linear()]),
    "changing noise": lambda: (
        matern() + kernels.ChangePoints([kernels.White(0.01), kernels.White(0.5)], [2.0], 5.0)
    ),
    "linear noise": lambda: matern() + kernels.Linear(0.1) * kernels.White(),
    "subclass of White": lambda: matern() + Nugget(0.2),
    "own noise": lambda: matern() + RisingNugget(0.2),
}


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_a_kernel_is_evaluated_as_gpflow_evaluates_it(kernel):
    exact = models.GPR(DATA, kernel(), noise_variance=NOISE)
    assert_same(gm.freeze(exact), exact, method="predict_y")
    sets = tf.constant(np.stack([SHARED_Z, SHARED_Z + 1]))
    np.testing.assert_allclose(covariance(kernel(), sets), [kernel()(Z, Z) for Z in sets], 0, 1e-9)


def test_a_subclass_of_white_is_noise_in_a_merge():
    nugget, white = (
        gm.freeze(models.SGPR(DATA, matern() + own(0.2), SHARED_Z, noise_variance=NOISE))
        for own in (Nugget, kernels.White)
    )
    assert_same(grid_meta([nugget]), grid_meta([white]), method="predict_y")


def test_noise_inside_a_rescaled_kernel_is_no_covariance():
    noisy = Rescaled(kernels.Linear() * kernels.White(), 1.0, 2.0, 3.0)
    assert not np.any(covariance(noisy, tf.constant(SHARED_Z)))


def test_a_new_profile_keeps_its_digits_far_from_the_origin():
    class Cauchy(kernels.IsotropicStationary):
        def K_r2(self, r2):
            return self.variance / (1 + r2)

    far = tf.constant(SHARED_Z + 1e9)
    np.testing.assert_allclose(covariance(Cauchy(), far, far), Cauchy()(SHARED_Z), atol=1e-6)


class Shifted(models.GPR):
    def predict_f(self, Xnew, full_cov=False, full_output_cov=False):
        mean, var = super().predict_f(Xnew)
        return mean + 1e-3, var


class Inflated(models.SGPR):
    def predict_y(self, Xnew, full_cov=False, full_output_cov=False):
        mean, var = super().predict_y(Xnew)
        return mean, 1.001 * var


class Doubled(kernels.SharedIndependent):
    def K_diag(self, X, full_output_cov=True):
        return 2 * super().K_diag(X, full_output_cov)


class Binomial(likelihoods.ScalarLikelihood):
    def __init__(self, trials):
        super().__init__()
        self.trials = trials

    def _scalar_log_prob(self, X, F, Y):
        return tfd.Binomial(self.trials, logits=F).log_prob(Y)

    def _conditional_mean(self, X, F):
        return self.trials * tf.sigmoid(F)

    def _conditional_variance(self, X, F):
        return self.trials * tf.sigmoid(F) * tf.sigmoid(-F)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: gm.freeze(Shifted(DATA, matern())), "Shifted does: in predict_f, the means"),
        (lambda: gm.freeze(Inflated(DATA, matern(), SHARED_Z)), "in predict_y, the variances"),
        (lambda: gm.freeze(models.CGLB(DATA, matern(), SHARED_Z)), "CGLB predicts from all"),
        (
            lambda: gm.freeze(models.SGPR((DATA[0] + 1e8, DATA[1]), matern(), SHARED_Z[:1] + 1e8)),
            "loses its digits",
        ),
        (lambda: gm.fit_module(DATA, kernel=Doubled(matern(), 1)), "Doubled overrides"),
        (
            lambda: gm.fit_module(labels(64), likelihood=Binomial(np.ones((64, 1)))),
            "a value for each of 64 rows",
        ),
    ],
)
def test_what_a_module_would_not_follow_is_refused(call, cause):
    with pytest.raises(gm.UnsupportedModelError, match=cause):
        call()


@pytest.mark.parametrize(
    "lengthscale",
    [
        0.8,
        1,
        [0.8],
        np.array([0.8]),
        tfp.util.TransformedVariable(np.float64(0.8), tfp.bijectors.Exp()),
    ],
)
def test_a_lengthscale_need_not_be_a_parameter(lengthscale, tmp_path):
    kernel = matern()
    kernel.lengthscales = lengthscale
    model = models.SGPR(DATA, kernel, SHARED_Z)
    assert_same(reloaded(gm.freeze(model), tmp_path), model)
    moved = abs(gm.fit_module(DATA, kernel=kernel).kernel.lengthscales - np.asarray(lengthscale))
    assert np.any(moved > 1e-3) == isinstance(lengthscale, tfp.util.TransformedVariable)


def test_a_derived_lengthscale_is_frozen_but_not_trained():
    kernel = matern()
    kernel.lengthscales = tfp.util.DeferredTensor(kernel.variance, lambda variance: variance / 2)
    model = models.SGPR(DATA, kernel, SHARED_Z)
    assert_same(gm.freeze(model), model)
    with pytest.raises(gm.UnsupportedModelError, match="DeferredTensor"):
        gm.fit_module(DATA, kernel=kernel)


def test_a_likelihood_is_traced_once_whatever_the_number_of_rows():
    calls = []

    class Counting(likelihoods.Bernoulli):
        def _scalar_log_prob(self, X, F, Y):
            calls.append(F)
            return super()._scalar_log_prob(X, F, Y)

    def fit(size):
        gm.fit_module(labels(size), likelihood=Counting(), num_inducing=4)
        return len(calls)

    assert 0 < fit(40) == fit(53) == fit(90)


def test_float32_models_are_frozen_and_fitted(tmp_path):
    (X, y), grid = (own.astype("f") for own in labels(80)), GRID.astype("f")
    with gpflow.config.as_context(gpflow.config.Config(float=np.float32)):
        model = models.SVGP(matern() + kernels.Linear(), likelihoods.Bernoulli(), X[:8])
        model.q_mu.assign(X[:8] - 2)
        for own in model, models.GPR((X, y), matern()):
            module = reloaded(gm.freeze(own, (X, y)), tmp_path)
            assert_same(module, own, grid, 1e-3, "predict_y")
            assert module.kernel(GRID).dtype == tf.float64
        narrow = gm.fit_module((X, y), likelihood=gm.likelihoods.Bernoulli(), kernel=matern())
        meta = gm.MetaGP([narrow]).fit()
        assert meta.q_mu.dtype == meta.inducing_variable.Z.dtype == tf.float64
        with pytest.raises(gm.UnsupportedModelError, match="need a default_float of float64"):
            meta.elbo()
        with pytest.raises(gm.UnsupportedModelError, match="StudentT computes in .*default_float"):
            gm.fit_module((X, y), likelihood=likelihoods.StudentT(df=4.5))
    wide = gm.fit_module((X, y), likelihood=gm.likelihoods.Bernoulli(), kernel=matern())
    assert_same(narrow, wide, atol=1e-3)


def shared_svgp(kernel, likelihood, latents):
    points = gpflow.inducing_variables.InducingPoints(SHARED_Z)
    inducing = gpflow.inducing_variables.SharedIndependentInducingVariables(points)
    return shake(models.SVGP(kernel, likelihood, inducing, num_latent_gps=latents))


def test_gpflows_heteroskedastic_likelihood_freezes_and_merges_with_its_own_kind(tmp_path):
    def frozen(*options):
        likelihood = likelihoods.HeteroskedasticTFPConditional(*options)
        model = shared_svgp(kernels.SeparateIndependent([matern(), matern()]), likelihood, 2)
        return model, reloaded(gm.freeze(model, DATA), tmp_path)

    model, module = frozen()
    assert_same(module, model, method="predict_y")
    other = gm.fit_module(rows(60, seed=1), likelihood=likelihoods.HeteroskedasticTFPConditional())
    assert gm.metrics.rmse(gm.MetaGP([module, other]), DATA) < 0.4
    with pytest.raises(gm.IncompatibleModulesError, match="Normal.*Laplace"):
        gm.MetaGP([module, frozen(tfd.Laplace)[1]])


@pytest.mark.parametrize(
    "make",
    [likelihoods.Gaussian, likelihoods.StudentT, lambda level: likelihoods.Poisson(binsize=level)],
)
def test_a_level_for_each_output_is_that_outputs(make):
    X, Y = DATA[0], np.round(np.exp(DATA[1]) * [1, 2])
    model = shared_svgp(kernels.SharedIndependent(matern(), 2), make(np.array([0.5, 3.0])), 2)
    module = gm.freeze(model, (X, Y))
    assert_same(module, model, method="predict_y")
    assert module.elbo == pytest.approx(float(model.elbo((X, Y))))


def test_a_gprs_noise_for_each_row_weighs_its_rows(tmp_path):
    variances = np.where(np.arange(60) % 2, 0.01, 4.0)[:, None]
    model = models.GPR(DATA, matern(), likelihood=likelihoods.Gaussian(variances))
    module = reloaded(gm.freeze(model), tmp_path)
    zero = functions.Zero()
    meta = gm.MetaGP([module], kernel=matern(), mean_function=zero, inducing_variable=DATA[0])
    for own in module, meta:
        assert_same(own, model, atol=5e-3)
    assert module.likelihood.variance.numpy() == pytest.approx(variances.mean())
    assert not module.likelihood.variance.trainable


@pytest.mark.parametrize("shape", [(60,), (60, 1)])
def test_levels_that_fit_no_output_are_refused(shape):
    levels, data = np.linspace(1, 2, 60).reshape(shape), (DATA[0], np.ones((60, 1)))
    model = models.SVGP(matern(), likelihoods.StudentT(levels), SHARED_Z)
    for call in (
        lambda: gm.freeze(model, data),
        lambda: gm.ModularSVGP(matern(), likelihoods.Gaussian(levels), SHARED_Z),
        lambda: gm.fit_module(data, likelihood=[likelihoods.Poisson(binsize=levels)]),
        lambda: gm.fit_module(data, likelihood=likelihoods.Gaussian(levels.reshape(-1, 1))),
    ):
        with pytest.raises(gm.UnsupportedModelError, match="for each row"):
            call()


class FromDistribution(likelihoods.ScalarLikelihood):
    def __init__(self, given):
        super().__init__()
        self.given = given

    def _scalar_log_prob(self, X, F, Y):
        return self.given(F).log_prob(Y)

    def _conditional_mean(self, X, F):
        return self.given(F).mean()

    def _conditional_variance(self, X, F):
        return self.given(F).variance()


class ZeroInflated(likelihoods.Poisson):
    def _scalar_log_prob(self, X, F, Y):
        count = 0.7 * tf.exp(super()._scalar_log_prob(X, F, Y))
        return tf.math.log(count + 0.3 * tf.cast(Y == 0, tf.float64))


THREE = np.float64(3)
DRAWS = {
    "negative binomial": (
        FromDistribution(lambda F: tfd.NegativeBinomial(THREE, logits=F)),
        lambda f, r: r.negative_binomial(3, 1 / (1 + np.exp(f))),
    ),
    "binomial": (Binomial(np.float64(20)), lambda f, r: r.binomial(20, stats.logistic.cdf(f))),
    "zero-inflated": (
        ZeroInflated(),
        lambda f, r: r.poisson(np.exp(f)) * (r.random(f.shape) < 0.7),
    ),
    "log-normal": (
        FromDistribution(lambda F: tfd.LogNormal(F, THREE / 3)),
        lambda f, r: r.lognormal(f, 1),
    ),
    "narrow gamma": (
        FromDistribution(lambda F: tfd.Gamma(20 * THREE, log_rate=-F)),
        lambda f, r: r.gamma(60, np.exp(f)),
    ),
    "fraction": (
        FromDistribution(lambda F: tfd.Beta(10 * tf.sigmoid(F) + 1, 10 * tf.sigmoid(-F) + 1)),
        lambda f, r: r.beta(10 * stats.logistic.cdf(f) + 1, 10 * stats.logistic.cdf(-f) + 1),
    ),
}


@pytest.mark.parametrize("likelihood, draw", DRAWS.values(), ids=DRAWS)
def test_the_interval_of_an_own_likelihood_is_that_of_its_draws(likelihood, draw):
    random, mean = np.random.default_rng(0), line(-2, 5, 4)
    var = np.full_like(mean, 0.04)
    y = draw(random.normal(mean, 0.2, (4, 200_000)), random)
    found = (
        family_of(likelihood)
        .quantiles(mean, (mean, var), (y.mean(1), y.var(1)), np.array([0.025, 0.975]))
        .T
    )
    expected = np.quantile(y, [0.025, 0.975], 1, method="inverted_cdf")
    np.testing.assert_allclose(found, expected, rtol=0.04)


def test_an_own_count_likelihood_predicts_counts():
    likelihood, draw = DRAWS["negative binomial"]
    X = rows(300)[0]
    y = draw(np.sin(2 * X), np.random.default_rng(0))
    table = gm.fit_module((X, y), likelihood=likelihood).predict(X)
    assert table.y_lower.min() == 0 and (table.y_upper % 1 == 0).all()
    assert 0.95 < np.mean((table.y_lower <= y[:, 0]) & (y[:, 0] <= table.y_upper)) < 0.995


def test_a_subclass_merges_with_its_base_only_if_it_keeps_the_link():
    class Rising(likelihoods.Gaussian):
        def _variance(self, X):
            return self.variance * (1 + X[..., :1])

    class Doubling(likelihoods.StudentT):
        def _scalar_log_prob(self, X, F, Y):
            return super()._scalar_log_prob(X, 2 * F, Y)

        def _conditional_mean(self, X, F):
            return 2 * F

    plain, rising, doubling = (
        gm.freeze(models.SVGP(matern(), own(), SHARED_Z), DATA)
        for own in (likelihoods.Gaussian, Rising, Doubling)
    )
    assert len(gm.MetaGP([plain, rising]).modules) == 2
    with pytest.raises(gm.IncompatibleModulesError, match="Doubling"):
        gm.MetaGP([plain, doubling])


def test_a_name_stands_for_one_definition(tmp_path):
    def defined(power):
        class Decay(kernels.IsotropicStationary):
            def K_r2(self, r2):
                return self.variance / (1 + r2) ** power

        return Decay

    class Decay(kernels.IsotropicStationary):
        def K_r2(self, r2):
            return self.variance * tf.exp(-r2)

    module = gm.freeze(models.SGPR(DATA, gm.register(defined(1))(), SHARED_Z))
    module.save(tmp_path / "old.gpm", allow_disclosure=True)
    for other in defined(2), Decay:
        with pytest.raises(gm.ArgumentError, match="Another Decay"):
            gm.register(other)
    again = gm.register(defined(1))
    assert type(gm.load(tmp_path / "old.gpm").kernel) is again
    assert_same(gm.load(tmp_path / "old.gpm"), module)
