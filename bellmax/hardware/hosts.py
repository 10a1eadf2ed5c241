"""Training one agent on several devices or hosts."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from bellmax.errors import RunError, UserError, describe
from bellmax.hardware import device, sharding
from bellmax.settings import Settings, setting
from bellmax.spaces import limits

_HEADER = 8  # The number of bytes that hold a message's length.
_WAIT_SECONDS = 300


class Topology(Settings):
    """The devices and hosts that train one agent. Each field is also a flag of `bellmax train`."""

    num_devices: int = setting(
        1,
        "The number of this host's devices that share each update.",
        at_least=1,
        at_most=limits.MOST_PROCESSES,
    )
    num_hosts: int = setting(
        1,
        "Processes that share the updates and environments.",
        at_least=1,
        at_most=limits.MOST_PROCESSES,
    )
    host_index: int = setting(0, "This host's index. Host 0 writes the run.", at_least=0)
    coordinator: str | None = setting(None, "ADDRESS:PORT, where host 0 listens for the others.")

    def check(self) -> None:
        if self.host_index >= self.num_hosts:
            raise UserError(
                f"--host_index counts from 0, and must be below --num_hosts={self.num_hosts}."
            )
        if (self.num_hosts > 1) != (self.coordinator or "").rpartition(":")[2].isdigit():
            raise UserError(
                "Several --num_hosts need --coordinator=ADDRESS:PORT, and one host needs none."
            )

    @contextlib.contextmanager
    def at_work(self, device_name: str | None) -> Iterator[None]:
        """Runs a block on the chosen devices of all hosts. Call `join` first."""
        with device.using(device_name):
            platform = device.current().platform
            found = [jax.local_devices(host, platform) for host in range(self.num_hosts)]
            if self.num_devices > 1 and ":" in (device_name or ""):
                raise UserError(f"--device={device_name} is one device. Use --device={platform}.")
            if (fewest := min(map(len, found))) < self.num_devices:
                raise UserError(
                    f"--num_devices={self.num_devices} is more than the {fewest} that JAX sees. "
                    f"Lower it, or simulate them with JAX_NUM_CPU_DEVICES={self.num_devices}."
                )
            with sharding.over([one for own in found for one in own[: self.num_devices]]):
                yield

    def join(self) -> None:
        """Connects to the other hosts, if there are any."""
        if self.num_hosts == 1 or jax.distributed.is_initialized():
            return
        device.prepare()
        logging.getLogger("bellmax").warning("Waiting for the hosts at %s.", self.coordinator)
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.num_hosts,
                self.host_index,
                cluster_detection_method="deactivate",
                initialization_timeout=_WAIT_SECONDS,
                coordinator_bind_address=self.coordinator,  # Otherwise it listens everywhere.
            )
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"The hosts could not connect ({describe(error)[:200]}). Check --coordinator, and "
                "start training before anything else uses JAX."
            ) from error


def size() -> int:
    """Returns the number of hosts that currently share the work."""
    return jax.process_count() if sharding.count() > 1 else 1


class Channel:
    """Exchanges messages of similar size. All hosts must call `gather` in the same order."""

    def __init__(self) -> None:
        self._capacity = 256

    def gather(self, message: Any) -> list[Any]:
        """Sends a dict of arrays and JSON values, and returns every host's, in order of index."""
        data = serialization.msgpack_serialize(message)
        while True:
            packet = (len(data).to_bytes(_HEADER) + data)[: self._capacity]
            try:
                rows = multihost_utils.process_allgather(
                    np.frombuffer(packet.ljust(self._capacity), np.uint8)
                )
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                raise RunError(f"A host was lost ({describe(error)[:120]}).") from error
            ends = [_HEADER + int.from_bytes(row[:_HEADER].tobytes()) for row in rows]
            if max(ends) <= self._capacity:
                parts = (row[_HEADER:end].tobytes() for row, end in zip(rows, ends, strict=True))
                return list(map(serialization.msgpack_restore, parts))
            self._capacity = max(ends) * 9 // 8
