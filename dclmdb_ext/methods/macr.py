"""MACR (Wei et al., 2021): models direct user and item effects, and removes them at inference."""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.methods import Batch, Method, Rows, register, setting


@register
class MACR(Method["MACR.Settings"]):
    name = "macr"
    default_factors = {"l2": 1.4}
    search_factors = {"counterfactual": 9, **Method.search_factors}

    class Settings(Method.Settings):
        item_branch: float = setting(1e-3, "the weight of the item branch's loss", least=0)
        user_branch: float = setting(1e-3, "the weight of the user branch's loss", least=0)
        counterfactual: float = setting(4.0, "MACR's c, the counterfactual matching score", least=0)

    def __init__(self, settings: Settings, split: Dataset, device: torch.device) -> None:
        super().__init__(settings, split, device)
        self.user_head, self.item_head = (
            torch.nn.Parameter(torch.zeros(settings.dim, device=device)) for _ in range(2)
        )

    def loss(self, batch: Batch, rows: list[Rows]) -> Tensor:
        (view,), settings = rows, self.settings
        user = view.user @ self.user_head
        item, negative_items = view.positive @ self.item_head, view.negatives @ self.item_head
        positive, negatives = view.scores()
        fused = _compute_logistic_loss(
            positive * item.sigmoid() * user.sigmoid(),
            negatives * negative_items.sigmoid() * user.sigmoid()[:, None],
        )
        item_loss = settings.item_branch * _compute_logistic_loss(item, negative_items)
        return (
            fused + item_loss + settings.user_branch * _compute_logistic_loss(user, user[:, None])
        )

    def ranking_vectors(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """Appends a column so that the inner product is (<u, i> - c) * item gate.

        c is the `counterfactual` setting. The user gate is omitted, as it affects no ranking.
        """
        gates = (items @ self.item_head.detach()).sigmoid()[:, None]
        items = pad(items, (0, 1), value=-self.settings.counterfactual)
        return pad(users, (0, 1), value=1.0), items * gates


def _compute_logistic_loss(positive: Tensor, negatives: Tensor) -> Tensor:
    return softplus(-positive) + softplus(negatives).mean(1)
