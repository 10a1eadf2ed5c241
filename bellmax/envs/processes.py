"""Gymnasium environments that step in worker processes."""

import contextlib
import os
import pickle
import signal
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from bellmax.envs.backend import Copies
from bellmax.envs.base import Envs, Snapshot
from bellmax.envs.groups import join_steps, share_of
from bellmax.envs.lookup import registrations
from bellmax.envs.serial import SerialEnvs
from bellmax.envs.single.player import Profile
from bellmax.errors import RunError, UserError, describe, ending_signals
from bellmax.hardware import memory
from bellmax.hardware.workers import Channel, Worker
from bellmax.spaces.steps import Transition


class ProcessEnvs(Envs):
    """Gymnasium environments in worker processes, with the same results as `SerialEnvs`.

    Each worker runs a `SerialEnvs`, and replies to a call with the result, its `obs` and its
    `mask`. If the call fails, it replies with an error to raise, or with a text that says why.
    """

    steps_in_background = True

    def __init__(self, make: Callable[[], gymnasium.Env], profile: Profile, copies: Copies) -> None:
        self.spec, self.num_envs, processes = profile.spec, len(copies.indices), copies.processes
        self._workers: dict[Worker, slice] = {}  # Each one's part of the E copies.
        try:
            pickled = cloudpickle.dumps((make, profile, copies))
        except Exception as error:
            raise UserError(
                f"The environment cannot be sent to a worker ({describe(error)}). Build it in a "
                "module of its own, or use --processes=0."
            ) from error
        ids = _pickle_registrations()

        def start_worker(index: int) -> Worker:
            share = share_of(self.num_envs, index, processes)
            worker = Worker(_serve, variables={"JAX_PLATFORMS": "cpu"})  # The learner has the GPU.
            self._workers[worker] = part = slice(share.start, share.stop)
            worker.send((pickled, ids, copies.indices[part]))
            return worker

        try:
            first = start_worker(0)  # Its size shows whether the others will fit in memory.
            reply = self._reply(first)
            each = memory.resident_bytes(first.process.pid)
            memory.require({"--processes or --num_envs": each * (processes - 1)})
            others = [start_worker(index) for index in range(1, processes)]
            self._gather([reply, *map(self._reply, others)])
        except BaseException:
            self.close()
            raise

    def _call(self, method: str, *arguments: Any) -> Sequence[Any]:
        self._request(method, *arguments)
        return self._gather(map(self._reply, self._workers))

    def _request(self, method: str, *arguments: Any) -> None:
        """Starts a method call in every worker, each with its part of the arguments."""
        for worker, part in self._workers.items():
            worker.send((method, [argument[part] for argument in arguments]))

    def _reply(self, worker: Worker) -> Any:
        """Waits for a worker's reply, and raises its error if it failed."""
        try:
            reply = worker.receive()
        except EOFError:
            worker.stop()
            reply = worker.describe_exit()
        if isinstance(reply, str):
            raise RunError(f"The worker of environment {self._workers[worker].start} {reply}.")
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _gather(self, replies: Iterable[Any]) -> Sequence[Any]:
        """Updates `obs` and `mask` from the workers' replies, and returns their results."""
        results, obs, masks = zip(*replies, strict=True)
        self.obs = np.concatenate(obs)
        self.mask = np.concatenate(masks) if self.spec.masked else None
        return results

    def step(self, actions: np.ndarray) -> Transition:
        self.send(actions)
        return self.receive()

    def send(self, actions: np.ndarray) -> None:
        self._request("step", actions)

    def receive(self) -> Transition:
        obs = self.obs
        return join_steps(self._gather(map(self._reply, self._workers)), obs)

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
            self._workers.popitem()[0].stop()


def _pickle_registrations() -> list[bytes]:
    """Pickles each registered id that can be, since most have nothing to do with this run."""
    ids = []
    for spec in registrations():
        with contextlib.suppress(Exception):
            ids.append(cloudpickle.dumps(spec))
    return ids


def _register(ids: list[bytes]) -> None:
    """Registers the parent process's ids in a worker."""
    for pickled in ids:
        with contextlib.suppress(Exception):
            spec = pickle.loads(pickled)
            gymnasium.registry[spec.id] = spec


def _serve(parent: Channel) -> None:
    """Builds a worker's environments, and answers requests until the parent closes the pipe."""
    # Ctrl-C and job schedulers signal every process, but the parent needs its workers to save.
    if os.name == "posix":
        os.setsid()
    for number in (signal.SIGINT, *ending_signals()):
        signal.signal(number, lambda *_: None)
    try:
        pickled, ids, indices = parent.receive()
        make, profile, copies = pickle.loads(pickled)
        _register(ids)
        with SerialEnvs(make, profile, copies._replace(indices=indices)) as envs:
            result = None
            while True:
                parent.send((result, envs.obs, envs.mask))
                method, arguments = parent.receive()
                result = getattr(envs, method)(*arguments)
                if isinstance(result, Transition):
                    result = result._replace(obs=None)  # The parent already has it.
    except (RunError, UserError) as error:
        parent.send(error)
    except Exception as error:  # This includes the EOFError of a closed pipe, which nobody reads.
        parent.send(f"failed ({describe(error)})")
