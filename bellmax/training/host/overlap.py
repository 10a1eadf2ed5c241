"""Running each call of updates while the host prepares the next one."""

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
    """An `Updater` whose `run` only starts the work, and gives the feedback of the call before.

    Acting and priorities therefore lag by exactly one call, however long the calls take.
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

    def weights_of(self, acting: Packed) -> Weights:
        return self._weights.unpack(acting)

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self.acting = self._newest = self._copy(state.weights)

    def catch_up(self) -> None:
        self._wait()
        self.acting = self._newest

    def run(self, batches: Any, slots: np.ndarray | None = None) -> Feedback:
        inputs, count = self._inputs(batches)
        if not self._whole:
            inputs = jax.device_put(inputs, self._device)
        self.catch_up()
        feedback = self._feedback
        self.updates += count

        def work() -> tuple[Feedback, Packed]:
            with jax.default_device(self._device):  # Another thread does not inherit it.
                updated = self._call(inputs, count)
                return self._keep(updated, slots), self._own_copy(updated.weights)

        self._running = self._thread.submit(work)
        if hosts.size() > 1:  # Hosts must exchange updates and steps in one order.
            self._wait()
        return feedback

    def _copy(self, weights: Weights) -> Packed:
        packed = self._place(self._weights.pack_host(jax.device_get(weights)))
        return self._own_copy(packed)

    def _wait(self) -> None:
        if self._running:
            self._feedback, self._newest = self._running.result()
            self._running = None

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
