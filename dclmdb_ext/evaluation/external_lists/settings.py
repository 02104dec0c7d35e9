"""Settings for reading recommendation lists, as distinct from those for reading logs."""

from dclmdb_ext.config.declare import SettingGroup, setting

_DETECTED = "by name or by position from 1 (default: detected by name)"


class ListSettings(SettingGroup):
    """Applies to both `lists` and `against`."""

    lists_user_column: str | None = setting(None, f"the column of user ids, {_DETECTED}")
    lists_item_column: str | None = setting(None, f"the column of item ids, {_DETECTED}")
    lists_order_column: str | None = setting(
        None, f"the column of ranks or scores, or none for row order, {_DETECTED}"
    )
    lists_order: str | None = setting(
        None,
        "ascending if the lowest value is best (default: ascending for a rank or a distance, and"
        " descending for any other column)",
        choices=("ascending", "descending"),
    )
    lists_separator: str | None = setting(None, "the column separator (default: detected)")
    lists_decimal: str | None = setting(
        None, "the decimal mark (default: detected)", choices=("point", "comma")
    )
    lists_encoding: str = setting("utf-8", "the text encoding, such as cp1252 or utf-16")
