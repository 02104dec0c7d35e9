"""A range of a random permutation, identical on every device and backend."""

import torch
from torch import Tensor

from dclmdb_ext.ops.backend import should_use_native
from dclmdb_ext.ops.native import kernels
from dclmdb_ext.ops.random_bits import generate_random_bits


def shuffle(n: int, key: int, first: int, count: int, device: torch.device) -> Tensor:
    """Computes part of a random permutation of range(n).

    Args:
        n: The length of the permutation.
        key: The seed that selects the permutation.
        first: The index of the first entry to return.
        count: The number of entries to return.
        device: The device of the result.

    Returns:
        The [count] int64 entries.

    Raises:
        IndexError: The range is not within [0, n].
    """
    if not 0 <= first <= first + count <= n:
        raise IndexError(f"first={first} and count={count} must select a range within n={n}")
    if not should_use_native(device):
        return _permute_in_torch(torch.arange(first, first + count, device=device), n, key)
    out = torch.empty(count, dtype=torch.int64, device=device)
    kernels.shuffle.default(out, n, first, key)
    return out


def _permute_in_torch(x: Tensor, n: int, key: int) -> Tensor:
    """Applies the Feistel network of csrc/common/shuffle.h, with cycle walking."""
    bits = (n - 1).bit_length()
    low_mask, high_mask = 2 ** (bits // 2) - 1, 2 ** (bits - bits // 2) - 1
    pending = torch.arange(len(x), device=x.device)
    while len(pending):
        low, high = x[pending] & low_mask, x[pending] >> bits // 2
        for round_key in (key, key + 2):
            high ^= generate_random_bits(round_key, low) & high_mask
            low ^= generate_random_bits(round_key + 1, high) & low_mask
        x[pending] = high << bits // 2 | low
        pending = pending[x[pending] >= n]
    return x
