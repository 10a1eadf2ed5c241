"""Implements `--overlap`: runs updates on a thread while the host prepares the next batches."""

import concurrent.futures
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bellmax.agents import Learner, Weights, states
from bellmax.hardware import device, hosts
from bellmax.hardware.packing import Packed
from bellmax.training.host.updater import Updater
from bellmax.training.learning import Feedback
from bellmax.training.schedule import UpdateSchedule


class OverlappingUpdater(Updater):
    """An `Updater` whose `run` only starts the updates, and returns the previous call's feedback.

    The acting weights and the priorities therefore lag by exactly one call, however long it takes.
    """

    _acts_with_a_copy = True

    def __init__(self, learner: Learner, schedule: UpdateSchedule, **options: Any) -> None:
        super().__init__(learner, schedule, **options)
        self._weights = self.programs.weights_packing
        self.acting_template = self._weights.template
        self._device = device.current()
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._running: concurrent.futures.Future | None = None
        self._feedback = Feedback()

    def run(self, batches: Any, slots: np.ndarray | None, count: int) -> Feedback:
        call = self._calls.get(count) or self.compile(batches)
        inputs = call.pack((batches, self._clock(count)))
        if not self._replicated:
            inputs = jax.device_put(inputs, self._device)
        self.catch_up()
        feedback = self._feedback
        self.updates += count

        def update() -> tuple[Feedback, Packed]:
            with jax.default_device(self._device):  # A thread does not inherit it.
                updated = call.run(*self._packed, self._sums, inputs)
                return self._keep(updated, slots), self._local(updated.weights)

        self._running = self._thread.submit(update)
        if hosts.size() > 1:  # All hosts must exchange gradients and steps in the same order.
            self._wait()
        return feedback

    def catch_up(self) -> None:
        """Waits for the running updates, and acts with their weights from now on."""
        self._wait()
        self.acting = self._newest

    def _wait(self) -> None:
        if self._running:
            self._feedback, self._newest = self._running.result()
            self._running = None

    def weights_of(self, acting: Packed) -> Weights:
        return self._weights.unpack(acting)

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self.acting = self._newest = self._copy(state.weights)

    def _copy(self, weights: Weights) -> Packed:
        return self._local(self._to_devices(self._weights.pack_host(jax.device_get(weights))))

    def snapshot(self) -> dict[str, Any]:
        saved = super().snapshot()
        acting = states.to_plain(self.weights_of(jax.device_get(self.acting)))
        return saved | {"acting": acting, "feedback": self._feedback._asdict()}

    def restore(self, saved: Mapping[str, Any]) -> None:
        super().restore(saved)
        self.acting = self._copy(states.from_plain(self.template.weights, saved["acting"]))
        self._feedback = Feedback(**saved["feedback"])

    def close(self) -> None:
        self._thread.shutdown()
