"""Turn the content of a version-1 file into that of a version-2 file."""

import numpy as np

from ..core.condense import Scatter
from . import schema
from .encoding import Json
from .trees import check_depth

# Version 1 kept only a risk's sentence. Each kind had a fixed ending, and names came before it.
_RISK_ENDINGS = {
    "where they may sit on a row": "borrowed_points",
    "sit on a row": "point_on_row",
    "for each": "few_rows",
    "have a leverage above 0.9": "leverage",
}

# It named attributes as GPflow does.
_ATTRIBUTES = {"_active_dims": "active_dims", "_squash": "squash"}
_DEFAULTS = "default_kernel", "default_mean", "default_inducing", "num_inducing", "default_noise"


def tree_from_version_1(tree: Json, depth: int = 0) -> Json:
    check_depth(depth)

    def below(part: Json) -> Json:
        return tree_from_version_1(part, depth + 1)

    match tree:
        case list(items):
            return {"is": "items", "items": list(map(below, items))}
        case {"class": name, "fields": fields}:
            fields = {_ATTRIBUTES.get(key, key): below(part) for key, part in fields.items()}
            return {"is": "object", "name": name, "fields": fields}
        case {"slot": parts}:
            return {
                "is": "parameter",
                **dict(zip(schema.Parameter.__struct_fields__, map(below, parts))),
            }
        case {"fixed": [dtype, shape, cells]}:
            return {"is": "constant", "dtype": dtype, "shape": shape, "cells": cells}
        case {"name": name}:
            return {"is": "name", "name": name}
    return tree


def record_from_version_1(record: Json, kind: schema.Kind) -> Json:
    return {"module": _module, "model": _model, "meta": _meta}[kind](record)


def _module(record: Json) -> Json:
    source = record["source"]
    added = isinstance(source["jitter"], dict)
    # Its residuals were not kept. A module that stands for others did not learn its own noise.
    return record | {
        "risks": _risks(record["risks"]),
        "scatter": np.zeros((len(record["sites"]), len(Scatter._fields))),
        "learned_noise": [bool(rows) and not record["lineage"] for rows in record["rows"]],
        "learned_kernel": False,
        "input_sd": None,
        "given_columns": None,
        "release": None,
        "source": source
        | {
            "jitter": 0.0 if added else source["jitter"],
            "added_jitter": source["jitter"] if added else None,
            "columns": _columns(*source["columns"]),
            "deviations": [],
        },
    }


def _model(record: Json) -> Json:
    outputs, jitter, risks, checked = record["notes"]
    return {name: record[name] for name in ("parts", "whiten", "num_data")} | {
        "columns": _columns(*record["columns"]),
        "outputs": outputs,
        "jitter": jitter,
        "risks": _risks(risks),
        "checked": checked,
    }


def _meta(record: Json) -> Json:
    # It is the paper's model until it is fitted again, and its new rows are a module already.
    plan = {
        "modules": list(map(_module, record["modules"])),
        **dict(zip(_DEFAULTS, record["defaults"])),
        "levels": [],
        "may_deviate": True,
        "spreads": None,
        "by_rows": None,
        "new_count": 0,
        "fitted": True,
        "tainted": False,
    }
    return {"model": _model(record), "plan": plan, "trained_outside": record["trained_outside"]}


def _columns(count: int, names: list[str] | None) -> Json:
    return {"each": [{}] * min(count, schema.MOST_TREE_PARTS), "names": names, "takes_empty": False}


def _risks(sentences: list[str]) -> list[list[str]]:
    def kind_of(sentence: str) -> str:
        kinds = (kind for ending, kind in _RISK_ENDINGS.items() if sentence.endswith(ending))
        return next(kinds, "unchecked")

    return [[kind_of(sentence), sentence] for sentence in sentences]
