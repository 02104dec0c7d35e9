"""`pnsm_sample`: negatives whose popularity differs from the positive's by more than a margin."""

import functools
from typing import Any

import torch
from torch import Tensor

from dclmdb_ext.ops import checks
from dclmdb_ext.ops.backend import should_use_native
from dclmdb_ext.ops.csr import expand_row_indices, search_row_indices
from dclmdb_ext.ops.native import kernels
from dclmdb_ext.ops.random_bits import generate_random_bits, scale_random_bits
from dclmdb_ext.ops.registration import register_opaque_op

ALL_ITEMS_SEEN, INVALID_INDEX = -1, -2

_SIGNATURE = (
    "(Tensor users, Tensor positives, Tensor indptr, Tensor seen_ranks, Tensor item_at_rank,"
    " Tensor pool_bounds, Tensor stream, int n, int pool=40, int seed=0, int first_example=0)"
    " -> (Tensor, Tensor)"
)


def _validate_and_sample(
    validate_tables: bool,
    users: Tensor,
    positives: Tensor,
    indptr: Tensor,
    seen_ranks: Tensor,
    item_at_rank: Tensor,
    pool_bounds: Tensor,
    stream: Tensor,
    n: int,
    pool: int = 40,
    seed: int = 0,
    first_example: int = 0,
) -> tuple[Tensor, Tensor]:
    vectors = {
        "users": users,
        "positives": positives,
        "indptr": indptr,
        "seen_ranks": seen_ranks,
        "item_at_rank": item_at_rank,
    }
    checks.check_index_vectors(**vectors)
    checks.check_devices(**vectors, pool_bounds=pool_bounds, stream=stream)
    item_count = len(item_at_rank)
    if len(users) != len(positives):
        raise ValueError(f"users has {len(users)} entries but positives has {len(positives)}")
    if pool_bounds.shape != (item_count, 2):
        raise ValueError(
            f"pool_bounds must be of shape [{item_count}, 2], got {list(pool_bounds.shape)}"
        )
    if stream.numel() != 1:
        raise ValueError(f"stream must have one element, got {list(stream.shape)}")
    if len(indptr) == 0:
        raise ValueError("indptr must have at least one entry, got 0")
    if n < 0 or pool < 1:
        raise ValueError(f"n must be at least 0 and pool at least 1, got n={n} and pool={pool}")

    if validate_tables:
        _check_tables(indptr, seen_ranks, item_at_rank, pool_bounds)
    checks.check_range("users", users, len(indptr) - 1)
    checks.check_range("positives", positives, item_count)
    int64_inputs = (x.long().contiguous() for x in (users, positives, indptr))
    int32_inputs = (x.int().contiguous() for x in (seen_ranks, item_at_rank, pool_bounds))
    return sample_negatives(
        *int64_inputs, *int32_inputs, stream.long(), n, pool, seed, first_example
    )


def _check_tables(
    indptr: Tensor, seen_ranks: Tensor, item_at_rank: Tensor, pool_bounds: Tensor
) -> None:
    item_count = len(item_at_rank)
    checks.check_csr("seen_ranks", indptr, seen_ranks, item_count)
    checks.check_range("item_at_rank", item_at_rank, item_count)
    checks.check_range("pool_bounds", pool_bounds, item_count + 1)
    if not checks.is_capturing(seen_ranks):
        rows = expand_row_indices(indptr.long(), len(seen_ranks))
        if len(unsorted_rows := rows[1:][(rows * item_count + seen_ranks).diff() <= 0]):
            user = int(unsorted_rows[0])
            raise ValueError(f"seen_ranks must be strictly increasing, but is not for user {user}")


def sample_negatives(users: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Runs `pnsm_sample` without validation, and so without synchronising with the device.

    Args:
        users: [B] int64 user indices.
        *arguments: All other arguments of the op, contiguous and in the kernel's dtypes.

    Returns:
        The [B, n] negatives, and the pool of each.
    """
    if should_use_native(users.device):
        return kernels.pnsm_sample.default(users, *arguments)
    sample = _sample_during_capture if checks.is_capturing(users) else _sample_in_torch
    return sample(users, *arguments)


def _sample_in_torch(
    users: Tensor,
    positives: Tensor,
    indptr: Tensor,
    seen_ranks: Tensor,
    item_at_rank: Tensor,
    pool_bounds: Tensor,
    stream: Tensor,
    n: int,
    pool: int,
    seed: int,
    first_example: int,
) -> tuple[Tensor, Tensor]:
    device, item_count = users.device, len(item_at_rank)
    find_rows = search_row_indices if checks.is_capturing(users) else expand_row_indices
    # Offsetting each user's ranks into a disjoint range lets one sorted search serve all users.
    rows = find_rows(indptr, len(seen_ranks))
    seen = rows * (item_count + 1) + seen_ranks
    unseen_before = seen - (torch.arange(len(seen), device=device) - indptr[rows])
    offset, begin = users[:, None] * (item_count + 1), indptr[users, None]
    unseen = item_count - (indptr[users + 1, None] - begin)

    bounds = pool_bounds[positives]
    low_size, high_start = (bounds - torch.searchsorted(seen, offset + bounds) + begin).split(1, 1)
    has_low, has_high = low_size >= pool, unseen - high_start >= pool

    examples = torch.arange(first_example, first_example + len(users), device=device)
    keys = generate_random_bits(
        generate_random_bits(generate_random_bits(seed, 0), stream.reshape(())), examples
    )
    bits = generate_random_bits(keys[:, None], torch.arange(n, device=device))
    high = has_high & ((bits < 0) | ~has_low)
    low = has_low & ~high
    pool_size = low_size.where(low, unseen - high * high_start)
    nth = high * high_start + scale_random_bits(bits, pool_size)
    ranks = nth + torch.searchsorted(unseen_before, offset + nth, right=True) - begin
    negatives = item_at_rank[ranks.clamp(0, item_count - 1)].long()
    return negatives.where(unseen > 0, ALL_ITEMS_SEEN), high.to(torch.int8) - low.to(torch.int8)


def _sample_during_capture(
    users: Tensor,
    positives: Tensor,
    indptr: Tensor,
    seen_ranks: Tensor,
    item_at_rank: Tensor,
    *arguments: Any,
) -> tuple[Tensor, Tensor]:
    """Samples during CUDA graph capture, marking rows with out-of-range indices like the kernel."""
    user_count, item_count = len(indptr) - 1, len(item_at_rank)
    is_valid = (users >= 0) & (users < user_count) & (positives >= 0) & (positives < item_count)
    users, positives = users.where(is_valid, 0), positives.where(is_valid, 0)
    negatives, pools = _sample_in_torch(
        users, positives, indptr, seen_ranks, item_at_rank, *arguments
    )
    return negatives.where(is_valid[:, None], INVALID_INDEX), pools.where(is_valid[:, None], 0)


def _allocate_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    users, _, _, _, _, _, _, n, *_ = arguments
    shape = (users.shape[0], n)
    return users.new_empty(shape, dtype=torch.int64), users.new_empty(shape, dtype=torch.int8)


# nn.PNSMSampler builds its own tables, so its op skips scanning them for every batch.
for _name, _validate_tables in (("pnsm_sample", True), ("_pnsm_sample_prepared", False)):
    register_opaque_op(
        _name + _SIGNATURE,
        functools.partial(_validate_and_sample, _validate_tables),
        _allocate_outputs,
    )
