"""Handles database URLs so that passwords never appear in messages or files.

`remove_password` keeps each password in this process's memory, so the rest of the program handles
only URLs that are safe to print and to store.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeGuard
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from dclmdb_ext.runtime.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy import URL

DATABASE_VARIABLE = "DCLMDB_DATABASE"
# Any scheme can name a third-party dialect, except file and web schemes.
_URL = re.compile(
    r"(?!(https?|s?ftp|file|s3a?|gs|abfss?|hdfs|hf)://(?![^/]*@))\w{2,}(\+\w+)?://", re.I
)
_LIBPQ_STRING = re.compile(r"(?=.*\bpassword=)(?=.*\b(dbname|host|user)=)\w+=\S* ")
# The password ends at the last "@", because it may contain unescaped special characters.
_USER_PASSWORD = re.compile(r"(?P<prefix>[\w+]+://[^:/]*):(?P<password>.*)(?P<rest>@[^@]*)", re.S)
_SECRET_PARAMETER = re.compile(r"(?<=[?&])(\w*password|passwd|pwd|odbc_connect)=([^&]*)&?", re.I)

_secrets_by_url: dict[str, tuple[str | None, dict[str, str]]] = {}


def is_database_url(source: object) -> TypeGuard[str]:
    """Returns whether `source` is a SQLAlchemy URL, such as "postgresql://host/shop"."""
    return isinstance(source, str) and bool(_URL.match(source))


def remove_password(source: str) -> str:
    """Returns a database URL without its password, and any other text unchanged.

    Raises:
        InputError: For a libpq connection string with a password, which is not a valid source.
    """
    if isinstance(source, str) and not is_database_url(source) and _LIBPQ_STRING.match(source):
        raise InputError(
            "a database must be a URL such as postgresql://user@host:5432/shop, got a libpq "
            "connection string"
        )
    if not is_database_url(source):
        return source
    parameters = {name: unquote_plus(x) for name, x in _SECRET_PARAMETER.findall(source)}
    url, password = _SECRET_PARAMETER.sub("", source).rstrip("?&"), None
    if match := _USER_PASSWORD.fullmatch(url):
        url, password = match["prefix"] + match["rest"], unquote(match["password"])
    if password or parameters:
        _secrets_by_url[url] = password, parameters
    return url


def restore_password(source: str) -> str:
    """Inverts `remove_password`, for a child process that must connect too."""
    if source not in _secrets_by_url:
        return source
    return resolve_url(source).render_as_string(hide_password=False)


def resolve_url(source: str) -> "URL":
    """Returns the URL to connect to, with the password that this process was given for it.

    Raises:
        InputError: If the URL is malformed.
    """
    import sqlalchemy as sa

    public_url = remove_password(source)
    try:
        url = sa.make_url(public_url)
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(
            f"{public_url} is not a database URL such as postgresql://user@host:5432/shop"
        ) from None
    if url.drivername.lower() in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    password, parameters = _secrets_by_url.get(public_url, (None, {}))
    return url.set(password=password).update_query_dict(parameters)


@contextlib.contextmanager
def require_driver(source: str) -> Iterator[None]:
    """Raises InputError if the block fails to import the driver for the URL `source`."""
    import sqlalchemy as sa

    try:
        yield
    except (ImportError, sa.exc.NoSuchModuleError) as error:
        hint = '; pip install ".[postgres]"' if "psycopg" in str(error) else ""
        raise InputError(f"{remove_password(source)} needs a driver: {error}{hint}") from None


def describe_database_error(error: BaseException) -> str:
    """Returns the first line of the driver's message, which omits row values and passwords."""
    message = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
    for password, parameters in _secrets_by_url.values():
        for secret in filter(None, [password, *parameters.values()]):
            for spelling in (secret, quote(secret, ""), quote_plus(secret)):
                message = message.replace(spelling, "***")
    return message[:500] or type(error).__name__
