"""User attributes and context."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
from attribute_data import create_model, generate_segment_log
from processes import run_command

from dclmdb_ext import InputError, Recommender, recommend, train, update
from dclmdb_ext.runtime.errors import UnknownIdError

LOG, USERS = generate_segment_log()
NEW_USERS = USERS[900:]


@pytest.fixture(scope="module")
def model():
    return create_model(context_columns=["Country", "device"]).fit(LOG, users=USERS)


def serialize_model(model):
    model.save(file := io.BytesIO())
    return file.getvalue()


def test_anonymous_user_recommendations_depend_on_context(model):
    items = model.recommend_for(
        [], context={"country": " PERU", "device": "laptop", "age": 70}
    ).item
    assert (items % 12 == 2 + 3 + 6).mean() >= 0.8
    fallback = model.recommend_for([])
    for context in (
        {"Country": "Narnia"},
        {"Country": None, "age": "unknown"},
        {"newsletter": True},
    ):
        pd.testing.assert_frame_equal(model.recommend_for([], context=context), fallback)


def test_cold_start_user_is_personalised_by_attributes(model):
    lists = model.recommend(NEW_USERS.user_id).merge(NEW_USERS, left_on="user", right_on="user_id")
    assert len(lists) == 60 and (lists.item // 6 % 2 == (lists.age >= 48)).mean() > 0.8
    first = lists.iloc[0]
    explanation = model.explain(first.user, first["item"])
    assert explanation.parts["user age"] > 0 and explanation.score == pytest.approx(first.score)
    with pytest.raises(UnknownIdError, match="nobody"):
        model.recommend(["u900", "nobody"])


def test_context_applies_to_known_users_and_to_short_histories(model):
    for index, device in enumerate(["phone", "laptop"]):
        lists = model.recommend(k=3, context={"device": device})
        assert (lists.item // 3 % 2 == index).mean() > 0.9
        assert (
            model.recommend_for([0, 3], 3, context={"device": device}).item // 3 % 2 == index
        ).all()


def test_only_persistent_context_is_inferred_from_log(model):
    def compute_scores(**context):
        return model.recommend("u3", context=context).score.to_numpy()

    np.testing.assert_allclose(compute_scores(), compute_scores(Country="Germany"))
    np.testing.assert_allclose(compute_scores(), compute_scores(device="never seen"))
    assert not np.allclose(compute_scores(), compute_scores(Country="France"))


def test_unused_attributes_are_not_stored(model):
    assert set(model.model.scorer.context_names) == {"Country", "device", "age"}
    assert b"example.org" not in serialize_model(model)


def test_update_adds_attributes_and_contexts(model):
    table = pd.DataFrame({"user_id": ["u0", "new"], "age": [20, 75], "email": "x@example.org"})
    rows = pd.DataFrame(
        {"user": [f"c{x}" for x in range(30)], "item": 5, "time": 8000, "Country": "Chad"}
    )
    model = copy.copy(model).update(rows, users=table)
    assert (model.recommend("new").item // 6 % 2 == 1).all()
    assert model.recommend_for([], 1, context={"Country": "Chad"}).item.item() == 5
    assert "'email'" in " ".join(model.notes) and b"example.org" not in serialize_model(model)


def test_forget_erases_attributes_and_contexts(model):
    row = pd.DataFrame({"user": ["u1"], "item": 5, "time": 8000, "Country": "Tuvalu"})
    model = copy.copy(model).update(row)
    assert b"tuvalu" in (stored := serialize_model(model)).lower() and b"\0u905" in stored
    expected = model.recommend("u904").item
    stored = serialize_model(model.forget(["u1", "u905"]).update(users=USERS))
    assert b"tuvalu" not in stored.lower() and b"\0u905" not in stored and b"\0u1\0" not in stored
    assert len(set(Recommender.load(io.BytesIO(stored)).recommend("u904").item) & set(expected)) > 7


def test_context_improves_cold_start_user_recall():
    is_late = LOG.user.str[1:].astype(int) >= 820
    log = LOG.assign(time=LOG.time + 10_000 * is_late)
    models = [
        create_model(split="time", **x).fit(log) for x in ({}, {"context_columns": "Country"})
    ]
    without, with_context = (x.metrics["validation"]["new_recall@20"] for x in models)
    assert with_context > 1.5 * without


def test_cli_supports_user_attributes_in_train_update_and_recommend(tmp_path):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    USERS.to_csv(tmp_path / "users.csv", index=False)
    (tmp_path / "new.csv").write_text("user_id,age\nnew,75\n")
    arguments = ["--data", tmp_path / "log.csv", "--users", tmp_path / "users.csv", "--dim", 16]
    arguments += ["--context-columns", "Country", "--epochs", 4, "--no-sequence"]
    run_command(train, *arguments, "--out", run := tmp_path / "run")
    run_command(update, "--model", run, "--users", tmp_path / "new.csv")
    arguments = ["--users", "new", "--context", "Country=France", "--out", tmp_path / "out.csv"]
    run_command(recommend, "--model", run, *arguments)
    assert set(pd.read_csv(tmp_path / "out.csv").item % 12) <= {1 + 6, 1 + 3 + 6}


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"city": "Lima"}, "'city', but the model has only 'Country'"),
        ("Peru", "must be a mapping"),
        ({"age": {"gte": 3}}, "takes one value"),
    ],
)
def test_invalid_context_is_rejected(model, context, message):
    with pytest.raises(InputError, match=message):
        model.recommend("u1", context=context)


@pytest.mark.parametrize(
    ("settings", "users", "message"),
    [
        ({"context_columns": ["city"]}, None, "'city', but .* has no such column"),
        ({"context_columns": ["item"]}, None, "already read as the item column"),
        ({}, USERS.assign(user_id=USERS.email), "none of the ids in column 'user_id'"),
        ({}, USERS[["user_id"]], "only the id column"),
    ],
)
def test_invalid_fit_input_is_rejected(settings, users, message):
    with pytest.raises(InputError, match=message):
        create_model(**settings).fit(LOG, users=users)


def test_unsupported_method_warns_about_ignored_user_attributes():
    with pytest.warns(UserWarning, match="popular learns nothing from `users`"):
        Recommender("popular", progress=False).fit(LOG, users=USERS)


def test_update_with_few_off_segment_rows_keeps_other_users_in_their_segment():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"user": np.arange(300).repeat(8), "time": rng.permutation(2400)})
    log = log.assign(item=log.user % 2 + 2 * rng.integers(30, size=2400), region=log.user % 2)
    settings = {"dim": 8, "epochs": 2, "sequence": False, "progress": False}
    model = Recommender(context_columns=["region"], **settings).fit(log)
    users = np.arange(50)
    items = (users + (users < 10)) % 2 + 2 * rng.integers(30, size=50)
    model.update(pd.DataFrame({"user": users, "item": items, "time": 2401}))
    lists = model.recommend(range(200, 300), k=5)
    assert (lists["user"] % 2 == lists["item"] % 2).mean() > 0.95
