"""Minimum accuracy of the defaults on real data. Skipped if the data set is not in $DCLMDB_DATA."""

import numpy as np
import pytest
from processes import read_metrics, run_command
from samples import SplitMatrices
from scipy.sparse import csr_array

from dclmdb_ext import Recommender, train

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def train_and_test(local_data, device, tmp_path):
    def compute_test_metrics(name, flags=""):
        common_flags = [
            "--data",
            local_data(name),
            "--out",
            tmp_path,
            "--overwrite",
            "--device",
            device,
        ]
        assert run_command(train, *common_flags, "--no-progress", *flags.split()) == 0
        return read_metrics(tmp_path)["test"]

    return compute_test_metrics


@pytest.mark.parametrize(
    ("name", "published"),
    [("dice-ml10m", 0.1724), pytest.param("dice-netflix", 0.1313, marks=pytest.mark.slow)],
)
def test_dclmdb_on_mf_reaches_the_papers_recall(train_and_test, name, published):
    assert train_and_test(name, "--average all")["recall@20"] >= published


@pytest.mark.parametrize("name", ["ml-100k", "ml-latest-small"])
def test_debiasing_keeps_recall_on_random_split(train_and_test, name):
    bpr = train_and_test(name, "--split random --no-refit --method bpr --dial 0")
    for method, min_recall_ratio, min_balanced_ratio in (
        ("dclmdb", 0.85, 0.95),
        ("softmax", 0.95, 1),
    ):
        actual = train_and_test(name, f"--split random --no-refit --method {method}")
        assert actual["recall@20"] >= min_recall_ratio * bpr["recall@20"]
        assert actual["balanced_recall@20"] >= min_balanced_ratio * bpr["balanced_recall@20"]


@pytest.mark.parametrize(
    ("method", "backbone"),
    [
        ("dclmdb", "mf"),
        ("dclmdb", "lightgcn"),
        ("softmax", "mf"),
        ("softmax", "lightgcn"),
        ("softmax", "history"),
    ],
)
def test_fold_in_reaches_nine_tenths_of_trained_recall(local_data, device, method, backbone):
    split = SplitMatrices(local_data("ml-100k"), split="random")
    training, test = split.train, split.test.toarray()
    is_new = (np.arange(len(test)) % 5 == 0) & test.any(1) & (np.diff(training.indptr) > 0)
    settings = {"dial": -0.6 if method == "dclmdb" else 0.4, "device": device, "progress": False}
    full_model, held_out_model = (
        Recommender(method, backbone, epochs=30, **settings).fit(matrix)
        for matrix in (training, csr_array(training * ~is_new[:, None]))
    )
    recalls = []
    for user in np.flatnonzero(is_new):
        lists = (
            full_model.recommend(user, 20),
            held_out_model.recommend_for(training[[user]].indices, 20),
        )
        recalls.append([test[user, frame["item"]].sum() / test[user].sum() for frame in lists])
    trained, folded_in = np.mean(recalls, 0)
    print(f"{method} on {backbone}: {folded_in / trained:.1%} of {trained:.3f}")
    assert folded_in >= 0.9 * trained
