"""The typer application: global options, logging, and the decorator that registers a command with its flags."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand, TyperOption

from influence.errors import OptionError, replace_keywords_with_flags
from influence.io.database_url import is_url
from influence.options import read_config
from influence.runtime import is_leader_process, limit_library_threads
from influence.version import __version__

EXIT_INPUT_ERROR = 2
EXIT_OUT_OF_BOUNDS = 3
EXIT_SYSTEM_ERROR = 4
IS_LEADER = is_leader_process()
FLAG_KEYWORDS: set[str] = set()  # The keywords of all registered commands, which messages show as flags.

logger = logging.getLogger("influence")
app = typer.Typer(rich_markup_mode=None, add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True)


class StrictCommand(TyperCommand):
    """A command that rejects a repeated single-valued option, of which the parser would keep only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, extra_arguments, occurrences = self.make_parser(ctx).parse_args(args=list(args))
        if any(map(is_url, extra_arguments)):  # The parser's own message would show the password.
            raise OptionError("a URL is given without a flag: put one such as --actions before it")
        for parameter, count in Counter(occurrences).items():
            if count == 1 or not isinstance(parameter, TyperOption) or parameter.multiple:
                continue
            if not parameter.is_flag or parameter.secondary_opts:  # A flag with no negative form has only one value.
                names = "/".join([*parameter.opts, *parameter.secondary_opts])
                raise OptionError(f"{names} is given {count} times, and takes one value: give it once")
        return super().parse_args(ctx, args)


def register_command(
    command_name: str, *flag_groups: dict[str, Any], **command_flags: Any
) -> Callable[[Callable[..., None]], None]:
    """Return a decorator that registers a function as a command, with its docstring as the help text.

    The command takes the function's named parameters, `command_flags` and `flag_groups`. The function receives only the
    flags that the user gave, through its `**flags` parameter.
    """

    def register_function(function: Callable[..., None]) -> None:
        declared = inspect.signature(function).parameters.values()
        parameters = [parameter for parameter in declared if parameter.kind is not parameter.VAR_KEYWORD]
        for group in (command_flags, *flag_groups):
            parameters += [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                for name, annotation in group.items()
            ]

        def run_command(**values: Any) -> None:
            config = read_config(values["config"]) if values.get("config") else {}
            limit_library_threads(values["threads"] or config.get("threads"))
            function(**{name: value for name, value in values.items() if value is not None})

        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        FLAG_KEYWORDS.update(run_command.__annotations__)
        summary = str(function.__doc__).split(". ")[0].rstrip(".") + "."
        app.command(command_name, cls=StrictCommand, help=function.__doc__, short_help=summary)(run_command)

    return register_function


def print_result(result: str) -> None:
    """Print to stdout, on the leader only."""
    if IS_LEADER:
        print(result)


def show_version(requested: bool) -> None:
    if requested:
        print_result(__version__)
        raise typer.Exit


class FlagFormatter(logging.Formatter):
    """A log formatter that writes Python keywords as command-line flags."""

    def format(self, record: logging.LogRecord) -> str:
        return replace_keywords_with_flags(super().format(record), FLAG_KEYWORDS)


@app.callback()
def configure_logging(
    context: typer.Context,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Log every epoch.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Log only warnings.")] = False,
    version: Annotated[bool, Option("--version", callback=show_version, help="Print the version.")] = False,
) -> None:
    """Given who did what when, and who follows whom if known, who acts next?"""
    if quiet or not IS_LEADER:
        logger.setLevel(logging.WARNING)
    else:
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    handler = logging.StreamHandler()
    handler.setFormatter(FlagFormatter())
    logger.addHandler(handler)
    context.call_on_close(lambda: logger.removeHandler(handler))
