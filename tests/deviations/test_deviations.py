"""Deviations: the maths against a dense GP, and that they are part of the model everywhere."""

import copy
import pickle
from functools import cache

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gpflow.posteriors import PrecomputeCacheType
from numpy.linalg import inv, slogdet
from reference import JITTER, PROFILES, gram
from scipy.linalg import block_diag
from scipy.special import expit
from support import assert_same, line, rows

import gpflow_modular as gm
from gpflow_modular.core.prior import Prior
from gpflow_modular.deviations.bound import SPREAD, panels_of, solve_deviating
from gpflow_modular.metrics import nlpd

pytestmark = pytest.mark.filterwarnings("ignore::gpflow_modular.WithheldRowsWarning")

X = np.random.default_rng(5).uniform(-0.5, 4.5, (12, 2))


def site(k, size=150, seed=0):
    """Rows of one surface, plus this site's own offset and ripple. The sites partly overlap."""
    inputs = np.random.default_rng([k, seed]).uniform([0.6 * k, 0], [0.6 * k + 1.6, 4], (size, 2))
    f = np.sin(inputs[:, 0]) + 0.3 * inputs[:, 1] + np.cos(3.0 * k) + 0.4 * np.sin(inputs[:, 1] + k)
    return inputs, f + (0.1 + 0.03 * k) * np.random.default_rng([seed, k, 1]).normal(size=size)


@cache
def modules():
    return gm.fit_modules({f"site {k}": site(k, 120 + 25 * k) for k in range(5)})


@cache
def _fitted(kind):
    if kind == "one output":
        return gm.MetaGP(modules(), num_inducing=10).fit()
    coin = np.random.default_rng(0).random(200)
    parts = {f"class {k}": site(k, 200, seed=1) for k in range(0, 5, 2)}
    classes = {name: (inputs, coin < expit(2 * f - 1)) for name, (inputs, f) in parts.items()}
    levels = gm.fit_modules({f"site {k}": site(k, 80) for k in range(3)}, output="level")
    return gm.MetaGP([*levels, *gm.fit_modules(classes, output="class")], num_inducing=8).fit()


def fitted(kind="one output"):
    meta = copy.deepcopy(_fitted(kind))
    assert "deviations=True" in repr(meta)
    return meta


@pytest.fixture(params=["one output", "two outputs"])
def meta(request):
    return fitted(request.param)


class Dense:
    """An exact GP on the stacked pseudo-observations, with explicit inverses.

    Sites share the part of the kernel that `Z*` spans. Each has the rest, and a deviation, alone.
    """

    def __init__(self, meta):
        self.meta, (self.deviations,) = meta, meta.snapshot().deviations
        self.Z, self.level = meta.inducing_variable.Z.numpy(), meta.mean_function.c.numpy()
        jitter = JITTER * meta.kernel.variance.numpy() * np.eye(len(self.Z))
        self.inverse = inv(gram(meta.kernel, self.Z, self.Z) + jitter)
        self.sites = [own.weighed for own in self.deviations.witnesses]
        self.points = np.concatenate([own.Z for own in self.sites])
        self.R = block_diag(*(own.R for own in self.sites))
        own = block_diag(*(self.own(k, s.Z, s.Z) for k, s in enumerate(self.sites)))
        self.C = np.eye(len(self.R)) + self.R @ (self.Q(self.points, self.points) + own) @ self.R.T
        self.y = np.concatenate([own.y for own in self.sites]) - self.level * self.R.sum(1)

    def Q(self, A, B):
        return gram(self.meta.kernel, A, self.Z) @ self.inverse @ gram(self.meta.kernel, self.Z, B)

    def own(self, k, A, B):
        kernel, (offset, smooth, rough, stretch) = modules()[k].kernel, self.deviations.spread
        ratio = {"SquaredExponential": 6, "Matern52": 6 / 1.6}[type(kernel).__name__]
        steps = (A[:, None] - B) / (ratio * kernel.lengthscales.numpy() * stretch)
        scale = self.deviations.witnesses[k].level.scale
        like = kernel.variance.numpy() * PROFILES["Matern12"](np.linalg.norm(steps, axis=-1))
        left = gram(self.meta.kernel, A, B) - self.Q(A, B)
        return left + offset + scale * (smooth * gram(kernel, A, B) + rough * like)

    def log_marginal(self):
        return -0.5 * (self.y @ inv(self.C) @ self.y + slogdet(self.C)[1])

    def given(self, between, prior):
        gain = between @ self.R.T @ inv(self.C)
        return self.level + gain @ self.y, prior - gain @ self.R @ between.T

    def at_site(self, k, X):
        """Among its rows, what is local to a site is interpolated as its module does it."""
        Z, kernel, offset = self.sites[k].Z, modules()[k].kernel, self.deviations.spread.offset
        variance, witness = kernel.variance.numpy(), self.deviations.witnesses[k]
        w = gram(kernel, X, Z) @ inv(gram(kernel, Z, Z) + 1e-6 * variance * np.eye(len(Z)))
        error, clarity = (
            gram(kernel, X, X) - w @ gram(kernel, Z, X),
            variance / witness.scatter.noise,
        )
        share = 1 / (1 + 4 / clarity**2) / (1 + (np.diag(error) / 4 / witness.scatter.missed) ** 2)
        blend, both = np.hstack([share[:, None] * w, np.diag(1 - share)]), np.vstack([Z, X])
        local, root = self.own(k, both, both) - offset, np.sqrt(1 - (1 - share) ** 2)
        prior = blend @ local @ blend.T + offset + np.outer(root, root) * error
        between = [np.zeros((len(X), len(own.Z))) for own in self.sites]
        between[k] = blend @ local[:, : len(Z)] + offset
        prior += self.Q(X, X) + witness.blur * np.eye(len(X))
        return self.given(self.Q(X, self.points) + np.hstack(between), prior)


def test_the_bound_is_the_dense_marginal_likelihood():
    meta = fitted()
    expected = Dense(meta).log_marginal() + meta._plan.evidence.constant()
    assert float(meta.elbo()) == pytest.approx(expected, abs=1e-2)
    assert meta.freeze().elbo == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("k", [0, 3])
def test_a_site_predicts_as_the_dense_gp(k):
    meta = fitted()
    (mean, covariance), own = Dense(meta).at_site(k, X), meta.for_site(f"site {k}")
    np.testing.assert_allclose(
        np.hstack(own.predict_f(X)).T, [mean, np.diag(covariance)], atol=1e-5
    )
    np.testing.assert_allclose(own.predict_f(X, full_cov=True)[1][0], covariance, atol=1e-5)
    noise = own.predict_y(X)[1] - own.predict_f(X)[1]
    np.testing.assert_allclose(np.sqrt(noise), 0.1 + 0.03 * k, rtol=0.25)


def test_a_new_site_has_the_shared_function_and_the_prior_of_a_deviation():
    meta = fitted()
    dense = Dense(meta)
    mean, covariance = dense.given(dense.Q(X, dense.points), gram(meta.kernel, X, X))
    offset, smooth, rough, _ = dense.deviations.spread
    each = np.array([(own.kernel.variance.numpy(), own.num_data) for own in modules()]).T
    prior = offset + (smooth + rough) * np.average(each[0], weights=each[1])
    found = np.hstack(meta.for_new_site().predict_f(X)).T
    np.testing.assert_allclose(found, [mean, np.diag(covariance) + prior], atol=1e-5)


def test_with_no_site_named_it_is_a_mixture_of_the_sites_near():
    meta, edge = fitted(), np.column_stack([[0.1, 3.9], [2.0, 2.0]])
    each = np.array([np.hstack(meta.for_site(own.name).predict_f(edge)) for own in modules()])
    np.testing.assert_allclose(np.hstack(meta.predict_f(edge)), each[[0, 4], [0, 1]], atol=1e-9)
    shared = np.array([[0.9, 2.0]])  # only the first two sites have rows there
    (first, own), (second, other) = (
        np.ravel(meta.for_site(name).predict_f(shared)) for name in ("site 0", "site 1")
    )
    mean, variance = np.ravel(meta.predict_f(shared))
    share = (mean - second) / (first - second)
    between = share * (1 - share) * (first - second) ** 2
    assert 0.1 < share < 0.9
    assert variance == pytest.approx(share * own + (1 - share) * other + between, rel=0.05)


def test_the_gradient_matches_differences(meta):
    snapshot, random = meta.snapshot(), np.random.default_rng(0)
    spreads, gp = np.array([own.vector for own in snapshot.deviations]), snapshot.gp
    panels = panels_of(snapshot.deviations, 8)
    found = solve_deviating(Prior.of(gp, 1e-6), panels, spreads, gradient=True).gradients
    assert len(found) >= 5
    for key, gradient in found.items():
        start = spreads if key == SPREAD else gp.values[key]
        step = 1e-5 * random.normal(size=start.shape) * (np.abs(start) + (key != SPREAD) * 1e-2)

        def value(moved, key=key):
            own = gp if key == SPREAD else gp.with_values({key: moved})
            return solve_deviating(
                Prior.of(own, 1e-6), panels, moved if key == SPREAD else spreads
            ).value

        expected = (value(start + step) - value(start - step)) / 2
        assert np.sum(gradient * step) == pytest.approx(expected, rel=1e-2, abs=1e-8)


def test_tensorflow_agrees_with_numpy(meta):
    expected, compiled = meta.predict_y(X), tf.function(meta.predict_y)
    np.testing.assert_allclose(compiled(X), expected, atol=1e-9)
    for mode in PrecomputeCacheType.TENSOR, PrecomputeCacheType.VARIABLE:
        assert_same(meta.posterior(mode), meta, X, 1e-9)
    np.testing.assert_allclose(
        meta.likelihood.predict_mean_and_var(X, *meta.predict_f(X)), expected, atol=1e-9
    )
    meta.q_mu.assign(meta.q_mu + 1)
    assert not np.allclose(meta.predict_y(X)[0], expected[0])
    np.testing.assert_allclose(compiled(X), meta.predict_y(X), atol=1e-9)


def test_covariances_are_positive_and_hold_the_marginals(meta):
    joint = meta.predict_f(X, full_cov=True, full_output_cov=True)[1].numpy()
    for axes, flags in ("nini->ni", ()), ("nimi->inm", (True,)), ("ninj->nij", (False, True)):
        np.testing.assert_allclose(np.einsum(axes, joint), meta.predict_f(X, *flags)[1], atol=1e-9)
    assert np.linalg.eigvalsh(joint.reshape(len(X) * joint.shape[1], -1)).min() > 0
    tf.random.set_seed(0)
    scores = meta.freeze().predict_f_samples(X, 2000) - meta.predict_f(X)[0]
    np.testing.assert_allclose(np.std(scores, 0), np.sqrt(meta.predict_f(X)[1]), rtol=0.1)


def test_leading_batch_axes():
    meta, sets = fitted(), X.reshape(2, 6, 2)
    for full_cov in False, True:
        each = [meta.predict_f(own, full_cov)[1] for own in sets]
        np.testing.assert_allclose(meta.predict_f(sets, full_cov)[1], each, atol=1e-9)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_by_the_inputs(compiled):
    meta = fitted()

    def total(X):
        return tf.reduce_sum(tf.concat(meta.predict_y(X), 1), 1)

    def slope(X):
        with tf.GradientTape() as tape:
            tape.watch(X)
            value = total(X)
        return tf.convert_to_tensor(tape.gradient(value, X))

    found = (tf.function(slope) if compiled else slope)(tf.constant(X))
    differences = [(total(X + step) - total(X - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(found, np.transpose(differences), atol=1e-4)


def test_the_loss_is_least_at_the_fitted_q_and_scores_rows_as_they_are_predicted(meta):
    q = [*meta.q_mu.trainable_variables, *meta.q_sqrt.trainable_variables]
    with tf.GradientTape() as tape:
        loss = meta.training_loss()
    assert max(np.abs(own).max() for own in tape.gradient(loss, q)) < 1e-5
    Y = np.ones((len(X), len(meta.outputs)))
    own = np.sum(meta.likelihood.variational_expectations(X, *meta.predict_f(X), Y))
    assert float(meta.training_loss((X, Y))) == pytest.approx(float(loss) - own)


def test_files_and_pickles_keep_them(meta, tmp_path):
    frozen = meta.freeze()
    for own in meta, frozen:
        own.save(tmp_path / "own.gpm")
        for twin in gm.load(tmp_path / "own.gpm"), pickle.loads(pickle.dumps(own)):
            assert_same(twin, meta, X, 1e-9, "predict_y")
    meta.save(tmp_path / "meta.gpm")
    loaded = gm.load(tmp_path / "meta.gpm")
    for twin in loaded, pickle.loads(pickle.dumps(meta)):
        assert_same(twin.for_site("site 1"), meta.for_site("site 1"), X, 1e-9, "predict_y")
        assert float(twin.elbo()) == pytest.approx(float(meta.elbo()))


def test_a_checkpoint_restores_them_into_a_new_meta_gp(tmp_path):
    meta, fresh = fitted(), gm.MetaGP(modules(), num_inducing=10)
    path = tf.train.Checkpoint(model=meta).save(str(tmp_path / "meta"))
    tf.train.Checkpoint(model=fresh).restore(path).assert_consumed()
    assert_same(fresh, meta, X, 1e-10, "predict_y")


@pytest.mark.parametrize("name", [None, "site 2"])
def test_a_saved_model_keeps_them(name, tmp_path):
    model = fitted().for_site(name) if name else fitted()
    gm.export_saved_model(model, tmp_path / "1")
    serve = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"]
    many = np.random.default_rng(0).uniform(-1, 5, (9000, 2))
    for inputs in X[:0], X[:1], many:
        found = serve(X=tf.constant(inputs))
        expected = model.predict_y(inputs)
        np.testing.assert_allclose([found["mean"], found["variance"]], expected, atol=1e-8)


def test_gpflows_own_saved_model_and_freeze(tmp_path):
    meta = fitted()
    assert_same(gpflow.utilities.freeze(meta), meta, X, 1e-9, "predict_y")
    meta.serve = tf.function(meta.predict_f, input_signature=[tf.TensorSpec([None, 2], tf.float64)])
    tf.saved_model.save(meta, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(X), meta.predict_f(X), atol=1e-9)


def test_a_function_compiled_before_a_fit_never_goes_stale():
    meta = gm.MetaGP(modules(), num_inducing=10)
    compiled, loss = tf.function(meta.predict_y), meta.training_loss_closure()
    compiled(X), loss()
    meta.fit()
    with pytest.raises(tf.errors.InvalidArgumentError, match="make it again"):
        compiled(X)
    assert float(loss()) == pytest.approx(float(meta.training_loss()))


def test_they_are_dropped_where_they_gain_nothing_and_never_learned_if_refused():
    alike = gm.fit_modules([rows(200, seed=k) for k in range(6)])
    meta = gm.MetaGP(alike).fit()
    for own in meta, gm.MetaGP(modules(), num_inducing=10, deviations=False).fit():
        assert "deviations=False" in repr(own)
    Z, mean = meta.inducing_variable, meta.mean_function
    stock = gpflow.models.SVGP(meta.kernel, meta.likelihood, Z, mean_function=mean)
    stock.q_mu, stock.q_sqrt = meta.q_mu, meta.q_sqrt
    assert_same(stock, meta, atol=5e-3, method="predict_y")
    assert_same(meta.for_site(alike[0].name), meta, atol=1e-12)
    with pytest.raises(gm.ArgumentError, match="deviations"):
        gm.MetaGP(alike, deviations="no")


def test_an_unknown_site_is_refused_with_the_known_ones():
    with pytest.raises(gm.ArgumentError, match="'site 9'.*'site 0', 'site 1'"):
        fitted().for_site("site 9")


def test_add_remove_freeze_refreeze_and_new_rows_keep_the_detail(tmp_path):
    meta, new, test = fitted(), site(5), site(5, 400, seed=3)
    module = gm.fit_module(new, name="site 5")
    whole = gm.MetaGP([*modules(), module], num_inducing=10).fit()
    best = nlpd(whole.for_site("site 5"), test)
    assert nlpd(meta.for_new_site(), test) > best + 0.5
    again = whole.remove("site 5").add(gm.refreeze(module, whole, new))
    sealed = gm.MetaGP([whole.freeze()], num_inducing=10).fit()
    for own in meta.add(module), again, sealed:
        assert nlpd(own.for_site("site 5"), test) < best + 0.03
    assert_same(meta.add(module).remove("site 5"), meta, X, 1e-9, "predict_y")
    assert nlpd(meta.freeze(new), test) < nlpd(whole, test) + 0.03
    meta.fit(new).save(tmp_path / "meta.gpm")
    assert nlpd(meta, test) == pytest.approx(nlpd(whole, test), abs=0.02)
    assert gm.load(tmp_path / "meta.gpm").fit(new).freeze().num_data == whole.freeze().num_data


def terrain(size, seed):
    """A rough map, with more detail than any one sparse GP holds."""
    waves = np.random.default_rng(0).normal(size=(2, 300)) * np.geomspace(0.3, 12, 300)
    inputs = np.random.default_rng(seed).uniform(0, 10, (size, 2))
    height = np.cos(inputs @ waves + np.arange(300)) @ np.geomspace(0.3, 0.02, 300)
    table = pd.DataFrame(inputs, columns=["east", "north"])
    return table, pd.Series(height + np.random.default_rng([seed, 1]).normal(0, 0.05, size))


def test_a_map_by_regions_beats_the_committees_continuously_flat_or_as_a_pyramid():
    regions, test = gm.fit_modules(gm.partition(terrain(6000, 1), rows=250)), terrain(1500, 2)
    meta = gm.MetaGP(regions).fit()
    committees = [gm.ensemble_predict(regions, test[0], own) for own in ("gpoe", "rbcm")]
    assert nlpd(meta, test) < min(nlpd(test[1], *own) for own in committees) + 0.01
    _, _, lower, upper = meta.predict(test[0]).to_numpy().T
    assert 0.92 < np.mean((lower < test[1]) & (test[1] < upper)) < 0.98
    top = gm.merge(regions, fan_in=5)
    assert len(top.modules) == 5 and nlpd(top, test) < nlpd(meta, test) + 0.02
    assert len(top.report()) == 5

    def steepest(count):
        across = np.hstack([line(0, 10, count), np.full((count, 1), 3.3)])
        return np.abs(np.diff(meta.predict(across).y_sd)).max()

    assert steepest(16_000) < 0.35 * steepest(4000)  # a seam would stay as the grid gets finer


def test_the_result_has_no_units_and_no_order():
    def merged(x_unit, y_unit, order):
        parts = {str(k): site(k) for k in order}
        parts = {k: (x_unit * (X + 1000), y_unit * (y + 50)) for k, (X, y) in parts.items()}
        mean, var = gm.MetaGP(gm.fit_modules(parts)).fit().predict_y(x_unit * (X + 1000))
        return mean / y_unit, np.sqrt(var) / y_unit

    np.testing.assert_allclose(
        merged([1e5, 1e-3], 1e-6, [2, 0, 1]), merged(1, 1, range(3)), atol=0.02
    )


def test_a_faulty_site_stands_out_from_the_ordinary_spread():
    offsets = np.random.default_rng(0).normal(0, 0.2, 14)

    def report(fault):
        parts = {str(k): rows(100, seed=k) for k in range(14)}
        parts = {k: (X, y + offset) for (k, (X, y)), offset in zip(parts.items(), offsets)}
        parts["3"] = parts["3"][0], fault(parts["3"][1])
        return gm.MetaGP(gm.fit_modules(parts)).fit().report()

    clean = report(lambda y: y)
    assert not clean.flagged.any()
    np.testing.assert_allclose(clean.offset, offsets - offsets.mean(), atol=0.1)
    for fault in np.negative, lambda y: 1000 * y, lambda y: y / 1000, lambda y: y + 2:
        assert list((own := report(fault)).index[own.flagged]) == ["3"]


def test_partition_gives_compact_parts_that_hold_every_row_once():
    table, y = terrain(1030, 0)
    table.index = y.index = np.arange(1030)[::-1]
    parts = gm.partition((table, y.rename("height")), rows=100)
    assert len(parts) == 11 and {len(own) for own, _ in parts.values()} <= {93, 94}
    pd.testing.assert_frame_equal(
        pd.concat(own for own, _ in parts.values()).loc[table.index], table
    )
    assert all(b.equals(y[a.index]) and b.name == "height" for a, b in parts.values())
    assert sum(np.ptp(own.to_numpy(), axis=0).prod() for own, _ in parts.values()) < 100
    arrays = gm.partition((table.to_numpy() * [1e6, 1], y.to_numpy()), rows=100)
    assert all(np.array_equal(arrays[name][1], own) for name, (_, own) in parts.items())
    for bad, options in ((table, y[1:].to_numpy()), {}), (table, {}), ((table, y), {"rows": 0}):
        with pytest.raises(gm.ModularError):
            gm.partition(bad, **options)
