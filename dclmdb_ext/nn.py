"""`torch.nn.Module` wrappers of the ops in `torch.ops.dclmdb`."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from dclmdb_ext.ops import checks
from dclmdb_ext.ops.csr import Csr, binarize_interactions
from dclmdb_ext.ops.registration import is_transform_active

__all__ = ["DCLMDBLoss", "LightGCN", "LinearScan", "PNSMSampler", "SoftmaxLoss"]


class DCLMDBLoss(torch.nn.Module):
    """The BPR loss plus DCLMDB's two triplet losses: `torch.ops.dclmdb.fused_loss`.

    Args:
        alpha: The weight of the BPR term.
        beta: The weight of each triplet term.
        margin: The triplet margin.
        triplet: "distance" or "similarity", which sets the sign of the triplet terms.
        reduction: "mean", "sum" or "none".
    """

    def __init__(
        self,
        alpha: float = 0.05,
        beta: float = 0.005,
        margin: float = 0.2,
        triplet: str = "distance",
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        self.alpha, self.beta, self.margin = alpha, beta, margin
        self.triplet, self.reduction = triplet, reduction

    def forward(
        self,
        w: Tensor,
        z_pos: Tensor,
        z_neg: Tensor,
        u: Tensor | None = None,
        i_pos: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        """Computes the loss on gathered embeddings.

        Args:
            w: [B, d] debiased user embeddings.
            z_pos: [B, d] debiased embeddings of the positive items.
            z_neg: [B, d] or [B, K, d] debiased embeddings of the negative items.
            u: [B, d] base user embeddings. None omits their triplet term.
            i_pos: [B, d] base embeddings of the positive items. None omits their triplet term.
            weight: [B] weight of each example.

        Returns:
            A scalar, or [B] losses if `reduction` is "none".

        Raises:
            ValueError: The shapes, dtypes or devices do not match.
        """
        coefficients = (self.alpha, self.beta, self.margin)
        return torch.ops.dclmdb.fused_loss.default(
            w, z_pos, z_neg, u, i_pos, *coefficients, weight, self.triplet, self.reduction
        )

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, beta={self.beta}, margin={self.margin}, {self.triplet}"


class SoftmaxLoss(torch.nn.Module):
    """`torch.ops.dclmdb.softmax_loss`, with log(popularity + 1) as each item's fixed offset.

    Args:
        popularity: [items] interaction counts. Without it, this is the plain softmax.
        temperature: Divides the dot products. Pass a `torch.nn.Parameter` to learn it.
        reduction: "mean", "sum" or "none".
        ignore_index: Rows with this target, such as padding, add no loss and no gradient.
    """

    offsets: Tensor | None

    def __init__(
        self,
        popularity: Any = None,
        temperature: float | Tensor = 1.0,
        reduction: str = "mean",
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.reduction, self.ignore_index = reduction, ignore_index
        offsets = None if popularity is None else torch.as_tensor(popularity).float().log1p()
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(
        self,
        users: Tensor,
        items: Tensor,
        targets: Tensor,
        candidates: Tensor | None = None,
        chances: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        """Computes the cross-entropy of each target among `items`.

        Args:
            users: [B, d] or [B, L, d] query vectors.
            items: [C, d] vectors of all items, or of sampled candidates.
            targets: [B] or [B, L] indices into `items`.
            candidates: [C] item index of each row of `items`, if those are a sample.
            chances: [C] inclusion probability of each candidate, for the logQ correction.
            weight: The weight of each target, in the shape of `targets`.

        Returns:
            A scalar, or losses in the shape of `targets` if `reduction` is "none".

        Raises:
            ValueError: The shapes, dtypes or devices do not match.
            IndexError: A target is out of range.
        """
        offsets = self.offsets
        if offsets is not None and candidates is not None:
            offsets = offsets.index_select(0, candidates)
        if chances is not None:
            offsets = -chances.log() if offsets is None else offsets - chances.log()
        options = self.temperature, weight, self.reduction, self.ignore_index
        return torch.ops.dclmdb.softmax_loss(users, items, targets, offsets, *options)

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"


class LightGCN(torch.nn.Module):
    """LightGCN's propagation of user and item embeddings over the interaction graph.

    The output is the mean of x, Ax, ..., A^L x, where A is the degree-normalised adjacency matrix.

    Args:
        interactions: [users, items] SciPy sparse matrix. Its positive entries are the edges.
        layers: The number of layers, L.
        self_loops: Whether to connect each node to itself.
    """

    indptr: Tensor
    indices: Tensor
    values: Tensor

    def __init__(self, interactions: Any, layers: int = 2, self_loops: bool = False) -> None:
        import scipy.sparse

        super().__init__()
        if layers < 0:
            raise ValueError(f"layers must be at least 0, got {layers}")
        by_user = binarize_interactions(interactions)
        self.layers, self.shape = layers, by_user.shape
        adjacency = scipy.sparse.block_array([[None, by_user], [by_user.T, None]], format="csr")
        if self_loops:
            adjacency += scipy.sparse.eye_array(sum(self.shape), dtype=bool, format="csr")
        graph = Csr.from_scipy(adjacency)
        self.register_buffer("indptr", graph.indptr, persistent=False)
        self.register_buffer("indices", graph.indices, persistent=False)
        self.register_buffer("values", self._compute_edge_values(torch.float32), persistent=False)

    def _compute_edge_values(self, dtype: torch.dtype) -> Tensor:
        scale = self.indptr.diff().to(dtype).rsqrt()
        return scale[Csr(self.indptr, self.indices).get_row_indices()] * scale[self.indices]

    def forward(self, user_table: Tensor, item_table: Tensor) -> tuple[Tensor, Tensor]:
        """Propagates the two embedding tables.

        Args:
            user_table: [users, d] embeddings.
            item_table: [items, d] embeddings.

        Returns:
            The propagated user and item embeddings, in the same shapes.

        Raises:
            ValueError: The tables do not match each other, or the graph's shape or device.
        """
        checks.check_matrices(user_table=user_table, item_table=item_table)
        checks.check_devices(user_table=user_table, item_table=item_table, LightGCN=self.indptr)
        rows = (user_table.shape[0], item_table.shape[0])
        if rows != self.shape:
            raise ValueError(f"user_table and item_table must have {self.shape} rows, got {rows}")
        users, items = self.propagate(torch.cat([user_table, item_table]), self.layers).split(rows)
        return users, items

    def propagate(self, x: Tensor, layers: int) -> Tensor:
        """Propagates one concatenated table, which avoids the copy that `forward` makes.

        Args:
            x: [users + items, d] embeddings, with the users first.
            layers: The number of layers.

        Returns:
            The propagated embeddings, in the shape of `x`.

        Raises:
            ValueError: `x` does not match the graph's shape or device.
        """
        checks.check_matrices(x=x)
        checks.check_devices(x=x, LightGCN=self.indptr)
        if x.shape[0] != sum(self.shape):
            raise ValueError(f"x has {x.shape[0]} rows, but the graph has {sum(self.shape)} nodes")
        dtype = checks.get_accumulation_dtype(x.dtype)
        values = self.values if self.values.dtype == dtype == torch.float32 else None
        return torch.ops.dclmdb._propagate_symmetric.default(
            x,
            self.indptr,
            self.indices,
            self._compute_edge_values(dtype) if values is None else values,
            layers,
        )

    def extra_repr(self) -> str:
        return f"users={self.shape[0]}, items={self.shape[1]}, layers={self.layers}"


class PNSMSampler(torch.nn.Module):
    """Samples unseen items whose popularity differs from the positive's by more than `margin`.

    The more popular and the less popular items form two pools. If neither can be used, any unseen
    item is sampled, so an infinite margin gives uniform negatives.

    Args:
        interactions: [users, items] SciPy sparse matrix. Its positive entries are the seen items.
        margin: The popularity margin. The attribute can be changed between calls.
        seed: The random seed.
        pool: A pool with fewer items than this is not used.
        popularity: [items] integer counts, in place of the column counts of `interactions`.
    """

    indptr: Tensor
    seen_ranks: Tensor
    item_at_rank: Tensor
    popularity: Tensor
    pool_bounds: Tensor
    calls: Tensor

    def __init__(
        self,
        interactions: Any,
        margin: float = 40,
        seed: int = 0,
        pool: int = 40,
        popularity: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.seed, self.pool = seed, pool
        seen = binarize_interactions(interactions)
        items = torch.from_numpy(seen.indices)
        if popularity is None:
            popularity = torch.bincount(items, minlength=seen.shape[1])
        counts = torch.as_tensor(popularity, device="cpu")
        popularity = counts.long()
        if popularity.shape != seen.shape[1:] or (popularity != counts).any():
            raise ValueError(
                f"popularity must be {seen.shape[1]} integer counts, "
                f"got {checks.format_tensor(counts)}"
            )
        item_at_rank = popularity.argsort(stable=True)
        seen.indices = item_at_rank.argsort().to(items.dtype).index_select(0, items).numpy()
        seen.has_sorted_indices = False
        seen.sort_indices()
        indptr, seen_ranks = Csr.from_scipy(seen)
        for name, tensor in {
            "indptr": indptr,
            "seen_ranks": seen_ranks,
            "item_at_rank": item_at_rank.int(),
            "popularity": popularity,
            "pool_bounds": torch.empty(len(popularity), 2, dtype=torch.int32),
        }.items():
            self.register_buffer(name, tensor, persistent=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.margin = margin

    @property
    def margin(self) -> float:
        return self._margin

    @margin.setter
    def margin(self, margin: float) -> None:
        if not margin >= 0:
            raise ValueError(f"margin must be at least 0, got {margin}")
        self._margin = margin
        integer_margin = int(min(margin, checks.MAX_ROWS))  # popularity is an integer
        self.set_pools(self.popularity - integer_margin, self.popularity + integer_margin)

    def set_pools(self, low_limit: Tensor, high_limit: Tensor) -> None:
        """Sets the pool boundaries directly, in place of a margin.

        Args:
            low_limit: [items] exclusive upper bound on popularity in each positive's low pool.
            high_limit: [items] exclusive lower bound on popularity in each positive's high pool.
        """
        sorted_popularity = self.popularity[self.item_at_rank]
        self.pool_bounds[:, 0] = torch.searchsorted(sorted_popularity, low_limit)
        self.pool_bounds[:, 1] = torch.searchsorted(sorted_popularity, high_limit, right=True)

    def tables(self) -> tuple[Tensor, ...]:
        """Returns the arguments of `torch.ops.dclmdb.pnsm_sample` that encode the interactions."""
        return self.indptr, self.seen_ranks, self.item_at_rank, self.pool_bounds

    def sample(self, users: Tensor, positives: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """Samples negatives, and reports the pool of each.

        Args:
            users: [B] user indices.
            positives: [B] indices of the positive items.
            n: The number of negatives for each positive.

        Returns:
            The negatives and their pools, each [B, n]: 1 more popular, -1 less popular, 0 uniform.

        Raises:
            IndexError: A user or a positive is out of range.
        """
        outputs = torch.ops.dclmdb._pnsm_sample_prepared.default(
            users, positives, *self.tables(), self.calls, n, self.pool, self.seed
        )
        # torch.func forbids mutating a captured tensor, but this counter has no derivative.
        with torch._C._DisableFuncTorch() if is_transform_active() else contextlib.nullcontext():
            self.calls.add_(1)
        return outputs

    def forward(self, users: Tensor, positives: Tensor, n: int = 4) -> Tensor:
        """Returns the [B, n] negatives of `sample`, with -1 for a user who has seen every item."""
        return self.sample(users, positives, n)[0]


class LinearScan(torch.nn.Module):
    """An exponential moving average with a learned decay per channel: `linear_scan`.

    It computes h[t] = a * h[t - 1] + (1 - a) * x[t], where a = sigmoid(decay_logits + gate[t]).

    Args:
        dim: The number of channels.
        min_half_life: The first channel's initial half-life, in steps.
        max_half_life: The last channel's initial half-life. The others are spaced geometrically in
            between.

    Raises:
        ValueError: The half-lives are not positive, finite and in ascending order.
    """

    def __init__(self, dim: int, min_half_life: float = 0.5, max_half_life: float = 64) -> None:
        super().__init__()
        if not 0 < min_half_life <= max_half_life < math.inf:
            raise ValueError(
                "min_half_life and max_half_life must be positive, finite and ascending, got "
                f"{min_half_life} and {max_half_life}"
            )
        exponents = math.log10(min_half_life), math.log10(max_half_life)
        rates = math.log(2) / torch.logspace(*exponents, dim)
        self.decay_logits = torch.nn.Parameter(-rates - (-(-rates).expm1()).log())

    def forward(
        self,
        x: Tensor,
        indptr: Tensor | None = None,
        initial: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Computes the state after every step.

        Args:
            x: [rows, dim] packed sequences, or [B, L, dim] sequences of equal length.
            indptr: [sequences + 1] boundaries of packed sequences. None means one sequence.
            initial: [sequences, dim] states before the first step. None means zeros.
            gate: Logits that broadcast to `x`, which make the decay depend on the input.

        Returns:
            The states, in the shape of `x`.
        """
        logits = self.decay_logits if gate is None else self.decay_logits + gate
        return torch.ops.dclmdb.linear_scan(
            logits.sigmoid(), (-logits).sigmoid() * x, indptr, initial
        )
