"""The command line. It only parses arguments and prints results, and imports the numeric libraries lazily."""

import atexit
import gc
import signal
import sys

from influence.cli.application import EXIT_INPUT_ERROR, EXIT_SYSTEM_ERROR, FLAG_KEYWORDS
from influence.cli.commands import app
from influence.cli.compile import fill_kernel_cache as fill_kernel_cache
from influence.cli.features import write_features as write_features
from influence.cli.measure import print_measurement as print_measurement
from influence.cli.serve import start_server as start_server
from influence.cli.validate import print_validation as print_validation
from influence.errors import InputError, replace_keywords_with_flags


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Invalid input exits with status 2, and a system error, such as a full disk, with status 4."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # Unwinding removes temporary files.
    # Otherwise the garbage collector scans the libraries' many objects repeatedly during import, and again at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="influence")
    except (InputError, OSError, MemoryError) as error:
        message = replace_keywords_with_flags(str(error) or type(error).__name__, FLAG_KEYWORDS)
        print(f"error: {message}", file=sys.stderr)
        sys.exit(EXIT_INPUT_ERROR if isinstance(error, InputError) else EXIT_SYSTEM_ERROR)
