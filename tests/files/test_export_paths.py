"""An export changes its own files, wherever they are, and nothing else."""

import os
from pathlib import Path

import check_shapes
import gpflow
import numpy as np
import pytest
import tensorflow as tf
from deploy_cases import GRID, wave, wave_meta, wave_svgp

import gpflow_modular as gm

gfile = tf.io.gfile


def assert_serves(path, model):
    answer = tf.saved_model.load(path).signatures["serving_default"](X=tf.constant(GRID))
    np.testing.assert_allclose(answer["mean"], model.predict_y(GRID)[0], atol=1e-9)


@pytest.mark.parametrize("scheme", ["", "file://", "ram://"])
def test_a_second_export_keeps_the_files_beside_the_first(scheme, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent = f"ram://{tmp_path.name}/models" if scheme == "ram://" else f"{scheme}{tmp_path}/models"
    path, first, second = f"{parent}/1", wave_meta(), wave_svgp()
    gm.export_saved_model(first, path)
    assert_serves(path, first)
    mine = [f"{path}/{name}" for name in ("notes", "assets.extra/warm", "assets/a", "variables/b")]
    for name in mine:
        gfile.makedirs(os.path.dirname(name))
        tf.io.write_file(name, "mine")
    gm.export_saved_model(second, f"{path}/")
    assert_serves(path, second)
    assert [tf.io.read_file(name).numpy() for name in mine] == [b"mine"] * 4
    assert gfile.listdir(parent) == ["1"]
    assert os.listdir(tmp_path) == ([] if scheme == "ram://" else ["models"])


def test_a_url_of_other_things_is_left_alone():
    tf.io.write_file("ram://others/notes", "mine")
    for path in "ram://others", "ram://others/notes":
        with pytest.raises(gm.ArgumentError, match="left alone"):
            gm.export_saved_model(wave_meta(), path)
    assert gfile.listdir("ram://others") == ["notes"]


@pytest.mark.parametrize(
    "path, cause", [("unknown://models/1", "cannot write"), (Path("ram://models/1"), "as text")]
)
def test_a_url_never_becomes_a_local_folder(path, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gm.ArgumentError, match=cause):
        gm.export_saved_model(wave_meta(), path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("setting", ["eager_mode_only", "enabled"])
def test_fitting_and_exporting_never_switch_shape_checks(setting, tmp_path):
    """The setting is global, so two threads that switch it and back can leave it off."""
    seen = set()

    class Watching(gpflow.kernels.Matern32):
        def K_r(self, r):
            seen.add(check_shapes.get_enable_check_shapes().value)
            return super().K_r(r)

    before = check_shapes.get_enable_check_shapes()
    check_shapes.set_enable_check_shapes(setting)
    try:
        module = gm.fit_module(wave(), kernel=Watching(), num_inducing=6)
        gm.export_saved_model(module, tmp_path / "1")
    finally:
        check_shapes.set_enable_check_shapes(before)
    assert seen == {setting}
