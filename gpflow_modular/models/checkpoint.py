"""A checkpoint holds a meta-GP's variables, which mean nothing beside other modules."""

import hashlib
from collections.abc import Iterable

import tensorflow as tf

from ..errors import ArgumentError


class SameSites(tf.train.experimental.PythonState):
    """Refuses to restore the checkpoint of a mixed model into one with other sites."""

    def __init__(self, identities: Iterable[str]) -> None:
        self.digest = hashlib.sha256("".join(identities).encode()).hexdigest()

    def serialize(self) -> str:
        return self.digest

    def deserialize(self, text: str) -> None:
        if tf.compat.as_str(text) != self.digest:
            raise ArgumentError(
                "The checkpoint is of a meta-GP with deviations over other modules or rows, which "
                "a checkpoint does not hold. Use save and load."
            )
