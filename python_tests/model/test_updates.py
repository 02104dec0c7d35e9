"""Incremental updates and user deletion."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import shop
from samples import generate_clustered_split
from scipy.sparse import csr_array
from shop import get_departments

from dclmdb_ext import InputError, Recommender, UnknownIdError, read_interactions

ORDERS = shop.generate_orders()
END = len(ORDERS)
# A new user of department 2, and a new item that users of department 1 buy.
BATCH = pd.DataFrame(
    [("new_user", f"i{x}") for x in range(2, 30, 4)]
    + [(f"u{x}", "new_item") for x in range(1, 120, 4)],
    columns=["user", "item"],
).assign(time=END + 1)

pytestmark = pytest.mark.filterwarnings("ignore:A full fit is due")


def serialize_model(model):
    model.save(file := io.BytesIO())
    return file.getvalue()


def get_sorted_positives(model):
    return model.positives().sort_values(["user", "item"], ignore_index=True)


def fit_popular(log, **settings):
    return shop.fit_model("popular", log, **settings)


def generate_event_log(size=1500):
    """Returns a dense log with repeated pairs, returns and dislikes."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": rng.integers(1, 25, size),
            "item": rng.integers(1, 12, size),
            "event": rng.choice(["view", "buy", "hide", "return"], size, p=[0.5, 0.4, 0.05, 0.05]),
            "quantity": rng.integers(1, 4, size),
            "time": np.sort(rng.integers(0, 40, size)),
        }
    )


def test_update_folds_in_new_users_and_items(personalised_model):
    assert personalised_model.update(BATCH) is personalised_model
    model = Recommender.load(io.BytesIO(serialize_model(personalised_model)))
    items = model.recommend("new_user", 8)["item"]
    assert (get_departments(items) == 2).all() and not set(items) & set(BATCH["item"])
    lists = model.recommend([f"u{x}" for x in range(120, 240)], 14)
    recipient_departments = get_departments(lists["user"][lists["item"] == "new_item"])
    assert (recipient_departments == 1).sum() >= 24 and (recipient_departments == 1).mean() > 0.6
    assert (get_departments(model.similar_items("new_item", 3)["item"]) == 1).all()
    assert "new_item" not in set(model.recommend("u1", 90)["item"])


@pytest.mark.parametrize("method", ["ease", "itemknn", "trending", "popular"])
def test_count_based_update_matches_full_fit(method):
    updated = shop.fit_model(method, ORDERS, dial=0.0).update(BATCH)
    refitted = shop.fit_model(method, pd.concat([ORDERS, BATCH]), dial=0.0)
    pairs = np.repeat(["u1", "u6", "new_user"], 3), ["i1", "i2", "new_item"] * 3
    np.testing.assert_allclose(updated.score(*pairs), refitted.score(*pairs), atol=5e-3)


def test_cold_item_with_new_rows_keeps_its_title(any_model):
    any_model.update(BATCH.replace("new_item", "i85"))
    assert any_model.positives()["item"].eq("i85").sum() == 30
    lists = any_model.recommend("u0", 100)
    assert lists["item"].is_unique and set(shop.NEW_ITEMS) <= set(lists["item"])
    titles = shop.generate_catalogue().set_index("sku")["name"]
    assert lists["title"].tolist() == titles[lists["item"]].tolist()


def test_catalogue_update_replaces_cells_and_adds_items(shop_model):
    model = shop_model("blend")
    model.update(
        items=pd.DataFrame({"sku": ["i1", "x"], "category": ["tea", "tea"], "stock": ["no", "yes"]})
    )
    assert model.recommend("u0", where={"stock": "yes"})["item"].tolist() == ["x"]
    lists = model.recommend_for([], 99, where={"category": "tea"}).set_index("item")
    assert len(lists) == 24 and lists["title"]["i1"] == shop.generate_catalogue()["name"][1]


def test_catalogue_update_preserves_titles():
    items = shop.generate_catalogue().assign(description="long")
    items.loc[1, "name"] = ""
    model = fit_popular(ORDERS.assign(description="from the log"), items=items)
    titles = model.model.titles.tolist()
    assert "from the log" in titles and model.update(items=items).model.titles.tolist() == titles
    model.update(items=items[["sku"]].assign(description="longer"))
    assert model.model.titles.tolist() == titles
    assert len(model.recommend_for([], 99, where={"description": "longer"})) == 88


def test_catalogue_update_rejects_title_column_as_ids(shop_model):
    model, items = shop_model("popular"), shop.generate_catalogue().rename(columns={"sku": "ref"})
    with pytest.raises(InputError, match="none of the ids in column 'name'"):
        model.update(items=items[["name", "ref"]])
    assert len(model.update(items=items[80:]).model.catalogue_ids) == 88
    assert (
        len(model.update(items=shop.generate_catalogue()[:1].assign(sku="x")).model.catalogue_ids)
        == 89
    )


@pytest.mark.parametrize("repeats", [False, True])
def test_overlapping_and_late_batches_match_full_fit(repeats):
    log = generate_event_log()
    is_late = (log["time"] % 7 == 3) & (log["time"] < 20)
    model = fit_popular(log[(log["time"] < 20) & ~is_late], repeats=repeats)
    for batch in (
        log[log["time"].between(15, 30) & ~is_late],
        log[log["time"] >= 25],
        log[is_late],
    ):
        model.update(batch.sample(frac=1, random_state=0))
    refitted = fit_popular(log, repeats=repeats)
    pd.testing.assert_frame_equal(get_sorted_positives(model), get_sorted_positives(refitted))
    lists = (
        x.recommend(k=12).sort_values(["user", "item"])[["user", "item"]] for x in (model, refitted)
    )
    np.testing.assert_array_equal(*lists)
    before = serialize_model(model)
    assert serialize_model(model.update(log)) == before
    assert "1,500 that the model already has, 0 added" in model.notes[1]


@pytest.mark.parametrize(("fit_format", "update_format"), [("{}", "{}.0"), ("{}.0", "{}")])
def test_numeric_ids_still_match_after_text_id(fit_format, update_format):
    # User id 0 is a placeholder for anonymous users.
    log = pd.concat([generate_event_log(), generate_event_log(400).assign(user=0)])
    model = fit_popular(log.assign(user=log["user"].map(fit_format.format)))
    model.update(log[:1].assign(user="web-1"))
    assert (
        " 0 added" in model.update(log.assign(user=log["user"].map(update_format.format))).notes[-1]
    )
    assert len(model.recommend(3, 1, unknown="error")) <= 1


def test_untimed_rows_are_deduplicated_in_overlapping_exports():
    log = ORDERS.astype({"time": "Int64"})
    log.loc[[END - 300, END - 50], "time"] = None
    model = fit_popular(log[:-200]).update(log[-400:-20]).update(log[-100:])
    pd.testing.assert_frame_equal(
        get_sorted_positives(model), get_sorted_positives(fit_popular(log))
    )
    assert "80 that the model already has, 20 added" in model.notes[-1]


def test_column_ignored_in_fit_is_ignored_in_update():
    model = fit_popular(ORDERS.assign(action="dislike"), event_column="none")
    assert f"{len(BATCH)} added" in model.update(BATCH.assign(action="dislike")).notes[-1]


def test_reordered_header_is_rejected_for_headerless_log(tmp_path):
    ORDERS[["user", "item"]].to_csv(log := tmp_path / "log.csv", index=False, header=False)
    BATCH[["item", "user"]].to_csv(batch := tmp_path / "today.csv", index=False)
    with pytest.raises(InputError, match="has the column 'item' at the index of the user column"):
        (model := fit_popular(log)).update(batch)
    model.update(batch, user_column="user", item_column="item")
    assert "new_user" in set(model.positives()["user"])


def test_timed_row_deduplication_ignores_amount():
    log = generate_event_log().drop(columns="event")
    assert "0 added" in fit_popular(log).update(log.assign(quantity=9)).notes[-1]


def test_untimed_batch_is_deduplicated_by_digest():
    log = generate_event_log().drop(columns="time")
    model = fit_popular(log[:1000])
    before = serialize_model(model)
    assert serialize_model(model.update(log[:1000])) == before
    once = serialize_model(model.update(log[1000:]))
    assert once != before
    model = Recommender.load(io.BytesIO(once), progress=False)
    assert serialize_model(model.update(log[1000:][::-1].astype(str))) == once
    assert serialize_model(model.update(log[1000:].assign(quantity=2))) != once


def test_later_untimed_batch_overrides_ratings():
    def build_ratings(*ratings):
        return pd.DataFrame({"user": "a", "item": list("xyz")[: len(ratings)], "rating": ratings})

    assert fit_popular(build_ratings(1, 5, 5)).update(build_ratings(5, 1)).positives()[
        "item"
    ].tolist() == ["x", "z"]


def test_update_reuses_reading_settings_of_fit(tmp_path):
    rows = [f"{u}.0;{i};{10 - i % 2 * 7};{13 + u}/01/2026" for u in range(1, 9) for i in range(4)]
    rows += [f"guest;{i};10;13/01/2026" for i in range(40)]
    header = "Kunde;Artikel;Note;Tag\n"
    (tmp_path / "log.csv").write_text(header + "\n".join(rows))
    columns = {"user_column": "Kunde", "item_column": "Artikel", "rating_column": "Note"}
    model = fit_popular(tmp_path / "log.csv", time_column="Tag", **columns)
    # Schema inference on this batch alone would choose a 5-point rating scale, parse 03/02 as 2
    # March, and treat "guest" as a real user id.
    batch = ["1;7;5;03/02/2026", "1;8;9;03/02/2026", "guest;8;9;03/02/2026", "2;8;99;03/02/2026"]
    (tmp_path / "today.csv").write_text(header + "\n".join(batch))
    positives = model.update(tmp_path / "today.csv").positives()
    latest = positives[positives["time"] > "2026-01-31"][["user", "item", "time"]]
    assert latest.to_numpy().tolist() == [["1.0", "8", pd.Timestamp("2026-02-03")]]

    (tmp_path / "empty.csv").write_text(header)
    assert "nothing is added" in model.update(tmp_path / "empty.csv").notes[0]
    frame = pd.DataFrame(
        {"user": [3], "item": [8], "rating": [8], "time": pd.Timestamp("2026-02-04")}
    )
    assert len(model.update(frame).positives()) == len(positives) + 1
    assert (
        len(
            model.update(
                frame.assign(item=9).rename(columns={"user": "who"}),
                user_column="who",
                item_column="item",
                rating_column="rating",
                time_column="time",
            ).positives()
        )
        == len(positives) + 2
    )


def test_update_accepts_read_interactions_output(tmp_path):
    log = generate_event_log().rename(columns={"user": "CustomerID", "time": "ts"})
    log[:700].to_csv(tmp_path / "log.csv", index=False)
    model = fit_popular(tmp_path / "log.csv").update(read_interactions(log))
    assert model.positives()["weight"].sum() == pytest.approx(
        fit_popular(log).positives()["weight"].sum()
    )


def test_matrix_model_accepts_matrix_or_table():
    train, held_out = generate_clustered_split()
    model = shop.fit_model("dclmdb", train).update(held_out)
    assert len(model.positives()) == train.nnz + held_out.nnz
    model.update(csr_array(([1.0], ([500], [3])), (600, 90))).update(
        pd.DataFrame({"user": [700], "item": [3], "price": [1]})
    )
    assert model.model.user_ids[240:].tolist() == [500, 700] and model.model.shape[1] == 80


def test_update_accepts_new_event_types():
    model = shop.fit_model("blend", ORDERS.assign(event="view")).update(BATCH.assign(event="buy"))
    assert model.positives()["weight"].max() == 4 and len(model.recommend("new_user")) == 10
    with pytest.raises(InputError, match="'zap'"):
        model.update(BATCH.assign(event="zap"))
    model.update(BATCH.assign(event="zap"), event_weights={"zap": 9})
    assert model.update(BATCH.assign(event="zap", user="u3")).positives()["weight"].max() >= 9


def test_dislike_batch_keeps_event_column_optional():
    model = fit_popular(ORDERS)
    model.update(ORDERS[:5].assign(time=END, event="dislike"), event_column="event")
    assert len(model.positives()) == END - 5
    assert len(model.update(BATCH).positives()) == END - 5 + len(BATCH)


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        (BATCH.drop(columns="time"), {}, "no column 'time'"),
        (BATCH, {"time_column": "none"}, "has no times"),
        (BATCH.assign(time="soon"), {}, "soon"),
        (BATCH.assign(time=pd.Timestamp("2026-01-01")), {}, "another unit"),
        (BATCH.assign(stars=1), {"rating_column": "stars"}, "has ratings"),
        (BATCH.assign(action="dislike"), {}, "event_column='action'"),
        (BATCH.assign(stars=1), {}, "rating_column='stars'"),
        (BATCH, {"min_rating": 3}, "does not accept 'min_rating'"),
        (BATCH, {"items": "missing.csv"}, "no catalogue file"),
        (None, {}, "needs `rows`"),
    ],
)
def test_failed_update_leaves_model_unchanged(shop_model, rows, keywords, message):
    before = serialize_model(model := shop_model("blend"))
    with pytest.raises(InputError, match=message):
        model.update(rows, **keywords)
    assert serialize_model(model) == before


def test_update_rejects_milliseconds_for_seconds():
    model = fit_popular(ORDERS.assign(time=ORDERS["time"] + 1_700_000_000))
    with pytest.raises(InputError, match="another unit"):
        model.update(BATCH.assign(time=1_700_100_000_000))


def test_update_warns_when_refit_is_due():
    model = fit_popular(ORDERS[:2000]).update(ORDERS[2000:2400])
    assert "due" not in model.notes[-1]
    with pytest.warns(UserWarning, match="A full fit is due: .* 600 positive rows to the 2,000"):
        pickle.loads(pickle.dumps(model)).update(ORDERS[2400:2600])


def test_update_fine_tunes_ranker_on_preference_shift(shop_model):
    """Users choose their least popular candidate, so the ranker's popularity weight must fall."""
    model = shop_model("blend")
    rarest = model.recommend(k=1, dial=8, deny=shop.NEW_ITEMS)[["user", "item"]]
    before = model.model.scorer
    after = model.update(rarest.assign(time=END + 1)).model.scorer
    queries, backend = model.engine.build_batch(np.arange(240)), model.engine.backend
    features = before.compute_features(queries, np.tile(np.arange(80), (240, 1)))
    new_scores, old_scores = (x.ranker.predict_scores(features, backend) for x in (after, before))
    gains = (new_scores - old_scores).mean(0)
    assert np.corrcoef(gains, before.popularity)[0, 1] < -0.3


def test_forget_removes_id_history_and_embedding(any_model):
    any_model.update(BATCH.replace("new_user", "secret name"))
    embeddings = any_model.model.scorer.get_embedding_scorer()
    vector = embeddings.users[7] if embeddings else np.zeros(1)
    lists = any_model.recommend(["u8", "u239"], allow=["i3", "i83"])
    assert any_model.forget(["secret name", "u7"]) is any_model
    file = serialize_model(any_model)
    assert b"secret name" not in file and b"\0u7\0" not in file and b"\0u8\0" in file
    assert not vector.any() or vector.tobytes() not in file
    model = Recommender.load(io.BytesIO(file), progress=False)
    remaining_rows = pd.concat([ORDERS, BATCH]).query("user not in ('new_user', 'u7')")
    pd.testing.assert_frame_equal(
        get_sorted_positives(model), get_sorted_positives(fit_popular(remaining_rows))
    )
    assert model.model.scorer.popularity.sum() == len(remaining_rows)
    with pytest.raises(UnknownIdError):
        model.recommend("u7")
    after = model.recommend(["u8", "u239"], allow=["i3", "i83"])
    assert set(after["item"]) == set(lists["item"])
    assert (
        serialize_model(model.update(ORDERS).update(BATCH.replace("new_user", "secret name")))
        == file
    )


def test_forget_reindexes_repeat_history():
    log = pd.concat([ORDERS, ORDERS.assign(time=ORDERS["time"] + END)[::2]])
    model = shop.fit_model("blend", log, repeats=True)
    occurrences = model.model.scorer.feature_sets[-1].earlier_occurrences.take_users(np.array([9]))
    model = copy.copy(model.forget("u0"))
    np.testing.assert_array_equal(
        model.model.scorer.feature_sets[-1].earlier_occurrences.take_users(np.array([8])).times,
        occurrences.times,
    )
    assert model.model.scorer.feature_sets[-1].earlier_occurrences.user_count == 239


def test_forget_blocks_future_rows_in_any_id_format():
    log = generate_event_log().drop(columns="time")
    model = fit_popular(log[log["user"] > 2]).forget([1, "3"])
    assert "did not know 1" in model.notes[0]
    model.update(log.assign(user=log["user"].astype(float).astype(str)))
    assert set(model.positives()["user"]) == set(log["user"]) - {1, 3}
    with pytest.raises(InputError, match="no users at all"):
        model.forget(range(30))


@pytest.mark.parametrize(("id_format", "requested_id"), [("{}", "3.0"), ("{}.0", 3)])
def test_forget_matches_mixed_id_formats(id_format, requested_id):
    log = generate_event_log()
    model = fit_popular(log.assign(user=log["user"].map(id_format.format)))
    model.update(log[:1].assign(user="web-1")).forget(requested_id)
    assert model.notes == ("Forgot 1 users.",)
    assert id_format.format(3) not in model.model.user_ids


def test_deleted_user_rows_add_no_items():
    rows = pd.DataFrame({"user": ["u1", "u2"], "item": ["own", "i1"], "time": END})
    model = fit_popular(ORDERS).forget("u1")
    model.update(rows.assign(description=["engraved for Ann", "saw"]))
    assert b"Ann" not in serialize_model(model) and "own" not in model.model.catalogue_ids


def test_format_1_supports_forget_but_rejects_rows(request):
    model = Recommender.load(request.path.with_name("format_1") / "softmax.safetensors")
    deleted_user, kept_user = model.model.user_ids[:2]
    before = model.recommend(kept_user)
    pd.testing.assert_frame_equal(
        copy.copy(model.forget(deleted_user)).recommend(kept_user), before
    )
    assert deleted_user not in model.model.user_ids
    items = pd.DataFrame({"item": [model.model.item_ids[0], "x"], "title": ["red mug", "mug"]})
    assert model.update(items=items).recommend(kept_user, allow=["x"])["title"].tolist() == ["mug"]
    with pytest.raises(InputError, match="format 1"):
        model.update(BATCH)
