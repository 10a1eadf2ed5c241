"""Keeps the loops of several hosts in step. Host 0 leads, and the others repeat its calls."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bellmax.config import Config
from bellmax.errors import Interrupted, RunError, UserError
from bellmax.hardware import hosts
from bellmax.runs.signals import StopRequest
from bellmax.storage.checkpoints import Checkpoint
from bellmax.training.loop import Loop

_SLICE_SECONDS = 0.2  # A loop runs for about this long between checks for signals.


class Leader:
    """Host 0. Before each call of its loop that synchronizes, it orders the others to make it too.

    Attributes:
      stop: is set once any host has received a signal.
    """

    def __init__(self) -> None:
        self.stop = StopRequest()
        self._channel = hosts.Channel() if hosts.size() > 1 else None
        self._slice_steps = 1

    def order(self, action: str, **details: Any) -> None:
        """Sends the other hosts, if there are any, one of the actions that `follow` lists."""
        if not self._channel:
            return
        for host, reply in enumerate(self._channel.gather({"action": action, **details})):
            if reply.get("refusal") and action != "end":
                raise UserError(f"Host {host}: {reply['refusal']}")
            self.stop.relay(reply.get("signal", 0))

    def advance(self, loop: Loop, until_steps: int) -> None:
        """Trains on every host for a short time, and at most up to `until_steps`."""
        first, started = loop.steps, time.monotonic()
        if not self._channel:
            deadline = started + _SLICE_SECONDS
            loop.advance(until_steps, pause=lambda: self.stop() or time.monotonic() > deadline)
            return
        goal = min(until_steps, first + self._slice_steps)  # The hosts cannot agree on a time.
        self.order("advance", until_steps=goal)
        loop.advance(goal)
        fitting = (loop.steps - first) * _SLICE_SECONDS / (time.monotonic() - started)
        self._slice_steps = max(1, min(int(fitting), 4 * self._slice_steps))

    def dismiss(self, kind: type | None, error: BaseException | None, _: object) -> None:
        """Tells the other hosts how training ended. It takes the arguments of `__exit__`."""
        if kind is None:
            self.order("end", kind=None)
        elif isinstance(error, UserError | RunError | Interrupted):
            with contextlib.suppress(RunError):  # The error may be that the others are gone.
                self.order(
                    "end", kind=kind.__name__, text=str(error), number=self.stop.signal_number
                )


def follow(make_loop: Callable[[Config], Loop]) -> None:
    """Runs a host other than host 0. It takes its settings from host 0, and writes nothing."""
    channel, refusal = hosts.Channel(), ""
    with contextlib.ExitStack() as loops, StopRequest() as stop:
        while True:
            order = channel.gather({"signal": stop.signal_number, "refusal": refusal})[0]
            try:
                match order["action"]:
                    case "end":
                        break
                    case _ if refusal:
                        continue
                    case "start":
                        loops.close()
                        config = Config.from_flat(json.loads(order["settings"]))
                        loop = loops.enter_context(make_loop(config))
                    case "advance":
                        loop.advance(order["until_steps"])
                    case "open":
                        checkpoint = _open(Path(order["folder"]))
                    case "restore":
                        loop.restore(checkpoint.load_loop(), checkpoint.load_table)
                    case "drain":
                        loop.drain()
                    case "snapshot":
                        loop.snapshot()
            except UserError as error:
                refusal = str(error)
            except RunError:
                pass  # The leader gets the same error, and decides what happens next.
    if order["kind"] == "Interrupted":
        raise Interrupted(order["text"], order["number"])
    if order["kind"]:
        raise (RunError if order["kind"] == "RunError" else UserError)(order["text"])


def _open(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise UserError(f"This host cannot see {folder}. Put --out on a disk that all hosts share.")
    return Checkpoint.open(folder)
