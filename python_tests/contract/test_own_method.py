"""examples/my_module.py: a custom method with a setting and a torch module."""

import shutil
import sys

import numpy as np
import pytest
from interrupting import patch_checkpoint_interrupt
from processes import ROOT, read_metrics, run_command, run_python
from samples import write_log

from dclmdb_ext import Recommender, train

FLAGS = "--data log.csv --method my_module:MyMethod --dim 16 --epochs 8 --no-progress".split()


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copy(ROOT / "examples" / "my_module.py", tmp_path)
    write_log(tmp_path / "log.csv")
    yield
    sys.modules.pop("my_module", None)


def test_custom_method_trains_and_loads_without_its_module(tmp_path):
    assert run_command(train, *FLAGS, "--hidden", 3, "--out", "run") == 0
    assert run_command(train, *FLAGS, "--hidden", 3, "--lr", 0, "--out", "untrained") == 0
    assert read_metrics(tmp_path / "run")["settings"]["hidden"] == 3
    assert read_metrics(tmp_path / "run")["test"]["recall@20"] > 0.8
    trained, untrained = (Recommender.load(x).model.parameters for x in ("run", "untrained"))
    assert trained["bias_mlp.0.weight"].shape == (3, 1)
    assert not np.allclose(trained["bias_mlp.0.weight"], untrained["bias_mlp.0.weight"])

    script = """
        import sys
        from dclmdb_ext import Recommender
        lists = Recommender.load("run").recommend("u1", 4)
        print(len(lists), "my_module" in sys.modules)"""
    assert run_python(script, cwd=tmp_path).stdout.split() == ["4", "False"]


def test_custom_method_resumes_bitwise(tmp_path):
    with patch_checkpoint_interrupt(3):
        assert run_command(train, *FLAGS, "--checkpoint-seconds", 0, "--out", "resumed") == 130
    resume_script = "import sys; from dclmdb_ext import train; sys.exit(train.main())"
    result = run_python(resume_script, "--resume", "--out", "resumed", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert run_command(train, *FLAGS, "--out", "uninterrupted") == 0
    resumed, uninterrupted = (
        tmp_path / name / "model.safetensors" for name in ("resumed", "uninterrupted")
    )
    assert resumed.read_bytes() == uninterrupted.read_bytes()


def test_custom_setting_is_validated(capsys):
    assert run_command(train, *FLAGS, "--hidden", 0) == 2
    assert "hidden must be at least 1" in capsys.readouterr().err


def test_custom_module_moves_to_device(device):
    settings = {"hidden": 2, "epochs": 1, "device": device, "progress": False}
    model = Recommender("my_module:MyMethod", **settings).fit("log.csv")
    assert len(model.recommend("u1", 4)) == 4
