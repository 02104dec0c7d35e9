"""Fits the model that ranks cold-start items from the catalogue."""

import dataclasses
import math

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.catalogue import Catalogue
from dclmdb_ext.data.catalogue_changes import CatalogueChange
from dclmdb_ext.inference.model import Model
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.pipeline.cold_start_calibration import Calibration, calibrate_signals
from dclmdb_ext.pipeline.cold_start_updates import patch_content
from dclmdb_ext.pipeline.content_features import ContentEncoder
from dclmdb_ext.retrieval.content import ColdStartItemModel

_WARM_POPULARITY = 10  # the user count at which a cold-start item becomes warm
_PENALTY_PER_DISLIKE = 0.25  # subtracted from a cold item's log odds


def attach_catalogue(
    model: Model,
    catalogue: Catalogue | None,
    runtime: RuntimeSettings,
    keep_weights: bool = False,
    change: CatalogueChange | None = None,
) -> Model:
    """Return `model` with `catalogue` and a cold-start model for items without interactions.

    Args:
        model: The model. Its cold-start items stay partly cold until they have enough positives.
        catalogue: Item attributes, in any order.
        runtime: Used to score items for the calibration.
        keep_weights: Reuse the signal weights of the model's cold-start model, if it has one.
        change: The difference from the model's catalogue. If it is given, `catalogue` is aligned
            already, and only the changed items are encoded.
    """
    if not (catalogue and catalogue.has_content):
        return model
    catalogue = catalogue if change else catalogue.align_to(model.item_ids)
    item_count, previous = model.shape[1], model.cold_start
    popularity = np.pad(model.scorer.popularity, (0, len(catalogue.ids) - item_count))
    is_cold = np.ones(len(popularity), bool)
    is_cold[:item_count] = False
    unused = np.flatnonzero(popularity[:item_count] == 0)
    contents = [column.codes[unused] for column in catalogue.columns.values()]
    contents += [] if catalogue.vectors is None else [catalogue.vectors[unused].any(1)]
    is_cold[unused] = np.any(contents, 0)
    if previous:
        if change:
            previous_items = change.map_rows(previous.items, len(is_cold))
        else:
            previous_items = catalogue.find_items(model.catalogue_ids[previous.items])
        is_cold[previous_items[popularity[previous_items] < _WARM_POPULARITY]] = True
    learnt_items = np.flatnonzero((popularity > 0) & ~is_cold)
    if not (is_cold.any() and len(learnt_items)):
        return dataclasses.replace(model, catalogue=catalogue, cold_start=None)

    calibration = previous and Calibration(previous.weights, previous.intercept, previous.imputer)
    if previous and change and (patched := patch_content(previous, catalogue, change, is_cold)):
        (cold_items, content, profiles), text_model = patched, previous.text_model
    else:
        if keep_weights and previous:
            names = previous.profiles.terms.names if previous.profiles else ()
            encoder = ContentEncoder(catalogue, model.scorer, names)
        else:
            encoder = ContentEncoder(catalogue, model.scorer)
            calibration = calibrate_signals(model, encoder, learnt_items, SearchBackend(runtime))
        cold_items = np.flatnonzero(is_cold).astype(np.int32)
        content, profiles, text_model = encoder.compute_content(learnt_items, cold_items)
    assert calibration
    cold_start = ColdStartItemModel(
        items=cold_items,
        content=content,
        profiles=profiles,
        text_model=None if profiles.terms.vocabularies is None else text_model,
        **calibration._asdict(),
        typical_popularity=math.expm1(np.log1p(popularity[learnt_items]).mean()),
        # Scores are log odds. This penalty keeps the cold items' total odds below one fifth of the
        # warm items' total odds.
        crowding_penalty=max(math.log(5 * len(cold_items) / len(learnt_items)), 0),
        # Squared, because the trained score of an item with one or two users is mostly noise.
        learnt_shares=np.square(popularity[cold_items] / np.float32(_WARM_POPULARITY)),
        dislike_penalties=np.float32(_PENALTY_PER_DISLIKE)
        * _count_dislikes(model, is_cold)[cold_items],
    )
    return dataclasses.replace(model, catalogue=catalogue, cold_start=cold_start)


def _count_dislikes(model: Model, is_cold: np.ndarray) -> np.ndarray:
    """Count each cold item's dislikes: the users who have it as an exclusion but not a positive."""
    if model.history.excluded_items.items is model.history.positives.items:
        return np.zeros(len(is_cold), np.float32)
    positives, excluded = (matrix.select(is_cold[matrix.items]) for matrix in model.history)
    return (
        excluded.select(~positives.contains(excluded))
        .count_per_item(len(is_cold))
        .astype(np.float32)
    )
