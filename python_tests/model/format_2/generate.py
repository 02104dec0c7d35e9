"""Writes these fixtures. It must run under release 0.2.0 (commit 834552d), in this directory."""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from dclmdb_ext import Recommender, evaluate, train

sys.path.append("..")
from recorded_results import collect_results, collect_results_after_update

CATEGORIES = ["tea", "tools", "toys", "books"]
WORDS = ["green leaf pot", "steel hammer saw", "wooden doll train", "crime novel paper"]
SMALL = {"dim": 8, "epochs": 8}
QUERIES = {"users": ["u0", "u1", "u2"], "items": ["i4", "i9", "i1"]}


def generate_log(user_count, item_count, row_count, seed):
    rng = np.random.default_rng(seed)
    users = rng.integers(user_count, size=row_count)
    items = (rng.random(row_count) ** 1.5 * (item_count // 4)).astype(int) * 4
    items += np.where(rng.random(row_count) < 0.8, users % 4, rng.integers(4, size=row_count))
    seconds = 1_700_000_000 + np.sort(rng.integers(90 * 86_400, size=row_count))
    columns = {"user": [f"u{x}" for x in users], "item": [f"i{x}" for x in items], "time": seconds}
    return pd.DataFrame(columns)


def generate_catalogue(item_count):
    rng = np.random.default_rng(0)
    names = [" ".join(rng.choice(WORDS[x % 4].split(), 2)) + f" {x}" for x in range(item_count)]
    return pd.DataFrame(
        {
            "sku": [f"i{x}" for x in range(item_count)],
            "name": names,
            "category": [CATEGORIES[x % 4] for x in range(item_count)],
        }
    )


def generate_update(log, seed):
    """Later rows of known users, a user who was deleted in one model, a new item and a new user."""
    rows = log.sample(30, random_state=seed).reset_index(drop=True)
    rows["item"] = rows["item"].to_numpy()[::-1]
    rows.loc[20, "user"], rows.loc[21:23, "item"] = "u7", f"added{seed}"
    rows.loc[26:, "user"] = f"visitor{seed}"
    if "time" in rows:
        is_text = not pd.api.types.is_numeric_dtype(log["time"])
        seconds = 1_700_000_000 + (90 + seed) * 86_400 + 600 * np.arange(len(rows))
        rows["time"] = pd.to_datetime(seconds, unit="s").astype(str) if is_text else seconds
    return rows


def record(name, model, log=None, **queries):
    model.save(path := f"{name}.safetensors")
    queries = QUERIES | queries
    entry = {"queries": queries, "results": collect_results(Recommender.load(path), queries)}
    if log is not None:
        queries["update"] = generate_update(log, 2).to_dict("list")
        entry["updated"] = collect_results_after_update(Recommender.load(path), queries)
    EXPECTED[name] = entry


def fit(method, log, items=None, **settings):
    return Recommender(method, progress=False, device="cpu", **settings).fit(log, items=items)


EXPECTED = {}
timed, large = generate_log(60, 40, 700, 0), generate_log(120, 320, 2500, 1)
untimed, catalogue = timed.drop(columns="time"), generate_catalogue(48)
dated = timed.assign(time=pd.to_datetime(timed["time"], unit="s").astype(str))
rng = np.random.default_rng(2)
rated = timed.assign(rating=rng.choice([1, 3, 4, 5], len(timed), p=[0.1, 0.1, 0.4, 0.4]))
orders = dated.assign(quantity=rng.integers(1, 5, len(timed)))
events = timed.assign(event=rng.choice(["view", "purchase", "dislike"], 700, p=[0.6, 0.35, 0.05]))
cold = {"cold_items": ["i40", "i41", "i42", "i47"]}

record("blend_large", fit("blend", large, **SMALL), large)
record("blend_untimed", fit("blend", untimed, **SMALL), untimed)
record("blend_repeats", fit("blend", orders, catalogue, repeats=True, **SMALL), orders, **cold)
record("blend_untimed_repeats", fit("blend", untimed, repeats=True, **SMALL), untimed)
record("blend_events", fit("blend", events, base="dclmdb", **SMALL), events)
changed = fit("blend", rated, catalogue, **SMALL).update(generate_update(rated, 1))
record("blend_updated", changed, rated, **cold)
record("blend_forgotten", changed.forget(["u7", "u8"]), rated, **cold)
record("softmax", fit("softmax", rated, catalogue, **SMALL), rated, **cold)
record("softmax_history", fit("softmax", untimed, backbone="history", **SMALL), untimed)
record("dclmdb", fit("dclmdb", timed, backbone="lightgcn", **SMALL), timed)
record("macr", fit("macr", untimed, **SMALL), untimed)
record("ease", fit("ease", timed, catalogue, l2=30.0), timed, **cold)
record("itemknn", fit("itemknn", untimed, neighbours=10, damping=0.3), untimed)
record("trending", fit("trending", dated), dated, has_similar_items=False)
record("popular", fit("popular", untimed), untimed, has_similar_items=False)
for name in ("dclmdb", "softmax"):
    record(f"format_1_{name}", Recommender.load(f"../format_1/{name}.safetensors"))

# A run with a test part also stores the scorer that was measured.
rated.to_csv("log.csv", index=False)
with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
    shutil.copy(Path(sys.path[0], "log.csv"), "log.csv")
    train.main("--data log.csv --dim 8 --epochs 8 --no-progress --out run".split())
    with contextlib.redirect_stdout(output := io.StringIO()):
        evaluate.main("--model run --json".split())
    tested = Recommender.load("run")
record("blend_tested", tested, rated)
metrics = json.loads(output.getvalue())["test"]
EXPECTED["blend_tested"]["test"] = {name: metrics[name] for name in ("recall@20", "ndcg@20")}

rounded = json.loads(json.dumps(EXPECTED), parse_float=lambda text: round(float(text), 5))
lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in rounded.items())
Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
