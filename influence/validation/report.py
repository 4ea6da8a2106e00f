"""The result of validating tables: errors, anomalies and the repaired tables.

A run is a trained model with its settings, an adoption is a user's first target action on an item, and ticks are the
log's integer time unit.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from influence.data.tables import Tables
from influence.errors import InputError, ValidationError

logger = logging.getLogger("influence")


@dataclass(frozen=True)
class Finding:
    """One error or anomaly. `start` and `end` are the ticks of the period that it concerns, if there is one."""

    code: str
    message: str
    start: int | None = None
    end: int | None = None


@dataclass
class ValidationReport:
    """What `validate_tables` found.

    Attributes:
        tables: The tables as a model must read them. This is a new object if anything had to be repaired.
        errors: Input that cannot be what the user means. The tables must not be used if there are any.
        anomalies: Irregularities that do not stop a job.
        is_truncated: Whether the log keeps only a recent window of the run's training data.
        truncated_items: Ids of the items whose earlier adopters such a window lacks.
        has_all_training_rows: Whether the log has no action types and lacks no adoption that the run sampled.
    """

    tables: Tables
    errors: list[Finding] = field(default_factory=list)
    anomalies: list[Finding] = field(default_factory=list)
    is_truncated: bool = False
    truncated_items: frozenset[str] = frozenset()
    has_all_training_rows: bool = False

    @contextmanager
    def record_errors(self, code: str) -> Iterator[None]:
        """Record an `InputError` that the block raises as an error with this code, and continue after the block."""
        try:
            yield
        except InputError as error:
            self.errors.append(Finding(code, str(error)))

    def require_valid(self) -> Tables:
        """Log the anomalies as warnings, and return the tables.

        Raises:
            ValidationError: For the first error, if there is any.
        """
        if self.errors:
            raise ValidationError(self.errors[0].message)
        for anomaly in self.anomalies:
            logger.warning("%s", anomaly.message)
        return self.tables
