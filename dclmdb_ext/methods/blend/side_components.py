"""Adds attribute, context and exposure features to `blend`, if they improve validation results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.impressions import has_impressions
from dclmdb_ext.data.segments import SegmentColumn, list_given_columns
from dclmdb_ext.features.exposure import EXPOSURE_GROUP, ExposureFeatures
from dclmdb_ext.features.item_attributes import (
    VECTOR_GROUP,
    AttributeFeatures,
    VectorFeatures,
    get_attribute_group,
)
from dclmdb_ext.features.item_terms import ItemTerms
from dclmdb_ext.features.segments import SegmentFeatures
from dclmdb_ext.methods.blend.feature_selection import build_quadratic_model, select_groups
from dclmdb_ext.methods.blend.ranker_training import create_initial_ranker
from dclmdb_ext.methods.blend.ranking_data import RankingDataset
from dclmdb_ext.model.components import Component, Feature, FeatureSet, Retriever
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ranking.ranker import Ranker
from dclmdb_ext.ranking.two_stage import TwoStageScorer, collect_features

_SIDE_TYPES = AttributeFeatures, VectorFeatures, ExposureFeatures, SegmentFeatures
_MAX_SELECTION_QUERIES = 8192

RankerTrainer = Callable[[Sequence[RankingDataset], Sequence[Feature]], Ranker]


class SideConfig(NamedTuple):
    """The side information that a scorer uses."""

    # Item attribute columns; None selects all usable columns.
    attribute_names: tuple[str, ...] | None = ()
    has_vectors: bool = False
    has_exposure: bool = False
    segment_columns: tuple[SegmentColumn, ...] = ()

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, segment_columns: Sequence[SegmentColumn]
    ) -> "SideConfig":
        """Return a config that enables all item attributes and impressions of `dataset`."""
        catalogue = dataset.catalogue if dataset.has_item_attributes else None
        return cls(
            None if catalogue else (),
            catalogue is not None and catalogue.vectors is not None,
            dataset.process_group.size == 1 and has_impressions(dataset),
            tuple(segment_columns),
        )


def attach_side_components(
    scorer: TwoStageScorer, dataset: Dataset, config: SideConfig
) -> TwoStageScorer:
    """Return `scorer` with its side components replaced, and with an untrained ranker."""
    components: list[Component] = []
    terms, statistics = None, scorer.statistics
    if config.attribute_names != () and dataset.catalogue:
        terms = ItemTerms.from_catalogue(
            dataset.catalogue, dataset.shape[1], config.attribute_names
        )
        terms = terms if terms.names else None
    if terms:
        components.append(AttributeFeatures.from_terms(terms, statistics))
    if config.has_vectors:
        components.append(VectorFeatures.from_dataset(dataset))
    if config.has_exposure:
        components.append(ExposureFeatures.from_dataset(dataset, terms))
    components += [
        SegmentFeatures.from_dataset(dataset, statistics, x) for x in config.segment_columns
    ]
    feature_sets = _replace_components(scorer.feature_sets, components, FeatureSet)
    return dataclasses.replace(
        scorer,
        retrievers=_replace_components(scorer.retrievers, components, Retriever),
        feature_sets=feature_sets,
        ranker=create_initial_ranker(collect_features(feature_sets)),
    )


def _replace_components[T](
    current: tuple[T, ...], components: list[Component], kind: type[T]
) -> tuple[T, ...]:
    """Replace the side components in `current` with the `components` of type `kind`.

    They are inserted at the same index, so that a refit preserves the component order.
    """
    start = next((i for i, x in enumerate(current) if isinstance(x, _SIDE_TYPES)), len(current))
    later = (x for x in current[start:] if not isinstance(x, _SIDE_TYPES))
    return (*current[:start], *(x for x in components if isinstance(x, kind)), *later)


def select_side_config(
    config: SideConfig,
    datasets: Sequence[RankingDataset],
    features: Sequence[Feature],
    train_ranker: RankerTrainer,
    backend: SearchBackend,
) -> SideConfig:
    """Return `config` without the feature groups that do not significantly improve the ranker.

    Args:
        config: The side information that `features` includes.
        datasets: Held-out queries.
        features: The feature columns of `datasets`.
        train_ranker: Trains the baseline ranker that a feature group must improve on.
        backend: The kernels to score with.
    """
    names = config.attribute_names or ()
    optional = {VECTOR_GROUP, EXPOSURE_GROUP, *map(get_attribute_group, names)}
    groups = {
        group: [index for index, x in enumerate(features) if x.group == group]
        for group in dict.fromkeys(x.group for x in features if x.group in optional)
    }
    if not groups:
        return config
    selected: list[str] = []
    if query_count := sum(len(x.users) for x in datasets):
        rows = slice(None, None, query_count // _MAX_SELECTION_QUERIES + 1)
        data = RankingDataset.concatenate([x.take_queries(rows) for x in datasets])
        given = [index for index, x in enumerate(features) if x.group not in optional]
        reduced = data._replace(features=data.features.take(given, -1))
        ranker = train_ranker([reduced], [features[index] for index in given])
        scores = ranker.predict_scores(reduced.features, backend) + data.corrections
        model = build_quadratic_model(data.features, scores, data.labels, data.users, data.items)
        selected = select_groups(model, groups, given)
    names = tuple(name for name in names if get_attribute_group(name) in selected)
    return config._replace(
        attribute_names=names,
        has_vectors=VECTOR_GROUP in selected,
        has_exposure=config.has_exposure and bool(names or EXPOSURE_GROUP in selected),
    )


def select_columns(
    datasets: Sequence[RankingDataset], features: Sequence[Feature], kept: Sequence[Feature]
) -> list[RankingDataset]:
    """Return `datasets` with their feature columns reduced from `features` to `kept`."""
    columns = [features.index(feature) for feature in kept]
    return [data._replace(features=data.features.take(columns, -1)) for data in datasets]


def describe_side_config(dataset: Dataset, offered: SideConfig, used: SideConfig) -> list[str]:
    """Return a message that lists the selected and the rejected feature groups."""

    def list_groups(config: SideConfig) -> list[str]:
        return [
            *map(get_attribute_group, config.attribute_names or ()),
            *[VECTOR_GROUP] * config.has_vectors,
            *[EXPOSURE_GROUP] * config.has_exposure,
            *(column.group for column in config.segment_columns),
        ]

    groups = [*list_groups(offered), *(x.group for x in list_given_columns(dataset))]
    unused = [group for group in dict.fromkeys(groups) if group not in list_groups(used)]
    notes = [f"the ranker uses {', '.join(list_groups(used))}"] if list_groups(used) else []
    return notes + [f"validation shows no gain from {', '.join(unused)}"] * bool(unused)


def get_side_config(scorer: TwoStageScorer) -> SideConfig:
    """Return the side information that `scorer` uses."""
    by_type = {type(x): x for x in scorer.feature_sets}
    attributes = by_type.get(AttributeFeatures)
    return SideConfig(
        attributes.terms.names if isinstance(attributes, AttributeFeatures) else (),
        VectorFeatures in by_type,
        ExposureFeatures in by_type,
        tuple(x.column for x in scorer.feature_sets if isinstance(x, SegmentFeatures)),
    )
