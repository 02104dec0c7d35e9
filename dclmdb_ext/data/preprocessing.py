"""The rules that classify each row of a log. A model stores them to preprocess later rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.events import Event, Role, normalize_event_name, resolve_event
from dclmdb_ext.data.ids import append_ids
from dclmdb_ext.data.interactions import count_occurrences
from dclmdb_ext.data.log import Log
from dclmdb_ext.data.ratings import Scale, infer_scale
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

# The events for rows without an event name, indexed by role.
_UNNAMED_EVENTS = tuple(Event("", int(role), 1.0) for role in Role)
_NULL_WORDS = {*"na n/a nan null none nil undefined unknown \\n - <na>".split(), "(not set)"}
_NIL_UUID = "00000000-0000-0000-0000-000000000000"
_ITEM_PLACEHOLDERS = _NULL_WORDS | {"-1", "-1.0", _NIL_UUID}
_USER_PLACEHOLDERS = _ITEM_PLACEHOLDERS | {"guest", "anonymous", "anon", "0", "0.0"}
_MIN_PLACEHOLDER_RATIO, _MIN_PLACEHOLDER_ROWS = 3, 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreprocessingConfig:
    settings: dict[str, Any]  # the data settings, completed with the inferred schema
    feedback: str | None = None  # "rating", "count", "click" or "sign"
    scale: Scale | None = None
    threshold: float | None = None  # the lowest value that is a positive
    events: tuple[Event, ...] = _UNNAMED_EVENTS
    placeholder_users: tuple[str, ...] = ()
    placeholder_items: tuple[str, ...] = ()
    # The distinct combinations of the context columns' cells. The first one is all empty.
    contexts: tuple[tuple[str, ...], ...] = ()

    @property
    def context_columns(self) -> tuple[str, ...]:
        return tuple(self.settings.get("context_columns") or ())

    @property
    def repeats(self) -> bool:
        return self.settings["repeats"]

    @property
    def named_events(self) -> tuple[Event, ...]:
        return self.events[len(_UNNAMED_EVENTS) :]

    @property
    def is_weighted(self) -> bool:
        return self.feedback in ("count", "click") or bool(self.named_events)

    @property
    def excludes_views(self) -> bool:
        """Whether viewed items are excluded from lists. In a log with purchases, they are not."""
        return all(event.role != Role.PURCHASE for event in self.named_events)

    def add_events(self, logs: Sequence[Log]) -> "PreprocessingConfig":
        """Add the logs' event names and contexts. Raises InputError for an unknown event."""
        known_names = {event.name for event in self.events}
        names = {normalize_event_name(name): name for log in logs for name in log.event_names}
        weights = self.settings["event_weights"] or {}
        new_events = {
            name: resolve_event(name, weights)
            for key, name in names.items()
            if key not in known_names
        }
        if unknown := sorted(name for name, event in new_events.items() if event is None):
            listed = ", ".join(repr(name[:40]) for name in unknown[:20])
            example = {normalize_event_name(unknown[0])[:40]: 1}
            raise InputError(
                f"{logs[0].origin} has events with no default weight: {listed}. Set each "
                f"weight, as in `event_weights={example}` (0 ignores it, -1 is a dislike), or "
                'set `event_column="none"`'
            )
        events = self.events + tuple(sorted(filter(None, new_events.values())))
        contexts = {cells for log in logs for cells in log.context_values}
        contexts |= {("",) * len(self.context_columns)} if self.context_columns else set()
        new_contexts = sorted(contexts - set(self.contexts))
        return dataclasses.replace(self, events=events, contexts=(*self.contexts, *new_contexts))

    def drop_unusable_rows(self, log: Log) -> Log:
        """Drop rows with a placeholder id, or with a missing-value code for a rating."""

        def mark_real_ids(ids: np.ndarray, placeholders: tuple[str, ...]) -> np.ndarray:
            if not placeholders:
                return np.ones(len(ids), bool)
            return append_ids(np.array(placeholders, object), ids)[1] >= len(placeholders)

        names = " or ".join(map(repr, self.placeholder_users + self.placeholder_items))
        log = log.filter_ids(
            mark_real_ids(log.user_ids, self.placeholder_users),
            mark_real_ids(log.item_ids, self.placeholder_items),
            f"with the placeholder {names} for an id",
        )
        if self.scale and log.values is not None:
            return log.drop_rows(
                self.scale.find_sentinel_codes(log.values), "with a code for a rating"
            )
        return log

    def encode_events(self, log: Log) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return each row's index into `events` and its count. None means all likes or all 1."""
        events, amounts = None, None
        if log.events is not None:
            indices = {event.name: index for index, event in enumerate(self.events)}
            codes = [indices[normalize_event_name(name)] for name in log.event_names]
            events = np.array(codes, np.int16)[log.events]
        if log.values is None:
            return events, None
        roles = self.classify_values(log.values)
        if self.feedback in ("count", "click"):
            amounts = np.nan_to_num(abs(log.values), nan=1).astype(np.float32)
        if events is None:
            return roles, amounts
        # A value overrides only a positive event, and only if it is a low rating or a negative
        # quantity.
        is_positive = np.array([event.weight > 0 for event in self.events])[events]
        is_negative_value = (roles == Role.LOW_RATING) | (roles == Role.RETURN)
        if amounts is not None:
            amounts[amounts == 0] = 1
        return np.where(is_positive & is_negative_value, roles, events), amounts

    def classify_values(self, values: np.ndarray) -> np.ndarray:
        """Return the int16 `Role` of each rating, count or click."""
        high = Role.PURCHASE if self.feedback in ("count", "click") else Role.LIKE
        low = {"count": Role.SEEN, "click": Role.IGNORED}.get(str(self.feedback), Role.LOW_RATING)
        is_low = values <= 0 if self.threshold is None else values < self.threshold
        roles = np.int16(high) - is_low * np.int16(high - low)  # faster than a masked assignment
        if self.feedback != "rating":
            roles[values < 0] = Role.RETURN if self.feedback == "count" else Role.DISLIKE
        return roles

    def describe(self) -> list[str]:
        """Return user-facing sentences that describe which rows are positives."""
        lines = []
        if self.feedback == "sign":
            lines.append("Entries above 0 are positives, and those below 0 are dislikes.")
        elif self.feedback:
            bound = "above 0" if self.threshold is None else f"of at least {self.threshold:g}"
            if self.scale and self.threshold and self.settings["min_rating"] is None:
                bound += f" (80% of the top rating, {self.scale.top:g})"
            lines.append(f"Positives have a {self.feedback} {bound}.")
        if self.named_events:
            weights = ", ".join(f"{event.name} {event.weight:g}" for event in self.named_events)
            lines.append(f"The events' weights are {weights}.")
        return lines


def infer_preprocessing(
    logs: Sequence[Log], settings: DataSettings, group: ProcessGroup = SINGLE_PROCESS
) -> PreprocessingConfig:
    """Infer the preprocessing config for `logs`, which share their ids and their rating scale.

    Raises:
        InputError: If a setting needs a column that is absent, or the ratings have no known scale.
    """
    first = logs[0]
    logs_with_values = [log for log in logs if log.values is not None]
    if settings.min_rating is not None and not logs_with_values:
        raise InputError(
            f"`min_rating={settings.min_rating:g}` is set, but {first.origin} has no ratings; if a "
            "column contains them, name it with `rating_column`"
        )
    if settings.event_weights and first.events is None:
        raise InputError(
            f"`event_weights` is set, but {first.origin} has no events; if a column contains them, "
            "name it with `event_column`"
        )
    feedback = logs_with_values[0].feedback if logs_with_values else None
    scale, threshold = None, settings.min_rating
    if feedback == "rating":
        ratings = np.concatenate([log.values for log in logs_with_values])
        scale = infer_scale(group.gather_sample(ratings))
        if threshold is None and not scale.is_standard:
            raise InputError(
                f"{first.origin}: its ratings go up to {scale.top:g}, which is not a known rating "
                'scale; define a positive with `min_rating`, or set `feedback="count"` or '
                '`rating_column="none"`'
            )
        # Values above the scale are then ratings, not missing-value codes.
        if threshold is not None and threshold > scale.top:
            scale = Scale(scale.top, scale.min_value)
        if threshold is None and scale.top > 0:
            threshold = round(0.8 * scale.top, 12)  # 0.8 * 3 must not exceed 2.4
    placeholders: dict[str, Any] = {}
    if not first.ids_are_indices:
        user_counts = count_occurrences(first.users, first.shape[0])
        item_counts = group.compute_sum(count_occurrences(first.items, first.shape[1]))
        top_users = np.argsort(-user_counts, kind="stable")[: 2 * len(_USER_PLACEHOLDERS)]
        placeholders = {
            "placeholder_users": _find_placeholders(
                group.concatenate(first.user_ids[top_users]),
                group.concatenate(user_counts[top_users]),
                _USER_PLACEHOLDERS,
            ),
            "placeholder_items": _find_placeholders(
                first.item_ids, item_counts, _ITEM_PLACEHOLDERS
            ),
        }
    return PreprocessingConfig(
        settings=settings.to_dict() | dict(first.inferred_settings),
        feedback=feedback,
        scale=scale,
        threshold=threshold,
        **placeholders,
    ).add_events(logs)


def _find_placeholders(ids: np.ndarray, counts: np.ndarray, words: set[str]) -> tuple[str, ...]:
    """Return the `ids` that are in `words` and have far higher `counts` than any other id."""
    suspects: list[int] = []
    for index in np.argsort(-counts, kind="stable"):
        if str(ids[index]).casefold() not in words:
            min_count = max(_MIN_PLACEHOLDER_RATIO * counts[index], _MIN_PLACEHOLDER_ROWS)
            return tuple(str(ids[suspect]) for suspect in suspects if counts[suspect] >= min_count)
        suspects.append(index)
    return ()
