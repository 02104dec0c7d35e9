"""Example custom method: `dclmdb train --method my_module:MyMethod --hidden 4`."""

import torch
from torch import nn

from dclmdb_ext.methods import Batch, Method, Rows, setting


class MyMethod(Method):
    """BPR in which a small network explains popularity, so that the embeddings need not."""

    class Settings(Method.Settings):
        hidden: int = setting(8, "the width of the popularity network", least=1)

    def __init__(self, settings, split, device):
        super().__init__(settings, split, device)
        width = settings.hidden
        self.bias_mlp = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))

    def loss(self, batch: Batch, rows: list[Rows]) -> torch.Tensor:
        def compute_bias(items):
            return self.bias_mlp(self.popularity[items].log1p()[..., None])[..., 0]

        positive, negatives = rows[0].scores()  # [B] and [B, K]
        positive = positive + compute_bias(batch.positives)
        negatives = negatives + compute_bias(batch.negatives)
        return nn.functional.softplus(negatives - positive[:, None]).mean(1)  # [B]
