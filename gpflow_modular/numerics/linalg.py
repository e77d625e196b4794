"""Batched linear algebra in which one failed matrix does not stop the others."""

import numpy as np
from scipy.linalg import lapack

from ..aliases import Array


def T(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def diagonal(matrices: Array) -> Array:
    """A writable view of the diagonals."""
    return np.einsum("...ii->...i", matrices)


def cholesky(matrices: Array) -> Array:
    """Lower factors, with NaN for each matrix that is not positive definite."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full_like(matrices, np.nan)
        return np.concatenate([cholesky(half) for half in np.array_split(matrices, 2)])


def invert_lower(L: Array) -> Array:
    """Invert triangular matrices by halves, which leaves all the work to matrix products."""
    size = L.shape[-1]
    if size == 1:
        return 1 / L
    if size <= 128 and L.size <= size**3:  # few enough that a call for each beats the recursion
        inverses = [lapack.dtrtri(matrix.T)[0].T for matrix in L.reshape(-1, size, size)]
        return np.reshape(inverses, L.shape)
    half = size // 2
    inverse = np.zeros_like(L)
    top = inverse[..., :half, :half] = invert_lower(L[..., :half, :half])
    bottom = inverse[..., half:, half:] = invert_lower(L[..., half:, half:])
    inverse[..., half:, :half] = -bottom @ (L[..., half:, :half] @ top)
    return inverse


def inverse_root(precision: Array) -> Array:
    """The lower `root` with `root rootᵀ = precision⁻¹`."""
    flipped = invert_lower(cholesky(precision[..., ::-1, ::-1]))
    return np.ascontiguousarray(T(flipped)[..., ::-1, ::-1])


def padded_size(size: int) -> int:
    """`size` rounded up by at most a quarter, so that similar sizes share a batch."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step
