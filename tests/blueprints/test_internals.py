"""The private names of TensorFlow and GPflow: used in one file, and doing what it relies on."""

import re
from pathlib import Path

import gpflow
import numpy as np
import tensorflow as tf

import gpflow_modular as gm
from gpflow_modular.blueprints.build import sketch
from gpflow_modular.blueprints.internals import PartlySaved, attributes, is_taped


def test_no_other_file_uses_one():
    private = re.compile(
        r"tensorflow\.python|\b(gpflow|tf|tfp)(\.\w+)*\._[a-z]|_active_dims|_trackable"
    )
    files = Path(gm.__file__).parent.rglob("*.py")
    using = {path.name for path in files if private.search(path.read_text("utf-8"))}
    assert using == {"internals.py", "migration.py"}


def test_a_tape_is_noticed():
    with tf.GradientTape():
        assert is_taped()
    assert not is_taped()


def test_attributes_go_by_public_names_and_come_back():
    kernel = gpflow.kernels.Periodic(gpflow.kernels.Matern32(active_dims=[1]))
    assert set(attributes(kernel.base_kernel)) == {"active_dims", "variance", "lengthscales"}
    X = np.random.default_rng(0).normal(size=(4, 2))
    np.testing.assert_array_equal(sketch(type(kernel), **attributes(kernel))(X), kernel(X))
    link = gpflow.likelihoods.RobustMax(3)
    assert not [name for name in attributes(link) if name.startswith("_")]
    assert vars(sketch(type(link), **attributes(link))).keys() == vars(link).keys()


def test_an_attribute_can_stay_out_of_a_checkpoint(tmp_path):
    class Partly(PartlySaved, tf.Module):
        def __init__(self):
            self.kept, self.spare = tf.Variable(1.0), tf.Variable(2.0)

        def _left_out(self, of_checkpoint):
            return ["spare"]

    path = tf.train.Checkpoint(model=Partly()).save(tmp_path / "partly")
    names = " ".join(name for name, _ in tf.train.list_variables(path))
    assert "kept" in names and "spare" not in names
