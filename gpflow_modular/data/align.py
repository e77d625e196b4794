"""Bring sites' columns together. Each site's inputs map onto the joint ones exactly."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np

from ..aliases import Array
from ..errors import IncompatibleModulesError, listing
from .columns import ASIDE, BLANK, Column, ColumnKey, Columns, Input
from .labels import check_level_count, check_spelling


class Holder(NamedTuple):
    """Some columns, whose they are, and points `[n, inputs]` among their rows."""

    name: str
    columns: Columns
    points: Array


@dataclass(frozen=True, eq=False)
class Alignment:
    """The affine map from one set of columns' inputs to those of a wider one."""

    matrix: Array
    offset: Array
    # Where each narrower input is among the wider.
    places: list[int]

    @classmethod
    def between(cls, source: Columns, target: Columns) -> "Alignment | None":
        """None where the inputs are the same."""
        if source == target:
            return None
        matrix, offset = np.zeros((source.width, target.width)), np.zeros(target.width)
        own, joint = _inputs_by_key(source), _inputs_by_key(target)
        if not (source.names and target.names):
            own = dict(zip(joint, own.values()))
        places, index = [0] * source.width, {one: i for i, one in enumerate(target.inputs)}
        for key, c in joint.items():
            wide, narrow = target.each[c], source.each[own[key]] if key in own else BLANK
            first = target.inputs_of(c)[0]
            if narrow.kind == "blank" and wide.kind == "category":
                offset[index[Input(c, "level", None)]] = 1
            elif narrow.kind == "blank" and wide.fill is not None:
                offset[[first, index[Input(c, "empty")]]] = wide.fill, 1
            for i in source.inputs_of(own[key]) if key in own else ():
                places[i] = index.get(source.inputs[i]._replace(column=c), first)
                matrix[i, places[i]] = narrow.kind != "blank"
                if source.inputs[i].holds == "empty":
                    matrix[i, first] = (wide.fill or 0) - (narrow.fill or 0)
        same = np.array_equal(matrix, np.eye(target.width)) and not offset.any()
        return None if same else cls(matrix, offset, places)

    def points(self, Z: Array) -> Array:
        return Z @ self.matrix + self.offset

    def by_input(self, values: Array) -> Array:
        """Sizes `[..., inputs]`, such as rates, with 0 for the inputs that are new."""
        return values @ (self.matrix * np.eye(self.matrix.shape[1])[self.places])

    def back(self, X: Array) -> Array:
        """Wider inputs as the narrower columns see them."""
        square = self.matrix[:, self.places]
        return X[:, self.places] @ (2 * np.diag(np.diag(square)) - square)


def aligned(Z: Array, source: Columns, target: Columns) -> Array:
    alignment = Alignment.between(source, target)
    return Z if alignment is None else alignment.points(Z)


def joint_columns(holders: Sequence[Holder], settled: bool = False) -> Columns:
    """All columns and levels of the holders, in the order of the first.

    :param settled: whether the first's are joint already, so that its fill values stay.
    """
    by_columns: dict[Columns, Holder] = {}
    for holder in holders:
        by_columns.setdefault(holder.columns, holder)
    distinct, first = list(by_columns.values()), holders[0]
    if len(distinct) == 1:
        return first.columns
    keyed = [_inputs_by_key(holder.columns) for holder in distinct]
    named = next((holder.columns for holder in distinct if holder.columns.names), None)
    if all(holder.columns.names for holder in distinct):
        _check_names(distinct, keyed)
    else:
        for holder, keys in zip(distinct, keyed):
            if len(keys) != len(keyed[0]) or (named and holder.columns.count > 1):
                other = holder if holder is not first else distinct[1]
                raise IncompatibleModulesError(
                    f"{other.name} has the columns {_listed(other.columns)}, but {first.name} has "
                    f"{_listed(first.columns)}. All need named columns, or the same unnamed ones."
                )
        keyed = [dict(zip(_inputs_by_key(named or first.columns), keys.values())) for keys in keyed]
    inputs = {
        key: _joint_column(key, [(h, keys.get(key)) for h, keys in zip(distinct, keyed)], settled)
        for key in dict.fromkeys(chain(*keyed))
    }
    takes_empty = any(h.columns.takes_empty for h in distinct) or any(
        c.optional for c in inputs.values()
    )
    if named:
        names = tuple(dict.fromkeys(chain(*(holder.columns.names or () for holder in distinct))))
        return Columns(tuple(inputs.get(name, ASIDE) for name in names), names, takes_empty)
    aside = {
        c for h in distinct for c, column in enumerate(h.columns.each) if column.kind == "aside"
    }
    return Columns(tuple(inputs.values()), None, takes_empty).beside(aside)


def _inputs_by_key(columns: Columns) -> dict[ColumnKey, int]:
    """The position of each column that is an input, by its name or else by its turn."""
    positions = [c for c, column in enumerate(columns.each) if column.kind != "aside"]
    return {columns.names[c] if columns.names else k: c for k, c in enumerate(positions)}


def _listed(columns: Columns) -> str:
    return listing(columns.names) if columns.names else f"{columns.count} unnamed"


def _check_names(holders: Sequence[Holder], keyed: Sequence[Collection[ColumnKey]]) -> None:
    """Two columns that no site has together are most likely one, under two names."""
    sets = {frozenset(keys): holder for holder, keys in zip(holders, keyed)}
    partial = sorted(frozenset.union(*sets) - frozenset.intersection(*sets), key=str)
    for a, b in combinations(partial, 2):
        if not any({a, b} <= keys for keys in sets):
            first, second = (
                next(h.name for keys, h in sets.items() if key in keys) for key in (a, b)
            )
            check_spelling(
                [str(a), str(b)], f"{first} and {second} have the columns", IncompatibleModulesError
            )
            if all(a in keys or b in keys for keys in sets):
                raise IncompatibleModulesError(
                    f"{first} has the column {a!r} where {second} has {b!r}. Name these columns "
                    "alike if they are one. If not, add the other to either table, as empty cells."
                )


def _joint_column(
    key: ColumnKey, found: Sequence[tuple[Holder, int | None]], settled: bool
) -> Column:
    held = [
        (h, c, h.columns.each[c])
        for h, c in found
        if c is not None and h.columns.each[c].kind != "blank"
    ]
    kinds = {column.kind: holder.name for holder, _, column in held}
    if len(kinds) > 1:
        raise IncompatibleModulesError(
            f"Column {key!r} holds numbers in {kinds['number']}, but text or a category in "
            f"{kinds['category']}. Give it one type at every site."
        )
    columns, lacking = [column for *_, column in held], len(held) < len(found)
    optional = lacking or any(column.optional for column in columns)
    if "category" in kinds:
        labels = sorted({label for column in columns for label in column.labels})
        check_spelling(
            labels, f"The modules' column {key!r} has the levels", IncompatibleModulesError
        )
        check_level_count(
            len(labels), f"Over all modules, column {key!r}", IncompatibleModulesError
        )
        empty = [None] * (lacking or any(None in column.levels for column in columns))
        numbered = all(column.numbered for column in columns)
        return Column("category", (*labels, *empty), numbered, optional=optional)
    if not kinds:
        return BLANK
    fills = [column.fill for column in columns if column.fill is not None]
    if settled and held[0][0] is found[0][0] and columns[0].fill is not None:
        fills = fills[:1]
    elif lacking and not fills:
        fills = [
            h.points[:, h.columns.inputs_of(c)[0]].mean() for h, c, _ in held if len(h.points)
        ] or [0.0]
    two_valued = all(column.two_valued for column in columns)
    return Column(
        fill=float(np.median(fills)) if fills else None, optional=optional, two_valued=two_valued
    )
