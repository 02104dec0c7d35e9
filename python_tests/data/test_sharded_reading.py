"""The union of the ranks' shards equals the single-process split. Ranks run as threads."""

import numpy as np
import pandas as pd
import pytest

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.data.sharding import find_shards
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.process_group import run_in_threads

RANK_COUNT = 3


def generate_log(row_count=3000):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": rng.integers(1, 200, row_count),
            "item": (400 * rng.random(row_count) ** 3).astype(int),
            "timestamp": 1_700_000_000 + 1000 * rng.permutation(row_count),
        }
    )


def load_shards(path, **settings):
    def load_shard(group):
        split = load_split(str(path), DataSettings(**settings), 0, group=group)
        # Caches the values that require collectives, while all ranks are still running.
        assert split.describe() and split.fingerprint
        return split

    return run_in_threads(load_shard, RANK_COUNT)


def list_rows(*splits):
    return sorted(
        row
        for split in splits
        for row in zip(
            split.user_ids[split.event_log.get_row_indices()].tolist(),
            split.item_ids[split.event_log.items].tolist(),
            split.event_log.times.tolist(),
            split.event_log.get_roles(split.preprocessing).tolist(),
            split.labels.tolist(),
            strict=True,
        )
    )


def add_rare_event(log):
    return log.assign(event=["purchase", *["view"] * (len(log) - 1)])


def add_placeholder_and_misdated_rows(log):
    log.loc[:400, "user"] = 0
    log.loc[500, ["item", "timestamp"]] = 999, 4_000_000_000
    return log


def keep_user_on_one_order_line(log):
    log["order_id"] = 1 + log.index // 3
    log["user"] = log["user"].astype(str).where(log.index % 3 == 1, "")
    log.loc[:8, "user"] = ""  # guest orders, which have no user id
    return log


@pytest.mark.filterwarnings("ignore:rows were skipped")
@pytest.mark.parametrize(
    ("suffix", "transform", "settings"),
    [
        ("csv", add_rare_event, {}),
        ("parquet", lambda log: log.astype({"user": float}), {"k_core": 5}),
        ("csv", lambda log: log.assign(rating=log.index % 5 + 1), {"split": "leave-one-out"}),
        ("csv", add_placeholder_and_misdated_rows, {}),
        ("csv", keep_user_on_one_order_line, {"split": "time"}),
    ],
)
def test_shards_add_up_to_single_process_split(tmp_path, suffix, transform, settings):
    getattr(transform(generate_log()), f"to_{suffix}")(
        path := tmp_path / f"log.{suffix}", index=False
    )
    shards, expected = (
        load_shards(path, **settings),
        load_split(str(path), DataSettings(**settings), 0),
    )
    assert list_rows(*shards) == list_rows(expected)
    for rank, shard in enumerate(shards):
        assert set(find_shards(shard.user_ids.tolist(), RANK_COUNT)) == {rank}
        assert shard.item_ids.tolist() == expected.item_ids.tolist()
        assert shard.preprocessing == expected.preprocessing
        assert shard.describe() == expected.describe()
        row_counts = [next(x for x in s.notes if x.startswith("Of ")) for s in (shard, expected)]
        assert set(row_counts[0].splitlines()) == set(row_counts[1].splitlines())


def test_tied_times_are_divided_between_parts(tmp_path):
    log = generate_log().assign(timestamp=lambda x: x["timestamp"] // 10**6)
    log.to_csv(path := tmp_path / "log.csv", index=False)
    expected = load_split(str(path), DataSettings(split="time"), 0).sizes
    assert load_shards(path, split="time")[0].sizes == pytest.approx(expected, rel=0.03)


def test_shard_is_crc32_of_any_spelling():
    # 0xCBF43926 is the published check value of CRC-32.
    assert set(find_shards([123456789, " 123456789", "123456789.0"], 1000)) == {0xCBF43926 % 1000}


def test_order_statistic_matches_sorted_union():
    arrays = [np.sort(np.random.default_rng(n).integers(900, size=n)) for n in (0, 700, 5000)]
    indices = [0, 1, 2500, 5699]
    results = run_in_threads(
        lambda group: [group.find_order_statistic(arrays[group.rank], x) for x in indices], 3
    )
    assert results == [np.sort(np.concatenate(arrays))[indices].tolist()] * 3


def test_rank_without_users_is_refused(tmp_path):
    generate_log().assign(user=7).to_csv(path := tmp_path / "log.csv", index=False)
    with pytest.raises(InputError, match="too few users for 3 ranks"):
        load_shards(path)


def test_invalid_cell_is_located_in_whole_file(tmp_path):
    log = generate_log().assign(rating="4")
    log.loc[2000, "rating"] = "good"
    log.to_csv(path := tmp_path / "log.csv", index=False)
    with pytest.raises(InputError, match="line 2002"):
        load_shards(path)
