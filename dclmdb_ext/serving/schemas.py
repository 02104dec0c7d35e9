"""Request and response schemas, with their size limits."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NotRequired, TypedDict

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SkipValidation,
    StrictInt,
    StrictStr,
    TypeAdapter,
    create_model,
    model_validator,
)

from dclmdb_ext.inference.conditions import format_value, parse_event_arguments
from dclmdb_ext.inference.options import (
    OPTIONS,
    SIMILARITY_OPTION_NAMES,
    RequestOptions,
    declare_number,
    parse_option_arguments,
    parse_options,
)
from dclmdb_ext.inference.request_events import RequestEvent, parse_events
from dclmdb_ext.runtime.errors import InputError

MAX_K, MAX_HISTORY_ITEMS, MAX_IDS, DEFAULT_K = 1000, 1000, 10_000, 10
_MAX_FIELDS = 64  # more than any request defines
_MAX_DEPTH, _MAX_INTEGER_BITS = 6, 256
_K = declare_number("the number of items to return", int, 1, MAX_K)

Id = StrictStr | StrictInt
IdList = Annotated[list[Id], Field(max_length=MAX_IDS, fail_fast=True)]


class EventRecord(TypedDict):
    """An event with its type, such as view or dislike, its rating and its time."""

    item: Id
    event: NotRequired[str]
    rating: NotRequired[float]
    time: NotRequired[str | float]


class ListRequest(NamedTuple):
    """A validated request for a list, from a query string or a body."""

    k: int
    options: RequestOptions
    user: str | int | None
    items: list[RequestEvent]
    item: str | int | None


def _check_json_value(name: str, value: object, depth: int = 0) -> None:
    """Validates the server-only limits on list length, nesting depth, nulls and integer size."""
    if isinstance(value, list | dict):
        if len(value) > MAX_IDS or depth == _MAX_DEPTH:
            raise InputError(
                f"`{name}` exceeds the limit of {MAX_IDS:,} values in a list, got {len(value):,}"
                if depth < _MAX_DEPTH
                else f"`{name}` exceeds the maximum nesting depth of {_MAX_DEPTH} levels"
            )
        for child in value.values() if isinstance(value, dict) else value:
            if child is None and isinstance(value, list):
                raise InputError(f"`{name}` must not contain null list elements")
            if type(child) is not str:
                _check_json_value(name, child, depth + 1)
    elif isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise InputError(f"`{name}` has an integer that exceeds {_MAX_INTEGER_BITS} bits")


def parse_query_string(pairs: Iterable[tuple[str, str]], schema: type["ListBody"]) -> ListRequest:
    """Parses the fields of `schema` from a query string, with the value syntax of CLI flags.

    Raises:
        InputError: For a field that is unknown, invalid, repeated or missing.
    """
    words: dict[str, list[str]] = {}
    for name, word in pairs:
        words.setdefault(name, []).append(word)
    fields = schema.__pydantic_fields__
    for name, values in words.items():
        if name not in fields:
            raise InputError(f"{format_value(name)} is not one of the fields {', '.join(fields)}")
        if len(values) > (limit := 1 if name in ("user", "item") else MAX_HISTORY_ITEMS):
            raise InputError(f"`{name}` is given {len(values):,} times; the limit is {limit:,}")
    for name in ("item", "items"):
        if name not in words and name in fields and fields[name].is_required():
            raise InputError(f"`{name}` is required")
    (user,), (item,) = words.pop("user", [None]), words.pop("item", [None])
    k = _K.parse("k", _K.parse_arguments("k", words.pop("k"))) if "k" in words else DEFAULT_K
    events = parse_event_arguments("items", words.pop("items")) if "items" in words else []
    _check_json_value("items", events)
    return ListRequest(
        k, parse_option_arguments(words), user, events and parse_events(events), item
    )


def describe_query_parameters(schema: type["ListBody"]) -> dict[str, Any]:
    """Returns the OpenAPI parameters of the GET route that takes the fields of `schema`."""
    parameters = []
    for name, field in schema.model_fields.items():
        option = (OPTIONS | {"k": _K}).get(name)
        json_type: Any = str if name in ("user", "item") else list[str]
        description = field.description
        if option and option.is_scalar:
            json_type = option.json_type
        elif option:
            description = f"{description}; written as {option.metavar}"
        parameters.append(
            {"name": name, "in": "query", "required": field.is_required()}
            | {"description": description, "schema": TypeAdapter(json_type).json_schema()}
        )
    return {"parameters": parameters}


class _ClosedSchema(BaseModel):
    """Rejects unknown fields, so that a misspelt filter is not silently ignored."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _limit_unknown_fields(cls, fields: object) -> object:
        """Keeps only the first unknown field, because pydantic builds an error for each one."""
        if not isinstance(fields, dict) or len(fields) <= _MAX_FIELDS:
            return fields
        unknown = next(name for name in fields if name not in cls.model_fields)
        return {name: fields[name] for name in (*cls.model_fields, unknown) if name in fields}


class ListBody(_ClosedSchema):
    """A list request body. Pydantic only documents its fields; the library validates them."""

    model_config = ConfigDict(strict=True)

    def parse_request(self) -> ListRequest:
        """Parses and validates the body. Raises InputError for the first invalid field."""
        fields = {name: getattr(self, name) for name in sorted(self.model_fields_set)}
        for name, value in fields.items():
            _check_json_value(name, value)
        k, events = _K.parse("k", fields.pop("k", DEFAULT_K)), fields.pop("items", [])
        user, item = fields.pop("user", None), fields.pop("item", None)
        return ListRequest(k, parse_options(fields), user, events and parse_events(events), item)


def _create_body(name: str, option_names: Collection[str], **fields: Any) -> type[ListBody]:
    for option_name in option_names:
        option = OPTIONS[option_name]
        annotation = SkipValidation[option.json_type | None]  # type: ignore[name-defined]
        fields[option_name] = annotation, Field(None, description=option.help)
    return create_model(name, __base__=ListBody, **fields)


def _declare_events(description: str, default: Any = ...) -> tuple[Any, Any]:
    field = Field(default, max_length=MAX_HISTORY_ITEMS, description=description)
    return list[SkipValidation[Id | EventRecord]], field


_USER = Id | None, Field(None, description="a user's id; without it, a new visitor")
_ITEM = Id, Field(description="an item's id")
_EVENTS = _declare_events("recent items or events, oldest first", [])
_LENGTH = SkipValidation[int], Field(DEFAULT_K, description=f"{_K.help}, at most {MAX_K:,}")

if TYPE_CHECKING:
    RecommendRequest = ListBody
    SimilarRequest = ListBody
    ExplainRequest = ListBody
    ComplementRequest = ListBody
    ExplorerExplainRequest = ListBody
else:
    RecommendRequest = _create_body(
        "RecommendRequest", OPTIONS, user=_USER, items=_EVENTS, k=_LENGTH
    )
    SimilarRequest = _create_body("SimilarRequest", SIMILARITY_OPTION_NAMES, item=_ITEM, k=_LENGTH)
    _BASKET = _declare_events("the basket's items")
    ComplementRequest = _create_body(
        "ComplementRequest", OPTIONS, items=_BASKET, user=_USER, k=_LENGTH
    )
    ExplorerExplainRequest = _create_body(
        "ExplorerExplainRequest", OPTIONS, item=_ITEM, user=_USER, items=_EVENTS, k=_LENGTH
    )
    ExplainRequest = _create_body(
        "ExplainRequest", ["dial", "context"], item=_ITEM, user=_USER, items=_EVENTS
    )


class ScoreRequest(_ClosedSchema):
    user: Id
    items: IdList
    dial: SkipValidation[float | None] = Field(None, description=OPTIONS["dial"].help)


class ItemsResponse(BaseModel):
    items: list[Id]
    scores: list[float]
    titles: list[str] | None = Field(None, description="present only if the model has titles")
    version: str = Field(description="the version of the model that responded")


class ListResponse(ItemsResponse):
    unknown_items: list[Id] = Field(description="unknown ids in the request's `items`")
    unknown_allow: list[Id] | None = Field(None, description="unknown ids in `allow`")
    unknown_deny: list[Id] | None = Field(None, description="unknown ids in `deny`")
    unknown_pin: list[Id] | None = Field(None, description="unknown ids in `pin`")
    unknown_boost: list[Id] | None = Field(None, description="unknown ids in `boost`")


class RecommendResponse(ListResponse):
    fallback: bool = Field(description="true for the cold-start fallback ranking")
    stale: bool | None = Field(None, description="present if live events could not be read")
    request_id: str | None = Field(None, description="present if lists are logged; for events")
    explored: list[bool] | None = Field(None, description="whether each item was sampled")
    variant: str | None = Field(None, description="control or challenger, in an A/B test")


class ExplainResponse(ItemsResponse):
    """`items` are history items, and `scores` are the decrease in `score` without each one."""

    score: float
    parts: dict[str, float]
    fallback: bool = Field(description="true if the score is from the cold-start fallback")
    unknown_items: list[Id] = Field(description="unknown ids in the request's `items`")


class ErrorResponse(BaseModel):
    detail: str
