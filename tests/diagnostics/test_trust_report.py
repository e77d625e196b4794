"""`MetaGP.report()`."""

import gpflow
import numpy as np
import pytest
from deploy_cases import GRID, team_meta, team_modules, wave, wave_meta
from scipy import special

import gpflow_modular as gm

SPOILED = 10


def signal(x):
    return np.sin(x) + 0.5 * np.sin(2.3 * x + 1)


def twenty(seed, split, kind, fault=lambda f: f):
    """A fitted meta-GP of 20 modules, of which one saw `fault(f)` in place of `f`."""
    rng, parts, rows = np.random.default_rng(seed), {}, 250
    for k in range(20):
        x = rng.uniform(0, 20, rows) if split == "random" else rng.uniform(k, k + 1, rows)
        f = fault(signal(x)) if k == SPOILED else signal(x)
        noisy = f + 0.2 * rng.normal(size=rows), rng.random(rows) < special.expit(2 * f)
        parts[f"site{k}"] = x, noisy[kind == "binary"]
    likelihood = gm.likelihoods.Bernoulli() if kind == "binary" else None
    return gm.MetaGP(gm.fit_modules(parts, likelihood=likelihood)).fit()


@pytest.mark.parametrize("kind", ["real", "binary"])
@pytest.mark.parametrize("split", ["random", "regional"])
class TestAmongTwenty:
    @pytest.mark.parametrize("fault", [lambda f: f + 2, np.negative], ids=["shifted", "flipped"])
    def test_the_bad_module_ranks_first_and_is_flagged(self, split, kind, fault):
        report = twenty(0, split, kind, fault).report()
        assert report.conflict.idxmax() == f"site{SPOILED}"
        assert list(report.index[report.flagged]) == [f"site{SPOILED}"]

    def test_clean_scores_are_about_standard_normal(self, split, kind):
        reports = [twenty(seed, split, kind).report() for seed in range(3)]
        scores = np.concatenate([report.conflict for report in reports])
        assert not any(report.flagged.any() for report in reports)
        assert abs(scores.mean()) < 0.6 and 0.6 < scores.std() < 1.4


def test_two_neighbours_that_contradict_only_each_other_are_both_flagged():
    parts = {f"site{k}": wave(k, 200, k, k + 1) for k in range(8)}
    X, y = parts["site3"]
    parts["site3"] = X, y + 2 * (X[:, 0] - 3) ** 2
    meta = gm.MetaGP(gm.fit_modules(parts), kernel=gpflow.kernels.Matern32(lengthscales=1.0))
    report = meta.report()
    assert list(report.index[report.flagged]) == ["site3", "site4"]


def dense_sites(meta):
    """Each module as `y = A u + e`, with `u = f(Z*) − mean`, and the covariance `Z*` misses."""
    Z, kernel = meta.inducing_variable.Z.numpy(), meta.kernel
    K = kernel(Z).numpy() + 1e-6 * kernel.variance.numpy() * np.eye(len(Z))
    sites = []
    for module in meta.modules:
        (site,) = module.sites
        cross = site.R @ kernel(site.Z, Z).numpy()
        A, whole = np.linalg.solve(K, cross.T).T, site.R @ kernel(site.Z).numpy() @ site.R.T
        y = site.y - site.R @ meta.mean_function(site.Z).numpy()[:, 0]
        sites.append((A, y, whole - A @ cross.T, whole))
    return K, sites


def dense_posterior(K, sites):
    S = np.linalg.inv(np.linalg.inv(K) + sum(A.T @ A for A, *_ in sites))
    return S @ sum(A.T @ y for A, y, *_ in sites), S


def test_it_equals_leaving_each_module_out():
    modules = [
        gm.fit_module(wave(k, 80 + 20 * k, 0.5 * k, 3 + 0.6 * k), num_inducing=5 + k % 3)
        for k in range(6)
    ]
    meta = gm.MetaGP(modules, kernel=gpflow.kernels.Matern52(1.5, 2.0), inducing_variable=GRID[::3])
    report, (K, sites) = meta.report(), dense_sites(meta)
    mean, S = dense_posterior(K, sites)
    assert not report.flagged.any()
    for k, (A, y, missed, whole) in enumerate(sites):
        others_mean, others_S = dense_posterior(K, sites[:k] + sites[k + 1 :])
        signal_to_noise, directions = np.linalg.eigh(whole)
        U = directions[:, signal_to_noise >= 1]
        residual, noise = U.T @ (y - A @ others_mean), np.eye(len(y))
        chi2 = residual @ np.linalg.solve(U.T @ (noise + A @ others_S @ A.T + missed) @ U, residual)
        expected = {
            "rows": 80 + 20 * k,
            "information": 0.5 * np.linalg.slogdet(np.linalg.solve(S, others_S))[1],
            "influence": np.sqrt((mean - others_mean) @ np.linalg.solve(S, mean - others_mean)),
            "unrepresented": np.trace(missed) / np.trace(whole),
        }
        assert report.iloc[k][list(expected)].to_dict() == pytest.approx(expected, rel=1e-5)
        exact = special.chdtr(len(residual), chi2)
        assert special.ndtr(report.conflict.iloc[k]) == pytest.approx(exact, abs=1e-5)


def test_a_region_that_the_inducing_points_miss_is_unrepresented():
    kernel = gpflow.kernels.RBF(lengthscales=0.5)
    report = gm.MetaGP(wave_meta().modules, kernel=kernel, inducing_variable=GRID[:9]).report()
    assert report.unrepresented["part0"] < 0.01 and report.unrepresented["part2"] > 0.99


def test_only_a_module_with_too_few_inducing_points_is_coarse():
    def module(seed, inducing):
        X, y = wave(seed, 400, 0, 18)
        return gm.fit_module((X, y), num_inducing=inducing, name=f"{seed} on {inducing}")

    meta = gm.MetaGP([module(0, 30), module(1, 4), module(2, None), module(3, 40)]).fit()
    assert meta.report().coarse.tolist() == [False, True, False, False]


def test_it_has_no_units():
    def report(x_scale, y_scale):
        parts = {str(k): wave(k) for k in range(4)}
        parts = {k: (x_scale * (X + 1700), y_scale * (y + 100)) for k, (X, y) in parts.items()}
        return gm.MetaGP(gm.fit_modules(parts)).fit().report().to_numpy(float)

    np.testing.assert_allclose(report(1e6, 1e-6), report(1, 1), atol=0.05)


def test_several_outputs_new_rows_a_lone_module_and_a_frozen_meta():
    for meta in (
        team_meta(),
        wave_meta().fit(wave(7)),
        gm.MetaGP(team_modules()[:1]),
        gm.MetaGP([team_meta().freeze(name="all")]).fit(),
    ):
        report = meta.report()
        assert list(report.index) == [module.name for module in meta.modules]
        assert report.rows.tolist() == [module.num_data for module in meta.modules]
        assert np.isfinite(report.to_numpy(float)).all() and not report.flagged.any()
        assert (report.information > 0).all()
