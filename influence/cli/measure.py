"""The `measure` command."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import influence
from influence.cli.application import logger, print_result, register_command
from influence.cli.flags import (
    FORMAT_FLAGS,
    JSON_FLAGS,
    OPTION_FLAGS,
    THREAD_FLAGS,
    make_optional_flag,
    parse_table_location,
)
from influence.reporting.measurement_text import format_measurement


@register_command(
    "measure",
    JSON_FLAGS | {"action": OPTION_FLAGS["action"]} | FORMAT_FLAGS | THREAD_FLAGS,
    at=make_optional_flag(str, "The start of the window; each row's time if not given."),
    out=make_optional_flag(Path, "Also write an HTML page here."),
)
def print_measurement(
    lists: Annotated[
        list[str],
        Argument(metavar="LIST...", help="Files or database URLs written by predict.", parser=parse_table_location),
    ],
    actions: Annotated[
        str,
        Option(help="The action log, to the end of the horizon.", parser=parse_table_location, metavar="<path|url>"),
    ],
    horizon: Annotated[str, Option(help="The window that the lists were made for: 90m, 1h, 30d or a bare number.")],
    **flags: Any,
) -> None:
    """Compare lists with what then happened: hits, expected hits, and the lift over a control group."""
    as_json = flags.pop("as_json", False)
    result = influence.measure(lists, actions, horizon=horizon, **flags)
    print_result(json.dumps(result) if as_json else format_measurement(result))
    if "out" in flags:
        logger.info("wrote %s", flags["out"])
