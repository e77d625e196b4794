"""Between a blueprint's tree and its form in a file."""

import numpy as np
import tensorflow_probability as tfp
from gpflow.quadrature import NDiagGHQuadrature

from ..blueprints.tree import Fixed, Node, Opaque, Slot, Tree
from ..errors import UnregisteredClassError
from . import schema
from .registry import name_of, named

TOO_DEEP = f"it is nested deeper than the limit of {schema.MOST_NESTING} levels"


def check_depth(depth: int) -> None:
    if depth > schema.MOST_NESTING:
        raise ValueError(TOO_DEEP)


def branch_of(tree: Tree, depth: int = 0) -> schema.Branch:
    check_depth(depth)
    if isinstance(tree, Node):
        return _object_of(tree, depth)
    if isinstance(tree, Slot):
        transform, prior = (
            _object_of(part, depth + 1) if part else None for part in (tree.transform, tree.prior)
        )
        return schema.Parameter(tree.index, transform, tree.trainable, prior, tree.prior_on)
    if isinstance(tree, Fixed) and np.dtype(tree.dtype).kind in "fiub":
        return schema.Constant(
            tree.dtype, tree.shape, np.frombuffer(tree.data, tree.dtype).tolist()
        )
    if isinstance(tree, tuple):
        return schema.Items([branch_of(part, depth + 1) for part in tree])
    if tree is None or isinstance(tree, str | int | float):
        return tree
    if not callable(tree):
        kind = type(tree.value if isinstance(tree, Opaque) else tree)
        raise UnregisteredClassError(
            f"An attribute that is a {kind} cannot be saved. Registered classes may hold "
            "parameters, numbers, text, arrays and lists."
        )
    return schema.Name(name_of(tree))


def _object_of(node: Node, depth: int) -> schema.Object:
    fields = {name: branch_of(part, depth + 1) for name, part in node.fields}
    return schema.Object(name_of(node.cls), fields)


class TreeReader:
    """Reads one tree, and refuses what would cost too much or run what it should not."""

    parts = 0

    def read(self, branch: schema.Branch, depth: int = 0) -> Tree:
        check_depth(depth)
        self.parts += 1
        if self.parts > schema.MOST_TREE_PARTS:
            raise ValueError(f"a tree has more than the limit of {schema.MOST_TREE_PARTS} parts")
        match branch:
            case schema.Items(items):
                return tuple(self.read(part, depth + 1) for part in items)
            case schema.Object(name, fields):
                parts = tuple((key, self.read(part, depth + 1)) for key, part in fields.items())
                return _checked_node(Node(named(name), parts))
            case schema.Parameter(index, transform, trainable, prior, prior_on):
                nodes = [self.read(part, depth + 1) for part in (transform, prior)]
                return _checked_slot(Slot(index, nodes[0], trainable, nodes[1], prior_on))
            case schema.Constant(dtype, shape, cells):
                return Fixed(dtype, shape, np.array(cells, dtype).reshape(shape).tobytes())
            case schema.Name(name):
                return named(name)
        return branch


def _checked_node(node: Node) -> Node:
    cls, fields = node.cls, dict(node.fields)
    shadows = (name.startswith("__") or callable(getattr(cls, name, None)) for name in fields)
    if not isinstance(cls, type) or (cls is not dict and any(shadows)):
        raise ValueError("an object has an attribute that its class does not allow")
    if cls is not dict and not name_of(cls).startswith("user."):
        for name, most in schema.MOST_COUNTS.items():
            if fields.get(name, 0) > most:
                raise ValueError(f"{name} is past the limit of {most}")
    if cls is NDiagGHQuadrature and not (
        0 < node["n_gh"] <= schema.MOST_AXIS_POINTS
        and 0 < node["dim"] <= schema.MOST_QUADRATURE_AXES
        and node["n_gh"] ** node["dim"] <= schema.MOST_QUADRATURE_POINTS
    ):
        raise ValueError(
            f"a quadrature is past the limit of {schema.MOST_QUADRATURE_POINTS} points"
        )
    return node


def _checked_slot(slot: Slot) -> Slot:
    parts = (slot.transform, tfp.bijectors.Bijector), (slot.prior, tfp.distributions.Distribution)
    if not all(part is None or issubclass(part.cls, kind) for part, kind in parts):
        raise ValueError("a parameter has a transform or prior that is not one")
    return slot
