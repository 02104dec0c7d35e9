import pytest
import shop
from servers import serve_model

MARKUP = "<img src=x onerror=\"document.title='run'\">"


@pytest.fixture(scope="session", autouse=True)
def _require_serve_extra():
    pytest.importorskip("fastapi_offline", reason="the serve extra is not installed")


@pytest.fixture(scope="session")
def markup():
    """HTML that is used as a user id and in the title of item i1."""
    return MARKUP


@pytest.fixture(scope="session")
def model():
    catalogue = shop.generate_catalogue()
    catalogue.loc[1, "name"] = f"hammer {MARKUP}"
    return shop.fit_model("blend", shop.generate_orders().replace("u5", MARKUP), catalogue)


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    model.save(file := tmp_path_factory.mktemp("served") / "model.safetensors")
    return file


@pytest.fixture(scope="session")
def server(model_file):
    with serve_model(model_file.parent) as server:
        yield server


@pytest.fixture(scope="session")
def token():
    return "a-token-for-these-tests"


@pytest.fixture(scope="session")
def authenticated_server(model_file, token):
    flags = "--allow-host", "shop.test", "--allow-origin", "https://shop.test"
    with serve_model(model_file, *flags, DCLMDB_TOKEN=token) as server:
        yield server
