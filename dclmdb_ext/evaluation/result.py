"""The metrics of one set of lists on one held-out split part."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from dclmdb_ext.evaluation.metrics import ACCURACY_METRICS, Metrics


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    per_user: dict[str, np.ndarray]  # by metric, each of shape [evaluated users]
    aggregates: Metrics  # aggregate metrics, such as coverage
    is_known: np.ndarray  # whether each evaluated user has a training positive
    # The size of the user population that the evaluated users represent, including users with no
    # held-out item.
    population_size: float = 0

    @classmethod
    def create_empty(cls, cutoffs: Sequence[int]) -> Self:
        """Returns a result with no users, in which every metric at `cutoffs` is None."""
        names = (f"{name}@{k}" for k in cutoffs for name in (*ACCURACY_METRICS, "iou"))
        return cls(dict.fromkeys(names, np.empty(0)), {}, np.empty(0, bool))

    def compute_summary(self, average: str = "held-out") -> Metrics:
        """Averages the per-user metrics.

        Args:
            average: "held-out" averages over the evaluated users. "all" also counts users with no
                held-out item as 0, except in IOU and in the means of known and new users.

        Returns:
            The means and the aggregate metrics. A mean over no users is None.
        """
        means: Metrics = {}
        groups = {"known": self.is_known, "new": ~self.is_known}
        for name, values in self.per_user.items():
            includes_all_users = average == "all" and not name.startswith("iou")
            user_count = self.population_size if includes_all_users else len(values)
            means[name] = float(values.sum()) / user_count if len(values) else None
            if name.startswith(("recall", "hr", "ndcg")):
                for group, mask in groups.items():
                    means[f"{group}_{name}"] = float(values[mask].mean()) if mask.any() else None
        return means | self.aggregates
