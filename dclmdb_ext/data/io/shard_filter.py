"""Filters a streamed table to one rank's users, so that no rank stores another shard's rows."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from dclmdb_ext.data.io.cells import EncodedColumn, find_empty_cells, normalize_type
from dclmdb_ext.data.sharding import find_shards
from dclmdb_ext.runtime.process_group import ProcessGroup

_ALL_SHARDS, _PREVIOUS_SHARD = -1, -2


class ShardFilter:
    """Filters consecutive chunks of a log.

    A row without a user may get one from another line of its order. It is therefore kept on every
    rank if it has an order id, and otherwise on the rank of the previous row.

    Attributes:
        read_count: The number of rows of all shards so far.
        replicated_count: The number of those rows that are replicated on every rank.
    """

    def __init__(self, group: ProcessGroup, roles: Sequence[str]) -> None:
        self._group, self._roles, self._previous_shard = group, roles, 0
        self.read_count = self.replicated_count = 0

    def filter_chunks(
        self, chunks: Iterable[pa.Table], source_rows: list[np.ndarray]
    ) -> Iterator[pa.Table]:
        """Yields this rank's rows of each chunk.

        Args:
            chunks: Tables with a column for each role.
            source_rows: Receives an array for each chunk, with the kept rows' indices in the
                table. If an earlier step has appended the chunk's array, it is filtered instead.
        """
        for index, chunk in enumerate(chunks):
            shards = self._find_row_shards(chunk)
            rows = np.flatnonzero((shards == self._group.rank) | (shards == _ALL_SHARDS))
            if index < len(source_rows):
                source_rows[index] = source_rows[index][rows]
            else:
                source_rows.append(rows + self.read_count)
            self.read_count += len(chunk)
            self.replicated_count += int(np.count_nonzero(shards == _ALL_SHARDS))
            yield pa.table(
                [normalize_type(x).take(rows) for x in chunk.columns], chunk.column_names
            )

    def _find_row_shards(self, chunk: pa.Table) -> np.ndarray:
        column = normalize_type(chunk[self._roles.index("user")])
        if not len(column) or pa.types.is_nested(column.type):  # the reader rejects nested ids
            return np.full(len(column), _ALL_SHARDS)
        users = EncodedColumn.from_arrow(column)
        values = users.values
        texts = values if pa.types.is_floating(values.type) else values.cast(pa.large_string())
        shards = find_shards(texts.to_pylist(), self._group.size)[users.codes]
        if (has_no_user := users.find_rows(users.find_empty_values())) is not None:
            shards[has_no_user] = _PREVIOUS_SHARD
            if "order" in self._roles:
                orders = normalize_type(chunk[self._roles.index("order")])
                shards[has_no_user & ~find_empty_cells(orders)] = _ALL_SHARDS
            shards = np.append(self._previous_shard, shards)
            sources = np.where(shards == _PREVIOUS_SHARD, 0, np.arange(len(shards)))
            shards = shards[np.maximum.accumulate(sources)][1:]
        self._previous_shard = shards[-1]
        return shards
