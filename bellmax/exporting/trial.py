"""Trying an export before it is handed over."""

import types
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.exporting import source
from bellmax.policies.forward import first_memory
from bellmax.policies.policy import Policy
from bellmax.spaces.columns import Column
from bellmax.spaces.fields import Field, nest
from bellmax.spaces.spec import Spec

BATCH_SIZES = (1, 2, 9)  # Each is padded to another size.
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
    batch = make_up(policy.learner.spec, max(BATCH_SIZES), rng)
    unmasked: Any = [None] * max(BATCH_SIZES)  # Says so, which spares a warning.

    def predict(which: Any, rows: slice, memory: Any) -> Any:
        obs = jax.tree.map(lambda leaf: leaf[rows], batch)
        before = None if memory is None else memory[rows]
        return which.predict(obs, mask=unmasked[rows], levels=_LEVELS, memory=before)

    first, memory = first_memory(policy.learner), None
    for _ in range(2):  # A recurrent policy's second step starts from the first one's memory.
        # Spelt out, since repeated calls without a memory would warn.
        own = memory if memory is not None or first is None else first.repeat(max(BATCH_SIZES), 0)
        alone = [predict(policy, slice(row, row + 1), own) for row in range(max(BATCH_SIZES))]
        expected = {
            name: np.concatenate([getattr(one, name) for one in alone])
            for name in ("scores", "q_values", "disagreement", "quantiles", "memory")
            if getattr(alone[0], name) is not None
        }
        for size in BATCH_SIZES:
            found = predict(exported, slice(size), memory)
            for name, values in expected.items():
                require_close(name, getattr(found, name), values, size, _TOLERANCE)
        if (memory := expected.get("memory")) is None:
            break
        memory = policy.remember(rng.standard_normal(len(memory)), memory)


def _load(folder: Path) -> Any:
    """An import would leave a `__pycache__`, and a module named `policy`, behind."""
    path, module = folder / source.NAME, types.ModuleType("exported_policy")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module.Policy()


def require_close(
    name: str, found: np.ndarray | None, expected: np.ndarray, size: int, tolerance: float
) -> None:
    """Raises ValueError unless `found` is the first `size` rows of `expected`.

    They may differ by `tolerance` times the largest expected value.
    """
    if found is None or found.shape != expected[:size].shape:
        raise ValueError(f"its {name} are missing, or have another shape")
    margin = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0) + 1e-6
    strays = ~np.isclose(found, expected[:size], rtol=0, atol=margin, equal_nan=True)
    allowed = np.ceil(_STRAY_QUANTILES * strays.size) if name == "quantiles" else 0
    if strays.sum() > allowed:
        raise ValueError(f"its {name} differ from the run's, in a batch of {size}")


def make_up(spec: Spec, size: int, rng: np.random.Generator) -> Any:
    """Raw observations, as a table's columns or as a vector environment gives them."""
    if spec.columns:
        return {column.name: _make_up_column(column, size, rng) for column in spec.columns}
    return nest({field.path: _make_up_field(field, size, rng) for field in spec.fields})


def _make_up_column(column: Column, size: int, rng: np.random.Generator) -> np.ndarray:
    if column.labels:
        return rng.choice(np.array(column.labels, object), size)
    numbers = (column.filler or 0) + rng.standard_normal(size)
    if column.span:
        numbers = rng.uniform(*column.span, size)
    has_gaps = column.filler is None
    return np.where(has_gaps & (rng.random(size) < 0.3), np.nan, numbers)


def _make_up_field(field: Field, size: int, rng: np.random.Generator) -> np.ndarray:
    shape = (size, *field.shape)
    if field.kind == "category":
        return (rng.integers(field.sizes, size=(size, field.size)) + field.starts).reshape(shape)
    if field.kind == "image":
        pixels = rng.random(shape, np.float32) * field.scale
        return (pixels.round() if field.dtype == "uint8" else pixels).astype(field.dtype)
    return rng.integers(2, size=shape) if field.kind == "binary" else rng.standard_normal(shape)
