"""The `Policy` class of an exported `policy.py`."""

import hashlib
import io
import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np

from bellmax.errors import UserError
from bellmax.policies.base import BasePolicy
from bellmax.spaces.spec import Spec

PROGRAM = "program.jax"
QUANTILES = "quantiles.jax"


class Policy(BasePolicy):
    """An exported policy. `act` takes one raw observation, and `predict` takes a batch.

    Masks and the returned arrays list the actions in the order of `actions`. A policy with a memory
    (an RNN state) remembers the observations given to `act`, so call `reset` before each episode.

    Args:
      folder: the export's folder. The default is the folder that holds this file.
      seed: the seed for breaking ties and for random actions.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, seed: int = 0) -> None:
        path = Path(folder or Path(__file__).parent)
        record = json.loads((path / "policy.json").read_bytes())

        def read(name: str) -> bytes:
            data = (path / name).read_bytes()
            if hashlib.sha256(data).hexdigest() != record["sha256"][name]:
                raise UserError(f"{path / name} is damaged. Copy or export it again.")
            return data

        def load(name: str) -> jax.export.Exported:
            data = bytearray(read(name))
            try:
                return _deserialize(data)
            except Exception as error:  # The type depends on the version of JAX.
                writer = record.get("jax", record["config"]["versions"]["jax"])
                raise UserError(
                    f"{path} was exported with jax {writer}, and jax {jax.__version__} cannot read "
                    f"it. Run pip install jax=={writer}, or export it again with this version: "
                    f"bellmax export {path} --out=NEW_FOLDER"
                ) from error

        with np.load(io.BytesIO(read("weights.npz")), allow_pickle=False) as archive:
            weights = dict(archive)
        for name, dtype in record.get("dtypes", {}).items():  # Such as bfloat16, kept as bits.
            weights[name] = weights[name].view(dtype)
        self._weights = jax.device_put(weights)

        program = load(PROGRAM)
        self._outputs = set(jax.tree.unflatten(program.out_tree, program.out_avals)[0])
        self._program = jax.jit(program.call)
        if QUANTILES in record["sha256"]:
            self._outputs.add("quantiles")
            self._quantiles = jax.jit(load(QUANTILES).call)

        shapes = record["memory_shapes"]
        first_memory = np.zeros((1, *shapes[0]), np.float32) if shapes else None
        spec, reads_rewards = record["config"]["spec"], record.get("reads_rewards", False)
        super().__init__(Spec.from_json(spec), first_memory, seed, reads_rewards=reads_rewards)

    def _run(
        self, obs: np.ndarray, memory: np.ndarray | None, values: bool, levels: np.ndarray | None
    ) -> dict[str, Any]:
        if values or levels is not None:
            self._spec.require_listed("Values are given for")
        if values and not self._has("q_values"):
            raise UserError("This policy has no action values. Use `scores`.")
        if levels is not None and not self._has("quantiles"):
            raise UserError("This policy has no return distribution. Use `scores`.")
        before = [] if memory is None else [memory]
        found, after = self._program(self._weights, obs, before)
        outputs = {"scores": found["scores"], "memory": after[0] if after else None}
        if values:
            outputs |= {name: found[name] for name in ("q_values", "disagreement") if name in found}
        if levels is not None:
            outputs["quantiles"] = self._quantiles(self._weights, obs, before, levels)
        return jax.tree.map(np.array, outputs)

    def _has(self, output: str) -> bool:
        return output in self._outputs


def _deserialize(data: bytearray) -> jax.export.Exported:
    """Reads a program and lowers it, since one from a newer JAX may fail only when lowered."""
    program = jax.export.deserialize(data)
    arguments, _ = jax.tree.unflatten(program.in_tree, map(with_known_sizes, program.in_avals))
    jax.jit(program.call).lower(*arguments)
    return program


def with_known_sizes(array: Any) -> jax.ShapeDtypeStruct:
    """Returns an array's shape and type, with 1 for each symbolic size."""
    shape = [1 if jax.export.is_symbolic_dim(size) else size for size in array.shape]
    return jax.ShapeDtypeStruct(shape, array.dtype)
