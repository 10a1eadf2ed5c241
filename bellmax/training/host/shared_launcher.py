"""Acting and updating in a single call, with the frames kept on the accelerator."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from bellmax.agents import Learner
from bellmax.hardware import device
from bellmax.hardware.packing import Packed, Packing
from bellmax.replay.frames import FrameStore, observations, with_observations, write
from bellmax.training.host.launcher import Answer, Launcher, Request
from bellmax.training.host.overlap import OverlappingUpdater
from bellmax.training.host.programs import Updated
from bellmax.training.host.updater import Updater
from bellmax.training.learning import Feedback
from bellmax.training.metrics import zero_sums

# From the frames, a state in two parts, a request and further work to an answer and a result.
_Stage: TypeAlias = Callable[[Array, Any, Any, Request, Any], tuple[Answer, Any]]


class _Call(NamedTuple):
    """A compiled function, and the packing of the small arrays that the host gives it."""

    run: Any
    inputs: Packing


class SharedLauncher(Launcher):
    """Stores new frames, updates and acts in one call. Observations and batches hold ids.

    With `--overlap` the actions do not depend on the update, so the call only gathers its batches.
    """

    def __init__(
        self, learner: Learner, updater: Updater, numerics: device.Numerics, frames: FrameStore
    ) -> None:
        super().__init__(learner, updater, numerics)
        self._frames = frames
        self._overlaps = isinstance(updater, OverlappingUpdater)
        self._calls: dict[tuple[_Stage, int, int], _Call] = {}

    def compile_update(self, batches: Any, num_envs: int) -> int:
        """Without `--overlap`, the same call also acts for a group of `num_envs`."""
        if self._overlaps:
            return self._updater.compile(batches)
        count = jax.tree.leaves(batches)[0].shape[0]
        request = self._example_request(self._frames.id_spec, num_envs)
        work = self._frames.id_shapes(batches), np.zeros((count, 2), np.uint32)
        joined, alone = self._updater.packing.template
        call = self._compiled(self._update_and_act, joined, (alone, zero_sums()), request, work)
        return device.prepare_scratch(call.run)

    def compile_acting(self, num_envs: int) -> int:
        request = self._example_request(self._frames.id_spec, num_envs)
        acting = self._updater.acting_template
        call = self._compiled(self._gather_and_act, acting, None, request, [])
        return device.prepare_scratch(call.run)

    def act(self, request: Request) -> Answer:
        request, _ = self._locate(request, [])
        answer, _ = self._launch(self._gather_and_act, self._updater.acting, None, request, [])
        return answer

    def update(self, batches: Any, slots: np.ndarray | None) -> Feedback:
        gathered = self._frames.gather_now(observations(batches))
        return self._updater.run(with_observations(batches, gathered), slots)

    def update_and_act(
        self, batches: Any, slots: np.ndarray | None, request: Request
    ) -> tuple[Feedback, Answer]:
        """What `update` and then `act` give."""
        updater = self._updater
        request, places = self._locate(request, observations(batches))
        if self._overlaps:
            updater.catch_up()
            answer, found = self._launch(
                self._gather_and_act, updater.acting, None, request, places
            )
            return updater.run(with_observations(batches, found), slots), answer
        (joined, alone), sums, clock = updater.begin_call(batches)
        work = with_observations(batches, places), clock
        answer, updated = self._launch(self._update_and_act, joined, (alone, sums), request, work)
        return updater.end_call(updated, slots), answer

    def _locate(self, request: Request, ids: list[np.ndarray]) -> tuple[Request, list[np.ndarray]]:
        obs, *places = self._frames.locate([request.obs, *ids])
        return request._replace(obs=obs), places

    def _launch(
        self, stage: _Stage, kept: Any, donated: Any, request: Request, work: Any
    ) -> tuple[Answer, Any]:
        """Stores the newest frames and runs `stage`, whose state is `kept` or `donated`."""
        frames, call = self._frames, self._compiled(stage, kept, donated, request, work)
        places, new = frames.take_unsent(len(request.obs))
        inputs = call.inputs.pack_host((places, request._replace(memory=None), work))
        frames.array, answer, result = call.run(
            frames.array, donated, kept, new, request.memory, inputs
        )
        answer.actions.copy_to_host_async()
        return answer, result

    def _compiled(
        self, stage: _Stage, kept: Any, donated: Any, request: Request, work: Any
    ) -> _Call:
        count, frames = len(request.obs), self._frames.template
        if known := self._calls.get(kind := (stage, count, len(work))):
            return known
        packing = Packing((np.zeros(count, np.int32), request._replace(memory=None), work))

        def launch(
            array: Array, donated: Any, kept: Any, new: Array, memory: Any, inputs: Packed
        ) -> tuple[Any, ...]:
            places, request, work = packing.unpack(inputs)
            array = write(array, places, new)
            return array, *stage(array, kept, donated, request._replace(memory=memory), work)

        new = jax.ShapeDtypeStruct((count, frames.shape[1]), frames.dtype)
        run = device.jit(launch, numerics=self._numerics, donate_argnums=(0, 1))
        lowered = run.lower(frames, donated, kept, new, request.memory, packing.template)
        self._calls[kind] = _Call(lowered.compile(), packing)
        return self._calls[kind]

    # The stages, which run under `jit`.

    def _gather_and_act(
        self, array: Array, acting: Packed, _: None, request: Request, places: list[Array]
    ) -> tuple[Answer, list[Array]]:
        obs, *gathered = self._frames.gather(array, [request.obs, *places])
        return self._answer(self._updater.weights_of(acting), request._replace(obs=obs)), gathered

    def _update_and_act(
        self, array: Array, joined: Array, donated: Any, request: Request, work: Any
    ) -> tuple[Answer, Updated]:
        (alone, sums), (batches, clock), updater = donated, work, self._updater
        obs, *gathered = self._frames.gather(array, [request.obs, *observations(batches)])
        batches = with_observations(batches, gathered)
        updated = updater.programs.update(joined, alone, sums, batches, clock)
        updated = jax.lax.optimization_barrier(updated)  # Or XLA may repeat its last steps.
        return self._answer(updater.weights_of(updated.packed), request._replace(obs=obs)), updated
