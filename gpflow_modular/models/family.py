"""The family of a default kernel, which `fit` may change though it is no variable."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..kernels import latent_kernels
from ..training.meta_fit import FAMILIES


class Family(tf.train.experimental.PythonState):
    """Sets the latents' classes in place, and carries them through `tf.train.Checkpoint`."""

    def __init__(self, kernel: Any) -> None:
        self.latents = tuple(latent_kernels(kernel, 1))

    def become(self, classes: Sequence[type | None]) -> None:
        # These classes differ in a formula alone, so parameters and references to them all stay.
        for latent, cls in zip(self.latents, classes):
            if cls in FAMILIES and type(latent) in FAMILIES:
                latent.__class__ = cls

    def serialize(self) -> str:
        return " ".join(type(latent).__name__ for latent in self.latents)

    def deserialize(self, names: str) -> None:
        by_name = {cls.__name__: cls for cls in FAMILIES}
        self.become([by_name.get(name) for name in tf.compat.as_str(names).split()])
