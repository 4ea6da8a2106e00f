"""Running the application on uvicorn."""

import logging
import socket
import time

import uvicorn

from influence.errors import OptionError
from influence.forecaster import ColumnOption, StrPath
from influence.io.sources import TableSource
from influence.serving.app import create_app
from influence.serving.security import TOKEN_VARIABLE, is_loopback, read_token

logger = logging.getLogger("influence.serving")
LISTEN_BACKLOG = 2048
SHUTDOWN_TIMEOUT_SECONDS = 30  # for open requests
REPEATED_LOG_SECONDS = 600


class RepeatedLogFilter(logging.Filter):
    """Passes each message template once in `REPEATED_LOG_SECONDS`, since every query may repeat a warning."""

    def __init__(self) -> None:
        super().__init__()
        self._next_times: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        call_site = (record.pathname, record.lineno)
        if time.monotonic() < self._next_times.get(call_site, 0):
            return False
        self._next_times[call_site] = time.monotonic() + REPEATED_LOG_SECONDS
        return True


def serve(
    run: StrPath,
    follows: TableSource = None,
    actions: TableSource = None,
    users: TableSource = None,
    items: TableSource = None,
    *,
    state: StrPath,
    host: str = "127.0.0.1",
    port: int = 8000,
    token_file: StrPath | None = None,
    column: ColumnOption | None = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    model: str | None = None,
    device: str = "auto",
    threads: int | None = None,
) -> None:
    """Serve a run until SIGINT or SIGTERM. The other arguments are those of `create_app`.

    Args:
        host: The address to listen on. Any but a loopback address needs a token.
        port: The TCP port. 0 selects a free one, which is logged.
        token_file: A file that holds the token. The default is the environment variable `INFLUENCE_TOKEN`.

    Raises:
        InputError: If an argument is invalid, or the address or the state directory is in use.
    """
    token = read_token(token_file)
    if token is None and not is_loopback(host):
        raise OptionError(f"`host` is {host!r}, which other machines can reach: set {TOKEN_VARIABLE} or `token_file`")
    library_logger = logging.getLogger("influence")
    log_filter = RepeatedLogFilter()
    with _bind_socket(host, port) as listener:  # before the slow load, so that a port in use fails at once
        app = create_app(
            run,
            follows,
            actions,
            users,
            items,
            state=state,
            token=token,
            column=column,
            time_unit=time_unit,
            date_format=date_format,
            encoding=encoding,
            model=model,
            device=device,
            threads=threads,
        )
        try:
            library_logger.addFilter(log_filter)
            config = uvicorn.Config(
                app,
                http="h11",  # which limits the size of the headers
                ws="none",
                backlog=LISTEN_BACKLOG,
                log_config=None,
                access_log=False,
                proxy_headers=False,
                timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            )
            listener.listen(LISTEN_BACKLOG)
            logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
            uvicorn.Server(config).run([listener])
        finally:
            library_logger.removeFilter(log_filter)
            app.state.service.close()


def _bind_socket(host: str, port: int) -> socket.socket:
    """Return a bound socket that does not listen yet, so that connections fail until the service is ready."""
    # asyncio disables Nagle's algorithm only if the protocol is explicit.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise OptionError(f"cannot listen on {host} port {port} ({error}): give another `host` or `port`") from None
    return listener
