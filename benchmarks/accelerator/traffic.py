"""What crosses between the host and the device in each step of the host loop, on Pong.

It counts the calls of compiled functions, the NumPy arrays among their arguments, and the results
that the host reads, so a CPU gives the same counts as an accelerator. Results that are read one
after another, with no call between them, count as one blocking read.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import bellmax
from bellmax.training import HostLoop

PONG = {"env": "ALE/Pong-v5", "steps": 20_000}
DQN = PONG | {"agent": "dqn", "epsilon": 0.05, "warmup_steps": 64}
CASES = {
    "`dqn`, 1 environment": DQN | {"overlap": False},
    "the same with `--overlap`": DQN,
    "`dqn`, 32 environments": DQN | {"overlap": False, "num_envs": 32},
    "`pqn`, 16 environments": PONG
    | {"agent": "pqn", "epsilon": 0.05, "num_envs": 16, "agent.segment_steps": 8},
}


class Traffic(NamedTuple):
    """Means for each step."""

    bytes_sent: float
    launches: float
    reads: float
    bytes_read: float


class Counter:
    def __init__(self):
        self.totals = np.zeros(len(Traffic._fields))
        self._has_waited = False

    def sent(self, tree):
        arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray)]
        self.totals[0] += sum(array.nbytes for array in arrays)

    def launched(self, arguments):
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            self.sent(arguments)
            self.totals[1] += 1
            self._has_waited = False

    def read(self, value):
        if isinstance(value, jax.Array):
            self.totals[2:] += not self._has_waited, value.nbytes
            self._has_waited = True


class Watched:
    """A compiled function that reports its calls, and those of whatever it is lowered to."""

    def __init__(self, inner, counter):
        self._inner, self._counter = inner, counter

    def __call__(self, *arguments):
        self._counter.launched(arguments)
        return self._inner(*arguments)

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        if name in ("lower", "compile"):
            return lambda *arguments: Watched(found(*arguments), self._counter)
        return found


@contextlib.contextmanager
def counting():
    counter, jit = Counter(), jax.jit

    def noting(note, function):
        return lambda value, *rest, **named: note(value) or function(value, *rest, **named)

    with contextlib.ExitStack() as patches:
        changes = [
            (jax, "jit", lambda *given, **named: Watched(jit(*given, **named), counter)),
            (jax, "device_put", noting(counter.sent, jax.device_put)),
            (np, "asarray", noting(counter.read, np.asarray)),
            (np, "array", noting(counter.read, np.array)),
        ]
        for change in changes:
            patches.enter_context(mock.patch.object(*change))
        yield counter


def measure(settings, steps):
    """Over `steps` steps of a loop that has begun to learn."""
    with counting() as counter, HostLoop(bellmax.configure(settings=settings)) as loop:
        while loop.updates < 2:
            loop.advance(loop.steps + 1)
        marks = []
        for length in (steps, 2 * steps):  # The difference leaves out what a call does only once.
            start = counter.totals.copy()
            loop.advance(loop.steps + length)
            marks.append(counter.totals - start)
    return Traffic(*((marks[1] - marks[0]) / steps).tolist())


def main():
    print("| Run | Frames | Groups | Bytes sent | Launches | Blocking reads | Bytes read |")
    print("|---|---|---|---|---|---|---|")
    for title, settings in CASES.items():
        for store, groups in (("host", 1), ("device", min(2, settings.get("num_envs", 1)))):
            found = measure(settings | {"frame_store": store, "env_groups": groups}, steps=128)
            print(
                f"| {title} | {store} | {groups} | {found.bytes_sent:,.0f} | {found.launches:.3f} "
                f"| {found.reads:.3f} | {found.bytes_read:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
