"""Gymnasium environments spread over worker processes.

Workers are fresh interpreters on pipes. Unlike `multiprocessing`, that neither forks a running
JAX nor imports the user's script again. Messages are pickled; they never leave these pipes.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import psutil

from bellmax.envs.base import BackgroundEnvs, MetricsFn, join_steps, share_of
from bellmax.envs.serial import SerialEnvs
from bellmax.envs.single.player import Reading
from bellmax.errors import RunError, UserError, describe, ending_signals
from bellmax.hardware import memory
from bellmax.spaces.steps import Transition

_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "import bellmax.envs.processes as processes; processes.serve(int(sys.argv[1]))"
)


class _Worker:
    """The parent's handle on one worker process."""

    def __init__(self, indices: range) -> None:
        self.indices = indices
        self.part = slice(indices.start, indices.stop)
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(os.getpid()), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},  # The accelerator is the learner's.
            start_new_session=True,  # Ctrl-C is for the parent, which saves first.
        )

    def send(self, message: bytes) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # `receive` reports the death.
            self.process.stdin.write(message)
            self.process.stdin.flush()

    def receive(self) -> Any:
        assert self.process.stdout
        try:
            reply = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.stop()
            code = self.process.returncode
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise RunError(f"The worker of environment {self.indices.start} {how}.") from None
        if isinstance(reply, Exception):
            raise reply
        result, self.obs, self.mask = reply
        return result

    def hang_up(self) -> None:
        for pipe in (self.process.stdin, self.process.stdout):
            with contextlib.suppress(OSError):
                assert pipe
                pipe.close()

    def stop(self) -> None:
        self.hang_up()
        try:
            self.process.wait(timeout=3)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class ProcessEnvs(BackgroundEnvs):
    """Gymnasium environments in worker processes, with the same results as `SerialEnvs`."""

    def __init__(
        self,
        make: Callable[[], gymnasium.Env],
        reading: Reading,
        *,
        seed: int,
        num_envs: int,
        processes: int,
        first: int = 0,
        metrics: MetricsFn | None = None,
    ) -> None:
        self.spec, self.num_envs = reading.spec, num_envs
        self._workers: list[_Worker] = []
        try:
            recipe = cloudpickle.dumps((make, reading, seed, metrics))
        except Exception as error:
            raise UserError(
                f"The environment cannot be sent to a worker ({describe(error)}). Build it in a "
                "module of its own, or use --processes=0."
            ) from error
        try:
            for number in range(processes):
                indices = share_of(num_envs, number, processes)
                worker = _Worker(indices)
                self._workers.append(worker)
                worker.send(
                    pickle.dumps((recipe, range(first + indices.start, first + indices.stop)))
                )
                if number == 0:
                    worker.receive()
                    each = memory.resident_bytes(worker.process.pid)
                    memory.require({"--processes or --num_envs": each * (processes - 1)})
            for worker in self._workers[1:]:
                worker.receive()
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
            worker.send(pickle.dumps((method, [argument[worker.part] for argument in arguments])))

    def _results(self) -> list[Any]:
        results = [worker.receive() for worker in self._workers]
        self._gather()
        return results

    def _gather(self) -> None:
        self.obs = np.concatenate([worker.obs for worker in self._workers])
        if self.spec.masked:
            self.mask = np.concatenate([worker.mask for worker in self._workers])

    def send(self, actions: np.ndarray) -> None:
        self._ask("step", actions)

    def receive(self) -> Transition:
        obs = self.obs
        return join_steps(self._results(), obs)

    def retire(self, which: np.ndarray) -> None:
        self._call("retire", which)

    def snapshot(self) -> list[dict[str, Any]]:
        return [snapshot for part in self._call("snapshot") for snapshot in part]

    def restore(self, snapshots: Sequence[Mapping[str, Any]]) -> np.ndarray:
        return np.concatenate(self._call("restore", snapshots))

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        while self._workers:
            self._workers.pop().stop()


def serve(parent_pid: int) -> None:
    """The main loop of a worker: answers requests until the parent closes the pipe or dies."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an environment prints must not mix with the replies.
    # A scheduler signals every process of a job, and the parent needs its workers to save.
    for number in (signal.SIGINT, *ending_signals()):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_follow_parent, args=(parent_pid,), daemon=True).start()
    if hasattr(os, "register_at_fork"):  # A fork that held the pipe would hide this exit.
        os.register_at_fork(after_in_child=lambda: os.dup2(2, replies.fileno()))

    def reply(message: Any) -> None:
        try:
            pickle.dump(message, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
        except OSError:  # A closed pipe gives EPIPE, but on Windows EINVAL.
            raise EOFError from None

    with contextlib.suppress(EOFError, OSError), replies:
        recipe, indices = pickle.load(requests)
        try:
            make, reading, seed, metrics = pickle.loads(recipe)
            with SerialEnvs(make, reading, seed=seed, indices=indices, metrics=metrics) as envs:
                result = None
                while True:
                    reply((result, envs.obs, envs.mask))
                    method, arguments = pickle.load(requests)
                    result = getattr(envs, method)(*arguments)
                    if isinstance(result, Transition):
                        result = result._replace(obs=None)  # The parent has it.
        except (RunError, UserError) as error:
            reply(error)
        except EOFError:
            raise
        except Exception as error:
            reply(
                RunError(f"The worker of environment {indices.start} failed ({describe(error)}).")
            )


def _follow_parent(pid: int) -> None:
    """Ends a worker whose parent was killed, even while its environment is stuck in a step."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)  # On Windows, `os.getppid` does not change when it dies.
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
