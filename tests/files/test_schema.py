"""Version 2 is held to its schema, and names nothing that GPflow keeps private."""

import json
import re
from pathlib import Path

import gpflow
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GRID, line, matern, rows
from test_damaged_files import ODD_VALUES, places, sealed

import gpflow_modular as gm


def opened(path):
    data = Path(path).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["__metadata__"]["content"] = json.loads(header["__metadata__"]["content"])
    return header, data[end:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schema")
    parts = [(X, y + k) for k, (X, y) in enumerate(rows(60, seed=seed) for seed in range(3))]
    meta = gm.MetaGP(gm.fit_modules(parts)).fit()
    meta.save(folder / "meta.gpm")
    meta.freeze().save(folder / "module.gpm")
    return folder


def test_no_name_is_private(tmp_path):
    kernel = gpflow.kernels.Periodic(matern(active_dims=[0])) + gpflow.kernels.Linear()
    likelihood = gpflow.likelihoods.MultiClass(3)
    model = gm.ModularSVGP(kernel, likelihood, line(0, 4, 4), num_latent_gps=3)
    model.save(tmp_path / "model.gpm", allow_disclosure=True)
    text = json.dumps(opened(tmp_path / "model.gpm")[0]["__metadata__"]["content"])
    assert "active_dims" in text and not re.search(r'"_\w+"', text)
    np.testing.assert_allclose(
        gm.load(tmp_path / "model.gpm").predict_y(GRID), model.predict_y(GRID)
    )


@pytest.mark.parametrize(
    "field, value, cause",
    [
        ("name", 3, r"str.*\$.name"),
        ("withheld", -1, r">= 0.*withheld"),
        ("extra", 0, "unknown field"),
    ],
)
def test_a_wrong_field_is_named(folder, field, value, cause):
    header, numbers = opened(folder / "module.gpm")
    header["__metadata__"]["content"]["record"][field] = value
    (folder / "edited.gpm").write_bytes(sealed(header, numbers))
    with pytest.raises(gm.FileFormatError, match=cause):
        gm.load(folder / "edited.gpm")


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.sampled_from(["module", "meta"]), st.randoms(use_true_random=True))
def test_edited_content_is_refused_or_gives_a_model_that_works(folder, kind, random):
    header, numbers = opened(folder / f"{kind}.gpm")
    container, key = random.choice(list(places(header["__metadata__"]["content"])))
    container[key] = random.choice(ODD_VALUES)
    (folder / "edited.gpm").write_bytes(sealed(header, numbers))
    try:
        model = gm.load(folder / "edited.gpm")
    except (gm.FileFormatError, gm.UnregisteredClassError):
        return
    assert np.isfinite(model.predict_y(GRID)).all() and repr(model)
