"""The schema of a request's options. Python keywords, flags and HTTP fields derive from it."""

import dataclasses
import numbers
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, TypedDict

from dclmdb_ext.config.fitting import MAX_DIAL
from dclmdb_ext.inference import conditions, request_context
from dclmdb_ext.inference.conditions import Scalar, format_value, is_number, parse_number_argument
from dclmdb_ext.runtime.errors import InputError

MAX_COUNT = 2**31 - 1
# The JSON types of the HTTP schema. The Python API also accepts arrays, sets and dates.
_JsonIds = list[str | int]
_JsonValues = Scalar | list[Scalar]
_JsonConditions = dict[str, _JsonValues | dict[str, _JsonValues]]


class BoostEntry(TypedDict, total=False):
    """Multiplies the odds of the items that match both `where` and `items` by `factor`."""

    where: _JsonConditions
    items: _JsonIds
    factor: typing.Required[float]


@dataclasses.dataclass(frozen=True)
class Option:
    """The declaration of one request option. Both parsers take the option's name first.

    Attributes:
        help: The text of the flag and of the HTTP field.
        json_type: The type in the HTTP schema.
        parse: Validates a Python or JSON value, and returns its canonical form.
        parse_arguments: Converts the arguments of a flag or a query string into an argument of
            `parse`.
        metavar: The argument's placeholder in the flag's help.
        is_scalar: Whether the flag takes exactly one argument.
    """

    help: str
    json_type: Any
    parse: Callable[[str, Any], Any]
    parse_arguments: Callable[[str, Sequence[str]], Any]
    metavar: str
    is_scalar: bool = False


def _declare_ids(help: str) -> Option:
    return Option(help, _JsonIds, conditions.parse_ids, lambda _, words: list(words), "ID")


def declare_number(help: str, number_type: type, minimum: float, maximum: float) -> Option:
    """Declare an option of `number_type` (int or float) in the range [`minimum`, `maximum`]."""

    def parse_number(name: str, value: Any) -> float:
        has_type = number_type is float or isinstance(value, numbers.Integral)
        if not (has_type and is_number(value) and minimum <= value <= maximum):
            kind = "a number" if number_type is float else "an integer"
            raise InputError(
                f"`{name}` must be {kind} from {minimum:,} to {maximum:,}, "
                f"got {format_value(value)}"
            )
        return number_type(value)

    def parse_arguments(name: str, words: Sequence[str]) -> Any:
        return parse_number_argument(words[0]) if len(words) == 1 else list(words)

    metavar = "X" if number_type is float else "N"
    return Option(help, number_type, parse_number, parse_arguments, metavar, is_scalar=True)


def _parse_quotas(name: str, quotas: object) -> dict[str, int]:
    columns = conditions.check_column_mapping(name, quotas, '{"brand": 2}')
    for column, quota in columns.items():
        if not (is_number(quota) and quota >= 1 and isinstance(quota, numbers.Integral)):
            raise InputError(
                f"`{name}` quotas must be positive integers, got "
                f"{format_value(quota)} for column {format_value(column)}"
            )
    return {str(column): int(quota) for column, quota in columns.items()}


def _parse_quota_arguments(name: str, words: Sequence[str]) -> dict[str, Any]:
    if invalid := [word for word in words if "=" not in word]:
        raise InputError(f"`{name}` takes pairs such as brand=2, got {format_value(invalid[0])}")
    quotas: dict[str, str] = {}
    for column, _, quota in (word.partition("=") for word in words):
        if quotas.setdefault(column, quota) != quota:
            raise InputError(
                f"`{name}` has two quotas for column {format_value(column)}, "
                f"{format_value(quotas[column])} and {format_value(quota)}"
            )
    return {column: parse_number_argument(quota) for column, quota in quotas.items()}


class RuleOptions(TypedDict, total=False):
    """The options that can also be standing rules."""

    allow: Annotated[Any, _declare_ids("list only these items")]
    deny: Annotated[Any, _declare_ids("never list these items")]
    where: Annotated[
        Mapping[str, Any] | None,
        Option(
            "list only the items whose catalogue columns meet these conditions",
            _JsonConditions,
            conditions.parse_conditions,
            conditions.parse_condition_arguments,
            "COLUMN{=,!=,<,<=,>,>=}VALUE",
        ),
    ]
    boost: Annotated[
        Sequence[Mapping[str, Any]] | None,
        Option(
            "multiply the odds of the items that meet some conditions by a factor",
            list[BoostEntry],
            conditions.parse_boosts,
            conditions.parse_boost_arguments,
            "FACTOR CONDITION",
        ),
    ]


class SimilarityOptions(RuleOptions, total=False):
    """The options that do not depend on a user, which item-similarity requests accept."""

    pin: Annotated[Any, _declare_ids("list these items first, unless a filter excludes them")]
    max_per: Annotated[
        Mapping[str, int] | None,
        Option(
            "list at most so many items for each value of a catalogue column",
            dict[str, int],
            _parse_quotas,
            _parse_quota_arguments,
            "COLUMN=N",
        ),
    ]
    diversity: Annotated[
        float | None,
        declare_number("from 0 to 1: how much to prefer items unlike earlier ones", float, 0, 1),
    ]
    offset: Annotated[
        int | None, declare_number("skip this many items of the list", int, 0, MAX_COUNT)
    ]


class RequestOptions(SimilarityOptions, total=False):
    """All options of a recommendation request. None is equivalent to omitting an option."""

    dial: Annotated[
        float | None,
        declare_number(
            "higher values favour less popular items (default: the model's)",
            float,
            -MAX_DIAL,
            MAX_DIAL,
        ),
    ]
    context: Annotated[
        Mapping[str, Any] | None,
        Option(
            "the visit's values of context columns, or the visitor's of user attributes",
            dict[str, _JsonValues | None],
            request_context.parse_context,
            request_context.parse_context_arguments,
            "COLUMN=VALUE",
        ),
    ]
    max_repeats: Annotated[
        int | None,
        declare_number("list at most so many items that the user already has", int, 0, MAX_COUNT),
    ]


OPTIONS: dict[str, Option] = {
    name: annotation.__metadata__[0]
    for name, annotation in typing.get_type_hints(RequestOptions, include_extras=True).items()
}
RULE_NAMES = tuple(RuleOptions.__annotations__)
SIMILARITY_OPTION_NAMES = tuple(SimilarityOptions.__annotations__)
ID_OPTION_NAMES = tuple(name for name, option in OPTIONS.items() if option.json_type is _JsonIds)


def parse_options(values: Mapping[str, Any], names: Collection[str] = OPTIONS) -> RequestOptions:
    """Validate options, and return those that are not None in their canonical form.

    Args:
        values: Python or JSON values, by option name.
        names: The options that this kind of request takes.

    Raises:
        InputError: For the first option that is unknown or invalid.
    """
    options: Any = {}
    for name, value in values.items():
        if name not in names:
            raise InputError(
                f"{f'`{name}`' if name in OPTIONS else format_value(name)} is not an option of "
                f"this request; the options are {', '.join(f'`{x}`' for x in names)}"
            )
        if value is not None:
            options[name] = OPTIONS[name].parse(name, value)
    return options


def parse_option_arguments(
    words: Mapping[str, Sequence[str]], names: Collection[str] = OPTIONS
) -> RequestOptions:
    """Like `parse_options`, for command-line or query-string arguments keyed by option name."""
    return parse_options(
        {
            name: OPTIONS[name].parse_arguments(name, x) if name in names else x
            for name, x in words.items()
        },
        names,
    )
