"""The bodies of requests and responses, as /openapi.json describes them.

Rows of tables are parsed by the table readers, so that they mean what they would in a file.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Id = Annotated[str | int, Field(description="7 and '7' are the same id.")]
Time = Annotated[str | float, Field(description="A number in the tables' unit, or a date as the tables write it.")]
ForecastTime = Annotated[str | float, Field(description="The forecast time: a number, or an ISO 8601 date.")]
Probability = Annotated[float, Field(ge=0, le=1, description="Of an action within the run's horizon.")]


class Pair(BaseModel):
    user: Id
    item: Id


class ActionRow(Pair):
    time: Time
    action: str | None = Field(None, description="The type of action; required if the action log has types.")
    value: float | None = None


class FollowRow(BaseModel):
    follower: Id
    followee: Id
    time: Time | None = None
    end: Time | None = None
    weight: float | None = None
    relation: str | None = None


class UserRow(BaseModel):
    """Any other field is an attribute."""

    model_config = ConfigDict(extra="allow")
    user: Id
    time: Time | None = None


class ItemRow(BaseModel):
    """Any other field is an attribute."""

    model_config = ConfigDict(extra="allow")
    item: Id
    time: Time | None = None


class ScoredItem(BaseModel):
    item: Id
    probability: Probability


class ScoredUser(BaseModel):
    user: Id
    probability: Probability


class ScoredPair(Pair):
    probability: Probability
    status: Literal["unexposed", "exposed", "adopted", "repeat"]


class Recommendations(BaseModel):
    time: ForecastTime
    items: list[ScoredItem]


class Audience(BaseModel):
    time: ForecastTime
    users: list[ScoredUser]


class Scores(BaseModel):
    time: ForecastTime
    scores: list[ScoredPair]


class Receipt(BaseModel):
    rows: int = Field(description="The number of rows in the request, all of which are on disk.")
    duplicate: bool = Field(description="Whether the request had been stored before.")


class Health(BaseModel):
    """If the server has a token, a request without it gets only `status`."""

    status: Literal["ok", "degraded"]
    problems: dict[Literal["reload", "forecast", "journal"], str] | None = None
    run: str | None = Field(None, description="A hash of the served run.")
    time: ForecastTime | None = None
    stored_requests: int | None = None


class Error(BaseModel):
    error: str
    row: int | None = Field(None, description="The invalid row of the request, counted from 1.")


ROW_MODELS: dict[str, type[BaseModel]] = {
    "actions": ActionRow,
    "follows": FollowRow,
    "users": UserRow,
    "items": ItemRow,
}


def describe_list_body(row_model: type[BaseModel], **constraints: int) -> dict[str, Any]:
    """Return the OpenAPI fields of an operation whose body is a JSON list of `row_model`."""
    schema = {"type": "array", "items": row_model.model_json_schema(), **constraints}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
