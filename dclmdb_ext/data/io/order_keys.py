"""Converts a log's order ids to int32 keys, which are equal for equal ids in any later export."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.data.io.cells import decode_binary

_PLACEHOLDER_PATTERN = r"^(0*|-1?|n/?a|nan|null|none|\\n)$"
_CHUNK_SIZE = 1 << 20
_BYTE_WEIGHTS = np.cumprod(np.full(256, 0x9E3779B97F4A7C15, np.uint64))


def hash_order_ids(column: pa.ChunkedArray) -> np.ndarray:
    """Return a [rows] int32 hash of each id's text, with 0 for an empty cell or a placeholder.

    Keys are compared only within one user, so 32 bits are enough.
    """
    chunks = (column.slice(start, _CHUNK_SIZE) for start in range(0, len(column), _CHUNK_SIZE))
    return np.concatenate([_hash_chunk(chunk.combine_chunks()) for chunk in chunks])


def _hash_chunk(values: pa.Array) -> np.ndarray:
    if pa.types.is_nested(values.type) or pa.types.is_null(values.type):
        return np.zeros(len(values), np.int32)
    runs = pc.run_end_encode(values)  # an order's lines are usually consecutive
    texts = pc.utf8_trim_whitespace(decode_binary(runs.values).cast(pa.large_string()))
    texts = pc.replace_substring_regex(texts.fill_null(""), r"^(\d+)\.0$", r"\1")
    is_placeholder = pc.match_substring_regex(texts, _PLACEHOLDER_PATTERN, ignore_case=True)
    offsets = np.frombuffer(texts.buffers()[1], np.int64)[: len(texts) + 1]
    data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)[: offsets[-1]]
    positions = np.arange(len(data)) - offsets[:-1].repeat(np.diff(offsets))
    sums = np.append(np.uint64(0), (data * _BYTE_WEIGHTS[positions & 255]).cumsum())
    keys = (np.diff(sums[offsets]) >> np.uint64(33)).astype(np.int32) | np.int32(-(2**31))
    keys[np.asarray(is_placeholder)] = 0
    return keys.repeat(np.diff(np.asarray(runs.run_ends), prepend=0))
