"""Parses the context of a request, and matches it to a model's columns."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from dclmdb_ext.inference.conditions import MAX_COLUMNS, format_value
from dclmdb_ext.runtime.errors import InputError

if TYPE_CHECKING:
    from dclmdb_ext.inference.model import Model

_MAX_VALUE_COUNT, _MAX_CELL_LENGTH = 32, 1000


def parse_context(option: str, context: object) -> dict[str, str]:
    """Normalise a mapping from columns to values or lists into strings. None becomes empty."""
    if not isinstance(context, Mapping) or len(context) > MAX_COLUMNS:
        raise InputError(
            f"`{option}` must be a mapping of at most {MAX_COLUMNS} columns, such as "
            f'{{"country": "Germany"}}; got {format_value(context)}'
        )

    def format_cell(name: object, cell: object) -> str:
        cell = cell.tolist() if hasattr(cell, "tolist") else cell
        values = list(cell) if isinstance(cell, list | tuple | set) else [cell]
        texts = [str(x).strip() for x in values[:_MAX_VALUE_COUNT] if x is not None and x == x]
        if (
            len(values) > _MAX_VALUE_COUNT
            or any(isinstance(x, Mapping | list | tuple | set) for x in values)
            or sum(map(len, texts)) > _MAX_CELL_LENGTH
        ):
            raise InputError(
                f"`{option}` takes one value or a flat list of at most {_MAX_VALUE_COUNT} values "
                f"per column, with at most {_MAX_CELL_LENGTH:,} characters in total; got "
                f"{format_value(cell)} for column {format_value(name)}"
            )
        return "|".join(texts)

    return {str(name): format_cell(name, cell) for name, cell in context.items()}


def parse_context_arguments(option: str, words: Sequence[str]) -> dict[str, list[str]]:
    """Parse arguments such as `country=Germany`. A repeated column has several values."""
    context: dict[str, list[str]] = {}
    for word in words:
        if "=" not in word:
            raise InputError(
                f"`{option}` takes pairs such as country=Germany, got {format_value(word)}"
            )
        name, _, value = word.partition("=")
        context.setdefault(name.strip(), []).append(value)
    return context


def resolve_context(context: Mapping[str, str], model: "Model") -> dict[str, str]:
    """Return the non-empty context values, keyed by case-insensitively matched column names.

    Raises:
        InputError: For a name that is neither a context column nor a user attribute.
    """
    from dclmdb_ext.data.catalogue import find_name  # imported late: `--help` loads this module

    names = [*(model.preprocessing.context_columns if model.preprocessing else ())]
    names += model.user_attributes.columns if model.user_attributes else ()
    resolved = {}
    for name, cell in context.items():
        if (match := find_name(name, names)) is None:
            known = f"has only {', '.join(map(repr, names))}"
            raise InputError(
                f"`context` names the column {format_value(name)}, but the model "
                f"{known if names else 'was fitted without `context_columns` and `users`'}"
            )
        if cell:
            resolved[match] = cell
    return resolved
