"""Freeze Gaussian-process models into data-free modules, and merge them into one GPflow model."""

from . import errors, likelihoods, metrics, plotting
from .core.kernels import ModularCoregionalization
from .core.seasonal import seasonal
from .data.partition import partition
from .diagnostics.ensemble import ensemble_predict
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
from .evidence.module import FrozenModule
from .files.registry import register
from .files.saved_model import export_saved_model
from .fitting.parts.fit import fit_module, fit_modules
from .fitting.refreeze import refreeze
from .freezing.freeze import freeze
from .likelihoods import HeterogeneousLikelihood
from .models.loading import load
from .models.merge import merge
from .models.meta import MetaGP
from .models.svgp import ModularSVGP
from .privacy.differential.budget import Privacy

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
    "Privacy",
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
    "seasonal",
]
