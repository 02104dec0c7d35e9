"""Conversion of events, orders, counts and ratings to positives and weights."""

import math

import pandas as pd
import pytest
from fitted_models import fit_model, get_recommended, get_row_counts, get_weights

from dclmdb_ext import InputError, Recommender, read_interactions


def make_pair_history(column, *values):
    """Returns a log in which user "ann" has one row on item "it" for each of `values`.

    `column` holds `values` in time order. Three more rows cover other (user, item) pairs.
    """
    rows = [("ann", "it", value, time) for time, value in enumerate(values, 1)]
    default = {"event": "like", "quantity": 1, "rating": 5, "click": 1}[column]
    rows += [("bob", "it", default, 0), ("bob", "other", default, 0), ("ann", "third", default, 0)]
    return pd.DataFrame(rows[::-1], columns=["user", "item", column, "time"])


@pytest.mark.parametrize(
    ("column", "values", "is_positive", "is_recommendable"),
    [
        ("event", ["impression"], False, True),
        ("event", ["view"], True, False),
        ("event", ["view", "Impression"], True, False),
        ("event", ["dislike"], False, False),
        ("event", ["like", "Hide"], False, False),
        ("event", ["dislike", "view"], False, False),
        ("event", ["dislike", "liked"], True, False),
        ("event", ["not interested", "BUY"], True, False),
        ("event", ["purchase", "refund"], False, False),
        ("event", ["purchase", "purchase", "return"], True, False),
        ("quantity", [6, -6], False, False),
        ("quantity", [6, -2, -4], False, False),
        ("quantity", [6, -5], True, False),
        ("quantity", [6, -6, 1], True, False),
        # A return of a purchase that predates the log, followed by a new purchase.
        ("quantity", [-9, 2], True, False),
        ("quantity", [2, 0], True, False),
        ("rating", [5, 1], False, False),
        ("rating", [1, 5], True, False),
        ("rating", [5, None], True, False),
        ("click", [0], False, True),
        ("click", [1, 0], True, False),
    ],
)
def test_pair_history_determines_label_and_eligibility(
    column, values, is_positive, is_recommendable
):
    model = fit_model(log := make_pair_history(column, *values))
    assert ("ann it" in get_weights(log)) == is_positive
    assert ("it" in get_recommended(model, "ann")) == is_recommendable
    assert sum(get_row_counts(model).values()) == len(log)


def test_positive_weight_is_maximum_event_weight(write_file):
    log = write_file(
        "visitor,sku,action\nann,lamp,Product Viewed\nann,lamp,addToCart\nann,lamp,transaction\n"
        "ann,rug,pv\nann,vase,add_to_cart\n"
    )
    assert get_weights(log) == {"ann lamp": 4, "ann rug": 1, "ann vase": 2}
    assert get_weights(log, event_weights={"PV": 3, "add to cart": 0}) == {
        "ann lamp": 4,
        "ann rug": 3,
    }
    assert "ann rug" not in get_weights(log, event_weights={"pv": -1})
    assert read_interactions(log)["event"].tolist()[3] == "pv"


def test_viewed_items_stay_eligible_in_logs_with_purchases():
    log = make_pair_history("event", "view", "cart")
    assert "it" not in get_recommended(fit_model(log), "ann")
    assert "it" in get_recommended(fit_model(log.replace("like", "buy")), "ann")


@pytest.mark.parametrize(("event", "name"), [("zap", "zap"), (None, "blank")])
def test_event_without_default_weight_raises_error(event, name):
    with pytest.raises(InputError, match=f"'{name}'.*event.weights"):
        fit_model(log := make_pair_history("event", event))
    assert get_weights(log, event_weights={name: 7})["ann it"] == 7


def test_order_export_subtracts_returns_and_counts_every_row(write_file):
    log = write_file(
        "Invoice,Stock Code,Qty,Order Date,Customer No\n"
        "1,pen,3,2025-05-01 10:00,k1\n1,ink,4,2025-05-01 10:00,k1\n2,pen,1,2025-05-01 12:00,\n"
        '3,pad,5,2025-05-02 09:00,k2\n3,pen,"2,400",2025-05-02 09:00,k2\n'
        "C4,ink,-4,2025-05-03 08:00,k1\nC5,pad,(2),2025-05-04 08:00,k2\n"
        'Total,,"2,407",,\n'
    )
    actual = get_weights(log, count_power=1)
    assert actual == pytest.approx({"k1 pen": 2, "k2 pad": 2, "k2 pen": math.log2(2401)})
    assert get_row_counts(fit_model(log)) == {
        "with no user and no item, such as totals": 1,
        "with no user, such as guests'": 1,
        "returns": 2,
        "undone by a return, a dislike or a low rating": 1,
        "kept as positives": 3,
    }


@pytest.mark.parametrize(
    "log",
    [
        "user,item,qty,status\na,x,1,completed\na,y,1,cancelled\n",
        "user,item,qty,is_returned\na,x,1,no\na,y,3,yes\n",
        "user,item,is_click,is_hate\na,x,1,0\na,y,1,1\n",
        "user,item,rating,Refunded\na,x,5,FALSE\na,y,5,TRUE\n",
        "user,item,disliked\na,x,0\na,y,1\n",
        "user,item,Feedback\na,x,positive\na,y,negative\n",
        "user,item,rating\na,x,thumbs up\na,y,thumbs down\n",
    ],
)
def test_negative_statuses_and_flags_are_not_positives(write_file, log):
    assert list(get_weights(write_file(log))) == ["a x"]


def test_counts_with_no_header_are_distinguished_from_ratings(write_file):
    counts = [1, 1, 1, 2, 1, 1, 48, 3, 1, 2, 15, 1]
    log = write_file(
        "".join(f"u{index % 3}\tp{index}\t{count}\n" for index, count in enumerate(counts))
    )
    actual = get_weights(log)
    assert len(actual) == 12
    assert actual["u0 p6"] > actual["u1 p10"] > actual["u0 p3"] > actual["u0 p0"]
    assert list(get_weights(log, feedback="rating", min_rating=40)) == ["u0 p6"]


@pytest.mark.parametrize(
    ("name", "values", "positives"),
    [
        ("visits", [1, 1, 1, 2, 1, 30], 6),
        ("mark", [5, 4, 3, 4, 2, 1], 3),
        ("units", [3, 2.5, 1400], 3),
        ("times_rated_stars", [1, 1, 1, 2, 5, 1], 1),
    ],
)
def test_feedback_type_of_configured_column_is_inferred(name, values, positives):
    log = pd.DataFrame({"user": 1, "item": range(len(values)), name: values})
    assert len(get_weights(log, rating_column=name)) == positives
    assert len(get_weights(log, rating_column=name, feedback="count")) == len(values)


@pytest.mark.parametrize("code", [9, 99, -1, 999])
def test_out_of_scale_ratings_are_treated_as_sentinel_codes(code):
    log = pd.DataFrame({"user": 1, "item": range(52), "rating": [1, 2, 3, 4, 5] * 10 + [code] * 2})
    assert get_row_counts(fit_model(log)) == {
        "with a code for a rating": 2,
        "low ratings": 30,
        "kept as positives": 20,
    }


@pytest.mark.parametrize(
    "name", ["NA", "null", "0", "-1", "Guest", "(not set)", "00000000-0000-0000-0000-000000000000"]
)
def test_placeholder_id_is_dropped_only_if_it_dominates(name):
    real_users = pd.DataFrame({"user": [f"u{n % 8}" for n in range(24)], "item": range(24)})
    for rows, kept in ((40, 24), (3, 27)):
        log = pd.concat([real_users, pd.DataFrame({"user": name, "item": range(rows)})])
        assert get_row_counts(fit_model(log))["kept as positives"] == kept


def test_repeats_allows_purchased_items_and_excludes_returned_items():
    for values, is_recommendable in (([1, 1], True), ([1, -1], False)):
        assert (
            "it"
            in get_recommended(
                fit_model(make_pair_history("quantity", *values), repeats=True), "ann"
            )
        ) == is_recommendable
    assert "it" not in get_recommended(
        fit_model(make_pair_history("event", "dislike"), repeats=True), "ann"
    )


def test_note_suggests_repeats_for_frequent_repeat_purchases():
    def has_repeats_note(log, **settings):
        return any("`repeats=True`" in note for note in fit_model(log, **settings).notes)

    assert has_repeats_note(make_pair_history("quantity", 1, 1, 1))
    assert not has_repeats_note(make_pair_history("quantity", 1, 1, 1), repeats=True)
    assert not has_repeats_note(make_pair_history("event", "view", "cart", "buy"))


def test_positives_keep_latest_timestamp_after_save_and_load(tmp_path):
    (model := fit_model(make_pair_history("quantity", 1, 2), count_power=1)).save(
        tmp_path / "model"
    )
    actual = Recommender.load(tmp_path / "model").positives()
    assert actual.equals(model.positives())
    assert actual.iloc[0].to_dict() == {"user": "ann", "item": "it", "weight": 2, "time": 2}


def test_row_counts_sum_to_total_on_real_retail_data(local_data):
    model = fit_model(local_data("online-retail"))
    assert sum(get_row_counts(model).values()) == 541_909
    assert len(model.recommend(17850)) == 10
