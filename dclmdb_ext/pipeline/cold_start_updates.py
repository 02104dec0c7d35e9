"""Applies a small change to a cold-start model, without fitting its text model again."""

import dataclasses
from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.catalogue import Catalogue
from dclmdb_ext.data.catalogue_changes import CatalogueChange, find_catalogue_change
from dclmdb_ext.data.tfidf import encode_tfidf_vectors
from dclmdb_ext.data.vocabulary import MAX_REENCODED_ITEMS
from dclmdb_ext.inference.model import Model
from dclmdb_ext.model.components import get_fields
from dclmdb_ext.pipeline.content_features import predict_text_features
from dclmdb_ext.retrieval.content import ColdStartItemModel, ContentFeatures, ContentProfiles
from dclmdb_ext.runtime.row_buffers import replace_rows

# Content features are refitted once the count of new rows and edited items reaches min(items /
# `_ITEMS_PER_CHANGE`, log rows / `_LOG_ROWS_PER_CHANGE`), so the amortised cost of a change does
# not depend on the catalogue's size.
_ITEMS_PER_CHANGE, _LOG_ROWS_PER_CHANGE = 16, 4


class ContentPlan(NamedTuple):
    """Whether an update patches or refits the features that depend on the whole catalogue."""

    change: CatalogueChange | None = None  # None if the features are refitted
    pending_change_count: int = 0  # the rows and edited items since the last refit

    def find_edited_items(self, previous_count: int, item_count: int) -> np.ndarray | None:
        """Return the indices of the scorer's edited and new items, or None for a refit."""
        if self.change is None:
            return None
        rows = self.change.rows
        return np.union1d(rows[rows < item_count], np.arange(previous_count, item_count))


class PatchedContent(NamedTuple):
    items: np.ndarray
    content: ContentFeatures
    profiles: ContentProfiles


def plan_content_update(model: Model, catalogue: Catalogue | None, row_count: int) -> ContentPlan:
    """Choose to patch or refit content features, given `row_count` new rows and `catalogue`."""
    if catalogue is None or model.catalogue is None or model.event_log is None:
        return ContentPlan()
    if (size := len(catalogue.ids)) <= MAX_REENCODED_ITEMS:
        return ContentPlan()
    limit = min(size // _ITEMS_PER_CHANGE, len(model.event_log.items) // _LOG_ROWS_PER_CHANGE)
    count = row_count + (model.update_state.pending_change_count if model.update_state else 0)
    if count >= limit or not (change := find_catalogue_change(model.catalogue, catalogue, limit)):
        return ContentPlan()
    count += int(change.is_edited.sum())
    return ContentPlan(change, count) if count < limit else ContentPlan()


def patch_content(
    previous: ColdStartItemModel, catalogue: Catalogue, change: CatalogueChange, is_cold: np.ndarray
) -> PatchedContent | None:
    """Return the content features of the `is_cold` items, or None if they must be refitted.

    Items keep their rows, so only edited and new items are encoded. A removed item's row is reused
    for a new item, or for the last item.
    """
    text_model, profiles = previous.text_model, previous.profiles
    if text_model is None or profiles is None:
        return None
    items = change.map_rows(previous.items, len(is_cold))
    is_new, is_edited = is_cold.copy(), np.zeros(len(is_cold), bool)
    is_new[items], is_edited[change.rows] = False, change.is_edited
    is_kept, new_items = is_cold[items], np.flatnonzero(is_new).astype(np.int32)
    count = np.count_nonzero(is_kept) + len(new_items)
    free_rows = np.append(np.flatnonzero(~is_kept[:count]), np.arange(len(items), count))
    moved_rows = count + np.flatnonzero(is_kept[count:])
    items = replace_rows(items, free_rows, np.append(items[moved_rows], new_items), count)
    targets, encoded_rows = (
        free_rows[: len(moved_rows)],
        np.flatnonzero((is_new | is_edited)[items]),
    )
    if len(encoded_rows) and profiles.vectors is not None:
        return None  # the projection of the item vectors is not stored

    def patch_features(content: ContentFeatures) -> ContentFeatures:
        rows = np.union1d(targets, encoded_rows)
        sources = rows.clip(max=len(previous.items) - 1)
        sources[rows.searchsorted(targets)] = moved_rows
        values = get_fields(content.take_rows(sources))
        if len(encoded_rows):
            vectors = encode_tfidf_vectors(catalogue, items[encoded_rows], text_model.vocabularies)
            for name, array in get_fields(predict_text_features(text_model, vectors)).items():
                values[name][rows.searchsorted(encoded_rows)] = array
        if not len(rows) and count == len(previous.items):
            return content
        arrays = get_fields(content).items()
        return ContentFeatures(**{x: replace_rows(y, rows, values[x], count) for x, y in arrays})

    if len(change.rows):
        encoded, size = profiles.terms.encode_items(catalogue, change.rows), len(is_cold)
        base_rates = encoded.sum_term_values(text_model.term_rates)
        if (vectors := profiles.vectors) is not None:
            moved = vectors[change.sources] * (change.sources[:, None] >= 0)
            vectors = replace_rows(vectors, change.rows, moved, size)
        profiles = dataclasses.replace(
            profiles,
            terms=profiles.terms.replace_items(change.rows, encoded, size),
            base_rates=replace_rows(profiles.base_rates, change.rows, base_rates, size),
            vectors=vectors,
        )
    if profiles.vector_content:
        vector_content = patch_features(profiles.vector_content)
        profiles = dataclasses.replace(profiles, vector_content=vector_content)
    return PatchedContent(items, patch_features(previous.content), profiles)
