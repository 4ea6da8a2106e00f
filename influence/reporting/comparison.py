"""Format the results of a study (a comparison of runs that differ in one option) as Markdown, LaTeX and CSV."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import polars as pl

from influence.io.output import escape_latex, escape_markdown, write_table

METRIC_LABELS = {"auc": "AUC", "precision": "precision", "recall": "recall", "f1": "F1"}


class MeanStd(NamedTuple):
    mean: float
    std: float | None  # the sample standard deviation; None for a single run

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "MeanStd":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


class ResultRow(NamedTuple):
    """One row of a study on one data set."""

    dataset: str
    label: str
    run_metrics: list[dict[str, Any]]  # one dict per seed

    def summarize_metric(self, metric: str) -> MeanStd:
        return MeanStd.from_values([metrics[metric] for metrics in self.run_metrics])


@dataclass(frozen=True)
class ResultTable:
    title: str
    header: list[str]
    rows: list[list[Any]]  # text, numbers, `MeanStd` or None
    notes: list[str]
    label_column_count: int = 1  # the leading text columns, which are aligned left

    @classmethod
    def from_results(cls, title: str, heading: str, results: Sequence[ResultRow], notes: list[str]) -> "ResultTable":
        """Return a table with each result's mean metrics. `heading` names the column of row labels."""
        header = ["data set", heading, *METRIC_LABELS.values(), "runs"]
        rows = [
            [result.dataset, result.label, *map(result.summarize_metric, METRIC_LABELS), len(result.run_metrics)]
            for result in results
        ]
        return cls(title, header, rows, notes, label_column_count=2)

    def to_markdown(self) -> str:
        """Return a heading, the table and the notes. Cells are padded, so that the text aligns in a terminal."""
        header, *rows = self._format_cells(escape_markdown, " ± ")
        separator = []
        format_specs = []
        for index, column in enumerate(zip(header, *rows, strict=True)):
            width = max(4, *map(len, column))
            is_label = index < self.label_column_count
            separator.append("-" * width if is_label else "-" * (width - 1) + ":")
            format_specs.append(f"<{width}" if is_label else f">{width}")
        lines = [f"| {' | '.join(map(format, row, format_specs))} |" for row in (header, separator, *rows)]
        notes = "\n".join(f"- {escape_markdown(note)}" for note in self.notes)
        blocks = [f"### {self.title}", "\n".join(lines) if self.rows else "", notes]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def to_latex(self) -> str:
        """Return a `table` environment that needs no LaTeX package, with a rule between data sets."""
        header, *rows = (" & ".join(row) + r" \\" for row in self._format_cells(escape_latex, r" $\pm$ "))
        caption = escape_latex(" ".join([self.title + ".", *self.notes]))
        alignment = "l" * self.label_column_count + "r" * (len(self.header) - self.label_column_count)
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header]
        for index, row in enumerate(rows):
            starts_dataset = self.label_column_count > 1 and self.rows[index][0] != self.rows[index - 1][0]
            if index == 0 or starts_dataset:
                lines.append(r"\hline")
            lines.append(row)
        return "\n".join([*lines, r"\hline", r"\end{tabular}", r"\end{table}", ""])

    def to_csv(self) -> bytes:
        """Return unrounded values, with each standard deviation in a separate column."""
        columns: dict[str, list[Any]] = {}
        for index, name in enumerate(self.header):
            values = [row[index] for row in self.rows]
            if name in METRIC_LABELS.values():
                columns[name] = [value.mean for value in values]
                columns[f"{name} sd"] = [value.std for value in values]
            else:
                columns[name] = values
        with TemporaryDirectory() as directory:
            path = Path(directory, "table.csv")
            write_table([pl.DataFrame(columns)], path)  # It escapes cells that a spreadsheet would run as formulas.
            return path.read_bytes()

    def _format_cells(self, escape_text: Callable[[str], str], plus_minus: str) -> list[list[str]]:
        """Return the header and the rows as strings."""

        def format_cell(value: Any) -> str:
            if isinstance(value, MeanStd):
                return plus_minus.join(f"{number:.3f}" for number in value if number is not None)
            if isinstance(value, int | float):
                return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
            return "-" if value is None else escape_text(value)

        return [list(map(format_cell, row)) for row in (self.header, *self.rows)]
