"""Features of a user that are the same for every candidate."""

import dataclasses

import numpy as np

from dclmdb_ext.features.history_weights import get_history_weights
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.model.components import Feature, FeatureSet
from dclmdb_ext.model.queries import QueryBatch


@dataclasses.dataclass(frozen=True, eq=False)
class ActivityFeatures(FeatureSet):
    """The history's length, its mean popularity, and the time since its latest event."""

    statistics: ItemStatistics

    @property
    def features(self) -> tuple[Feature, ...]:
        names = ["history_length", "conformity"]
        names += ["idle_time"] * (self.statistics.half_lives is not None)
        return tuple(Feature(name, "activity") for name in names)

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        positives, weights = queries.positives, get_history_weights(queries, self.statistics)
        lengths, log_popularity = positives.count_per_user(), self.statistics.log_popularity
        popularity_sums = np.bincount(weights.rows, log_popularity[positives.items], len(lengths))
        columns = [np.log1p(queries.count_positives()), popularity_sums / np.maximum(lengths, 1)]
        if (half_lives := self.statistics.half_lives) is not None:
            columns.append(np.log1p(weights.idle_times / half_lives[0]))
        return np.array(columns, np.float32).T[:, None]
