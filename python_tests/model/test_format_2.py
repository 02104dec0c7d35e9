"""Models saved by release 0.2.0 reproduce the results recorded with that release."""

import json
import re
from pathlib import Path

import pytest
from processes import run_command
from recorded_results import collect_results, collect_results_after_update

from dclmdb_ext import Recommender, evaluate

FIXTURES = Path(__file__).with_name("format_2")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
STORED_KINDS = {
    *("model", "origin", "ledger", "dial", "history", "entries", "rows", "rules", "event", "scale"),
    *("vectors", "one list", "trend", "summed", "neighbours", "catalogue", "column", "dict"),
    *("two stages", "evidence", "ranker", "shape", "debut", "likeness"),
    *("refined", "turned sum", "sphere steps", "newton steps"),
}


def assert_results_match(actual, expected, path="results", checks_ids=True):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for name, value in expected.items():
            assert_results_match(actual[name], value, f"{path}.{name}", checks_ids)
    elif path.endswith(("ids", "titles")):
        assert actual == expected or not checks_ids, path
    else:
        assert actual == pytest.approx(expected, rel=2e-4, abs=2e-4), path


@pytest.fixture(params=["original", "saved_again"])
def load_fixture(request, tmp_path):
    def load_fixture_model(name):
        model = Recommender.load(FIXTURES / f"{name}.safetensors")
        if request.param == "original":
            return model
        model.save(tmp_path / "model.safetensors")
        return Recommender.load(tmp_path / "model.safetensors")

    return load_fixture_model


def test_fixtures_cover_every_stored_kind():
    contents = b"".join(path.read_bytes() for path in FIXTURES.glob("*.safetensors"))
    kinds = re.findall(rb'\$kind\\": \\"([a-z ]+)', contents)
    assert {kind.decode() for kind in kinds} == STORED_KINDS


@pytest.mark.parametrize("name", EXPECTED)
def test_requests_match_release(load_fixture, name):
    entry = EXPECTED[name]
    assert_results_match(collect_results(load_fixture(name), entry["queries"]), entry["results"])


@pytest.mark.parametrize("name", [name for name in EXPECTED if "updated" in EXPECTED[name]])
def test_update_matches_release(load_fixture, name):
    entry = EXPECTED[name]
    results = collect_results_after_update(load_fixture(name), entry["queries"])
    # Release 0.2.0 extrapolated the prior of `popular`, so rounding errors determined the order of
    # tied items. Item ids are therefore not compared for that method.
    assert_results_match(results, entry["updated"], checks_ids=name != "popular")


def test_deleted_user_is_excluded_from_updates(load_fixture):
    model, queries = load_fixture("blend_forgotten"), EXPECTED["blend_forgotten"]["queries"]
    assert "u7" in queries["update"]["user"]
    collect_results_after_update(model, queries)
    assert "u7" not in set(model.positives()["user"])


def test_evaluation_matches_release(capsys):
    path = FIXTURES / "blend_tested.safetensors"
    assert run_command(evaluate, "--model", path, "--data", FIXTURES / "log.csv", "--json") == 0
    metrics, expected = (
        json.loads(capsys.readouterr().out)["test"],
        EXPECTED["blend_tested"]["test"],
    )
    assert_results_match({name: metrics[name] for name in expected}, expected)
