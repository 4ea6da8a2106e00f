"""The `features` command."""

from typing import Annotated, Any

from typer import Option

from influence.cli.application import register_command
from influence.cli.commands import load_run_and_tables
from influence.cli.flags import RUN_FLAGS, RunDirectory, make_optional_flag, parse_table_location

QUERIES_FLAG = Option(help="Rows of user, item and time.", parser=parse_table_location, metavar="<path|url>")
OUTPUT_FLAG = Option(
    help="A .parquet, .csv, .tsv or .csv.gz file, or a database URL.", parser=parse_table_location, metavar="<path|url>"
)


@register_command(
    "features",
    RUN_FLAGS,
    labels=make_optional_flag(bool, "Add whether the user acted within the run's horizon.", "--labels"),
)
def write_features(
    run: RunDirectory, queries: Annotated[str, QUERIES_FLAG], out: Annotated[str, OUTPUT_FLAG], **flags: Any
) -> None:
    """Write the history features that the run's model reads for each query, as of that query's time."""
    model, tables, arguments = load_run_and_tables(run, flags)
    model.features(tables, queries=queries, out=out, **arguments)
