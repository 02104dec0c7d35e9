"""Safetensors files with a versioned JSON record and a trailing CRC-32 of all other bytes."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Buffer, Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import UNRESTRICTED, FilePermissions, replace_atomically
from dclmdb_ext.runtime.row_buffers import allocate_bytes

FORMAT = 3
# safetensors orders arrays by dtype, with U8 before BOOL at the end, and then by name. No array is
# stored as BOOL, so this U8 array occupies the last four bytes.
# The exceptions that parsing a corrupt header can raise.
HEADER_ERRORS = ValueError, TypeError, KeyError, AttributeError, RecursionError
_CHECKSUM_NAME = "~crc32"
_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "u1",
    "C64": "<c8",
    "F16": "<f2",
    "BOOL": "?",
}
_NATIVE_DTYPES = {np.dtype(dtype) for dtype in _DTYPES.values()} - {np.dtype(bool)}
_MAX_HEADER_BYTES = 100_000_000  # as in the safetensors library
_CHUNK_BYTES = 1 << 18  # small enough for the checksum to read a chunk from the cache
_CRC32_RESIDUE = 0x2144DF1C  # the CRC-32 of any bytes that end in their own CRC-32

Arrays = dict[str, np.ndarray]


class ArrayFileContents(NamedTuple):
    format: int
    arrays: Arrays  # read-only views of the file's bytes
    record: Any


class Header(NamedTuple):
    entries: dict[str, Any]  # each array's dtype, shape and byte range
    metadata: dict[str, Any]  # the kind, the format and the record
    data_offset: int


class Checksum(NamedTuple):
    """Identifies a file's contents."""

    size: int
    crc32: bytes


def write_arrays(
    path: Path, kind: str, arrays: Arrays, record: Any, permissions: FilePermissions = UNRESTRICTED
) -> None:
    """Atomically writes named arrays and a record to one file.

    Args:
        path: The file to create or replace.
        kind: The file type that readers verify, such as "model" or "checkpoint".
        arrays: Arrays of any shape, and of any dtype except object.
        record: A JSON-serialisable value.
        permissions: Limits who can read the file.

    Raises:
        InputError: If an array's name would sort after the checksum's.
        OSError: If the file cannot be written.
    """
    import safetensors.numpy

    metadata = {"kind": kind, "format": FORMAT, "record": record}
    arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    for name, array in arrays.items():
        if name >= _CHECKSUM_NAME:
            raise InputError(f"an array's name must sort before {_CHECKSUM_NAME!r}, got {name!r}")
        if array.dtype not in _NATIVE_DTYPES:
            metadata.setdefault("views", {})[name] = array.dtype.str, array.shape
            arrays[name] = array.reshape(-1).view(np.uint8)
    arrays[_CHECKSUM_NAME] = np.zeros(4, np.uint8)
    with replace_atomically(path, permissions) as temporary_path:
        try:
            # Use a single metadata entry, because the order of several entries is not
            # deterministic.
            safetensors.numpy.save_file(
                arrays, temporary_path, {"dclmdb_ext": json.dumps(metadata)}
            )
        except safetensors.SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from error
        with temporary_path.open("r+b") as file:
            header = read_header(file)
            file.seek(0)
            checksum = zlib_ng.crc32(file.read(header.data_offset))
            # The arrays are contiguous in the file, so they need not be read back.
            for name in sorted(arrays, key=lambda x: header.entries[x]["data_offsets"]):
                if name != _CHECKSUM_NAME:
                    checksum = zlib_ng.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
            file.seek(-4, os.SEEK_END)
            file.write(checksum.to_bytes(4, "little"))


def read_arrays(path: Path, kind: str) -> ArrayFileContents:
    """Like `parse_arrays`, for the file at `path`, which is read and verified in one pass.

    Each array has its own memory, so it is freed independently, and is unaffected by later changes
    to the file.
    """
    if not path.is_file():
        raise InputError(f"there is no {kind} at {path}")
    with path.open("rb") as file, _report_damage(kind, str(path)):
        file_size = os.fstat(file.fileno()).st_size
        encoded = file.read(min(_parse_header_size(prefix := file.read(8)), file_size))
        header, checksum = _parse_header(encoded), zlib_ng.crc32(prefix + encoded)
        data_size = file_size - header.data_offset
        # The segments cover every byte of the file, even if a damaged header has invalid offsets.
        offsets = {x for entry in header.entries.values() for x in entry["data_offsets"]}
        bounds = sorted({0, data_size} | {x for x in offsets if 0 < x < data_size})
        segments = {}
        for start, stop in itertools.pairwise(bounds):
            segments[start] = segment = allocate_bytes(stop - start)
            for position in range(0, len(segment), _CHUNK_BYTES):
                chunk = segment[position : position + _CHUNK_BYTES].data
                if file.readinto(chunk) != len(chunk):
                    raise ValueError("the file shrank while it was being read")
                checksum = zlib_ng.crc32(chunk, checksum)
    return _build_contents(
        header,
        checksum == _CRC32_RESIDUE,
        lambda offset: segments.get(offset, np.zeros(0, np.uint8)),
        kind,
        str(path),
    )


def read_checksum(path: Path) -> Checksum | None:
    """Returns the size and stored checksum of a file, or None if it is missing or empty."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 4, 0))
        return Checksum(size, file.read(4)) if size else None


def parse_arrays(buffer: Buffer, kind: str, origin: str) -> ArrayFileContents:
    """Verifies and parses a file's bytes. Unlike the safetensors library, it copies no array.

    Args:
        buffer: The whole file, which may be memory-mapped.
        kind: The expected file type.
        origin: The file's name in error messages.

    Returns:
        The format version, the arrays as read-only views of `buffer`, and the record.

    Raises:
        InputError: If the file is damaged, of another kind or of a newer format.
    """
    data = np.frombuffer(buffer, np.uint8)
    with _report_damage(kind, origin):
        header = _parse_header(data[8 : 8 + _parse_header_size(data[:8].tobytes())].tobytes())
    is_intact = zlib_ng.crc32(data.data) == _CRC32_RESIDUE
    return _build_contents(
        header, is_intact, lambda offset: data[header.data_offset + offset :], kind, origin
    )


@contextlib.contextmanager
def _report_damage(kind: str, origin: str) -> Iterator[None]:
    try:
        yield
    except HEADER_ERRORS as error:
        raise InputError(f"{origin} is truncated, damaged or not a {kind}") from error


def _build_contents(
    header: Header,
    matches_checksum: bool,
    get_bytes: Callable[[int], np.ndarray],
    kind: str,
    origin: str,
) -> ArrayFileContents:
    """Validates `header` and creates the arrays. `get_bytes(offset)` returns the data there."""
    entries, metadata, _ = header
    with _report_damage(kind, origin):
        has_checksum = entries.pop(_CHECKSUM_NAME, None) or metadata.get("format", 1) != 1
        is_intact = matches_checksum or not has_checksum
        is_newer = metadata.get("format", 1) > FORMAT
        if is_intact and metadata.get("kind") == kind and not is_newer:
            arrays = {name: _create_view(get_bytes, **entry) for name, entry in entries.items()}
            for name, (dtype, shape) in metadata.get("views", {}).items():
                arrays[name] = arrays[name].view(dtype).reshape(shape)
            return ArrayFileContents(metadata["format"], arrays, metadata["record"])
    if is_newer:
        raise InputError(
            f"{origin} {'' if is_intact else 'is damaged or '}has format {metadata['format']}, "
            f"newer than this release's {FORMAT}: upgrade dclmdb_ext"
        )
    if not is_intact:
        raise InputError(f"{origin} is truncated or damaged: its checksum does not match")
    raise InputError(f"{origin} is not a dclmdb_ext {kind}")


def _parse_header_size(prefix: bytes) -> int:
    return min(int.from_bytes(prefix, "little"), _MAX_HEADER_BYTES)


def _parse_header(encoded: bytes) -> Header:
    entries = json.loads(encoded)
    metadata = json.loads(entries.pop("__metadata__", {}).get("dclmdb_ext", "{}"))
    return Header(entries, metadata, 8 + len(encoded))


def read_header(file: BinaryIO) -> Header:
    """Reads the header from the start of an open file, without verifying the checksum."""
    return _parse_header(file.read(_parse_header_size(file.read(8))))


def read_array(file: BinaryIO, header: Header, name: str) -> np.ndarray:
    """Reads one array from an open file, without verifying the checksum."""
    entry = header.entries[name]
    start, end = entry["data_offsets"]
    file.seek(header.data_offset + start)
    size = min(end - start, os.fstat(file.fileno()).st_size)
    return np.frombuffer(file.read(size), _DTYPES[entry["dtype"]]).reshape(entry["shape"])


def _create_view(
    get_bytes: Callable[[int], np.ndarray], dtype: str, shape: list[int], data_offsets: list[int]
) -> np.ndarray:
    if (start := data_offsets[0]) < 0 or min(shape, default=0) < 0:
        raise ValueError(f"data_offsets {data_offsets} and shape {shape} must be non-negative")
    byte_count = math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize
    array = get_bytes(start)[:byte_count].view(_DTYPES[dtype]).reshape(shape)
    array.flags.writeable = False
    return array


def has_header_kind(file: BinaryIO, kind: str) -> bool:
    """Returns whether the header declares this `kind`, even if the rest of the file is damaged."""
    start = file.read(1 << 16)
    return start[8:9] == b"{" and rb'"dclmdb_ext":"{\"kind\": \"%s\"' % kind.encode() in start
