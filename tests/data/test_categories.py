"""Categories, empty cells and lacking columns, from tables to files and servers."""

import io
import time
import warnings

import gpflow
import numpy as np
import pandas as pd
import polars as pl
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import gpflow_modular as gm
from gpflow_modular.data.align import Holder, aligned, joint_columns
from gpflow_modular.data.inputs import learn_columns, read_inputs

pytestmark = pytest.mark.filterwarnings("ignore::gpflow_modular.WithheldRowsWarning")
EFFECTS = {"east": 0.0, "north": 1.0, "south": -1.0, "west": 2.0}


def truth(X):
    return X.ward.map(EFFECTS).astype(float) + 0.04 * X.age.fillna(75) + 0.5 * X.smokes


def site(seed, rows=150, wards=tuple(EFFECTS), empty=0.0):
    random = np.random.default_rng(seed)
    age = np.where(random.random(rows) < empty, np.nan, random.normal(50, 10, rows))
    X = pd.DataFrame(
        {"ward": random.choice(wards, rows), "age": age, "smokes": random.random(rows) < 0.4}
    )
    return X, (truth(X) + random.normal(0, 0.2, rows)).rename("score")


@pytest.fixture(scope="module")
def parts():
    X, y = site(2, wards=["south", "west"], empty=0.2)
    return {
        "a": site(0, wards=["east", "north"]),
        "b": site(1, empty=0.15),
        "c": (X[["smokes", "age", "ward"]], y),
    }


@pytest.fixture(scope="module")
def meta(parts):
    return gm.MetaGP(gm.fit_modules(parts)).fit()


@pytest.fixture(scope="module")
def odd_rows():
    X = site(9, 12, empty=0.3)[0].astype({"smokes": float})
    X.loc[0, "ward"], X.loc[1, "ward"], X.loc[2, "smokes"] = "annex", None, np.nan
    return X


def test_sites_with_other_levels_and_gaps_merge_to_the_truth(meta):
    X, y = site(5, 500, empty=0.2)
    assert gm.metrics.rmse(truth(X), meta.predict_y(X)[0]) < 0.08
    table = meta.predict(X)
    assert 0.92 < y.between(table.score_lower, table.score_upper).mean() < 0.99
    assert meta.levels == {"ward": tuple(EFFECTS)} and not meta.disclosure_risks()
    assert not meta.report().flagged.any()
    ward = meta.kernel.lengthscales.numpy()[[0, 3, 4, 5]]
    assert np.ptp(ward) < 1e-9 * ward[0]


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.integers(0, 999), st.sampled_from([[], ["age"], ["ward"]]), st.sampled_from([0, 0.3]))
def test_the_map_onto_joint_columns_is_the_encoding_by_them(seed, lacking, empty):
    tables = (
        site(seed, 40, ["north", "west"], empty)[0].drop(columns=lacking),
        site(seed + 1, 40, empty=0.2)[0],
    )
    read = [learn_columns(table) for table in tables]
    holders = [Holder("site", columns, columns.encode(cells)) for cells, columns in read]
    joint = joint_columns(holders[::-1])
    for table, (_, columns, X) in zip(tables, holders):
        np.testing.assert_allclose(
            aligned(X, columns, joint), read_inputs(table, joint), atol=1e-12
        )


def test_an_unknown_level_is_as_far_from_each_level_as_they_are_apart():
    _, columns = learn_columns(pd.DataFrame({"ward": list(EFFECTS)}))
    X = read_inputs(pd.DataFrame({"ward": [*EFFECTS, "annex"]}), columns)
    np.testing.assert_allclose(np.sum((X[:, None] - X) ** 2, -1), 2 - 2 * np.eye(5), atol=1e-12)


def test_what_is_unknown_widens_the_interval(meta):
    known = pd.DataFrame({"ward": ["north"], "age": 50.0, "smokes": 1.0})
    sd = [
        meta.predict(X).score_sd.item()
        for X in (known, known.assign(ward="annex"), known.assign(smokes=np.nan))
    ]
    assert sd[1] > 2 * sd[0] and sd[2] > 1.3 * sd[0]


def test_every_way_of_predicting_agrees(meta, odd_rows, tmp_path):
    expected = np.array(meta.predict_y(odd_rows))
    codes = odd_rows.ward.map({**{ward: i for i, ward in enumerate(EFFECTS)}, "annex": -1})
    cells = tf.constant(odd_rows.assign(ward=codes).to_numpy(float))
    meta.save(tmp_path / "meta.gpm")
    meta.freeze().save(tmp_path / "frozen.gpm")
    gm.export_saved_model(meta, tmp_path / "served")
    served = tf.saved_model.load(str(tmp_path / "served"))
    vectors = {
        "ward": tf.constant(odd_rows.ward.fillna("").tolist()),
        "age": cells[:, 1],
        "smokes": cells[:, 2],
    }
    answers = served.signatures["by_name"](**vectors), served.signatures["serving_default"](X=cells)
    for found in (
        gm.load(tmp_path / "meta.gpm").predict_y(odd_rows),
        gm.load(tmp_path / "frozen.gpm").predict_y(odd_rows),
        meta.predict_y(odd_rows.to_numpy()),
        meta.predict_y(odd_rows.astype({"ward": "category"})[["age", "smokes", "ward"]]),
        meta.predict_y(pl.from_pandas(odd_rows)),
        meta.predict_y(cells),
        tf.function(meta.predict_y)(cells),
        *((answer["mean"], answer["variance"]) for answer in answers),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="case or spaces"):
        served.signatures["by_name"](**vectors | {"ward": tf.constant(["North"] * 12)})


@pytest.mark.parametrize("column", ["age", "ward"])
def test_a_column_that_a_site_lacks_is_empty_there(column):
    (X, y), others = site(3), [site(0), site(1)]
    lacking = gm.MetaGP(
        gm.fit_modules({"x": (X.drop(columns=column), y), **dict(enumerate(others))})
    ).fit()
    blank = gm.MetaGP(gm.fit_modules([(X.assign(**{column: np.nan}), y), *others])).fit()
    for meta in lacking, blank:
        assert gm.metrics.rmse(truth(X), meta.predict_y(X)[0]) < 0.15
    assert gm.metrics.rmse(lacking.for_site("x"), (X.drop(columns=column), y)) < 1.05 * y.std()


@pytest.mark.parametrize(
    "options",
    [
        {"hyperparameters": "shared"},
        {"num_inducing": 20},
        {"allow_disclosure": True},
        {
            "kernel": gpflow.kernels.Matern32(lengthscales=[1, 20, 1]),
            "mean_function": gpflow.functions.Linear(np.zeros((3, 1))),
        },
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_way_of_fitting_takes_them(parts, options):
    X = site(5, 200)[0]
    meta = gm.MetaGP(gm.fit_modules(parts, **options)).fit()
    assert gm.metrics.rmse(truth(X), meta.predict_y(X)[0]) < 0.15


def test_later_steps_take_them(parts, meta):
    X, modules = site(5, 200)[0], meta.modules
    again = [gm.refreeze(m, meta, parts[m.name], damping=0) for m in modules]
    for model in (
        gm.MetaGP(modules[:1]).fit().add(modules[1:]),
        gm.MetaGP(modules).fit(site(4, 60, empty=0.2)),
        gm.MetaGP(again).fit(),
        gm.merge(modules, fan_in=2),
        meta.remove("a"),
        gm.ModularSVGP(
            gpflow.kernels.Matern52(lengthscales=9.0), gpflow.likelihoods.Gaussian(), X[:30]
        ).fit(site(4)),
    ):
        assert gm.metrics.rmse(truth(X), model.predict_y(X)[0]) < 0.15
    assert gm.metrics.rmse(truth(X), gm.ensemble_predict(modules[1:2], X, "poe")[0]) < 0.15
    with pytest.raises(gm.DataError, match="'ward' has a new level"):
        gm.MetaGP(modules[:1]).fit(site(4))
    with pytest.raises(gm.UnsupportedModelError, match="7 inputs"):
        gm.MetaGP(modules, kernel=gpflow.kernels.Matern52(lengthscales=[1, 1, 1]))


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda X: X.assign(ward=X.ward.factorize()[0]), "'ward' holds numbers in module 'b'"),
        (lambda X: X.assign(ward=X.ward.str.title()), "'East' and 'east'.*case or spaces"),
        (lambda X: X.assign(ward=X.ward + " "), "'east' and 'east '"),
        (lambda X: X.rename(columns={"age": "Age "}), "'Age ' and 'age'.*case or spaces"),
        (lambda X: X.rename(columns={"age": "years"}), "'age' where module 'b' has 'years'"),
    ],
)
def test_a_near_miss_between_sites_is_refused_by_name(change, cause):
    X, y = site(1)
    with pytest.raises(gm.IncompatibleModulesError, match=cause):
        gm.MetaGP(gm.fit_modules({"a": site(0), "b": (change(X), y)}))


@pytest.mark.parametrize(
    "column, cause",
    [
        (lambda X: X.age.round(1).astype(str), "numbers as text"),
        (lambda X: X.age.round(1).astype(str).str.replace(".", ","), "numbers as text"),
        (
            lambda X: (X.age // 20).astype(int).astype(object).mask(X.index == 7, "?"),
            r"row 7 is '\?'",
        ),
        (lambda X: "2021-03-0" + (X.index % 5 + 1).astype(str), "times as text"),
        (lambda X: "patient " + X.index.astype(str), "identifier"),
        (lambda X: X.ward.mask(X.index == 3, "North"), "case or spaces"),
    ],
)
def test_a_near_miss_within_a_table_is_refused_by_name(column, cause):
    X, y = site(0)
    with pytest.raises(gm.DataError, match=f"'odd'.*{cause}"):
        gm.fit_module((X.assign(odd=column(X)), y))


def test_a_near_miss_in_a_prediction_is_refused(meta):
    X = site(0)[0]
    for changed, cause in (X.ward.str.upper(), "case or spaces"), (X.age, "holds numbers"):
        with pytest.raises(gm.DataError, match=f"'ward'.*{cause}"):
            meta.predict(X.assign(ward=changed))


def test_too_many_levels_are_refused_quickly():
    labels, start = "level " + pd.Series(np.arange(500_000) % 5000).astype(str), time.perf_counter()
    with pytest.raises(gm.DataError, match="5000 levels, past the limit of 100"):
        gm.fit_module((labels.rename("shop"), np.zeros(len(labels))))
    assert time.perf_counter() - start < 20  # a fit would take hours


def test_a_saved_table_gives_the_clean_result():
    X, y = site(0, empty=0.1)
    text = X.assign(score=y).to_csv(index=False, lineterminator="\r\n") + ",,,\r\n,,,\r\n"
    table = pd.read_csv(io.StringIO(text), float_precision="round_trip")
    found = gm.fit_module((table[list(X)], table.score))
    np.testing.assert_allclose(found.predict_y(X), gm.fit_module((X, y)).predict_y(X), atol=1e-6)


@pytest.mark.parametrize("count", [1, 4])
def test_a_rare_level_or_empty_cell_is_neither_named_nor_readable(count, tmp_path):
    X, y = site(0)
    X.loc[: count - 1, "ward"], X.loc[10 : 9 + count, "age"] = "isolation", np.nan
    rare = X[X.age.isna() | (X.ward == "isolation")]
    with pytest.warns(gm.WithheldRowsWarning, match="a level, an empty cell"):
        module = gm.fit_module((X, y))
    with warnings.catch_warnings(action="ignore"):
        shifted = gm.fit_module((X, y + 3 * X.index.isin(rare.index)))
    module.save(tmp_path / "module.gpm")
    assert b"isolation" not in (tmp_path / "module.gpm").read_bytes()
    assert module.withheld < 2 * count  # their rows stay, unless the guard has another reason
    assert np.mean(shifted.predict_y(rare)[0] - module.predict_y(rare)[0]) < 1
    risks = gm.fit_module((X, y), num_inducing=10).disclosure_risks()
    assert "rare_level" in [risk.kind.value for risk in risks]


def test_the_order_of_the_columns_changes_nothing():
    X, y = site(5, empty=0.1)
    X["age"] = X.age.round(-1)  # ties, which the placing of points must break alike
    forwards, backwards = (gm.fit_module((table, y)) for table in (X, X.iloc[:, ::-1]))
    np.testing.assert_allclose(forwards.predict_y(X), backwards.predict_y(X), atol=1e-4)
