"""BC loss (Zhang et al., 2022): a cosine softmax with a popularity-dependent angular margin."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.methods import Batch, Method, Rows, register, setting
from dclmdb_ext.methods.families.contrastive import compute_grouped_loss, normalize
from dclmdb_ext.ops.csr import to_tensor

BIAS_DIM, BIAS_TEMPERATURE = 16, 0.1


@register
class BCLoss(Method["BCLoss.Settings"]):
    name = "bc-loss"
    default_factors = {"l2": 0.2, "epochs": 0.4}
    search_factors = {"temperature": 3, **Method.search_factors}

    class Settings(Method.Settings):
        backbone: str = setting("lightgcn", "mf or lightgcn")
        negatives: int = setting(1, "the number of negatives per positive", least=1, most=255)
        temperature: float = setting(0.2, "the divisor of cosine similarities", least=0.02)

    def __init__(self, settings: Settings, split: Dataset, device: torch.device) -> None:
        super().__init__(settings, split, device)
        # The bias extractor's only inputs are counts, with one embedding per distinct count.
        counts = to_tensor(split.history.positives.count_per_user(), device), self.popularity
        buckets = [count.unique(return_inverse=True)[1] for count in counts]
        self._user_buckets, self._item_buckets = buckets
        sizes = [(int(indices.max()) + 1, BIAS_DIM) for indices in buckets]
        self.user_bias, self.item_bias = (
            torch.nn.Parameter(self.popularity.new_empty(size).normal_(0, 0.1)) for size in sizes
        )

    def loss(self, batch: Batch, rows: list[Rows]) -> Tensor:
        user = embedding(self._user_buckets[batch.users], self.user_bias)
        item = embedding(self._item_buckets[batch.positives], self.item_bias)
        negatives = embedding(self._item_buckets[batch.negatives], self.item_bias)
        margins = 1 - (user * item).sum(1).detach().sigmoid()
        bias_loss = _compute_margin_softmax(
            Rows(user, item, negatives), torch.zeros_like(margins), BIAS_TEMPERATURE
        )
        return _compute_margin_softmax(rows[0], margins, self.settings.temperature) + bias_loss

    def ranking_vectors(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        return normalize(users) / self.settings.temperature, normalize(items)


def _compute_margin_softmax(rows: Rows, margins: Tensor, temperature: float) -> Tensor:
    """Adds the margin to each positive's angle, and contrasts it with its group's negatives."""

    def compute_group_loss(cosines: Tensor, users: Tensor, negatives: Tensor) -> Tensor:
        logits = (
            torch.cat([cosines[..., None], users @ negatives.flatten(1, 2).mT], 2) / temperature
        )
        return -logits.log_softmax(2)[..., 0]

    users = normalize(rows.user)
    angles = (users * normalize(rows.positive)).sum(1).clamp(-1 + 1e-6, 1 - 1e-6).acos()
    cosines = (angles + margins).clamp(max=math.pi).cos()
    return compute_grouped_loss(compute_group_loss, cosines, users, normalize(rows.negatives))
