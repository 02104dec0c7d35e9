"""The inverted file index and its lazy biases, against dense NumPy."""

import dataclasses

import numpy as np
import pytest

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.inference.cell_masks import CodeMasks, RankMasks
from dclmdb_ext.model.approximate_index import ApproximateIndex, SearchSpace
from dclmdb_ext.model.lazy_bias import LazyBias, Term
from dclmdb_ext.model.search_index import SearchIndex
from dclmdb_ext.model.user_encoders import GradientFoldIn, normalize_rows
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.pipeline.indexing import compute_recall
from dclmdb_ext.runtime.row_buffers import replace_rows

pytest.importorskip("faiss")

ITEM_COUNT, DIM, TOPIC_COUNT, QUERY_COUNT = 12_003, 21, 60, 40
RNG = np.random.default_rng(0)
TOPICS = RNG.standard_normal((TOPIC_COUNT, DIM), np.float32)
VECTORS = normalize_rows(
    TOPICS[np.arange(ITEM_COUNT) % TOPIC_COUNT] + RNG.normal(0, 0.5, (ITEM_COUNT, DIM)).astype("f")
)
QUERIES = 8 * VECTORS[:QUERY_COUNT]
PRIORS = np.float32([[0.7], [0.1]]) * RNG.exponential(1, ITEM_COUNT).astype("f")
UNIFORM = RNG.random(ITEM_COUNT)
EXCLUDED = InteractionMatrix.from_pairs(
    np.arange(QUERY_COUNT).repeat(30), (QUERIES @ VECTORS.T).argsort()[:, -30:].ravel(), QUERY_COUNT
)
PLAIN = LazyBias.from_column(PRIORS)
BIASES = {
    "plain": PLAIN,
    "dial": PLAIN + -0.9 * LazyBias.from_column(PRIORS[0]),
    "random filter": PLAIN.apply_filter(UNIFORM < 0.3),
    "filter by topic": PLAIN.apply_filter(np.arange(ITEM_COUNT) % TOPIC_COUNT >= QUERY_COUNT),
    "boost": PLAIN + LazyBias((ITEM_COUNT,), (), (Term(9.0, UNIFORM < 0.02),)),
    "demotion": PLAIN + LazyBias((ITEM_COUNT,), (), (Term(-9.0, UNIFORM > 0.02),)),
    "penalties": PLAIN - UNIFORM.astype("f")[None],
    "column with -inf": LazyBias.from_column(np.where(UNIFORM < 0.5, PRIORS, -np.inf)),
}


@pytest.fixture(scope="module")
def backend():
    if (backend := SearchBackend(RuntimeSettings(device="cpu", threads=2))).kernels is None:
        pytest.skip("needs the request kernels")
    return backend


@pytest.fixture(scope="module")
def stored():
    return dataclasses.replace(
        SearchIndex.from_vectors("items", VECTORS, 1), distant_scan_share=0.4
    )


@pytest.fixture(scope="module")
def index(stored, backend):
    return ApproximateIndex(stored, 0.05, backend, lambda: SearchSpace(VECTORS, PRIORS[0]))


def compute_scores(bias):
    scores = QUERIES @ VECTORS.T + np.asarray(bias)[:, None]
    scores[:, EXCLUDED.get_row_indices(), EXCLUDED.items] = -np.inf
    return scores


@pytest.mark.parametrize("name", BIASES)
def test_search_finds_top_items_with_exact_scores(index, name):
    scores, result = compute_scores(BIASES[name]), index.search(QUERIES, 10, BIASES[name], EXCLUDED)
    assert np.allclose(result.scores, np.take_along_axis(scores, result.items, -1), atol=1e-4)
    assert np.isfinite(result.scores).all() and (np.diff(result.scores) <= 0).all()
    expected = np.argsort(-scores)[..., :10]
    assert compute_recall(result.items.reshape(-1, 10), expected.reshape(-1, 10)) >= 0.98


@pytest.mark.parametrize("name", BIASES)
def test_shorter_list_is_prefix(index, name):
    longest = index.search(QUERIES, 100, BIASES[name], EXCLUDED).items
    for k in (1, 32, 33):
        assert (index.search(QUERIES, k, BIASES[name], EXCLUDED).items == longest[..., :k]).all()


def test_distant_clusters_are_scanned_only_under_filter_by_topic(stored, backend):
    vectors, moved = VECTORS.copy(), (VECTORS @ VECTORS[0]).argmin()
    # `moved` becomes the top item for query 0, but the index keeps it in a distant cluster.
    vectors[moved] = VECTORS[0]
    index = ApproximateIndex(stored, 0.05, backend, lambda: SearchSpace(vectors, PRIORS[0]))
    is_distant = VECTORS @ VECTORS[0] < -0.1
    for mask in (None, (UNIFORM < 0.35) | (np.arange(ITEM_COUNT) == moved), is_distant):
        bias = LazyBias((1, ITEM_COUNT), is_allowed=mask)
        assert (moved in index.search(QUERIES, 10, bias, EXCLUDED).items[0, 0]) == (
            mask is is_distant
        )


@pytest.mark.parametrize("allowed_count", [0, 1, 7, 500])
def test_narrow_filter_is_exact(index, allowed_count):
    bias = PLAIN.apply_filter(UNIFORM.argsort() < allowed_count)
    scores = compute_scores(bias)
    expected = np.argsort(-scores)[..., :10]
    expected[np.take_along_axis(scores, expected, -1) == -np.inf] = -1
    assert (index.search(QUERIES, 10, bias, EXCLUDED).items == expected).all()


@pytest.mark.parametrize("scale", [0, 1, 1e37])
def test_list_is_full_when_most_items_are_excluded(index, scale):
    far_items = (VECTORS @ QUERIES[0]).argsort()[:12]
    others = np.setdiff1d(np.arange(ITEM_COUNT), far_items)
    excluded = InteractionMatrix.from_pairs(others * 0, others, 1)
    items = index.search(QUERIES[:1] * np.float32(scale), 20, PLAIN, excluded).items[0, 0]
    assert sorted(items[:12]) == sorted(far_items) and (items[12:] == -1).all()


def test_lazy_bias_indexes_like_dense_array():
    bias = (
        BIASES["dial"] + 2 * LazyBias((ITEM_COUNT,), (), (Term(1.0, UNIFORM < 0.5),))
    ).apply_filter(UNIFORM > 0.2)
    dense = np.where(UNIFORM > 0.2, PRIORS - 0.9 * PRIORS[0] + 2 * (UNIFORM < 0.5), -np.inf)
    items = np.array([[5, 3], [9, -1]])
    for key in (1, None, np.s_[:, :50], np.s_[:, items], np.s_[1, items], np.s_[0, 7]):
        assert np.allclose(np.asarray(bias[key]), dense[key], atol=1e-5)
        assert np.shape(bias[key]) == dense[key].shape


@pytest.mark.parametrize("change", ["patch", "copy", "shift"])
def test_changed_rows_get_nearest_centroid(stored, change):
    vectors = np.concatenate([VECTORS, VECTORS[:5]])
    vectors[[3, 8000]] = VECTORS[[4, 9]] * 2
    if change == "patch":
        rows = np.array([3, 8000, *range(ITEM_COUNT, len(vectors))])
        vectors = replace_rows(VECTORS, rows, vectors[rows], len(vectors))
    elif change == "shift":
        vectors = np.delete(vectors, 1, 0)
    updated = stored.replace_vectors(vectors)
    updated.validate()
    assert (updated.assignments == (vectors @ stored.centroids.T).argmax(1)).mean() > 0.9999


@pytest.mark.parametrize(
    "damage",
    [
        {"assignments": np.full(ITEM_COUNT, 10**6, np.int32)},
        {"assignments": np.zeros(ITEM_COUNT - 1, np.int32)},
        {"assignments": np.zeros(ITEM_COUNT)},
        {"centroids": np.zeros((0, DIM), np.float32)},
        {"centroids": np.full((500, DIM), np.nan, np.float32)},
        {"scan_share": -0.1},
        {"filter_factor": 1e300},
        {"similarity_scan_share": float("nan")},
    ],
)
def test_damaged_index_is_rejected(stored, damage):
    with pytest.raises(ValueError, match="search index 'items'"):
        dataclasses.replace(stored, **damage).validate()


def test_pooled_fold_in_is_close_to_full_fold_in(backend):
    full = GradientFoldIn(VECTORS, PRIORS[0], np.float32([8]))
    users = np.arange(QUERY_COUNT).repeat(6)
    items = users + np.tile([0, 60, 121, 181, 242, 302], QUERY_COUNT)  # three topics for each user
    histories = InteractionMatrix.from_pairs(users, items, QUERY_COUNT)
    pooled = dataclasses.replace(full, pool_size=2048)
    reference = SearchBackend(RuntimeSettings(device="cpu", backend="torch"))
    expected, *results = (
        normalize_rows(encoder.encode_users(histories, VECTORS, x))
        for encoder, x in ((full, backend), (pooled, backend), (pooled, reference))
    )
    assert min((x * expected).sum(1).mean() for x in results) > 0.98
    assert not np.allclose(results[0], expected)


@pytest.mark.parametrize("code_count", [5, 256, 300])
def test_masks_match_numpy(code_count):
    codes = np.arange(2000) * 7 % code_count
    numbers = np.where(codes == 3, np.nan, codes / 2)
    code_masks, rank_masks = CodeMasks(codes, code_count), RankMasks(numbers)
    for match_count in (0, 1, 3, 4, code_count):
        is_match = np.arange(code_count)[::-1] < match_count
        assert (code_masks.build_mask(is_match) == is_match[codes]).all()
    for low, high in ((-1, 1), (0.5, 2), (0.7, 1e9), (2, 1), (1e9, np.inf)):
        closed, open_ = ([(x, low), (y, high)] for x, y in (("gte", "lte"), ("gt", "lt")))
        assert (rank_masks.build_mask(closed) == (numbers >= low) & (numbers <= high)).all()
        assert (rank_masks.build_mask(open_) == (numbers > low) & (numbers < high)).all()
