"""Plant rows, write every kind of default file, and try to read the rows back."""

import gpflow
import numpy as np
import pytest
import tensorflow as tf
from gpflow import functions, kernels, likelihoods
from support import line, rows

import gpflow_modular as gm
from gpflow_modular.privacy.risks import RiskKind

pytestmark = pytest.mark.filterwarnings("ignore::gpflow_modular.WithheldRowsWarning")


def kinds(model):
    return {risk.kind for risk in model.disclosure_risks()}


def people(count, seed, levels=(60, 2, 8, 12, 30)):
    return np.random.default_rng(seed).integers(0, levels, (count, len(levels))) * 1.0


def visits(who, seed=0):
    random = np.random.default_rng(seed)
    X = np.repeat(who, random.integers(3, 5, len(who)), 0)
    return X, np.sin(X[:, 0] / 9) + X[:, 1] + 0.2 * X[:, 2] + random.normal(0, 0.3, len(X))


def matches(points, table):
    return sum((table == point).all(1).any() for point in np.round(points))


def points_in_files(module, data, folder):
    """Every table of points that a reader finds in a module's, model's and meta-GP's file."""
    model = gm.ModularSVGP(module.kernel, module.likelihood, module.Z)
    gpflow.set_trainable(model.inducing_variable, False)
    meta = gm.MetaGP([module]).fit()
    for name, own in ("module", module), ("model", model.fit(data)), ("meta", meta):
        own.save(folder / name)
        loaded = gm.load(folder / name)
        yield loaded.Z if name == "module" else loaded.inducing_variable.Z.numpy()
    gm.export_saved_model(meta, folder / "served")
    graph = tf.compat.v1.saved_model.load(
        tf.compat.v1.Session(graph=tf.Graph()), ["serve"], str(folder / "served")
    )
    nodes = [node for own in graph.graph_def.library.function for node in own.node_def]
    constants = [n for n in (*graph.graph_def.node, *nodes) if n.op == "Const"]
    arrays = [tf.make_ndarray(node.attr["value"].tensor) for node in constants]
    saved = tf.train.load_checkpoint(str(folder / "served" / "variables" / "variables"))
    arrays += [np.asarray(saved.get_tensor(name)) for name in saved.get_variable_to_shape_map()]
    tables = [own for own in arrays if own.ndim == 2 and own.shape[1] == module.Z.shape[1]]
    assert tables
    yield from tables


def test_no_file_rounds_to_the_people_behind_repeated_visits(tmp_path):
    who = people(100, 0)
    module = gm.fit_module(visits(who))
    assert len(module.Z) <= len(who) / 5
    assert module.withheld == 0
    for points in points_in_files(module, visits(who), tmp_path):
        assert matches(points, who) == 0


@pytest.mark.parametrize("levels", [(5, 5, 5, 5, 5), (40, 30), (10, 2, 2, 2, 2, 2, 50)])
@pytest.mark.parametrize("repeated", [True, False])
def test_rounded_points_match_training_rows_no_more_than_fresh_ones(levels, repeated):
    who, fresh = people(200, 1, levels), people(200, 2, levels)
    X = np.repeat(who, 3 if repeated else 1, 0)
    y = np.sin(4 * X[:, 0] / levels[0]) + np.random.default_rng(0).normal(0, 0.2, len(X))
    module = gm.fit_module((X / 10, y))  # recorded to one decimal
    assert not module.disclosure_risks()
    assert matches(10 * module.Z, who) <= matches(10 * module.Z, fresh)


def test_given_points_that_round_to_people_are_refused():
    who = people(200, 0)
    near = who[:30] + np.random.default_rng(1).uniform(-0.4, 0.4, (30, 5))
    assert RiskKind.POINT_ON_ROW in kinds(gm.fit_module(visits(who), inducing_variable=near))
    strangers = people(30, 5) + 0.1
    assert not kinds(gm.fit_module(visits(who), inducing_variable=strangers))


def test_the_replicates_of_a_design_keep_their_points():
    dose = np.repeat([0.0, 1, 2, 3, 4, 5, 6, 7, 8, 9], 4)
    module = gm.fit_module((dose, np.sin(dose) + np.random.default_rng(0).normal(0, 0.1, 40)))
    assert len(module.Z) >= 7 and not module.withheld and not module.disclosure_risks()
    assert gm.metrics.rmse(module, (dose, np.sin(dose))) < 0.12


def marker(copies, count=100, jitter=0.0):
    def plant(secret):
        X, y = rows(count, inputs=2)
        X[:copies], y[:copies] = [999.0, 2.0], secret
        X[:copies, 0] += jitter * np.arange(copies)
        return X, y

    return plant


def indicator(copies, inputs=6):
    def plant(secret):
        X, y = rows(100, inputs=inputs)
        X[:, -1] = np.arange(100) < copies
        return X, y + secret * X[:, -1:]

    return plant


def reference_level(secret):
    """The one row of a category's first level, which has no indicator of its own."""
    X, y = rows(100, inputs=4)
    X[:, 1:] = np.eye(3)[np.arange(100) % 3]
    X[0, 1:], y[0] = 0, y[0] + secret
    return X, y


PLANTS = {
    "a marker twice": marker(2),
    "a marker four times in a small part": marker(4, 30),
    "three markers close together": marker(3, jitter=1.0),
    "one row's indicator": indicator(1),
    "three rows' indicator": indicator(3, 3),
    "one row's level": reference_level,
}


@pytest.mark.parametrize("plant", PLANTS)
@pytest.mark.parametrize("sloped", [False, True])
def test_a_file_does_not_depend_on_a_rare_rows_target(plant, sloped, tmp_path):
    guesses = []
    for secret in 5.0, -5.0:
        X, y = PLANTS[plant](secret)
        mean = functions.Linear(np.zeros((X.shape[1], 1))) if sloped else None
        gm.fit_module((X, y), mean_function=mean).save(tmp_path / "site.gpm")
        loaded = gm.load(tmp_path / "site.gpm")
        assert loaded.Z.max() < 10
        guesses.append([*np.ravel(loaded.predict_y(X[:1])), *loaded.sites[0].y])
    np.testing.assert_array_equal(*guesses)


@pytest.mark.parametrize("plant", ["a marker twice", "one row's indicator"])
def test_a_model_that_has_learned_a_rare_row_is_refused_by_every_writer(plant, tmp_path):
    X, y = PLANTS[plant](5.0)
    Z = np.vstack([X[-12:] + 0.3, X[:1] + 0.3])
    Z[:, -1] -= 0.3
    kernel = kernels.RBF(lengthscales=np.ones(X.shape[1]))
    model = gm.ModularSVGP(kernel, likelihoods.Gaussian(), Z).fit((X, y))
    assert abs(model.predict_f(X[:1])[0] - y[0]) < 1
    module = model.freeze((X, y))
    assert RiskKind.LEVERAGE in kinds(module)
    for own in model, module, gm.MetaGP([module]):
        for write in own.save, lambda path, own=own: gm.export_saved_model(own, path):
            with pytest.raises(gm.DisclosureError, match="leverage"):
                write(tmp_path / "file")


def test_a_slope_that_one_row_decides_is_refused():
    X, y = indicator(1)(5.0)
    Z, mean = X[-10:] + [0.3, 0.3, 0.3, 0.3, 0.3, 0], functions.Linear(np.zeros((6, 1)))
    module = gm.fit_module((X, y), mean_function=mean, inducing_variable=Z)
    assert RiskKind.LEVERAGE in kinds(module)


def test_many_rare_levels_cost_no_rows_and_leave_no_trace():
    X, y = rows(120)
    levels = np.eye(20)[np.minimum(np.arange(120), 19)][:, :19]
    with pytest.warns(gm.WithheldRowsWarning, match="19 row.* usual value"):
        module = gm.fit_module((np.hstack([X, levels]), y))
    assert module.num_data == 120 and not module.disclosure_risks()
    assert not module.Z[:, 1:].any()


@pytest.mark.parametrize(
    ("count", "copies", "likelihood"),
    [(200, 1, None), (200, 2, None), (8, 1, None), (200, 1, likelihoods.StudentT())],
)
def test_a_target_that_the_noise_level_would_give_back_is_refused(count, copies, likelihood):
    X, y = rows(count)
    y = 50_000 + 5_000 * y
    assert not gm.fit_module((X, y), likelihood=likelihood).disclosure_risks()
    X[:copies], y[:copies] = 2.0, 7_654_321
    module = gm.fit_module((X, y), likelihood=likelihood)
    assert module.withheld == 0
    assert kinds(module) == kinds(gm.MetaGP([module])) == {RiskKind.DOMINANT_TARGET}


def test_a_target_that_dominates_only_the_residuals_is_refused():
    X = line(0, 4, 400)
    y = np.sin(X) + np.random.default_rng(0).normal(0, 0.01, X.shape)
    y[200] += 6
    assert kinds(gm.fit_module((X, y))) == {RiskKind.DOMINANT_TARGET}


def test_ordinary_data_saves():
    random = np.random.default_rng(0)
    parts = []
    for size in 15, 40, 120, 300:
        X = np.column_stack([random.lognormal(0, 1.5, size), random.integers(0, [2, 5], (size, 2))])
        parts += [(X, np.log(X[:, 0]) + X[:, 1] + random.standard_t(3, size))]
        parts += [visits(people(size, size))]
    for module, (X, _) in zip(gm.fit_modules(parts), parts):
        assert module.disclosure_risks() == ()
        assert module.withheld <= 2 + 0.05 * len(X)
    lone_event = rows(30)[0], np.arange(30) == 3
    for likelihood in None, likelihoods.Poisson():
        assert not gm.fit_module(lone_event, likelihood=likelihood).disclosure_risks()


def test_no_point_is_the_mean_of_three_rows():
    X, y = rows(100, -1, 1, inputs=3, f=lambda X: 0 * X[:, :1])
    corners = 2.5 * np.array([[1, 1, 1], [-1, -1, 1], [1, -1, -1], [-1, 1, -1]])
    X[:12] = (corners[:, None] + 0.6 * (np.eye(3) - 1 / 3)).reshape(12, 3)
    module = gm.fit_module((X, y), num_inducing=20)
    assert np.linalg.norm(module.Z[:, None] - corners, axis=2).min() > 0.3


def test_a_row_entered_three_times_counts_as_one():
    X, y = rows(200, 0, 8, inputs=2, noise=0.1)
    hole = np.linalg.norm(X - 4, axis=1) < 2.5
    X, y = np.vstack([X[~hole], [[4, 4]] * 3]), np.vstack([y[~hole], [[1]] * 3])
    Z = np.vstack([X[:15] + 0.2, [4.2, 4.2]])
    exact = gpflow.models.SGPR((X, y), kernels.RBF(lengthscales=0.7), Z, noise_variance=0.01)
    assert kinds(gm.freeze(exact)) == {RiskKind.LEVERAGE}


def test_a_row_that_lies_apart_gives_back_under_half_of_its_target():
    guesses = []
    for secret in 0.5, -0.5:
        X, y = rows(200, f=np.sin)
        X[0], y[0] = 5.5, secret
        guesses.append(gm.fit_module((X, y)).predict_f(X[:1])[0].numpy().item())
    assert guesses[0] - guesses[1] < 0.5
