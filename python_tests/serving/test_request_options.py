"""Options and events yield the same list in Python, the CLI, a query string and a JSON body."""

import datetime
import json

import pandas as pd
import pytest
import shop
from processes import run_command
from servers import serve_model

from dclmdb_ext import recommend
from dclmdb_ext.data.event_tables import read_event_records
from dclmdb_ext.inference.options import OPTIONS

# For each option, a Python value and the equivalent CLI arguments.
EXAMPLES = {
    "allow": ([f"i{x}" for x in range(2, 85)], [f"i{x}" for x in range(2, 85)]),
    "deny": (["i9", "i13"], ["i9", "i13"]),
    "where": (
        {"price": {"gte": 2, "lt": 40.5}, "brand": {"not": ["brand 1"]}},
        ["price>=2", "price < 40.5", "brand!=brand 1"],
    ),
    "boost": (
        [{"items": ["i30"], "factor": 50}, {"where": {"labels": "sale"}, "factor": 2.5}],
        ["2.5", "labels=sale", '{"items": ["i30"], "factor": 50}'],
    ),
    "pin": (["i20", "i22", "i24"], ["i20", "i22", "i24"]),
    "max_per": ({"brand": 4}, ["brand=4"]),
    "diversity": (0.4, ["0.4"]),
    "offset": (2, ["2"]),
    "dial": (-0.5, ["-0.5"]),
    "context": ({"shelf": 3}, ["shelf=3"]),
    "max_repeats": (1, ["1"]),
}
EVENTS = [
    {"item": "i2", "event": "view", "time": 9001},
    {"item": "i3", "rating": 1, "time": 9000},
    {"item": "i4", "rating": 5, "time": 8000},
]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    orders, directory = shop.generate_orders(), tmp_path_factory.mktemp("options")
    orders["order_id"] = orders.time % 2 + 1
    orders["rating"] = (orders.time % 9 > 0) * 4 + 1
    model = shop.fit_model(
        "blend",
        orders.assign(shelf=shop.get_departments(orders.item)),
        shop.generate_catalogue().assign(price=lambda x: x.index / 2),
        context_columns=["shelf"],
    )
    model.save(directory)
    with serve_model(directory) as server:
        yield model, directory, server


def read_shell_items(directory, *flags):
    assert (
        run_command(recommend, "--model", directory, "--out", directory / "list.csv", *flags) == 0
    )
    return pd.read_csv(directory / "list.csv").item.tolist()


@pytest.mark.parametrize("kind", ["user", "session", "visitor", "similar"])
def test_request_options_are_consistent_across_interfaces(deployment, kind):
    model, directory, server = deployment
    assert EXAMPLES.keys() == OPTIONS.keys()
    names = [
        x for x in EXAMPLES if kind != "similar" or x not in ("dial", "max_repeats", "context")
    ]
    options = {name: EXAMPLES[name][0] for name in names}
    events = [json.dumps(event) for event in EVENTS]
    request, path, fields, flags = {
        "user": (
            lambda **x: model.recommend("u1", **x),
            "/recommend",
            {"user": "u1"},
            ["--users", "u1"],
        ),
        "session": (
            lambda **x: model.recommend_for(EVENTS, user="u1", **x),
            "/recommend",
            {"user": "u1", "items": EVENTS},
            ["--users", "u1", "--history", *events],
        ),
        "visitor": (
            lambda **x: model.recommend_for([], **x),
            "/recommend",
            {},
            ["--users", "nobody", "--unknown", "popular"],
        ),
        "similar": (
            lambda **x: model.similar_items("i5", **x),
            "/similar",
            {"item": "i5"},
            ["--similar-to", "i5"],
        ),
    }[kind]
    expected = request(**options).item.tolist()
    assert len(expected) == 10 and expected[0] == "i24"

    assert server.http.post(path, json=fields | options).json()["items"] == expected
    query = fields | {name: EXAMPLES[name][1] for name in names}
    query |= {"items": events} if "items" in fields else {}
    assert server.http.get(path, params=query).json()["items"] == expected
    for name in names:
        flags += [f"--{name.replace('_', '-')}", *EXAMPLES[name][1]]
    assert read_shell_items(directory, *flags) == expected


def test_complements_match_python_interface(deployment):
    model, _, server = deployment
    expected = model.recommend_complements(["i1", "i2"], 5, user="u1", where={"price": {"lt": 30}})
    fields = {"items": ["i1", "i2", "x"], "user": "u1", "k": 5}
    for response in (
        server.http.post("/complements", json=fields | {"where": {"price": {"lt": 30}}}),
        server.http.get("/complements", params=fields | {"where": "price<30"}),
    ):
        assert response.json()["items"] == expected.item.tolist()
        assert response.json()["unknown_items"] == ["x"]
    assert "`items` is required" in server.http.get("/complements").json()["detail"]


def test_cli_reads_events_from_table(deployment, tmp_path):
    model, directory, _ = deployment
    expected = model.recommend_for(EVENTS).item.tolist()
    assert expected != model.recommend_for([event["item"] for event in EVENTS]).item.tolist()
    table = pd.DataFrame(EVENTS)
    table.rename(columns=str.title).to_csv(tmp_path / "events.csv", index=False, sep=";")
    table.to_parquet(tmp_path / "events.parquet")
    table.to_json(tmp_path / "events.jsonl", orient="records", lines=True)
    for path in tmp_path.iterdir():
        assert read_shell_items(directory, "--events", path) == expected


@pytest.mark.parametrize(
    ("name", "words", "value", "message"),
    [
        ("where", ["price=<5"], {"price": "<5"}, "write a comparison"),
        ("where", ["price<cheap"], {"price": {"lt": "cheap"}}, "needs a number"),
        ("boost", ["labels=sale"], [{"where": {"labels": "sale"}}], "factor"),
        ("boost", ["0", "labels=sale"], [{"where": {"labels": "sale"}, "factor": 0}], "1e-09"),
        ("diversity", ["2"], 2, "from 0 to 1"),
        ("offset", ["x"], "x", "an integer"),
    ],
)
def test_errors_name_field_on_every_interface(deployment, capsys, name, words, value, message):
    _, directory, server = deployment
    for response in (
        server.http.get("/recommend", params={name: words}),
        server.http.post("/recommend", json={name: value}),
    ):
        detail = response.json()["detail"]
        assert response.status_code == 422 and f"`{name}`" in detail and message in detail
    assert run_command(recommend, "--model", directory, f"--{name}", *words) == 2
    error = capsys.readouterr().err
    assert f"--{name}" in error and message in error


@pytest.mark.parametrize(
    "event",
    [{"item": "i1", "stars": 5}, {"item": "i1", "rating": 10**400}, {"item": ["i1"]}, ["i1"], None],
)
def test_invalid_event_returns_client_error(deployment, event):
    assert deployment[2].http.post("/recommend", json={"items": [event]}).status_code == 422


def test_unknown_pins_and_boosted_items_are_reported(deployment):
    body = {"item": "i1", "pin": ["x", "i2"], "boost": [{"items": ["y"], "factor": 2}]}
    content = deployment[2].http.post("/similar", json=body).json()
    assert (content["unknown_pin"], content["unknown_boost"]) == (["x"], ["y"])


def test_event_table_may_have_local_dates_and_empty_cells(tmp_path):
    (path := tmp_path / "events.csv").write_text(
        "item;rating;time;\ni1;4,5;14.03.2026;\n;;;\ni2;;;\n"
    )
    assert read_event_records(path) == [
        {"item": "i1", "rating": 4.5, "time": datetime.datetime(2026, 3, 14)},
        {"item": "i2", "rating": None, "time": None},
    ]
