"""Trying an export before it is handed over."""

import types
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.exporting import source
from bellmax.networks.inputs import nest
from bellmax.policies.policy import Policy
from bellmax.spec import Field, Spec

_BATCH_SIZES = (1, 2, 9)  # Each is padded to another size.
_LEVELS = (0.13, 0.52, 0.91)
# Of an output's largest value. Two programs round bfloat16 differently.
_TOLERANCE = 0.03
# Rounding can move the quantile of a categorical distribution by a whole atom.
_STRAY_QUANTILES = 0.1


def compare(folder: Path, policy: Policy) -> None:
    """Runs the written files at several batch sizes, and `policy` on one observation at a time.

    Raises:
      ValueError: if they disagree. The files themselves may raise anything.
    """
    exported, rng = _load(folder), np.random.default_rng(0)
    batch = _make_up(policy.learner.spec, max(_BATCH_SIZES), rng)
    unmasked: Any = [None] * max(_BATCH_SIZES)  # Says so, which spares a warning.

    def predict(which: Any, rows: slice, memory: np.ndarray | None) -> Any:
        obs = jax.tree.map(lambda leaf: leaf[rows], batch)
        before = None if memory is None else memory[rows]
        return which.predict(obs, mask=unmasked[rows], levels=_LEVELS, memory=before)

    memory = None
    for _ in range(2):  # A recurrent policy's second step starts from the first one's memory.
        alone = [predict(policy, slice(row, row + 1), memory) for row in range(max(_BATCH_SIZES))]
        expected = {
            name: np.concatenate([getattr(one, name) for one in alone])
            for name in ("scores", "q_values", "quantiles", "memory")
            if getattr(alone[0], name) is not None
        }
        for size in _BATCH_SIZES:
            found = predict(exported, slice(size), memory)
            for name, values in expected.items():
                _require_close(name, getattr(found, name), values, size)
        if (memory := expected.get("memory")) is None:
            break
        memory = policy.remember(rng.standard_normal(len(memory)), memory)


def _load(folder: Path) -> Any:
    """An import would leave a `__pycache__`, and a module named `policy`, behind."""
    path, module = folder / source.NAME, types.ModuleType("exported_policy")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module.Policy()


def _require_close(name: str, found: np.ndarray | None, expected: np.ndarray, size: int) -> None:
    if found is None or found.shape != expected[:size].shape:
        raise ValueError(f"its {name} are missing, or have another shape")
    margin = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0) + 1e-6
    strays = ~np.isclose(found, expected[:size], rtol=0, atol=margin, equal_nan=True)
    allowed = np.ceil(_STRAY_QUANTILES * strays.size) if name == "quantiles" else 0
    if strays.sum() > allowed:
        raise ValueError(f"its {name} differ from the run's, in a batch of {size}")


def _make_up(spec: Spec, size: int, rng: np.random.Generator) -> Any:
    """Raw observations, as a table's columns or as a vector environment gives them."""
    if spec.columns:
        return {
            column.name: rng.choice(np.array(column.labels, object), size)
            if column.labels
            else (column.filler or 0) + rng.standard_normal(size)
            for column in spec.columns
        }
    return nest({field.path: _make_up_field(field, size, rng) for field in spec.fields})


def _make_up_field(field: Field, size: int, rng: np.random.Generator) -> np.ndarray:
    shape = (size, *field.shape)
    if field.kind == "category":
        return (rng.integers(field.sizes, size=(size, field.size)) + field.starts).reshape(shape)
    if field.kind == "image":
        pixels = rng.random(shape, np.float32) * field.scale
        return (pixels.round() if field.dtype == "uint8" else pixels).astype(field.dtype)
    return rng.integers(2, size=shape) if field.kind == "binary" else rng.standard_normal(shape)
