"""Parsing of database URLs, such as `sqlite:///shop.db?table=orders`. No message or name contains a password."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_plus

from influence.errors import OptionError

ENGINES = {"sqlite": "sqlite", "duckdb": "duckdb", "postgresql": "postgresql", "postgres": "postgresql"}
# A scheme may name a driver, as in postgresql+psycopg. `Path` reduces the slashes after it to one.
DATABASE_SCHEME_PATTERN = re.compile(rf"({'|'.join(ENGINES)})(\+\w+)?:/", re.I)
# The password extends to the last @ before the parameters, so its special characters need no escaping.
PASSWORD_PATTERN = re.compile(r"([^:/?]*):((?:(?![?&]\w+=).)*)@", re.S)
HOST_PATTERN = r"(\[[^]]*\]|[^:/@,[]*)(:\d+)?"
SERVER_PATTERN = rf"([^:/]*@)?{HOST_PATTERN}(,{HOST_PATTERN})*(/[^@]*)?"


@dataclass(frozen=True, repr=False)
class DatabaseTable:
    """A table or the result of a query in a database. Exactly one of `table` and `query` is set."""

    engine: str  # A value of `ENGINES`.
    location: str  # A file's path, or `user@host:port/database`.
    table: str | None  # `name` or `schema.name`
    query: str | None
    parameters: dict[str, str] = field(default_factory=dict, hash=False)  # For the driver, with any password.

    def __repr__(self) -> str:
        """Return the URL without the parameters and the text of a query, which may hold secrets."""
        selection = f"table={self.table}" if self.table else "query=..."
        return f"{self.engine}://{'/' if self.path else ''}{self.location}?{selection}"

    @property
    def path(self) -> Path | None:
        """The database file, or None for a server."""
        return None if self.engine == "postgresql" else Path(self.location).expanduser()

    def is_same_table(self, other: "DatabaseTable | None") -> bool:
        """Return whether `other` may be this table. Host names, default schemas and letter case have aliases."""

        def get_key(database: DatabaseTable) -> tuple[str, str]:
            name = os.path.realpath(database.path) if database.path else database.location.rpartition("/")[2]
            return name, re.sub(r"^(main|public)\.", "", str(database.table).lower())

        return other is not None and get_key(self) == get_key(other)


def is_url(source: Any) -> bool:
    """Return whether `source` is a `DatabaseTable`, or text or a path that begins with a URL scheme."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, DatabaseTable)
    return bool(DATABASE_SCHEME_PATTERN.match(os.fspath(source)) or re.match(r"[\w+:]+://", os.fspath(source)))


def parse_database_url(source: Any) -> DatabaseTable | None:
    """Return the table that `source` names, or None if `source` is no URL.

    A `query` that contains whitespace is SQL up to the end of the URL. Any other value is percent-decoded.

    Raises:
        OptionError: If the scheme is unsupported, or the URL does not have exactly one of `table` and `query`.
    """
    if isinstance(source, DatabaseTable) or not is_url(source):
        return source if isinstance(source, DatabaseTable) else None
    scheme, separator, rest = os.fspath(source).partition("://")
    match = DATABASE_SCHEME_PATTERN.match(os.fspath(source))
    if not match:
        fix = "give a local file, or a URL that begins with sqlite:///, duckdb:/// or postgresql://"
        raise OptionError(f"the URL scheme {scheme!r} is not supported: {fix}")
    engine = ENGINES[match[1].lower()]
    if not separator or "/" in scheme or (engine != "postgresql" and not rest.startswith("/")):
        example = "postgresql://user@host/shop" if engine == "postgresql" else f"{engine}:///shop.db"
        raise OptionError(f"a {engine} URL is malformed: give it as text, in the form {example}?table=orders")
    parameters = {}
    if query := re.search(r"(?s)[?&]query=([^&]*\s.*)", rest):
        parameters["query"] = query[1]
        rest = rest[: query.start()]
    if engine == "postgresql" and (credentials := PASSWORD_PATTERN.match(rest)):
        parameters["password"] = unquote(credentials[2])
        rest = f"{credentials[1]}@{rest[credentials.end() :]}"
    location, _, parameter_text = rest.partition("?")
    if engine == "postgresql" and not re.fullmatch(SERVER_PATTERN, location):
        raise OptionError("a postgresql URL is malformed: percent-encode special characters in the user and password")
    for key, _, value in (pair.partition("=") for pair in parameter_text.split("&") if pair):
        if key in parameters:
            raise OptionError(f"a {engine} URL repeats a parameter: give each once")
        parameters[key] = unquote_plus(value) if key in ("table", "query") else unquote(value)
    table = parameters.pop("table", None)
    sql = parameters.pop("query", None)
    if bool(table) == bool(sql) or (parameters and engine != "postgresql"):
        raise OptionError(f"a {engine} URL must end in either ?table=NAME or ?query=SQL")
    if engine != "postgresql":
        location = unquote(location[1:])
    return DatabaseTable(engine, location, table, sql, parameters)
