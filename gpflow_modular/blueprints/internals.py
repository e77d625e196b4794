"""All that the package uses of TensorFlow's and GPflow's private names. A test pins each."""

from collections.abc import Container, Mapping, Sequence
from functools import cache

import tensorflow as tf
from gpflow.kernels import Kernel
from gpflow.likelihoods import RobustMax
from tensorflow.python.eager import context, execute, record


def is_taped() -> bool:
    """Whether a `GradientTape` is recording."""
    return record.could_possibly_record()


def read_together(variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
    """In one operation, which costs little more than reading one."""
    if not variables:
        return []
    count, types = len(variables), [variable.dtype.as_datatype_enum for variable in variables]
    handles, settings = [variable.handle for variable in variables], ("N", count, "dtypes", types)
    return execute.execute(b"_ReadVariablesOp", count, handles, settings, context.context())


# The attributes that GPflow's classes keep privately, by the names that trees and files use.
_PRIVATE = {"active_dims": (Kernel, "_active_dims"), "squash": (RobustMax, "_squash")}
_PUBLIC = {private: (cls, public) for public, (cls, private) in _PRIVATE.items()}
_BOOKKEEPING = "_name", "_name_scope"


@cache
def is_bookkeeping(name: str) -> bool:
    return name in _BOOKKEEPING or name.startswith("_self_")


def attributes(module: tf.Module) -> dict[str, object]:
    """A module's attributes by their public names, without TensorFlow's bookkeeping."""
    return {
        _translated(module, name, _PUBLIC): value
        for name, value in vars(module).items()
        if not is_bookkeeping(name)
    }


def set_attributes(module: tf.Module, values: Mapping[str, object]) -> None:
    """The reverse of `attributes`."""
    for name, value in values.items():
        setattr(module, _translated(module, name, _PRIVATE), value)


def _translated(module: tf.Module, name: str, names: Mapping[str, tuple[type, str]]) -> str:
    return names[name][1] if name in names and isinstance(module, names[name][0]) else name


class PartlySaved:
    """For a `tf.Module` that keeps some of its attributes out of checkpoints or SavedModels."""

    def _left_out(self, of_checkpoint: bool) -> Container[str]:
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **options: object) -> object:
        children = super()._trackable_children(save_type, **options)  # type: ignore[misc]
        left_out = self._left_out(save_type == "checkpoint")
        return {name: child for name, child in children.items() if name not in left_out}
