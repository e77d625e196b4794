"""Private modules: the guarantee first, then what they are good for."""

import dataclasses
import json
import pickle
from decimal import Decimal

import gpflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import gpflow_modular as gm
from gpflow_modular.privacy.differential import release
from gpflow_modular.privacy.differential.axes import input_axis
from gpflow_modular.privacy.differential.basis import Basis
from gpflow_modular.privacy.differential.release import SENSITIVITY, exact_sums

DAYS = pd.Timestamp("2020-01-01"), pd.Timestamp("2021-01-01")
BOUNDS = {"age": (20, 80), "ward": ["east", "north", "west"], "seen": DAYS, "score": (-4, 6)}
INPUTS = ["age", "ward", "seen"]


def budget(epsilon=1.0, **changes):
    return gm.Privacy(epsilon, 1e-5, BOUNDS | changes)


def truth(X):
    season = (X.seen - DAYS[0]).dt.days / 366
    return np.sin(X.age / 10).fillna(2) + 1.0 * (X.ward == "north") + season


def site(seed, rows=4000, empty=0.0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": np.where(random.random(rows) < empty, np.nan, random.uniform(25, 75, rows)),
            "ward": random.choice(BOUNDS["ward"], rows),
            "seen": DAYS[0] + pd.to_timedelta(random.integers(0, 366, rows), "D"),
        }
    )
    return X, (truth(X) + random.normal(0, 0.5, rows)).rename("score")


def error(model, X):
    return gm.metrics.rmse(truth(X), model.predict_f(X)[0])


@pytest.fixture(autouse=True)
def seeded_noise(request, monkeypatch):
    """OpenDP takes no seed, so tests of accuracy draw noise of its scale from NumPy."""
    if "real_noise" not in request.fixturenames:
        monkeypatch.setattr(release, "mechanism", seeded())


@pytest.fixture
def real_noise():
    """Asks for OpenDP's own."""


def seeded(real=release.mechanism):
    random = np.random.default_rng(0)

    def mechanism(epsilon, delta):
        sd = real(epsilon, delta)[1]
        return lambda sums: sums + random.normal(0, sd, len(sums)), sd

    return mechanism


@pytest.fixture(scope="module")
def modules():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(release, "mechanism", seeded())
        return gm.fit_modules({k: site(k, empty=0.1) for k in range(4)}, privacy=budget())


@pytest.fixture(scope="module")
def meta(modules):
    return gm.MetaGP(modules).fit()


def sums_of(X, y):
    """What `fit_module` hands to the mechanism."""
    handed = []

    def spy(epsilon, delta):
        handed.append(None)
        return lambda sums: handed.append(sums) or 1 / 0, 1.0

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(release, "mechanism", spy)
        gm.fit_module((X, y), privacy=budget())
    assert len(handed) == 2
    return handed[1]


wild = st.floats() | st.text(max_size=4) | st.none() | st.booleans() | st.sampled_from([20, 80])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(wild, wild | st.sampled_from(BOUNDS["ward"]), wild | st.sampled_from(DAYS), wild)
def test_any_one_row_moves_the_sums_by_at_most_the_sensitivity(age, ward, seen, score):
    X, y = site(0, 30, empty=0.2)
    more = X.assign(score=y).astype(object)
    more.loc[30] = pd.Series([age, ward, seen, score], list(more), object)
    change = sums_of(more[INPUTS], more.score) - sums_of(X, y)
    assert np.linalg.norm(change.astype(float)) <= SENSITIVITY


ODD_CELLS = [
    *(pd.Timestamp("2020-03-01 09:30"), np.timedelta64(3, "h"), 1j, b"Jos\xe9", "Jos\udce9"),
    *(Decimal("sNaN"), pd.Interval(1, 2), [1, 2], np.ma.masked, pd.NaT, pd.NA, 10**400),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bound", [(0, 1e10), ["2020-01-01", "2020-01-02"], [1, 2, 3]])
@pytest.mark.parametrize(
    "column", [pd.Series([1, 2, 3]), pd.Series(pd.date_range("2020", periods=3))]
)
def test_an_odd_cell_changes_no_other_and_is_not_remarked_on(bound, column):
    axis = input_axis(gm.Privacy(1, 1e-5, {0: bound}).bounds[0])
    for cell in ODD_CELLS:
        cells = np.append(column.astype(object), None)
        cells[-1] = cell
        cells = pd.Series(cells).infer_objects() if cell is ODD_CELLS[0] else cells
        np.testing.assert_array_equal(axis.read(cells)[:3], axis.read(column))


def test_parts_whose_borders_come_from_the_rows_are_refused():
    with pytest.raises(gm.ArgumentError, match="borders"):
        gm.fit_modules(gm.partition(site(0, 100)), privacy=budget())


def test_a_sites_level_does_not_pass_for_an_effect():
    random, parts = np.random.default_rng(0), []
    for share in 0.1, 0.3, 0.7, 0.9:
        X = pd.DataFrame({"treated": random.random(5000) < share})
        parts.append((X, random.normal(share, 0.5, 5000)))
    privacy = gm.Privacy(1, 1e-5, {"treated": [False, True], "y": (-2, 3)})
    found = gm.MetaGP(gm.fit_modules(parts, privacy=privacy)).fit().effect(X, "treated", [0, 1])
    assert -0.1 < found.lower.item() < 0.01 and -0.01 < found.upper.item() < 0.1


@pytest.mark.parametrize("numbers", [1, 2, 12])
def test_the_worst_rows_all_but_reach_the_sensitivity(numbers):
    bounds = dict.fromkeys(range(numbers), (0, 1)) | {numbers: list("abcde")}
    basis, random = Basis.of(gm.Privacy(1, 1e-5, bounds), list(bounds)), np.random.default_rng(0)
    corners = random.choice([-1, 1, np.nan, 0.3], (300, numbers))
    cells = np.column_stack([corners, random.choice([0, 4, np.nan], 300)])
    norms = [np.linalg.norm(exact_sums(basis, row[None], np.ones(1)) * 1.0) for row in cells]
    assert 0.99 * SENSITIVITY < min(norms) <= max(norms) <= SENSITIVITY


@pytest.mark.parametrize("epsilon", [0.1, 1.0, 8.0])
def test_the_noise_is_what_the_gaussian_mechanism_needs(real_noise, epsilon):
    add_noise, scale = release.mechanism(epsilon, 1e-5)
    assert np.std(add_noise(np.zeros(4000, np.int64))) == pytest.approx(scale, rel=0.1)
    mu = SENSITIVITY / scale  # Balle and Wang's exact curve
    tails = stats.norm.cdf(-epsilon / mu + np.array([mu, -mu]) / 2)
    assert 1e-7 < tails[0] - np.exp(epsilon) * tails[1] <= 1e-5


def test_the_seed_does_not_reach_the_noise(real_noise):
    first, second = (gm.fit_module(site(0, 50), privacy=budget(), seed=3) for _ in range(2))
    assert np.mean(first.release.sums == second.release.sums) < 0.01
    assert first.name != second.name


def test_a_file_depends_on_the_rows_only_through_the_noisy_sums(monkeypatch, tmp_path):
    sums, scale = sums_of(*site(0)), release.mechanism(1.0, 1e-5)[1]
    monkeypatch.setattr(release, "mechanism", lambda *_: (lambda _: sums, scale))
    X, y = site(1, 7, empty=0.5)
    unrelated = X.assign(ward="isolation", age=["?", 1e9, *X.age[2:]]), y * 1e6
    for name, data in ("a", site(0)), ("b", unrelated), ("c", (X[:0], y[:0])):
        gm.fit_module(data, privacy=budget()).save(tmp_path / name)
    # The keys of a header come in any order, which its checksum follows.
    files = [path.read_bytes() for path in tmp_path.iterdir()]
    ends = [8 + int.from_bytes(file[:8], "little") for file in files]
    a, b, c = ((json.loads(file[8:end]), file[end:]) for file, end in zip(files, ends))
    for header, _ in a, b, c:
        del header["__metadata__"]["checksum"]
    assert a == b == c


def test_values_are_clipped_and_read_as_people_hold_them():
    X, y = site(0, 40)
    clean = X.assign(age=[80, 20, np.nan, *X.age[3:]], ward=[None, *X.ward[1:]])
    held = X.assign(age=[np.inf, -5, "?", *X.age[3:]], ward=["other", *X.ward[1:].str.upper()])
    held["seen"] = held.seen.astype(str)
    np.testing.assert_array_equal(sums_of(held.iloc[:, ::-1], y), sums_of(clean, y))


def test_a_merge_is_accurate_and_covers(meta):
    X, y = site(9, 2000, empty=0.1)
    table = meta.predict(X)
    assert error(meta, X) < 0.15
    assert 0.92 < np.mean((table.score_lower < y) & (y < table.score_upper)) < 0.98
    found = meta.effect(X, "ward", ["east", "north"]).iloc[0]
    assert found.lower < 1 < found.upper < found.lower + 0.5


def test_sites_are_summed_before_they_are_cleaned_up(modules, meta):
    apart = [dataclasses.replace(module, release=None) for module in modules]
    X = site(9, 2000, empty=0.1)[0]
    assert error(meta, X) < 0.9 * error(gm.MetaGP(apart).fit(), X)


def test_intervals_widen_with_the_noise():
    X = site(9, 200)[0]
    loose, tight = (gm.fit_module(site(0), privacy=budget(e)).predict_f(X)[1] for e in (8, 0.3))
    assert np.mean(tight) > 3 * np.mean(loose)


def test_add_and_remove_read_the_sums_afresh(modules):
    given = {"kernel": gpflow.kernels.Matern52(), "inducing_variable": site(9, 20, empty=0.3)[0]}
    given["kernel"].lengthscales = gpflow.Parameter([20, 2, 3e7, 2, 2, 2])
    X, three, four = site(9, 50)[0], gm.MetaGP(modules[:3], **given), gm.MetaGP(modules, **given)
    for changed, direct in (three.add(modules[3]), four), (four.remove("3"), three):
        sites = (model._plan.evidence.witnesses("score")[0].site for model in (changed, direct))
        np.testing.assert_allclose(*(site.y for site in sites))
        np.testing.assert_allclose(changed.predict_f(X)[0], direct.predict_f(X)[0], atol=0.05)


@pytest.mark.parametrize("company", ["private", "ordinary"])
def test_sites_that_are_too_small_do_no_harm(modules, company):
    others = modules if company == "private" else [gm.fit_module(site(0, 600))]
    tiny = gm.fit_modules([site(20 + k, 15) for k in range(6)], privacy=budget(0.2))
    test = site(9, 1000)
    alone, beside = (gm.metrics.nlpd(gm.MetaGP(m).fit(), test) for m in (others, others + tiny))
    assert beside < alone + 0.01


def test_a_private_module_helps_an_ordinary_one():
    X, y = site(0, 300)
    young, test = gm.fit_module((X[X.age < 45], y[X.age < 45])), site(9, 500)[0]
    private = gm.fit_module(site(1, 10_000), privacy=budget())
    assert error(gm.MetaGP([young, private]).fit(), test) < 0.2 < error(young, test)


@pytest.mark.parametrize("likelihood", [None, gpflow.likelihoods.Bernoulli()])
def test_classes(likelihood):
    X, random = site(0, 12_000)[0], np.random.default_rng(0)
    p = special.expit(2 * truth(X) - 2)
    ill = pd.Series(random.random(len(X)) < p, name="ill")
    module = gm.fit_module((X, ill), privacy=budget(ill=[False, True]), likelihood=likelihood)
    best = -np.mean(np.log(np.where(ill, p, 1 - p)))
    assert gm.metrics.nlpd(gm.MetaGP([module]).fit(), (X, ill)) < best + 0.02


def test_arrays_take_bounds_by_position():
    x = np.random.default_rng(0).uniform(0, 10, 5000)
    module = gm.fit_module((x, np.sin(x)), privacy=gm.Privacy(2, 1e-5, {0: (0, 10), "y": (-1, 1)}))
    assert gm.metrics.rmse(np.sin(x), module.predict_f(x)[0]) < 0.1


def test_the_budget_is_shown_and_saved(modules, meta, tmp_path):
    assert "epsilon=1.0, delta=1e-05" in repr(modules[0])
    assert meta.report().epsilon.tolist() == [1.0] * 4 and not meta.report().flagged.any()
    meta.save(tmp_path / "meta.gpm")
    loaded, X = gm.load(tmp_path / "meta.gpm"), site(9, 20)[0]
    assert loaded.modules[0].privacy == pickle.loads(pickle.dumps(modules[0])).privacy == budget()
    np.testing.assert_allclose(loaded.predict_y(X), meta.predict_y(X), rtol=1e-9)
    np.testing.assert_allclose(*(m.for_site("1").predict_y(X) for m in (loaded, meta)), rtol=1e-9)


def test_another_round_needs_a_budget_and_adds_it(modules, meta):
    data = site(0, empty=0.1)
    with pytest.raises(gm.ArgumentError, match="budget of its own"):
        gm.refreeze(modules[0], meta, data)
    again = gm.refreeze(modules[0], meta, data, privacy=budget(0.5))
    assert (again.name, again.privacy.epsilon, again.privacy.delta) == ("0", 1.5, 2e-5)
    assert again.release.noise < modules[0].release.noise
    with pytest.raises(gm.DuplicateEvidenceError):
        gm.MetaGP([modules[0], again.renamed("again")])
    with pytest.raises(gm.ArgumentError, match="without privacy"):
        gm.refreeze(gm.fit_module(site(0, 100)), meta, site(0, 100), privacy=budget())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 1e-5, BOUNDS), "above 0"),
        ((np.inf, 1e-5, BOUNDS), "above 0"),
        ((1, 0, BOUNDS), "between 0 and 1"),
        ((1, 1, BOUNDS), "between 0 and 1"),
        ((1, 1e-5), "each input and target"),
        ((1, 1e-5, {"age": (80, 20)}), "low below high"),
        ((1, 1e-5, {"age": (0, np.inf)}), "finite"),
        ((1, 1e-5, {"ward": ("east", "west")}), "Levels go in a list"),
        ((1, 1e-5, {"ward": ["east", "East"]}), "case or spaces"),
        ((1, 1e-5, {"ward": ["east", None]}), "without empty cells"),
        ((1, 1e-5, {"ward": "east"}), "list of levels"),
    ],
)
def test_a_bad_budget_is_refused(arguments, message):
    with pytest.raises(gm.ArgumentError, match=message):
        gm.Privacy(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"privacy": gm.Privacy(1, 1e-5, {"score": (0, 1), "age": (0, 1)})}, "column 'seen'"),
        ({"privacy": gm.Privacy(1, 1e-5, {"age": (0, 1)})}, "the target 'score'"),
        ({"privacy": budget(score=[1, 5])}, r"tuple \(low, high\)"),
        ({"privacy": 1.0}, "instance of Privacy"),
        ({"likelihood": gpflow.likelihoods.Poisson()}, "Gaussian or Bernoulli"),
        ({"likelihood": gm.likelihoods.Bernoulli()}, "classes"),
        ({"kernel": gpflow.kernels.Matern12()}, "takes no 'kernel'"),
        ({"allow_disclosure": True}, "takes no 'allow_disclosure'"),
    ],
)
def test_what_is_not_covered_says_what_to_give(options, message):
    with pytest.raises(gm.ModularError, match=message):
        gm.fit_module(site(0, 20), **{"privacy": budget()} | options)


def test_the_target_does_not_take_an_inputs_bounds():
    X = pd.DataFrame({"x": [1.0], "y": [2.0]})
    with pytest.raises(gm.ArgumentError, match="both named 'y'"):
        gm.fit_module((X, [3.0]), privacy=gm.Privacy(1, 1e-5, {"x": (0, 9), "y": (0, 9)}))


def test_a_number_matches_a_level_as_a_float32_but_not_as_a_neighbour():
    axis = input_axis([0.1, 1000001, 1000002])
    cells = np.array([np.float32(0.1), 1000002, 1000004], float)
    np.testing.assert_array_equal(axis.read(cells), [0, 2, np.nan])


def test_an_error_does_not_count_the_rows():
    X, y = site(0, 237)
    with pytest.raises(gm.PartsError) as caught:
        gm.fit_modules([(X, y[1:])], privacy=budget())
    assert "23" not in str(caught.value) and caught.value.failures[0].__suppress_context__
