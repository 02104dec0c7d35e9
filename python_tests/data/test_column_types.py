import numpy as np
import pytest

from dclmdb_ext.data.catalogue import Column
from dclmdb_ext.data.column_types import infer_column

NAN, MARCH_1, DAY = np.nan, 1_709_251_200, 86_400


@pytest.mark.parametrize(
    ("name", "cells", "expected_type", "expected_means"),
    [
        ("price", ["7.5|9", "", "12", "n/a"], "number", [8.25, NAN, 12, NAN]),
        ("price", ["12,25", "1.200,5", "3"], "number", [12.25, 1200.5, 3]),
        ("price", ["$1,200.50", "$3", "-$2"], "number", [1200.5, 3, -2]),
        ("paid", ["4,5 €", "EUR 3"], "number", [4.5, 3]),
        ("price", ["\uff12\uff0e\uff15", "\uffe53"], "number", [2.5, 3]),  # full-width characters
        ("in_stock", ["Yes", "no", "", "TRUE"], "boolean", [1, 0, NAN, 1]),
        ("sale", ["0", "1.0"], "boolean", [0, 1]),
        ("added", ["2024-03-01", "2024-03-02 00:00:00"], "date", [MARCH_1, MARCH_1 + DAY]),
        ("added", ["2024-03-01T01:00:00+01:00", ""], "date", [MARCH_1, NAN]),
        ("added", ["01.03.2024", "14.03.2024"], "date", [MARCH_1, MARCH_1 + 13 * DAY]),
        ("added", ["01-Mar-2024", "02-Mar-2024"], "date", [MARCH_1, MARCH_1 + DAY]),
        ("brand_id", ["12", "7"], "category", [NAN, NAN]),
        ("sellerId", ["1", "0"], "category", [NAN, NAN]),
        ("region", ["0123", "4567"], "category", [NAN, NAN]),
        ("size", ["38", "40", "XL", "S"], "category", [NAN] * 4),
        ("genres", ["Comedy|Drama", "War"], "list", [NAN, NAN]),
        ("title", ["300", "1917"], "text", [NAN, NAN]),
        ("blurb", ["a red mug for hot tea", "an oak tray with handles"], "text", [NAN, NAN]),
        ("empty", ["", ""], "category", [NAN, NAN]),
    ],
)
def test_column_type_and_values_are_inferred(name, cells, expected_type, expected_means):
    column = infer_column(name, Column.from_cells(cells))
    assert column.type == expected_type
    np.testing.assert_array_equal(column.compute_row_means(), expected_means)


def test_rare_text_in_numeric_column_becomes_missing_and_is_reported():
    column = infer_column("price", Column.from_cells([*map(str, range(20)), "on request"]))
    assert column.type == "number"
    assert np.isnan(column.compute_row_means()[-1])
    assert "'on request' is not a number" in column.problem


def test_ambiguous_dates_are_not_parsed_as_dates():
    column = infer_column("added", Column.from_cells(["01/03/2024", "02/04/2024"]))
    assert column.type == "category"
    assert "ambiguous" in column.problem
