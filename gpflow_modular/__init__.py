"""Freeze Gaussian-process models into data-free modules, and merge them into one GPflow model."""

from . import errors, likelihoods, metrics, plotting
from .ensemble import ensemble_predict
from .errors import (
    ArgumentError,
    ConvergenceWarning,
    DataError,
    DisclosureError,
    DuplicateEvidenceError,
    FileFormatError,
    IncompatibleModulesError,
    ModularError,
    NumericalError,
    PartsError,
    UnregisteredClassError,
    UnsupportedModelError,
    WithheldRowsWarning,
)
from .export import export_saved_model
from .files.registry import register
from .kernels import ModularCoregionalization
from .likelihoods import HeterogeneousLikelihood
from .loading import load
from .models.merge import merge
from .models.meta import MetaGP
from .models.svgp import ModularSVGP
from .modules.freeze import freeze
from .modules.frozen import FrozenModule
from .modules.refreeze import refreeze
from .training.partition import partition
from .training.parts import fit_module, fit_modules

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "ConvergenceWarning",
    "DataError",
    "DisclosureError",
    "DuplicateEvidenceError",
    "FileFormatError",
    "FrozenModule",
    "HeterogeneousLikelihood",
    "IncompatibleModulesError",
    "MetaGP",
    "ModularCoregionalization",
    "ModularError",
    "ModularSVGP",
    "NumericalError",
    "PartsError",
    "UnregisteredClassError",
    "UnsupportedModelError",
    "WithheldRowsWarning",
    "ensemble_predict",
    "errors",
    "export_saved_model",
    "fit_module",
    "fit_modules",
    "freeze",
    "likelihoods",
    "load",
    "merge",
    "metrics",
    "partition",
    "plotting",
    "refreeze",
    "register",
]
