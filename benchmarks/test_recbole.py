"""Benchmarks against RecBole's trainer, whose epoch time is extrapolated from a few steps."""

import itertools

import numpy as np
import pytest
import scipy.sparse
import torch
from samples import build_method, create_trainer, sample_epoch
from timing import Workload

from dclmdb_ext.nn import LightGCN

recbole = pytest.importorskip("recbole")

BATCH_SIZE, STEPS = 2048, 2


class FirstBatches:
    shuffle = False

    def __init__(self, loader, count):
        self._batches, self._count = itertools.chain.from_iterable(itertools.repeat(loader)), count

    def __iter__(self):
        return itertools.islice(self._batches, self._count)


@pytest.fixture
def make_recbole_epoch(split, tmp_path, monkeypatch):
    """Returns a function that builds a Workload of RecBole training steps with one negative."""
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.trainer import Trainer
    from recbole.utils import get_model

    # RecBole 1.2 uses names that NumPy 2 and SciPy 1.13 have dropped.
    monkeypatch.setattr(Config, "compatibility_settings", lambda self: None)
    monkeypatch.setattr(
        scipy.sparse.dok_matrix, "_update", lambda m, new: m._dict.update(new), False
    )
    monkeypatch.setattr("sys.argv", ["recbole"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").mkdir()
    pairs = np.stack(split("dice-ml10m").train.nonzero(), 1)
    header = "user_id:token\titem_id:token"
    np.savetxt(tmp_path / "log" / "log.inter", pairs, "%d", "\t", header=header, comments="")
    settings = {
        "data_path": str(tmp_path),
        "embedding_size": 128,
        "n_layers": 2,
        "train_batch_size": BATCH_SIZE,
        "eval_args": {"split": {"RS": [1, 0, 0]}, "group_by": "none"},
        "use_gpu": False,
    }

    def make_workload(name, steps):
        config = Config(name, "log", config_dict=settings)
        loader = data_preparation(config, create_dataset(config))[0]
        trainer = Trainer(config, get_model(name)(config, loader.dataset))
        batches = FirstBatches(loader, steps)
        return Workload(lambda: trainer._train_epoch(batches, 0), min(steps / len(loader), 1))

    return make_workload


def test_bpr_mf_epoch_time_against_recbole_on_cpu(comparison, split, make_recbole_epoch):
    method = build_method(
        split("dice-ml10m").dataset, method="bpr", negatives=1, batch_size=BATCH_SIZE
    )
    trainer = create_trainer(method)
    baseline = {"RecBole": make_recbole_epoch("BPR", 16 * STEPS)}
    comparison.run_rounds(
        "cpu: BPR-MF epoch", lambda: trainer.run_epoch(0, [0.01] * trainer.steps), baseline
    )


def test_bpr_lightgcn_epoch_time_against_recbole_on_cpu(comparison, split, make_recbole_epoch):
    trainer = create_trainer(
        build_method(split("dice-ml10m").dataset, method="bpr", backbone="lightgcn")
    )
    label, baseline = "cpu: BPR-LightGCN epoch, our defaults", make_recbole_epoch("LightGCN", STEPS)
    comparison.run_rounds(
        label, lambda: trainer.run_epoch(0, [0.01] * trainer.steps), {"RecBole": baseline}, 100
    )


def test_lightgcn_step_time_against_recbole_on_cpu(comparison, split, make_recbole_epoch):
    """Matches RecBole's step: propagation over the full graph, and dense Adam."""
    data = split("dice-ml10m").dataset
    method = build_method(data, method="bpr", backbone="lightgcn")
    graph, user_count = LightGCN(data.train), data.train.shape[0]
    table = torch.randn(sum(graph.shape), 128).mul_(0.05).requires_grad_()
    adam, batch = (
        torch.optim.Adam([table], fused=True),
        next(sample_epoch(method).split(BATCH_SIZE)),
    )
    rows = torch.cat(
        [batch.users, user_count + batch.positives, user_count + batch.negatives[:, 0]]
    )

    def run_step():
        adam.zero_grad()
        vectors = graph.propagate(table, 2).index_select(0, rows)
        torch.ops.dclmdb.fused_loss(*vectors.chunk(3)).backward()
        adam.step()

    label = f"cpu: BPR-LightGCN step on our ops, batch {BATCH_SIZE}"
    comparison.run_rounds(
        label, run_step, {"RecBole": make_recbole_epoch("LightGCN", 1)._replace(fraction=1)}, 8
    )
