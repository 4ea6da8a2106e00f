"""Given who follows whom and who did what when, who acts next?

model = influence.fit("follows.csv", "actions.csv", horizon="1d")
model.predict("follows.csv", "actions.csv", top=100)
"""

import importlib
from typing import TYPE_CHECKING, Any

from influence.errors import (
    InputError,
    MetricBoundsError,
    OptionError,
    ResourceError,
    StorageError,
    TableError,
    ValidationError,
)
from influence.version import __version__ as __version__

if TYPE_CHECKING:
    from influence.api import backtest, embed, fit, load, measure, prepare, report, reproduce, shuffle_test, simulate
    from influence.forecaster import Forecaster
    from influence.inspection import validate
    from influence.precompile import compile_kernels
    from influence.serving import serve as serve

__all__ = [
    "Forecaster",
    "InputError",
    "MetricBoundsError",
    "OptionError",
    "ResourceError",
    "StorageError",
    "TableError",
    "ValidationError",
    "backtest",
    "compile_kernels",
    "embed",
    "fit",
    "load",
    "measure",
    "prepare",
    "report",
    "reproduce",
    "shuffle_test",
    "simulate",
    "validate",
]


def __getattr__(name: str) -> Any:
    """The API is imported on first use, which keeps `influence --help` quick."""
    if name == "serve":  # It needs an extra, so `import *` omits it.
        return importlib.import_module("influence.serving").serve
    if name not in __all__:
        raise AttributeError(f"module 'influence' has no attribute {name!r}")
    if name == "compile_kernels":
        return importlib.import_module("influence.precompile").compile_kernels
    if name == "validate":
        return importlib.import_module("influence.inspection").validate
    return getattr(importlib.import_module("influence.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
