"""Dense item vectors, read from a catalogue or computed by a text encoder."""

import dataclasses
import functools
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from dclmdb_ext.data.catalogue import TAG_SEPARATOR, TITLE, Catalogue
from dclmdb_ext.data.column_types import ColumnType, infer_column
from dclmdb_ext.runtime.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

_MIN_DIMENSION = 16  # shorter float lists, such as sizes, need a column named like a vector
_VECTOR_NAME = re.compile(r"(embedding|vector)s?$", re.I)
_FLOAT_LIST = r"^\[?\s*(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?[\s,;|]*)+\]?$"
_MAX_TEXT_LENGTH = 1000  # characters; an encoder truncates at a few hundred tokens anyway
_ENCODED_TYPES = ColumnType.TEXT, ColumnType.CATEGORY, ColumnType.LIST


def parse_vector_column(name: str, column: "pa.ChunkedArray") -> np.ndarray | None:
    """Returns [rows, d] float32 vectors, with zeros for an empty cell, or None for other columns.

    Raises:
        InputError: `name` denotes a vector column, but it has unequal list lengths or NaN.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    from dclmdb_ext.data.io.cells import find_empty_cells, is_text, normalize_type
    from dclmdb_ext.data.io.nesting import is_list_type

    column, is_named = normalize_type(column), bool(_VECTOR_NAME.search(name))
    if is_text(column):
        cells = pc.if_else(find_empty_cells(column), None, pc.utf8_trim_whitespace(column))
        if not pc.all(pc.match_substring_regex(cells, _FLOAT_LIST)).as_py():
            return None
        if not (is_named or pc.any(pc.match_substring(cells, ".")).as_py()):
            return None
        column = pc.split_pattern_regex(pc.utf8_trim(cells, "[],;| \r\n"), r"[\s,;|]+")
    elif not is_list_type(column.type) or not (
        pa.types.is_floating(column.type.value_type)
        or (is_named and pa.types.is_integer(column.type.value_type))
    ):
        return None
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    distinct = np.unique(lengths[lengths > 0])
    if is_named and len(distinct) > 1:
        raise InputError(
            f"column {name!r} has vectors of different lengths {distinct[:5].tolist()}; "
            "all must have the same length"
        )
    if len(distinct) != 1 or distinct[0] < (2 if is_named else _MIN_DIMENSION):
        return None
    vectors = np.zeros((len(lengths), distinct[0]), np.float32)
    values = pc.list_flatten(column).cast(pa.float32(), safe=False).to_numpy()
    vectors[lengths > 0] = values.reshape(-1, distinct[0])
    if not np.isfinite(vectors).all():
        row = int(np.isfinite(vectors).all(1).argmin())
        raise InputError(f"column {name!r} has a vector that is not finite, in row {row + 1}")
    return vectors


def add_text_vectors(
    catalogue: Catalogue, encoder_name: str | None, previous: Catalogue | None = None
) -> Catalogue:
    """Returns `catalogue` with each item's text encoded by a sentence-transformers model.

    Args:
        catalogue: The items.
        encoder_name: The model's name or path. With None, `catalogue` is returned as it is.
        previous: An earlier result, whose vectors are reused for equal text.

    Raises:
        InputError: The catalogue has no text, or the model cannot be loaded.
    """
    if encoder_name is None:
        return catalogue
    if not any(texts := _join_texts(catalogue)):
        raise InputError(
            f"`text_encoder={encoder_name!r}` needs `items` with a title or other text"
        )
    vectors: dict[str, np.ndarray] = {}
    if previous and previous.vectors is not None:
        vectors = dict(zip(_join_texts(previous), previous.vectors, strict=True))
    if new_texts := [text for text in dict.fromkeys(texts) if text and text not in vectors]:
        encoded = _load_encoder(encoder_name).encode(new_texts, show_progress_bar=False)
        vectors |= dict(zip(new_texts, encoded, strict=True))
    vectors[""] = np.zeros_like(next(iter(vectors.values())))
    matrix = np.array([vectors[text] for text in texts], np.float32)
    return dataclasses.replace(catalogue, vectors=matrix)


def _join_texts(catalogue: Catalogue) -> list[str]:
    """Joins each item's text, omitting codes. Free text is last, because the encoder truncates."""
    types = {name: infer_column(name, x).type for name, x in catalogue.columns.items()}
    names = [name for name in types if types[name] in _ENCODED_TYPES]
    names.sort(key=lambda name: (name != TITLE, types[name] == ColumnType.TEXT))
    columns = [np.full(len(catalogue.ids), "", object)]
    for name in names:
        values, codes = catalogue.columns[name]
        texts = [x.replace(TAG_SEPARATOR, ", ") * any(map(str.isalpha, x)) for x in values]
        columns.append(np.array(texts, object)[codes])
    return [". ".join(filter(None, x))[:_MAX_TEXT_LENGTH] for x in zip(*columns, strict=True)]


@functools.lru_cache(1)
def _load_encoder(name: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise InputError(
            "`text_encoder` requires the text extra: pip install 'dclmdb_ext[text]'"
        ) from error
    try:
        return SentenceTransformer(name)
    except (OSError, ValueError) as error:
        raise InputError(f"`text_encoder={name!r}` cannot be loaded: {error}") from error
