"""The arguments of `predict` that add a control group to its rows, and say where they are written."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from influence.campaigns.groups import TREATMENT, assign_groups
from influence.errors import OptionError, StorageError
from influence.io.database_url import DatabaseTable
from influence.io.output import validate_table_output, write_table
from influence.io.paths import resolve_path, resolve_table_output
from influence.options import HoldoutOptions

logger = logging.getLogger("influence")
TableOutput = str | Path | DatabaseTable


@dataclass(frozen=True)
class ListOutput:
    """The holdout options, the destination `out` of all rows, and `treatment_out` for those to send."""

    options: HoldoutOptions
    out: TableOutput | None
    treatment_out: TableOutput | None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "ListOutput":
        """Raises `InputError` if an option is invalid, or a destination names no table."""
        output = cls(HoldoutOptions.from_keywords(keywords), keywords["out"], keywords["treatment_out"])
        if output.treatment_out is not None and output.options.holdout is None:
            raise OptionError("`treatment_out` leaves out the control group: give `holdout` too")
        for destination in (output.out, output.treatment_out):
            if destination is not None:
                validate_table_output(destination)
        return output

    def resolve_paths(self, *inputs: Any) -> "ListOutput":
        """Return a copy with resolved destinations. Raises `InputError` if one overlaps `inputs` or the other."""
        out = None if self.out is None else resolve_table_output(self.out, *inputs)
        if self.treatment_out is None:
            return replace(self, out=out)
        try:
            treatment_out = resolve_table_output(self.treatment_out, *inputs, out)
        except StorageError as error:
            raise StorageError(str(error).replace("`out`", "`treatment_out`")) from None
        if treatment_out == out:
            raise OptionError("`treatment_out` would replace `out`, which `measure` needs: give two destinations")
        return replace(self, out=out, treatment_out=treatment_out)

    @property
    def spool_directory(self) -> Path | None:
        """The directory of the output file, which needs the disk space anyway; None is the system's default."""
        if not isinstance(self.out, Path) or (self.out.exists() and not self.out.is_file()):
            return None
        directory = resolve_path(self.out).parent
        return directory if directory.is_dir() else None

    def add_holdout_columns(self, frame: pl.DataFrame, horizon: str | None) -> pl.DataFrame:
        """If there is a holdout, append the columns that `measure` reads: `horizon` and `group`."""
        if self.options.holdout is None:
            return frame
        groups = assign_groups(frame["user"], self.options.holdout, self.options.holdout_salt or "")
        return frame.with_columns(pl.lit(horizon, pl.String).alias("horizon"), groups)

    def write_frames(self, frames: Iterator[pl.DataFrame], is_leader: bool) -> pl.DataFrame:
        """Write at least one frame to the destinations, and return their rows, or none of them if there is `out`."""
        if self.out is None or self.treatment_out is not None:
            frames = iter([pl.concat(frames)])
        first_frame = next(frames)
        if is_leader and self.out is not None:
            logger.info("wrote %s rows to %s", f"{write_table(chain([first_frame], frames), self.out):,}", self.out)
            if self.options.holdout is not None and self.treatment_out is None:
                message = "%s includes the control group: send only the rows that `treatment_out` writes"
                logger.warning(message, self.out)
        if is_leader and self.treatment_out is not None:
            row_count = write_table([first_frame.filter(group=TREATMENT)], self.treatment_out)
            logger.info("wrote the %s rows to send to %s", f"{row_count:,}", self.treatment_out)
        return first_frame if self.out is None else first_frame.clear()
