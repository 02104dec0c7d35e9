"""Recommendations in third-party formats yield the expected metrics or a descriptive error."""

import collections
import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from processes import run_command

from dclmdb_ext import InputError, evaluate, measure

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# In every input below, rank 1 is item 31 for user 7 and item 42 for user 8; rank 2 is item 55.
HELD_OUT = pd.DataFrame({"user": [7, 8], "item": [31, 42]})
Prediction = collections.namedtuple("Prediction", "uid iid r_ui est details")


def write_file(directory, rows, name="lists.csv", encoding="utf-8"):
    """Writes `rows` to `directory / name`, with each " / " replaced by a newline."""
    (directory / name).write_text(rows.replace(" / ", "\n") + "\n", encoding)
    return directory / name


def compute_accuracy(lists, held_out=HELD_OUT, **keywords):
    values = measure(lists, held_out, k=[1, 2], **keywords)["value"]
    return values["recall@1"], values["precision@2"]


@pytest.mark.parametrize(
    "rows",
    [
        "uid,iid,r_ui,est / 7,55,5,0.2 / 7,31,1,0.9 / 8,55,5,0.1 / 8,42,1,0.7",
        "userID,itemID,rating,prediction / 7,55,5,0.2 / 7,31,1,0.9 / 8,55,5,0.1 / 8,42,1,0.7",
        "user,item,Predicted Rating / 7,55,2 / 7,31,4 / 8,55,1 / 8,42,5",
        "user,item,probability / 7,55,1e-05 / 7,31,0.9 / 8,55,-inf / 8,42,0.7",
        "user,item,distance / 7,55,0.9 / 7,31,0.2 / 8,55,0.7 / 8,42,0.1",
        "user,item,rec_rank,price / 7,55,1,9 / 7,31,0,3 / 8,55,1,9 / 8,42,0,12",
        "user;item;score / 7;55;0,25 / 7;31;0,9 / 8;55;0,1 / 8;42;0,75",
        "user,item,yhat / 7,31,0.9 / 7,55,0.2 / 8,42,0.7 / 8,55,0.1",
        ",user,item / 3,7,31 / 9,7,55 / 0,8,42 / 5,8,55",
        "7,31,0.9 / 7,55,0.2 / 8,42,0.7 / 8,55,0.1",
        "user,item,rank,model / 7,31,1,als / 7,55,2,knn / 8,42,1,knn / 8,55,2,als",
        "model,user,item / als,7,31 / als,7,55 / knn,8,42 / knn,8,55",
        "user,item,rank,score / 7,31,1,3 / 7,55,1,3 / 8,42,1,4 / 8,55,2,1",
        "user,item,rank / 7,31,1 / 7,55,2 / 8,42,1 / 7,31,1 / 7,,3 / 8,55,2",
        "customer_id,prediction / 7,31 55 / 8,42 55",
        "customer_id,prediction / 7,31\N{NO-BREAK SPACE}55 / 8,42  55",
        "user,recommendations / 7,31|55 / 8,42",
        'user,recommended_items / 7,"31, 55" / 8,"42, 55"',
        'user,items / 7,"[31, 55]" / 8,"[42, 55]"',
    ],
)
def test_ordered_list_file_yields_expected_metrics(tmp_path, rows):
    assert compute_accuracy(write_file(tmp_path, rows)) == (1, 0.5)


@pytest.mark.parametrize(
    "lists",
    [
        {7: [(55, 0.2), (31, 0.9)], 8: [[42, 0.7], [55, 0.1]]},
        {7: [("55", 20), ("31", 90)], 8: [("42", 70), ("55", 10)]},
        {7: {55: 0.2, 31: 0.9}, 8: {55: 0.1, 42: 0.7}},
        {7: {55: 0.2, 31: 0.9}.items(), 8: {55: 0.1, 42: 0.7}.items()},
        {7: pd.Series({55: 0.2, 31: 0.9}), 8: pd.Series({55: 0.1, 42: 0.7})},
        {7: pd.Series([31, 55]), 8: np.array([42, 55]), 9: None, 10: []},
        {user: (np.array([x, 55]), np.array([0.9, 0.2])) for user, x in [(7, 31), (8, 42)]},
        {user: np.array([[55, 0.2], [x, 0.9]]) for user, x in [(7, 31), (8, 42)]},
        {u: [{"item": 55, "score": 1}, {"item": x, "score": 2}] for u, x in [(7, 31), (8, 42)]},
        {u: pd.DataFrame({"item": [55, x], "rank": [2, 1]}) for u, x in [(7, 31), (8, 42)]},
        {7: "31 55", 8: "42 55"},
        pd.Series({7: [31, 55], 8: [42, 55]}),
        pd.Series({(7, 55): 0.2, (7, 31): 0.9, (8, 42): 0.7}).rename_axis(["user", "item"]),
        [Prediction(u, i, 3, x, {}) for u, i, x in [(7, 55, 2), (7, 31, 4), (8, 42, 5)]],
    ],
    ids=lambda lists: type(lists).__name__,
)
def test_python_object_input_yields_expected_metrics(lists):
    assert compute_accuracy(lists) == (1, 0.5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("user,item,yhat / 7,55,0.2 / 7,31,0.9", "column 'yhat' may or may not"),
        ("user,item,n / 7,55,2 / 7,31,1", "column 'n' may or may not"),
        ("7,55,0.2 / 7,31,0.9 / 8,42,0.5", "`lists_order_column='3'`"),
        ("user,item,rating,yhat / 7,55,5,0.2 / 7,31,1,0.9", "'rating' or column 'yhat'"),
        ("user,item,score,prediction / 7,55,5,0.2 / 7,31,1,0.9", "'score' or column 'prediction'"),
        ("user,item,score / 7,55,high / 7,31,0.9", "line 2, column 'score': 'high' is not a"),
        ("user,item,score / 7,55,0.2 / 7,31,", "1 rows with no score, .* line 3"),
        ("Algorithm,user,item,rank / a,7,55,1 / b,7,31,1", r"column 'Algorithm' \('a', 'b'\)"),
        ("model,user,item,score / a,7,55,0.9 / b,7,31,0.8", "column 'model'"),
        ("date,user,item / 2025-01-01,7,55 / 2025-01-02,7,31", "column 'date'"),
        ("who,user,items / a,7,55 31 / b,7,31 55 / a,8,55 42 / b,8,42 55", "column 'who'"),
        (
            "x,user,item / a,7,1 / a,7,2 / b,7,31 / b,7,3 / a,8,1 / a,8,2 / b,8,42 / b,8,3",
            "column 'x'",
        ),
        ("user,item,rank / 7,55,1 / 7,56,2 / 7,31,1 / 7,57,2", "more than one list per user"),
        ("user,item,score / 7,55,0.9 / 7,31,0.5 / 7,31,7", "more than one list per user"),
        ("user,item / 7,P-31 / 8,P-42", "such as 'P-31', 'P-42', and the data has '31', '42'"),
        ("user,item / 7,0 / 8,1", "0 of the 2 item ids"),
        ("user,item / 7,031 / 8,42", "leading zeros, as '031' and '31'"),
        ("user,prediction / 7,031 055 / 8,042 055", "leading zeros, as '031' and '31'"),
        ("user,item / 007,31 / 8,42", "1 user ids .* leading zeros"),
        ("user,item / u7,31 / u8,42", "none of the 2 held-out users .* such as 'u7'"),
        ('user,items / 7,"[[55, 0.1], [31, 0.9]]"', "must hold item ids, got nested values"),
        ("user,first,second / 7,31,55", "`lists_item_column`"),
    ],
)
def test_ambiguous_list_file_raises_descriptive_error(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        measure(write_file(tmp_path, rows), HELD_OUT)


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({7: {31, 55}}, r"lists\[7\] is a set"),
        ({7: [(31, 1), (55, 2)]}, "ranks or scores"),
        ({7: list(enumerate([31, 55]))}, "ranks or scores"),
        ({7: [(31, "Title")]}, "numeric score"),
        ({7: [(31, 0.5, "Title")]}, r"\(item, score\) pairs"),
        ({7: [(0.9, 31), (0.2, 55)]}, "0 of the 2 item ids"),
        ({"als": {7: [31]}}, "numeric score"),
        ({7: [(31, 0.5)], 8: [42]}, "mixes several list formats"),
        ({7: []}, "0 items"),
        (pd.DataFrame({"user": [7], "items": [[(55, 0.1), (31, 0.9)]]}), "nested values"),
        (np.array([[31, 55], [42, 55]]), "got ndarray"),
    ],
)
def test_ambiguous_python_object_raises_descriptive_error(lists, message):
    with pytest.raises(InputError, match=message):
        measure(lists, HELD_OUT)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("layout", ["objects", "parallel lists"])
def test_nested_scores_determine_rank_order(tmp_path, layout, suffix):
    frame = pd.DataFrame({"user": [6, 7, 8], "items": [[], [55, 31], [55, 42]]})
    frame["scores"] = [[], [0.2, 0.9], [0.1, 0.7]]
    if layout == "objects":  # the output format of Spark's ALS
        rows = map(zip, frame.pop("items"), frame.pop("scores"))
        frame["recommendations"] = [[{"item": i, "rating": x} for i, x in row] for row in rows]
    path = tmp_path / f"lists.{suffix}"
    if suffix == "parquet":
        frame.to_parquet(path)
    else:
        frame.to_json(path, orient="records", lines=True)
    assert compute_accuracy(path) == compute_accuracy(frame) == (1, 0.5)


@pytest.mark.parametrize(
    "contents",
    [
        {7: [31, 55], 8: [42]},
        {7: [[55, 0.2], [31, 0.9]], 8: [[42, 0.7]]},
        {7: {55: 0.2, 31: 0.9}, 8: {42: 0.7}},
        {"user": [7, 7, 8], "item": [31, 55, 42]},
        {0: {"user": 7, "item": 31}, 1: {"user": 8, "item": 42}},
    ],
)
def test_json_object_is_read_as_mapping_or_as_table(tmp_path, contents):
    assert compute_accuracy(write_file(tmp_path, json.dumps(contents), "lists.json")) == (1, 0.5)


def test_few_unmatched_item_ids_score_zero_with_warning():
    with pytest.warns(UserWarning, match="0 of the 1 item ids"):
        assert compute_accuracy({7: [55], 8: [55]}) == (0, 0)
    train = pd.DataFrame({"user": [9], "item": [55]})
    assert compute_accuracy({7: [55], 8: [55]}, train=train) == (0, 0)
    with pytest.raises(InputError, match="held-out or training data"):
        measure({7: [66], 8: [66]}, HELD_OUT, train)


def test_item_ids_that_contain_spaces_are_not_split():
    held_out = pd.DataFrame({"user": [7, 8], "item": ["Red Mug", "Red"]})
    assert compute_accuracy({7: ["Red Mug"], 8: ["Red Jug"]}, held_out) == (0.5, 0.25)


def test_list_column_settings_apply_only_to_inputs_with_that_column(tmp_path):
    rows = "køber;vare;cost / 7;55;9 / 7;31;1 / 8;55;9 / 8;42;2"
    settings = {"user_column": "køber", "item_column": "vare", "order_column": "cost"}
    settings |= {"order": "ascending", "encoding": "cp1252"}
    table = measure(
        write_file(tmp_path, rows, encoding="cp1252"),
        HELD_OUT,
        k=1,
        against={7: {31: 0.9, 55: 0.1}, 8: {55: 0.9, 42: 0.1}},
        **{f"lists_{name}": value for name, value in settings.items()},
    )
    assert table.loc["recall@1", ["value", "against"]].tolist() == [1, 0.5]


def test_flag_suggested_by_error_applies_to_list_input(tmp_path, capsys):
    held_out = write_file(tmp_path, "user,item / 7,31 / 8,42", "held.csv")
    lists = write_file(tmp_path, "user,thing,yhat / 7,55,0.1 / 7,31,0.8 / 8,42,0.5")
    flags = ["--lists", lists, "--held-out", held_out, "--k", 1, "--json"]
    assert run_command(evaluate, *flags) == 2
    assert "--lists-item-column" in capsys.readouterr().err
    assert run_command(evaluate, *flags, "--lists-item-column", "thing") == 2
    advice = shlex.split(re.search(r"Set (--\S+ \S+)", capsys.readouterr().err)[1])
    for item_flag in ("--lists-item-column", "--item-column"):
        assert run_command(evaluate, *flags, item_flag, "thing", *advice) == 0
        assert json.loads(capsys.readouterr().out)["recall@1"]["value"] == 1


def test_log_column_setting_does_not_override_default_list_columns():
    transposed_log = pd.DataFrame({"item": [7, 8], "user": [31, 42]})
    lists = {7: [31, 55], 8: [42, 55]}
    settings = {"user_column": "item", "item_column": "user"}
    assert compute_accuracy(lists, transposed_log, **settings) == (1, 0.5)
    lists = pd.DataFrame({"who": [7, 8], "item": [31, 42]})
    assert compute_accuracy(lists, lists, user_column="who") == (1, 0.5)
