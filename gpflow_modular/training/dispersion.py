"""Counts that scatter more than Poisson ones, whose noise a search would else fit as signal."""

from dataclasses import replace

import numpy as np
from gpflow import likelihoods

from ..engine.blocks import Rows
from ..engine.sites import echo_pairs, neighbouring
from .levels import SIGNIFICANT


def tempered(blocks: list[Rows]) -> list[Rows]:
    """The rows, each counting as much less as neighbouring counts differ more than they should."""
    first = blocks[0]
    shares = np.ones(first.weight.shape[:2])
    for d, output in enumerate(first.structure.outputs):
        if output.node.cls is likelihoods.Poisson:
            seen = first.weight[:, d] > 0
            probes = np.minimum(4 * echo_pairs(seen.sum(1)), seen.sum(1))
            own, other = neighbouring(first.points, seen, first.y[:, d], probes)
            pairs = np.count_nonzero(own + other, 1) / 2 + 1e-9  # most are found from both sides
            dispersion = np.sum((own - other) ** 2 / np.maximum(own + other, 1), 1) / (2 * pairs)
            clear = dispersion > 1 + SIGNIFICANT * np.sqrt(2 / pairs)
            shares[clear, d] = 1 / dispersion[clear]
    if shares.min() == 1:
        return blocks
    return [replace(block, weight=block.weight * shares[..., None]) for block in blocks]
