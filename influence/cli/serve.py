"""The `serve` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from influence.cli.application import register_command
from influence.cli.flags import RUN_FLAGS, RunDirectory, make_optional_flag


@register_command(
    "serve",
    RUN_FLAGS,
    host=make_optional_flag(str, "The address to listen on; any but loopback needs a token.  [default: 127.0.0.1]"),
    port=make_optional_flag(int, "The TCP port; 0 selects a free one.  [default: 8000]"),
    token_file=make_optional_flag(Path, "A file with the bearer token; INFLUENCE_TOKEN if not given."),
)
def start_server(
    run: RunDirectory, state: Annotated[Path, Option(help="The directory that stores the posted rows.")], **flags: Any
) -> None:
    """Serve recommendations over HTTP, and accept new rows. A replaced run is loaded without a restart."""
    from influence.serving import serve

    serve(run, state=state, **flags)
