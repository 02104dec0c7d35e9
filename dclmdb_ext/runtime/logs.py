"""Shows the package's log on stderr, for `progress=True` and for the commands."""

import contextlib
import logging
import threading
from collections.abc import Iterator

_logger, _lock = logging.getLogger("dclmdb_ext"), threading.Lock()
# The logger level before each active `log_to_stderr` block; the first is the application's level.
_previous_levels: list[int] = []


@contextlib.contextmanager
def log_to_stderr(formatter: logging.Formatter | None = None) -> Iterator[None]:
    """Print the INFO lines that this thread logs inside the block."""
    handler, thread = logging.StreamHandler(), threading.get_ident()
    handler.setFormatter(formatter)
    handler.addFilter(lambda record: record.thread == thread or record.levelno > logging.INFO)
    with _lock:
        _previous_levels.append(_logger.level)
        _logger.addHandler(handler)
        _logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        with _lock:
            _logger.removeHandler(handler)
            _logger.setLevel(_previous_levels.pop())
