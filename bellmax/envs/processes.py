"""Gymnasium environments that step in worker processes."""

import contextlib
import os
import pickle
import signal
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from bellmax.envs.backend import Copies
from bellmax.envs.base import Envs, Snapshot
from bellmax.envs.groups import join_steps, share_of
from bellmax.envs.serial import SerialEnvs
from bellmax.envs.single.player import Reading
from bellmax.errors import RunError, UserError, describe, ending_signals
from bellmax.hardware import memory
from bellmax.hardware.workers import Channel, Worker
from bellmax.spaces.steps import Transition


class _EnvWorker(Worker):
    """A worker that steps the environments at `indices`, with their latest `obs` and `mask`."""

    def __init__(self, indices: range) -> None:
        super().__init__(_serve, variables={"JAX_PLATFORMS": "cpu"})  # The learner has the GPU.
        self.part = slice(indices.start, indices.stop)

    def result(self) -> Any:
        """Waits for the answer to the last request, and raises the worker's error if it failed."""
        try:
            reply = self.receive()
        except EOFError:
            self.stop()
            message = f"The worker of environment {self.part.start} {self.describe_exit()}."
            raise RunError(message) from None
        if isinstance(reply, Exception):
            raise reply
        result, self.obs, self.mask = reply
        return result


class ProcessEnvs(Envs):
    """Gymnasium environments in worker processes, with the same results as `SerialEnvs`."""

    steps_in_background = True

    def __init__(self, make: Callable[[], gymnasium.Env], reading: Reading, copies: Copies) -> None:
        self.spec, self.num_envs, processes = reading.spec, len(copies.indices), copies.processes
        self._workers: list[_EnvWorker] = []
        try:
            recipe = cloudpickle.dumps((make, reading, copies))
        except Exception as error:
            raise UserError(
                f"The environment cannot be sent to a worker ({describe(error)}). Build it in a "
                "module of its own, or use --processes=0."
            ) from error
        try:
            for number in range(processes):
                worker = _EnvWorker(share_of(self.num_envs, number, processes))
                self._workers.append(worker)
                worker.send((recipe, copies.indices[worker.part]))
                if number == 0:  # Its size tells whether the others will fit in memory.
                    worker.result()
                    each = memory.resident_bytes(worker.process.pid)
                    memory.require({"--processes or --num_envs": each * (processes - 1)})
            for worker in self._workers[1:]:
                worker.result()
        except BaseException:
            self.close()
            raise
        self._gather()

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        self._ask(method, *arguments)
        return self._results()

    def _ask(self, method: str, *arguments: Any) -> None:
        """Calls a method in every worker, each with its part of the arguments."""
        for worker in self._workers:
            worker.send((method, [argument[worker.part] for argument in arguments]))

    def _results(self) -> list[Any]:
        results = [worker.result() for worker in self._workers]
        self._gather()
        return results

    def _gather(self) -> None:
        self.obs = np.concatenate([worker.obs for worker in self._workers])
        if self.spec.masked:
            self.mask = np.concatenate([worker.mask for worker in self._workers])

    def step(self, actions: np.ndarray) -> Transition:
        self.send(actions)
        return self.receive()

    def send(self, actions: np.ndarray) -> None:
        self._ask("step", actions)

    def receive(self) -> Transition:
        obs = self.obs
        return join_steps(self._results(), obs)

    def retire(self, which: np.ndarray) -> None:
        self._call("retire", which)

    def snapshot(self) -> list[Snapshot]:
        return [snapshot for part in self._call("snapshot") for snapshot in part]

    def restore(self, snapshots: Sequence[Snapshot]) -> np.ndarray:
        return np.concatenate(self._call("restore", snapshots))

    def close(self) -> None:
        for worker in self._workers:
            worker.connection.close()  # They all shut down at the same time.
        while self._workers:
            self._workers.pop().stop()


def _serve(parent: Channel) -> None:
    """Builds a worker's environments, and answers requests until the parent closes the pipe."""
    # Ctrl-C and job schedulers signal every process, but the parent needs its workers to save.
    if os.name == "posix":
        os.setsid()
    for number in (signal.SIGINT, *ending_signals()):
        signal.signal(number, lambda *_: None)
    with contextlib.suppress(EOFError):
        recipe, indices = parent.receive()
        try:
            make, reading, copies = pickle.loads(recipe)
            with SerialEnvs(make, reading, copies._replace(indices=indices)) as envs:
                result = None
                while True:
                    parent.send((result, envs.obs, envs.mask))
                    method, arguments = parent.receive()
                    result = getattr(envs, method)(*arguments)
                    if isinstance(result, Transition):
                        result = result._replace(obs=None)  # The parent already has it.
        except (RunError, UserError) as error:
            parent.send(error)
        except EOFError:
            raise
        except Exception as error:
            message = f"The worker of environment {indices.start} failed ({describe(error)})."
            parent.send(RunError(message))
