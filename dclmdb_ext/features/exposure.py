"""Ranking features from impression logs: exposure counts and click-through rates."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Self

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.impressions import find_shown_pairs
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.features.item_attributes import get_attribute_group
from dclmdb_ext.features.item_terms import ItemTerms
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.model.components import Feature, FeatureSet, UserRemoval
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.validation import check_csr, check_floats

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta

EXPOSURE_GROUP = "exposure"
_SMOOTHING = 20  # pseudo-impressions at the mean click rate, which smooth every rate
_AFFINITY_SMOOTHING = np.float32(3)  # smooths one user's click rate on an attribute
_ITEM_FEATURES = "log_impressions", "click_rate", "adjusted_click_rate", "random_click_rate"
_USER_FEATURES = "user_log_impressions", "user_click_rate"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ExposureFeatures(FeatureSet):
    """Click-through-rate features of items, users and attributes.

    Rates count distinct (user, item) pairs. Adjusted rates subtract each user's own click rate.

    Attributes:
        terms: The attributes to aggregate over, if any.
        item_table: [items, n], `_ITEM_FEATURES` and then two rates for each attribute.
        user_table: [users + 1, n], `_USER_FEATURES`. The last row is for an unknown user.
        shown: Each user's shown items, weighted by the click label minus the user's click rate.
        base_rates: [items, attributes], the mean cosine with an item that any user was shown.
    """

    terms: ItemTerms | None
    item_table: np.ndarray
    user_table: np.ndarray
    shown: InteractionMatrix
    base_rates: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: Dataset, terms: ItemTerms | None) -> Self:
        """Count the organic and the randomised impressions of `dataset`."""
        item_count = dataset.shape[1]
        shown, random = (find_shown_pairs(dataset, is_random) for is_random in (False, True))
        user_rates, residuals = _subtract_user_rates(shown)
        counts, random_counts = shown.count_per_item(item_count), random.count_per_item(item_count)
        clicks = np.bincount(shown.items, shown.weights, item_count)
        excess = np.bincount(shown.items, residuals, item_count)
        random_excess = np.bincount(random.items, _subtract_user_rates(random)[1], item_count)
        columns = [
            np.log1p(counts),
            np.log((clicks + _SMOOTHING * user_rates[-1]) / (counts + _SMOOTHING)),
            excess / (counts + _SMOOTHING),
            random_excess / (random_counts + _SMOOTHING),
        ]
        base_rates = np.zeros((item_count, 0), np.float32)
        if terms:
            columns.append(terms.average_over_similar_items(excess, counts, _SMOOTHING))
            columns.append(
                terms.average_over_similar_items(random_excess, random_counts, _SMOOTHING)
            )
            base_rates = terms.sum_over_items(counts / max(counts.sum(), 1))
        lengths = np.append(shown.count_per_user(), 0)
        return cls(
            terms=terms,
            item_table=np.column_stack(columns).astype(np.float32),
            user_table=np.column_stack([np.log1p(lengths), np.log(user_rates)]).astype(np.float32),
            shown=shown._replace(weights=residuals).pad_users(dataset.shape[0] + 1),
            base_rates=base_rates,
        )

    @functools.cached_property
    def features(self) -> tuple[Feature, ...]:
        def declare_attribute_features(*kinds: str) -> list[Feature]:
            names = self.terms.names if self.terms else ()
            return [Feature(f"{k}:{x}", get_attribute_group(x)) for k in kinds for x in names]

        return (
            *(Feature(name, EXPOSURE_GROUP) for name in _ITEM_FEATURES),
            *declare_attribute_features("click_rate", "random_click_rate"),
            *(Feature(name, EXPOSURE_GROUP) for name in (*_USER_FEATURES, "was_ignored")),
            *declare_attribute_features("exposure_affinity", "user_click_rate"),
        )

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        users, backend = queries.user_indices, queries.backend
        users = np.full(len(queries), len(self.user_table) - 1) if users is None else users
        shown = self.shown.take_users(users)
        assert shown.weights is not None
        entries = get_kernels(backend).find_entries(shown, candidates, backend.threads)
        blocks = [
            self.item_table.take(candidates, 0),
            self.user_table[users, None].repeat(candidates.shape[1], 1),
            np.append(shown.weights < 0, False)[entries, None],
        ]
        if self.terms:
            weights = np.ones_like(shown.weights), shown.weights
            sums = self.terms.sum_shared_terms(shown, weights, candidates, backend)
            lengths = shown.count_per_user().astype(np.float32)[:, None, None]
            expected = self.base_rates.take(candidates, 0) * lengths
            blocks.append(np.log((sums[..., 0] + 1) / (expected + 1)))
            blocks.append(sums[..., 1] / (sums[..., 0] + _AFFINITY_SMOOTHING))
        return np.concatenate(blocks, -1, dtype=np.float32)

    def apply_update(self, delta: "InteractionDelta") -> Self:
        return self.from_dataset(delta.dataset, self.terms and delta.apply(self.terms))

    def remove_users(self, removal: UserRemoval) -> Self:
        assert removal.dataset
        return self.from_dataset(removal.dataset, self.terms and removal.apply(self.terms))

    def validate(self, user_count: int, item_count: int) -> None:
        attribute_count = len(self.terms.names) if self.terms else 0
        width = len(_ITEM_FEATURES) + 2 * attribute_count
        check_floats("exposure.item_table", self.item_table, item_count, width)
        check_floats("exposure.user_table", self.user_table, user_count + 1, len(_USER_FEATURES))
        check_floats("exposure.base_rates", self.base_rates, item_count, attribute_count)
        check_csr("exposure.shown", self.shown, user_count + 1, item_count)
        check_floats("exposure.shown.weights", self.shown.weights, len(self.shown.items))


def _subtract_user_rates(shown: InteractionMatrix) -> tuple[np.ndarray, np.ndarray]:
    """Return the per-user click rates and each impression's residual from its user's rate.

    The mean click rate is appended to the per-user rates.
    """
    rows, clicks = shown.get_row_indices(), shown.weights
    assert clicks is not None
    mean = (clicks.sum() + 0.5) / (len(clicks) + 1)
    counts = np.append(shown.count_per_user(), 0)
    rates = (np.bincount(rows, clicks, len(counts)) + 5 * mean) / (counts + 5)
    return rates, (clicks - rates[rows]).astype(np.float32)
