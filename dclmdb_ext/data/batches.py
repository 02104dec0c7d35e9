"""Reads the rows of an incremental update with the fitted model's preprocessing config."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.config.data import DataSettings, ReadingSettings
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role, normalize_event_name
from dclmdb_ext.data.ids import strip_float_suffix
from dclmdb_ext.data.io.column_names import KNOWN_NAMES, ROLES, normalize_column_name
from dclmdb_ext.data.io.sources import read_source
from dclmdb_ext.data.loading import concatenate_parts
from dclmdb_ext.data.log import Log
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.time_checks import drop_misdated_rows, find_misdated_update_rows
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import FilePermissions


class UpdateBatch(NamedTuple):
    log: Log  # the usable rows
    preprocessing: PreprocessingConfig  # extended with the batch's new event types
    permissions: FilePermissions


def read_batch(
    data: Any, preprocessing: PreprocessingConfig, stored: EventLog, overrides: Mapping[str, Any]
) -> UpdateBatch:
    """Read `data` with the fit's preprocessing. `stored` is the model's event log.

    `overrides` may remap columns, and set weights for event types unseen in training.

    Raises:
        InputError: If `data` lacks a column of the training log, or its schema conflicts with it.
    """
    weights = {"event_weights": _merge_event_weights(preprocessing, overrides.get("event_weights"))}
    preprocessing = dataclasses.replace(preprocessing, settings=preprocessing.settings | weights)
    settings = _get_reading_settings(data, preprocessing) | dict(overrides) | weights
    source = read_source(data, DataSettings.from_mapping(settings), np.random.default_rng(0))
    log = concatenate_parts(source.parts)
    _check_required_columns(log, preprocessing, stored)
    _check_column_roles(log, preprocessing, overrides)
    if log.times is not None and stored.times is not None and len(log.times):
        max_gap: Any = settings.get("max_time_gap")
        log = drop_misdated_rows(
            log, find_misdated_update_rows(log.times, stored.times, log.origin, max_gap)
        )
        if log.is_time_imputed is not None:
            # Impute the model's oldest time. Each export's own oldest time differs, which would
            # defeat deduplication.
            log = dataclasses.replace(
                log, times=np.where(log.is_time_imputed, stored.times.min(), log.times)
            )
    if log.ids_are_indices:  # a matrix's empty rows and columns are not new ids
        user_count, item_count = log.shape
        log = log.filter_ids(
            np.isin(np.arange(user_count), log.users), np.isin(np.arange(item_count), log.items), ""
        )
    preprocessing = row_filter = preprocessing.add_events([log])
    if (
        (scale := preprocessing.scale)
        and scale.is_standard
        and preprocessing.settings["min_rating"] is None
    ):
        # As in training, a rating far above the scale is a missing-value code.
        max_rating = min(scale.max_value, max(1.5 * scale.top, 5))
        row_filter = dataclasses.replace(preprocessing, scale=scale._replace(max_value=max_rating))
    return UpdateBatch(row_filter.drop_unusable_rows(log), preprocessing, source.permissions)


def check_reading_settings(names: Iterable[str]) -> None:
    """Raise InputError for a setting that an update cannot change."""
    allowed = [
        *(name for name in ReadingSettings.get_fields() if name != "feedback"),
        "event_weights",
        "max_time_gap",
        "items_query",
        "users_query",
    ]
    if unknown := [name for name in names if name not in allowed]:
        raise InputError(
            f"update reuses the fit's preprocessing, so it does not accept {unknown[0]!r}; it "
            f"accepts {', '.join(allowed)}"
        )


def _merge_event_weights(
    preprocessing: PreprocessingConfig, added_weights: Any
) -> dict[str, float] | None:
    added_weights = DataSettings(event_weights=added_weights).event_weights or {}
    known_weights = {event.name: event.weight for event in preprocessing.events}
    for name, weight in added_weights.items():
        if (previous := known_weights.get(normalize_event_name(name), weight)) != weight:
            raise InputError(
                f"`event_weights` sets {name!r} to {weight:g}, but the model's weight {previous:g} "
                "cannot change until the next fit"
            )
    return (preprocessing.settings["event_weights"] or {}) | added_weights or None


def _get_reading_settings(data: Any, preprocessing: PreprocessingConfig) -> dict[str, Any]:
    """Return the fit's settings. A table may also use the column names of `read_interactions`."""
    feedback = "click" if preprocessing.feedback == "sign" else preprocessing.feedback
    settings = preprocessing.settings | {"feedback": feedback}
    is_absent = {"rating": not feedback, "event": not _requires_events(preprocessing), "time": True}
    for role in is_absent:  # a model that was fitted on a matrix has no column names
        if is_absent[role] and settings[f"{role}_column"] is None:
            settings[f"{role}_column"] = "none"
    names = list(map(str, getattr(data, "column_names", getattr(data, "columns", ()))))
    if {"user", "item"} <= set(names):
        for role, name in ({role: role for role in ROLES} | {"rating": feedback}).items():
            if name in names and settings[f"{role}_column"] not in (*names, "none"):
                settings[f"{role}_column"] = name
    return settings


def _requires_events(preprocessing: PreprocessingConfig) -> bool:
    """Return whether the fit's log had events, ignoring event names that an update added."""
    column = preprocessing.settings["event_column"]
    return bool(preprocessing.named_events) and column not in (None, "none")


def _check_required_columns(log: Log, preprocessing: PreprocessingConfig, stored: EventLog) -> None:
    feedback = preprocessing.feedback
    is_missing = {
        "times": stored.times is not None and log.times is None,
        "events": _requires_events(preprocessing) and log.events is None,
        f"{feedback}s": feedback not in (None, "sign") and log.values is None,
    }
    if missing := [name for name in is_missing if is_missing[name]]:
        raise InputError(f"{log.origin} has no {missing[0]}, which the model's training log has")
    # Without a rating scale, a low rating would count as a positive.
    if log.feedback == "rating" and not feedback:
        raise InputError(
            f'{log.origin} has ratings, but the model\'s log has none; set `rating_column="none"`'
        )
    if log.times is not None and stored.times is None:
        raise InputError(
            f'{log.origin} has times, but the model\'s log has none; set `time_column="none"`'
        )


def _check_column_roles(
    log: Log, preprocessing: PreprocessingConfig, overrides: Mapping[str, Any]
) -> None:
    """Raise InputError if the export's columns no longer match the fit's column roles."""
    known_columns = preprocessing.settings.get("unread_feedback", {})
    for name, role in log.inferred_settings.get("unread_feedback", {}).items():
        setting = f"{role}_column"
        if (
            name not in known_columns
            and setting not in overrides
            and log.inferred_settings[setting] == "none"
        ):
            raise InputError(
                f"{log.origin} has a column {name!r} that is not in the model's training log; set "
                f'`{setting}={name!r}` or `{setting}="none"`'
            )
    for role in ROLES:
        setting = f"{role}_column"
        name, was_positional = (
            log.inferred_settings.get(setting, ""),
            str(preprocessing.settings[setting]).isdecimal(),
        )
        has_other_role = any(
            normalize_column_name(name) in KNOWN_NAMES[other] for other in ROLES if other != role
        )
        if was_positional and setting not in overrides and has_other_role:
            raise InputError(
                f"{log.origin} has the column {name!r} at the index of the {role} column in the "
                "model's training log, which has no header; set `user_column`, `item_column` and "
                "the other column settings"
            )


def _hash_ids(ids: Iterable[Any]) -> np.ndarray:
    """Return a 64-bit hash of each id. 17850, "17850" and "17850.0" have the same hash."""
    texts = (strip_float_suffix(str(value)).encode(errors="replace") for value in ids)
    return np.frombuffer(b"".join(hashlib.blake2b(x, digest_size=8).digest() for x in texts), "<i8")


def compute_batch_digest(log: EventLog, user_ids: np.ndarray, item_ids: np.ndarray) -> str:
    """Return a digest that is independent of the rows' order and of the ids' numbering."""
    row_counts = np.diff(log.indptr)
    users, items = np.flatnonzero(row_counts), np.unique(log.items)
    item_hashes = np.zeros(len(item_ids), np.int64)
    item_hashes[items] = _hash_ids(item_ids[items])
    words = np.empty((len(log.items), 3), "<i8")
    words[:, 0] = _hash_ids(user_ids[users]).repeat(row_counts[users])
    words[:, 1] = item_hashes[log.items]
    amounts = np.float32(1) if log.amounts is None else log.amounts
    words[:, 2] = Role.LIKE if log.events is None else log.events
    words[:, 2] |= amounts.view(np.int32).astype(np.int64) << 16
    row_hashes = np.zeros(len(words), np.uint64)
    for column in words.view("<u8").T:
        row_hashes = (row_hashes ^ column) * np.uint64(0x9E3779B97F4A7C15)
        row_hashes ^= row_hashes >> np.uint64(29)
    return hashlib.sha256(np.sort(row_hashes).astype("<u8").data).hexdigest()[:32]
