"""The metrics and intervals of `measure`."""

import json

import numpy as np
import pandas as pd
import pytest
from processes import read_metrics, run_command, run_python
from samples import write_log

from dclmdb_ext import InputError, evaluate, measure, recommend, train

HELD_OUT = pd.DataFrame({"user": list("aabc"), "item": list("xyxz")})
LISTS = {"a": list("qxy"), "b": list("x"), "unknown": list("xyz")}


def create_random_lists(seed, users=300):
    rng = np.random.default_rng(seed)
    return {user: rng.permutation(40)[:12].tolist() for user in range(users)}


def convert_to_log(lists):
    return pd.DataFrame([(u, i) for u in lists for i in lists[u]], columns=["user", "item"])


def test_metrics_match_reference_values():
    actual = measure(LISTS, HELD_OUT, k=[2, 10**9])["value"]
    # User c has no recommendations, so its recall is 0.
    assert actual["recall@2"] == pytest.approx((1 / 2 + 1 + 0) / 3)
    assert actual["precision@2"] == pytest.approx((1 / 2 + 1 / 2) / 3)
    assert actual["mrr@2"] == pytest.approx((1 / 2 + 1) / 3)
    assert actual[f"map@{10**9}"] == pytest.approx(((1 / 2 + 2 / 3) / 2 + 1) / 3)
    assert actual["coverage@2"] == 2 / 4
    assert "iou@2" not in actual and "head_share@2" not in actual


def test_metrics_match_trec_eval():
    pytrec_eval = pytest.importorskip("pytrec_eval")
    lists, ground_truth = (
        create_random_lists(0),
        {u: x[: 1 + u % 5] for u, x in create_random_lists(1).items()},
    )
    names = {"recall_10": "recall", "ndcg_cut_10": "ndcg", "P_10": "precision", "map_cut_10": "map"}
    qrels = {str(u): dict.fromkeys(map(str, items), 1) for u, items in ground_truth.items()}
    ranked = {str(u): {str(i): -rank for rank, i in enumerate(items)} for u, items in lists.items()}
    expected = pd.DataFrame(pytrec_eval.RelevanceEvaluator(qrels, names).evaluate(ranked)).mean(
        axis=1
    )
    actual = measure(lists, convert_to_log(ground_truth))["value"]
    assert [actual[f"{name}@10"] for name in names.values()] == pytest.approx(
        list(expected[[*names]])
    )


@pytest.mark.parametrize("list_format", ["rank", "score", "rows", "csv", "parquet", "cells"])
def test_all_list_formats_give_equal_metrics(tmp_path, list_format):
    lists = create_random_lists(0, 30)
    held_out, frame = convert_to_log(create_random_lists(1, 30)), convert_to_log(lists)
    ranked = frame.assign(rank=frame.groupby("user").cumcount()).sample(frac=1, random_state=0)
    formats = {
        "rank": ranked.assign(score=0),
        "score": ranked.assign(rank=-ranked["rank"] / 7).rename(columns={"rank": "Score"}),
        "rows": frame.astype(str),
        "cells": pd.DataFrame({"user": lists.keys(), "items": lists.values()}),
    }
    if list_format not in formats:
        formats[list_format] = tmp_path / f"lists.{list_format}"
        getattr(ranked, f"to_{list_format}")(formats[list_format])
    assert measure(formats[list_format], held_out).equals(measure(lists, held_out))


def test_duplicate_item_counts_as_one_hit_and_occupies_two_ranks():
    with pytest.warns(UserWarning, match="1 items occur twice"):
        actual = measure({"a": list("xxy")}, HELD_OUT[:2], k=[2, 3])["value"]
    assert (actual["recall@2"], actual["recall@3"], actual["mrr@3"]) == (0.5, 1, 1)


def test_held_out_data_is_preprocessed_like_log():
    assert measure(LISTS, HELD_OUT.assign(rating=[1, 5, 5, 2]), k=2).loc["recall@2", "value"] == 0.5
    known = HELD_OUT[:1]
    assert measure(LISTS, HELD_OUT[:2], known, 2, repeats=False).loc["recall@2", "value"] == 0
    assert measure(LISTS, HELD_OUT[:2], known, 2, repeats=True).loc["recall@2", "value"] == 0.5


def test_lists_with_repeat_hits_require_explicit_repeats_setting(tmp_path, capsys):
    past = pd.DataFrame({"user": list("aabb"), "item": list("xyxz")})
    future = pd.DataFrame({"user": list("aabb"), "item": list("xzxy")})
    lists = pd.DataFrame({"user": list("aabb"), "item": list("xzxz")})
    novel_lists = {"a": ["z"], "b": ["y"]}
    for arguments in ({"lists": lists}, {"lists": novel_lists, "against": lists}):
        with pytest.raises(InputError, match=r"2 of the 3 hits .* `repeats=True`"):
            measure(held_out=future, train=past, k=2, **arguments)
    assert measure(lists, future, past, 2, repeats=True).loc["recall@2", "value"] == 3 / 4
    assert measure(lists, future, past, 2, repeats=False).loc["recall@2", "value"] == 1 / 2
    assert measure(novel_lists, future, past, 2).loc["recall@2", "value"] == 1
    with pytest.warns(UserWarning, match="75% of the items .* already in"):
        assert measure(lists, future[1::2], past, 2).loc["recall@2", "value"] == 1 / 2

    flags = []
    for name, frame in {"lists": lists, "held-out": future, "train": past}.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        flags += [f"--{name}", tmp_path / f"{name}.csv"]
    assert run_command(evaluate, *flags) == 2
    assert "--repeats to count them as hits, or --no-repeats" in capsys.readouterr().err
    assert (
        run_command(evaluate, *flags, "--repeats")
        == run_command(evaluate, *flags, "--no-repeats")
        == 0
    )


def test_repeat_purchases_are_detected_in_log_of_events():
    past = pd.DataFrame({"user": "a", "item": list("xy"), "event": ["purchase", "view"]})
    future = past.assign(event="purchase")
    with pytest.raises(InputError, match="1 of the 2 hits"):
        measure({"a": list("xy")}, future, past)


def test_intervals_match_standard_error_and_differences_are_paired():
    lists, held_out = create_random_lists(0), convert_to_log(create_random_lists(1))
    worse = lists | {user: [99] for user in range(15)}
    row = measure(lists, held_out, k=1, against=worse).loc["hr@1"]
    half_width = 1.96 * np.sqrt(row["value"] * (1 - row["value"]) / 300)
    assert (row["high"] - row["low"]) / 2 == pytest.approx(half_width, rel=0.1)
    assert row["against"] == measure(worse, held_out, k=1).loc["hr@1", "value"] > row["low"]
    assert 0 < row["difference_low"] < row["difference"] == row["value"] - row["against"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lists": {"nobody": ["x"]}}, "none of the 3 held-out users has a list"),
        ({"lists": HELD_OUT.assign(rank=[1, None, 1, 1])}, "1 rows with no rank"),
        ({"k": 0}, "`k` must be"),
        ({"k": []}, "`k` must be"),
        ({"train": HELD_OUT}, "`repeats=True`"),
        ({"split": "time"}, "unknown keyword"),
    ],
)
def test_invalid_arguments_raise_descriptive_error(keywords, message):
    with pytest.raises(InputError, match=message):
        measure(**{"lists": LISTS, "held_out": HELD_OUT} | keywords)


def test_exported_lists_reproduce_training_metrics(tmp_path, capsys):
    log = pd.read_csv(write_log(tmp_path / "log.csv", prefixes=("u", "=i"))).drop(columns="time")
    (data := tmp_path / "data").mkdir()
    log[log.index % 5 > 0].to_csv(data / "train.csv", index=False)
    log[::5].to_csv(data / "test.csv", index=False)
    settings = "--method bpr --dim 8 --epochs 2 --no-progress --average all".split()
    assert run_command(train, "--data", data, "--out", tmp_path / "run", *settings) == 0
    lists = tmp_path / "lists.csv"
    assert run_command(recommend, "--model", tmp_path / "run", "-k", 20, "--out", lists) == 0
    reported = read_metrics(tmp_path / "run")["test"]
    for parts in ([data], [data / "test.csv", "--train", data / "train.csv"]):
        capsys.readouterr()
        flags = "--k 20 --average all --json".split()
        assert run_command(evaluate, "--lists", lists, "--held-out", *parts, *flags) == 0
        actual = {name: x["value"] for name, x in json.loads(capsys.readouterr().out).items()}
        assert len(actual) > 15
        assert actual == pytest.approx({name: reported[name] for name in actual})
    assert run_command(evaluate, "--lists", lists) == 2
    assert run_command(evaluate, "--model", tmp_path / "run", "--held-out", data) == 2


def test_measure_does_not_import_torch():
    script = """
        import sys, pandas
        from dclmdb_ext import measure
        measure({1: [2]}, pandas.DataFrame({"user": [1], "item": [2]}))
        sys.exit("torch" in sys.modules)"""
    assert run_python(script).returncode == 0
