"""The errors that users are meant to see, and how messages name options."""

import ast
import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from typing import Any


class InputError(ValueError):
    """A problem that the user can correct. The message names the file or option, the cause and the fix.

    Messages name an option as its Python keyword in backticks: `horizon`, `protocol='paper'`, `undirected=True` or
    `column={'user': 'account'}`. The command line shows those as flags, through `replace_keywords_with_flags`.
    """


class OptionError(InputError):
    """An option or argument is invalid, missing, or in conflict with another one or with the run."""


class TableError(InputError):
    """A table, graph or file of vectors cannot be read: its format, a column or a cell is wrong."""


class StorageError(InputError):
    """A run, dataset or checkpoint is missing, damaged or incompatible, or an output path is unsafe to write."""


class ResourceError(InputError):
    """The job needs memory, a device or an optional package that this machine lacks."""


class ValidationError(InputError):
    """Tables were read but fail a check: corrupt times, too few rows, or a mismatch with a run's training data."""


class MetricBoundsError(RuntimeError):
    """A run's metrics violate `fail_under` or `fail_over`.

    Attributes:
        violations: One message for each violated bound.
        metrics: The run's evaluation, as `Forecaster.evaluate` returns it.
        model: The name of the run's model.
    """

    def __init__(self, violations: list[str], metrics: dict[str, Any], model: str) -> None:
        super().__init__(violations, metrics, model)
        self.violations = violations
        self.metrics = metrics
        self.model = model

    def __str__(self) -> str:
        return "; ".join(self.violations)


def format_flag(keyword: str) -> str:
    """Return the command-line flag of a Python keyword."""
    return "--" + keyword.replace("_", "-")


def replace_keywords_with_flags(message: str, keywords: Collection[str]) -> str:
    """Return `message` with each backticked keyword that is among `keywords` written as its command-line flag."""

    def replace_match(match: re.Match[str]) -> str:
        keyword, literal = match.groups()
        if keyword in keywords and literal is None:
            return format_flag(keyword)
        if keyword in keywords:
            with suppress(ValueError, TypeError, SyntaxError):  # backticks in a user's own text stay as they are
                return _format_flag_with_value(keyword, ast.literal_eval(literal))
        return match[0]

    return re.sub(r"`([a-z_]+)(?:=([^`]+))?`", replace_match, message)


def _format_flag_with_value(keyword: str, value: object) -> str:
    if isinstance(value, bool):
        return format_flag(keyword if value else f"no_{keyword}")
    if isinstance(value, dict):
        value = [f"{name}={entry}" for name, entry in value.items()]
    entries = value if isinstance(value, list | tuple) else [value]
    return " ".join(f"{format_flag(keyword)} {shlex.quote(str(entry))}" for entry in entries)
