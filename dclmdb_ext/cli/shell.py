"""Runs a command and reports its errors, warnings and log records on stderr."""

import argparse
import ast
import logging
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Collection, Sequence

from dclmdb_ext.cli.flags import Parser
from dclmdb_ext.runtime.errors import InputError, UnknownIdError
from dclmdb_ext.runtime.files import Terminated, raise_on_sigterm
from dclmdb_ext.runtime.logs import log_to_stderr
from dclmdb_ext.runtime.plugins import import_plugins

_STRING_LITERAL = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
# The first alternative consumes quoted user values, so that backticks inside them are not matched.
_KEYWORD_PATTERN = rf"""(?x)
    (?<!\w){_STRING_LITERAL}(?!\w)
    | (?<![^\s(]) `(?P<keyword>\w+) (?:=(?P<value>(?:{_STRING_LITERAL}|[^`'"])+))?` (?!\.?[\w/])
"""


def print_to_stderr(line: str) -> None:
    """Prints a line on stderr, so that stdout contains only results."""
    print(line, file=sys.stderr)


def replace_keywords_with_flags(message: str, flags: Collection[str]) -> str:
    """Rewrites the backticked Python keywords in a message as command-line flags.

    Args:
        message: Text in which keywords are written as `time_format` or `split="time"`.
        flags: The command's flags, such as "--time-format". Other keywords are left unchanged.

    Returns:
        The message with "--time-format" or "--split time". Quoted values are left unchanged.
    """

    def replace(match: re.Match[str]) -> str:
        flag = "--" + (match["keyword"] or "").replace("_", "-")
        if flag not in flags:
            return match[0]
        return flag if match["value"] is None else _format_argument(flag, match["value"], flags)

    return re.sub(_KEYWORD_PATTERN, replace, message)


def _format_argument(flag: str, literal: str, flags: Collection[str]) -> str:
    """Formats a flag and the Python literal of its value as they are typed in a shell."""
    try:
        value = ast.literal_eval(literal)
    except (ValueError, SyntaxError):  # a placeholder, or a float such as nan
        return f"{flag} {literal}"
    if value is True:
        return flag
    if value is False:
        return negated if (negated := f"--no-{flag[2:]}") in flags else f"no {flag}"
    if isinstance(value, dict):
        value = [f"{name}={number}" for name, number in value.items()]
    words = value if isinstance(value, list | tuple) else [value]
    return shlex.join([flag, *map(str, words)])


class _FlagFormatter(logging.Formatter):
    def __init__(self, parser: Parser) -> None:
        super().__init__()
        self._parser = parser

    def format(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return prefix + replace_keywords_with_flags(super().format(record), self._parser.flags)


def run_command(
    parser: Parser, action: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> int:
    """Parses the arguments and runs a command. An internal error propagates with its traceback.

    Args:
        parser: The command's parser.
        action: The command, which receives the parsed arguments.
        argv: The arguments, or None for those of the process.

    Returns:
        The exit code: 0 on success, 2 for bad input, or 128 plus the number of a signal.
    """

    def report(prefix: str, message: object) -> None:
        print_to_stderr(f"{prefix}: {replace_keywords_with_flags(str(message), parser.flags)}")

    with raise_on_sigterm(), warnings.catch_warnings(), log_to_stderr(_FlagFormatter(parser)):
        warnings.showwarning = lambda message, *_: report("warning", message)
        try:
            flags = parser.parse(sys.argv[1:] if argv is None else argv)
            import_plugins(getattr(flags, "plugin", ()))
            action(flags)
        except BrokenPipeError:
            sys.stdout = None  # prevents a second flush at interpreter exit
            return 141
        except (InputError, UnknownIdError, OSError, MemoryError) as error:
            report(f"{parser.prog}: error", str(error) or "this process ran out of memory")
            return 2
        except KeyboardInterrupt as interrupt:
            print_to_stderr(f"{parser.prog}: interrupted")
            return 143 if isinstance(interrupt, Terminated) else 130
    return 0
