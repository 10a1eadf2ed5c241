"""The weights and the manifest of an exported policy."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from bellmax.errors import UserError, describe
from bellmax.storage import files

FORMAT_VERSION = 1
MANIFEST = "policy.json"
WEIGHTS = "weights.npz"


def holds(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def flatten(weights: Mapping[str, Any]) -> dict[str, np.ndarray]:
    flat = traverse_util.flatten_dict(weights, sep="/")
    return {name: array for name, array in flat.items() if array is not None}


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    return {"scaler": None} | traverse_util.unflatten_dict(dict(flat), sep="/")


def write(
    folder: Path, record: Mapping[str, Any], weights: Mapping[str, Any], others: Mapping[str, bytes]
) -> None:
    archive, arrays = io.BytesIO(), dict[str, Any](flatten(weights))
    np.savez(archive, allow_pickle=False, **arrays)
    contents = {WEIGHTS: archive.getvalue(), **others}
    for name, data in contents.items():
        files.write(folder / name, data)
    sums = {name: files.checksum(data) for name, data in contents.items()}
    files.replace_json(
        folder / MANIFEST, {"format_version": FORMAT_VERSION, "sha256": sums, **record}
    )


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest and the weights. The folder's code and program are not touched."""
    try:
        record = json.loads((folder / MANIFEST).read_bytes())
        files.check_version(record, folder, FORMAT_VERSION)
        data = (folder / WEIGHTS).read_bytes()
        if files.checksum(data) != record["sha256"][WEIGHTS]:
            raise ValueError(f"{WEIGHTS} fails its checksum")
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{folder} is damaged ({describe(error)}). Export it again.") from error
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return record, unflatten(arrays)
