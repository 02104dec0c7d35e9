"""Bayesian personalised ranking (Rendle et al., 2009), and the fused kernel for its variants."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from dclmdb_ext.methods import Batch, Method, Rows, View, register
from dclmdb_ext.ops.backend import should_use_native
from dclmdb_ext.ops.fused_loss import TRIPLET_SIGNS
from dclmdb_ext.ops.native import kernels
from dclmdb_ext.training.objective import ViewTables
from dclmdb_ext.training.pairwise_trainer import FusedSteps


class TripletConfig(NamedTuple):
    beta: float = 0.0
    margin: float = 0.0
    triplet: str = "distance"


@register
class BPR[S: Method.Settings](Method[S]):
    """A subclass that overrides neither `loss` nor `views` trains with the fused kernel."""

    name = "bpr"
    default_factors = {"l2": 0.4}
    has_user_hinge: ClassVar[bool] = False
    has_item_hinge: ClassVar[bool] = False
    triplet_config = TripletConfig()

    def views(self) -> list[View]:
        if self.has_user_hinge or self.has_item_hinge:
            return [View(), View("base_users", "base_items", hinged=True)]
        return [View()]

    def weights(self, batch: Batch) -> Tensor | None:
        """Computes per-example loss weights, which are multiplied by the data's sample weights.

        Args:
            batch: B examples. They can be several consecutive batches of `batch_size` each.

        Returns:
            The weights, [B], or None for equal weights.
        """
        return None

    def loss(self, batch: Batch, rows: list[Rows]) -> Tensor:
        return torch.ops.dclmdb.fused_loss(
            rows[0].user,
            rows[0].positive,
            rows[0].negatives,
            u=rows[1].user if self.has_user_hinge else None,
            i_pos=rows[1].positive if self.has_item_hinge else None,
            alpha=self.loss_scale,
            weight=self.weights(batch),
            reduction="none",
            **self.triplet_config._asdict(),
        )

    def get_fused_steps(self) -> FusedSteps | None:
        is_bpr_loss = type(self).loss is BPR.loss and type(self).views is BPR.views
        return self.run_fused_steps if is_bpr_loss and should_use_native(self.device) else None

    def run_fused_steps(
        self, views: ViewTables, chunk: Batch, lr: float, lr_change: float, l2: float
    ) -> Tensor:
        """Runs one optimiser step per `batch_size` examples, in a single kernel call.

        Args:
            views: The tables to update.
            chunk: The concatenated batches.
            lr: The first step's learning rate.
            lr_change: The change in the learning rate per step.
            l2: The L2 regularisation strength.

        Returns:
            For each example, the loss and whether the triplet losses L_u and L_i were nonzero:
            [examples, 3].
        """
        tables = (
            *views[0],
            views[1][0] if self.has_user_hinge else None,
            views[1][1] if self.has_item_hinge else None,
        )
        weights = self.weights(chunk)
        if self.sample_weights is not None:
            weights = self.sample_weights.index_select(0, chunk.pairs) * (
                1 if weights is None else weights
            )
        statistics = kernels.pairwise_steps.default(
            *(tensor for table in tables for tensor in (table or (None, None))[:2]),
            *(table.update for table in views[0]),
            chunk.users,
            chunk.positives,
            chunk.negatives,
            None if weights is None else weights.detach().float().contiguous(),
            self.settings.batch_size,
            self.loss_scale,
            self.triplet_config.beta,
            self.triplet_config.margin,
            TRIPLET_SIGNS[self.triplet_config.triplet],
            lr,
            lr_change,
            l2,
        )
        for table in filter(None, tables):
            table.mark_modified()
        return statistics


@register
class BPRWithPNSM[S: Method.Settings](BPR[S]):
    """DCLMDB without its triplet terms: the ablation that measures their effect."""

    name = "bpr-pnsm"
    uses_pnsm = True
    default_factors = {}
