"""Counts that scatter more than Poisson ones, whose noise a search would else fit as signal."""

from dataclasses import replace

import numpy as np

from ... import policy
from ...core.blocks import RowBlock
from ...core.condense import neighbouring


def tempered(blocks: list[RowBlock]) -> list[RowBlock]:
    """The rows, each counting as much less as neighbouring counts differ more than they should."""
    first = blocks[0]
    shares = np.ones(first.weight.shape[:2])
    for d, output in enumerate(first.structure.outputs):
        if output.family.is_poisson:
            seen = first.weight[:, d] > 0
            probes = np.minimum(4 * policy.echo_pairs(seen.sum(1)), seen.sum(1))
            count, other = neighbouring(first.points, seen, first.y[:, d], probes)
            exposure = (
                first.points[..., 0] ** 0
                if first.given is None or output.given is None
                else first.given[..., output.given]
            )
            a, b = neighbouring(first.points, seen, exposure, probes)
            pairs = np.count_nonzero(count + other, 1) / 2 + 1e-9  # most are found from both sides
            squares = (count * b - other * a) ** 2 / np.maximum((count + other) * a * b, 1e-300)
            dispersion = squares.sum(1) / (2 * pairs)
            clear = dispersion > 1 + policy.SIGNIFICANT * np.sqrt(2 / pairs)
            shares[clear, d] = 1 / dispersion[clear]
    if shares.min() == 1:
        return blocks
    return [replace(block, weight=block.weight * shares[..., None]) for block in blocks]
