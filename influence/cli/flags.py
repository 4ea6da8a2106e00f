"""The flags that several commands share. Each group maps a Python keyword to the annotation that typer parses."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from influence.errors import format_flag
from influence.io.database_url import parse_database_url
from influence.options import FormatOptions, OptionGroup, Options

LIST_METAVARS = {list[str]: "<str>", list[Path]: "<path>"}


def make_optional_flag(value_type: Any, help_text: str, *names: str, metavar: str | None = None) -> Any:
    """Return the annotation of a flag that defaults to None, so that the Python API's default applies."""
    return Annotated[value_type | None, Option(*names, help=help_text, metavar=LIST_METAVARS.get(value_type, metavar))]


def parse_table_location(text: str) -> Any:
    """Return a flag's value as a `DatabaseTable` if it is a URL, and else as a `Path`."""
    return parse_database_url(text) or Path(text)


def make_table_flag(help_text: str, repeatable: bool = False) -> Any:
    """Return the annotation of an optional flag that takes a path or a database URL."""
    value_type: Any = list[str] if repeatable else str
    return Annotated[value_type | None, Option(help=help_text, parser=parse_table_location, metavar="<path|url>")]


def make_option_flags(group: type[OptionGroup], *excluded_names: str) -> dict[str, Any]:
    """Return a flag for each field of an option group, except `excluded_names`."""
    flags = {}
    for option in fields(group):
        if option.name in excluded_names:
            continue
        value_type = list[str] if option.default == () else (get_args(option.type) or [option.type])[0]
        help_text = option.metadata["help"]
        if option.default not in (None, ()) and value_type is not bool:
            help_text += f"  [default: {option.default}]"
        name = format_flag(option.name)
        if option.default is True:
            name += "/" + format_flag(f"no_{option.name}")
        choices = option.metadata["choices"]
        metavar = f"[{'|'.join(choices)}]" if choices else None
        flags[option.name] = make_optional_flag(value_type, help_text, name, metavar=metavar)
    return flags


RunDirectory = Annotated[Path, Argument(metavar="RUN", help="A run directory written by train.")]
RunDirectories = Annotated[list[Path], Argument(metavar="RUN...", help="Run directories written by train.")]
OPTION_FLAGS = make_option_flags(Options)
FORMAT_FLAGS = make_option_flags(FormatOptions)
TABLE_FLAGS = {
    "follows": make_table_flag(
        "The graph's edges, if any: follower, followee, and optionally time, end, weight, relation."
    ),
    "actions": make_table_flag("The action log: user, item, time, and optionally action, value."),
    "users": make_table_flag("User attributes: user, optionally time, and any other columns."),
    "items": make_table_flag("Item attributes: item, optionally time, and any other columns."),
}
CONFIG_FLAGS = {"config": make_optional_flag(Path, "A TOML file of options; flags override it.")}
THREAD_FLAGS = {"threads": make_optional_flag(int, "Threads to use; the usable cores if not given.")}
HARDWARE_FLAGS = THREAD_FLAGS | {"device": make_optional_flag(str, "auto, cpu or cuda[:N].  [default: auto]")}
LOAD_FLAGS = HARDWARE_FLAGS | {"model": make_optional_flag(str, "The run's own module:Class, to allow importing it.")}
RUN_FLAGS = TABLE_FLAGS | FORMAT_FLAGS | LOAD_FLAGS
FORECAST_TIME_FLAGS = {
    "at": make_optional_flag(str, "The forecast time; the log's end if not given."),
    "horizon": make_optional_flag(str, "How far ahead to forecast: the run's, or anything shorter."),
}
JSON_FLAGS = {"as_json": make_optional_flag(bool, "Print JSON, one object per line.", "--json")}
ITEM_FLAGS = {"item": make_optional_flag(list[str], "Only this item, which may be new; may be repeated.")}
TABLE_OUTPUT_FLAGS = {"out": make_table_flag("Write a table here, instead of printing it.")}
BOUND_FLAGS = {
    "fail_under": make_optional_flag(list[str], "Exit 3 below this AUC, or METRIC=VALUE; may be repeated."),
    "fail_over": make_optional_flag(list[str], "Exit 3 above METRIC=VALUE, such as calibration=1.5; may be repeated."),
}
