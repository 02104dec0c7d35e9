"""Estimates the ranker's inputs for cold-start items, which have no interactions."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.validation import check_floats, check_indices

# The maximum log odds that the ranker can add to a content score. This bound lets a request skip
# feature computation when no cold-start item can reach its top k.
MAX_RANKER_GAIN = np.float32(1)

FeatureFunction = Callable[[QueryBatch, np.ndarray], np.ndarray]


class ImputationInputs(NamedTuple):
    references: np.ndarray  # [queries, reference items, features]
    typical: np.ndarray  # [queries, 1, features]: the median over the reference items
    # [queries, n, features]: the nearest warm item's features minus `typical`.
    deviations: np.ndarray


def compute_imputation_inputs(
    compute_features: FeatureFunction,
    queries: QueryBatch,
    reference_items: np.ndarray,
    nearest_items: np.ndarray,
) -> ImputationInputs:
    """Compute the features of the reference items, and of [queries, n] `nearest_items`."""
    count = len(reference_items)
    items = np.hstack([np.broadcast_to(reference_items, (len(queries), count)), nearest_items])
    features = compute_features(queries, items)
    references = np.ascontiguousarray(features[:, :count])
    typical = np.sort(references, 1)[:, count // 2, None]
    return ImputationInputs(references, typical, features[:, count:] - typical)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FeatureImputer:
    """A linear regression of each feature on the content score and on warm items' features.

    Attributes:
        reference_items: Popular items, whose features are the baseline for a query.
        typical_weights: [features, features], maps the baseline features to each estimate.
        intercepts: [features].
        content_slopes: [features], the coefficients of the item's content score.
        neighbour_slopes: [features], the coefficients of the same feature of the most similar warm
            item.
    """

    reference_items: np.ndarray
    typical_weights: np.ndarray
    intercepts: np.ndarray
    content_slopes: np.ndarray
    neighbour_slopes: np.ndarray

    def impute_features(self, inputs: ImputationInputs, content_scores: np.ndarray) -> np.ndarray:
        """Return [queries, n, features] estimates for items with [queries, n] `content_scores`."""
        features = content_scores[..., None] * self.content_slopes
        features += inputs.typical @ self.typical_weights + self.intercepts
        if inputs.deviations.shape[1]:
            features += inputs.deviations * self.neighbour_slopes
        return features

    def validate(self, feature_count: int, item_count: int) -> None:
        """Raise ValueError if an array is invalid for `feature_count` and `item_count`."""
        check_indices("imputer.reference_items", self.reference_items, item_count)
        check_floats("imputer.typical_weights", self.typical_weights, feature_count, feature_count)
        for name in ("intercepts", "content_slopes", "neighbour_slopes"):
            check_floats(f"imputer.{name}", getattr(self, name), feature_count)
