"""The ASGI application: its endpoints, and the status code of each error."""

import asyncio
import logging
import sqlite3
from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Query, Request, Response
from fastapi import Path as PathParameter
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from influence.api import load
from influence.data.tables import Tables
from influence.errors import InputError, OptionError, StorageError
from influence.forecaster import ColumnOption, Forecaster, StrPath
from influence.io.cells import MAX_ID_BYTES
from influence.io.paths import resolve_input_paths, resolve_path
from influence.io.sources import TableSource
from influence.serving import schemas
from influence.serving.batching import BatchWorker, OverloadError
from influence.serving.journal import JournalEntry
from influence.serving.metrics import MetricsMiddleware, create_registry
from influence.serving.rows import MalformedBodyError, RowError, parse_pair_ids, parse_rows
from influence.serving.security import authorize_request, has_valid_token, validate_token
from influence.serving.service import KeyConflictError, Service, WriteRequest
from influence.serving.snapshot import RecommendationQuery, Snapshot
from influence.version import __version__

logger = logging.getLogger("influence.serving")
MAX_BODY_BYTES = 4 * 2**20
MAX_RECOMMENDATIONS = 1000
MAX_AUDIENCE_SIZE = 10_000
MAX_PAIRS = 10_000
MAX_KEY_LENGTH = 255
STATUS_CODES: dict[type[Exception], int] = {
    MalformedBodyError: 400,
    ClientDisconnect: 400,
    KeyConflictError: 409,
    InputError: 422,
    OverloadError: 503,
    sqlite3.Error: 503,
}
IdParameter = Annotated[str, PathParameter(min_length=1, max_length=MAX_ID_BYTES, description="Percent-encoded.")]


class AnyTextConvertor(PathConvertor):
    """Matches any id in a path. Starlette's own `path` excludes line breaks."""

    regex = "(?s:.*)"


register_url_convertor("any_text", AnyTextConvertor())


def create_app(
    run: StrPath,
    follows: TableSource = None,
    actions: TableSource = None,
    users: TableSource = None,
    items: TableSource = None,
    *,
    state: StrPath,
    token: str | None = None,
    column: ColumnOption | None = None,
    time_unit: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    model: str | None = None,
    device: str = "auto",
    threads: int | None = None,
) -> FastAPI:
    """Load a run and its tables, and return a warm ASGI application for one worker process.

    The application holds `state` until its lifespan ends. The other keywords are those of `load` and `Forecaster.read`.

    Args:
        run: The run's directory. When it is replaced, the run and the tables are read again.
        follows: The edges, if the run was trained with them.
        actions: The action log.
        users: Attributes of users, if any.
        items: Attributes of items, if any.
        state: The directory that stores the posted rows. It is created if it is missing.
        token: The bearer token that requests need. Without one, only programs on this machine are served.

    Raises:
        InputError: If the run or a table is invalid, or another server uses `state`.
    """
    validate_token(token)
    if isinstance(follows, Tables):
        raise OptionError("a server reads its tables again for each new run: give paths, URLs or frames")
    state_directory = resolve_path(state)
    for path in resolve_input_paths(run, follows, actions, users, items):
        if state_directory.is_relative_to(path):
            raise StorageError(f"{state} is inside the input {path}, which may be replaced: choose another `state`")
    formats: dict[str, Any] = {"column": column, "time_unit": time_unit, "date_format": date_format}

    def read_export(forecaster: Forecaster) -> Tables:
        return forecaster.read(follows, actions, users, items, encoding=encoding, **formats)

    load_forecaster = partial(load, run, model=model, device=device, threads=threads)
    return _build_app(Service(Path(run).expanduser(), state_directory, load_forecaster, read_export), token)


def _build_app(service: Service, token: str | None) -> FastAPI:
    @asynccontextmanager
    async def close_on_shutdown(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.close)

    async def require_access(request: Request) -> None:
        authorize_request(request, token)

    # The interactive documentation is off, because its pages load scripts from other hosts.
    app = FastAPI(
        title="influence",
        version=__version__,
        lifespan=close_on_shutdown,
        openapi_url=None,
        redirect_slashes=False,
        max_body_size=MAX_BODY_BYTES,
        responses={"4XX": {"model": schemas.Error}, 503: {"model": schemas.Error}},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    registry = create_registry(service)
    app.add_middleware(MetricsMiddleware, registry=registry)
    for error_type in (*STATUS_CODES, HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, _build_error_response)

    # `HTTPBearer` only declares the scheme in /openapi.json.
    dependencies = [Depends(require_access), *([Depends(HTTPBearer(auto_error=False))] if token else [])]
    router = APIRouter(dependencies=dependencies)
    _add_query_routes(router, service)
    for table_name in schemas.ROW_MODELS:
        _add_write_route(router, service, table_name)

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def get_metrics() -> Response:
        """Metrics in Prometheus' text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/openapi.json", include_in_schema=False)
    async def get_openapi() -> Response:
        return _build_response(app.openapi())

    @app.get("/health", response_model=schemas.Health, dependencies=[] if token else dependencies)
    async def get_health(request: Request) -> Response:
        """The status is 200 whenever queries are answered. `degraded` means that they lack a new run or some rows."""
        problems = service.list_problems()
        body: dict[str, Any] = {"status": "degraded" if problems else "ok"}
        if token is None or has_valid_token(request, token):
            deployment = service.deployment
            body |= {"problems": problems, "run": deployment.run_id, "time": deployment.snapshot.forecast_time}
            body["stored_requests"] = service.journal.last_sequence
        return _build_response(body)

    app.include_router(router)
    return app


def _add_query_routes(router: APIRouter, service: Service) -> None:
    @router.get("/users/{user:any_text}/recommendations", response_model=schemas.Recommendations)
    async def recommend_items(
        user: IdParameter, top: Annotated[int, Query(ge=1, le=MAX_RECOMMENDATIONS)] = 10
    ) -> Response:
        """The items that a user is most likely to act on, best first. The user may be new."""
        return _build_response(await _call_worker(service.recommender, RecommendationQuery(user, top)))

    @router.get("/items/{item:any_text}/audience", response_model=schemas.Audience)
    async def find_audience(
        item: IdParameter, top: Annotated[int, Query(ge=1, le=MAX_AUDIENCE_SIZE)] = 100
    ) -> Response:
        """The users who are most likely to act on an item, best first. The item may be new."""
        query = partial(Snapshot.find_audience, item=item, top=top)
        return _build_response(await _call_worker(service.audience_finder, query))

    pairs_body = schemas.describe_list_body(schemas.Pair, maxItems=MAX_PAIRS)

    @router.post("/scores", response_model=schemas.Scores, openapi_extra=pairs_body)
    async def score_pairs(request: Request) -> Response:
        """The probability of each pair, in order. Users and items may be new."""
        rows = parse_rows(await _read_json_body(request))
        if len(rows) > MAX_PAIRS:
            raise InputError(f"the request has {len(rows):,} pairs, over the limit of {MAX_PAIRS:,}: split it")
        query = partial(Snapshot.score_pairs, pairs=parse_pair_ids(rows))
        return _build_response(await _call_worker(service.scorer, query))


def _add_write_route(router: APIRouter, service: Service, table_name: str) -> None:
    @router.post(
        f"/{table_name}",
        name=f"append_{table_name}",
        response_model=schemas.Receipt,
        openapi_extra=schemas.describe_list_body(schemas.ROW_MODELS[table_name]),
    )
    async def append_rows(
        request: Request, idempotency_key: Annotated[str | None, Header(max_length=MAX_KEY_LENGTH)] = None
    ) -> Response:
        """Store all rows or none. After status 200 they are on disk. A request can always be retried."""
        body = await _read_json_body(request)
        rows = parse_rows(body)
        entry = JournalEntry.from_request(table_name, body, idempotency_key)
        is_duplicate = await _call_worker(service.writer, WriteRequest(entry, rows))
        return _build_response({"rows": len(rows), "duplicate": is_duplicate})


async def _read_json_body(request: Request) -> bytes:
    """Return the body. A web page cannot send this content type to another origin without a preflight request."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "the body must be JSON: send the header Content-Type: application/json")
    return (await request.body()).removeprefix(BOM_UTF8)


async def _call_worker(worker: BatchWorker, request: Any) -> Any:
    return await asyncio.wrap_future(worker.submit(request))


def _build_response(body: Any, status_code: int = 200, headers: Any = None) -> Response:
    return Response(to_json(body), status_code, headers, "application/json")


async def _build_error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _build_response({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        message = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
        return _build_response({"error": message}, 422)
    status_code = next(code for error_type, code in STATUS_CODES.items() if isinstance(error, error_type))
    body: dict[str, Any] = {"error": str(error)}
    if isinstance(error, RowError):
        body["row"] = error.row_number
    elif isinstance(error, sqlite3.Error):
        body["error"] = f"the journal cannot be written ({error}): retry later"
        logger.error("%s", body["error"])
    return _build_response(body, status_code, {"Retry-After": "1"} if status_code == 503 else None)
