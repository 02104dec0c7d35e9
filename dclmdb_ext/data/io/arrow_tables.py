"""Tables with typed columns: DataFrames, Arrow tables and Parquet files."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dclmdb_ext.data.io.nesting import flatten_structs
from dclmdb_ext.data.io.table import SAMPLE_ROWS, Table, sample_values
from dclmdb_ext.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_BATCH_ROWS = 1 << 20


def build_arrow_table(
    origin: str,
    first_rows: pa.Table,
    read: Callable[[list[int]], Iterable[pa.Table]],
    row_noun: str = "row",
) -> Table:
    """Builds a flattened table from Arrow data.

    Args:
        origin: The table's name in messages.
        first_rows: The first rows, which provide the schema and the sample.
        read: Reads the top-level columns at the given indices, in chunks.
        row_noun: The word for a row in messages.
    """
    nested = {i: x for i, x in enumerate(first_rows.columns) if pa.types.is_nested(x.type)}
    table = Table(
        origin=origin,
        names=first_rows.column_names,
        sample=[[] if i in nested else sample_values(x) for i, x in enumerate(first_rows.columns)],
        read=read,
        locate_row=lambda row: f"{origin}, {row_noun} {row + 1}",
    )
    return flatten_structs(table, nested)


def open_frame(frame: object) -> Table:
    """Opens an in-memory table.

    Args:
        frame: A pandas DataFrame, or any table with the Arrow stream interface, as Polars has.

    Raises:
        InputError: `frame` is not a table.
    """
    import pandas as pd

    if isinstance(frame, pd.DataFrame):
        return _open_pandas(frame)
    if not hasattr(frame, "__arrow_c_stream__"):
        raise InputError(
            "`data` must be a path, a name, a pandas, Polars or Arrow table or a SciPy sparse "
            f"matrix, not {type(frame).__name__}"
        )
    table = pa.table(frame)
    return build_arrow_table("the table", table[:SAMPLE_ROWS], lambda x: [table.select(x)])


def _open_pandas(frame: "pd.DataFrame") -> Table:
    if levels := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(levels)
    has_header = frame.empty or list(frame.columns) != list(range(frame.shape[1]))
    first_rows = frame.iloc[:SAMPLE_ROWS].astype(object)
    convert = functools.cache(lambda index: _convert_to_arrow(frame.iloc[:, index]))
    table = Table(
        origin="the DataFrame",
        names=list(map(str, frame.columns if has_header else first_rows.iloc[0])),
        has_header=has_header,
        sample=[
            [str(cell).strip() for cell in cells.where(cells.notna(), "")]
            for _, cells in first_rows.items()
        ],
        read=lambda indices: [pa.table({str(index): convert(index) for index in indices})],
        locate_row=lambda row: f"the DataFrame, index {frame.index[row]}",
    )
    nested = {
        index: pa.table([convert(index)[:SAMPLE_ROWS]], [""])[0]
        for index in range(frame.shape[1])
        if _has_containers(frame.iloc[:, index]) and pa.types.is_nested(convert(index).type)
    }
    return flatten_structs(table, nested)


def _has_containers(column: "pd.Series") -> bool:
    """Returns whether the first non-null cell is a container, without converting the column."""
    if column.dtype != object:
        return pa.types.is_nested(getattr(column.dtype, "pyarrow_dtype", pa.null()))
    cells = (cell for cell in column.to_numpy() if cell is not None and not isinstance(cell, float))
    return isinstance(next(cells, None), dict | list | tuple | set | np.ndarray)


def _convert_to_arrow(column: "pd.Series") -> pa.Array | pa.ChunkedArray:
    with contextlib.suppress(pa.ArrowException, OverflowError):
        values = pa.array(column)
        if not isinstance(values.type, pa.BaseExtensionType):
            return values
    return pa.array(column.astype("string"))  # mixed types, UUIDs and other objects


def open_parquet(path: Path, origin: str) -> Table:
    """Opens a Parquet file. Reading verifies the checksum of each page that has one.

    Args:
        path: The file.
        origin: The file's name in messages.

    Raises:
        InputError: The file is not valid Parquet.
    """
    from pyarrow.parquet import ParquetFile

    def read_batches(batch_size: int, names: list[str] | None = None) -> Iterator[pa.Table]:
        try:
            with ParquetFile(path, page_checksum_verification=True) as file:
                for batch in file.iter_batches(batch_size, columns=names):
                    yield pa.table(batch).select(names or batch.schema.names)
                yield file.schema_arrow.empty_table().select(names or file.schema_arrow.names)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{origin} cannot be read as Parquet: {error}") from error

    first_rows = next(read_batches(SAMPLE_ROWS))
    names = first_rows.column_names
    return build_arrow_table(
        origin, first_rows, lambda indices: read_batches(_BATCH_ROWS, [names[i] for i in indices])
    )
