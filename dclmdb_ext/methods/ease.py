"""EASE (Steck, 2019): ridge regression of each item on all the others, in closed form."""

import functools
from typing import Any

from torch import Tensor

from dclmdb_ext.methods import Job, register, setting
from dclmdb_ext.methods.families.grid_search import GridSearchMethod
from dclmdb_ext.retrieval.item_item import ItemItemScorer, RegressionWeights


@register
class EASE(GridSearchMethod["EASE.Settings"]):
    name = "ease"

    class Settings(GridSearchMethod.Settings):
        l2: float = setting(None, "the ridge penalty (default: chosen on validation)", least=1e-3)

    def get_search_grid(self) -> dict[str, list[Any]]:
        return {"l2": [10.0, 30.0, 100.0, 300.0, 1000.0, 3000.0, 10000.0]}

    @functools.cached_property
    def _gram(self) -> Tensor:
        positives, item_count = self.split.history.positives, self.split.shape[1]
        return RegressionWeights.compute_gram(positives, item_count).to(self.device)

    def fit_scorer(self, settings: Settings, job: Job) -> ItemItemScorer:
        weights = RegressionWeights.from_gram(self._gram, settings.l2)
        return ItemItemScorer(similarities=weights, popularity=self.split.popularity)
