"""Incremental updates, which apply new rows or a newer catalogue without retraining."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.batches import check_reading_settings, compute_batch_digest, read_batch
from dclmdb_ext.data.catalogue import TITLE, Catalogue
from dclmdb_ext.data.catalogue_reader import read_catalogue
from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.deleted_users import drop_deleted_attributes, drop_deleted_users
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import UserHistory, build_history
from dclmdb_ext.data.ids import append_ids
from dclmdb_ext.data.interactions import take_columns
from dclmdb_ext.data.io.databases import bind_query
from dclmdb_ext.data.io.delimited import EmptyTableError
from dclmdb_ext.data.item_vectors import add_text_vectors
from dclmdb_ext.data.log import Log
from dclmdb_ext.data.merging import (
    mark_completed_rows,
    mark_duplicate_rows,
    mark_replaced_ratings,
    mark_superseded_ratings,
    merge_logs,
)
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.splicing import splice_history, splice_rows
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.split_builder import build_sorted_rows
from dclmdb_ext.data.user_reader import read_user_attributes
from dclmdb_ext.data.vocabulary import MAX_REENCODED_ITEMS
from dclmdb_ext.features.repeats import RepeatFeatures
from dclmdb_ext.inference.model import Model, UpdateState, validate_scorer
from dclmdb_ext.inference.search_indexes import COLD_START
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.model.components import iterate_components
from dclmdb_ext.model.delta import InteractionDelta
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.persistence.model_file import get_deleted_users
from dclmdb_ext.pipeline.attributes import (
    ITEM_COMPONENTS,
    USER_COMPONENTS,
    clear_unused_attributes,
    refresh_components,
)
from dclmdb_ext.pipeline.cold_start import attach_catalogue
from dclmdb_ext.pipeline.cold_start_updates import ContentPlan, plan_content_update
from dclmdb_ext.pipeline.indexing import add_search_indexes
from dclmdb_ext.pipeline.rules import (
    RuleSource,
    check_rules,
    describe_rules,
    load_rules,
    replace_rules,
    retire_missing_items,
)
from dclmdb_ext.pipeline.shard_updates import select_shard_rows, update_scorer
from dclmdb_ext.retrieval.repeats import RepeatScorer
from dclmdb_ext.retrieval.text_model import TextModel
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import UNRESTRICTED, FilePermissions

REFIT_SHARE = 0.25  # the ratio of added rows to fitted rows at which a full fit is due


class UpdateResult(NamedTuple):
    model: Model
    notes: tuple[str, ...]
    permissions: FilePermissions = UNRESTRICTED

    def chain(self, later: "UpdateResult") -> "UpdateResult":
        """Return the later result's model, with the notes and file permissions of both results."""
        return UpdateResult(
            later.model, self.notes + later.notes, self.permissions.merge(later.permissions)
        )


def update_model(
    model: Model,
    runtime: RuntimeSettings,
    batches: Sequence[Any],
    overrides: Mapping[str, Any],
    items: Any = None,
    items_encoding: str | None = None,
    *,
    users: Any = None,
    users_encoding: str | None = None,
    items_complete: bool = False,
    rules: RuleSource | None = None,
) -> UpdateResult:
    """Apply `batches` sequentially (they may overlap), and then `users` and `items`.

    With `items_complete`, the items missing from `items` are retired. `rules` replace the standing
    rules.

    Raises:
        InputError: If a batch cannot be parsed with the fit's reading settings plus `overrides`,
            or the standing rules are invalid for the catalogue.
    """
    check_reading_settings(overrides)
    if items_complete and items is None:
        raise InputError("`items_complete` needs a catalogue in `items`")
    new_rules = None if rules is None else load_rules(rules)
    result = UpdateResult(model, ())
    for batch in batches:
        result = result.chain(_add_rows(result.model, batch, overrides, runtime))
    settings = (model.preprocessing.settings if model.preprocessing else {}) | dict(overrides)
    if users is not None:
        users = bind_query(users, settings.get("users_query"))
        result = result.chain(_merge_user_attributes(result.model, users, users_encoding, runtime))
    if items is not None:
        items = bind_query(items, settings.get("items_query"))
        result = result.chain(
            _merge_catalogue(result.model, items, items_encoding, runtime, items_complete)
        )
    if new_rules is not None:
        model = replace_rules(result.model, new_rules)
        return result.chain(UpdateResult(model, (describe_rules(model),)))
    if items is not None:
        check_rules(result.model.rules, result.model.catalogue)
    return result


def _add_rows(
    model: Model, data: Any, overrides: Mapping[str, Any], runtime: RuntimeSettings
) -> UpdateResult:
    if model.event_log is None or model.preprocessing is None:
        raise InputError(
            "`rows` requires the fit's reading settings, which model format 1 does not store; "
            "refit the model first"
        )
    try:
        log, preprocessing, permissions = read_batch(
            data, model.preprocessing, model.event_log, overrides
        )
    except EmptyTableError as error:
        return UpdateResult(model, (f"{error}, so nothing is added.",))
    state, full_log = get_update_state(model), log
    log = drop_deleted_users(log, model.user_ids, state.deleted_user_hashes, state.salt)
    log = select_shard_rows(log, model)
    if log.times is None:
        # Check both digests: a refit stores the digest without the deleted users' rows, and an
        # update stores it with them.
        digests = [
            _digest_log(x, preprocessing) for x in ([log] if log is full_log else [full_log, log])
        ]
        if not set(digests).isdisjoint(state.batch_digests):
            return UpdateResult(model, (f"The model already has these very rows of {log.origin}.",))
        state = dataclasses.replace(state, batch_digests=(*state.batch_digests, digests[0]))

    user_ids, users = append_ids(model.user_ids, log.user_ids)
    item_ids, items = append_ids(model.item_ids, log.item_ids)
    reindexed = dataclasses.replace(
        log, users=users[log.users], items=items[log.items], user_ids=user_ids, item_ids=item_ids
    )
    counts = collections.Counter(log.skipped)
    stored, batch = _deduplicate_rows(
        model.event_log,
        build_sorted_rows([reindexed], preprocessing),
        preprocessing,
        counts,
        bool(model.event_offsets),
    )
    counts["added"] = len(batch.items)
    outcomes = ", ".join(
        f"{count:,} {label}" for label, count in counts.items() if count or label == "added"
    )
    note = (
        f"Of {counts.total():,} rows: {outcomes}. Users new to the model: "
        f"{len(user_ids) - model.shape[0]:,}; items: {len(item_ids) - model.shape[1]:,}."
    )
    if len(batch.items):
        aligned = _align_catalogue(model, item_ids)
        catalogue = aligned.fill_missing_titles(log.item_ids, log.titles)
        if catalogue is not aligned:
            encoder_name = preprocessing.settings.get("text_encoder")
            catalogue = add_text_vectors(catalogue, encoder_name, model.catalogue)
        model = dataclasses.replace(model, update_state=state)
        model = update_with_rows(
            model, batch, user_ids, item_ids, runtime, stored, catalogue, preprocessing
        )
    return UpdateResult(model, (*log.notes, note), permissions)


def update_with_rows(
    model: Model,
    batch: EventLog,
    user_ids: np.ndarray,
    item_ids: np.ndarray,
    runtime: RuntimeSettings,
    stored: EventLog | None = None,
    catalogue: Catalogue | None = None,
    preprocessing: PreprocessingConfig | None = None,
) -> Model:
    """Return `model` updated with encoded rows.

    Args:
        model: A model with an event log.
        batch: The new rows, which arrive after all earlier rows.
        user_ids: The user ids that `batch` indexes. The model's user ids are a prefix.
        item_ids: The item ids that `batch` indexes. The model's item ids are a prefix.
        runtime: Used to update the scorer.
        stored: The earlier rows to keep. The default is all.
        catalogue: The new catalogue, aligned to `item_ids`. The default is the model's.
        preprocessing: The model's preprocessing, extended with the event types of `batch`.
    """
    assert model.event_log is not None and model.preprocessing is not None
    preprocessing, state = preprocessing or model.preprocessing, get_update_state(model)
    catalogue = catalogue or _align_catalogue(model, item_ids)
    event_log = merge_logs(stored or model.event_log, batch, len(item_ids), preprocessing)
    changed_users = np.flatnonzero(np.diff(batch.indptr))
    dataset = Dataset(
        event_log=event_log,
        preprocessing=preprocessing,
        history=update_history(model, event_log, changed_users, preprocessing),
        user_ids=user_ids,
        item_ids=item_ids,
        catalogue=catalogue if catalogue.has_content else None,
    )
    state = dataclasses.replace(
        state,
        added_row_count=state.added_row_count + int(batch.mark_positives(preprocessing).sum()),
        update_count=state.update_count + 1,
    )
    model = dataclasses.replace(model, update_state=state)
    return apply_new_rows(model, dataset, changed_users, len(batch.items), runtime)


def apply_new_rows(
    model: Model,
    dataset: Dataset,
    changed_users: np.ndarray,
    row_count: int,
    runtime: RuntimeSettings,
) -> Model:
    """Like `apply_dataset` for `row_count` added rows, and also attach the dataset's catalogue."""
    plan = plan_content_update(model, dataset.catalogue, row_count)
    edited_items = plan.find_edited_items(model.shape[1], dataset.shape[1])
    model = _record_pending_changes(
        apply_dataset(model, dataset, changed_users, runtime, edited_items), plan
    )
    return attach_catalogue(model, dataset.catalogue, runtime, True, plan.change)


def _record_pending_changes(model: Model, plan: ContentPlan) -> Model:
    if not (model.update_state or plan.pending_change_count):
        return model
    count, state = plan.pending_change_count, get_update_state(model)
    return dataclasses.replace(
        model, update_state=dataclasses.replace(state, pending_change_count=count)
    )


def _align_catalogue(model: Model, item_ids: np.ndarray) -> Catalogue:
    if model.catalogue is None or len(model.catalogue.ids) <= MAX_REENCODED_ITEMS:
        return (model.catalogue or Catalogue(item_ids, {})).align_to(item_ids)
    return model.catalogue.extend_alignment(item_ids, model.shape[1])


def update_history(
    model: Model, log: EventLog, changed_users: np.ndarray, preprocessing: PreprocessingConfig
) -> UserHistory:
    """Return the history of `log`, which differs from the model's only for `changed_users`."""
    if not _has_same_aggregation(model, preprocessing):
        return build_history(log, preprocessing)
    return splice_history(model.history, log, changed_users, preprocessing)


def _has_same_aggregation(model: Model, new: PreprocessingConfig) -> bool:
    """Return whether `new` aggregates events as the model does, so stored histories stay valid."""
    old = model.preprocessing or new
    return (old.is_weighted, old.excludes_views) == (new.is_weighted, new.excludes_views)


def learn_split_rows(
    model: Model, split: Split, mask: np.ndarray, runtime: RuntimeSettings
) -> Model:
    """Return `model` updated with the rows of `split` in `mask`, which it was not fitted on."""
    if not mask.any():
        return model
    rows = split.event_log.select(mask)
    order = np.argsort(rows.positions)

    def append_used_ids(known_ids: np.ndarray, ids: np.ndarray, indices: np.ndarray) -> Any:
        used, inverse = np.unique(indices[order], return_inverse=True)
        all_ids, new_indices = append_ids(known_ids, ids[used])
        return all_ids, new_indices[inverse]

    user_ids, users = append_used_ids(model.user_ids, split.user_ids, rows.get_row_indices())
    item_ids, items = append_used_ids(model.item_ids, split.item_ids, rows.items)
    events, amounts, times, contexts, propensities, orders = take_columns(
        [rows.events, rows.amounts, rows.times, rows.contexts, rows.propensities, rows.orders],
        order,
    )
    batch = EventLog.from_columns(
        users, (len(user_ids), len(item_ids)), split.preprocessing, items, events, amounts, times
    ).attach_columns(contexts=contexts, propensities=propensities, orders=orders)
    return update_with_rows(model, batch, user_ids, item_ids, runtime)


def _digest_log(log: Log, preprocessing: PreprocessingConfig) -> str:
    return compute_batch_digest(build_sorted_rows([log], preprocessing), log.user_ids, log.item_ids)


def _deduplicate_rows(
    stored: EventLog,
    batch: EventLog,
    preprocessing: PreprocessingConfig,
    counts: collections.Counter[str],
    has_live_events: bool,
) -> tuple[EventLog, EventLog]:
    """Drop superseded ratings and duplicate batch rows, recording the drops in `counts`."""
    if batch.times is None:
        return stored, batch
    has_ratings = preprocessing.feedback == "rating"
    is_replacement = np.zeros(len(batch.items), bool)
    if has_live_events:
        # An export's row replaces the same live event, which has no amount, context or order id.
        is_replaced, is_replacement = mark_completed_rows(stored, batch)
        stored = stored.select(~is_replaced) if is_replaced.any() else stored
    is_dropped = np.zeros(len(batch.items), bool)
    is_dropped[~is_replacement] = mark_duplicate_rows(stored, batch.select(~is_replacement))
    counts["that the model already has"] = int(is_dropped.sum())
    if has_ratings:
        is_superseded = mark_superseded_ratings(batch, preprocessing) & ~is_dropped
        counts["replaced by a later rating"], is_dropped = (
            int(is_superseded.sum()),
            is_dropped | is_superseded,
        )
    batch = batch.select(~is_dropped)
    if has_ratings and len(batch.items):
        stored = stored.select(~mark_replaced_ratings(stored, batch, preprocessing))
    return stored, batch


def _merge_catalogue(
    model: Model, items: Any, encoding: str | None, runtime: RuntimeSettings, is_complete: bool
) -> UpdateResult:
    id_column = model.preprocessing.settings["item_column"] if model.preprocessing else None
    table = read_catalogue(items, model.item_ids, encoding, id_column, model.catalogue)
    catalogue = (model.catalogue or Catalogue(model.item_ids, {})).merge(table.catalogue)
    if model.catalogue and (titles := model.catalogue.columns.get(TITLE)):
        rows = catalogue.find_items(table.catalogue.ids)
        rows = rows[rows < len(titles.codes)]
        # An empty cell keeps the previous title.
        catalogue = catalogue.fill_missing_titles(catalogue.ids[rows], titles.get_cells(rows))
    if encoder_name := model.preprocessing and model.preprocessing.settings.get("text_encoder"):
        catalogue = add_text_vectors(catalogue, encoder_name, model.catalogue)
    plan, text_model = plan_content_update(model, catalogue, 0), _get_text_model(model)
    scorer = refresh_components(
        dataclasses.replace(model, catalogue=catalogue),
        ITEM_COMPONENTS,
        runtime,
        plan.find_edited_items(model.shape[1], model.shape[1]),
    )
    model = _record_pending_changes(_replace_scorer(model, scorer), plan)
    if plan.change is None:  # avoids assigning every row to an index that is about to be replaced
        indexes = tuple(x for x in model.search_indexes if x.name != COLD_START)
        model = dataclasses.replace(model, search_indexes=indexes)
    model = attach_catalogue(model, catalogue, runtime, change=plan.change)
    if text_model is None or _get_text_model(model) is not text_model:
        # The cold-start model is calibrated again, so its index must be validated again.
        model = add_search_indexes(model, runtime, names=[COLD_START]).model
    result = UpdateResult(model, (table.note,), table.permissions)
    if not is_complete:
        return result
    model, note = retire_missing_items(result.model, table.catalogue.ids)
    return result.chain(UpdateResult(model, (note,)))


def _get_text_model(model: Model) -> TextModel | None:
    return model.cold_start.text_model if model.cold_start else None


def _merge_user_attributes(
    model: Model, users: Any, encoding: str | None, runtime: RuntimeSettings
) -> UpdateResult:
    if model.user_attributes is None or model.preprocessing is None:
        raise InputError(
            "the model was fitted without `users`; refit it with `users` before updating them"
        )
    id_column = model.preprocessing.settings["user_column"]
    table = read_user_attributes(users, model.user_ids, encoding, id_column, is_update=True)
    newer, notes = drop_deleted_attributes(table.catalogue, get_deleted_users(model)), [table.note]
    if dropped_count := len(table.catalogue.ids) - len(newer.ids):
        notes.append(f"Dropped the attributes of {dropped_count:,} deleted users.")
    merged = model.user_attributes.merge(newer)
    attributes = clear_unused_attributes(merged, model.scorer)
    if unused := [
        x
        for x in merged.columns
        if len(merged.columns[x].values) > len(attributes.columns[x].values)
    ]:
        notes.append(f"Left out {', '.join(map(repr, unused))}, which the fit did not select.")
    model = dataclasses.replace(model, user_attributes=attributes)
    model = _replace_scorer(model, refresh_components(model, USER_COMPONENTS, runtime))
    return UpdateResult(model, tuple(notes), table.permissions)


def _replace_scorer(model: Model, scorer: BaseScorer) -> Model:
    if scorer is model.scorer:
        return model
    return dataclasses.replace(
        drop_test_split(model), scorer=scorer, update_state=get_update_state(model)
    )


def describe_due_refit(model: Model) -> str | None:
    """Return a message if the rows added by updates call for a full refit (see `REFIT_SHARE`)."""
    if (
        not (state := model.update_state)
        or state.added_row_count < REFIT_SHARE * state.fitted_row_count
    ):
        return None
    return (
        f"A full fit is due: updates have added {state.added_row_count:,} positive rows to the "
        f"{state.fitted_row_count:,} that were learnt."
    )


def get_update_state(model: Model) -> UpdateState:
    """Return the model's update state, or the initial one."""
    if model.update_state:
        return model.update_state
    if (log := model.event_log) is None or model.preprocessing is None:
        return UpdateState(fitted_row_count=len(model.history.positives.items))
    digests = (
        ()
        if log.times is not None
        else (compute_batch_digest(log, model.user_ids, model.item_ids),)
    )
    return UpdateState(
        fitted_row_count=int(log.mark_positives(model.preprocessing).sum()), batch_digests=digests
    )


def apply_dataset(
    model: Model,
    dataset: Dataset,
    changed_users: np.ndarray,
    runtime: RuntimeSettings,
    edited_items: np.ndarray | None = None,
) -> Model:
    """Return `model` updated to `dataset`, in which only the rows of `changed_users` differ.

    The caller attaches the catalogue again, as new items change its order. `edited_items` is
    documented in `InteractionDelta`.
    """
    if not len(dataset.history.positives.items):
        raise InputError(
            f"changing the rows of {len(changed_users):,} users would leave the model with 0 "
            "positives"
        )
    attributes = model.user_attributes and model.user_attributes.align_to(dataset.user_ids)
    dataset = dataclasses.replace(dataset, user_attributes=attributes)
    previous_log = None
    if model.event_log and _has_same_aggregation(model, dataset.preprocessing):
        padding = 0, dataset.shape[0] - model.shape[0]
        previous_log = model.event_log._replace(
            indptr=np.pad(model.event_log.indptr, padding, "edge")
        )
        _reuse_earlier_occurrences(model.scorer, dataset, changed_users)
    delta = InteractionDelta(
        dataset=dataset,
        previous_history=UserHistory(
            *(matrix.pad_users(dataset.shape[0]) for matrix in model.history)
        ),
        changed_users=changed_users,
        backend=SearchBackend(runtime),
        previous_log=previous_log,
        edited_items=edited_items,
    )
    scorer, sharding = update_scorer(model, delta)
    validate_scorer(scorer, *dataset.shape)
    return dataclasses.replace(
        drop_test_split(model),
        scorer=scorer,
        sharding=sharding,
        history=dataset.history,
        event_log=dataset.event_log,
        preprocessing=dataset.preprocessing,
        user_ids=dataset.user_ids,
        item_ids=dataset.item_ids,
        user_attributes=attributes,
    )


def _reuse_earlier_occurrences(scorer: BaseScorer, dataset: Dataset, users: np.ndarray) -> None:
    """Cache `dataset.earlier_occurrences` from the scorer's copy, recomputing only `users`."""
    for component in iterate_components(scorer):
        if type(component) in (RepeatFeatures, RepeatScorer):
            changed = dataclasses.replace(
                dataset,
                event_log=dataset.event_log.take_users(users),
                history=dataset.history.take_users(users),
            )
            stored = vars(component)["earlier_occurrences"].pad_users(dataset.shape[0])
            spliced = splice_rows(stored, users, changed.earlier_occurrences)
            vars(dataset)["earlier_occurrences"] = spliced
            return


def drop_test_split(model: Model) -> Model:
    """Return `model` without its test scorer, as its data no longer reproduces the fit's split."""
    provenance = dataclasses.replace(
        model.provenance,
        has_test=False,
        tested_scorer=None,
        tested_shape=None,
        validation_metrics=None,
    )
    return dataclasses.replace(model, provenance=provenance)
