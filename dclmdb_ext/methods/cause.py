"""CausE (Bonner and Vasile, 2018): control and treatment item tables with a discrepancy penalty."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.methods import Batch, Method, Rows, View, register, setting
from dclmdb_ext.runtime.errors import InputError


@register
class CausE(Method["CausE.Settings"]):
    """Ranks with the control table, which is trained on the non-intervened data."""

    name = "cause"
    default_factors = {"l2": 0.05, "epochs": 0.3}
    search_choices = {"tie": (0.01, 10.0, 100.0)}

    class Settings(Method.Settings):
        tie: float = setting(0.01, "the weight of CausE's discrepancy penalty", least=0)

    def __init__(self, settings: Settings, split: Dataset, device: torch.device) -> None:
        super().__init__(settings, split, device)
        if split.intervened is None:
            raise InputError(
                "the method 'cause' requires intervened training data; use `split='intervened'` "
                "with `intervened_share` above 0"
            )
        sources = split.train.astype(np.int8) + split.intervened  # 1 is normal, 2 is intervened
        self._is_intervened = torch.as_tensor(sources.data == 2, device=device)
        self._views = [
            View("users", "control", split.train != split.intervened),
            View("users", "treatment", split.intervened),
        ]

    def views(self) -> list[View]:
        return self._views

    def loss(self, batch: Batch, rows: list[Rows]) -> Tensor:
        control, treatment = rows
        intervened = self._is_intervened[batch.pairs]
        logistic = [softplus(-p) + softplus(n).mean(1) for p, n in (view.scores() for view in rows)]
        # An item occurs `popularity` times per epoch, so these weights yield a mean over items.
        distances = (control.positive - treatment.positive).square().mean(1)
        weights = self.popularity.mean() / self.popularity[batch.positives]
        return logistic[1].where(intervened, logistic[0]) + self.settings.tie * weights * distances
