"""Runs an epoch of `softmax`. A batch is a set of users with all of their positives."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad

from dclmdb_ext.methods.families.gradient import GradientMethod
from dclmdb_ext.methods.softmax.candidates import Candidates, CandidateSampler
from dclmdb_ext.methods.softmax.settings import SoftmaxSettings
from dclmdb_ext.ops.csr import Csr, expand_row_indices, to_tensor
from dclmdb_ext.ops.log_partition import can_fuse_softmax, compute_log_partition
from dclmdb_ext.ops.native import kernels
from dclmdb_ext.ops.row_update import Table, update_rows
from dclmdb_ext.ops.shuffle import shuffle
from dclmdb_ext.training.seeds import derive_generator_seed, derive_shuffle_seed
from dclmdb_ext.training.trainer import Snapshot, Trainer


def normalize_rows(x: Tensor) -> Tensor:
    """Scales each row to unit length. A zero row stays zero."""
    return x * ((x * x).sum(-1, keepdim=True) + 1e-20).rsqrt()


class SoftmaxTrainer(Trainer):
    """Uses the fused kernel if `allow_fused` is set and the kernel supports the configuration."""

    def __init__(self, method: GradientMethod[SoftmaxSettings], allow_fused: bool) -> None:
        super().__init__(method, method.recipe)
        self._method, self._settings = method, method.settings
        mass = to_tensor(method.split.weighted_popularity, method.device)
        self._sampler = CandidateSampler(mass, method.settings.candidates)
        self._offsets = mass.log1p()
        self._pairs = Csr.from_scipy(method.split.train, method.device)
        # A host copy provides each batch's size without a device synchronisation.
        self._host_counts = Csr.from_scipy(method.split.train).indptr.diff()
        self._host_users = self._host_counts.nonzero()[:, 0]
        self._users = self._host_users.to(method.device)
        self._is_fused = (
            allow_fused
            and method.backbone.has_user_table
            and can_fuse_softmax(method.device, method.settings.dim)
        )
        self.steps = math.ceil(len(self._users) / method.settings.batch_size)

    def _iterate_batches(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each batch's users, on the device and on the host."""
        n, seed = len(self._users), derive_shuffle_seed(self._settings.seed, epoch)
        orders = (x[shuffle(n, seed, 0, n, x.device)] for x in (self._users, self._host_users))
        return zip(*(x.split(self._settings.batch_size) for x in orders), strict=True)

    def run_epoch(self, epoch: int, learning_rates: Sequence[float]) -> dict[str, Tensor]:
        self.rng.manual_seed(derive_generator_seed(self._settings.seed, epoch))
        batches, sums = self._iterate_batches(epoch), []
        run_step = self._run_fused_step if self._is_fused else self._run_autograd_step
        for (tables,), steps in self.optimizer.iterate_rounds(learning_rates, self.rng):
            for step, (users, host_users) in zip(steps, batches, strict=False):
                candidates = self._sampler.sample(self.rng)
                pair_count = int(self._host_counts[host_users].sum())
                sums.append(run_step(*tables, users, pair_count, candidates, learning_rates[step]))
        # The steps are summed first, because the ranks' step counts differ.
        totals = torch.stack([torch.stack(sums).sum(0), sums[0]])
        losses, target_weights = self._method.process_group.all_reduce(totals).T
        return dict(
            zip(("loss", "opening_loss"), losses / target_weights.clamp(min=1), strict=True)
        )

    def _run_fused_step(
        self,
        user_table: Table,
        item_table: Table,
        users: Tensor,
        pair_count: int,
        candidates: Candidates,
        lr: float,
    ) -> Tensor:
        totals = kernels.softmax_step.default(
            *user_table,
            *item_table,
            *self._pairs,
            self._method.sample_weights,
            self._offsets,
            users,
            pair_count,
            *candidates,
            self._settings.temperature,
            self._settings.rounding,
            lr,
            self.optimizer.l2,
        )
        user_table.mark_modified()
        item_table.mark_modified()
        return totals

    def _run_autograd_step(
        self,
        user_table: Table,
        item_table: Table,
        users: Tensor,
        pair_count: int,
        candidates: Candidates,
        lr: float,
    ) -> Tensor:
        """Returns the summed loss and the total weight of the target items."""
        starts = self._pairs.indptr[users]
        indptr = pad((self._pairs.indptr[users + 1] - starts).cumsum(0), (1, 0))
        batch_rows = expand_row_indices(indptr, pair_count)
        indices = torch.arange(pair_count, device=users.device)
        entries = indices + (starts - indptr[:-1])[batch_rows]
        positives, sample_weights = self._pairs.indices[entries].long(), self._method.sample_weights
        weights = (
            self._offsets.new_ones(pair_count)
            if sample_weights is None
            else sample_weights[entries]
        )

        def sum_by_user(rows: Tensor, factors: Tensor) -> Tensor:
            return embedding_bag(indices, rows, indptr[:-1], mode="sum", per_sample_weights=factors)

        penalties = None
        user_indices = users if self._method.backbone.has_user_table else positives
        item_indices = torch.cat([positives, candidates.items])
        w = user_rows = embedding(user_indices, user_table.values).requires_grad_()
        item_rows = embedding(item_indices, item_table.values).requires_grad_()
        if not self._method.backbone.has_user_table:
            # A random half of the history is the input. It is masked out of the denominator.
            weights = weights * torch.empty_like(weights).bernoulli_(0.5, generator=self.rng)
            w = sum_by_user(user_rows, (weights == 0).float())
            penalties = candidates.build_mask(batch_rows, positives, weights == 0)
        w = normalize_rows(w) / self._settings.temperature
        z_positives, z = normalize_rows(item_rows).split([pair_count, len(candidates.items)])
        target_weights = sum_by_user(weights[:, None], torch.ones_like(weights)).squeeze(1)
        positive_sum = (w * sum_by_user(z_positives, weights)).sum()
        partition = compute_log_partition(
            w.detach(), z.detach(), candidates.offsets, target_weights, penalties=penalties
        )

        upstream = partition.w_gradient, partition.z_gradient, -torch.ones_like(positive_sum)
        user_gradient, item_gradient = torch.autograd.grad(
            (w, z, positive_sum), (user_rows, item_rows), upstream
        )
        update_rows(user_table, user_indices, user_gradient, lr, self.optimizer.l2)
        update_rows(item_table, item_indices, item_gradient, lr, self.optimizer.l2)
        loss = (
            target_weights @ partition.log_sums
            - positive_sum.detach()
            - weights @ self._offsets[positives]
        )
        return torch.stack([loss, target_weights.sum()])

    def take_snapshot(self) -> Snapshot:
        return super().take_snapshot() | {
            name: x for name, x in self.optimizer.tables.items() if name == "history"
        }
