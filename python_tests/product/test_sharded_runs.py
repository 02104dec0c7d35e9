"""Multi-rank run directories, used both merged and per shard. Ranks run as threads."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from processes import read_metrics, run_command
from ranks import train_in_threads
from samples import write_log
from servers import serve_model, wait_until

from dclmdb_ext import Recommender, evaluate, recommend, rollback, update
from dclmdb_ext.data.sharding import find_shards
from dclmdb_ext.methods.families import sequential
from dclmdb_ext.persistence.model_file import load_model
from dclmdb_ext.persistence.store.location import locate_store
from dclmdb_ext.persistence.store.records import NewEvent
from dclmdb_ext.runtime.errors import InputError

SHARD_COUNT = 3
pytestmark = pytest.mark.filterwarnings("ignore:removed .* users")


def generate_sequential_log(user_count=150, length=12):
    """Returns a log of consecutive item ids per user, so `blend` adds its sequence components."""
    rng = np.random.default_rng(0)
    users, steps = np.divmod(np.arange(user_count * length), length)
    items = (rng.integers(60, size=user_count)[users] + steps) % 60
    times = 1_700_000_000 + rng.integers(50_000, size=user_count)[users] + 3000 * steps
    return (
        pd.DataFrame({"user": users, "item": items, "time": times})
        .astype({"user": str})
        .assign(user=lambda x: "u" + x["user"], item=lambda x: "i" + x["item"].astype(str))
    )


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    generate_sequential_log().to_csv(log := directory / "log.csv", index=False)
    catalogue = pd.DataFrame({"item": [f"i{x}" for x in range(64)]})
    catalogue.assign(kind=catalogue.index // 8).to_csv(
        items := directory / "items.csv", index=False
    )
    train_in_threads(
        SHARD_COUNT, log, directory / "run", items=items, dim=16, epochs=2, repeats=True
    )
    return directory / "run"


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def get_shard(run, index):
    return run / f"model-{index:05}-of-{SHARD_COUNT:05}.safetensors"


def find_user(shard_index, prefix="u"):
    ids = [f"{prefix}{x}" for x in range(30)]
    return ids[find_shards(ids, SHARD_COUNT).tolist().index(shard_index)]


def sort_lists(lists):
    return lists.sort_values(["user", "rank"], ignore_index=True)[["user", "rank", "item", "score"]]


def assert_shards_match_directory(run):
    parts = [Recommender.load(get_shard(run, x)).recommend(k=3) for x in range(SHARD_COUNT)]
    expected = sort_lists(Recommender.load(run).recommend(k=3))
    pd.testing.assert_frame_equal(sort_lists(pd.concat(parts)), expected, atol=1e-3)
    return expected


def count_rows(path, user):
    return (Recommender.load(path).positives()["user"] == user).sum()


def write_rows(path, *pairs):
    path.write_text("user,item,time\n" + "".join(f"{u},{i},1700090000\n" for u, i in pairs))
    return path


def test_directory_and_shards_give_same_lists(trained_run):
    assert assert_shards_match_directory(trained_run)["user"].nunique() == 150
    metrics = read_metrics(trained_run)
    assert metrics["test"]["next_click_recall@10"] > 0.8
    assert metrics["test"]["ndcg@20"] > 2 * metrics["popular"]["ndcg@20"]
    assert load_model(trained_run / "model.safetensors").cold_start


def test_shard_refuses_user_of_other_shard(trained_run):
    shard = Recommender.load(get_shard(trained_run, 0))
    with pytest.raises(InputError, match="belongs to shard 1 of 3"):
        shard.recommend(find_user(1), unknown="popular")
    with pytest.raises(InputError, match="belongs to shard 2 of 3"):
        shard.recommend_for(["i1"], user=find_user(2))
    assert len(shard.recommend(find_user(0, "new"), 3, unknown="popular")) == 3


def test_evaluate_reproduces_recorded_metrics(trained_run, capsys):
    assert run_command(evaluate, "--model", trained_run, "--json") == 0
    assert json.loads(capsys.readouterr().out)["test"] == pytest.approx(
        read_metrics(trained_run)["test"]
    )
    assert run_command(evaluate, "--model", get_shard(trained_run, 0)) == 2
    assert "is one shard" in capsys.readouterr().err


def test_update_of_directory_rewrites_all_shards_and_rolls_back(run, tmp_path):
    before, user = assert_shards_match_directory(run), find_user(1, "new")
    rows = write_rows(tmp_path / "new.csv", (user, "i1"), (user, "novelty"))
    assert run_command(update, "--model", run, "--data", rows) == 0
    assert count_rows(get_shard(run, 1), user) == 2
    assert "novelty" in load_model(get_shard(run, 0)).item_ids
    assert_shards_match_directory(run)
    assert run_command(rollback, "--model", run) == 0
    pd.testing.assert_frame_equal(assert_shards_match_directory(run), before)


def test_update_of_one_shard_changes_only_its_users(run, tmp_path, capsys):
    user, other, popularity = (
        find_user(0, "new"),
        find_user(1, "new"),
        load_model(get_shard(run, 0)).scorer.popularity,
    )
    pairs = (user, "i20"), (user, "i21"), (user, "novelty"), (other, "i1")
    stale, rows = Recommender.load(run), write_rows(tmp_path / "new.csv", *pairs)
    assert run_command(update, "--model", get_shard(run, 0), "--data", rows) == 0
    assert "1 of users in other shards, 1 of new items" in capsys.readouterr().err
    assert np.array_equal(load_model(get_shard(run, 0)).scorer.popularity, popularity)
    assert (count_rows(run, user), count_rows(run, other)) == (2, 0)
    lists = assert_shards_match_directory(run).query("user == @user")
    assert {"i22", "i23", "i24"} & set(lists["item"])
    with pytest.raises(InputError, match="has changed since"):
        stale.save(run)

    assert run_command(update, "--model", run, "--data", rows) == 0
    model = load_model(run / "model.safetensors")
    counts = model.history.positives.count_per_item(model.shape[1])
    assert counts.sum() == popularity.sum() + 4
    assert model.scorer.statistics.log_popularity == pytest.approx(np.log1p(counts))


def test_each_live_event_is_added_once_by_updates_and_fits(run, trained_run):
    pytest.importorskip("sqlalchemy")
    from dclmdb_ext.persistence.store.event_store import EventStore

    users, path = [find_user(x, "new") for x in (0, 1)], run / "model.safetensors"
    with EventStore(locate_store(path, None), path) as store:
        store.write([[NewEvent(x, "i1") for x in users] + [NewEvent(users[1], "novelty")]], [], 60)
    for target in (get_shard(run, 0), run, get_shard(run, 1)):
        assert run_command(update, "--model", target) == 0

    def count_events():
        model = load_model(path)
        return np.diff(model.event_log.indptr)[np.isin(model.user_ids, users)].tolist()

    assert count_events() == [1, 2]
    train_in_threads(3, trained_run.with_name("log.csv"), run, "overwrite", method="popular")
    assert count_events() == [1, 2]


def test_server_follows_shard_updates_and_deletes_from_all_shards(run, tmp_path):
    pytest.importorskip("sqlalchemy")
    pytest.importorskip("fastapi_offline", reason="the serve extra is not installed")
    user, deleted = find_user(0, "new"), find_user(2)
    with serve_model(run) as whole, serve_model(get_shard(run, 1)) as shard:

        def get_list(server, user):
            return server.http.get("/recommend", params={"user": user}).json()

        assert get_list(whole, find_user(1))["items"] == get_list(shard, find_user(1))["items"]
        assert "belongs to shard 2" in get_list(shard, deleted)["detail"]
        assert get_list(whole, user)["version"] == Recommender.load(run).version
        assert get_list(whole, user)["fallback"]
        rows = write_rows(tmp_path / "new.csv", (user, "i1"))
        assert run_command(update, "--model", get_shard(run, 0), "--data", rows) == 0
        wait_until(lambda: not get_list(whole, user)["fallback"])

        assert shard.http.delete(f"/users/{deleted}").status_code == 200
        wait_until(lambda: get_list(whole, deleted)["fallback"])
        wait_until(lambda: deleted not in load_model(get_shard(run, 2)).user_ids)


def test_refit_on_corrupt_export_is_rejected(run, tmp_path):
    log, before = generate_sequential_log(), get_shard(run, 0).read_bytes()
    log.assign(item="x" + log["item"]).to_csv(path := tmp_path / "corrupt.csv", index=False)
    with pytest.raises(InputError, match="clearly worse"):
        train_in_threads(SHARD_COUNT, path, run, "overwrite", method="popular")
    assert get_shard(run, 0).read_bytes() == before


@pytest.mark.parametrize("shard_index", [None, 0])
def test_deletion_reaches_every_shard_and_version(run, tmp_path, shard_index):
    rows = write_rows(tmp_path / "new.csv", (user := find_user(2), "i63"))
    assert run_command(update, "--model", run, "--data", rows) == 0
    assert (
        run_command(update, "--model", get_shard(run, 2), "--data", write_rows(rows, (user, "i3")))
        == 0
    )
    target = run if shard_index is None else get_shard(run, shard_index)
    assert run_command(update, "--model", target, "--forget", user) == 0
    files = [x for x in run.rglob("*.safetensors") if x.stat().st_size > 1000]
    assert len(files) == 2 * SHARD_COUNT + 1
    assert not [x for x in files if user in load_model(x).user_ids]
    assert assert_shards_match_directory(run)["user"].nunique() == 149


def test_refit_omits_deleted_users_and_replaces_shards(run, trained_run):
    Recommender.load(run).forget(user := find_user(1)).save(run)
    train_in_threads(2, trained_run.with_name("log.csv"), run, "overwrite", method="popular")
    assert sorted(x.name for x in run.glob("model-*")) == [
        f"model-0000{x}-of-00002.safetensors" for x in (0, 1)
    ]
    user_ids = load_model(run / "model.safetensors").user_ids
    assert len(user_ids) == 149 and user not in user_ids


def test_incomplete_or_inconsistent_shards_are_refused(run):
    shard = Recommender.load(get_shard(run, 1))
    for target in (run, get_shard(run, 0)):
        with pytest.raises(InputError, match="shard"):
            shard.save(target, overwrite=True)
    shard.set_rules(deny=["i1"]).save(get_shard(run, 1))
    with pytest.raises(InputError, match="different standing rules"):
        Recommender.load(run)
    get_shard(run, 2).unlink()
    with pytest.raises(InputError, match=r"00002-of-00003\.safetensors is missing"):
        Recommender.load(run)


def test_merged_model_saves_to_one_file(trained_run, tmp_path):
    (model := Recommender.load(trained_run)).save(path := tmp_path / "whole.safetensors")
    pd.testing.assert_frame_equal(Recommender.load(path).recommend(k=3), model.recommend(k=3))


def test_export_writes_one_file_per_shard(trained_run, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert (
            run_command(
                recommend, "--model", trained_run, "-k", 3, "--out", tmp_path / "lists.parquet"
            )
            == 0
        )
    files = list(tmp_path.glob("lists-*-of-00003.parquet"))
    assert len(files) == SHARD_COUNT
    exported = sort_lists(pd.concat(map(pd.read_parquet, files)))
    assert exported["item"].tolist() == assert_shards_match_directory(trained_run)["item"].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dclmdb", "dim": 16, "batch_size": 128, "split": "intervened", "epochs": 20},
        {"method": "softmax", "dim": 16},
        {"method": "pda", "dim": 16, "epochs": 10},
        {"method": "recurrent", "dim": 32, "epochs": 4, "batch_size": 256},
        {"method": "sasrec", "dim": 32, "epochs": 5, "dropout": 0, "blocks": 1},
    ],
    ids=lambda settings: settings["method"],
)
def test_sharded_fit_matches_single_process_recall(tmp_path, monkeypatch, settings):
    """With two sequence windows per batch, one of the three ranks gets none in each step."""
    monkeypatch.setattr(sequential, "MAX_GATHERED_EVENTS", 0)
    log, settings = write_log(tmp_path / "log.csv"), settings | {"refit": False, "dial": 0}
    single, sharded = (train_in_threads(x, log, tmp_path / str(x), **settings) for x in (1, 3))
    assert sharded["settings"] == single["settings"]
    assert sharded["test"]["recall@20"] > 0.95 * single["test"]["recall@20"]
    assert sharded["test"]["recall@20"] > 1.5 * sharded["popular"]["recall@20"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "dclmdb", "backbone": "lightgcn"}, "dclmdb on lightgcn trains in one process"),
        ({"method": "dclmdb", "recipe": "paper"}, "dclmdb on mf trains in one process"),
        ({"method": "ease"}, "ease trains in one process"),
        ({"base": "als"}, "blend on als trains in one process"),
        ({"context_columns": ["country"]}, "`context_columns` needs one process"),
    ],
)
def test_unsupported_settings_are_refused_before_reading(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train_in_threads(2, tmp_path / "missing.csv", tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
