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


@pytest.mark.parametrize("name", EXPECTED)
def test_an_old_file_predicts_as_it_did(name, tmp_path):
    expected, model = EXPECTED[name], gm.load(FIXTURES / name)
    X = pd.DataFrame(expected["X"])
    assert type(model).__name__ == expected["type"]
    assert list(model.outputs) == expected["outputs"]
    model.save(tmp_path / name, allow_disclosure="exact" in name)
    for own in model, gm.load(tmp_path / name):
        assert_same(own.predict_y(X), expected["predict_y"], 1e-8)
        assert_same(own.predict_f(X), expected["predict_f"], 1e-8)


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
