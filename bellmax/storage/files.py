"""Durable file writes, and a format for trees of arrays that needs no pickle."""

import contextlib
import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import zstandard

from bellmax.errors import RunError, UserError, describe

FORMAT_VERSION = 2
_ARRAY = "$array"


def check_version(record: Mapping[str, Any], path: Path, newest: int = FORMAT_VERSION) -> None:
    """Raises UserError if a later release wrote `record`."""
    if record["format_version"] > newest:
        raise UserError(
            f"{path} is in format {record['format_version']}, and this Bellmax reads up to "
            f"{newest}. Upgrade Bellmax to open it."
        )


@contextlib.contextmanager
def reading_json(
    path: Path, newest: int, cure: str, *, subject: Path | None = None
) -> Iterator[dict[str, Any]]:
    """Yields a JSON file's content. An error in the block means that it or `subject` is damaged."""
    try:
        record = json.loads(path.read_bytes())
        check_version(record, path.parent, newest)
        yield record
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{subject or path} is damaged ({describe(error)}). {cure}") from error


@contextlib.contextmanager
def removing_new_folders(path: Path) -> Iterator[None]:
    """After the block, removes `path` and its parents if the block made them and they are empty."""
    missing = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    try:
        yield
    finally:
        for folder in missing:
            with contextlib.suppress(OSError):
                folder.rmdir()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into an error that says what happened."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or repair the disk."
        ) from error


def write(path: Path, data: bytes) -> None:
    """Writes a file and syncs it to the disk. If that fails, the file is removed."""
    try:
        with writing(path), path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except RunError:
        with contextlib.suppress(OSError):
            path.unlink()
        raise


def replace(path: Path, data: bytes) -> None:
    """Writes a file atomically: a reader or a crash sees the old content or the new."""
    draft = path.with_name(f".{path.name}.draft")
    write(draft, data)
    with writing(path):
        draft.replace(path)
    with contextlib.suppress(OSError):  # Windows and some network drives cannot sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def replace_json(path: Path, record: Any) -> None:
    replace(path, (json.dumps(record, indent=2, allow_nan=False) + "\n").encode())


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def to_storable(array: Any) -> tuple[np.ndarray, str | None]:
    """Converts an array to a dtype that an NPY file can store.

    Returns:
      The array and None or, for a type that JAX adds to NumPy's such as bfloat16, its bits as
      unsigned integers and the type's name.

    Raises:
      ValueError: for Python objects, which NumPy would pickle.
    """
    array = np.asarray(array)
    if array.dtype.hasobject:  # Before NumPy 2.2, `savez` takes `allow_pickle` for an array's name.
        raise ValueError("Object arrays cannot be saved when allow_pickle=False")
    if array.dtype.type.__module__ != ml_dtypes.__name__:
        return array, None
    return array.view(f"u{array.itemsize}"), array.dtype.name


def from_storable(array: np.ndarray, dtype: str | None) -> np.ndarray:
    """Undoes `to_storable`."""
    return array if dtype is None else array.view(getattr(ml_dtypes, dtype))


def encode(tree: Any) -> bytes:
    """Packs a JSON tree that may hold arrays into a zstd-compressed NPZ archive."""
    arrays: dict[str, Any] = {}

    def set_aside(array: Any) -> dict[str, str]:
        name = str(len(arrays))
        arrays[name], dtype = to_storable(array)
        return {_ARRAY: name} if dtype is None else {_ARRAY: name, "dtype": dtype}

    arrays["tree"] = np.frombuffer(json.dumps(tree, default=set_aside).encode(), np.uint8)
    packed = io.BytesIO()
    compressor = zstandard.ZstdCompressor(level=1)
    with compressor.stream_writer(packed, closefd=False) as stream:
        np.savez(_Pipe(stream), **arrays)
    return packed.getvalue()


class _Pipe(io.RawIOBase):
    """Tells `zipfile` that a stream cannot seek."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, data: Any) -> int:
        return self._stream.write(data)


def decode(data: bytes) -> Any:
    """Undoes `encode`. Tuples come back as lists."""
    archive = zstandard.ZstdDecompressor().stream_reader(data).readall()
    with np.load(io.BytesIO(archive), allow_pickle=False) as arrays:

        def put_back(item: dict[str, Any]) -> Any:
            if _ARRAY not in item:
                return item
            return from_storable(arrays[item[_ARRAY]], item.get("dtype"))

        return json.loads(arrays["tree"].tobytes(), object_hook=put_back)
