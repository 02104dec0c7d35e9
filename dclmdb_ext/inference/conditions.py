"""Parses the conditions of `where` and `boost`, from Python values and from command-line words.

The parsed form is JSON, and parsing is idempotent, so standing rules store the parsed form.
"""

import contextlib
import datetime
import json
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from dclmdb_ext.runtime.errors import InputError

MAX_COLUMNS, MAX_BOOSTS, MAX_BOOST_FACTOR = 16, 16, 1e9
BOUND_OPERATORS = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
_OPERATORS = {"in": "=", "not": "!="} | BOUND_OPERATORS
_OPERATOR_NAMES = {symbol: name for name, symbol in _OPERATORS.items()}
_CONDITION_PATTERN = re.compile(r"([^<>=]+?)(<=|>=|!=|<|>|=)(.*)", re.DOTALL)

Scalar = str | int | float | bool
# "in" and "not" map to lists of scalars, and the names in BOUND_OPERATORS to one scalar each.
Condition = dict[str, Any]
Conditions = dict[str, Condition]


class Boost(TypedDict):
    """Multiplies the odds of the items that match both `where` and `items` by `factor`."""

    where: NotRequired[Conditions]
    items: NotRequired[list[str | int]]
    factor: float


def format_value(value: object) -> str:
    """Return a short representation of a user's value, for an error message."""
    return text if len(text := repr(value)) <= 60 else f"{text[:57]}..."


def is_number(value: object) -> bool:
    """Return whether `value` is a real number, and not a boolean."""
    return type(value) in (int, float) or (
        isinstance(value, numbers.Real) and not isinstance(value, bool)
    )


def check_column_mapping(option: str, columns: object, example: str) -> Mapping[Any, Any]:
    """Return `columns`. Raises InputError unless it is a mapping of at most `MAX_COLUMNS` keys."""
    if not isinstance(columns, Mapping):
        raise InputError(
            f"`{option}` must be a mapping keyed by catalogue column, such as {example}; "
            f"got {format_value(columns)}"
        )
    if len(columns) > MAX_COLUMNS:
        raise InputError(f"`{option}` takes at most {MAX_COLUMNS} columns, got {len(columns):,}")
    return columns


def parse_conditions(option: str, where: object) -> Conditions:
    """Validate a mapping from columns to values, lists of values or mappings of operators.

    Raises:
        InputError: At the first value that is invalid. The message names `option`.
    """
    columns = check_column_mapping(option, where, '{"price": {"lt": 20}}')
    return {str(name): _parse_condition(option, name, x) for name, x in columns.items()}


def _parse_condition(option: str, column: object, condition: object) -> Condition:
    parsed: Condition = {}
    operands = condition if isinstance(condition, Mapping) else {"in": condition}
    for operator, operand in operands.items():
        if operator in BOUND_OPERATORS:
            parsed[operator] = _parse_scalar(option, column, operand)
        elif operator not in _OPERATORS:
            raise InputError(
                f"`{option}` has the operator {format_value(operator)} for column "
                f"{format_value(column)}, which is unsupported; expected one of "
                f"{', '.join(_OPERATORS)}"
            )
        elif isinstance(operand, str | bytes | Mapping) or not isinstance(operand, Iterable):
            parsed[operator] = [_parse_scalar(option, column, operand)]
        elif type(operand) is tuple and len(operand) == 2 and str not in map(type, operand):
            raise InputError(
                f"`{option}` has the tuple {format_value(operand)} for column "
                f"{format_value(column)}, which is ambiguous; write a range with gte and lte, "
                "or two values as a list"
            )
        else:
            values = operand.to_pylist() if hasattr(operand, "to_pylist") else operand
            parsed[operator] = [_parse_scalar(option, column, value) for value in values]
    if not parsed:
        raise InputError(f"`{option}` has an empty mapping for column {format_value(column)}")
    return parsed


def _parse_scalar(option: str, column: object, value: object) -> Scalar:
    import numpy as np  # imported late, because `--help` loads this module

    if isinstance(value, np.generic):  # convert via the decimal string, so float32 0.8 stays 0.8
        is_printed = isinstance(value, np.datetime64 | np.floating)
        value = str(value) if is_printed and value == value else value.item()
    if isinstance(value, str | int) or (isinstance(value, float) and value == value):
        return value
    if isinstance(value, datetime.date | numbers.Number) and value == value:
        return str(value)
    raise InputError(
        f"`{option}` has {format_value(value)} for column {format_value(column)}, which is "
        "unsupported; a value must be text, a number, a boolean or a date"
    )


def parse_boosts(option: str, boosts: object) -> list[Boost]:
    """Validate one boost or a list of them. Raises InputError, which names `option`."""
    entries = boosts if isinstance(boosts, list | tuple) else [boosts]
    if len(entries) > MAX_BOOSTS:
        raise InputError(f"`{option}` takes at most {MAX_BOOSTS} entries, got {len(entries):,}")
    return [_parse_boost(option, entry) for entry in entries]


def _parse_boost(option: str, entry: object) -> Boost:
    if not (
        isinstance(entry, Mapping)
        and "factor" in entry
        and len(entry) > 1
        and entry.keys() <= Boost.__annotations__.keys()
    ):
        raise InputError(
            f"each entry of `{option}` must be a mapping with the key 'factor', at least one of "
            f"'where' and 'items', and no other keys; got {format_value(entry)}"
        )
    if not (is_number(x := entry["factor"]) and 1 / MAX_BOOST_FACTOR <= x <= MAX_BOOST_FACTOR):
        raise InputError(
            f"a factor in `{option}` must be a number from {1 / MAX_BOOST_FACTOR:g} to "
            f"{MAX_BOOST_FACTOR:g}, got {format_value(x)}"
        )
    boost = Boost(factor=float(x))
    if "where" in entry:
        boost["where"] = parse_conditions(option, entry["where"])
    if "items" in entry:
        boost["items"] = parse_ids(option, entry["items"])
    return boost


def parse_ids(option: str, ids: Any) -> list[str | int]:
    """Return one id or a collection of ids as a list. Raises InputError, which names `option`."""
    from dclmdb_ext.data.ids import to_id_list

    try:
        return to_id_list(ids)
    except InputError as error:
        raise InputError(f"`{option}`: {error}") from None


def parse_number_argument(word: str) -> str | int | float:
    """Parse `word` as a number. Non-numeric text is returned unchanged for validation to reject."""
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(word)
    return word


def parse_json_argument(option: str, word: str) -> Any:
    """Parse a command-line argument as a JSON object, or return None if it is not JSON-like."""
    if not re.match(r'\s*\{\s*"', word):
        return None
    try:
        return json.loads(word)
    except (ValueError, RecursionError):
        raise InputError(f"`{option}` has invalid JSON in {format_value(word)}") from None


def parse_event_arguments(option: str, words: Sequence[str]) -> list[Any]:
    """Convert arguments that are item ids or JSON objects into the input of `parse_events`."""
    return [parse_json_argument(option, word) or word for word in words]


def parse_condition_arguments(option: str, words: Sequence[str]) -> Conditions:
    """Parse arguments such as `price<20` and `brand!=acme`. Repeated `=` values are ORed."""
    where: Conditions = {}
    for word in words:
        if not (match := _CONDITION_PATTERN.fullmatch(word)):
            raise InputError(
                f"`{option}` takes conditions such as category=tea, brand!=acme or price<20, "
                f"got {format_value(word)}"
            )
        condition, operator = where.setdefault(match[1].strip(), {}), _OPERATOR_NAMES[match[2]]
        if operator not in BOUND_OPERATORS:
            condition.setdefault(operator, []).append(match[3])
        elif condition.setdefault(operator, match[3]) != match[3]:
            raise InputError(
                f"`{option}` has duplicate {match[2]} bounds for column {format_value(match[1])}: "
                f"{format_value(condition[operator])} and {format_value(match[3])}"
            )
    return where


def parse_boost_arguments(option: str, words: Sequence[str]) -> list[Any]:
    """Parse arguments in which each factor precedes its conditions, as in `2 margin>=0.4`."""
    entries, groups = [], [[""]]
    for word in words:
        if entry := parse_json_argument(option, word):
            entries.append(entry)
        elif is_number(parse_number_argument(word)):
            groups.append([word])
        else:
            groups[-1].append(word)
    if len(groups[0]) > 1 or any(len(group) == 1 for group in groups[1:]):
        raise InputError(
            f"`{option}` expects a factor followed by conditions, such as 2 margin>=0.4; "
            f"got {format_value(' '.join(words))}"
        )
    return entries + [
        {
            "where": parse_condition_arguments(option, conditions),
            "factor": parse_number_argument(factor),
        }
        for factor, *conditions in groups[1:]
    ]
