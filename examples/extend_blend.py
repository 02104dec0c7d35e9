"""Extends `blend` with a retriever and a feature for the brands in a user's history."""

import dataclasses

import numpy as np

from dclmdb_ext.methods.blend import Blend
from dclmdb_ext.model.components import Feature, FeatureSet, Retriever


@dataclasses.dataclass(frozen=True)
class BrandAffinity(Retriever, FeatureSet):
    brands: np.ndarray  # [items]: a code for each item's brand
    features = (Feature("brand_affinity", group="brand"),)

    @classmethod
    def fit(cls, dataset):
        return cls(dataset.catalogue.columns["brand"].codes[: dataset.shape[1]])

    def count_brands(self, queries):
        """Return [queries, brands] counts of the items in each history."""
        positives, counts = queries.positives, np.zeros((len(queries), self.brands.max() + 1))
        np.add.at(counts, (positives.get_row_indices(), self.brands[positives.items]), 1)
        return counts

    def retrieve_candidates(self, queries, k):
        return np.argsort(-self.count_brands(queries)[:, self.brands], kind="stable")

    def compute_features(self, queries, candidates):
        counts = np.take_along_axis(self.count_brands(queries), self.brands[candidates], 1)
        return np.log1p(counts)[..., None]


class BrandBlend(Blend):
    extra_components = (BrandAffinity,)
