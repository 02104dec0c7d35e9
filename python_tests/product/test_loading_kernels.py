"""A clone loads the installed kernels only if they were built from its sources."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dclmdb_ext.ops import native

ROOT = Path(__file__).parents[2]
SCRIPT = """if True:
    import sys
    sys.path.append(sys.argv[1])
    import torch, dclmdb_ext
    print(dclmdb_ext.ops.backend_name(), torch.ops.dclmdb.fused_loss(*torch.zeros(3, 1, 1)).item())
"""


@pytest.mark.parametrize("edited", [False, True])
def test_clone_uses_installed_kernels_unless_sources_changed(tmp_path, edited):
    if "cpu" not in native.libraries:
        pytest.skip(native.load_errors["cpu"])
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(ROOT / "dclmdb_ext", clone / "dclmdb_ext", ignore=shutil.ignore_patterns("lib"))
    shutil.copytree(ROOT / "csrc", clone / "csrc")
    shutil.copytree(native.libraries["cpu"].parent, site / "dclmdb_ext" / "lib")
    if edited:
        (clone / "csrc" / "common" / "loss.h").write_text("// changed\n")
    command = [sys.executable, "-c", SCRIPT, site]
    result = subprocess.run(command, cwd=clone, capture_output=True, text=True, check=True)
    backend, loss = result.stdout.split()
    assert backend == ("torch" if edited else "native")
    assert ("csrc/ has changed" in result.stderr) == edited
    assert float(loss) == pytest.approx(0.05 * 0.693147)
