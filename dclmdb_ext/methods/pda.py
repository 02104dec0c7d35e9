"""PDA (Zhang et al., 2021): the score is interest times a power of per-period popularity."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import elu, softplus

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.methods import Batch, Method, Rows, register, setting
from dclmdb_ext.ops.csr import to_tensor

DRIFT = 0.2  # the fraction of the last popularity change that the forecast extrapolates


@register
class PDA(Method["PDA.Settings"]):
    name = "pda"
    default_factors = {"l2": 0.7}
    search_factors = {"popularity_power": 4, **Method.search_factors}

    class Settings(Method.Settings):
        popularity_power: float = setting(0.1, "PDA's gamma", least=0, most=4)
        stages: int = setting(10, "the number of popularity periods", least=1, most=100)

    def __init__(self, settings: Settings, split: Dataset, device: torch.device) -> None:
        super().__init__(settings, split, device)
        positives, stages = split.history.positives, np.zeros(split.train.nnz, np.int64)
        if positives.times is not None and (sample := split.sampled_times) is not None:
            # The periods have equal numbers of positives.
            ranks = np.sort(sample).searchsorted(positives.times).clip(max=len(sample) - 1)
            stages = ranks * settings.stages // len(sample)
        counts = np.zeros((settings.stages, split.shape[1]), np.float32)
        np.add.at(counts, (stages, positives.items), 1)
        counts = split.process_group.compute_sum(counts)
        is_used = counts.any(1)
        stages, counts = (is_used.cumsum() - 1)[stages], counts[is_used] + 1
        self._stages = to_tensor(stages, device)
        self._shares = to_tensor(counts / counts.max(1, keepdims=True), device)

    def loss(self, batch: Batch, rows: list[Rows]) -> Tensor:
        positive, negatives = rows[0].scores()
        items = torch.cat([batch.positives[:, None], batch.negatives], 1)
        shares = self._shares[self._stages[batch.pairs, None], items]
        interest = elu(torch.cat([positive[:, None], negatives], 1)) + 1
        scores = interest * shares**self.settings.popularity_power
        return softplus(scores[:, 1:] - scores[:, :1]).mean(1)

    def prior(self) -> Tensor:
        """Adds the log of the popularity forecast to the bias. The paper multiplies instead."""
        previous, last = self._shares[-2:][0], self._shares[-1]
        forecast = (last + DRIFT * (last - previous)).clamp(min=last.min())
        return super().prior() + self.settings.popularity_power * forecast.log()
