"""Collects the results of every kind of request, for comparison with a release's results."""

import warnings

import pandas as pd

K = 6


def summarize_list(frame, column="item"):
    summary = {"ids": frame[column].tolist(), "scores": frame["score"].astype(float).tolist()}
    return summary | ({"titles": frame["title"].tolist()} if "title" in frame else {})


def summarize_explanation(explanation):
    return explanation._asdict() | {"items": {str(k): x for k, x in explanation.items.items()}}


def collect_results(model, queries):
    """Runs `queries`, a mapping with `users`, `items` and optional keys, on a Recommender."""
    users, items = queries["users"], queries["items"]
    # `deny` excludes the request's items explicitly, so the default exclusion has no effect.
    session = {"items": items, "k": K, "deny": items}
    results = {
        "recommend": summarize_list(model.recommend(users, K)),
        "dial": summarize_list(model.recommend(users[0], K, dial=0.8)),
        "cold_user": summarize_list(model.recommend_for([], K)),
        "session": summarize_list(model.recommend_for(**session)),
        "user_session": summarize_list(model.recommend_for(**session, user=users[0])),
        "score": model.score(users[0], items).tolist(),
        "audience": summarize_list(model.audience(items[0], 3), "user"),
        "explain": summarize_explanation(model.explain(users[1], items[0])),
    }
    if queries.get("has_similar_items", True):
        results["similar"] = summarize_list(model.similar_items(items[:2], 3))
    if cold_items := queries.get("cold_items"):
        results |= {
            "where": summarize_list(model.recommend(users[0], K, where={"category": ["tea"]})),
            "max_per": summarize_list(model.recommend(users[0], K, max_per={"category": 2})),
            "cold_items": summarize_list(model.recommend(users[0], K, allow=cold_items)),
            "cold_explain": summarize_explanation(model.explain(users[0], cold_items[0])),
            "cold_similar": summarize_list(model.similar_items(cold_items[0], 3)),
            "cold_session": summarize_list(
                model.recommend_for(cold_items[:1], K, deny=cold_items[:1])
            ),
        }
    return results


def collect_results_after_update(model, queries):
    """Applies the rows in `queries["update"]`, and also queries the newly added user."""
    with warnings.catch_warnings(action="ignore"):
        model.update(pd.DataFrame(queries["update"]))
    users = [*queries["users"], queries["update"]["user"][-1]]
    return collect_results(model, queries | {"users": users}) | {
        "positive_count": len(model.positives())
    }
