"""Requests that the tests of live events share."""

import re


def post_events(server, *events, **options):
    return server.http.post("/events", json={"events": list(events)}, **options)


def get_list(server, user, **parameters):
    """Requests recommendations on a new connection, so that any worker may handle the request."""
    response = server.http.get(
        "/recommend", params={"user": user, **parameters}, headers={"connection": "close"}
    )
    assert response.status_code == 200, response.text
    return response.json()


def read_metric(server, name):
    return float(re.search(rf"^dclmdb_{name} (.*)", server.http.get("/metrics").text, re.M)[1])


def read_version(server):
    return server.http.get("/health").json()["version"]
