"""Migrates format 2, whose scorers all had vectors and unnamed features, to format 3."""

from typing import Any

import numpy as np

Node = dict[str, Any]

# Maps each kind to its new name and its renamed fields.
_RENAMES: dict[str, tuple[str, dict[str, str]]] = {
    "model": (
        "model",
        {
            "origin": "provenance",
            "rows": "event_log",
            "rules": "preprocessing",
            "debut": "cold_start",
            "ledger": "update_state",
        },
    ),
    "origin": (
        "provenance",
        {
            "learnt": "tested_part",
            "scorer": "tested_scorer",
            "validation": "validation_metrics",
            "spends_validation": "trains_on_validation",
            "format": "split_format",
        },
    ),
    "ledger": (
        "update_state",
        {
            "fitted": "fitted_row_count",
            "added": "added_row_count",
            "updates": "update_count",
            "batches": "batch_digests",
            "forgotten": "deleted_user_hashes",
        },
    ),
    "history": ("history", {"liked": "positives", "hidden": "excluded_items"}),
    "entries": ("interactions", {}),
    "rows": ("event_log", {}),
    "rules": ("preprocessing", {"no_users": "placeholder_users", "no_items": "placeholder_items"}),
    "scale": ("rating_scale", {"least": "min_value", "most": "max_value"}),
    "vectors": ("embedding_scorer", {"newcomer": "user_encoder"}),
    "refined": ("gradient_fold_in", {"lengths": "norms", "taken_back": "history_penalty"}),
    "turned sum": ("sum_pooling", {"share": "history_penalty", "length": "norm"}),
    "sphere steps": ("full_softmax_fold_in", {}),
    "newton steps": ("newton_fold_in", {"pool": "min_pool_size"}),
    "debut": (
        "cold_start",
        {
            "likeness": "content",
            "offset": "intercept",
            "popularity": "typical_popularity",
            "crowding": "crowding_penalty",
        },
    ),
    "likeness": ("content_features", {"kin": "neighbours"}),
}
_BLEND_NEIGHBOURS = {"max_count": 100, "damping": 0.3}


def migrate_contents(
    record: Node, arrays: dict[str, np.ndarray]
) -> tuple[Node, dict[str, np.ndarray]]:
    """Return the record and the arrays of format 3."""
    migration = _Migration(dict(arrays))
    return migration.migrate_node(record), migration.arrays


class _Migration:
    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays = arrays

    def get_array(self, reference: Node) -> np.ndarray:
        return self.arrays[reference["$array"]]

    def add_array(self, array: np.ndarray) -> Node:
        self.arrays[name := f"migrated.{len(self.arrays)}"] = array
        return {"$array": name, "dtype": str(array.dtype)}

    def migrate_node(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.migrate_node(child) for child in node]
        if not isinstance(node, dict) or "$array" in node:
            return node
        match node["$kind"]:
            case "one list" | "trend":
                fields = {name: node.get(name) for name in ("prior", "popularity", "half_life")}
                return {"$kind": "popularity_scorer", **fields}
            case "summed":
                return self.migrate_item_item(node)
            case "two stages":
                return self.migrate_two_stage(node)
            case "origin" if node["scorer"]:
                shape = [len(self.get_array(node["scorer"][name])) for name in ("users", "items")]
                node = node | {"tested_shape": shape}
            case "debut":
                zeros = self.add_array(np.zeros(len(self.get_array(node["items"])), np.float32))
                node = node | {"learnt_shares": zeros, "dislike_penalties": zeros}
        kind, names = _RENAMES.get(node["$kind"], (node["$kind"], {}))
        return {names.get(name, name): self.migrate_node(x) for name, x in node.items()} | {
            "$kind": kind
        }

    def migrate_item_item(self, node: Node) -> Node:
        if "$array" in (links := node["links"]):
            similarities = {"$kind": "regression_weights", "weights": links, "l2": node["penalty"]}
        else:
            width = self.get_array(links["targets"]).shape[1]
            similarities = links | {
                "$kind": "item_neighbours",
                "max_count": width,
                "damping": node["penalty"],
            }
        return {
            "$kind": "item_item_scorer",
            "similarities": similarities,
            "popularity": node["popularity"],
        }

    def migrate_two_stage(self, node: Node) -> Node:
        evidence, shape, prefix = node["evidence"], node["shape"], node["users"]["$array"]
        has_repeats, half_lives = evidence["earlier"] is not None, evidence["half_lives"]
        base, statistics, neighbours = (
            {"$ref": f"{prefix}/{name}"} for name in ("base", "statistics", "neighbours")
        )
        base_fields = {
            name: node[name] for name in ("users", "items", "prior", "popularity", "newcomer")
        }
        neighbour_definition = evidence["neighbours"] | {
            "$kind": "item_neighbours",
            "$id": neighbours["$ref"],
        }

        def create_node(kind: str, **fields: Any) -> Node:
            return {"$kind": kind, **fields, "statistics": statistics}

        retrievers = [
            *[create_node("repeat_retriever")] * has_repeats,
            create_node("embedding_retriever", scorer=base, popularity_weight=shape["weight"]),
            create_node("neighbour_retriever", neighbours=neighbour_definition | _BLEND_NEIGHBOURS),
            create_node("trend_retriever", trend_index=shape["trend"]),
        ]
        feature_sets = [
            create_node("embedding_features", scorer=base),
            create_node("neighbour_features", neighbours=neighbours),
            statistics,
            create_node("activity_features"),
            *[
                create_node(
                    "repeat_features", earlier_occurrences=self.migrate_node(evidence["earlier"])
                )
            ]
            * has_repeats,
        ]
        trend_count = 0 if half_lives is None else len(self.get_array(half_lives))
        return {
            "$kind": "two_stage_scorer",
            "base": self.migrate_node({"$kind": "vectors", **base_fields}) | {"$id": base["$ref"]},
            "statistics": {
                "$kind": "item_statistics",
                "$id": statistics["$ref"],
                "table": evidence["of_items"],
                "half_lives": half_lives,
                "reference_time": evidence["now"],
                "has_repeats": has_repeats,
            },
            "retrievers": retrievers,
            "feature_sets": feature_sets,
            "ranker": self.migrate_ranker(node["ranker"], trend_count, has_repeats),
            "trend_index": shape["trend"],
            "popularity_correction": shape["tilt"],
        }

    def migrate_ranker(self, node: Node, trend_count: int, has_repeats: bool) -> Node:
        """Add feature names to the ranker `node`, and move two features into their feature sets."""
        is_timed = trend_count > 0
        neighbours = ["neighbour_score", "recent_neighbour_score", "two_hop_score"]
        items_and_activity = [
            "log_popularity",
            *(f"trend_{index}" for index in range(trend_count)),
            *["item_age", "mean_event_age"] * is_timed,
            *["item_repeat_rate"] * has_repeats,
            *["history_length", "conformity", *["idle_time"] * is_timed],
        ]
        repeats = ["repeat_rank", "is_repeat", "repeat_weight", "repeat_count"]
        repeats += [
            "repeat_trend_0",
            "repeat_trend_1",
            "repeat_trend_2",
            "repeat_age",
            "repeat_interval",
        ] * is_timed
        old_names = [
            "taste",
            *neighbours,
            "max_cosine",
            *items_and_activity,
            *["user_repeat_rate", *repeats] * has_repeats,
        ]
        names = [
            "taste",
            "max_cosine",
            *neighbours,
            *items_and_activity,
            *[*repeats, "user_repeat_rate"] * has_repeats,
        ]
        order = [old_names.index(name) for name in names]
        linear, hidden, means = (
            self.add_array(self.get_array(node[x])[order]) for x in ("linear", "first", "centre")
        )
        weights = {
            "linear_weight": linear,
            "hidden_weight": hidden,
            "hidden_bias": node["shifts"],
            "output_weight": node["second"],
        }
        return {
            "$kind": "mlp_ranker",
            "feature_names": names,
            "weights": {"$kind": "mlp_weights", **weights},
            "feature_means": means,
        }
