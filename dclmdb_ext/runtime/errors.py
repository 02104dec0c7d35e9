"""The exceptions for invalid input. Any other ValueError or KeyError is a bug."""

import sys
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1])


class InputError(ValueError):
    """An invalid file, setting or request. It is a ValueError."""


class UnknownIdError(KeyError):
    """A user id or an item id that is not in the model. It is a KeyError."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError.__str__ would quote the message


def warn(message: str) -> None:
    """Issues a warning that is attributed to the first stack frame outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
