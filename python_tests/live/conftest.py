import pandas as pd
import pytest
import shop
from postgres import run_postgres


@pytest.fixture(scope="session", autouse=True)
def _require_sqlalchemy():
    pytest.importorskip("sqlalchemy")
    pytest.importorskip("alembic")


@pytest.fixture(scope="session")
def postgres():
    with run_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """The URL of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shop.db"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture(scope="session")
def shop_model():
    """A model trained on a log of views and purchases that ended one day ago."""
    pytest.importorskip("fastapi_offline", reason="the serve extra is not installed")
    orders = shop.generate_orders()
    end = pd.Timestamp.now("UTC").tz_localize(None).floor("D") - pd.Timedelta(days=1)
    orders["time"] = end - pd.to_timedelta(len(orders) - orders["time"], "min")
    orders["event"] = ["view" if index % 5 == 0 else "purchase" for index in orders.index]
    return shop.fit_model("itemknn", orders, shop.generate_catalogue())


@pytest.fixture
def run_directory(shop_model, tmp_path):
    (directory := tmp_path / "run").mkdir()
    shop_model.save(directory)
    return directory
