"""`POST /events` and `DELETE /users/{user}` on a running server."""

import shutil
from unittest import mock

import pandas as pd
import pytest
from live_requests import get_list, post_events, read_metric, read_version
from servers import serve_model, wait_until

from dclmdb_ext import InputError, Recommender, rollback, update
from dclmdb_ext.persistence.model_file import load_model
from dclmdb_ext.serving.event_schemas import parse_event_batch

TOKEN = "a-token-for-these-tests"


@pytest.fixture(scope="module")
def server(shop_model, tmp_path_factory):
    shop_model.save(directory := tmp_path_factory.mktemp("served"))
    with serve_model(directory, "--max-event-rate", "1", DCLMDB_TOKEN=TOKEN) as server:
        server.http.headers["authorization"] = f"Bearer {TOKEN}"
        assert not get_list(server, "u1")["fallback"]
        assert [path.name for path in directory.iterdir()] == ["model.safetensors"]
        yield server


def test_stored_events_and_request_events_yield_identical_recommendations(server, shop_model):
    events = [{"item": "i2", "event": "purchase"}, {"item": "i6", "event": "dislike"}]
    for user in ("u1", "new visitor"):
        before = get_list(server, user)
        response = post_events(server, *({"user": user, **event} for event in events))
        assert response.json()["stored"] == 2
        after, expected = get_list(server, user), shop_model.recommend_for(events, user=user)
        assert after["items"] == expected["item"].tolist() != before["items"]
        assert not after["fallback"] and "request_id" not in after
        body = {"user": user, "items": after["items"]}
        scores = server.http.post("/score", json=body).json()["scores"]
        assert scores == pytest.approx(after["scores"], abs=1e-4)


def test_events_apply_in_timestamp_order(server):
    late, early = {"time": "2026-03-02T10:00:00+02:00"}, {"time": 1_772_400_000_000}
    post_events(server, {"user": "late", "item": "i2", "event": "dislike", **late})
    post_events(server, {"user": "late", "item": "i2", "event": "like", **early})
    assert get_list(server, "late")["fallback"]


def test_event_response_reports_duplicates_and_unknown_items(server):
    events = [{"user": 7, "item": "i3", "event_id": 1}, {"user": " 7", "item": "unlisted"}]
    assert post_events(server, *events).json()["unknown_items"] == ["unlisted"]
    again = post_events(server, events[0] | {"user": "7.0", "event_id": "1"}, events[1]).json()
    assert (again["stored"], again["duplicates"]) == (0, 2)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"item": None}, "events[1].item"),
        ({"user": " "}, "blank"),
        ({"user": "a\0b"}, "NUL"),
        ({"user": "x" * 257}, "256"),
        ({"user": True}, "events[1].user"),
        ({"itme": "i1"}, "events[1].itme"),
        ({"event": "teleport"}, "events[1]: unknown event 'teleport'"),
        ({"rating": 5}, "rating"),
        ({"time": "yesterday"}, "ISO 8601"),
        ({"time": "2199-01-01"}, "2199"),
        ({"time": 12}, "1980"),
    ],
)
def test_invalid_event_batch_is_rejected_atomically(server, fields, cause):
    valid = {"user": "refused", "item": "i1"}
    response = post_events(server, valid, valid | fields)
    assert response.status_code == 422 and cause in response.json()["detail"]
    assert get_list(server, "refused")["fallback"]


def test_write_routes_require_token_and_reject_cross_origin_requests(server):
    event = {"user": "forged", "item": "i1"}
    for headers, status in [
        ({"authorization": ""}, 401),
        ({"origin": "https://elsewhere.test"}, 403),
        ({"origin": "null"}, 403),
    ]:
        assert post_events(server, event, headers=headers).status_code == status
        assert server.http.delete("/users/u2", headers=headers).status_code == status
    assert post_events(server, event, headers={"content-type": "text/plain"}).status_code == 422
    assert get_list(server, "forged")["fallback"] and not get_list(server, "u2")["fallback"]


def test_event_batch_size_and_rate_are_limited(server):
    events = [{"user": "busy", "item": "i1"}]
    assert "1000" in post_events(server, *events * 1001).json()["detail"]
    assert post_events(server, *events * 600).status_code == 200
    response = post_events(server, *events * 600)
    assert response.status_code == 429 and int(response.headers["retry-after"]) > 100


def test_metrics_count_empty_lists_and_coverage(server):
    assert get_list(server, "u3", where="category=none")["items"] == []
    assert read_metric(server, "empty_lists_total") == 1
    assert 0 < read_metric(server, "coverage") < 1
    get_list(server, "stranger", k=88)
    assert read_metric(server, "coverage") == 1
    assert 0 < read_metric(server, "model_age_seconds") < 3600


def count_rows(directory, user):
    model = load_model(directory / "model.safetensors")
    return len(model.event_log.take_users((model.user_ids == user).nonzero()[0]).items)


def test_events_apply_once_across_reloads_and_deletion_propagates_to_hosts(
    run_directory, database, tmp_path
):
    """Two servers simulate two hosts, each with its own copy of the run directory."""
    user, flags = "private-person", ["--database", database]
    shutil.copytree(run_directory, other_directory := tmp_path / "other")
    with (
        serve_model(run_directory, *flags) as server,
        serve_model(other_directory, *flags) as other,
    ):

        def swap_model(command):
            version = read_version(server)
            assert command.main(["--model", str(run_directory), *flags * (command is update)]) == 0
            wait_until(lambda: read_version(server) != version)

        post_events(server, {"user": user, "item": "i2"})
        assert get_list(other, user) == get_list(server, user)
        assert not get_list(other, user)["fallback"]
        assert read_metric(server, "pending_events") == 1 and read_metric(
            server, "event_lag_seconds"
        )

        swap_model(update)
        assert count_rows(run_directory, user) == 1 and read_metric(server, "pending_events") == 0
        expected = Recommender.load(run_directory).recommend(user)
        assert get_list(server, user)["scores"] == pytest.approx(expected["score"].tolist())
        assert post_events(other, {"user": user, "item": "i2"}).json()["duplicates"] == 1
        post_events(other, {"user": user, "item": "i6"})
        swap_model(update)
        swap_model(rollback)
        assert count_rows(run_directory, user) == 1 and read_metric(server, "pending_events") == 1
        assert "i6" not in get_list(server, user, k=88)["items"]
        swap_model(update)
        assert count_rows(run_directory, user) == 2

        assert server.http.delete(f"/users/{user}").json()["deleted"]
        assert other.http.delete("/users/u1").status_code == 200
        for host in (other, server):
            assert get_list(host, user)["fallback"] and get_list(host, "u1")["fallback"]
            assert post_events(host, {"user": user, "item": "i1"}).json()["of_deleted_users"] == 1
        paths = [*run_directory.rglob("*.safetensors"), other_directory / "model.safetensors"]
        wait_until(lambda: not any({user, "u1"} & set(load_model(x).user_ids) for x in paths))
        assert len(paths) == 5 and "s3cret" not in server.log
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if user.encode() in path.read_bytes()]


def test_text_item_is_rejected_if_model_has_integer_ids():
    model = Recommender("popular").fit(pd.DataFrame({"user": [1, 2], "item": [3, 4]}))
    served = mock.Mock(engine=model.engine, normalize_user=str)
    assert parse_event_batch(b'{"events": [{"user": 1, "item": "5"}]}', served)[0].item_id == "5"
    with pytest.raises(InputError, match=r"must be an integer.*'undefined'"):
        parse_event_batch(b'{"events": [{"user": 1, "item": "undefined"}]}', served)
