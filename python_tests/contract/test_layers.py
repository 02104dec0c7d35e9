"""Each layer in docs/development.md imports only lower layers, including in deferred imports."""

import ast

import pytest
from processes import ROOT

PACKAGE = ROOT / "dclmdb_ext"
LAYERS = """cli serving experiments runs recommender reporting pipeline methods training backbones
    evaluation persistence inference ranking retrieval features model data nn ops config
    runtime""".split()


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_layer_files(layer):
    return [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]


def test_every_subpackage_is_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    allowed = LAYERS[LAYERS.index(layer) :]
    upward = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in list_layer_files(layer)
        for name in iterate_imports(path)
        if name.startswith("dclmdb_ext.") and name.split(".")[1] not in allowed
    ]
    assert not upward


def test_only_cli_imports_argparse():
    paths = (path for layer in LAYERS[1:] for path in list_layer_files(layer))
    assert not [p for p in paths if any(x.startswith("argparse") for x in iterate_imports(p))]
