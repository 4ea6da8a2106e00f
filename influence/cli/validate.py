"""The `validate` command."""

import json
from pathlib import Path
from typing import Any

import typer

import influence
from influence.cli.application import EXIT_INPUT_ERROR, FLAG_KEYWORDS, print_result, register_command
from influence.cli.flags import (
    JSON_FLAGS,
    LOAD_FLAGS,
    OPTION_FLAGS,
    TABLE_FLAGS,
    THREAD_FLAGS,
    make_option_flags,
    make_optional_flag,
)
from influence.errors import replace_keywords_with_flags
from influence.options import ReadingOptions
from influence.reporting.text import build_profile_rows, format_table


@register_command(
    "validate",
    TABLE_FLAGS | make_option_flags(ReadingOptions) | {"repeats": OPTION_FLAGS["repeats"]},
    JSON_FLAGS | THREAD_FLAGS | {"model": LOAD_FLAGS["model"]},
    horizon=make_optional_flag(str, "The horizon to check for; the run's, or a suggested one, if not given."),
    run=make_optional_flag(Path, "Report what predict would reject with this run."),
    max_staleness=make_optional_flag(str, "With --run, an error if the log ends longer ago than this."),
)
def print_validation(**flags: Any) -> None:
    """Show the tables' errors, anomalies and profile, without training. Errors exit with status 2."""
    as_json = flags.pop("as_json", False)
    result = influence.validate(**flags)
    for finding in result["errors"] + result["anomalies"]:
        finding["message"] = replace_keywords_with_flags(finding["message"], FLAG_KEYWORDS)
    result["advice"] = [replace_keywords_with_flags(message, FLAG_KEYWORDS) for message in result["advice"]]
    print_result(json.dumps(result) if as_json else _format_result(result))
    if result["errors"]:
        raise typer.Exit(EXIT_INPUT_ERROR)


def _format_result(result: dict[str, Any]) -> str:
    lines = []
    if result["profile"]:
        lines += [format_table(["profile", ""], build_profile_rows(result["profile"])), ""]
    lines += [f"advice: {message}" for message in result["advice"]]
    lines += [f"anomaly ({finding['code']}): {finding['message']}" for finding in result["anomalies"]]
    lines += [f"error ({finding['code']}): {finding['message']}" for finding in result["errors"]]
    return "\n".join([*lines, f"errors: {len(result['errors'])}, anomalies: {len(result['anomalies'])}"])
