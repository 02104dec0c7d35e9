"""The entry points of the data layer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dclmdb_ext.config.data import DataSettings, ReadingSettings
from dclmdb_ext.data.catalogue import Catalogue
from dclmdb_ext.data.deleted_users import DeletedUsers, drop_deleted_attributes
from dclmdb_ext.data.io.sources import read_source
from dclmdb_ext.data.item_vectors import add_text_vectors
from dclmdb_ext.data.log import Log, concatenate_logs
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.split_builder import build_split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.runtime.database_urls import is_database_url
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

if TYPE_CHECKING:
    import pandas as pd

    from dclmdb_ext.data.attribute_tables import AttributeTable


def load_split(
    data: object,
    settings: DataSettings,
    seed: int,
    given: Mapping[str, object] = {},
    with_test: bool = True,
    extend: Callable[[Split], Split] | None = None,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Split:
    """Reads data, preprocesses it and splits it.

    Args:
        data: A path, a glob pattern, a data set name, a table, a SciPy sparse matrix, or None for
            simulated data.
        settings: The reading, preprocessing and split settings.
        seed: The seed of random splits and of simulated data.
        given: Additional data sources, under "validation", "test" and "intervened".
        with_test: Whether a generated split has a test part.
        extend: Adds rows to the preprocessed log, before it is split.
        group: The ranks, each of which gets the split of its own users.

    Returns:
        The rows, each labelled with its part.

    Raises:
        InputError: The data cannot be read, has no positives, or conflicts with the settings.
    """
    rng = np.random.default_rng(seed)
    if settings.query and not any(map(is_database_url, [data, *given.values()])):
        raise InputError(f"`query={settings.query[:60]!r}` needs a database URL in `data`")
    parts, first_name, permissions = read_source(data, settings, rng, group=group)
    sources = {"data": first_name}
    for index, name in enumerate(settings.context_columns or ()):
        if not any(cells[index] for cells in parts[Part.NORMAL].context_values):
            raise InputError(
                f"`context_columns` names {name!r}, but {parts[Part.NORMAL].origin} has no such "
                "column, or it is empty"
            )
    for name in ("intervened", "validation", "test"):
        if (part_data := given.get(name)) is None:
            continue
        may_have_split = name == "intervened" and settings.split != "intervened"
        if (settings.split and not may_have_split) or settings.intervened_share is not None:
            raise InputError(
                f"`{name}` cannot be combined with `split` or `intervened_share`, got "
                f"{settings.split or settings.intervened_share!r}"
            )
        extra = read_source(
            part_data,
            settings,
            rng,
            parts[Part.NORMAL].inferred_settings,
            name == "intervened",
            group,
        )
        parts[Part[name.upper()]], permissions = (
            concatenate_parts(extra.parts),
            permissions.merge(extra.permissions),
        )
        sources[name] = extra.name
    split = build_split(parts, settings, rng, with_test, extend, group)
    if "intervened" in sources and settings.split and split.event_log.propensities is None:
        raise InputError(
            f"`intervened` cannot be combined with `split` or `intervened_share`, got "
            f"{settings.split!r}, unless `intervened` also contains unclicked impressions"
        )
    return dataclasses.replace(split, sources=sources, permissions=permissions)


def read_interactions(source: object, **column_settings: Any) -> "pd.DataFrame":
    """Reads each row of a log that has a user and an item, before any preprocessing.

    Args:
        source: A path, a glob pattern, a data set name, a table or a SciPy sparse matrix.
        **column_settings: Reading settings, such as `user_column` and `time_format`.

    Returns:
        The rows in the order of the source. The columns are user and item and, where the log has
        them, rating (or count, or click), event and time.

    Raises:
        InputError: A keyword is unknown, or the source cannot be read or is ambiguous.
    """
    import pandas as pd

    if unknown := sorted(column_settings.keys() - ReadingSettings.get_fields().keys()):
        known = ", ".join(ReadingSettings.get_fields())
        raise InputError(f"unknown keyword {unknown[0]!r}; use {known}")
    settings = DataSettings(**column_settings)
    log = concatenate_parts(read_source(source, settings, np.random.default_rng(0)).parts)
    event_names = np.array(log.event_names, object)
    columns = {
        "user": _build_id_column(log.user_ids, log.users),
        "item": _build_id_column(log.item_ids, log.items),
        # Name the column after its feedback type, so that `fit` infers the same type from the
        # frame.
        "click" if log.feedback == "sign" else log.feedback: log.values,
        "event": None if log.events is None else _build_id_column(event_names, log.events),
        "time": log.times,
    }
    return pd.DataFrame({name: rows for name, rows in columns.items() if rows is not None})


def _build_id_column(
    ids: np.ndarray, indices: np.ndarray
) -> "np.ndarray | pd.api.extensions.ExtensionArray":
    import pandas as pd

    return pd.array(ids, "string[pyarrow]").take(indices) if ids.dtype == object else ids[indices]


def concatenate_parts(parts: dict[Part, Log]) -> Log:
    """Concatenates all parts of a source."""
    return concatenate_logs(list(parts.values()), parts[Part.NORMAL].origin)


def add_catalogue(split: Split, source: Any, encoding: str | None) -> Split:
    """Returns `split` with the catalogue at `source` and `text_encoder` applied, each if set."""
    settings = split.preprocessing.settings
    if (source := _bind_table_query(source, "items", settings)) is not None:
        # Deferred, because Arrow is slow to import.
        from dclmdb_ext.data.catalogue_reader import read_catalogue

        table = read_catalogue(source, split.item_ids, encoding, settings["item_column"])
        split = _add_table(split, table, catalogue=table.catalogue)
    if (encoder_name := settings["text_encoder"]) is None:
        return split
    catalogue = split.catalogue or Catalogue(split.item_ids, {})
    if catalogue.vectors is not None:
        raise InputError(
            f"`text_encoder={encoder_name!r}` would be unused: `items` has vectors already"
        )
    catalogue = catalogue.fill_missing_titles(split.item_ids, split.titles)
    return dataclasses.replace(split, catalogue=add_text_vectors(catalogue, encoder_name))


def add_user_attributes(
    split: Split, source: Any, encoding: str | None, deleted_users: DeletedUsers
) -> Split:
    """Returns `split` with the user table at `source`, or unchanged if `source` is None."""
    if (source := _bind_table_query(source, "users", split.preprocessing.settings)) is None:
        return split
    # Deferred, because Arrow is slow to import.
    from dclmdb_ext.data.user_reader import read_user_attributes

    id_column = split.preprocessing.settings["user_column"]
    table = read_user_attributes(source, split.user_ids, encoding, id_column)
    attributes = drop_deleted_attributes(table.catalogue, deleted_users)
    return _add_table(split, table, user_attributes=attributes)


def _bind_table_query(source: Any, keyword: str, settings: Mapping[str, Any]) -> Any:
    query = settings[f"{keyword}_query"]
    if not is_database_url(source):
        if query and source is not None:
            raise InputError(
                f"`{keyword}_query={query[:60]!r}` needs a database URL in `{keyword}`"
            )
        return source
    from dclmdb_ext.data.io.databases import bind_query  # deferred, because Arrow is slow to import

    return bind_query(source, query)


def _add_table(split: Split, table: "AttributeTable", **changes: Any) -> Split:
    permissions = split.permissions.merge(table.permissions)
    return dataclasses.replace(
        split, notes=(*split.notes, table.note), permissions=permissions, **changes
    )
