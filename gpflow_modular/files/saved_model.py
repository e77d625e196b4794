"""Export a model's prediction as a TensorFlow SavedModel."""

import keyword
import os
import re
import uuid
from dataclasses import replace

import numpy as np
import tensorflow as tf

from ..aliases import PathLike
from ..data.columns import Column
from ..data.targets import keys_of
from ..errors import ArgumentError
from ..prediction.predictor import Predictor
from ..prediction.snapshot import Snapshot
from ..prediction.tensors import CellReader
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
    (graph, likelihood), columns = snapshot.constants(), snapshot.columns
    # Marginals need only the latents that reach each function, and so a much smaller graph.
    reaching = replace(graph.conditional, latents_of=snapshot.conditional.latents_of)
    graph = replace(graph, conditional=reaching)
    reader, keys = CellReader(columns, snapshot.gp.Z), keys_of(snapshot.structure.given)
    spec = tf.TensorSpec([None, columns.count], tf.float64, "X")

    # Traced once, for both signatures and for batches of any size.
    @tf.function(input_signature=[spec], autograph=False)
    def rows(cells: tf.Tensor) -> list[tf.Tensor]:
        mean, var = reader.predict_f(cells, graph.marginals, graph.conditional.mean)
        X = reader.for_likelihood(cells, keys)
        return [*likelihood.predict_mean_and_var(X, mean, var), mean, var]

    def predict(cells: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.control_dependencies(_checks(cells, snapshot)):
            outputs = graph.in_chunks(rows, tf.identity(cells))
        return dict(zip(["mean", "variance", "f_mean", "f_variance"], outputs))

    def by_name(*vectors: tf.Tensor) -> dict[str, tf.Tensor]:
        cells = [
            _codes(vector, name, column) if vector.dtype == tf.string else vector
            for vector, name, column in zip(vectors, names, columns.each)
        ]
        return predict(tf.stack(cells, 1))

    signatures = {
        "serving_default": tf.function(predict, autograph=False).get_concrete_function(spec)
    }
    if names := columns.names or ():
        types = [tf.string if c.levels and not c.numbered else tf.float64 for c in columns.each]
        specs = [tf.TensorSpec([None], *pair) for pair in zip(types, _argument_names(names))]
        signatures["by_name"] = tf.function(by_name, autograph=False).get_concrete_function(*specs)
    return signatures


def _checks(cells: tf.Tensor, snapshot: Snapshot) -> list[tf.Tensor]:
    columns = snapshot.columns
    may_be_empty = [columns.takes_empty or column.kind != "number" for column in columns.each]
    checks = []
    for targets in snapshot.structure.given:
        assert targets.column is not None
        may_be_empty[position := columns.position(targets.column)] = False
        given, message = (
            cells[:, position],
            f"Column {targets.column!r} must be {targets.column_support}",
        )
        if targets.column_support != "real":
            defined = tf.math.log if targets.column_support == "positive" else tf.sqrt
            checks.append(tf.debugging.check_numerics(defined(given), message))
    filled = (
        tf.where(tf.math.is_nan(cells) & may_be_empty, tf.zeros_like(cells), cells)
        if any(may_be_empty)
        else cells
    )
    return [tf.debugging.check_numerics(filled, "X must be finite"), *checks]


def _codes(labels: tf.Tensor, name: str, column: Column) -> tf.Tensor:
    """NaN for an empty text, and -1 for an unknown level. A misspelt one is refused."""

    def fold(texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.lower(tf.strings.regex_replace(texts, r"[\s\p{Z}]", ""), "utf-8")

    known, folded = tf.constant(column.labels), fold(labels)
    hit = labels[:, None] == known
    near = tf.reduce_any((folded[:, None] == fold(known)) & ~hit)
    message = f"A level of column {name!r} differs from a known one only in case or spaces."
    with tf.control_dependencies([tf.debugging.Assert(~near, [message])]):
        codes = tf.linalg.matvec(tf.cast(hit, tf.float64), 1 + np.array(column.codes)) - 1
    return tf.where(folded == "", tf.constant(np.nan, tf.float64), codes)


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
