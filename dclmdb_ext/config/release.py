"""Settings of `train` and `update` for live events and model replacement."""

import os
from collections.abc import Mapping
from typing import Any

from dclmdb_ext.config.declare import SettingGroup, setting
from dclmdb_ext.runtime.database_urls import DATABASE_VARIABLE, remove_password

DATABASE_HELP = (
    "the event store: a PostgreSQL URL, a SQLite file or a run directory"
    f" (default: ${DATABASE_VARIABLE}, or else SQLite beside the model)"
)


class ReleaseSettings(SettingGroup):
    """Per-command settings, which are not stored in the model."""

    database: str | None = setting(None, DATABASE_HELP)
    keep_versions: int = setting(3, "how many replaced models to keep for a rollback", least=0)
    force: bool = setting(False, "replace the model even if the new one is clearly worse")


def resolve_database(database: str | None) -> str | None:
    """Returns `database`, or else the environment variable's value, without the password."""
    return remove_password(database or os.environ.get(DATABASE_VARIABLE, "")) or None


def split_release_settings(values: Mapping[str, Any]) -> tuple[ReleaseSettings, dict[str, Any]]:
    """Returns the release settings among `values`, and all the other values."""
    release = ReleaseSettings.from_mapping(values)
    others = {name: x for name, x in values.items() if name not in release.get_fields()}
    return release.replace(database=resolve_database(release.database)), others
