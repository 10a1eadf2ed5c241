"""Reads and writes the weights and the manifest of an exported policy."""

import io
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.storage import files, migrations

FORMAT_VERSION = 2
MANIFEST = "policy.json"
WEIGHTS = "weights.npz"


def holds(folder: Path) -> bool:
    """Whether a folder is an exported policy."""
    return (folder / MANIFEST).is_file()


def flatten(weights: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Splits nested dicts of arrays into their structure and their arrays.

    Returns:
      The layout, which is `weights` with a name in place of each array, and the arrays by name.
      The layout is plain JSON, and keeps what names cannot: empty dicts and None.
    """
    arrays = {}

    def name_arrays(node: Any, path: tuple[str, ...]) -> Any:
        if isinstance(node, Mapping):
            return {key: name_arrays(node[key], (*path, key)) for key in sorted(node)}
        if node is None:
            return None
        name = "/".join(map(_escape, path))
        arrays[name] = np.asarray(node)
        return name

    return name_arrays(weights, ()), arrays


def unflatten(layout: Any, arrays: Mapping[str, Any]) -> Any:
    """Undoes `flatten`."""
    if isinstance(layout, dict):
        return {key: unflatten(node, arrays) for key, node in layout.items()}
    return None if layout is None else arrays[layout]


def write(
    folder: Path, record: Mapping[str, Any], weights: Mapping[str, Any], others: Mapping[str, bytes]
) -> None:
    """Writes the weights, the `others` by file name, and last a manifest that holds `record`."""
    layout, arrays = flatten(weights)
    stored: dict[str, Any] = {}
    dtypes = {}
    for name, array in arrays.items():
        stored[name], dtype = files.to_storable(array)
        if dtype:
            dtypes[name] = dtype
    archive = io.BytesIO()
    np.savez(archive, **stored)
    contents = {WEIGHTS: archive.getvalue(), **others}
    for name, data in contents.items():
        files.write(folder / name, data)
    sums = {name: files.checksum(data) for name, data in contents.items()}
    manifest = {"format_version": FORMAT_VERSION, "sha256": sums, **record}
    files.replace_json(folder / MANIFEST, manifest | {"layout": layout, "dtypes": dtypes})


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the manifest and the weights. None of the folder's code is run."""
    cure = "Export it again."
    with files.reading_json(folder / MANIFEST, FORMAT_VERSION, cure, subject=folder) as record:
        data = (folder / WEIGHTS).read_bytes()
        if files.checksum(data) != record["sha256"][WEIGHTS]:
            raise ValueError(f"{WEIGHTS} fails its checksum")
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            stored = dict(archive)
        if record["format_version"] == 1:
            weights = migrations.export_weights_from_format_1(stored)
        else:
            dtypes = record["dtypes"]
            arrays = {name: files.from_storable(x, dtypes.get(name)) for name, x in stored.items()}
            weights = unflatten(record["layout"], arrays)
        record["config"] = migrations.upgrade_record(record["config"])
        return record, migrations.upgrade_arrays(weights)


def _escape(key: str) -> str:
    """Escapes "/", which separates keys, and ".", since NumPy appends ".npy" to names."""
    return urllib.parse.quote(key, safe="").replace(".", "%2E")
