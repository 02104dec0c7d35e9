"""Schema inference: assigns a role to columns by setting, by name and values, or by position."""

from typing import NamedTuple

import numpy as np

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.data.io.cells import find_empty_cells, normalize_type
from dclmdb_ext.data.io.column_heuristics import (
    DATE,
    HEURISTICS,
    NUMBER,
    TIME_OF_DAY,
    ColumnSample,
    get_negative_event,
    has_role_words,
    is_negative_flag,
)
from dclmdb_ext.data.io.column_names import (
    ID_NOUNS,
    ID_ROLES,
    KNOWN_NAMES,
    ROLES,
    get_configured_column,
    infer_feedback_from_name,
    normalize_column_name,
    split_words,
)
from dclmdb_ext.data.io.id_columns import find_id_columns, rank_id_column
from dclmdb_ext.data.io.nesting import flatten_lists
from dclmdb_ext.data.io.table import SAMPLE_ROWS, Table, sample_values
from dclmdb_ext.data.io.times import SERIAL_FORMAT
from dclmdb_ext.runtime.errors import InputError

ColumnIndices = dict[str, int]
FLAG_PREFIX = "flag "  # the role prefix of a flag column, such as `is_returned`
UNQUALIFIED_TITLE_NAMES = ("title", "description")
_TITLE_NAMES = [
    noun + suffix for suffix in ("title", "name", "description") for noun in ID_NOUNS["item"]
]
# If another column's name has one of these words, `title` is a review headline, not an item title.
_REVIEW_WORDS = {"review", "reviewer", "text", "body", "comment", "helpful", "verified"}
_ORDER_NAMES = [
    noun + suffix
    for noun in ("order", "invoice", "transaction", "receipt", "basket")
    for suffix in ("id", "no", "number", "name", "ref", "reference", "")
]


class Schema(NamedTuple):
    """The role of each column that a log is read from."""

    # The keys are the roles in ROLES, "time_of_day", "title", "order", and a FLAG_PREFIX role for
    # each negative flag column other than the event column.
    column_indices: ColumnIndices
    time_format: str | None
    unread_feedback: dict[str, str]  # the role of each unused column that is named like feedback


def infer_schema(table: Table, settings: ReadingSettings) -> Schema:
    """Assigns roles to the columns of a log.

    Args:
        table: The log.
        settings: Any columns that the user chose.

    Returns:
        The roles of the columns to read.

    Raises:
        InputError: A required column is missing, or the choice of one is ambiguous.
    """
    event_name = settings.event_column or ""
    if get_negative_event(event_name) and find_column_index(event_name, table) is None:
        settings = settings.replace(
            event_column=None
        )  # a JSON export without returns has no `is_returned` key
    columns = _sample_columns(table)
    indices = _find_configured_columns(table, settings)
    inferred_roles = [role for role in ROLES if get_configured_column(role, settings) is None]
    if not table.has_header:
        by_position = _infer_by_position(columns, indices)
        indices |= {role: index for role, index in by_position.items() if role in inferred_roles}

    def get_unassigned(include_deeper_lists: bool = False) -> dict[int, ColumnSample]:
        """Returns the columns with no role, omitting unrelated lists such as `refunds`."""
        row_path = max((columns[i].field.list_path for i in indices.values()), key=len, default=())
        depth = len(row_path) if include_deeper_lists else None
        return {
            index: column
            for index, column in enumerate(columns if table.has_header else ())
            if index not in indices.values()
            and column.field.list_path[:depth] == row_path[: len(column.field.list_path)]
        }

    for role in (role for role in reversed(ID_ROLES) if role in inferred_roles):
        matches = find_id_columns(role, get_unassigned(include_deeper_lists=role == "item"))
        if matches := matches or find_id_columns(role, get_unassigned(include_deeper_lists=True)):
            is_comparable = len({bool(columns[index].field.list_path) for index in matches}) == 1
            matches = (
                _select_least_nested_columns(matches, columns, False) if is_comparable else matches
            )
            indices[role] = _get_only_match(role, matches, table)
    _check_id_columns(table, columns, indices)
    for role in (role for role in ("rating", "event", "time") if role in inferred_roles):
        filled = {index: column for index, column in get_unassigned().items() if column.cells}
        if (match := _infer_by_name(role, filled, columns, table)) is not None:
            indices[role] = match
    if "rating" in indices and "event" in inferred_roles and columns[indices["rating"]].has_events:
        indices.setdefault("event", indices.pop("rating"))
    _check_completeness(table, columns, indices, inferred_roles)

    flags = [index for index, column in get_unassigned().items() if is_negative_flag(column)]
    if flags and "event" in inferred_roles and "event" not in indices:
        indices["event"] = flags.pop(0)
    indices = {role: indices[role] for role in (*ROLES, "order") if role in indices}
    indices |= _pair_date_and_time(columns, indices)
    if "event" in indices:
        indices |= {f"{FLAG_PREFIX}{index}": index for index in flags}
    unassigned = get_unassigned()
    by_name = _find_title_and_order(unassigned, columns)
    indices |= {x: i for x, i in by_name.items() if x != "order" or settings.order_column is None}
    is_serial = (
        "time" in inferred_roles and "time" in indices and columns[indices["time"]].has_serial_dates
    )
    time_format = settings.time_format or (SERIAL_FORMAT if is_serial else None)
    return Schema(indices, time_format, _find_unread_feedback(table, unassigned))


def _sample_columns(table: Table) -> list[ColumnSample]:
    """Samples the columns, reading more rows for candidate columns whose first cells are empty."""
    columns = [
        ColumnSample(alias, rows, list(filter(None, rows)), table.get_field(name))
        for name, alias, rows in zip(table.names, table.inference_names, table.sample, strict=True)
    ]
    pending = [
        index
        for index, column in enumerate(columns if table.has_header else ())
        if not column.cells
        and (
            has_role_words(column.name)
            or any(rank_id_column(role, column) is not None for role in ID_ROLES)
        )
    ]
    for chunk in table.read(pending) if pending else ():
        for index, values in zip(pending, chunk.columns, strict=True):
            if not columns[index].cells:
                values = normalize_type(flatten_lists(values))
                filled = values.take(np.flatnonzero(~find_empty_cells(values))[:SAMPLE_ROWS])
                columns[index] = columns[index]._replace(cells=sample_values(filled))
        if all(columns[index].cells for index in pending):
            break
    return columns


def find_column_index(choice: str, table: Table) -> int | None:
    """Finds a column by its name, by the last key of its path, or by its position from 1."""
    names = table.names if table.has_header else []
    if choice in names:
        return names.index(choice)
    if normalize_column_name(choice) in (normalized := list(map(normalize_column_name, names))):
        return normalized.index(normalize_column_name(choice))
    keys = [normalize_column_name(table.get_field(name).path[-1]) for name in names]
    if keys.count(normalize_column_name(choice)) == 1:
        return keys.index(normalize_column_name(choice))
    return int(choice) - 1 if choice.isdecimal() and 1 <= int(choice) <= len(table.names) else None


def _describe_header(table: Table) -> str:
    prefix = "its columns are" if table.has_header else "it has no header, and starts"
    return f"{prefix} {table.format_names()}"


def _find_configured_columns(table: Table, settings: ReadingSettings) -> ColumnIndices:
    indices: ColumnIndices = {}
    for role in (*ROLES, "order"):
        if (choice := get_configured_column(role, settings)) is None or choice == "none":
            continue
        if (index := find_column_index(choice, table)) is None:
            raise InputError(
                f"{table.origin} has no column {choice!r} for `{role}_column`: "
                f"{_describe_header(table)}"
            )
        for other_role in (other for other in indices if indices[other] == index):
            raise InputError(
                f"`{role}_column={choice!r}` is the same column as `{other_role}_column`"
            )
        indices[role] = index
    return indices


def _check_id_columns(table: Table, columns: list[ColumnSample], indices: ColumnIndices) -> None:
    if missing := [role for role in ID_ROLES if role not in indices]:
        hint = ", or set `separator`" if len(columns) == 1 else ""
        raise InputError(
            f"{table.origin}: found no {' or '.join(missing)} column; {_describe_header(table)}. "
            "Choose them, by name or by position from 1, with `user_column` and `item_column` "
            f"(and `rating_column` and `time_column`){hint}"
        )
    for role in ID_ROLES:
        if (column := columns[indices[role]]).has_dates:
            raise InputError(
                f"{table.origin}: column {indices[role] + 1} holds dates or times such as "
                f"{column.cells[0][:40]!r}, not {role}s; choose another `{role}_column`"
            )


def _select_least_nested_columns(
    matches: list[int], columns: list[ColumnSample], prefers_lists: bool
) -> list[int]:
    """Returns the least nested `matches`. With `prefers_lists`, fields inside lists come first."""

    def get_depth(index: int) -> tuple[int, int]:
        field = columns[index].field
        return -len(field.list_path) * prefers_lists, len(field.path)

    min_depth = min(map(get_depth, matches))
    return [index for index in matches if get_depth(index) == min_depth]


def _get_only_match(role: str, matches: list[int], table: Table) -> int:
    if len(matches) > 1:
        names = " and ".join(dict.fromkeys(repr(table.names[index]) for index in matches))
        raise InputError(
            f"{table.origin} has {len(matches)} columns called {names}; "
            f"choose one by its name or position with `{role}_column`"
        )
    return matches[0]


def _infer_by_name(
    role: str, candidates: dict[int, ColumnSample], columns: list[ColumnSample], table: Table
) -> int | None:
    """Assigns roles by name. An exact name suffices; a partial match also needs matching values."""
    names = {
        index: normalize_column_name(x.name)
        for index, x in candidates.items()
        if not _is_free_text(x)
    }
    best_name = next((name for name in KNOWN_NAMES[role] if name in names.values()), None)
    results: dict[int, bool | None] = {index: name == best_name for index, name in names.items()}
    for test in HEURISTICS[role]:
        if all(result is False for result in results.values()):
            results = {index: test(column) for index, column in candidates.items()}
    match = None
    if matches := [index for index, result in results.items() if result]:
        match = _get_only_match(role, _select_least_nested_columns(matches, columns, True), table)
    ambiguous = [index for index, result in results.items() if result is None]
    if role == "rating" and match is not None:
        ambiguous = _find_denser_counts(candidates[match], candidates)
    if ambiguous:
        name, other = table.names[ambiguous[0]], "none" if match is None else table.names[match]
        raise InputError(
            f"{table.origin}: column {name!r}, with values such as "
            f"{candidates[ambiguous[0]].cells[0][:20]!r}, is ambiguous and may be the users' "
            f"feedback; set `rating_column={name!r}` or `rating_column={other!r}`"
        )
    return match


def _find_denser_counts(ratings: ColumnSample, columns: dict[int, ColumnSample]) -> list[int]:
    """Returns the count columns with at least twice as many non-empty cells as `ratings`.

    Using a sparse rating column would drop all unrated orders.
    """
    return [
        index
        for index, column in columns.items()
        if normalize_column_name(column.name) in KNOWN_NAMES["rating"]
        and infer_feedback_from_name(column.name) != "rating"
        and column.matches(NUMBER)
        and column.filled_count >= max(2 * ratings.filled_count, 1)
    ]


def _is_free_text(column: ColumnSample) -> bool:
    is_ambiguous_name = normalize_column_name(column.name) in ("feedback", "label")
    return is_ambiguous_name and not (column.matches(NUMBER, 0.5) or column.has_events)


def _check_completeness(
    table: Table, columns: list[ColumnSample], indices: ColumnIndices, inferred_roles: list[str]
) -> None:
    """Rejects a column that is missing from part of the log, whose rows would be dropped."""
    has_events = "event" in indices and not get_negative_event(columns[indices["event"]].name)
    is_optional = {"rating": has_events or "rating" not in inferred_roles, "event": not has_events}
    for role, index in indices.items():
        if is_optional.get(role):
            continue
        name = table.names[index]
        if index in table.missing_from:
            hint = "" if role in ID_ROLES else f", or set `{role}_column='none'`"
            raise InputError(
                f"{table.origin} cannot be read as one log: {table.missing_from[index]} lacks the "
                f"column {name!r}; set `data` to a file or a glob pattern{hint}"
            )
        if role == "rating" and not columns[index].filled_count:
            raise InputError(
                f"{table.origin}: column {name!r} is empty in the first rows; set "
                f"`rating_column={name!r}` to skip the rows with no value, or "
                "`rating_column='none'` to keep all rows"
            )


def _infer_by_position(columns: list[ColumnSample], assigned: ColumnIndices) -> ColumnIndices:
    """Infers time and event columns from values, then user, item and rating by position."""
    filled = [index for index, column in enumerate(columns) if column.cells]
    unassigned, indices = [index for index in filled if index not in assigned.values()], {}
    matches_by_role = {
        "time": [
            i for i in unassigned if columns[i].has_dates or (i >= 2 and columns[i].has_times)
        ],
        "event": [i for i in unassigned if i >= 2 and columns[i].has_events],
    }
    for role, matches in matches_by_role.items():
        if matches and role not in assigned:
            indices[role] = matches[0]
            unassigned = [i for i in unassigned if i != matches[0] and not columns[i].has_dates]
    roles = [role for role in ("user", "item", "rating", "time") if role not in assigned | indices]
    if 2 <= len(filled) <= 4:
        indices |= dict(zip(roles, unassigned, strict=False))
    return indices


def _pair_date_and_time(columns: list[ColumnSample], indices: ColumnIndices) -> ColumnIndices:
    """Pairs `order_date` with `order_time`, or without a header any date with any time of day."""
    if "time" not in indices:
        return {}
    time_column = columns[indices["time"]]

    def find_counterparts(pattern: str, word: str) -> list[int]:
        matches = [index for index, column in enumerate(columns) if column.matches(pattern)]
        stem = time_column.words - {"date", "time"}
        named = [index for index in matches if columns[index].words - {word} == stem]
        return named or [index for index in matches if not columns[index].name[:1].isalpha()]

    if time_column.matches(TIME_OF_DAY) and (dates := find_counterparts(DATE, "date")):
        return {"time": dates[0], "time_of_day": indices["time"]}
    is_date_only = time_column.matches(DATE) and not time_column.matches(r".*\d:\d.*")
    if is_date_only and (times := find_counterparts(TIME_OF_DAY, "time")):
        return {"time_of_day": times[0]}
    return {}


def _find_title_and_order(
    unassigned: dict[int, ColumnSample], columns: list[ColumnSample]
) -> ColumnIndices:
    by_name = {
        normalize_column_name(x.name): i
        for i, x in reversed(unassigned.items())
        if not x.field.is_list
    }
    has_reviews = any(_REVIEW_WORDS.intersection(split_words(x.field.name)) for x in columns)
    # Shopify's order number is in the column `Name`.
    has_line_items = any(
        normalize_column_name(column.name).startswith("lineitem") for column in columns
    )
    accepted_names = {
        "title": [*_TITLE_NAMES, *(() if has_reviews else UNQUALIFIED_TITLE_NAMES)],
        "order": [*_ORDER_NAMES, *(["name"] if has_line_items else [])],
    }
    matches = {role: [x for x in names if x in by_name] for role, names in accepted_names.items()}
    return {role: by_name[names[0]] for role, names in matches.items() if names}


def _find_unread_feedback(table: Table, unassigned: dict[int, ColumnSample]) -> dict[str, str]:
    roles = {}
    for index, column in unassigned.items():
        if column.cells and normalize_column_name(column.name) in KNOWN_NAMES["rating"]:
            roles[table.names[index]] = "rating"
        elif column.cells and (
            normalize_column_name(column.name) in KNOWN_NAMES["event"] or is_negative_flag(column)
        ):
            roles[table.names[index]] = "event"
    return roles
