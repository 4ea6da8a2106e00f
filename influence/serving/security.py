"""Access control: a bearer token, or else checks that admit only local programs and no web page."""

import hmac
import ipaddress
import os
import re
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request

from influence.errors import OptionError

TOKEN_VARIABLE = "INFLUENCE_TOKEN"
MIN_TOKEN_LENGTH = 16
HOST_HEADER_PATTERN = re.compile(r"(?:\[(.+)\]|([^:]+))(?::\d+)?")


def read_token(token_file: str | Path | None) -> str | None:
    """Return the token in `token_file`, or else in the environment, or None if there is neither."""
    if token_file is None:
        return os.environ.get(TOKEN_VARIABLE, "").strip() or None
    try:
        return Path(token_file).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise OptionError(f"`token_file` cannot be read ({error}): give a text file that holds the token") from None


def validate_token(token: str | None) -> None:
    if token is not None and not re.fullmatch(f"[!-~]{{{MIN_TOKEN_LENGTH},}}", token):
        raise OptionError(
            f"the token must have at least {MIN_TOKEN_LENGTH} ASCII characters and no space: generate one with "
            "openssl rand -hex 32"
        )


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address. No name is resolved."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def has_valid_token(request: Request, token: str) -> bool:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    return hmac.compare_digest(credentials.strip().encode(), token.encode()) and scheme.lower() == "bearer"


def authorize_request(request: Request, token: str | None) -> None:
    """Raise `HTTPException` unless the request has `token` or, if that is None, comes from a local program."""
    if token is not None:
        if not has_valid_token(request, token):
            message = "the token is missing or wrong: send the header Authorization: Bearer TOKEN"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return
    # The client's address matters if another ASGI server binds the application elsewhere. The Host header reveals a
    # page whose own domain resolves to loopback (DNS rebinding).
    host = HOST_HEADER_PATTERN.fullmatch(request.headers.get("host", ""))
    if not (host and is_loopback(host[1] or host[2])) or (request.client and not is_loopback(request.client.host)):
        raise HTTPException(403, f"without a token, only localhost is served: set {TOKEN_VARIABLE} on the server")
    if "origin" in request.headers or request.headers.get("sec-fetch-site", "none") != "none":
        raise HTTPException(403, "without a token, requests from web pages are rejected")
