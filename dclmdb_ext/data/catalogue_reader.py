"""Reads a catalogue: any table with a row for each item."""

import re

import numpy as np
import pyarrow as pa

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.data.attribute_tables import (
    ArrowColumns,
    AttributeTable,
    check_leading_zeros,
    check_not_rounded,
    count_known_ids,
    get_permissions,
    join_multiple_values,
    read_table,
)
from dclmdb_ext.data.catalogue import TAG_SEPARATOR, TITLE, Catalogue, Column
from dclmdb_ext.data.io.cells import convert_to_text, normalize_type
from dclmdb_ext.data.io.column_names import ITEM_CODES, KNOWN_NAMES, normalize_column_name
from dclmdb_ext.data.io.nesting import explode_lists, flatten_lists, is_list_type
from dclmdb_ext.data.io.table import Table
from dclmdb_ext.data.item_vectors import parse_vector_column
from dclmdb_ext.data.product_variants import (
    HANDLE_NAMES,
    TextColumns,
    inherit_product_cells,
    merge_rows_by_id,
)
from dclmdb_ext.runtime.errors import InputError

_LABEL_NAMES = [name for name in KNOWN_NAMES["item"] if name.endswith("name")]
_ID_NAMES = [name for name in KNOWN_NAMES["item"] if name not in _LABEL_NAMES]
_ID_NAMES += ["id", *_LABEL_NAMES]
_VECTOR_ROWS = "\0"  # a temporary column with the row of each vector
_TOTAL_LABEL = re.compile(r"((grand|sub) ?)?totals?:?( \(.*\))?|sum:?|\(?\d+ rows?\b.*", re.I)
# Header detection looks for log column names, so pass it catalogue column names instead.
_HEADER_SETTINGS = ReadingSettings(
    item_column="id",
    user_column="title",
    rating_column="name",
    event_column="category",
    time_column="description",
)


def read_catalogue(
    source: object,
    known_ids: np.ndarray,
    encoding: str | None = None,
    id_name: str | None = None,
    previous: Catalogue | None = None,
) -> AttributeTable:
    """Reads a catalogue, with every cell as text.

    Args:
        source: A path, or a pandas, Polars or Arrow table.
        known_ids: The item ids of the log, shape [items].
        encoding: The file's encoding. The default is UTF-8.
        id_name: The name of the log's item column.
        previous: The catalogue that this one updates. An update may contain only new items, and
            only some of the columns.

    Returns:
        The catalogue with one row for each item.

    Raises:
        InputError: The table cannot be read, or its ids do not match the log's.
    """
    table, arrow_columns = read_table(source, "items", _HEADER_SETTINGS, encoding)
    vectors = _extract_vectors(arrow_columns)
    key = _choose_id_column(table, arrow_columns, known_ids, id_name, previous)
    if len(arrow_columns) == 1:
        raise InputError(
            f"{table.origin} has only the id column {key!r}; `items` requires an attribute column, "
            "such as a title"
        )
    arrow_columns = _explode_id_lists(table, arrow_columns, key)
    columns = {name: convert_to_text(column) for name, column in arrow_columns.items()}
    title = _choose_title_column([name for name in columns if name != key], previous)
    for name in columns.keys() - {key}:
        # Replace no-break spaces, so that a value matches the same text typed in a filter.
        columns[name] = np.array([cell.replace("\u00a0", " ") for cell in columns[name]], object)
        if name != title and not is_list_type(arrow_columns[name].type):
            columns[name] = join_multiple_values(name, columns[name])
    id_key = "" if key == TITLE else key  # the ids must not be treated as titles
    columns[key] = _clear_non_item_ids(columns, key, known_ids)
    columns[id_key] = columns.pop(key)
    if title:
        columns[TITLE] = columns.pop(title)
    row_count = len(columns[id_key])
    columns = merge_rows_by_id(inherit_product_cells(columns, id_key), id_key)
    ids = columns.pop(id_key)
    if vectors is not None:
        rows = [int(cell.rpartition(TAG_SEPARATOR)[2] or -1) for cell in columns.pop(_VECTOR_ROWS)]
        vectors = np.pad(vectors, ((0, 1), (0, 0)))[rows]

    note = f"Read {len(ids):,} items from {table.origin}, by the ids in column {key!r}"
    if len(ids) < row_count:
        note += f", less {row_count - len(ids):,} rows that repeat an id, have none or are totals"
    if title:
        note += f", with titles from column {title!r}"
    if vectors is not None:
        note += f", with vectors of length {vectors.shape[1]}"
    note += f". Of these, {len(ids) - count_known_ids(ids, known_ids):,} are not in the log."
    return AttributeTable(
        Catalogue(
            ids, {name: Column.from_cells(cells) for name, cells in columns.items()}, vectors
        ),
        " ".join([note, *table.notes]),
        get_permissions(source),
    )


def _extract_vectors(columns: ArrowColumns) -> np.ndarray | None:
    """Replaces columns of vectors with `_VECTOR_ROWS`, and returns their concatenation."""
    parsed = {name: parse_vector_column(name, column) for name, column in columns.items()}
    if not (blocks := {name: x for name, x in parsed.items() if x is not None}):
        return None
    for name in blocks:
        del columns[name]
    vectors = np.hstack(list(blocks.values()))
    columns[_VECTOR_ROWS] = pa.chunked_array([pa.array(range(len(vectors)), mask=~vectors.any(1))])
    return vectors


def _choose_id_column(
    table: Table,
    columns: ArrowColumns,
    known_ids: np.ndarray,
    id_name: str | None,
    previous: Catalogue | None,
) -> str:
    """Chooses the id-like column that contains the most item ids of the log."""
    aliases = dict(zip(table.names, table.inference_names, strict=True))
    names = {
        name: {normalize_column_name(name), normalize_column_name(aliases.get(name, name))}
        for name in columns
    }
    preferred = filter(None, [normalize_column_name(id_name or ""), *_ID_NAMES])
    by_name = [name for expected in preferred for name in names if expected in names[name]]
    suffixes = (*HANDLE_NAMES, *ITEM_CODES, "variantid", "variantsid")
    by_suffix = [name for name in columns if normalize_column_name(name).endswith(suffixes)]
    candidates = by_name + by_suffix if by_name else [*by_suffix, next(iter(columns))]
    ids = {x: convert_to_text(flatten_lists(columns[x])) for x in dict.fromkeys(candidates)}
    overlaps = {name: count_known_ids(cells, known_ids) for name, cells in ids.items()}
    # `previous` stores every column except the id column, so on a tie prefer a column not in it.
    attributes = set(map(normalize_column_name, previous.columns if previous else ()))
    key = max(
        overlaps, key=lambda name: (overlaps[name], normalize_column_name(name) not in attributes)
    )

    for name in [key] if overlaps[key] or previous else ids:
        if name == key or name in by_name:
            check_not_rounded(flatten_lists(columns[name]), ids[name], name, table.origin)
        check_leading_zeros(ids[name], known_ids, name, table.origin)
    # Updates cannot remove items, so never accept new ids from a column chosen only by position.
    is_update = previous and (key in by_name + by_suffix or count_known_ids(ids[key], previous.ids))
    if not (overlaps[key] or is_update):
        example = next(filter(None, ids[key]), "")
        raise InputError(
            f"none of the ids in column {key!r} of {table.origin} matches an item id in the log: "
            f"the column has ids such as {example[:40]!r}, and the log has "
            f"{str(known_ids[0])[:40]!r}. The table's columns are {table.format_names()}; "
            "rename the column with the log's ids to item_id"
        )
    return key


def _explode_id_lists(table: Table, columns: ArrowColumns, key: str) -> ArrowColumns:
    """Explodes ids that are nested in a list, as in `variants.sku`, into one row per element."""
    if not is_list_type(columns[key].type):
        return columns
    id_field, fields = table.get_field(key), {name: table.get_field(name) for name in columns}
    siblings = [key]
    if not id_field.is_list:
        siblings = [
            n for n, x in fields.items() if x.list_path == id_field.list_path and not x.is_list
        ]
    exploded, source_rows = explode_lists(pa.table({name: columns[name] for name in siblings}))
    return {
        name: exploded[name] if name in siblings else normalize_type(column).take(source_rows)
        for name, column in columns.items()
    }


def _choose_title_column(names: list[str], previous: Catalogue | None) -> str | None:
    if TITLE in names:
        return TITLE
    ending_in_title = [
        normalize_column_name(name) for name in names if normalize_column_name(name).endswith(TITLE)
    ]
    preferred = [TITLE, *ending_in_title, "name", *_LABEL_NAMES, "description"]
    titles = [
        name for expected in preferred for name in names if normalize_column_name(name) == expected
    ]
    # An update must not promote another column to the title.
    if previous and TITLE in previous.columns:
        attributes = set(map(normalize_column_name, previous.columns)) - {TITLE}
        titles = [name for name in titles if normalize_column_name(name) not in attributes]
    return min(titles, key=lambda name: "." in name, default=None)  # prefer `name` to `seo.title`


def _clear_non_item_ids(columns: TextColumns, key: str, known_ids: np.ndarray) -> np.ndarray:
    """Returns the ids, with "" for total rows and repeated header rows."""
    ids = columns[key].copy()
    for row, item_id in enumerate(ids):
        if item_id == key or _TOTAL_LABEL.fullmatch(item_id):
            is_incomplete = not all(cells[row] for cells in columns.values())
            is_label = item_id == key or is_incomplete or row == len(ids) - 1
            if is_label and not count_known_ids(ids[row : row + 1], known_ids):
                ids[row] = ""
    return ids
