"""Catalogues with several rows for one product: variants, extra images or later versions."""

import numpy as np

from dclmdb_ext.data.catalogue import TAG_SEPARATOR, TITLE
from dclmdb_ext.data.io.column_names import ITEM_CODES, normalize_column_name

TextColumns = dict[str, np.ndarray]  # object arrays of str, with "" for an empty cell

HANDLE_NAMES = ("handle", "slug", "urlhandle", "urlkey")
_PRODUCT_KEY_NAMES = (*HANDLE_NAMES, "productid", "itemgroupid", "parentid", "parentsku", "id")


def inherit_product_cells(columns: TextColumns, id_name: str) -> TextColumns:
    """Fills the empty cells of variant rows from their product's row.

    Args:
        columns: The catalogue, with any titles under `TITLE`.
        id_name: The column of item ids, which is never filled.

    Returns:
        The catalogue, with the same rows.
    """
    names = {normalize_column_name(name): name for name in columns}
    if "parent" in names:
        product_rows, is_per_cell = _find_parent_rows(columns, names), True
    elif key := next((names[name] for name in _PRODUCT_KEY_NAMES if name in names), None):
        product_rows, is_per_cell = _find_first_rows(columns, key, id_name), False
    else:
        return columns
    is_variant = product_rows != np.arange(len(product_rows))
    if not is_variant.any():
        return columns
    # If any variant has a value in a column, such as a sale price, that column is not inherited.
    return {
        name: np.where(cells == "", cells[product_rows], cells)
        if name != id_name and (is_per_cell or not any(cells[is_variant]))
        else cells
        for name, cells in columns.items()
    }


def _find_parent_rows(columns: TextColumns, names: dict[str, str]) -> np.ndarray:
    """Finds each variant's parent row. WooCommerce references a parent by SKU or as `id:12`."""
    row_by_reference = {
        prefix + cell: row
        for name, prefix in (("sku", ""), ("id", "id:"))
        if name in names
        for row, cell in enumerate(columns[names[name]])
        if cell
    }
    parents = columns[names["parent"]]
    return np.array([row_by_reference.get(parent, row) for row, parent in enumerate(parents)])


def _find_first_rows(columns: TextColumns, key: str, id_name: str) -> np.ndarray:
    """Finds each product's first row. A row with no title or key joins the previous product."""
    titles = columns.get(TITLE)
    first_rows: dict[str, int] = {}
    product_rows: list[int] = []
    for row, product in enumerate(columns[key]):
        if titles is not None and titles[row]:
            first_rows.setdefault(product, row)
            product_rows.append(row)
        elif product:
            product_rows.append(first_rows.setdefault(product, row))
        else:
            continues = row and key != id_name and titles is not None and columns[key][0]
            product_rows.append(product_rows[-1] if continues else row)
    return np.array(product_rows)


def merge_rows_by_id(columns: TextColumns, id_name: str) -> TextColumns:
    """Returns one row for each id, in order of first appearance. Rows with no id are dropped.

    A product's variant rows are merged by joining their distinct values, as in `Small|Large`.
    For other duplicate ids, each column keeps its last non-empty cell.

    Args:
        columns: The catalogue, with any titles under `TITLE`.
        id_name: The column of item ids.
    """
    rows_by_id: dict[str, list[int]] = {}
    for row, item_id in enumerate(columns[id_name]):
        if item_id:
            rows_by_id.setdefault(item_id, []).append(row)
    first_rows = np.array([rows[0] for rows in rows_by_id.values()], np.int64)
    merged = {name: cells[first_rows] for name, cells in columns.items()}
    codes = [
        x
        for name, x in columns.items()
        if normalize_column_name(name).endswith((*ITEM_CODES, "variantid"))
    ]
    for index, rows in enumerate(rows_by_id.values()):
        if len(rows) == 1:
            continue
        titles = set(columns[TITLE][rows]) - {""} if TITLE in columns else set()
        are_variants = len(titles) <= 1 and any(len(set(x[rows]) - {""}) > 1 for x in codes)
        for name, cells in columns.items():
            values = list(filter(None, cells[rows]))
            merged[name][index] = TAG_SEPARATOR.join(
                dict.fromkeys(values) if are_variants else values[-1:]
            )
    return merged
