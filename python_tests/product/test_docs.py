"""Runs the examples in the README, docs/ and examples/, and checks the pages' links."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import scipy.sparse
from samples import SplitMatrices, write_log

from dclmdb_ext import __main__ as commands
from dclmdb_ext.methods import METHODS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"(?:^|&& )(?:python -m dclmdb_ext\.|dclmdb )(.*)", re.MULTILINE)
# production.md needs a server, so the serving tests run its commands.
WITH_EXAMPLES = [p for p in PAGES if BLOCK.search(p.read_text()) and p.name != "production.md"]
OTHER_DATA = "ml-100k ml-latest-small gowalla online-retail amazon-grocery coat yahoo-r3".split()
FAST_FLAGS = {"train": "", "compare": "--seeds 1 --trials 1", "tune": "--trials 2"}
EXAMPLE_MODULES = "my_module", "extend_blend"


@pytest.fixture
def _working_directory(tmp_path, monkeypatch):
    """Creates the files that the pages use, with one small log under each data set's name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    log = write_log(Path("ratings.csv"), prefixes=("", ""))
    Path("movies.csv").write_text("movieId,title\n" + "".join(f"{i},Film {i}\n" for i in range(80)))
    Path("products.csv").write_text("item,brand\n" + "".join(f"{i},b{i % 4}\n" for i in range(80)))
    for module in EXAMPLE_MODULES:
        shutil.copy(ROOT / "examples" / f"{module}.py", ".")
    for name in OTHER_DATA:
        Path(name).mkdir()
        shutil.copy(log, name)
    split = SplitMatrices(log, split="intervened")
    parts = {"train": split.train != split.intervened, "train_skew": split.intervened}
    for name in ("dice-ml10m", "dice-netflix"):
        Path(name).mkdir()
        for part, matrix in (parts | {"val": split.validation, "test": split.test}).items():
            scipy.sparse.save_npz(f"{name}/{part}_coo_record.npz", matrix.tocoo())
    yield
    for module in EXAMPLE_MODULES:
        sys.modules.pop(module, None)


def add_fast_flags(arguments):
    if arguments[0] not in FAST_FLAGS:
        return arguments
    name = arguments[arguments.index("--method") + 1] if "--method" in arguments else None
    has_epochs = name not in METHODS or "epochs" in METHODS[name].get_setting_names({})
    training_flags = "--epochs 2 --dim 8".split() if has_epochs else []
    return [*arguments, *FAST_FLAGS[arguments[0]].split(), *training_flags]


@pytest.mark.usefixtures("_working_directory")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_page_examples_run_in_order(page, monkeypatch):
    namespace = {}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            for module in re.findall(r"^import (faiss)", code, re.MULTILINE):
                pytest.importorskip(module)
            exec(compile(code, str(page), "exec"), namespace)
            continue
        for line in COMMAND.findall(code.replace("\\\n", " ")):
            arguments = shlex.split(line, comments=True)
            if arguments[0] != "serve":
                monkeypatch.setattr(sys, "argv", ["dclmdb", *add_fast_flags(arguments)])
                assert commands.main() == 0, line


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"


def test_readme_links_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme]


@pytest.mark.parametrize("module", EXAMPLE_MODULES)
def test_extension_page_matches_example_source(module):
    source = (ROOT / "examples" / f"{module}.py").read_text().partition("\n\n")[2]
    assert source in (ROOT / "docs" / "new-method.md").read_text()


def test_api_reference_matches_docstrings():
    pytest.importorskip("griffe")
    generator = runpy.run_path(str(ROOT / "tools" / "generate_api_reference.py"))
    is_current = generator["OUTPUT_PATH"].read_text("utf-8") == generator["render_reference"]()
    assert is_current, "docs/api.md is out of date; run `python tools/generate_api_reference.py`"


def test_two_tower_example_learns_user_preferences(capsys):
    runpy.run_path(str(ROOT / "examples" / "two_tower.py"))
    assert float(re.search(r"top 10: ([-\d.]+)", capsys.readouterr().out)[1]) > 3
