"""DCCL (Zhao et al., 2023): in-batch contrastive losses on interest and conformity embeddings."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import MAX_INDEX_COUNT
from dclmdb_ext.methods import Batch, Method, Rows, register, setting
from dclmdb_ext.methods.families.contrastive import compute_grouped_loss, normalize


@register
class DCCL(Method["DCCL.Settings"]):
    name = "dccl"
    uses_pnsm = True
    embedding_part_count = 2
    default_factors = {"l2": 0.2, "lr": 3, "epochs": 0.4}
    search_choices = {"sampler": ("uniform", "pnsm")}

    class Settings(Method.Settings):
        contrast: float = setting(0.1, "the weight of the contrastive terms", least=0)
        sampler: str = setting("uniform", "the negative sampler", choices=("uniform", "pnsm"))

    def __init__(self, settings: Settings, split: Dataset, device: torch.device) -> None:
        if settings.sampler == "uniform":  # PNSM samples uniformly if no pool has the minimum size
            settings = settings.replace(pnsm_pool=MAX_INDEX_COUNT)
        super().__init__(settings, split, device)

    def loss(self, batch: Batch, rows: list[Rows]) -> Tensor:
        positive, negatives = rows[0].scores()
        tensors = batch.users, batch.positives, rows[0].user, rows[0].positive
        ranking = softplus(negatives - positive[:, None]).mean(1)
        return ranking + self.settings.contrast * compute_grouped_loss(
            self._compute_contrastive_loss, *tensors
        )

    def _compute_contrastive_loss(
        self, users: Tensor, items: Tensor, user: Tensor, item: Tensor
    ) -> Tensor:
        """Compute the loss from [groups, n] indices (`users`, `items`) and their embeddings."""
        popularity = self.popularity[items]
        is_same_user = (users[:, :, None] == users[:, None]).float()
        in_denominator = is_same_user.maximum(
            (popularity[:, None] <= popularity[:, :, None]).float()
        )
        halves = zip(user.chunk(2, 2), item.chunk(2, 2), strict=True)
        interest, conformity = ((normalize(u) @ normalize(i).mT).exp() for u, i in halves)
        nce_interest = (interest.sum(2) / (interest * is_same_user).sum(2)).log()
        nce_conformity = (
            (conformity * in_denominator).sum(2) / (conformity * is_same_user).sum(2)
        ).log()
        interest_share = (-popularity / self.popularity.max()).exp()
        return torch.lerp(nce_conformity, nce_interest, interest_share)
