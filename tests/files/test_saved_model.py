"""The SavedModel, as a server meets it."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from deploy_cases import GRID, assert_same, table, team_meta, wave, wave_meta, wave_svgp

import gpflow_modular as gm

KEYS = "mean", "variance", "f_mean", "f_variance"

SERVER = """
import pickle, sys
from pathlib import Path
import tensorflow as tf

folder, answers = Path(sys.argv[1]), {}
for name, batches in pickle.loads((folder / "requests").read_bytes()).items():
    serve = tf.saved_model.load(str(folder / name / "1")).signatures["serving_default"]
    answers[name] = [{k: v.numpy() for k, v in serve(X=tf.constant(X)).items()} for X in batches]
assert not [name for name in sys.modules if name.startswith(("gpflow", "tensorflow_prob"))]
(folder / "answers").write_bytes(pickle.dumps(answers))
"""


def in_python(model, X):
    return [*model.predict_y(X), *model.predict_f(X)]


def served(path, signature="serving_default", **arguments):
    answer = tf.saved_model.load(str(path)).signatures[signature](
        **{key: tf.constant(np.asarray(value, float)) for key, value in arguments.items()}
    )
    return [answer[key] for key in KEYS]


def unusual_kernel():
    k = gpflow.kernels
    return gm.fit_module(
        table(),
        kernel=k.Matern52(active_dims=[0]) + k.Periodic(k.RBF()) * k.Linear() + k.White(0.1),
        mean_function=gpflow.functions.Linear(np.ones((2, 1))),
        likelihood=gpflow.likelihoods.StudentT(),
        hyperparameters="fixed",
        num_inducing=8,
    )


def with_likelihood(likelihood, targets):
    X, y = wave()
    data = X, targets(y)
    return gm.fit_module(data, likelihood=likelihood, num_inducing=6)


def test_every_kind_is_served_without_gpflow_at_any_batch_size(tmp_path):
    models = {
        "teams": team_meta(),
        "frozen_teams": team_meta().freeze(),
        "meta": wave_meta().fit(wave(7)),
        "unwhitened": wave_svgp(whiten=False),
        "unusual_kernel": unusual_kernel(),
        "classes": with_likelihood(
            gm.likelihoods.Categorical([0, 1, 2]), lambda y: np.digitize(y, [-0.5, 0.5])
        ),
        "ordinal": with_likelihood(
            gpflow.likelihoods.Ordinal(np.array([-0.5, 0.5])), lambda y: np.digitize(y, [-0.5, 0.5])
        ),
        "probit": with_likelihood(gpflow.likelihoods.Bernoulli(), lambda y: y > 0),
        "varying_noise": with_likelihood(gm.likelihoods.HetGaussian(), lambda y: y),
        "gamma": with_likelihood(gm.likelihoods.Gamma(), np.exp),
    }
    rng, requests = np.random.default_rng(0), {}
    for name, model in models.items():
        gm.export_saved_model(model, tmp_path / name / "1")
        columns = len(model.columns or "x")
        requests[name] = [rng.uniform(0, 3, (rows, columns)) for rows in (0, 1, 1000)]
    requests["teams"].append(rng.uniform(0, 3, (100_001, 2)))  # enough to go in chunks
    (tmp_path / "requests").write_bytes(pickle.dumps(requests))
    subprocess.run([sys.executable, "-c", SERVER, tmp_path], check=True)
    for name, answers in pickle.loads((tmp_path / "answers").read_bytes()).items():
        for X, answer in zip(requests.pop(name), answers, strict=True):
            assert_same([answer[key] for key in KEYS], in_python(models[name], X))
    assert not requests


def test_saved_model_cli_runs_it(tmp_path):
    model = team_meta()
    gm.export_saved_model(model, tmp_path / "1")
    command = [sys.executable, "-m", "tensorflow.python.tools.saved_model_cli", "run"]
    command += ["--dir", tmp_path / "1", "--tag_set", "serve", "--signature_def", "by_name"]
    command += ["--input_exprs", "dose=[2.0, 0.5];age=[1.0, 1.5]", "--outdir", tmp_path / "out"]
    subprocess.run(command, check=True)
    found = [np.load(tmp_path / "out" / f"{key}.npy") for key in KEYS]
    assert_same(found, in_python(model, [[1.0, 2.0], [1.5, 0.5]]))


@pytest.mark.parametrize(
    "keys",
    [
        {"Age": "Age_0", "age": "age", "yield": "x_yield", "self": "x_self", "X": "X"},
        {"floor area (m²)": "floor_area__m__", "2nd": "x_2nd", "": "x_", "a/b:c": "a_b_c"},
        {"年齢": "x____0", "体重": "x____1", "mean": "mean"},
        {"a b": "a_b_0", "a_b": "a_b", "a-b": "a_b_2_", "a_b_2": "a_b_2"},
        {0: "x_0", 1: "x_1"},
    ],
)
def test_by_name_takes_awkward_column_names(keys, tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).random((60, len(keys))), columns=list(keys))
    y = X.to_numpy() @ np.arange(len(keys))
    module = gm.fit_module((X, y), num_inducing=6)
    gm.export_saved_model(module, tmp_path / "1")
    for own in X, X[:0]:
        found = served(tmp_path / "1", "by_name", **{keys[name]: own[name] for name in keys})
        assert_same(found, in_python(module, own))


def test_times_are_served_as_unix_seconds(tmp_path):
    X, y = wave()
    seconds = np.round(1.8e9 + 60 * X)
    times = pd.DataFrame({"at": pd.to_datetime(seconds[:, 0], unit="s", utc=True)})
    meta = gm.MetaGP(gm.fit_modules([(times[k::2], y[k::2] * (1 + k / 9)) for k in (0, 1)])).fit()
    gm.export_saved_model(meta, tmp_path / "1")
    assert_same(served(tmp_path / "1", X=seconds), in_python(meta, times))


def test_inputs_that_are_not_finite_are_an_error(tmp_path):
    gm.export_saved_model(wave_meta(), tmp_path / "1")
    with pytest.raises(tf.errors.InvalidArgumentError, match="X must be finite"):
        served(tmp_path / "1", X=[[np.nan]])


def test_it_holds_nothing_of_the_modules(tmp_path):
    modules = gm.fit_modules([wave(k, 60) for k in range(200)], hyperparameters="shared")
    sizes = []
    for count in 2, 200:
        path = tmp_path / str(count)
        meta = gm.MetaGP(
            modules[:count], inducing_variable=GRID[::3], likelihood=modules[0].likelihood
        )
        gm.export_saved_model(meta, path)
        content = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
        assert modules[0].name.encode() not in content and modules[0].Z.tobytes() not in content
        sizes.append(len(content))
    assert sizes[1] < 1.1 * sizes[0]


def test_the_layout_is_tensorflow_servings_and_a_second_export_replaces_the_first(tmp_path):
    first, second = wave_meta(), wave_svgp()
    for model in first, second:
        gm.export_saved_model(model, tmp_path / "serving/1")
    assert os.listdir(tmp_path / "serving") == ["1"]
    assert {"saved_model.pb", "variables"} <= set(os.listdir(tmp_path / "serving/1"))
    assert_same(served(tmp_path / "serving/1", X=GRID), in_python(second, GRID))


def test_an_interrupted_export_leaves_the_old_one_and_shows_no_half_version(tmp_path, monkeypatch):
    old = wave_meta()
    gm.export_saved_model(old, tmp_path / "1")

    def interrupted(_, path, *__):
        Path(path).mkdir()
        (Path(path) / "saved_model.pb").write_bytes(b"half")
        assert [name for name in os.listdir(tmp_path) if name.isdigit()] == ["1"]
        raise KeyboardInterrupt

    monkeypatch.setattr(tf.saved_model, "save", interrupted)
    for version in "1", "2":
        with pytest.raises(KeyboardInterrupt):
            gm.export_saved_model(wave_svgp(), tmp_path / version)
    assert os.listdir(tmp_path) == ["1"]
    assert_same(served(tmp_path / "1", X=GRID), in_python(old, GRID))


def test_a_folder_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in tmp_path, tmp_path / "notes.txt":
        with pytest.raises(gm.ArgumentError, match="left alone"):
            gm.export_saved_model(wave_meta(), path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_stock_model_is_refused(tmp_path):
    model = gpflow.models.SVGP(gpflow.kernels.RBF(), gpflow.likelihoods.Gaussian(), GRID)
    with pytest.raises(gm.ArgumentError, match="not a SVGP"):
        gm.export_saved_model(model, tmp_path / "1")


def test_many_outputs_with_deviations_are_served_from_the_latents_that_reach_them(tmp_path):
    random, X = np.random.default_rng(0), np.linspace(0, 6, 60)[:, None]
    modules = [
        gm.fit_module((X + site / 20, y + site + random.normal(0, 0.1, X.shape)), output=f"y{k}")
        for k, y in enumerate(np.sin([X, X, 2 * X, 2 * X, 3 * X]))
        for site in range(2)
    ]
    meta = gm.MetaGP(modules).fit()
    assert "deviations=True" in repr(meta) and 5 < np.count_nonzero(meta.kernel.W) < 25
    gm.export_saved_model(meta, tmp_path)
    served = tf.saved_model.load(str(tmp_path)).signatures["serving_default"](tf.constant(X))
    np.testing.assert_allclose([served["mean"], served["variance"]], meta.predict_y(X), atol=1e-7)
