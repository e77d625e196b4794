"""What GPflow's users do with an `SVGP`, done with our models."""

import copy
import pickle

import gpflow
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from deploy_cases import GRID, assert_same, table, team_meta, wave, wave_meta, wave_svgp
from gpflow.posteriors import PrecomputeCacheType

import gpflow_modular as gm

MODELS = {
    "meta": wave_meta,
    "svgp": wave_svgp,
    "unwhitened": lambda: wave_svgp(whiten=False),
    "teams": team_meta,
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


def inputs(model):
    return table(9, 6)[0].to_numpy() if model.columns else GRID[::4]


def stock(model):
    """GPflow's own model on the same parameters. Its jitter differs, so it agrees to about 1e-4."""
    twin = gpflow.models.SVGP(
        model.kernel,
        model.likelihood,
        model.inducing_variable,
        mean_function=model.mean_function,
        num_latent_gps=model.num_latent_gps,
        whiten=model.whiten,
    )
    twin.q_mu, twin.q_sqrt = model.q_mu, model.q_sqrt
    return twin


@pytest.mark.parametrize("full_cov", [False, True])
@pytest.mark.parametrize("full_output_cov", [False, True])
def test_covariances_in_every_cache_mode(model, full_cov, full_output_cov):
    X, options = inputs(model), {"full_cov": full_cov, "full_output_cov": full_output_cov}
    own = model.predict_f(X, **options)
    for mode in PrecomputeCacheType:
        posterior = model.posterior(mode)
        assert_same(posterior.fused_predict_f(X, **options), own)
        if mode is not PrecomputeCacheType.NOCACHE:
            assert_same(posterior.predict_f(X, **options), own)
    assert_same(model.freeze(**frozen_with(model)).predict_f(X, **options), own)
    if not model.columns:
        assert_same(own, stock(model).predict_f(X, **options), 1e-3)


def frozen_with(model):
    return {} if isinstance(model, gm.MetaGP) else {"data": wave()}


def test_the_joint_covariance_holds_the_other_three():
    model = team_meta()
    X = inputs(model)
    joint = model.predict_f(X, full_cov=True, full_output_cov=True)[1].numpy()
    assert_same(
        [np.einsum(axes, joint) for axes in ("nini->ni", "nimi->inm", "ninj->nij")],
        [model.predict_f(X, *flags)[1] for flags in ((), (True, False), (False, True))],
    )


@pytest.mark.parametrize("full_cov", [False, True])
def test_leading_batch_axes(model, full_cov):
    X = np.stack([inputs(model), inputs(model) + 0.1])
    each = [model.predict_f(own, full_cov) for own in X]
    assert_same(model.predict_f(X, full_cov), map(np.stack, zip(*each)))


def test_a_variable_cache_follows_an_update():
    model = wave_meta()
    posterior = model.posterior(PrecomputeCacheType.VARIABLE)
    compiled = tf.function(posterior.predict_f)
    compiled(GRID)
    model.q_mu.assign(model.q_mu + 1)
    model.kernel.lengthscales.assign(model.kernel.lengthscales * 2)
    posterior.update_cache()
    assert_same(compiled(GRID), model.predict_f(GRID))


@pytest.mark.parametrize("flags", [(False, False), (True, False), (False, True)])
def test_samples_have_the_predicted_moments(model, flags):
    tf.random.set_seed(0)
    samples = model.predict_f_samples(inputs(model), 2000, *flags).numpy()
    mean, var = model.predict_f(inputs(model))
    scores = (samples - mean) / np.sqrt(var)
    assert np.abs(np.mean(scores, 0)).max() < 0.1 and np.abs(np.std(scores, 0) - 1).max() < 0.1


def test_samples_have_no_units():
    X, y = wave()
    meta = gm.MetaGP([gm.fit_module((X, 1e-6 * y))])
    tf.random.set_seed(0)
    spread = np.std(meta.predict_f_samples(GRID, 2000), 0)
    np.testing.assert_allclose(spread, np.sqrt(meta.predict_f(GRID)[1]), rtol=0.1)


def test_log_density_is_the_likelihoods(model):
    X = inputs(model)
    Y = np.ones((len(X), len(model.outputs)))
    expected = model.likelihood.predict_log_density(X, *model.predict_f(X), Y)
    assert_same([model.predict_log_density((X, Y))], [expected])
    assert_same([tf.function(model.predict_log_density)((X, Y))], [expected])


CHANGES = {
    "assign": lambda m: m.kernel.lengthscales.assign(m.kernel.lengthscales * 2),
    "assign variable": lambda m: m.q_mu.unconstrained_variable.assign_add(tf.ones_like(m.q_mu)),
    "assign root": lambda m: m.q_sqrt.assign(m.q_sqrt * 30),
    "assign Z": lambda m: m.inducing_variable.Z.assign(m.inducing_variable.Z + 0.3),
    "new kernel": lambda m: setattr(m, "kernel", gpflow.kernels.Matern12()),
    "new parameter": lambda m: setattr(m.kernel, "variance", gpflow.Parameter(9.0)),
    "new mean": lambda m: setattr(m, "mean_function", gpflow.functions.Linear()),
    "new likelihood": lambda m: setattr(m, "likelihood", gpflow.likelihoods.Gaussian(2.0)),
    "new Z": lambda m: setattr(
        m, "inducing_variable", gpflow.inducing_variables.InducingPoints(GRID[:24:2])
    ),
    "multiple_assign": lambda m: gpflow.utilities.multiple_assign(m, {".kernel.variance": 9.0}),
    "optimiser": lambda m: gpflow.optimizers.NaturalGradient(1.0).minimize(
        m.training_loss_closure((GRID, 5 + GRID), compile=False), [(m.q_mu, m.q_sqrt)]
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_prediction_is_stale(change):
    model = wave_meta()
    before = np.hstack(model.predict_y(GRID))
    CHANGES[change](model)
    assert np.abs(np.hstack(model.predict_y(GRID)) - before).max() > 0.02
    assert_same(model.predict_y(GRID), stock(model).predict_y(GRID), 5e-3)


def test_a_compiled_prediction_follows_assignments_and_fits():
    # With both given, `fit` keeps the variables. It may replace a default kernel or `Z*`.
    model = gm.MetaGP(wave_meta().modules, kernel=gpflow.kernels.RBF(), inducing_variable=GRID[::2])
    compiled = tf.function(model.predict_y)
    compiled(GRID)
    CHANGES["assign"](model)
    assert_same(compiled(GRID), model.predict_y(GRID))
    model.fit(wave(7))
    assert_same(compiled(GRID), model.predict_y(GRID))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_by_the_inputs(compiled, frozen):
    model = team_meta().freeze() if frozen else team_meta()

    def total(X):
        return sum(tf.reduce_sum(part, 1) for part in model.predict_f(X))

    def slope(X):
        with tf.GradientTape() as tape:
            tape.watch(X)
            value = total(X)
        return tape.gradient(value, X)

    X = inputs(model)
    found = (tf.function(slope) if compiled else slope)(tf.constant(X))
    differences = [(total(X + step) - total(X - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    assert_same([found], [np.transpose(differences)], 1e-5)


@pytest.mark.parametrize("rows", [5, 100_000])
def test_gradients_by_the_parameters(rows):
    model, X = wave_svgp(), tf.constant(np.linspace(0, 6, rows)[:, None])

    def slopes(predict):
        with tf.GradientTape() as tape:
            tape.watch(X)
            value = tf.reduce_mean(predict(X))
        return tape.gradient(
            value, [X, *model.kernel.variables, *model.q_mu.variables, *model.q_sqrt.variables]
        )

    expected = slopes(stock(model).predict_f)
    unknown = [tf.TensorSpec([None, 1], tf.float64)]
    assert_same(slopes(model.predict_f), expected, 1e-3)
    assert_same(slopes(tf.function(model.predict_f, input_signature=unknown)), expected, 1e-3)


def test_many_rows_have_the_derivatives_of_few_where_q_is_the_prior():
    model = gm.ModularSVGP(gpflow.kernels.Matern52(), gpflow.likelihoods.Gaussian(), GRID[::2])
    root, X = model.q_sqrt.unconstrained_variable, np.tile(GRID, (4000, 1))

    def derivatives(X):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                value = tf.reduce_mean(model.predict_f(X)[1])
            slope = inner.gradient(value, root)
        return value, slope, outer.gradient(slope, root)

    assert_same(derivatives(X), derivatives(GRID), 1e-3)


def test_many_rows_are_compiled_to_the_same_answers(model):
    X = np.random.default_rng(0).uniform(0, 3, (100_001, inputs(model).shape[1]))
    assert_same(tf.function(model.predict_f)(X), model.predict_f(X))


def test_the_summary_does_not_grow_with_the_modules(capsys):
    modules = gm.fit_modules(
        [wave(k, 20) for k in range(5000)],
        kernel=gpflow.kernels.RBF(),
        hyperparameters="fixed",
        num_inducing=3,
    )
    meta = gm.MetaGP(modules, num_inducing=10)
    capsys.readouterr()
    gpflow.utilities.print_summary(meta, "simple")
    lines = capsys.readouterr().out.splitlines()
    assert any("q_mu" in line for line in lines) and len(lines) < 15
    assert len(repr(meta)) < 200 and len(meta._repr_html_()) < 1000


def test_fit_obeys_set_trainable_and_priors():
    model = wave_meta()
    variance = model.kernel.variance.numpy()
    gpflow.set_trainable(model.kernel.variance, False)
    model.kernel.lengthscales.prior = tfp.distributions.LogNormal(np.log(0.7), np.float64(1e-3))
    model.fit()
    assert model.kernel.variance.numpy() == variance
    assert model.kernel.lengthscales.numpy() == pytest.approx(0.7, rel=0.01)
    assert_same([model.training_loss()], [-model.elbo() - model.log_prior_density()])


def test_a_monitor_watches_an_optimiser():
    model, losses = wave_meta(), []
    model.q_mu.assign(model.q_mu * 0)
    task = gpflow.monitor.ExecuteCallback(lambda: losses.append(model.training_loss()))
    gpflow.optimizers.Scipy().minimize(
        model.training_loss,
        model.trainable_variables,
        step_callback=gpflow.monitor.Monitor(gpflow.monitor.MonitorTaskGroup(task)),
        options={"maxiter": 3},
    )
    assert len(losses) == 3 and losses[2] < losses[0]


def test_a_checkpoint_restores_the_predictions(model, tmp_path):
    X = inputs(model)
    before, checkpoint = model.predict_y(X), tf.train.Checkpoint(model=model)
    path = checkpoint.save(tmp_path / "checkpoint")
    for variable in model.variables:
        variable.assign(variable * 1.1)
    assert not np.allclose(model.predict_y(X), before)
    checkpoint.restore(path).assert_consumed()
    assert_same(model.predict_y(X), before, 0)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, gpflow.utilities.deepcopy, lambda m: pickle.loads(pickle.dumps(m))],
)
def test_a_copy_is_equal_and_independent(model, duplicate):
    X = inputs(model)
    before, twin = model.predict_y(X), duplicate(model)
    assert_same(twin.predict_y(X), before, 0)
    twin.q_mu.assign(twin.q_mu + 1)
    assert not np.allclose(twin.predict_y(X), before)
    assert_same(model.predict_y(X), before, 0)


def test_gpflows_freeze_leaves_constants_that_predict_alike(model):
    frozen, X = gpflow.utilities.freeze(model), inputs(model)
    assert not frozen.variables
    assert_same(frozen.predict_y(X), model.predict_y(X))
    assert_same(tf.function(frozen.predict_f)(X), model.predict_f(X))


def test_gpflows_saved_model_recipe(model, tmp_path):
    X = inputs(model)
    expected = model.predict_y(X)
    model.compiled_predict_y = tf.function(
        lambda X: model.predict_y(X),
        input_signature=[tf.TensorSpec([None, X.shape[1]], tf.float64)],
    )
    tf.saved_model.save(model, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_same(loaded.compiled_predict_y(X), expected)
    assert_same(model.predict_y(X), expected, 0)
