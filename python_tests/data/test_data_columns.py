"""Column inference, and parsing of cells as ids, numbers, timestamps and lists."""

import numpy as np
import pandas as pd
import pytest
from fitted_models import fit_model, get_weights

from dclmdb_ext import InputError, read_interactions


def make_log_with_column(name, values):
    return pd.DataFrame({"buyer_id": "a", "product_id": list("wxyz"), name: values})


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [
        ("review_score", [5, 1, 2, 4], "wz"),
        ("Product Rating", [5, 1, 2, 4], "wz"),
        ("EVENT_VALUE", [5, 1, 2, 4], "wz"),
        ("Feedback", [1, 0, 0, 1], "wz"),
        ("is_click", [True, False, False, True], "wz"),
        ("Lineitem quantity", [3, 0, 0, 90], "wz"),
        ("fraud_score", [5, 1, 2, 4], "wxyz"),
        ("item_weight", [5, 0, 2, 4], "wxyz"),
        ("rating_count", [5, 1, 0, 4], "wxyz"),
        ("avg_rating", [5, 1, 2, 4], "wxyz"),
        ("feedback", ["too small", "came late", "lovely thing", "meh"], "wxyz"),
        ("sentiment", ["positive", "negative", "negative", "positive"], "wxyz"),
    ],
)
def test_feedback_column_is_inferred_from_name_and_values(name, values, kept):
    assert "".join(fit_model(make_log_with_column(name, values)).positives()["item"]) == kept


@pytest.mark.parametrize(
    "log",
    [
        make_log_with_column("review_score", [731, 12, 88, 402]),
        make_log_with_column("match_score", [5, 1, 2, 4]),
        make_log_with_column("quantity", 1).assign(rating=[5, None, None, None]),
    ],
)
def test_ambiguous_feedback_column_raises_error(log):
    with pytest.raises(InputError, match=r"is ambiguous.*rating_column"):
        fit_model(log)
    assert len(get_weights(log, rating_column="none")) == 4


def test_summary_lists_used_and_unused_columns(write_file):
    log = write_file(
        "event_date,event_timestamp,event_name,user_pseudo_id,Variant SKU,signup_date\n"
        "20250501,1746093600000000,view_item,10.5,G1,2020-01-01\n"
    )
    summary = fit_model(log).notes[0].partition(": ")[2].replace("column ", "")
    assert summary == (
        "users from 'user_pseudo_id', items from 'Variant SKU', events from 'event_name', "
        "times from 'event_timestamp'. Left out 'event_date', 'signup_date'."
    )


def test_id_inference_ignores_date_columns_and_is_reported(write_file):
    log = write_file("2025-05-01,ann,pen\n2025-05-02,bob,ink\n")
    assert list(get_weights(log)) == ["ann pen", "bob ink"]
    assert any("'ann', 'bob' were taken for users" in note for note in fit_model(log).notes)
    with pytest.raises(InputError, match="holds dates"):
        fit_model(log, user_column="1")


def test_wide_headerless_file_requires_only_id_column_settings(write_file):
    log = write_file("1,70,900,pv,1511544070\n1,71,900,buy,1511544099\n")
    with pytest.raises(InputError, match="user_column"):
        fit_model(log)
    actual = fit_model(log, user_column="1", item_column="2").positives()
    assert actual[["weight", "time"]].to_numpy().tolist() == [[1, 1511544070], [4, 1511544099]]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("date,time", ["2025-05-13,21:30:00", "2025-05-04,00:10:00"]),
        ("Order Time,Order Date", ["9:30 PM,5/13/2025", "12:10 AM,5/4/2025"]),
        ("event_time", ["2025-05-13 21:30:00 UTC", "2025-05-04 00:10:00.000000 UTC"]),
        ("Created at", ["2025-05-13 17:30:00 -0400", "2025-05-04 02:10:00 +0200"]),
        ("date", ["5/13/25 9:30 PM", "5/4/25 12:10 AM"]),
        ("date", ["13-May-25 21:30", "04-May-25 00:10"]),
        ("order_date", ['"May 13, 2025 21:30"', '"May 4, 2025 00:10"']),
        ("date", ["13.05.2025 21:30", "04.05.2025 00:10"]),
    ],
)
def test_exported_time_formats_are_parsed(write_file, header, cells):
    log = write_file(f"user,item,{header}\n" + "".join(f"a,x,{cell}\n" for cell in cells))
    times = read_interactions(log)["time"]
    assert list(map(str, times)) == ["2025-05-13 21:30:00", "2025-05-04 00:10:00"]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("25/05/13", "25/05/14", "is ambiguous.*time_format"),
        ("1746093600", "1746093600000", "line 3.*is not in seconds"),
        ("2025-05-13", "", "line 3.*an empty cell is not a time"),
    ],
)
def test_invalid_timestamps_raise_error(write_file, first, second, cause):
    with pytest.raises(InputError, match=f"{cause}.*time_column='none'"):
        fit_model(log := write_file(f"user,item,date\na,x,{first}\na,y,{second}\n"))
    assert list(fit_model(log, time_column="none").positives()) == ["user", "item", "weight"]


def test_day_month_ambiguous_dates_do_not_set_update_time_format(write_file):
    model = fit_model(write_file("user,item,date\na,x,01/01/2026\nb,y,02/02/2026\n"))
    with pytest.raises(InputError, match="time_format"):
        model.update(write_file("user,item,date\na,y,03/04/2026\n", "later.csv"))


@pytest.mark.parametrize("header", ["date", "Purchase Date", "created_at"])
def test_spreadsheet_serial_dates_become_dates(write_file, header):
    model = fit_model(write_file(f"user,item,{header}\na,x,45658\nb,y,45659.75\n"))
    model = model.update(write_file(f"user,item,{header}\nc,x,45660\n", "numbers.csv"))
    model = model.update(write_file(f"user,item,{header}\nd,x,2025-01-04\n", "dates.csv"))
    expected = ["2025-01-01 00:00", "2025-01-02 18:00", "2025-01-03 00:00", "2025-01-04 00:00"]
    assert model.positives()["time"].tolist() == list(map(pd.Timestamp, expected))


def test_first_row_with_missing_value_is_not_header(write_file):
    assert list(get_weights(write_file("ann,pen,n/a\nann,ink,5\nbob,pen,4\n"))) == [
        "ann ink",
        "bob pen",
    ]


def test_three_decimal_digits_among_integers_raise_ambiguity_error(write_file):
    with pytest.raises(InputError, match="`decimal"):
        fit_model(write_file("user,item,qty\na,x,1.200\na,y,3\n"))
    assert (
        read_interactions(write_file("user,item,qty\na,x,1.200\na,y,3.000\n"))["count"].sum() == 4.2
    )


def test_thousands_separators_and_decimal_commas_are_parsed(write_file):
    flags = {"user_column": "Client", "item_column": "Réf", "rating_column": "Nombre"}
    log = write_file("Client;Réf;Nombre\nk;a;3.400\nk;b;7\nk;c;1,5\n")
    assert read_interactions(log, **flags)["count"].tolist() == [3400, 7, 1.5]
    log = write_file("Client;Réf;Nombre\nk;a;3.400\nk;b;7\n")
    with pytest.raises(InputError, match=r"'3\.400'.*`decimal"):
        read_interactions(log, **flags)
    assert read_interactions(log, **flags, decimal="comma")["count"].tolist() == [3400, 7]


@pytest.mark.parametrize("name", [1201, "1201", 1201.0, "1201.0", np.int32(1201)])
def test_float_formatted_ids_match_integer_requests(write_file, name):
    model = fit_model(write_file("user,item\n1201.0,a\n,b\n1300.0,b\n"))
    assert model.recommend(name)["item"].tolist() == ["b"]


def test_float_and_integer_ids_match_across_files(write_file):
    write_file("user,item\n7,a\n", "days/1.csv")
    assert list(get_weights(write_file("user,item\n7.0,b\n,c\n", "days/2.csv").parent)) == [
        "7 a",
        "7 b",
    ]


@pytest.mark.parametrize("separator", [" ", "|", ", "])
def test_delimited_cell_requires_list_separator(write_file, separator):
    log = write_file("user\titem\na\ti1 i2 i3\nb\ti2 i4\nc\ti1 i4 i5 i6\n".replace(" ", separator))
    with pytest.raises(InputError, match=r"lists of items.*list_separator"):
        fit_model(log)
    assert len(get_weights(log, list_separator=separator.strip() or "space")) == 9
    assert len(get_weights(log, list_separator="none")) == 3


def test_multi_word_titles_are_not_split_as_lists(write_file):
    titles = ["The Big Sleep", "Heat", "Out of the Past", "The Third Man", "Key Largo"]
    assert len(get_weights(write_file("user,item\n" + "".join(f"a,{x}\n" for x in titles)))) == 5


@pytest.mark.parametrize("kind", ["frame", "csv", "json", "parquet"])
def test_typed_and_bracketed_lists_are_split_by_default(tmp_path, kind):
    log = pd.DataFrame({"user": list("abc"), "items": [["salt, fine", "oil"], [], ["oil"]]})
    if kind != "frame":
        getattr(log, f"to_{kind}")(log := tmp_path / f"log.{kind}")
    assert set(get_weights(log)) == {"a salt, fine", "a oil", "c oil"}
