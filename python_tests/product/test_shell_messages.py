"""The command line shows flags where library messages name Python keywords."""

import logging
import warnings

import pytest

from dclmdb_ext.cli.flags import Parser
from dclmdb_ext.cli.shell import replace_keywords_with_flags, run_command
from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.runtime.errors import InputError

FLAGS = "--time-format --split --overwrite --refit --no-refit --event-weights --dial --k".split()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("set `time_format`.", "set --time-format."),
        ("(`split=\"time\"` or `split='last'`)", "(--split time or --split last)"),
        ("`time_format='%d `k` %m'`", "--time-format '%d `k` %m'"),
        ("`overwrite=True`, `refit=False`", "--overwrite, --no-refit"),
        ("`event_weights={'view': 1, 'buy': 4}`", "--event-weights view=1 buy=4"),
        ("`dial=-0.5` or `dial=nan`", "--dial -0.5 or --dial nan"),
        ("the user's `k` and the users' `dial`", "the user's --k and the users' --dial"),
        ("`k` cannot be 'a `k` b'", "--k cannot be 'a `k` b'"),
    ],
)
def test_python_keywords_are_rewritten_as_cli_flags(message, expected):
    assert replace_keywords_with_flags(message, FLAGS) == expected


@pytest.mark.parametrize(
    "message",
    [
        "`epochs` is not a flag of this command",
        "run `pip install .`",
        "unknown item " + repr("it's `k` here"),
        "unknown item " + repr("'a' \" `k` b"),
        "cannot read logs/`k` or `k`.csv",
    ],
)
def test_text_without_keywords_is_unchanged(message):
    assert replace_keywords_with_flags(message, FLAGS) == message


@pytest.mark.filterwarnings("default")
def test_errors_warnings_and_log_records_show_flags(capsys):
    logger = logging.getLogger("dclmdb_ext.example")

    def emit_messages(arguments):
        logger.debug("not shown")
        logger.info("using `split=%r`", "time")
        logger.warning("check `encoding`")
        warnings.warn("consider `repeats=True`", stacklevel=1)
        raise InputError("lower `k_core`")

    assert run_command(Parser("example", None, data=DataSettings), emit_messages, []) == 2
    logger.warning("the handler has been removed")
    assert capsys.readouterr().err.splitlines() == [
        "using --split time",
        "warning: check --encoding",
        "warning: consider --repeats",
        "dclmdb example: error: lower --k-core",
    ]
