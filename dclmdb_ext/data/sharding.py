"""Assigns users to shards, and aligns the items, event types and settings of a log's shards."""

import dataclasses
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role
from dclmdb_ext.data.ids import merge_ids
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.log import Log, reindex_events
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.process_group import ProcessGroup

# The default value of each optional column of a matrix or log.
_COLUMN_DEFAULTS = {"weights": 1, "amounts": 1, "events": Role.LIKE, "orders": 0}


def find_shards(user_ids: Iterable[object], shard_count: int) -> np.ndarray:
    """Returns each id's shard: the CRC-32 of its UTF-8 text, modulo `shard_count`.

    Surrounding spaces and a final ".0" are ignored, so all formats of an id share a shard. This
    function is part of the file format.
    """
    texts = (str(x).strip().removesuffix(".0").encode(errors="replace") for x in user_ids)
    return np.fromiter(map(zlib.crc32, texts), np.int64) % shard_count


def select_shard(log: Log, shard_index: int, shard_count: int) -> Log:
    """Returns the rows of one shard's users. The other rows are counted in `skipped`."""
    is_own = find_shards(log.user_ids.tolist(), shard_count) == shard_index
    return log.filter_ids(is_own, np.ones(log.shape[1], bool), "of users in other shards")


def concatenate_rows[M: (InteractionMatrix, EventLog)](parts: Sequence[M]) -> M:
    """Concatenates the user rows of `parts`, which must be compact."""
    if len(parts) == 1:
        return parts[0]
    columns = {"indptr": np.concatenate([[0], *(np.diff(x.indptr) for x in parts)]).cumsum()}
    for name in parts[0]._fields[1:]:
        arrays = [getattr(part, name) for part in parts]
        if present := [x for x in arrays if x is not None]:
            columns[name] = np.concatenate(
                [
                    np.full(len(part.items), _COLUMN_DEFAULTS[name], present[0].dtype)
                    if x is None
                    else x
                    for part, x in zip(parts, arrays, strict=True)
                ]
            )
    return type(parts[0])(**columns)


def create_empty_shard_error(origin: str, group: ProcessGroup) -> InputError:
    """Returns the error for a rank that has no data."""
    return InputError(
        f"{origin} has too few users for {group.size} ranks: rank {group.rank} has 0 users; use "
        "fewer ranks"
    )


def align_shards(logs: Sequence[Log], group: ProcessGroup) -> list[Log]:
    """Re-indexes this rank's logs into the items and events of all ranks.

    Args:
        logs: The parts of this rank's shard, which share their id arrays.
        group: The ranks.

    Raises:
        InputError: If the ranks have inferred different reading settings.
    """
    if group.size == 1:
        return list(logs)
    item_ids, indices = merge_ids(group.all_gather(logs[0].item_ids))
    titles = None
    # If any rank has discarded the titles as user-written text, all ranks discard them.
    if group.is_true_on_all(logs[0].titles is not None):
        titles = np.full(len(item_ids), "", object)
        for items, texts in zip(indices, group.all_gather(logs[0].titles), strict=True):
            assert texts is not None
            is_missing = titles[items] == ""
            titles[items[is_missing]] = texts[is_missing]
    return [
        dataclasses.replace(
            _align_settings(log, group),
            items=indices[group.rank][log.items],
            item_ids=item_ids,
            titles=titles,
        )
        for log in logs
    ]


def _align_settings(log: Log, group: ProcessGroup) -> Log:
    settings: dict[str, object] = {}
    for inferred in group.all_gather(log.inferred_settings):
        for name, value in inferred.items():
            if settings.setdefault(name, value) != value:
                raise InputError(
                    f"the shards of {log.origin} disagree on `{name}`; set "
                    f"`{name}={settings[name]!r}` or `{name}={value!r}`"
                )
    names = tuple(dict.fromkeys(x for names in group.all_gather(log.event_names) for x in names))
    times = log.times
    if times is not None:  # only some shards may have fractional times
        times = times.astype(np.result_type(*group.all_gather(times.dtype)), copy=False)
    notes = group.all_gather(log.notes)
    common = tuple(note for note in notes[0] if all(note in others for others in notes))
    specific = tuple(
        type(note)(f"In shard {rank}: {note}")
        for rank, own in enumerate(notes)
        for note in own
        if note not in common
    )
    return dataclasses.replace(
        reindex_events(log, names),
        event_names=names,
        times=times,
        inferred_settings=settings,
        notes=common + specific,
    )
