"""The few array operations that a formula needs to be written once for NumPy and TensorFlow."""

from types import SimpleNamespace
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from scipy import special

from ..aliases import Array
from .linalg import cholesky, invert_lower

Ops: TypeAlias = SimpleNamespace


def _add_at(array: Array, rows: Array, additions: Array) -> Array:
    np.add.at(array := array.copy(), rows, additions)
    return array


def _sigmoid(x: Array) -> Array:
    """Several times as quick as SciPy's, whose exponential is not vectorised."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


NUMPY = Ops(
    constant=np.asarray,
    log=np.log,
    exp=np.exp,
    expm1=np.expm1,
    erfc=special.erfc,
    sigmoid=_sigmoid,
    cumprod=np.cumprod,
    sqrt=np.sqrt,
    sum=np.sum,
    max=np.max,
    maximum=np.maximum,
    minimum=np.minimum,
    concatenate=np.concatenate,
    gather=lambda array, index: array[index],
    indicator=lambda condition: condition.astype(float),
    transpose=lambda matrices: matrices.swapaxes(-1, -2),
    dot=lambda left, right: np.einsum("...i,...i->...", left, right),
    column_squares=lambda matrix: np.einsum("mn,mn->n", matrix, matrix),
    diagonal=lambda matrices: np.einsum("...ii->...i", matrices),
    eye_like=lambda matrices: np.eye(matrices.shape[-1]),
    mean=np.mean,
    weighed=np.dot,
    isnan=np.isnan,
    where=np.where,
    argwhere=np.argwhere,
    add_at=_add_at,
    shape=np.shape,
    stack=np.stack,
    reshape=np.reshape,
    split=np.split,
    eigh=np.linalg.eigh,
    # The inverse of the Cholesky factor.
    whitener=lambda covariance: invert_lower(cholesky(covariance)),
)
TENSORFLOW = Ops(
    constant=lambda array: tf.convert_to_tensor(array, tf.float64),
    log=tf.math.log,
    exp=tf.exp,
    expm1=tf.math.expm1,
    erfc=tf.math.erfc,
    sigmoid=tf.sigmoid,
    cumprod=tf.math.cumprod,
    sqrt=tf.sqrt,
    sum=tf.reduce_sum,
    max=tf.reduce_max,
    maximum=tf.maximum,
    minimum=tf.minimum,
    concatenate=tf.concat,
    gather=tf.gather,
    indicator=lambda condition: tf.cast(condition, tf.float64),
    transpose=tf.linalg.matrix_transpose,
    dot=lambda left, right: tf.reduce_sum(left * right, -1),
    column_squares=lambda matrix: tf.reduce_sum(tf.square(matrix), 0),
    diagonal=tf.linalg.diag_part,
    eye_like=lambda matrices: tf.eye(tf.shape(matrices)[-1], dtype=tf.float64),
    mean=tf.reduce_mean,
    # The last axis, summed with these weights.
    weighed=lambda values, weights: tf.tensordot(values, weights, 1),
    isnan=tf.math.is_nan,
    where=tf.where,
    argwhere=tf.where,
    add_at=lambda array, rows, additions: tf.tensor_scatter_nd_add(array, rows[:, None], additions),
    shape=tf.shape,
    stack=tf.stack,
    reshape=tf.reshape,
    split=tf.split,
    eigh=tf.linalg.eigh,
    whitener=lambda covariance: tf.linalg.triangular_solve(
        tf.linalg.cholesky(covariance), tf.linalg.diag(tf.ones_like(covariance[..., 0]))
    ),
)


def ops_of(array: object) -> Ops:
    return NUMPY if isinstance(array, np.ndarray) else TENSORFLOW
