"""Human-readable explanations: a summary, item titles and relative score contributions."""

from collections.abc import Iterable
from html import escape
from typing import Any

import numpy as np

from dclmdb_ext.inference.engine import InferenceEngine, UserQuery
from dclmdb_ext.inference.explanations import Explanation, explain_score
from dclmdb_ext.inference.options import RequestOptions
from dclmdb_ext.model.components import FIRST_BLOCK_SIZE

# Each score contribution's label, and the reason to report if it is the largest.
_PARTS = {
    "taste": ("Their taste", "it suits their taste"),
    "neighbours": ("Goes with their items", "it is often chosen with their items"),
    "sequence": ("Follows their latest items", "it often follows their latest items"),
    "popularity": ("Popularity", "many users choose it"),
    "trend": ("Recent trend", "it is trending"),
    "own": ("Choosing it again", "they have chosen it before"),
    "activity": ("How active they are", "users who are as active choose it"),
    "similar text": ("Described like their items", "it is described like their items"),
    "typical": ("Baseline of a new item", "new items are given a chance"),
    "ranker": ("Ranking of a new item", "new items like it rank well for them"),
    "exposure": ("Clicks when shown", "it is often chosen when it is shown"),
    "dial": ("The dial", "the dial favours it over the other candidates"),
    "boost": ("Boosts", "it is boosted"),
    "dislikes": ("Similar to a dislike", "it is unlike their dislikes"),
}
# Thresholds on the score contributions of an explanation, in log odds.
_MIN_PART, _MIN_MENTIONED_PART = 0.005, 0.25
# A history item is reported if its leave-one-out score drop is at least this fraction of the
# largest drop.
_MIN_LOSS_SHARE = 0.25
_MAX_NAMED_ITEMS, _MAX_TABLE_ROWS = 3, 10


class DescribedExplanation(Explanation):
    """An `Explanation` with display fields. It unpacks into `score`, `parts` and `items`.

    Attributes:
        summary: The main reasons, in a sentence or two.
        item: The id of the item that is explained.
        titles: The title, or else the id as text, of that item and of each of `items`.
        relative_parts: By label, each part minus its median over the user's best 100 items at the
            model's own dial. The largest comes first.
    """

    summary: str
    item: Any
    titles: dict[Any, str]
    relative_parts: dict[str, float]

    def _repr_html_(self) -> str:
        losses = [(self.titles[item], loss) for item, loss in self.items.items()]
        return (
            f"<p><b>{escape(self.titles[self.item])}</b>, with a score of {self.score:.2f}. "
            f"{escape(self.summary)}</p>"
            + _render_table("Compared with their other candidates", self.relative_parts.items())
            + _render_table("The score that it would lose without", losses[:_MAX_TABLE_ROWS])
        )


def _render_table(heading: str, rows: Iterable[tuple[str, float]]) -> str:
    body = "".join(f"<tr><td>{escape(name)}</td><td>{x:+.2f}</td></tr>" for name, x in rows)
    return body and f'<table><tr><th colspan="2">{heading}</th></tr>{body}</table>'


def describe_score(
    engine: InferenceEngine, query: UserQuery, item: Any, options: RequestOptions
) -> DescribedExplanation:
    """Explain the score of one item id under the `dial` and the boosts in parsed `options`.

    Raises:
        UnknownIdError: If the item is not in the model.
    """
    query = engine.add_context(query, options.get("context"))
    result = DescribedExplanation(*explain_score(engine, query, item, options.get("dial")))
    ids = [item, *result.items]
    indices = engine.item_index.find_indices(ids)
    titles = [""] * len(ids) if engine.titles is None else engine.titles[indices]
    result.item, result.titles = item, {x: t or str(x) for x, t in zip(ids, titles, strict=True)}
    parts = _compute_relative_parts(engine, query, int(indices[0]), options)
    result.relative_parts = {
        _PARTS[name][0] if name in _PARTS else name.capitalize(): x for name, x in parts.items()
    }
    min_loss = _MIN_LOSS_SHARE * max(result.items.values(), default=0)
    liked = [result.titles[x] for x, loss in result.items.items() if x != item and loss >= min_loss]
    is_owned = query.batch is not None and query.batch.has_positive(int(indices[0]))
    result.summary = _summarize_reasons(
        parts, liked[:_MAX_NAMED_ITEMS], is_owned, query.batch is None
    )
    return result


def _compute_relative_parts(
    engine: InferenceEngine, query: UserQuery, item: int, options: RequestOptions
) -> dict[str, float]:
    candidates = engine.recommend_for_query(query, FIRST_BLOCK_SIZE, {}).strip_padding()[0]
    items, scorer, reranker = np.append(item, candidates), engine.scorer, engine.reranker
    if query.batch is None:
        terms = {name: x[items] for name, x in engine.compute_fallback_terms(query).items()}
    else:
        terms = {n: x[0] for n, x in scorer.compute_contributions(query.batch, items[None]).items()}
        dial_bias = reranker.compute_dial_bias(options.get("dial"))
        terms["dial"] = dial_bias[0, items] - scorer.prior[items]
    if (boosts := reranker.compute_offsets(options).boosts) is not None:
        terms["boost"] = boosts[items]
    if query.penalties is not None:
        terms["dislikes"] = -query.penalties[0, items]
    references = slice(1 if len(candidates) else 0, None)
    parts = {name: float(x[0] - np.median(x[references])) for name, x in terms.items()}
    return {
        x: parts[x] for x in sorted(parts, key=lambda x: -parts[x]) if abs(parts[x]) >= _MIN_PART
    }


def _summarize_reasons(
    parts: dict[str, float], liked_titles: list[str], is_owned: bool, is_fallback: bool
) -> str:
    def get_reason(name: str) -> str:
        source, _, column = name.partition(" ")
        if source in ("user", "context") and column:
            return f"it is often chosen with the same {column}"
        return _PARTS[name][1] if name in _PARTS else f"of its {name.removeprefix('item ')}"

    request_parts = [x for x in ("boost", "dial") if parts.get(x, 0) >= _MIN_MENTIONED_PART]
    gains = [name for name, value in parts.items() if value > 0 and name not in request_parts]
    reasons = [get_reason("own")] * is_owned
    if liked_titles:
        *others, last = (f"“{title}”" for title in liked_titles)
        reasons.append(f"they liked {', '.join(others)}{' and ' * bool(others)}{last}")
    if is_fallback and not set(gains) <= {"popularity", "dislikes"}:
        reasons += [get_reason(name) for name in gains[:2]]
    elif is_fallback:
        reasons.append("it is popular now, and nothing is known about this visitor")
    elif not reasons:
        reasons = [get_reason(name) for name in gains[:1]] or ["few other items are left"]
    remarks = "".join(f" Also, {get_reason(name)}." for name in request_parts)
    return f"Because {', and '.join(reasons)}.{remarks}"
