"""Updates a model's attributes and the components that depend on them."""

import dataclasses

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.catalogue import Catalogue, Column
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.deleted_users import DeletedUsers, drop_deleted_attributes
from dclmdb_ext.features.exposure import ExposureFeatures
from dclmdb_ext.features.item_attributes import AttributeFeatures, VectorFeatures
from dclmdb_ext.features.item_terms import ItemTerms
from dclmdb_ext.features.segments import SegmentFeatures
from dclmdb_ext.inference.model import Model, validate_scorer
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.model.components import CUSTOM_COMPONENTS, iterate_components
from dclmdb_ext.model.delta import InteractionDelta
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.ranking.two_stage import TwoStageScorer
from dclmdb_ext.runtime.errors import warn

ITEM_COMPONENTS = ItemTerms, AttributeFeatures, VectorFeatures, ExposureFeatures
USER_COMPONENTS = (SegmentFeatures,)


def clear_unused_attributes(attributes: Catalogue, scorer: BaseScorer) -> Catalogue:
    """Clear the user attributes that no component reads, so that the model does not store them."""
    if any(type(x) in CUSTOM_COMPONENTS.values() for x in iterate_components(scorer)):
        return attributes
    empty = Column(np.array([""], object), np.zeros(len(attributes.ids), np.int32))
    columns = {
        name: column if name in scorer.context_names else empty
        for name, column in attributes.columns.items()
    }
    return Catalogue(attributes.ids, columns)


def select_user_attributes(dataset: Dataset, scorer: BaseScorer, method: str) -> Catalogue | None:
    """Return the user attributes for a new model. Warns if `method` does not use them."""
    given = ["`users`"] * bool(dataset.user_attributes)
    given += ["`context_columns`"] * bool(dataset.preprocessing.context_columns)
    if given and not isinstance(scorer, TwoStageScorer):
        warn(f"{method} learns nothing from {' and '.join(given)}; blend does")
    return dataset.user_attributes and clear_unused_attributes(dataset.user_attributes, scorer)


def refresh_components(
    model: Model,
    kinds: tuple[type, ...],
    runtime: RuntimeSettings,
    edited_items: np.ndarray | None = None,
) -> BaseScorer:
    """Return the scorer with the components of types `kinds` rebuilt from the model's tables.

    With `edited_items`, only those items are encoded again.
    """
    components, dataset = list(iterate_components(model.scorer)), model.to_dataset()
    if dataset is None or not any(isinstance(x, kinds) for x in components):
        return model.scorer
    delta = InteractionDelta(
        dataset=dataset,
        previous_history=model.history,
        changed_users=np.zeros(0, np.int64),
        backend=SearchBackend(runtime),
        edited_items=edited_items,
    )
    delta.keep_components(x for x in components if not isinstance(x, (*kinds, TwoStageScorer)))
    validate_scorer(scorer := delta.apply(model.scorer), *model.shape)
    return scorer


def erase_attributes(model: Model, deleted_users: DeletedUsers) -> Model:
    """Return `model` without the attributes of `deleted_users` or unreferenced context values."""
    if attributes := model.user_attributes:
        attributes = drop_deleted_attributes(attributes, deleted_users)
    preprocessing, log = model.preprocessing, model.event_log
    if preprocessing and log and log.contexts is not None:
        is_used = np.bincount(log.contexts, minlength=len(preprocessing.contexts)) > 0
        empty, pairs = preprocessing.contexts[0], zip(preprocessing.contexts, is_used, strict=True)
        contexts = tuple(cells if used else empty for cells, used in pairs)
        preprocessing = dataclasses.replace(preprocessing, contexts=contexts)
    return dataclasses.replace(model, user_attributes=attributes, preprocessing=preprocessing)
