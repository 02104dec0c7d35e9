"""Logs and catalogues that are read from a database."""

import stat
from pathlib import Path

import pandas as pd
import pytest
import shop
from postgres import PASSWORD

from dclmdb_ext import InputError, Recommender, read_interactions, train, update
from dclmdb_ext.runtime.database_urls import remove_password, resolve_url


def write_tables(url, **tables):
    import sqlalchemy as sa

    with sa.create_engine(resolve_url(url), poolclass=sa.NullPool).begin() as connection:
        for name, table in tables.items():
            table.to_sql(name, connection, index=False, if_exists="append")


def test_sql_query_and_dataframe_yield_identical_rows(database):
    orders = shop.generate_orders()
    orders["time"] = pd.Timestamp("2026-03-01") + pd.to_timedelta(orders["time"], "min")
    write_tables(database, orders=orders)
    query = "select * from orders where item like 'i%' and item != ':x' order by time;"
    pd.testing.assert_frame_equal(
        read_interactions(database, query=query), read_interactions(orders), check_dtype=False
    )


def test_commands_read_database_without_leaking_password(database, tmp_path, capsys):
    write_tables(database, orders=shop.generate_orders(), products=shop.generate_catalogue())
    sources, run = [f"--data={database}", "--items", database], tmp_path / "run"
    queries = ["--query", "select * from orders", "--items-query", "select * from products"]
    assert train.main([*sources, *queries, "--method", "popular", "--out", str(run)]) == 0
    write_tables(database, orders=pd.DataFrame({"user": ["new"], "item": "i1", "time": 5000}))
    # Without query flags, `update` reuses the SQL queries that were passed to `train`.
    assert update.main(["--model", str(run), *sources]) == 0
    assert train.main([*sources, "--query", "select * from missing"]) == 2
    with pytest.raises(SystemExit):
        train.main(["--unknown", database])

    output = "".join(capsys.readouterr())
    assert "1 added" in output and "missing" in output and "s3cret" not in output
    assert not [x for x in run.rglob("*") if x.is_file() and b"s3cret" in x.read_bytes()]
    assert "title" in Recommender.load(run).recommend("new").columns
    if database.startswith("postgres"):
        assert stat.S_IMODE((run / "model.safetensors").stat().st_mode) == 0o600


def test_sql_query_is_read_only(database):
    write_tables(database, orders=shop.generate_orders())
    with pytest.raises(InputError, match="cannot run `query`"):
        read_interactions(database, query="delete from orders returning *")
    assert len(read_interactions(database, query="select * from orders")) == len(
        shop.generate_orders()
    )


def test_invalid_database_source_raises_descriptive_error(tmp_path, postgres):
    with pytest.raises(InputError, match="no SQLite database"):
        read_interactions(f"sqlite:///{tmp_path}/missing.db", query="select 1")
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="needs a query"):
        read_interactions(url := postgres.create_database())
    with pytest.raises(InputError, match="needs a database URL"):
        Recommender(query="select 1").fit(shop.generate_orders())
    with pytest.raises(InputError, match="password authentication failed") as error:
        read_interactions(url.replace(PASSWORD, "wrong-secret"), query="select 1")
    assert "wrong-secret" not in str(error.value)


def test_postgres_column_types_are_converted(postgres):
    query = """
        select md5(n::text)::uuid as user_id, (n % 3)::numeric as item_id, 4.5::numeric as rating,
               timestamptz '2026-03-01 12:00+02' as created_at, '{"a": 1}'::jsonb as extra
        from generate_series(1, 5) n"""
    first = read_interactions(postgres.create_database(), query=query).iloc[0]
    assert first["user"] == "c4ca4238-a0b9-2382-0dcc-509a6f75849b" and str(first["item"]) == "1"
    assert (first["rating"], first["time"]) == (4.5, pd.Timestamp("2026-03-01 10:00"))


@pytest.mark.parametrize(
    ("url", "expected", "password"),
    [
        ("postgresql://ann:p%40ss@db.test/shop", "postgresql://ann@db.test/shop", "p@ss"),
        ("postgres://ann:a@b:c/d@db.test:5432/x", "postgres://ann@db.test:5432/x", "a@b:c/d"),
        ("postgresql://db.test:5432/y?password=abc&a=b", "postgresql://db.test:5432/y?a=b", None),
        ("snowflake://ann:secret@account/shop", "snowflake://ann@account/shop", "secret"),
        ("postgresql://ann@db.test:5432/z", "postgresql://ann@db.test:5432/z", None),
    ],
)
def test_passwords_are_removed_from_urls(url, expected, password):
    assert remove_password(url) == expected
    assert resolve_url(expected).password == password
    assert remove_password(str(Path("a:b@c.csv"))) == "a:b@c.csv"


@pytest.mark.parametrize("flag", ["--data", "--database"])
def test_libpq_string_is_rejected_without_its_password(flag, tmp_path, capsys):
    flags = [flag, "dbname=shop user=ann password=s3cret", "--out", str(tmp_path / "run")]
    assert train.main(flags) == 2
    assert "libpq" in (message := capsys.readouterr().err) and "s3cret" not in message
