"""Programs that follow the docs of 0.1.0 keep working."""

import contextlib
import importlib
import pkgutil

import pytest
import torch
from processes import read_metrics, run_command
from samples import write_log

from dclmdb_ext import Recommender, compare, train
from dclmdb_ext.methods import METHODS, Method, View, register
from dclmdb_ext.methods.bpr import BPR

NAMES = """read_interactions Recommender.fit Recommender.recommend Recommender.recommend_for
    Recommender.similar_items Recommender.stream Recommender.vectors Recommender.save
    Recommender.load nn.DCLMDBLoss nn.LightGCN nn.PNSMSampler.tables nn.PNSMSampler.sample
    ops.backend_name ops.use_backend methods.Batch methods.Rows.part_scores methods.ips""".split()
FLAGS = {
    "train": """data titles titles-encoding out resume overwrite method backbone goal dial average
        validation-users most-users patience dim epochs batch-size negatives lr l2 recipe route
        backend device threads seed alpha beta margin triplet pnsm-margin pnsm-pool pnsm-decay
        candidates temperature split intervened-share k-core min-rating user-column item-column
        rating-column time-column time-format separator encoding""",
    "evaluate": "model data k",
    "recommend": """model users history similar-to allow deny users-file history-file
        similar-to-file allow-file deny-file k dial unknown titles titles-encoding out""",
    "compare": "data methods backbones seed seeds l2-factors shares average out",
    "analyze": "data stages items out",
    "tune": "data method minutes out",
}
METHOD_NAMES = """dclmdb dclmdb-user dclmdb-item bpr-pnsm bpr ips ips-c ips-cn cause dice dccl
    softmax popular""".split()


def test_documented_names_resolve():
    assert all(pkgutil.resolve_name(f"dclmdb_ext.{name}") for name in NAMES)
    assert all(
        hasattr(torch.ops.dclmdb, x) for x in "fused_loss propagate pnsm_sample topk".split()
    )
    assert set(METHOD_NAMES) <= METHODS.keys()


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command, capsys):
    methods = [["--method", name] for name in ("dclmdb", "softmax")] if command == "train" else [[]]
    for flags in methods:
        with contextlib.suppress(SystemExit):
            importlib.import_module(f"dclmdb_ext.{command}").main([*flags, "--help"])
    listed = set(capsys.readouterr().out.replace(",", " ").split())
    assert {f"--{flag}" for flag in FLAGS[command].split()} <= listed


def test_run_keeps_its_files_and_metric_names(tmp_path):
    flags = ["--data", write_log(tmp_path / "log.csv"), "--epochs", 2, "--dim", 8]
    assert run_command(train, *flags, "--out", tmp_path / "run") == 0
    files = {path.name for path in (tmp_path / "run").iterdir()}
    assert files == {"model.safetensors", "metrics.json", "report.html"}
    record = read_metrics(tmp_path / "run")
    names = (
        "recall hr ndcg balanced_recall iou coverage gini mean_popularity head_recall tail_share"
    )
    for part in ("validation", "test", "popular"):
        assert {"users", "cold_share", *(f"{x}@20" for x in names.split())} <= record[part].keys()
    assert {"settings", "backend"} <= record.keys()


def test_documented_method_hooks_remain_supported(tmp_path):
    @register
    class EveryHook(Method):
        name, uses_pnsm, default_factors = "every-hook", True, {"l2": 0.5}

        def views(self):
            return [View(), View("more_users", "more_items")]

        def initialise(self, tables):
            tables["more_items"].zero_()

        def prior(self):
            return self.popularity.log1p()

        def loss(self, batch, rows):
            assert self.settings.dim == rows[1].negatives.shape[2]
            assert batch.pairs.max() < self.split.train.nnz
            assert (self.epoch, self.device.type) in ((0, "cpu"), (1, "cpu"))
            positive, negatives = rows[0].scores()
            hardest = (negatives + torch.where(batch.pools > 0, 1.0, 0.5)).amax(1)
            side = (rows[1].user - rows[1].positive).square().sum()
            return torch.nn.functional.softplus(hardest - positive).sum() + side

    @register
    class Weighted(BPR):
        name = "weighted"

        def weights(self, batch):
            return self.popularity[batch.positives].rsqrt()

    log, settings = write_log(tmp_path / "log.csv"), {"epochs": 2, "dim": 8, "device": "cpu"}
    for name in ("every-hook", "weighted"):
        assert len(Recommender(method=name, **settings).fit(log).recommend(["u1"], k=3)) == 3
    flags = "--methods every-hook bpr --l2-factors 1 0.5 --epochs 2 --dim 8 --seeds 1 --device cpu"
    assert run_command(compare, *flags.split(), "--data", log, "--out", tmp_path / "table") == 0
    assert "every-hook" in (tmp_path / "table" / "table.md").read_text()
