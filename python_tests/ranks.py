"""Runs `train` as several ranks on threads, which is much cheaper than torchrun's processes."""

import contextlib
import threading
from unittest import mock

from dclmdb_ext.runs import training
from dclmdb_ext.runtime.process_group import run_in_threads


def train_in_threads(rank_count, data, output_directory, mode="new", items=None, **settings):
    """Returns the metrics of the run."""
    settings, local = {"device": "cpu", "progress": False} | settings, threading.local()
    config = training.RunConfig(settings, {"data": str(data)}, items=items and str(items))

    def run_rank(group):
        local.group = group
        return training.run_training(config, output_directory, mode)

    with (
        mock.patch.object(
            training, "init_process_group", lambda: contextlib.nullcontext(local.group)
        ),
        # `use_seed` holds this lock, which would block the other ranks' collectives.
        mock.patch("dclmdb_ext.ops.session._rng_lock", contextlib.nullcontext()),
        mock.patch("dclmdb_ext.reporting.report.render_report", return_value="<!doctype html>"),
    ):
        return run_in_threads(run_rank, rank_count)[0][1]
