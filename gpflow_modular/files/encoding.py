"""Records of arrays and blueprints as JSON plus one flat vector of numbers, and back."""

import math
from typing import Any

import numpy as np
import tensorflow_probability as tfp
from gpflow.quadrature import NDiagGHQuadrature

from ..blueprint import Blueprint, Fixed, Node, Opaque, Slot, Tree, slots_of
from ..errors import NumericalError, UnregisteredClassError
from ..inputs import Array
from .registry import name_of, named

MOST_NESTING = 100
MOST_TREE_PARTS = 100_000
MOST_QUADRATURE_POINTS = 1_000_000
# Attributes of stock classes from which arrays are made, and so their limits.
MOST_COUNTS = {
    "num_bins": 10_000,
    "num_classes": 10_000,
    "width": 10_000,
    "num_gauss_hermite_points": 300,
}
TOO_DEEP = f"it is nested deeper than the limit of {MOST_NESTING} levels"


def encode(record: dict[str, Any]) -> tuple[dict[str, Any], Array]:
    trees: dict[Tree, int] = {}
    arrays, size = [np.zeros(0)], 0

    def walk(item: Any) -> Any:
        nonlocal size
        if isinstance(item, np.ndarray):
            arrays.append(item.ravel())
            size += item.size
            return {"array": [size - item.size, *item.shape]}
        if isinstance(item, Blueprint):
            return {"tree": trees.setdefault(item.tree, len(trees)), "values": walk(item.values)}
        if isinstance(item, dict):
            return {key: walk(value) for key, value in item.items()}
        return [walk(part) for part in item] if isinstance(item, list | tuple) else item

    content = {"record": walk(record), "trees": [_encode_tree(tree, 0) for tree in trees]}
    numbers = np.concatenate(arrays, dtype=float)
    if not np.isfinite(numbers).all():
        raise NumericalError("The model holds NaN or infinite values, so it was not saved.")
    return content, numbers


def decode(content: dict[str, Any], numbers: Array) -> dict[str, Any]:
    """Raises `ValueError`, `TypeError` or `LookupError` on content that `encode` did not write."""
    trees = [_TreeReader().read(tree, 0) for tree in content["trees"]]
    indices = [sorted(slot.index for slot in slots_of(tree)) for tree in trees]
    used = 0

    def walk(item: Any, depth: int) -> Any:
        nonlocal used
        if isinstance(item, list):
            _check_depth(depth)
            return tuple(walk(part, depth + 1) for part in item)
        if not isinstance(item, dict):
            return item
        if "array" in item:
            start, *shape = item["array"]
            if start != used or min(shape, default=0) < 0:
                raise ValueError("an array is out of place")
            used += math.prod(shape)
            return numbers[start:used].reshape(shape)
        if "tree" in item:
            values = walk(item["values"], depth + 1)
            if indices[item["tree"]] != list(range(len(values))):
                raise ValueError("a tree does not match its parameters")
            return Blueprint(trees[item["tree"]], values)
        _check_depth(depth)
        return {key: walk(value, depth + 1) for key, value in item.items()}

    record = walk(content["record"], 0)
    if used != len(numbers) or not np.isfinite(numbers).all():
        raise ValueError("its numbers are not finite, or do not match its header")
    return record


def _check_depth(depth: int) -> None:
    if depth > MOST_NESTING:
        raise ValueError(TOO_DEEP)


def _encode_tree(tree: Tree, depth: int) -> Any:
    _check_depth(depth)
    if isinstance(tree, Node):
        fields = {name: _encode_tree(part, depth + 1) for name, part in tree.fields}
        return {"class": name_of(tree.cls), "fields": fields}
    if isinstance(tree, Slot):
        transform, prior = (_encode_tree(part, depth + 1) for part in (tree.transform, tree.prior))
        return {"slot": [tree.index, transform, tree.trainable, prior, tree.prior_on]}
    if isinstance(tree, Fixed) and np.dtype(tree.dtype).kind in "fiub":
        return {"fixed": [tree.dtype, tree.shape, np.frombuffer(tree.data, tree.dtype).tolist()]}
    if isinstance(tree, tuple):
        return [_encode_tree(part, depth + 1) for part in tree]
    if tree is None or isinstance(tree, str | int | float):
        return tree
    if not callable(tree):
        kind = type(tree.value if isinstance(tree, Opaque) else tree)
        raise UnregisteredClassError(
            f"An attribute that is a {kind} cannot be saved. Registered classes may hold "
            "parameters, numbers, text, arrays and lists."
        )
    return {"name": name_of(tree)}


class _TreeReader:
    parts = 0

    def read(self, item: Any, depth: int) -> Tree:
        _check_depth(depth)
        self.parts += 1
        if self.parts > MOST_TREE_PARTS:
            raise ValueError(f"a tree has more than the limit of {MOST_TREE_PARTS} parts")
        if isinstance(item, list):
            return tuple(self.read(part, depth + 1) for part in item)
        if not isinstance(item, dict):
            return item
        if "class" in item:
            return self._node(named(item["class"]), item["fields"], depth)
        if "slot" in item:
            return _checked(Slot(*self.read(item["slot"], depth)))
        if "fixed" in item:
            dtype, shape, cells = item["fixed"]
            if np.dtype(dtype).kind not in "fiub":
                raise ValueError("an array is not numeric")
            return Fixed(dtype, tuple(shape), np.array(cells, dtype).reshape(shape).tobytes())
        return named(item["name"])

    def _node(self, cls: Any, fields: dict[str, Any], depth: int) -> Node:
        shadows = (n.startswith("__") or callable(getattr(cls, n, None)) for n in fields)
        if not isinstance(cls, type) or (cls is not dict and any(shadows)):
            raise ValueError("an object has an attribute that its class does not allow")
        node = Node(cls, tuple((name, self.read(part, depth + 1)) for name, part in fields.items()))
        if cls is not dict and not name_of(cls).startswith("user."):
            for name, most in MOST_COUNTS.items():
                if fields.get(name, 0) > most:
                    raise ValueError(f"{name} is past the limit of {most}")
        if cls is NDiagGHQuadrature and not (
            0 < node["n_gh"] <= 300
            and 0 < node["dim"] <= 20
            and node["n_gh"] ** node["dim"] <= MOST_QUADRATURE_POINTS
        ):
            raise ValueError(f"a quadrature is past the limit of {MOST_QUADRATURE_POINTS} points")
        return node


def _checked(slot: Slot) -> Slot:
    parts = (slot.transform, tfp.bijectors.Bijector), (slot.prior, tfp.distributions.Distribution)
    fitting = all(part is None or issubclass(part.cls, kind) for part, kind in parts)
    if not fitting or slot.prior_on not in ("constrained", "unconstrained"):
        raise ValueError("a parameter has a transform or prior that is not one")
    return slot
