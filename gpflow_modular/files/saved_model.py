"""Export a model's prediction as a TensorFlow SavedModel."""

import keyword
import os
import re
import uuid

import tensorflow as tf

from ..aliases import PathLike
from ..errors import ArgumentError
from ..prediction.predictor import Predictor
from ..prediction.snapshot import Snapshot
from ..privacy.guard import guard

# A signature's inputs are the arguments of a Python method.
_RESERVED = {"self", *keyword.kwlist}
_GRAPH = tf.saved_model.SAVED_MODEL_FILENAME_PB
# Only a local file system renames a whole folder at once.
_URL = re.compile(r"\w+://")
_COLLAPSED_URL = re.compile(r"\w{2,}:/(?!/)")

gfile = tf.io.gfile


def export_saved_model(model: Predictor, path: PathLike, *, allow_disclosure: bool = False) -> None:
    """Write a SavedModel that needs neither GPflow nor this package, and holds no module.

    `serving_default(X)` takes float64 `[None, D]` and gives `mean` and `variance`, as `predict_y`
    does, and `f_mean` and `f_variance`. With named columns, `by_name` takes one vector for each.
    Times are Unix seconds. For TensorFlow Serving, end `path` in a version: `"serving/1"`.
    It may be any path of `tf.io.gfile`. Other files beside an earlier export are kept.
    """
    if not isinstance(model, Predictor):
        raise ArgumentError(
            f"model must be a MetaGP, ModularSVGP or FrozenModule, not a {type(model).__name__}."
        )
    guard("The SavedModel", model.disclosure_risks(), allow_disclosure)
    folder = _destination(path)
    signatures = _signatures(model.snapshot())
    draft = gfile.join(os.path.dirname(folder), f".{uuid.uuid4().hex}.draft")
    gfile.makedirs(os.path.dirname(folder))
    try:
        tf.saved_model.save(tf.Module(), draft, signatures)
        if _URL.match(folder) or gfile.exists(folder):
            _move_files(draft, folder)
        else:
            gfile.rename(draft, folder)
    finally:
        if gfile.exists(draft):
            gfile.rmtree(draft)


def _destination(path: PathLike) -> str:
    """The folder to write, which is absent, empty or a SavedModel."""
    folder = os.fspath(path)
    if _COLLAPSED_URL.match(folder):
        raise ArgumentError(f"{folder} is a URL that lost a slash. Pass it as text, not as a Path.")
    folder = folder.rstrip("/") if _URL.match(folder) else os.path.realpath(folder)
    try:
        taken = gfile.exists(folder) and (not gfile.isdir(folder) or gfile.listdir(folder))
    except tf.errors.UnimplementedError as error:
        raise ArgumentError(f"TensorFlow cannot write to {folder}: {error.message}") from None
    if taken and not gfile.exists(gfile.join(folder, _GRAPH)):
        raise ArgumentError(f"{folder} exists and is not a SavedModel, so it was left alone.")
    return folder


def _move_files(source: str, target: str) -> None:
    """Move a folder's files over those of the same names, and leave all others as they are."""
    gfile.makedirs(target)
    # Readers take the graph as the sign of a whole model, so it goes last.
    for name in sorted(gfile.listdir(source), key=lambda name: name == _GRAPH):
        old, new = gfile.join(source, name), gfile.join(target, name)
        if gfile.isdir(old):
            _move_files(old, new)
        else:
            gfile.rename(old, new, overwrite=True)


def _signatures(snapshot: Snapshot) -> dict[str, tf.types.experimental.ConcreteFunction]:
    graph, likelihood = snapshot.constants()

    def rows(X: tf.Tensor) -> list[tf.Tensor]:
        mean, var = graph.marginals(X)
        mean += graph.conditional.mean(X)
        return [*likelihood.predict_mean_and_var(X, mean, var), mean, var]

    def predict(X: tf.Tensor) -> dict[str, tf.Tensor]:
        X = tf.debugging.check_numerics(X, "X must be finite")
        outputs = graph.in_chunks(rows, X)
        return dict(zip(["mean", "variance", "f_mean", "f_variance"], outputs))

    spec = tf.TensorSpec([None, snapshot.columns.count], tf.float64, "X")
    signatures = {
        "serving_default": tf.function(predict, autograph=False).get_concrete_function(spec)
    }
    if names := snapshot.columns.names:
        specs = [tf.TensorSpec([None], tf.float64, key) for key in _argument_names(names)]
        by_name = tf.function(lambda *vectors: predict(tf.stack(vectors, 1)), autograph=False)
        signatures["by_name"] = by_name.get_concrete_function(*specs)
    return signatures


def _argument_names(columns: tuple[str, ...]) -> list[str]:
    """Each column's name as a signature can hold it: other characters become `_`."""
    keys = [re.sub(r"[^A-Za-z0-9_]", "_", name) for name in columns]
    keys = [key if key[:1].isalpha() and key not in _RESERVED else f"x_{key}" for key in keys]
    folded = [key.lower() for key in keys]  # TensorFlow ignores case when it looks for repeats
    for i, column in enumerate(columns):
        if folded[i] != column and folded.count(folded[i]) > 1:
            key = f"{keys[i]}_{i}"
            while key.lower() in map(str.lower, keys):
                key += "_"
            keys[i] = key
    return keys
