"""The package is isolated from its host process's threads, forks and global torch settings."""

import gzip
import io
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from processes import ROOT, run_command, run_python

import dclmdb_ext
from dclmdb_ext import Recommender, train
from dclmdb_ext.methods import METHODS, Method, register

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs fork and resource limits"
)


@requires_linux
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_forked_process_can_recommend_and_fit(model, log, tmp_path, backend):
    model.save(tmp_path / "model")
    script = """
        import os, signal, sys, torch
        from dclmdb_ext import Recommender
        torch.set_num_threads(2)
        model = Recommender.load(sys.argv[1], backend=sys.argv[2], threads=2)
        lists = model.recommend(k=5)
        torch.ones(10**6).sin()
        if os.fork() == 0:
            signal.alarm(120)  # ends a child that hangs
            Recommender(epochs=2, dim=8, device="cpu").fit(sys.argv[3])
            os._exit(not model.recommend(k=5)["item"].equals(lists["item"]))
        sys.exit(os.wait()[1] != 0)"""
    assert run_python(script, tmp_path / "model", backend, log).returncode == 0


def test_fit_does_not_change_settings_of_other_threads(shop):
    """Blocks a fit inside its loss function, and reads the settings of other threads."""
    loss_entered, release_loss = threading.Event(), threading.Event()

    @register
    class BlockingMethod(Method):
        name = "blocking"

        def loss(self, batch, rows):
            loss_entered.set()
            release_loss.wait()
            return -rows[0].scores()[0].sigmoid().sum()

    def get_thread_state():
        return torch.get_num_threads(), dclmdb_ext.ops.backend_name(), torch.get_default_dtype()

    def get_new_thread_state():
        with ThreadPoolExecutor(1) as other:
            return other.submit(get_thread_state).result()

    before = (get_thread_state(), get_new_thread_state())
    model = Recommender("blocking", epochs=1, threads=7, backend="torch")
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(model.fit, shop)
        fit.add_done_callback(lambda _: loss_entered.set())
        loss_entered.wait()
        during = get_thread_state(), get_new_thread_state()
        release_loss.set()
        fit.result()
    assert before == during == (get_thread_state(), get_new_thread_state())


def test_concurrent_requests_match_serial_results(model):
    def send_requests(n):
        return (
            model.recommend(f"person-{n}"),
            model.recommend_for([n, n + 4]),
            model.similar_items(n),
        )

    with ThreadPoolExecutor(8) as pool:
        for n, actual in enumerate(pool.map(send_requests, range(60))):
            assert all(a.equals(b) for a, b in zip(actual, send_requests(n), strict=True))


@pytest.mark.parametrize(
    ("method", "backend"), [("auto", "auto"), ("softmax", "torch"), ("dclmdb", "torch")]
)
def test_results_ignore_global_precision_settings(shop, method, backend):
    def collect_results():
        model = Recommender(method, dim=16, epochs=2, progress=False, backend=backend).fit(shop)
        return (
            model.recommend(k=3),
            model.recommend_for([1, 5]),
            model.similar_items(1),
            model.vectors()[3],
        )

    expected = collect_results()
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            actual = collect_results()
        assert (torch.get_default_dtype(), torch.get_float32_matmul_precision()) == (
            torch.float64,
            "medium",
        )
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
    assert actual[3].dtype == np.float32
    assert np.array_equal(actual[3], expected[3])
    for actual_frame, expected_frame in zip(actual[:3], expected, strict=False):
        pd.testing.assert_frame_equal(actual_frame, expected_frame, atol=1e-5)


def test_unknown_request_items_are_skipped_with_warning(model):
    with pytest.warns(UserWarning, match="1 of 3 items are unknown in the history"):
        assert model.recommend_for([1, "new", 5]).equals(model.recommend_for([1, 5]))
    with pytest.warns(UserWarning, match="none of the items in the history"):
        assert model.recommend_for(["new"]).equals(model.recommend_for([]))
    with pytest.warns(UserWarning, match="deny list"):
        assert model.recommend("person-1", deny=["new"]).equals(model.recommend("person-1"))


def test_model_saves_to_and_loads_from_binary_file_object(model):
    model.save(file := io.BytesIO())
    file.seek(0)
    assert Recommender.load(file).recommend(k=2).equals(model.recommend(k=2))


def test_huge_index_is_rejected_before_allocation(tmp_path):
    (tmp_path / "train.txt").write_text("0 49999999\n")
    (tmp_path / "test.txt").write_text("0 1\n")
    with pytest.raises(ValueError, match="more rows or columns than entries"):
        Recommender("popular").fit(tmp_path)


@pytest.mark.parametrize("start", [b"", b"user,item\n" + b"a,b\n" * 500], ids=["first", "later"])
def test_oversized_line_is_rejected_early(tmp_path, start):
    # The file is truncated after 100 MB, so reading to the end would raise another error.
    (path := tmp_path / "log.csv.gz").write_bytes(gzip.compress(start + b"x" * 10**8, 1)[:-20])
    with pytest.raises(ValueError, match="line of over 1,000,000"):
        Recommender().fit(path)


@requires_linux
def test_memory_limit_is_respected():
    script = """
        import resource, numpy, scipy.sparse
        from dclmdb_ext import Recommender
        model = Recommender("bpr", dim=2048, dial=0, device="cpu")
        resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))
        model.fit(scipy.sparse.coo_array((numpy.ones(2), ([0, 1], [0, 1])), shape=(600_000, 2)))"""
    assert "may use 4.0 GB: lower `dim`" in run_python(script).stderr


def test_ips_c_supports_over_2_to_the_24_items():
    ips = object.__new__(METHODS["ips-c"])
    ips.popularity = torch.arange(2**24 + 1, dtype=torch.float32)
    assert ips.compute_inverse_propensities().max() == 2


@pytest.mark.parametrize("error_type", [KeyError, ValueError])
def test_internal_errors_propagate_and_input_errors_exit_with_code_2(train_on_log, error_type):
    @register
    class Faulty(Method):
        name = "faulty"

        def loss(self, batch, rows):
            raise error_type("internal bug")

    with pytest.raises(error_type, match="internal bug"):
        train_on_log("--method", "faulty")
    assert run_command(train, "--epochs", 0) == 2
    assert issubclass(dclmdb_ext.InputError, ValueError)
    assert issubclass(dclmdb_ext.UnknownIdError, KeyError)


@requires_linux
def test_only_files_open_for_writing_are_synced(model, tmp_path, monkeypatch):
    """Windows rejects fsync on a read-only descriptor."""
    import fcntl

    def record_mode(descriptor):
        if not os.path.isdir(descriptor):  # noqa: PTH112  (Windows cannot open a directory)
            modes.append(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)

    modes = []
    monkeypatch.setattr(os, "fsync", record_mode)
    model.save(tmp_path / "model")
    assert modes and os.O_RDONLY not in modes


def test_missing_kernels_fall_back_with_warning(log, tmp_path):
    shutil.copytree(
        ROOT / "dclmdb_ext", tmp_path / "dclmdb_ext", ignore=shutil.ignore_patterns("lib")
    )
    script = """
        from dclmdb_ext import Recommender
        model = Recommender(epochs=2, dim=8).fit("log.csv")
        print(len(model.recommend_for([1, 5])), len(model.recommend("person-1")))"""
    result = run_python(script, cwd=tmp_path)
    assert result.stdout.split() == ["10", "10"], result.stderr
    assert "no native cpu kernels: the native kernels were not built" in result.stderr


@pytest.mark.parametrize("order", ["torch, dclmdb_ext", "dclmdb_ext, torch"])
def test_ops_are_registered_in_either_import_order(order):
    assert run_python(f"import {order}; torch.ops.dclmdb.topk").returncode == 0
