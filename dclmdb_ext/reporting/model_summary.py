"""Describes a model in a notebook: its size, its rules, its metrics and some of its lists."""

import json
from html import escape
from typing import Any

import numpy as np

from dclmdb_ext.inference.engine import InferenceEngine

_SAMPLE_COUNT, _SAMPLE_LENGTH = 3, 5


def describe_model(engine: InferenceEngine) -> str:
    """Returns the method and the numbers of users and items."""
    model = engine.model
    return f"{model.settings['method']}, {model.shape[0]:,} users, {len(engine.item_ids):,} items"


def render_model_html(engine: InferenceEngine, metrics: dict[str, Any]) -> str:
    """Returns an HTML table. It has no user's id or history, because notebooks are shared."""
    model, state = engine.model, engine.model.update_state
    columns = engine.reranker.catalogue_index.build_indexes()
    validation = metrics.get("validation") or model.provenance.validation_metrics or {}
    ndcg, retired_ids = validation.get("ndcg@20"), model.retired_item_ids
    rows = {
        "Positives": f"{len(model.history.positives.items):,}",
        "Updates since the fit": state and state.update_count,
        "Dial": f"{model.dial.gamma:g}",
        "Validation NDCG@20": ndcg and f"{ndcg:.4f}",
        "Catalogue columns": ", ".join(f"{x.name} ({x.column.type})" for x in columns),
        "Standing rules": json.loads(model.rules or "{}") and str(model.rules)[:500],
        "Retired items": retired_ids is not None and len(retired_ids),
        "For a new visitor": _format_list(engine, []),
    }
    for item in np.argsort(-model.scorer.popularity, kind="stable")[:_SAMPLE_COUNT]:
        rows[f"After {_get_title(engine, item)}"] = _format_list(engine, [engine.item_ids[item]])
    body = "".join(
        f'<tr><th>{escape(name)}</th><td style="text-align: left">{escape(str(value))}</td></tr>'
        for name, value in rows.items()
        if value
    )
    return f"<p><b>Recommender</b>: {escape(describe_model(engine))}</p><table>{body}</table>"


def _get_title(engine: InferenceEngine, item: int) -> str:
    return str((engine.titles is not None and engine.titles[item]) or engine.item_ids[item])


def _format_list(engine: InferenceEngine, item_ids: list[Any]) -> str:
    result = engine.recommend_for_query(engine.build_query(None, item_ids), _SAMPLE_LENGTH, {})
    return "; ".join(_get_title(engine, item) for item in result.strip_padding()[0])
