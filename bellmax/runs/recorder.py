"""Logging, evaluating and saving one run while its loop advances."""

import contextlib
import copy
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bellmax.config import Config
from bellmax.envs.seeds import derive_seed
from bellmax.errors import RunError, UserError
from bellmax.figures import plotting
from bellmax.hardware import device
from bellmax.policies.evaluation import evaluate
from bellmax.policies.policy import Policy
from bellmax.runs import curve, resume
from bellmax.runs.diagnosis import diagnose
from bellmax.runs.introduction import count_parameters
from bellmax.runs.learned_from import LearnedFrom
from bellmax.runs.progress import Progress
from bellmax.runs.signals import StopRequest
from bellmax.runs.watching import tracking
from bellmax.runs.watching.callbacks import Callback
from bellmax.runs.watching.evaluations import Evaluations
from bellmax.runs.watching.stopping import early_stop
from bellmax.settings import flatten
from bellmax.spaces.spec import Spec
from bellmax.storage import files
from bellmax.storage.checkpoints import Checkpoint
from bellmax.storage.folder import RunFolder, summary_of, versions
from bellmax.training.loop import Loop

_CURVE_SECONDS = 60

_log = logging.getLogger("bellmax")


def rebuild(folder: RunFolder, checkpoint: Checkpoint, track: str | None) -> None:
    """Writes every plain file of a finished run afresh, and completes any tracked copy."""
    checkpoint.load_table("log", folder.history)
    folder.write_config(checkpoint.header["config"])
    LearnedFrom.keep(checkpoint.header["config"], folder.path)
    folder.history.rewrite()
    _report(folder, checkpoint.header)
    if track:
        tracker = tracking.Tracker(folder, checkpoint.header["config"]["settings"], track)
        tracker.send(folder.history.records)
        tracker.end("finished")
        tracker.wait()


def load_snapshot(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the loop's `snapshot` gave. The weights are saved apart, so a policy loads quickly."""
    snapshot = checkpoint.load("loop")
    snapshot["agent"]["state"]["weights"] = checkpoint.load("weights")
    return snapshot


def _circumstances(record: dict[str, Any]) -> dict[str, Any]:
    """What must stay the same, beyond the settings, for a run to go on bit for bit."""
    return {**record["versions"], "device": record["device"], **record.get("execution", {})}


def _report(folder: RunFolder, header: dict[str, Any]) -> None:
    """Writes the summary and the curve."""
    files.replace_json(folder.path / "summary.json", summary_of(header))
    figure = curve.draw(folder.history.records, header["config"]["settings"])
    files.replace(folder.path / "curve.png", plotting.to_png(figure))


class Recorder:
    """One process's stretch of a run. Nothing here touches what the loop computes.

    Attributes:
      first_step: where the stretch begins.
      status: running, finished, stopped (by the callback), interrupted or failed.
      callback_error: what the callback raised, if that is why it stopped.
      problems: what seems to have gone wrong, once the run has finished.
    """

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
        given: Mapping[str, Any] | None,
        loop: Loop,
        policy: Policy,
        progress: Progress,
        stop: StopRequest,
        callback: Callback | None = None,
    ) -> None:
        self.config, self.folder, self.checkpoint = config, folder, checkpoint
        self.loop, self.policy, self.progress, self.stop = loop, policy, progress, stop
        self.first_step = checkpoint.header["steps"] if checkpoint else 0
        self.status, self.problems = "running", list[str]()
        self.callback_error: Exception | None = None
        self._callback, self._is_called_off = callback, False
        self._stopped_by: str | None = None
        self._tracker: tracking.Tracker | None = None
        self.parameters = count_parameters(loop)
        self.record: dict[str, Any] = {
            "format_version": files.FORMAT_VERSION,
            "versions": versions(),
            "device": device.describe(device.current()),
            "execution": loop.execution(),
            "settings": flatten(config),
            "given": given,
            "code": resume.own_code(config),
            **loop.task_record(),
        }
        fixed = loop.config
        self.periods = {
            "log": int(fixed.log_steps),
            "save": int(fixed.checkpoint_steps),
            **({"eval": int(fixed.eval_steps)} if config.eval_episodes and loop.task else {}),
        }
        self.done_at = dict.fromkeys(self.periods, 0)  # The step count when each was last done.
        self.evaluations = Evaluations()
        self.started = self.saved_time = self.drawn_time = time.monotonic()
        self.logged_seconds = 0.0

    def begin(self) -> None:
        if self.checkpoint:
            self._restore(self.checkpoint)
            # First of all, so that an extended run that is killed does not pass for finished.
            files.replace_json(self.folder.path / "summary.json", summary_of(self._header()))
        self.folder.write_config(self.record)
        if not self.checkpoint:
            self._save()
        LearnedFrom.keep(self.record, self.folder.path)
        self.folder.history.rewrite()
        if self.config.track:
            settings = self.record["settings"]
            self._tracker = tracking.Tracker(self.folder, settings, self.config.track)
            self._tracker.send(self.folder.history.records)

    @staticmethod
    def close_all(recorders: Sequence["Recorder"]) -> None:
        """Ends the tracked runs side by side, so that a service that is down is waited for once."""
        trackers = {one._tracker: one.status for one in recorders if one._tracker}
        for tracker, status in trackers.items():
            tracker.end(status)
        for tracker in trackers:
            tracker.wait()

    def attend(self, *, stopping: bool) -> None:
        """Does what is due, and ends the stretch if the run is over or it is `stopping`."""
        self.loop.check()
        self._log_and_evaluate()
        if not self.loop.finished and (setting := early_stop(self.config, self._header())):
            self._stopped_by = setting
            self._log_and_evaluate()
        is_cut_short = self._is_due("eval")  # By a signal.
        if self._is_over and not is_cut_short:
            self.status = "finished"
        elif stopping or is_cut_short:
            self.status = "interrupted"
        elif self._is_called_off:
            self.status = "stopped"
        if self.status != "running":
            self._save()
            _report(self.folder, self._latest().header)
            if self.status == "finished":
                self.problems = diagnose(self.loop, self.policy, self.folder.history.records)
            return
        overdue = time.monotonic() - self.saved_time >= self.config.checkpoint_seconds
        if self._is_due("save") or overdue:
            self._save()
        if time.monotonic() - self.drawn_time >= _CURVE_SECONDS:
            _report(self.folder, self._header())
            self.drawn_time = time.monotonic()

    def next_due(self) -> int:
        """The step count at which something next falls due."""
        return min((self.loop.steps // period + 1) * period for period in self.periods.values())

    def note_failure(self, error: RunError) -> None:
        self.status = "failed"
        with contextlib.suppress(RunError):
            _report(self.folder, self._header() | {"error": str(error)})

    def explain(self, error: RunError, *, named: bool) -> RunError:
        """The error with what was kept, and with the seed if it is to be `named`."""
        seed = f"Seed {self.config.seed}: " if named else ""
        steps = self._latest().header["steps"]
        explained = RunError(f"{seed}{error} The checkpoint of step {steps:,} is intact.")
        explained.__cause__ = error.__cause__
        return explained

    @property
    def _is_over(self) -> bool:
        return self.loop.finished or self._stopped_by is not None

    def _log_and_evaluate(self) -> None:
        if self._is_due("log"):
            self._log()
        if self._is_due("eval"):
            self._evaluate()

    def _is_due(self, job: str) -> bool:
        """Whether the step count has crossed a multiple of the chore's period, or the run ends."""
        if job not in self.periods:
            return False
        period, last, steps = self.periods[job], self.done_at[job], self.loop.steps
        return steps // period > last // period or (self._is_over and steps > last)

    def _log(self) -> None:
        seconds, steps = time.monotonic() - self.started, self.loop.steps
        speed = (steps - self.done_at["log"]) / max(seconds - self.logged_seconds, 1e-9)
        self._append(self.loop.drain() | {"steps_per_second": round(speed, 1)})
        self.done_at["log"], self.logged_seconds = steps, seconds

    def _evaluate(self) -> None:
        loop = self.loop
        assert loop.task
        self.policy.weights = loop.state.weights
        seed = derive_seed(self.config.seed, loop.steps)
        if result := evaluate(self.policy, loop.task, self.config, seed=seed, stop=self.stop):
            self.evaluations.add(result, loop.counts(), self.policy.weights)
            self.done_at["eval"] = loop.steps
            scores = {"eval/return": result["mean_return"], "eval/length": result["mean_length"]}
            if "human_normalized" in result:
                scores["eval/human_normalized"] = result["human_normalized"]
            self._append(loop.counts() | scores)

    def _append(self, record: dict[str, Any]) -> None:
        timings = {"seconds": round(time.monotonic() - self.started, 4), "time": time.time()}
        self.folder.history.append(record := record | timings)
        if self._tracker:
            self._tracker.send(self.folder.history.records)
        if self._callback and not self.callback_error:
            self._call_back(self._callback, record)

    def _call_back(self, callback: Callback, record: dict[str, Any]) -> None:
        """Whatever the user's code does, the run is saved before it ends."""
        try:
            offers = {"policy": self._current_policy, "seed": lambda: self.config.seed}
            self._is_called_off |= callback.stops(record, **offers)
        except Exception as error:
            self.callback_error, self._is_called_off = error, True

    def _current_policy(self) -> Policy:
        """One that the callback may keep. It shares the compiled programs, and nothing else."""
        policy = copy.copy(self.policy)
        policy.weights = jax.tree.map(jnp.array, self.loop.state.weights)
        policy._header = self._header()
        return policy

    def _header(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "stopped_by": self._stopped_by if self.status == "finished" else None,
            **self.loop.counts(),
            "seconds": round(time.monotonic() - self.started, 3),
            "parameters": self.parameters,
            **self.evaluations.header(),
            "config": self.record,
        }

    def _save(self) -> None:
        self.done_at["save"] = self.loop.steps
        snapshot = self.loop.snapshot()
        parts = {
            "weights": snapshot["agent"]["state"].pop("weights"),
            "loop": snapshot,
            "driver": {"done_at": self.done_at, "logged_seconds": self.logged_seconds},
            **self.evaluations.parts(),
        }
        tables = {"log": self.folder.history, **self.loop.tables}
        self.folder.checkpoints.save(self._header(), parts, tables)
        self.saved_time = time.monotonic()

    def _restore(self, checkpoint: Checkpoint) -> None:
        header, loop = checkpoint.header, self.loop
        then = header["config"]
        if Spec.from_json(then["spec"]) != loop.learner.spec:
            raise UserError(
                "The environment's observations or actions have changed since "
                f"{self.folder.path} was saved. Change them back, or use another --out."
            )
        before, now = _circumstances(then), _circumstances(self.record)
        if changes := [f"{k} {v} -> {now.get(k)}" for k, v in before.items() if now.get(k) != v]:
            _log.warning("The run goes on, but not bit for bit: %s.", ", ".join(changes))
        for name in resume.edited(then.get("code", {}), self.record["code"]):
            _log.warning("%s has been edited since this run began, which goes on with it.", name)
        own = checkpoint.load("driver")
        restarted = loop.restore(load_snapshot(checkpoint), checkpoint.load_table)
        checkpoint.load_table("log", self.folder.history)
        self.record |= loop.task_record()  # Where it started from is known only now.
        self.done_at |= own["done_at"]
        self.logged_seconds = own["logged_seconds"]
        self.evaluations.restore(checkpoint)
        self.saved_time = time.monotonic()
        self.started = self.saved_time - header["seconds"]
        self.progress.say(
            f"Resumed at step {loop.steps:,} in {self.folder.path}: restored parameters, "
            f"optimizer, schedules, random streams, logs, {loop.describe_restored(restarted)}."
        )
        if self.evaluations.last and not self.evaluations.best:
            _log.warning("This run has kept no best checkpoint so far. It does so from now on.")
        if restarted:
            _log.warning(
                "%d environment(s) did not follow from their seed and actions, and begin a new "
                "episode. The replay stays valid, but the run is no longer exact.",
                restarted,
            )

    def _latest(self) -> Checkpoint:
        assert self.folder.checkpoints.latest
        return self.folder.checkpoints.latest
