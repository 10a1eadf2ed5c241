"""Keeps the loops of several hosts in step. Host 0 leads, and the others repeat its calls."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from bellmax.config import Config
from bellmax.errors import Interrupted, RunError, UserError
from bellmax.hardware import hosts
from bellmax.runs.signals import StopRequest
from bellmax.settings import flatten
from bellmax.storage.checkpoints import Checkpoint
from bellmax.training.loop import Loop

SLICE_SECONDS = 0.2  # A loop runs for about this long between looks at signals and progress.


class Leader:
    """Sends host 0's orders to the other hosts."""

    def __init__(self) -> None:
        self._channel = hosts.Channel()

    def order(self, action: str, **details: Any) -> int:
        """Sends an order. Returns the number of a signal that another host has received, or 0."""
        heard = self._channel.gather({"action": action, **details})
        for host, message in enumerate(heard):
            if message.get("refusal") and action != "end":
                raise UserError(f"Host {host}: {message['refusal']}")
        return max(message.get("signal", 0) for message in heard)


@contextlib.contextmanager
def leading() -> Iterator[Leader]:
    """Makes this host the leader, and tells the others how the block ended."""
    leader = Leader()
    try:
        yield leader
    except (UserError, RunError, Interrupted) as error:
        with contextlib.suppress(RunError):  # The error may be that the others are gone.
            number = error.signal_number if isinstance(error, Interrupted) else 0
            leader.order("end", kind=type(error).__name__, text=str(error), number=number)
        raise
    leader.order("end", kind=None)


class LedLoop:
    """A proxy for the leader's loop. It orders the other hosts to repeat each call that syncs."""

    def __init__(
        self,
        leader: Leader,
        make: Callable[[Config], Loop],
        config: Config,
        checkpoint: Checkpoint | None,
        stop: StopRequest,
    ) -> None:
        self._leader, self._checkpoint, self._stop = leader, checkpoint, stop
        self._slice_steps = 1
        self._order("start", settings=json.dumps(flatten(config)))
        self._loop = make(config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)

    def _order(self, action: str, **details: Any) -> None:
        self._stop.relay(self._leader.order(action, **details))

    def advance(self, until_steps: int, *, pause: Callable[[], bool]) -> None:
        """Advances by a step count that is fixed in advance, since the hosts' clocks differ."""
        first, started = self._loop.steps, time.monotonic()
        self._order("advance", until_steps=(goal := min(until_steps, first + self._slice_steps)))
        self._loop.advance(goal)
        fitting = (self._loop.steps - first) * SLICE_SECONDS / (time.monotonic() - started)
        self._slice_steps = max(1, min(int(fitting), 4 * self._slice_steps))

    def drain(self) -> dict[str, float]:
        self._order("drain")
        return self._loop.drain()

    def snapshot(self) -> dict[str, Any]:
        self._order("snapshot")
        return self._loop.snapshot()

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        assert self._checkpoint
        self._order("open", folder=str(self._checkpoint.folder.resolve()))
        self._order("restore")  # By now, a host that cannot open it has said so.
        return self._loop.restore(saved, load_table)


def follow(make: Callable[[Config], Loop]) -> None:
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
                        loop = loops.enter_context(make(config))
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
