"""A record as JSON plus one flat vector of numbers, and back."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from ..aliases import Array
from ..blueprints.blueprint import Blueprint
from ..blueprints.tree import Tree, slots_of
from ..errors import NumericalError
from . import schema
from .trees import TreeReader, branch_of, check_depth

Json: TypeAlias = Any


def encode(record: schema.Record) -> tuple[Json, Array]:
    trees: dict[Tree, int] = {}
    arrays, size = [np.zeros(0)], 0

    def stored(item: object) -> object:
        nonlocal size
        if isinstance(item, np.ndarray):
            arrays.append(item.ravel())
            size += item.size
            return schema.Slice((size - item.size, *item.shape))
        if isinstance(item, Blueprint):
            return schema.Filled(trees.setdefault(item.tree, len(trees)), item.values)
        if isinstance(item, np.generic):
            return item.item()
        raise NotImplementedError(f"A file cannot hold a {type(item).__name__}.")

    content = {"record": msgspec.to_builtins(record, enc_hook=stored)}
    content["trees"] = msgspec.to_builtins([branch_of(tree) for tree in trees], enc_hook=stored)
    numbers = np.concatenate(arrays, dtype=float)
    if not np.isfinite(numbers).all():
        raise NumericalError("The model holds NaN or infinite values, so it was not saved.")
    return content, numbers


def decode_trees(content: Json) -> list[Tree]:
    return [TreeReader().read(branch) for branch in msgspec.convert(content, list[schema.Branch])]


def decode(
    content: Json, kind: schema.Kind, trees: Sequence[Tree], numbers: Array
) -> schema.Record:
    """Raises `ValueError`, `TypeError` or `LookupError` on content that `encode` did not write."""
    indices, used = [sorted(slot.index for slot in slots_of(tree)) for tree in trees], 0

    def restored(cls: type, item: Json) -> object:
        nonlocal used
        if isinstance(item, np.ndarray):  # which a migration added
            return item
        if cls is np.ndarray:
            start, *shape = msgspec.convert(item, schema.Slice).array
            used += math.prod(shape)
            return numbers[start : start + math.prod(shape)].reshape(shape)
        filled = msgspec.convert(item, schema.Filled, dec_hook=restored)
        if indices[filled.tree] != list(range(len(filled.values))):
            raise ValueError("a tree does not match its parameters")
        return Blueprint(trees[filled.tree], filled.values)

    record = msgspec.convert(content, schema.RECORDS[kind], dec_hook=restored)
    # Arrays that shared their numbers could stand for far more than the file holds.
    if used != len(numbers) or not np.isfinite(numbers).all():
        raise ValueError("its numbers are not finite, or do not match its header")
    return record


def check_nesting(content: Json) -> None:
    level, depth = [content], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        check_depth(depth)
        level = [
            part for item in level for part in (item.values() if isinstance(item, dict) else item)
        ]
        depth += 1
