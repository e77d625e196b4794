"""Three jobs from start to finish, through the public interface alone."""

import os

import gpflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from deploy_cases import assert_same, rmse
from scipy import special

import gpflow_modular as gm


def serve(path, frame):
    by_name = tf.saved_model.load(str(path)).signatures["by_name"]
    answer = by_name(**{name: tf.constant(column, tf.float64) for name, column in frame.items()})
    return answer["mean"], answer["variance"]


def patients(rng, rows, ages=(20, 90)):
    X = pd.DataFrame(
        {
            "age": rng.integers(*ages, rows),
            "lactate": rng.lognormal(0.5, 0.4, rows).astype("float32"),
            "smoker": rng.random(rows) < 0.3,
        }
    )
    risk = special.expit((X.age - 60) / 10 + 0.8 * (X.lactate - 2) + 0.7 * X.smoker)
    outcome = np.where(rng.random(rows) < risk, "readmitted", "home")
    return X, pd.Series(outcome, name="outcome"), risk


def test_five_hospitals_one_tiny_and_one_with_a_single_class(tmp_path):
    rng = np.random.default_rng(0)
    hospitals = {
        "general": patients(rng, 600),
        "city": patients(rng, 400),
        "geriatric": patients(rng, 300, (65, 95)),
        "cottage": patients(rng, 12),
        "student": patients(rng, 40, (18, 24)),
    }
    hospitals["student"][1][:] = "home"
    for name, (X, outcome, _) in hospitals.items():
        X = X[rng.permutation(X.columns)]
        likelihood = gm.likelihoods.Bernoulli(classes=("home", "readmitted"))
        gm.fit_module((X, outcome), likelihood=likelihood, name=name).save(tmp_path / f"{name}.gpm")

    meta = gm.MetaGP([gm.load(path) for path in sorted(tmp_path.glob("*.gpm"))]).fit()
    X, _, risk = patients(rng, 500)
    errors = {
        name: rmse(model.predict(X.assign(ward="A")).outcome_p_readmitted, risk)
        for name, model in [("meta", meta), *((module.name, module) for module in meta.modules)]
    }
    assert errors["meta"] < 0.05 and errors["meta"] < errors["cottage"] / 2
    report = meta.report()
    assert set(report.index) == set(hospitals) and not report.flagged.any()
    gm.export_saved_model(meta, tmp_path / "serving/1")
    assert_same(serve(tmp_path / "serving/1", X), meta.predict_y(X))


START = pd.Timestamp("2026-01-01", tz="Europe/Oslo")


def readings(rng, first_day, days=1, rows=60):
    day = first_day + days * rng.random(rows)
    X = pd.DataFrame(
        {"time": START + pd.to_timedelta(day, unit="D"), "depth": 9 * rng.random(rows)}
    )
    truth = 8 + 3 * np.sin(day / 6) - 0.3 * X.depth
    return X, (truth + 0.3 * rng.normal(size=rows)).rename("celsius"), truth


def test_a_sensor_fleet_adds_a_day_keeps_ninety_and_exports_nightly(tmp_path):
    rng, state = np.random.default_rng(0), tmp_path / "fleet.gpm"
    history = gm.fit_modules({f"day{day}": readings(rng, day)[:2] for day in range(88)})
    gm.MetaGP(history).fit().save(state)

    for day in range(88, 93):
        meta = gm.load(state).add(gm.fit_module(readings(rng, day)[:2], name=f"day{day}"))
        if len(meta.modules) > 90:
            meta = meta.remove(meta.modules[0].name)
        meta.fit().save(state)
        gm.export_saved_model(meta, tmp_path / "serving" / str(day))

    assert [module.name for module in meta.modules] == [f"day{day}" for day in range(3, 93)]
    assert sorted(os.listdir(tmp_path / "serving")) == [str(day) for day in range(88, 93)]
    for X, _, truth in readings(rng, 92), readings(rng, 3, 90):
        seconds = (X.time - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        served = serve(tmp_path / "serving/92", X.assign(time=seconds))
        assert_same(served, meta.predict_y(X))
        assert rmse(served[0], truth) < 0.1


def homes(rng, rows, east=(0, 10)):
    X = pd.DataFrame({"east": rng.uniform(*east, rows), "north": rng.uniform(0, 4, rows)})
    return X, np.sin(0.8 * X.east) + 0.3 * (X.north - 2)


def test_three_teams_with_price_tenure_and_count_modules(tmp_path):
    rng = np.random.default_rng(0)
    # The price team has no sales in the east; the others cover the whole town.
    X, wealth = homes(rng, 400, (0, 6.5))
    price = (3e5 + 8e4 * wealth + 1e4 * rng.normal(size=400)).rename("price")
    gm.fit_module((X, price), name="sales").save(tmp_path / "sales.gpm")

    X, wealth = homes(rng, 800)
    tenure = np.where(rng.random(800) < special.expit(2 * wealth), "own", "rent")
    likelihood = gm.likelihoods.Bernoulli(classes=("rent", "own"))
    deeds = gm.fit_module((X, tenure), likelihood=likelihood, output="tenure", name="deeds")
    deeds.save(tmp_path / "deeds.gpm")

    X, wealth = homes(rng, 800)
    repairs = {"repairs": (X[["north", "east"]], rng.poisson(np.exp(1 - wealth)))}
    works = gm.fit_module(repairs, likelihood=gpflow.likelihoods.Poisson(), name="works")
    works.save(tmp_path / "works.gpm")

    modules = [gm.load(tmp_path / f"{name}.gpm") for name in ("sales", "deeds", "works")]
    meta = gm.MetaGP(modules).fit()
    correlation = meta.output_correlation()
    assert correlation.price.tenure > 0.7 and correlation.price.repairs < -0.7

    X, wealth = homes(rng, 300, (8, 10))
    found, truth = meta.predict(X), 3e5 + 8e4 * wealth
    assert rmse(found.price_mean, truth) < rmse(modules[0].predict(X).price_mean, truth)
    assert rmse(found.tenure_p_own, special.expit(2 * wealth)) < 0.08
    assert found.repairs_mean.mean() == pytest.approx(np.exp(1 - wealth).mean(), rel=0.15)
    gm.export_saved_model(meta, tmp_path / "serving/1")
    assert_same(serve(tmp_path / "serving/1", X), meta.predict_y(X))
