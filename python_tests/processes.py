"""Runs commands in this process, and scripts in subprocesses."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_command(command, *flags):
    return command.main([str(flag) for flag in flags])


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def run_python(script, *arguments, **options):
    """Runs `script` in a subprocess, and returns the CompletedProcess."""
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "python_tests")))
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": paths} | options.pop("env", {})
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=600, **options
    )


def build_interrupt_script(save_count, signal_name):
    """Returns a script that runs `train` and raises a signal after `save_count` checkpoints."""
    return f"""
        import itertools, os, signal, sys
        from dclmdb_ext import train
        from dclmdb_ext.training.checkpoint import Checkpoint

        def save_and_stop(*arguments, save=Checkpoint.save_if_due, count=itertools.count(1)):
            save(*arguments)
            if next(count) == {save_count} and os.environ.get("RANK", "1") == "1":
                signal.raise_signal(signal.{signal_name})

        signal.signal(signal.SIGINT, signal.default_int_handler)
        Checkpoint.save_if_due = save_and_stop
        sys.exit(train.main())"""
