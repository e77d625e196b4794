"""Files of every released format version load for good. Never write these fixtures again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from deploy_cases import assert_same

import gpflow_modular as gm

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPECTED = {
    name: expected
    for path in sorted(FIXTURES.glob("v*-expected.json"))
    for name, expected in json.loads(path.read_text()).items()
}


DEVIATING = [name for name, expected in EXPECTED.items() if expected.get("deviations")]


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in DEVIATING])
def test_an_old_file_predicts_as_it_did(name, tmp_path):
    expected, model = EXPECTED[name], gm.load(FIXTURES / name)
    X = pd.DataFrame(expected["X"])
    assert type(model).__name__ == expected["type"]
    assert list(model.outputs) == expected["outputs"]
    model.save(tmp_path / name, allow_disclosure="exact" in name)
    for own in model, gm.load(tmp_path / name):
        assert_same(own.predict_y(X), expected["predict_y"], 1e-8)
        assert_same(own.predict_f(X), expected["predict_f"], 1e-8)


@pytest.mark.parametrize("name", DEVIATING)
def test_old_deviations_keep_every_module_and_are_fitted_again(name, tmp_path):
    expected, model = EXPECTED[name], gm.load(FIXTURES / name)
    X, (mean, variance) = pd.DataFrame(expected["X"]), expected["predict_f"]
    assert type(model).__name__ == expected["type"]
    assert np.all(np.abs(model.predict_f(X)[0] - mean) < 1.5 * np.sqrt(variance))
    modules = getattr(model, "modules", ())
    assert [module.name for module in modules] == expected.get("modules", [])
    assert all(np.isfinite(module.predict_y(X)).all() for module in modules)
    model.save(tmp_path / name)
    assert_same(gm.load(tmp_path / name).predict_y(X), model.predict_y(X))


def test_old_deviations_still_know_their_sites_and_their_last_rows():
    X, frozen = pd.DataFrame({"x": [3.0]}), gm.load(FIXTURES / "v2-deviating-frozen.gpm")
    found = [gm.MetaGP([frozen]).fit().predict(X, site=f"site {k}").heat_mean[0] for k in range(3)]
    np.testing.assert_allclose(found, np.sin(3) + np.arange(3), atol=0.15)
    with_rows = gm.load(FIXTURES / "v2-rows-meta.gpm")
    assert len(with_rows.add([]).modules) == 3 and len(with_rows.fit().add([]).modules) == 2


@pytest.mark.parametrize("name", ["v1-meta.gpm", "v2-dropped-meta.gpm", "v2-unfitted-meta.gpm"])
def test_an_old_plain_meta_gp_becomes_a_mixed_model_when_it_is_fitted(name):
    meta = gm.load(FIXTURES / name)
    assert "deviations=False" in repr(meta) and "deviations=True" in repr(meta.fit())


def test_an_old_modules_site_still_holds_its_evidence():
    module = gm.load(FIXTURES / "v1-module.gpm")
    meta = gm.MetaGP(
        [module],
        kernel=module.kernel,
        mean_function=module.mean_function,
        inducing_variable=module.Z,
    )
    expected = EXPECTED["v1-module.gpm"]
    assert_same(meta.predict_f(pd.DataFrame(expected["X"])), expected["predict_f"], 1e-3)


def test_an_old_meta_can_still_be_changed():
    meta = gm.load(FIXTURES / "v1-meta.gpm")
    assert list(meta.report().index) == ["north", "south", "deeds", "traffic"]
    bound = meta.remove("south").add(meta.modules[1]).elbo()
    assert np.isclose(bound, EXPECTED["v1-meta.gpm"]["elbo"], atol=1e-4)
