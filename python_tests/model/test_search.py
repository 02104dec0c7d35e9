"""Compares the inference kernels with float64 references and with their fallbacks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import generate_skewed_matrix, to_interaction_matrix

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.model.user_encoders import GradientFoldIn, normalize_rows
from dclmdb_ext.model.vector_index import SearchBackend

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.parametrize("device", ["cpu"], indirect=True),
]


def create_backend(name="native"):
    return SearchBackend(RuntimeSettings(device="cpu", backend=name))


@given(
    users=st.sampled_from([0, 1, 3, 100]),
    items=st.integers(1, 300),
    d=st.integers(1, 40),
    k=st.integers(1, 310),
)
def test_search_matches_reference_on_tied_integer_scores(users, items, d, k):
    rng = np.random.default_rng(k)
    queries, table, biases = (
        rng.integers(-3, 4, shape).astype("f") for shape in ((users, d), (items, d), (2, items))
    )
    is_excluded = rng.random((users, items)) < 0.2
    scores = np.pad(
        np.where(is_excluded, -np.inf, queries @ table.T + biases[:, None]),
        [(0, 0), (0, 0), (0, k)],
        constant_values=-np.inf,
    )
    order = np.argsort(-scores, kind="stable")[..., :k]
    best = np.take_along_axis(scores, order, 2)
    index = create_backend().get_index(table)
    for result in (
        index.search(queries, k, biases, to_interaction_matrix(is_excluded)),
        create_backend().select_top(
            queries @ table.T, k, biases, to_interaction_matrix(is_excluded)
        ),
    ):
        assert np.array_equal(result.scores, best)
        assert np.array_equal(result.items, np.where(best > -np.inf, order, -1))


@pytest.mark.parametrize("spread", [1, 1e-4])
@pytest.mark.parametrize("outlier_scale", [1, 1e4, 1e25])
def test_single_query_matches_batch_bitwise(spread, outlier_scale):
    rng = np.random.default_rng(0)
    table = (rng.normal(size=37) + spread * rng.normal(size=(9000, 37))).astype("f")
    table[77] *= outlier_scale
    queries, biases = rng.normal(size=(100, 37)).astype("f"), np.zeros((1, 9000), "f")
    index = create_backend().get_index(table)
    batch = index.search(queries, 10, biases, InteractionMatrix.create_empty(100))
    exact = np.sort(queries.astype(float) @ table.T)[:, :-11:-1]
    np.testing.assert_allclose(batch.scores[0], exact, rtol=1e-4, atol=1e-5)
    for row in range(0, 100, 7):
        single = index.search(queries[row : row + 1], 10, biases, InteractionMatrix.create_empty(1))
        assert all(np.array_equal(a[0, 0], b[0, row]) for a, b in zip(single, batch, strict=True))


def test_native_fold_in_matches_fallback():
    rng, matrix = np.random.default_rng(0), generate_skewed_matrix(30, 200, 0.03)
    items = normalize_rows(rng.normal(size=(200, 21)).astype("f"))
    positives = to_interaction_matrix(matrix, rng.uniform(1, 3, matrix.nnz).astype("f"))
    encoder = GradientFoldIn(
        items + np.float32(0.1), rng.normal(size=200).astype("f"), np.float32([1, 4, 5]), 0.2
    )
    native, fallback = (
        encoder.encode_users(positives, items, create_backend(name)) for name in ("native", "torch")
    )
    # The kernel samples negatives from quantized scores, and the fallback from exact scores.
    np.testing.assert_allclose(*(np.linalg.norm(x, axis=1) for x in (native, fallback)), rtol=1e-5)
    assert (normalize_rows(native) * normalize_rows(fallback)).sum(1)[
        positives.count_per_user() > 0
    ].min() > 0.995


def test_mismatched_arrays_are_rejected():
    index, excluded = (
        create_backend().get_index(np.ones((5, 4), "f")),
        InteractionMatrix.create_empty(1),
    )
    for queries, biases in [
        (np.ones((1, 3), "f"), np.ones((1, 5), "f")),
        (np.ones((1, 4)), np.ones((1, 5), "f")),
        (np.ones((1, 4), "f"), np.ones((1, 6), "f")),
    ]:
        with pytest.raises(ValueError, match=r"expected a contiguous|shapes do not match"):
            index.search(queries, 2, biases, excluded)
