"""Runs several seeds under one `vmap`, on one device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from bellmax.agents import states
from bellmax.hardware import device, sharding
from bellmax.hardware.packing import is_key
from bellmax.spaces.steps import Batch
from bellmax.training.compiled.plans import Block, Plan
from bellmax.training.compiled.program import Program, Streams, TrainingState

_BLOCK_BYTES = 1 << 20  # Rows are copied in blocks of one size, so that copying compiles once.


class Functions:
    """A program's functions, mapped over `size` seeds. All shards share them.

    `tuning` holds the options of `device.jit` for `run`, and for `run_block` if there is a `block`.
    """

    def __init__(self, program: Program, size: int, block: Block | None, **tuning: Any) -> None:
        def each(function: Callable[..., Any], batched: int) -> Callable[..., Any]:
            def over_seeds(*arguments: Any) -> Any:
                own, common = arguments[:batched], arguments[batched:]
                if size > 1:
                    return jax.vmap(lambda *own: function(*own, *common))(*own)
                # One seed's matrix products are faster without the extra axis.
                result = function(*jax.tree.map(lambda x: x[0], own), *common)
                return jax.tree.map(lambda x: x[None], result)

            return over_seeds

        layout: dict[str, Any] = {}
        if replicated := sharding.sharding():
            layout = {"in_shardings": replicated, "out_shardings": replicated}
        self.init = device.jit(each(program.init, 1), tuned=False, **layout)
        self.calibrate = device.jit(each(program.calibrate, 2), tuned=False, **layout)
        runs: dict[Block | None, Any] = {None: program.run}
        if block:
            runs[block] = functools.partial(program.run_block, block)
        self._runs = {
            kind: device.jit(each(run, 2), donate_argnums=0, **tuning, **layout)
            for kind, run in runs.items()
        }
        self._compiled: dict[Any, Any] = {}

    def compile(self, target: Any, *arguments: Any) -> dict[Block | None, Any]:
        if target not in self._compiled:
            self._compiled[target] = {
                kind: run.lower(*arguments).compile() for kind, run in self._runs.items()
            }
        return self._compiled[target]


class Shard:
    """Holds the seeds of one device. Every array of `training` has a leading axis over them."""

    training: TrainingState

    def __init__(self, functions: Functions, streams: Sequence[Streams], target: Any) -> None:
        self._functions, self._target = functions, target
        self._streams = jax.device_put(jax.tree.map(lambda *x: np.stack(x), *streams), target)
        self.template = functions.init.eval_shape(self._streams)
        self._demos: Batch | None = None

    def compile(self, plan: Plan, demos: Batch | None) -> int:
        """Copies any demonstrations to the device, compiles, and returns the temporary bytes."""
        self._demos = jax.device_put(demos, self._target)
        arguments = self.template, self._streams, plan, self._demos
        self._runs = self._functions.compile(self._target, *arguments)
        return max(map(device.prepare_scratch, self._runs.values()))

    def start(self) -> None:
        self.training = self._functions.init(self._streams)

    def calibrate(self, demo_obs: np.ndarray | None) -> None:
        state = self._functions.calibrate(self.training.state, self.training.ring, demo_obs)
        self.training = self.training._replace(state=state)

    def run(self, plan: Plan, block: Block | None) -> np.ndarray:
        """Runs `plan`, which must be exactly `block` if there is one. Returns each seed's log."""
        run = self._runs[block]
        self.training, episode_logs = run(self.training, self._streams, plan, self._demos)
        return np.asarray(episode_logs)[:, : plan.rows[plan.phases] - plan.rows[0]]

    def read(self, index: int, name: str) -> Any:
        """Returns a copy of the field `name` of the training state, for the seed at `index`."""

        def copy(seeds: Array) -> Any:
            return seeds[index] if is_key(seeds) else np.array(np.asarray(seeds)[index])

        return jax.tree.map(copy, self.training._asdict()[name])

    def write(self, index: int, name: str, value: Any) -> None:
        part = _put(self.training._asdict()[name], index, jax.device_get(value))
        self.training = self.training._replace(**{name: part})


class RingTable:
    """Lets checkpoints save one seed's ring buffer. `added_rows()` counts all rows ever written."""

    def __init__(self, shard: Shard, index: int, added_rows: Callable[[], int]) -> None:
        self._shard, self._index, self._added_rows = shard, index, added_rows
        seeds, self._size, _ = shard.template.ring.steps.action.shape
        self.row_bytes = states.count_bytes(shard.template.ring) // (seeds * self._size)
        self._block = min(self._size, -(-_BLOCK_BYTES // self.row_bytes))

    def live_rows(self) -> range:
        return range(max(0, self._added_rows() - self._size), self._added_rows())

    def read_rows(self, rows: range) -> list[np.ndarray]:
        ring = jax.tree.leaves(self._shard.training.ring)
        blocks = [_take(ring, self._index, block % self._size) for block in self._blocks(rows)]
        return [np.concatenate(column)[: len(rows)] for column in zip(*blocks, strict=True)]

    def write_rows(self, rows: range, piece: list[np.ndarray]) -> None:
        ring = self._shard.training.ring
        for block in self._blocks(rows):
            values = [column[block - rows.start] for column in piece]
            values = jax.tree.unflatten(jax.tree.structure(ring), values)
            ring = _put(ring, (self._index, block % self._size), values)
        self._shard.training = self._shard.training._replace(ring=ring)

    def _blocks(self, rows: range) -> list[np.ndarray]:
        """Splits `rows` into blocks, and pads the last block by repeating its last row."""
        starts = range(rows.start, rows.stop, self._block)
        return [np.minimum(start + np.arange(self._block), rows[-1]) for start in starts]


@jax.jit
def _take(tree: Any, index: Array, rows: Array) -> Any:
    return jax.tree.map(lambda x: x[index, rows], tree)


@functools.partial(jax.jit, donate_argnums=0)
def _put(tree: Any, where: Any, values: Any) -> Any:
    return jax.tree.map(lambda x, value: x.at[where].set(value), tree, values)
