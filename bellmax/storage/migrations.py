"""Upgrades what earlier releases stored to the current formats, as it is read.

Every reader of a run folder or an export calls these functions, so the rest of Bellmax sees only
current formats. A new setting needs no migration: see `formerly` in `bellmax.settings.setting`.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from flax import traverse_util


def upgrade_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades a run's record: `config.json`, or its copy in a checkpoint or an export."""
    return {**record, "given": record.get("given"), "code": record.get("code", {})}


def upgrade_header(header: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the header of a checkpoint. Release 0.1 kept no best evaluation."""
    added = {"best": header.get("best"), "stale_evaluations": header.get("stale_evaluations", 0)}
    return {**header, **added, "config": upgrade_record(header["config"])}


def upgrade_part(part: str, tree: Any) -> Any:
    """Upgrades a checkpoint's `weights`, `best`, `loop` or `driver`, or an export's `weights`."""
    return _name_bfloat16(tree)


def env_args_from_release_1(args: Mapping[str, Any]) -> Any:
    """Returns `env_args` as release 0.1 saved and used them, with lists for tuples and arrays."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return json.loads(json.dumps(args, default=lambda array: array.tolist()))
    return None


def export_weights_from_format_1(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Nests the weights of an export in format 1, whose array names are their paths."""
    return {"scaler": None} | traverse_util.unflatten_dict(arrays, sep="/")


def _name_bfloat16(tree: Any) -> Any:
    """Restores the dtype of bfloat16 arrays, which release 0.1 saved as raw pairs of bytes."""
    if isinstance(tree, dict):
        return {name: _name_bfloat16(node) for name, node in tree.items()}
    if isinstance(tree, list):
        return [_name_bfloat16(node) for node in tree]
    if isinstance(tree, np.ndarray) and tree.dtype == np.dtype("V2"):
        return tree.view(ml_dtypes.bfloat16)
    return tree
