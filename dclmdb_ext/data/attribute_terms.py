"""Encodes each typed attribute of a catalogue as a sparse matrix of items x terms.

A term is a category, a word, or a quantile bin of a number or a date. Terms have TF-IDF weights,
and an item's row has norm 1, or 0 if its value is missing or no other item shares it.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dclmdb_ext.data.catalogue import TITLE, Catalogue, Column
from dclmdb_ext.data.column_types import ColumnType, TypedColumn, infer_column
from dclmdb_ext.data.vocabulary import Vocabulary, fit_tfidf

_CJK_CHARACTERS = "\u3040-\u30ff\u3400-\u9fff"  # Japanese and Chinese, where a character is a word
_WORD = re.compile(rf"[{_CJK_CHARACTERS}]|[^\W_{_CJK_CHARACTERS}]+")
_MAX_CELL_LENGTH = 2000  # longer cells are truncated
_CODE_NAME = re.compile(
    r"(tag|genre|brand|categor(y|ie)|type|class|group|department|author|seller|store)s?\d*$", re.I
)
_BIN_COUNT, _MAX_STORED_NUMBERS = 24, 4096
_CONTEXT_ROWS_PER_ITEM = 20  # other rows that are parsed with an item, to infer the number format
_BIN_OFFSETS, _BIN_WEIGHTS = np.arange(-2, 3), np.array([0.25, 0.7, 1, 0.7, 0.25], np.float32)
_TITLE_YEAR, _TITLE_YEAR_NAME = re.compile(r"\(((?:18|19|20)\d\d)\)\s*$"), "year in title"


class EncodedAttribute(NamedTuple):
    terms: sparse.csr_array  # [items, terms] float32
    quantiles: np.ndarray | None  # [items] for a number or a date; NaN if missing
    vocabulary: Vocabulary


def encode_attributes(
    catalogue: Catalogue, names: Collection[str] | None = None
) -> dict[str, EncodedAttribute]:
    """Encodes the attributes of `catalogue`.

    If most titles end in a year, the year is encoded as an additional attribute.

    Args:
        catalogue: The items.
        names: The attributes to encode, in order; an absent one has no terms. The default is
            all attributes with at least one term.
    """
    columns = _infer_columns(catalogue, names)
    encoded = {name: _encode_column(column) for name, column in columns.items()}
    return {name: x for name, x in encoded.items() if names is not None or x.terms.nnz}


def encode_with_vocabularies(
    catalogue: Catalogue, items: np.ndarray, vocabularies: Mapping[str, Vocabulary]
) -> dict[str, EncodedAttribute]:
    """Encodes the rows `items` of `catalogue` with the previously fitted `vocabularies`."""
    size, count, encoded = len(catalogue.ids), len(items), {}
    context = np.arange(0, size, size // (_CONTEXT_ROWS_PER_ITEM * (count + 10)) + 1)
    sample = Catalogue(catalogue.ids, catalogue.columns).take_rows(np.append(items, context))
    for name, column in _infer_columns(sample, vocabularies).items():
        vocabulary, quantiles = vocabularies[name], None
        if vocabulary.numbers is not None and vocabulary.quantiles is not None:
            numbers = column.compute_row_means()[:count]
            quantiles = np.interp(numbers, vocabulary.numbers, vocabulary.quantiles)
            quantiles = np.where(np.isfinite(numbers), quantiles, np.nan).astype(np.float32)
        if vocabulary.is_binned and quantiles is not None:
            terms = _encode_bins(quantiles)
        else:
            tags = [column.tags[code] for code in column.codes[:count]]
            terms = vocabulary.encode_cells(_split_cells(tags, vocabulary.has_words))
        encoded[name] = EncodedAttribute(normalize_sparse_rows(terms), quantiles, vocabulary)
    return encoded


def _infer_columns(catalogue: Catalogue, names: Collection[str] | None) -> dict[str, TypedColumn]:
    columns = catalogue.columns
    if TITLE in columns and (names is None or _TITLE_YEAR_NAME in names):
        values, codes = columns[TITLE]
        years = np.array([(x := _TITLE_YEAR.search(title)) and x[1] for title in values], object)
        if names is not None or years.astype(bool)[codes].mean() > 0.5:
            columns = {_TITLE_YEAR_NAME: Column.from_cells(x or "" for x in years[codes])} | columns
    empty = Column(np.array([""], object), np.zeros(len(catalogue.ids), np.int32))
    return {
        name: infer_column(_add_id_suffix(name), columns.get(name, empty))
        for name in (columns if names is None else names)
    }


def _add_id_suffix(name: str) -> str:
    """Appends "id" to a name such as `category`, so that its numbers are typed as categories."""
    return f"{name} id" if _CODE_NAME.search(name) else name


def _encode_column(column: TypedColumn) -> EncodedAttribute:
    quantiles = distinct = distinct_quantiles = None
    is_binned, has_words = False, column.type == ColumnType.TEXT
    if column.type in (ColumnType.NUMBER, ColumnType.DATE):
        quantiles = _compute_quantiles(numbers := column.compute_row_means())
        distinct, rows = np.unique(numbers, return_index=True)
        # A column with few distinct numbers may contain codes, such as occupations, so each number
        # is a separate term.
        is_binned, rows = len(distinct) > _BIN_COUNT, rows[np.isfinite(distinct)]
        rows = rows[
            np.linspace(0, len(rows) - 1, min(len(rows), _MAX_STORED_NUMBERS)).round().astype(int)
        ]
        distinct, distinct_quantiles = numbers[rows], quantiles[rows]
    if is_binned and quantiles is not None:
        terms = _encode_bins(quantiles)
        vocabulary = Vocabulary(np.zeros(0, object), np.zeros(0, np.float32), is_binned=True)
    else:
        cells, codes = _split_cells(column.tags, has_words), column.codes
        terms, vocabulary = fit_tfidf(cells, codes, has_words, len(codes) - 1)
    vocabulary = vocabulary._replace(numbers=distinct, quantiles=distinct_quantiles)
    return EncodedAttribute(normalize_sparse_rows(terms), quantiles, vocabulary)


def _split_cells(cells: list[list[str]], has_words: bool) -> Iterable[list[str]]:
    return (split_words(" ".join(tags)) for tags in cells) if has_words else cells


def _compute_quantiles(numbers: np.ndarray) -> np.ndarray:
    present = np.sort(numbers[np.isfinite(numbers)])
    ranks = present.searchsorted(numbers) + present.searchsorted(numbers, "right")
    return np.where(np.isfinite(numbers), ranks / (2 * len(present)), np.nan).astype(np.float32)


def _encode_bins(quantiles: np.ndarray) -> sparse.csr_array:
    """Encodes each value as its bin and the adjacent bins, so that close values are similar."""
    rows = np.flatnonzero(np.isfinite(quantiles))
    bins = (quantiles[rows, None] * _BIN_COUNT).astype(np.int32) + _BIN_OFFSETS - _BIN_OFFSETS[0]
    entries = np.tile(_BIN_WEIGHTS, len(rows)), (rows.repeat(len(_BIN_OFFSETS)), bins.ravel())
    return sparse.csr_array(entries, (len(quantiles), _BIN_COUNT + len(_BIN_OFFSETS)))


def normalize_sparse_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    """Scales each non-zero row of `matrix` to norm 1, in place."""
    norms = np.sqrt(matrix.multiply(matrix).sum(1))
    matrix.data /= np.repeat(np.maximum(norms, 1e-12), np.diff(matrix.indptr))
    return matrix


def split_words(text: str) -> list[str]:
    """Returns the lower-case words at the start of `text`."""
    return _WORD.findall(text[:_MAX_CELL_LENGTH].casefold())
