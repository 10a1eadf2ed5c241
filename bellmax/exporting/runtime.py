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
SAMPLER = "sampler.jax"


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

        with np.load(io.BytesIO(read("weights.npz")), allow_pickle=False) as archive:
            weights = dict(archive)
        for name, dtype in record.get("dtypes", {}).items():  # Such as bfloat16, kept as bits.
            weights[name] = weights[name].view(dtype)
        self._weights = jax.device_put(weights)

        names = record["sha256"].keys() & {PROGRAM, QUANTILES, SAMPLER}
        self._files = {name: read(name) for name in names}
        try:
            self._compile()
        except Exception as error:  # The type depends on the version of JAX.
            writer = record.get("jax", record["config"]["versions"]["jax"])
            raise UserError(
                f"{path} was exported with jax {writer}, and jax {jax.__version__} cannot read "
                f"it. Run pip install jax=={writer}, or export it again with this version: "
                f"bellmax export {path} --out=NEW_FOLDER"
            ) from error

        shapes = record["memory_shapes"]
        first_memory = np.zeros((1, *shapes[0]), np.float32) if shapes else None
        spec, reads_rewards = record["config"]["spec"], record.get("reads_rewards", False)
        super().__init__(Spec.from_json(spec), first_memory, seed, reads_rewards=reads_rewards)
        self.stochastic = SAMPLER in self._files

    def _compile(self) -> None:
        loaded = {name: _deserialize(bytearray(data)) for name, data in self._files.items()}
        self._programs = {name: jax.jit(program.call) for name, program in loaded.items()}
        program = loaded[PROGRAM]
        self._outputs = set(jax.tree.unflatten(program.out_tree, program.out_avals)[0])
        if QUANTILES in loaded:
            self._outputs.add("quantiles")

    def __getstate__(self) -> dict[str, Any]:
        """Returns what `pickle` stores: all but the compiled programs. It needs no folder."""
        return {name: value for name, value in vars(self).items() if name != "_programs"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._compile()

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
        found, after = self._programs[PROGRAM](self._weights, obs, before)
        outputs = {"scores": found["scores"], "memory": after[0] if after else None}
        if values:
            outputs |= {name: found[name] for name in ("q_values", "disagreement") if name in found}
        if levels is not None:
            outputs["quantiles"] = self._programs[QUANTILES](self._weights, obs, before, levels)
        return jax.tree.map(np.array, outputs)

    def _sample(
        self, obs: np.ndarray, memory: np.ndarray | None, mask: np.ndarray, seeds: np.ndarray
    ) -> np.ndarray:
        if SAMPLER not in self._programs:
            raise UserError("This policy cannot sample. Export it again with --stochastic=true.")
        after = [] if memory is None else [memory]
        return np.array(self._programs[SAMPLER](self._weights, obs, after, mask, seeds))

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
