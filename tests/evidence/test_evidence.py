"""What a meta-GP refuses to blend."""

import numpy as np
import pandas as pd
import pytest
from gpflow import likelihoods
from support import assert_same, drawn, labels, line, matern, regions, rows

import gpflow_modular as gm
from gpflow_modular.likelihoods import Bernoulli, Categorical


@pytest.fixture(scope="module")
def modules():
    return gm.fit_modules(dict(zip(["north", "south", "east"], regions(3, 80))))


def test_evidence_counts_once(modules, tmp_path):
    north, south, east = modules
    north.save(tmp_path / "north.gpm")
    meta = gm.MetaGP([north, south])
    inner = meta.freeze(name="inner")
    gm.MetaGP([inner, east]).freeze().save(tmp_path / "outer.gpm")
    for repeat in (
        lambda: gm.MetaGP([north, south, gm.load(tmp_path / "north.gpm")]),
        lambda: gm.MetaGP({"north": north, "again": north}),
        lambda: gm.MetaGP([inner, north]),
        lambda: gm.MetaGP([north, gm.load(tmp_path / "outer.gpm")]),
        lambda: gm.MetaGP([inner, gm.MetaGP([north, east]).freeze()]),
        lambda: gm.merge([north, south, east, north], fan_in=2),
        lambda: gm.ensemble_predict([north, north], [[1.0]], "poe"),
        lambda: meta.add([north]),
    ):
        with pytest.raises(gm.DuplicateEvidenceError, match="north"):
            repeat()


def test_rows_carried_by_a_meta_count_once(modules):
    meta = gm.MetaGP(modules[:1]).fit(rows(60, seed=7))
    assert meta.freeze().num_data == meta.add(modules[1:]).freeze().num_data - 160 == 140


def test_two_modules_of_one_name_are_refused(modules):
    with pytest.raises(gm.DuplicateEvidenceError, match="north"):
        gm.MetaGP([*modules, gm.fit_module(rows(80, seed=5), name="north")])


def test_what_is_sealed_or_absent_cannot_be_removed(modules):
    meta = gm.MetaGP([gm.MetaGP(modules[:2]).freeze(name="inner"), modules[2]])
    for name, message in ("north", "sealed.*inner"), ("west", "no module 'west'"):
        with pytest.raises(gm.ArgumentError, match=message):
            meta.remove(name)
    assert [module.name for module in meta.remove("inner").modules] == ["east"]


def framed(columns, seed):
    X, y = rows(100, inputs=len(columns), seed=seed)
    return pd.DataFrame(X, columns=list(columns)), y


def test_columns_are_matched_by_name():
    first, (X, y) = gm.fit_module(framed("ab", 0)), framed("ab", 1)
    options = {"kernel": matern(), "hyperparameters": "fixed", "inducing_variable": X[:9] + 0.01}
    straight = gm.fit_module((X, y), **options)
    swapped = gm.fit_module(
        (X[["b", "a"]], y), **options | {"inducing_variable": X[["b", "a"]][:9] + 0.01}
    )
    assert_same(gm.MetaGP([first, straight]), gm.MetaGP([first, swapped]), X, method="predict_y")
    np.testing.assert_allclose(
        *(gm.ensemble_predict([first, own], X, "rbcm") for own in (straight, swapped))
    )


CLASHES = {
    "columns": [(framed("ab", 0), None), (framed("ac", 1), None)],
    "column counts": [(rows(60), None), (rows(60, inputs=2), None)],
    "links": [(labels(60), Bernoulli), (labels(60), likelihoods.Bernoulli)],
    "class order": [(labels(60), Bernoulli), (labels(60), lambda: Bernoulli((1, 0)))],
    "class counts": [(labels(60), lambda: Categorical(3)), (labels(60), lambda: Categorical(4))],
    "families": [(drawn("Poisson", 60), likelihoods.Poisson), (drawn("Poisson", 60), None)],
}


@pytest.mark.parametrize("clash", CLASHES)
def test_modules_that_disagree_are_refused(clash):
    first, second = (
        gm.fit_module(data, likelihood=make and make(), name=name)
        for (data, make), name in zip(CLASHES[clash], ["first", "second"])
    )
    for blend in lambda: gm.MetaGP([first, second]), lambda: gm.MetaGP([first]).add([second]):
        with pytest.raises(gm.IncompatibleModulesError, match="second"):
            blend()


def test_a_default_output_name_beside_a_named_one_is_refused(modules):
    with pytest.raises(gm.IncompatibleModulesError, match="output="):
        gm.MetaGP([modules[0], gm.fit_module(rows(60), output="price")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modules": []}, "modules"),
        ({"modules": ["north.gpm"]}, r"modules\[0\]"),
        ({"kernel": "rbf"}, "kernel"),
        ({"kernel": matern(lengthscales=[1.0, 1.0])}, "lengthscales"),
        ({"likelihood": Bernoulli()}, "likelihood"),
        ({"likelihood": likelihoods.Gaussian}, "likelihood"),
        ({"mean_function": 0.0}, "mean_function"),
        ({"num_inducing": 0}, "num_inducing"),
        ({"num_inducing": 2.5}, "num_inducing"),
        ({"num_inducing": 3, "inducing_variable": line(0, 4, 5)}, "num_inducing"),
        ({"inducing_variable": np.ones((4, 2))}, "inducing_variable"),
        ({"num_latent_gps": 0}, "num_latent_gps"),
        ({"num_data": -1}, "num_data"),
    ],
)
def test_a_bad_option_of_a_meta_is_named(modules, options, message):
    with pytest.raises(gm.ModularError, match=message):
        gm.MetaGP(**{"modules": modules} | options)
