"""The few array operations that a formula needs to be written once for NumPy and TensorFlow."""

from types import SimpleNamespace
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from .linalg import cholesky, invert_lower

Ops: TypeAlias = SimpleNamespace

NUMPY = Ops(
    constant=np.asarray,
    log=np.log,
    exp=np.exp,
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
    diagonal=lambda matrices: np.einsum("...ii->...i", matrices),
    eye_like=lambda matrices: np.eye(matrices.shape[-1]),
    shape=np.shape,
    stack=np.stack,
    reshape=np.reshape,
    split=np.split,
    eigh=np.linalg.eigh,
    # The inverse of the Cholesky factor.
    whitener=lambda covariance: invert_lower(cholesky(covariance)),
)
TENSORFLOW = Ops(
    constant=lambda array: tf.constant(array, tf.float64),
    log=tf.math.log,
    exp=tf.exp,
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
    diagonal=tf.linalg.diag_part,
    eye_like=lambda matrices: tf.eye(tf.shape(matrices)[-1], dtype=tf.float64),
    shape=tf.shape,
    stack=tf.stack,
    reshape=tf.reshape,
    split=tf.split,
    eigh=tf.linalg.eigh,
    whitener=lambda covariance: tf.linalg.triangular_solve(
        tf.linalg.cholesky(covariance), tf.linalg.diag(tf.ones_like(covariance[..., 0]))
    ),
)
