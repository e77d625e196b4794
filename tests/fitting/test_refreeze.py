"""Further rounds, for sites that can answer more than once."""

import gpflow
import pytest
from support import (
    NOISE,
    SHARED_Z,
    assert_same,
    grid_meta,
    grid_sgpr,
    hold_prior,
    labels,
    matern,
    on_shared_grid,
    regions,
    rows,
)

import gpflow_modular as gm
from gpflow_modular.likelihoods import Bernoulli
from gpflow_modular.metrics import nlpd

PARTS = regions(3, 100)


@pytest.fixture(scope="module")
def coarse():
    return gm.fit_modules(dict(zip("abc", PARTS)), num_inducing=2)


def next_round(modules, meta, parts, **options):
    return [gm.refreeze(module, meta, part, **options) for module, part in zip(modules, parts)]


@pytest.mark.parametrize("frozen", [False, True])
def test_one_undamped_gaussian_round_equals_pooled_sgpr(coarse, frozen):
    meta = gm.MetaGP(coarse, likelihood=gpflow.likelihoods.Gaussian(NOISE), **on_shared_grid())
    modules = next_round(coarse, meta.freeze() if frozen else meta, PARTS, damping=0)
    again, sgpr = grid_meta(modules), grid_sgpr(PARTS)
    assert [module.name for module in modules] == ["a", "b", "c"]
    assert_same(again, sgpr, atol=1e-5, method="predict_y")
    assert float(again.elbo()) == pytest.approx(float(sgpr.elbo()), abs=1e-3)


def test_ten_damped_rounds_join_sites_that_each_hold_one_class():
    (X, y), test = labels(600), labels(3000, seed=1)
    parts = [(X[y[:, 0] == label], y[y[:, 0] == label]) for label in (0, 1)]
    modules = gm.fit_modules(parts, likelihood=Bernoulli())
    meta = gm.MetaGP(modules).fit()
    whole, first = nlpd(gm.fit_module((X, y), likelihood=Bernoulli()), test), nlpd(meta, test)
    for _ in range(10):
        modules = next_round(modules, meta, parts)
        meta = gm.MetaGP(modules).fit()
    print(
        f"above pooled: {first - whole:.4f} in one pass, {nlpd(meta, test) - whole:.4f} after ten"
    )
    assert nlpd(meta, test) < whole + 0.02


def test_rounds_on_one_grid_converge_to_the_pooled_posterior():
    X, y = labels(300)
    parts = [(X[y[:, 0] == label], y[y[:, 0] == label]) for label in (0, 1)]
    modules = gm.fit_modules(parts, likelihood=Bernoulli())
    for _ in range(20):
        modules = next_round(modules, grid_meta(modules), parts)
    whole = gm.ModularSVGP(matern(), Bernoulli(), SHARED_Z)
    hold_prior(whole)
    assert_same(grid_meta(modules), whole.fit((X, y)), atol=1e-3)
    assert float(grid_meta(modules).elbo()) == pytest.approx(float(whole.elbo((X, y))), abs=0.01)


def test_one_output_of_a_multi_output_meta(tmp_path):
    parts = [rows(400), labels(400)]
    modules = [
        gm.fit_module(parts[0], output="level"),
        gm.fit_module(parts[1], output="class", likelihood=Bernoulli()),
    ]
    meta = gm.MetaGP(modules, num_inducing=12).fit()
    again = next_round(modules, meta, parts)
    again[1].save(tmp_path / "class.gpm")
    assert_same(gm.MetaGP([again[0], gm.load(tmp_path / "class.gpm")]).fit(), meta, atol=0.15)


def test_two_rounds_of_one_site_are_never_merged(coarse):
    second = gm.refreeze(coarse[0], gm.MetaGP(coarse), PARTS[0])
    with pytest.raises(gm.DuplicateEvidenceError):
        gm.MetaGP({"old": coarse[0], "new": second})
    assert len(gm.MetaGP(coarse).remove("a").add([second]).remove("a").modules) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"damping": 1.0}, "damping"),
        ({"damping": "half"}, "damping"),
        ({"module": None}, "module"),
        ({"meta": "meta.gpm"}, "meta"),
        ({"data": rows(10)}, "rows"),
    ],
)
def test_a_bad_argument_of_refreeze_is_named(coarse, change, message):
    with pytest.raises(gm.ModularError, match=message):
        gm.refreeze(**{"module": coarse[0], "meta": gm.MetaGP(coarse), "data": PARTS[0]} | change)
