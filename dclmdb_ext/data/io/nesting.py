"""Flattens nested Arrow data: struct fields become columns, and list elements become rows."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.data.io.cells import normalize_type
from dclmdb_ext.data.io.table import NestedField, Table, sample_values


class _Leaf(NamedTuple):
    column_index: int  # the index of the top-level column
    field_indices: tuple[int, ...]  # one for each struct on the path
    field: NestedField


def is_list_type(data_type: pa.DataType) -> bool:
    """Returns whether the type is a list. A map is not."""
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(data_type) for test in tests)


def flatten_lists(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the innermost values of a list column, or any other column unchanged."""
    while is_list_type(column.type):
        column = pc.list_flatten(column)
    return column


def flatten_structs(table: Table, first_rows: Mapping[int, pa.ChunkedArray]) -> Table:
    """Replaces each struct column by its leaf fields, with dotted names such as `items.item_id`.

    A field inside a list of structs is read as a list column; `explode_lists` expands it into rows.

    Args:
        table: A table whose `read` returns nested columns.
        first_rows: The first rows of each nested column, by column index.

    Returns:
        The flattened table.
    """
    if not first_rows:
        return table
    leaves: list[_Leaf] = []
    for index, name in enumerate(table.names):
        data_type = first_rows[index].type if index in first_rows else pa.null()
        leaves += _find_leaves(data_type, _Leaf(index, (), NestedField((name,))))

    def read_leaves(indices: list[int]) -> Iterator[pa.Table]:
        selected = [leaves[index] for index in indices]
        sources = list(dict.fromkeys(leaf.column_index for leaf in selected))
        for chunk in table.read(sources):
            columns = [
                _select_field(chunk[sources.index(leaf.column_index)], leaf.field_indices)
                for leaf in selected
            ]
            yield pa.table(columns, list(map(str, indices)))

    def sample_leaf(leaf: _Leaf) -> list[str]:
        if leaf.column_index not in first_rows:
            return table.sample[leaf.column_index]
        column = _select_field(first_rows[leaf.column_index], leaf.field_indices)
        return sample_values(flatten_lists(column))

    return dataclasses.replace(
        table,
        names=[leaf.field.name for leaf in leaves],
        sample=list(map(sample_leaf, leaves)),
        read=read_leaves,
        nested_fields={x.field.name: x.field for x in leaves if x.column_index in first_rows},
    )


def _find_leaves(data_type: pa.DataType, node: _Leaf) -> Iterator[_Leaf]:
    is_list = is_list_type(data_type)
    while is_list_type(data_type):
        data_type = data_type.value_type
    if not pa.types.is_struct(data_type):
        yield node._replace(field=node.field._replace(is_list=is_list))
        return
    list_path = node.field.path if is_list else node.field.list_path
    for index, child in enumerate(data_type):
        field = NestedField((*node.field.path, child.name), list_path)
        leaf = _Leaf(node.column_index, (*node.field_indices, index), field)
        yield from _find_leaves(child.type, leaf)


def _select_field(column: pa.ChunkedArray, field_indices: tuple[int, ...]) -> pa.ChunkedArray:
    """Selects a field through structs and lists, keeping the lists."""
    if not field_indices:
        return column
    if not is_list_type(column.type):
        return _select_field(pc.struct_field(column, [field_indices[0]]), field_indices[1:])
    values = _select_field(pc.list_flatten(column), field_indices).combine_chunks()
    offsets = np.append(0, _get_list_lengths(column).cumsum())
    return pa.chunked_array([pa.LargeListArray.from_arrays(offsets, values)])


def _get_list_lengths(column: pa.ChunkedArray) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)


class UnequalListsError(Exception):
    """Two list columns have different lengths in one row."""

    def __init__(self, row_index: int, first_column: int, second_column: int) -> None:
        self.row_index, self.column_indices = row_index, (first_column, second_column)


def explode_lists(rows: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Expands each list element into a row, in order. An empty list yields one null row.

    Args:
        rows: A table whose list columns have equal lengths in each row. Other columns repeat.

    Returns:
        The table without list columns, and the index in `rows` of each of its rows.

    Raises:
        UnequalListsError: Two lists in one row differ in length.
    """
    source_rows = np.arange(len(rows))
    while lists := [i for i, column in enumerate(rows.columns) if is_list_type(column.type)]:
        lengths = _get_list_lengths(rows[lists[0]])
        for index in lists[1:]:
            if (differs := _get_list_lengths(rows[index]) != lengths).any():
                raise UnequalListsError(int(source_rows[differs.argmax()]), lists[0], index)
        parents = np.arange(len(rows)).repeat(np.maximum(lengths, 1))
        has_element = lengths[parents] > 0
        elements = pa.array(has_element.cumsum() - 1, mask=~has_element)
        columns = [
            normalize_type(pc.list_flatten(column)).take(elements)
            if index in lists
            else normalize_type(column).take(parents)
            for index, column in enumerate(rows.columns)
        ]
        rows, source_rows = pa.table(columns, rows.column_names), source_rows[parents]
    return rows, source_rows
