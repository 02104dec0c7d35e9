import math

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import generate_skewed_matrix
from scipy.sparse import csr_array

from dclmdb_ext.nn import PNSMSampler
from dclmdb_ext.ops import use_backend
from dclmdb_ext.ops.shuffle import shuffle


def compute_probabilities(dense, user, positive, margin, pool):
    """Returns each item's sampling probability, from the definition of PNSM."""
    popularity, unseen = dense.sum(0), ~dense[user]
    high = unseen & (popularity > popularity[positive] + margin)
    low = unseen & (popularity < popularity[positive] - margin)
    usable = [items for items in (high, low) if items.sum() >= pool] or [unseen]
    return sum(items / max(items.sum(), 1) for items in usable) / len(usable)


def get_pairs(matrix, device):
    return [torch.tensor(x, dtype=torch.int64, device=device) for x in matrix.nonzero()]


@pytest.mark.parametrize(("margin", "pool"), [(0, 1), (2.5, 3), (4, 12), (math.inf, 1)])
def test_samples_follow_expected_distribution(device, backend, margin, pool):
    matrix = generate_skewed_matrix()
    dense, draws = matrix.toarray(), 20_000
    users, positives = (x[::37] for x in get_pairs(matrix, device))
    negatives = PNSMSampler(matrix, margin, pool=pool).to(device)(users, positives, draws).cpu()
    for user, positive, samples in zip(users.tolist(), positives.tolist(), negatives, strict=True):
        expected = compute_probabilities(dense, user, positive, margin, pool) * draws
        counts = np.bincount(samples, minlength=dense.shape[1])
        assert not counts[expected == 0].any()
        assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-4


@given(
    users=st.integers(1, 12),
    items=st.integers(1, 12),
    density=st.floats(0.05, 1),
    margin=st.floats(0, 4),
    pool=st.integers(1, 3),
    n=st.integers(0, 9),
    seed=st.integers(0, 2**63 - 1),
)
def test_samples_are_valid_and_match_torch_on_cpu(
    device, backend, users, items, density, margin, pool, n, seed
):
    dense = np.random.default_rng(seed).random((users, items)) < density
    matrix, popularity = csr_array(dense), dense.sum(0)
    sampler = PNSMSampler(matrix, margin, seed, pool).to(device)
    negatives, pools = (x.cpu() for x in sampler.sample(*get_pairs(matrix, device), n))
    for user, positive, samples, sample_pools in zip(
        *matrix.nonzero(), negatives, pools, strict=True
    ):
        if dense[user].all():
            assert (samples == -1).all()
            continue
        assert compute_probabilities(dense, user, positive, margin, pool)[samples.tolist()].all()
        differences = (popularity[samples.tolist()] - popularity[positive]) * sample_pools.numpy()
        assert (differences > margin)[sample_pools.numpy() != 0].all()
    with use_backend("torch"):
        expected = PNSMSampler(matrix, margin, seed, pool).sample(*get_pairs(matrix, "cpu"), n)
    assert torch.equal(negatives, expected[0])
    assert torch.equal(pools, expected[1])


def test_equally_popular_items_are_drawn_uniformly(device, backend):
    sampler = PNSMSampler(csr_array(np.eye(5)), margin=0, pool=1).to(device)
    negatives, pools = sampler.sample(*get_pairs(np.eye(5), device), 200)
    assert [len(set(row)) for row in negatives.tolist()] == [4] * 5
    assert not pools.any()


def test_successive_samples_differ_and_seed_is_reproducible(device, backend):
    matrix = generate_skewed_matrix()
    pairs = get_pairs(matrix, device)
    one, same, other = (PNSMSampler(matrix, seed=seed).to(device) for seed in (1, 1, 2))
    first = one(*pairs, 3)
    assert torch.equal(first, same(*pairs, 3))
    assert not torch.equal(first, one(*pairs, 3))
    assert not torch.equal(first, other(*pairs, 3))


@pytest.mark.parametrize(("user", "positive"), [(60, 0), (-1, 0), (0, 45), (0, -1), (2**40, 0)])
def test_out_of_range_index_raises(device, backend, user, positive):
    sampler = PNSMSampler(generate_skewed_matrix()).to(device)
    users, positives = torch.tensor([[0, user], [0, positive]], device=device)
    with pytest.raises(IndexError, match="outside"):
        sampler(users, positives, 2)
    assert (sampler(users[:1], positives[:1], 2) >= 0).all()


@pytest.mark.parametrize("invalid_table", range(4))
def test_op_validates_tables(device, backend, invalid_table):
    sampler, pairs = (
        PNSMSampler(generate_skewed_matrix()).to(device),
        get_pairs(generate_skewed_matrix(), device),
    )
    tables, stream = list(sampler.tables()), sampler.calls.clone()
    assert torch.equal(
        torch.ops.dclmdb.pnsm_sample(*pairs, *tables, stream, 2)[0], sampler(*pairs, 2)
    )
    with pytest.raises(ValueError, match="strictly increasing"):
        torch.ops.dclmdb.pnsm_sample(*pairs, tables[0], tables[1].flip(0), *tables[2:], stream, 2)
    tables[invalid_table] = tables[invalid_table] + 1000
    with pytest.raises(IndexError):
        torch.ops.dclmdb.pnsm_sample(*pairs, *tables, stream, 2)


@pytest.mark.parametrize("n", [1, 2, 3, 64, 65, 20_011])
def test_shuffle_is_same_permutation_on_every_backend(device, backend, n):
    order = shuffle(n, -5, 0, n, device).cpu()
    assert torch.equal(order.sort().values, torch.arange(n))
    with use_backend("torch"):
        assert torch.equal(order[n // 2 :], shuffle(n, -5, n // 2, n - n // 2, torch.device("cpu")))


def test_shuffle_is_uncorrelated(device, backend):
    one, other = (shuffle(50_000, key, 0, 50_000, device).cpu().numpy() for key in (7, 1234))
    for a, b in ((one, np.arange(50_000)), (one[1:], one[:-1]), (one, other)):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.02
