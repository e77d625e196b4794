"""Where a meta-GP must equal its one module, or pooled training."""

import gpflow
import numpy as np
import pytest
from gpflow import kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    NOISE,
    SHARED_Z,
    assert_same,
    exact_svgp,
    grid_meta,
    grid_modules,
    grid_sgpr,
    labels,
    line,
    matern,
    natural_steps,
    on_shared_grid,
    pooled,
    regions,
    rows,
)

import gpflow_modular as gm

quick = settings(max_examples=8, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 10_000)
sizes = st.lists(st.integers(1, 150), min_size=1, max_size=5)


def parts_of(sizes, seed):
    spans = np.sort(np.random.default_rng(seed).uniform(0, 4, (len(sizes), 2)))
    return [rows(size, *span, seed=seed + k) for k, (size, span) in enumerate(zip(sizes, spans))]


@pytest.mark.parametrize("gaussian", [True, False])
def test_one_converged_module_comes_back(gaussian):
    if gaussian:
        data = rows(200)
        model = exact_svgp(data, matern(), SHARED_Z)
    else:
        data = labels(200)
        model = gpflow.models.SVGP(matern(), gm.likelihoods.Bernoulli(), SHARED_Z)
        natural_steps(model, data, 20, 1.0)
    with_rows, without = gm.freeze(model, data), gm.freeze(model)
    assert with_rows.elbo == pytest.approx(float(model.elbo(data)), abs=1e-6)
    # The meta's jitter is variance that its inducing values leave unexplained, at every row.
    jitter_cost = 0.5 * gpflow.default_jitter() * 200 / NOISE if gaussian else 0
    for module, bound in (with_rows, with_rows.elbo), (without, 0.0):
        meta = grid_meta([module])
        assert_same(meta, model, atol=2e-6)
        assert_same(meta, model, atol=2e-6, method="predict_y")
        assert float(meta.elbo()) == pytest.approx(bound, abs=1e-4 + jitter_cost)


@quick
@given(sizes, seeds)
def test_gaussian_modules_on_one_grid_equal_pooled_sgpr(sizes, seed):
    parts = parts_of(sizes, seed)
    meta, sgpr = grid_meta(grid_modules(parts)), grid_sgpr(parts)
    assert_same(meta, sgpr, atol=1e-5, method="predict_y")
    assert float(meta.elbo()) == pytest.approx(float(sgpr.elbo()), abs=1e-3)


def test_an_ill_conditioned_grid_still_equals_pooled_sgpr():
    parts, Z = regions(3, 150), line(0, 4, 30)
    modules = [
        gm.freeze(gpflow.models.SGPR(part, kernels.RBF(), Z, noise_variance=NOISE))
        for part in parts
    ]
    meta = gm.MetaGP(modules, kernel=kernels.RBF(), inducing_variable=Z)
    sgpr = gpflow.models.SGPR(pooled(parts), kernels.RBF(), Z, noise_variance=NOISE)
    assert_same(meta, sgpr, atol=1e-3)
    assert float(meta.elbo()) == pytest.approx(float(sgpr.elbo()), abs=1e-2)


@quick
@given(st.sampled_from([kernels.RBF, kernels.Matern12, kernels.Matern52]), st.floats(0.1, 0.5))
def test_exact_gp_modules_equal_pooled_sgpr_under_any_kernel(family, lengthscale):
    parts = regions(2, 30)
    own = kernels.RBF(3.0, 2.0), matern(0.2, 0.1)
    modules = [
        gm.freeze(gpflow.models.GPR(part, kernel, noise_variance=NOISE))
        for part, kernel in zip(parts, own)
    ]
    kernel = family(lengthscales=lengthscale)
    meta = gm.MetaGP(modules, kernel=kernel, inducing_variable=SHARED_Z)
    sgpr = gpflow.models.SGPR(pooled(parts), kernel, SHARED_Z, noise_variance=NOISE)
    assert_same(meta, sgpr)
    assert float(meta.elbo()) == pytest.approx(float(sgpr.elbo()), abs=1e-4)


@pytest.fixture(scope="module")
def own_modules():
    return gm.fit_modules({f"part {k}": part for k, part in enumerate(regions(5, 120))})


@pytest.mark.parametrize("order", [[4, 3, 2, 1, 0], [2, 0, 4, 1, 3]])
def test_order_does_not_matter(own_modules, order):
    shuffled = [own_modules[k] for k in order]
    assert_same(gm.MetaGP(own_modules), gm.MetaGP(shuffled), method="predict_y")
    first, second = gm.MetaGP(own_modules).fit(), gm.MetaGP(shuffled).fit()
    assert_same(first, second, atol=1e-5, method="predict_y")
    assert float(first.elbo()) == pytest.approx(float(second.elbo()), abs=1e-4)


@pytest.mark.parametrize("fan_in", [2, 3, 64])
def test_a_pyramid_on_one_grid_equals_the_flat_merge(fan_in):
    modules, options = grid_modules(regions(9, 40)), on_shared_grid()
    gpflow.set_trainable(options["kernel"], False)
    options["inducing_variable"] = gpflow.inducing_variables.InducingPoints(SHARED_Z)
    gpflow.set_trainable(options["inducing_variable"], False)
    top, flat = gm.merge(modules, fan_in=fan_in, **options), grid_meta(modules)
    assert len(top.modules) <= fan_in
    assert_same(top, flat, method="predict_y")
    assert float(top.elbo()) == pytest.approx(float(flat.elbo()), abs=1e-4)


def test_add_equals_building_anew_and_remove_undoes_it(own_modules):
    before = grid_meta(own_modules[:3])
    bound = float(before.elbo())
    grown = before.add(own_modules[3:])
    assert_same(grown, grid_meta(own_modules), method="predict_y")
    shrunk = grown.remove("part 3").remove("part 4")
    assert_same(shrunk, before, method="predict_y")
    assert float(shrunk.elbo()) == pytest.approx(bound, abs=1e-4)
    assert (len(before.modules), float(before.elbo())) == (3, bound)
    assert grown.kernel is not before.kernel


def test_a_module_plus_new_rows_equals_pooled_and_counts_them_once():
    old, new, later = rows(500), rows(20, seed=1), rows(60, seed=2)
    module, other = grid_modules([old, later])
    site = module.sites[0].y.copy()
    meta, sgpr = grid_meta([module]), grid_sgpr([old, new])
    alone = float(meta.elbo())
    for _ in range(2):
        assert_same(meta.fit(new), sgpr, atol=2e-6)
    assert float(meta.elbo(new)) == pytest.approx(float(sgpr.elbo()), abs=1e-3)
    np.testing.assert_array_equal(module.sites[0].y, site)

    assert_same(grid_meta([meta.freeze()]), sgpr, atol=1e-5)
    assert_same(grid_meta([meta.freeze(new)]), sgpr, atol=1e-5)
    assert_same(meta.add([other]), grid_sgpr([old, new, later]), atol=1e-5)
    assert_same(meta.add([other]).remove(other.name), sgpr, atol=1e-5)
    assert float(meta.fit().elbo()) == pytest.approx(alone)
