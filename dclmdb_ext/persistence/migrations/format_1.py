"""Migrates format 1, which had fixed array names, to format 2."""

from typing import Any

import numpy as np

Node = dict[str, Any]

_PNSM_METHODS = ("dclmdb", "dclmdb-user", "dclmdb-item", "bpr-pnsm", "dice")
_HISTORY_PENALTY = 0.2
_INTERVENED_PART = 1  # the last split part that a format 1 scorer was trained on


def migrate_contents(
    record: Node, arrays: dict[str, np.ndarray]
) -> tuple[Node, dict[str, np.ndarray]]:
    """Return the record and the arrays of format 2."""
    settings, origin = record["settings"], record["origin"]

    def reference_array(name: str) -> Node:
        is_text = name.endswith("_ids") and arrays[name].dtype != np.int64
        return {"$array": name, "dtype": "object" if is_text else str(arrays[name].dtype)}

    def migrate_scorer(prefix: str) -> Node:
        fields = {
            name: reference_array(prefix + name)
            for name in ("users", "items", "prior", "popularity")
        }
        if not arrays[prefix + "items"].any():
            return {"$kind": "one list", **fields, "newcomer": None}
        if prefix + "history" in arrays:
            table, norm = reference_array(prefix + "history"), 1 / settings["temperature"]
            encoder = {
                "$kind": "turned sum",
                "table": table,
                "share": _HISTORY_PENALTY,
                "length": norm,
            }
        elif settings["method"] == "softmax":
            encoder = {
                "$kind": "sphere steps",
                "temperature": settings["temperature"],
                "prior": fields["prior"],
            }
        else:
            margin = settings["pnsm_margin"] * settings["pnsm_decay"] ** (settings["epochs"] - 1)
            encoder = {
                "$kind": "newton steps",
                "margin": margin if settings["method"] in _PNSM_METHODS else None,
                "pool": settings["pnsm_pool"],
                "l2": settings["l2"],
                "seed": settings["seed"],
                "popularity": fields["popularity"],
            }
        return {"$kind": "vectors", **fields, "newcomer": encoder}

    # Format 1 ignored the event column, and read timestamps only for a temporal split.
    data_settings = origin.get("settings", {}) | {"event_column": "none"}
    if data_settings.get("split") != "time":
        data_settings["time_column"] = "none"
    seen = {
        "$kind": "entries",
        "indptr": reference_array("seen.indptr"),
        "items": reference_array("seen.indices"),
    }
    model = {
        "$kind": "model",
        "scorer": migrate_scorer(""),
        "dial": {"$kind": "dial", **record["dial"]},
        "history": {"$kind": "history", "liked": seen, "hidden": seen},
        "user_ids": reference_array("user_ids"),
        "item_ids": reference_array("item_ids"),
        "settings": _encode_dict(settings),
        "origin": {
            "$kind": "origin",
            "sources": _encode_dict({"data": origin.get("data")}),
            "settings": _encode_dict(data_settings),
            "fingerprint": origin.get("split", ""),
            "has_test": origin.get("has_test", False),
            "learnt": _INTERVENED_PART,
            "scorer": migrate_scorer("measured.") if "measured.users" in arrays else None,
            "format": 1,
        },
    }
    return model, arrays


def _encode_dict(values: dict[str, Any]) -> Node:
    return {"$kind": "dict", "entries": [list(entry) for entry in values.items()]}
