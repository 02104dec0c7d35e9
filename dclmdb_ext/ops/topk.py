"""`topk`: each user's k best unseen items, without materialising the users x items matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dclmdb_ext.ops import checks
from dclmdb_ext.ops.backend import should_use_cpu_kernels, should_use_cuda_kernel, should_use_native
from dclmdb_ext.ops.csr import Csr, search_row_indices
from dclmdb_ext.ops.native import kernels
from dclmdb_ext.ops.registration import register_opaque_op
from dclmdb_ext.ops.session import is_matmul_precision_reduced

_CUDA_MAX_K, _CUDA_MAX_SCREENED_K = 256, 128
# Scores per block. On the CPU a block stays in cache. On an H100, smaller blocks are slower, and
# 2**28 is only 4 to 7% faster for four times the memory.
_CPU_BLOCK_SIZE, _GPU_BLOCK_SIZE = 2**21, 2**26
_MIN_BLOCK_USERS = 128  # below this, a matrix product runs far under its peak throughput
# Screening in 16 bits is faster on x86, given enough users to amortise quantising the items.
_CPU_SUPPORTS_SCREENING = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_MIN_SCREENED_USERS, _SCREENED_DIMS = 48, range(8, 4097)


def _compute_topk(
    users: Tensor,
    items: Tensor,
    k: int,
    seen_indptr: Tensor | None = None,
    seen_items: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    checks.check_matrices(users=users, items=items)
    checks.check_devices(
        users=users, items=items, seen_indptr=seen_indptr, seen_items=seen_items, bias=bias
    )
    if k < 0:
        raise ValueError(f"k must be at least 0, got {k}")
    if bias is None:
        bias = items.new_zeros(len(items))
    if bias.shape != items.shape[:1]:
        raise ValueError(f"bias must be of shape [{len(items)}], got {list(bias.shape)}")
    if seen_indptr is None and seen_items is None:
        seen_indptr = users.new_zeros(len(users) + 1, dtype=torch.int64)
        seen_items = seen_indptr[:0]
    if seen_indptr is None or seen_items is None:
        missing = "seen_indptr" if seen_indptr is None else "seen_items"
        raise ValueError(f"seen_indptr and seen_items must be passed together, got {missing}=None")
    checks.check_index_vectors(seen_indptr=seen_indptr, seen_items=seen_items)
    if len(seen_indptr) != len(users) + 1:
        raise ValueError(f"seen_indptr must have {len(users) + 1} entries, got {len(seen_indptr)}")
    checks.check_csr("seen_items", seen_indptr, seen_items, len(items))

    dtype = checks.get_accumulation_dtype(users.dtype)
    users, items, biases = (x.detach().to(dtype) for x in (users, items, bias[None]))
    seen = Csr(seen_indptr.long().contiguous(), seen_items.int().contiguous())
    scores, indices = find_top_items(users, items, k, seen, biases.contiguous())
    return scores[0], indices[0]


def find_top_items(
    users: Tensor, items: Tensor | None, k: int, seen: Csr, biases: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs `topk` without validation, for several biases that share one matrix product.

    Args:
        users: [B, d] user vectors, or [B, items] precomputed scores if `items` is None.
        items: [items, d] item vectors.
        k: The length of each list.
        seen: The items to exclude for each user.
        biases: [G, items] values, each row of which is added to every user's scores in turn.

    Returns:
        The scores and the item indices, each [G, B, k], padded with -inf and -1.
    """
    shape, item_count = (len(biases), len(users), k), biases.shape[1]
    scores, indices = users.new_empty(shape), users.new_empty(shape, dtype=torch.int64)
    if k == 0:
        return scores, indices
    has_kernel = users.dtype == torch.float32 and (k <= _CUDA_MAX_K or not users.is_cuda)
    can_screen = len(users) >= _MIN_SCREENED_USERS and users.shape[1] in _SCREENED_DIMS
    if items is not None and can_screen and has_kernel and k < item_count // 16:
        arguments = users.contiguous(), items.contiguous(), biases, *seen, scores, indices
        if _CPU_SUPPORTS_SCREENING and should_use_cpu_kernels(users.device):
            kernels.topk_screened.default(*arguments)
            return scores, indices
        if (
            k <= _CUDA_MAX_SCREENED_K
            # The error bound assumes that float16 products accumulate in float32.
            and not torch.backends.cuda.matmul.allow_fp16_accumulation
            and should_use_cuda_kernel("topk_rescored", users.device)
        ):
            _screen_on_tensor_cores(*arguments)
            return scores, indices
    use_kernel = should_use_native(users.device) and has_kernel
    select = kernels.topk_select.default if use_kernel else _select_in_torch
    block_size = _CPU_BLOCK_SIZE if users.is_cpu else _GPU_BLOCK_SIZE
    step = max(block_size // (item_count + 1), _MIN_BLOCK_USERS)
    buffer = users.new_empty(min(step, len(users)), item_count)
    if items is not None and is_matmul_precision_reduced(users.device):
        items = items.double()
    for first in range(0, len(users), step):
        block = slice(first, first + step)
        queries = users[block]
        product = buffer[: len(queries)]
        if items is not None and items.dtype == users.dtype:
            torch.mm(queries, items.T, out=product)
        else:
            product.copy_(queries if items is None else queries.double() @ items.T)
        indptr = seen.indptr[first : first + step + 1]
        for g, bias in enumerate(biases):
            select(product, bias, indptr, seen.indices, scores[g, block], indices[g, block])
    return scores, indices


def _screen_on_tensor_cores(
    users: Tensor,
    items: Tensor,
    biases: Tensor,
    indptr: Tensor,
    seen: Tensor,
    scores: Tensor,
    indices: Tensor,
) -> None:
    """Multiplies in float16, scaled so that no product exceeds 1 and the error is bounded."""
    user_norms, item_norms = (
        torch.linalg.vector_norm(x, dim=1, dtype=torch.float64).clamp_(min=1e-37).float()
        for x in (users, items)
    )
    max_item_norm, padding = item_norms.max(), -len(items) % 8  # tensor cores need aligned rows
    half_users = (users / user_norms[:, None]).half()
    half_items = pad((items / max_item_norm).half(), (0, 0, 0, padding))
    scales, biases = user_norms * max_item_norm, pad(biases, (0, padding), value=-torch.inf)
    error_bound = 1.01 * 2**-10 + users.shape[1] * 2**-21  # two roundings, plus the summation
    step = max(_GPU_BLOCK_SIZE // len(half_items), _MIN_BLOCK_USERS)
    for first in range(0, len(users), step):
        block, block_indptr = slice(first, first + step), indptr[first : first + step + 1]
        for g, bias in enumerate(biases):  # the kernel may overwrite the product
            kernels.topk_rescored.default(
                torch.mm(half_users[block], half_items.T, out_dtype=torch.float32),
                *(bias, block_indptr, seen, scores[g, block], indices[g, block]),
                *(users[block], items, scales[block], error_bound),
            )


def _select_in_torch(
    product: Tensor, bias: Tensor, indptr: Tensor, seen: Tensor, scores: Tensor, indices: Tensor
) -> None:
    is_capturing = checks.is_capturing(product)
    biased = (product + bias).nan_to_num_(-torch.inf, torch.inf, -torch.inf)
    row_count, item_count = biased.shape
    first, last = (0, len(seen)) if is_capturing else indptr[[0, -1]].tolist()
    rows, columns = search_row_indices(indptr - first, last - first), seen[first:last]
    # During capture, entries of other blocks and out-of-range items become min(score, +inf).
    is_valid = (rows >= 0) & (rows < row_count) & (columns >= 0) & (columns < item_count)
    positions = (rows * item_count + columns).where(is_valid, 0)
    limits = biased.new_full(positions.shape, torch.inf).masked_fill_(is_valid, -torch.inf)
    biased.view(-1).scatter_reduce_(0, positions, limits, "amin")

    k = min(scores.shape[1], item_count)
    if is_capturing:  # selecting the rows with ties would need a dynamic shape
        best, items = biased.sort(dim=1, descending=True, stable=True)
    else:
        best, items = biased.topk(min(k + 1, item_count))
        # torch.topk does not define the order of ties, so rows that have any are fully sorted.
        has_ties = (best[:, 1:] == best[:, :-1]).any(1)
        order = biased[has_ties].argsort(dim=1, descending=True, stable=True)
        items[has_ties] = order[:, : items.shape[1]]
    scores.fill_(-torch.inf)
    scores[:, :k], indices[:, :k] = best[:, :k], items[:, :k]
    indices.masked_fill_(scores == -torch.inf, -1)


def _allocate_outputs(users: Tensor, items: Tensor, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (users.shape[0], k)
    scores = users.new_empty(shape, dtype=checks.get_accumulation_dtype(users.dtype))
    return scores, users.new_empty(shape, dtype=torch.int64)


register_opaque_op(
    "topk(Tensor users, Tensor items, int k, Tensor? seen_indptr=None, Tensor? seen_items=None,"
    " Tensor? bias=None) -> (Tensor, Tensor)",
    _compute_topk,
    _allocate_outputs,
)
