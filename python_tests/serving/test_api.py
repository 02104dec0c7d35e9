"""The server's responses, input validation and authentication."""

import re
from pathlib import Path

import pytest
from processes import run_command

from dclmdb_ext import InputError, serve
from dclmdb_ext.serving.options import ServerOptions

JSON = {"content-type": "application/json"}


def assert_response_matches(response, expected):
    content = response.raise_for_status().json()
    assert (
        content["items"] == expected["item"].tolist()
        and content["titles"] == expected["title"].tolist()
    )
    assert content["scores"] == pytest.approx(expected["score"].tolist(), abs=1e-5)
    return content


def test_recommendations_match_python_api(server, model, markup):
    get, post = server.http.get, server.http.post
    assert not assert_response_matches(get("/recommend?user=u1&k=5"), model.recommend("u1", 5))[
        "fallback"
    ]
    assert_response_matches(
        get("/recommend", params={"user": markup, "dial": 2}), model.recommend(markup, dial=2)
    )
    assert_response_matches(get("/recommend?user=u1&k=1000"), model.recommend("u1", 1000))
    assert_response_matches(get("/similar?item=i81&k=3"), model.similar_items("i81", 3))
    filters = {"user": "u2", "k": 4, "deny": ["i2"], "dial": 1, "where": {"labels": ["gift"]}}
    for extra_filters in ({}, {"max_per": {"category": 1}}, {"allow": []}):
        response = post(
            "/recommend", json={"items": ["i1", "new-item"], **filters, **extra_filters}
        )
        content = assert_response_matches(
            response, model.recommend_for(["i1"], **filters, **extra_filters)
        )
        assert content["unknown_items"] == ["new-item"]


def test_unknown_item_ids_are_reported(server):
    body = {"items": ["i1", "x"], "allow": ["i2", "i3", 7], "deny": ["I2", "i3", "y"]}
    expected = {"unknown_items": ["x"], "unknown_allow": [7], "unknown_deny": ["I2", "y"]}
    for route in ("/recommend", "/explore/list"):
        response = server.http.post(route, json=body).json()
        assert len(response["items"]) == 1 and {key: response[key] for key in expected} == expected
    for route in ("/explain", "/explore/why"):
        response = server.http.post(route, json={"item": "i9", "items": ["i1", "x"]}).json()
        assert response["unknown_items"] == ["x"]


def test_unknown_user_receives_fallback_ranking(server, model):
    for response in (
        server.http.get("/recommend?user=nobody"),
        server.http.get("/recommend"),
        server.http.post("/recommend", json={}),
        server.http.post("/recommend", content=r'{"user": 7, "items": ["\ud800"]}', headers=JSON),
    ):
        assert assert_response_matches(response, model.recommend_for([]))["fallback"]


def test_scores_and_explanations_match_python_api(server, model):
    content = server.http.post("/score", json={"user": "u1", "items": ["i9", "i80"]}).json()
    assert content["scores"] == pytest.approx(model.score("u1", ["i9", "i80"]).tolist())
    content = server.http.post("/explain", json={"user": "u1", "item": "i9"}).json()
    expected = model.explain("u1", "i9")
    assert content["parts"] == pytest.approx(expected.parts)
    assert dict(zip(content["items"], content["scores"], strict=True)) == pytest.approx(
        expected.items
    )
    fallback_content = server.http.post("/explain", json={"user": "nobody", "item": "i9"}).json()
    assert fallback_content["fallback"] and not content["fallback"]


@pytest.mark.parametrize(
    ("path", "body", "status", "message_pattern"),
    [
        ("/similar", None, 422, "`item` is required"),
        ("/recommend?user=u1&user=u2", None, 422, "`user` is given 2 times"),
        ("/recommend?user=u1&k=0", None, 422, "`k` .* from 1 to 1,000"),
        ("/recommend?user=u1&k=1001", None, 422, "`k` .* from 1 to 1,000"),
        ("/recommend?user=u1&dial=nan", None, 422, "dial"),
        ("/recommend?user=u1&denied=i1", None, 422, "'denied' is not one of"),
        ("/similar?item=nothing", None, 404, "unknown item 'nothing'"),
        ("/recommend", "{", 422, "must be JSON"),
        ("/recommend", "", 422, "body"),
        ("/recommend", "[]", 422, "body"),
        ("/recommend", b"\xff\xfe\xfd", 400, "body"),
        ("/recommend", '{"dial": NaN}', 422, "dial"),
        ("/recommend", '{"user": true}', 422, "user"),
        ("/recommend", '{"k": true}', 422, "k"),
        ("/recommend", '{"items": "i1"}', 422, "items: .* list"),
        ("/recommend", f'{{"items": {[1] * 1001}}}', 422, "items: .* 1000"),
        ("/recommend", f'{{"deny": {[1] * 10_001}}}', 422, "`deny` .* 10,000"),
        ("/recommend", '{"allow": ["nothing"]}', 404, "none of the items"),
        ("/recommend", '{"where": {"colour": "red"}}', 422, "'colour'"),
        ("/recommend", '{"max_per": {"brand": 0}}', 422, "max_per"),
        ("/recommend", " " * (2**20 + 1), 413, "1,048,576 bytes"),
        ("/score", '{"user": "nobody", "items": ["i1"]}', 404, "unknown user"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_request_returns_descriptive_error(server, path, body, status, message_pattern):
    response = server.http.request(
        "GET" if body is None else "POST", path, content=body, headers=JSON
    )
    assert response.status_code == status and re.search(message_pattern, response.json()["detail"])


@pytest.mark.parametrize("depth", [20_000, 500_000])
def test_deeply_nested_body_returns_client_error(server, depth):
    """The status depends on whether the JSON parser exhausts the stack."""
    for body in ("[" * depth, '{"items": ' + "[" * depth + "]" * depth + "}"):
        response = server.http.post("/recommend", content=body, headers=JSON)
        assert response.status_code in (400, 422) and re.search(
            "body|items", response.json()["detail"]
        )


def test_chunked_body_is_limited_and_content_type_is_required(server):
    assert (
        server.http.post("/recommend", content=iter([b" " * 2**16] * 17), headers=JSON).status_code
        == 413
    )
    response = server.http.post("/recommend", content="{}", headers={"content-type": "text/plain"})
    assert response.status_code == 422 and "Content-Type" in response.json()["detail"]


def test_health_docs_and_metrics_routes_report_server_state(server, model_file):
    get = server.http.get
    health = get("/health").json()
    assert health["model"] == str(model_file) and health["problem"] is None
    assert (health["method"], health["users"], health["items"]) == ("blend", 240, 88)
    assert {"get", "post"} == get("/openapi.json").json()["paths"]["/recommend"].keys()
    links = re.findall(r'(?:src|href)="([^"]+)"', get("/docs").text)
    assert len(links) >= 2 and all(link.startswith("/") and get(link).is_success for link in links)

    def read_counters():
        pattern = r'dclmdb_request_seconds_count\{route="/recommend",status="200"\} (\d+)'
        return [
            int(x)
            for x in re.findall(
                rf"(?:{pattern[:-6]}|\ndclmdb_fallbacks_total) (\d+)", get("/metrics").text
            )
        ]

    get("/recommend?user=u1"), get("/private-path")
    before = read_counters()
    get("/recommend?user=u1"), get("/recommend?user=private-name")
    assert read_counters() == [before[0] + 2, before[1] + 1]
    assert "private" not in get("/metrics").text + server.log


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_server_runs_without_torch(server, kernels):
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:80", "LOCALHOST", "[::1]:8000", "127.0.0.1")),
        *(
            (host, 400)
            for host in ("shop.test", "localhost.shop.test", "127.0.0.1.shop.test:80", "")
        ),
    ],
)
def test_foreign_hosts_and_origins_are_rejected(server, host, status):
    for path in ("/recommend?user=u1", "/health"):
        response = server.http.get(path, headers={"host": host, "origin": "https://shop.test"})
        assert response.status_code == status
        assert "access-control-allow-origin" not in response.headers


def test_routes_with_user_data_require_token(authenticated_server, token):
    get, valid_headers = authenticated_server.http.get, {"authorization": f"Bearer {token}"}
    for path in ("/recommend?user=u1", "/similar?item=i1", "/metrics", "/explore/find?kind=user"):
        for invalid_value in ("", "Bearer", f"Bearer {token[:-1]}", f"Basic {token}"):
            assert get(path, headers={"authorization": invalid_value}).status_code == 401
        assert get(path, headers=valid_headers).status_code == 200
    for path in ("/recommend", "/score", "/explain", "/explore/list", "/explore/why"):
        assert authenticated_server.http.post(path, json={}).status_code == 401
    assert (
        get("/health").json() == {"status": "ok"}
        and "model" in get("/health", headers=valid_headers).json()
    )
    assert get("/").is_success and token not in authenticated_server.log


def test_allowed_hosts_and_origins_are_accepted(authenticated_server):
    get = authenticated_server.http.get
    assert get("/health", headers={"host": "shop.test:443"}).is_success
    assert get("/health", headers={"host": "other.test"}).status_code == 400
    for origin, allowed in (
        ("https://shop.test", "https://shop.test"),
        ("https://other.test", None),
    ):
        headers = get("/health", headers={"origin": origin}).headers
        assert headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"host": host}, "needs a bearer token") for host in ("0.0.0.0", "::", "", "shop.test")),
        ({"allowed_origins": ("*",)}, "without a token"),
        ({"token": ""}, "at least 16"),
        ({"token": "short"}, "at least 16"),
        ({"workers": 0}, "--workers"),
    ],
)
def test_unsafe_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        ServerOptions("model", **options).validate()


def test_startup_errors_exit_before_binding_port(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("DCLMDB_TOKEN", raising=False)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_, **__: pytest.fail("the server started"))
    (tmp_path / "model.safetensors").write_text("not a model")
    for flags, message in ([], "damaged"), (["--host", "0.0.0.0"], "bearer token"):
        assert run_command(serve, "--model", tmp_path, *flags) == 2
        assert message in capsys.readouterr().err
