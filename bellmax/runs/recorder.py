"""Logs, evaluates and saves one run while its loop advances."""

import contextlib
import copy
import functools
import logging
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bellmax.agents import states
from bellmax.config import Config
from bellmax.envs.seeds import derive_seed
from bellmax.errors import RunError, UserError, describe, describe_in_place, inessential
from bellmax.hardware import device, hosts
from bellmax.policies.evaluation import evaluate, evaluate_better_way, warn_of_hidden_state
from bellmax.policies.policy import Policy
from bellmax.runs import curve, rescue, resume
from bellmax.runs.diagnosis import diagnose
from bellmax.runs.introduction import count_parameters
from bellmax.runs.learned_from import LearnedFrom
from bellmax.runs.multi_host import Leader
from bellmax.runs.progress import Progress
from bellmax.runs.watching import tracking
from bellmax.runs.watching.callbacks import Callback
from bellmax.runs.watching.stopping import early_stop, is_finished, with_evaluation
from bellmax.settings import flatten
from bellmax.spaces.spec import Spec
from bellmax.storage import files
from bellmax.storage.checkpoints import Checkpoint
from bellmax.storage.folder import RunFolder, versions
from bellmax.training.loop import Loop

_CURVE_SECONDS = 60

_log = logging.getLogger("bellmax")


class Job(NamedTuple):
    """One seed's run, with the checkpoint to resume from and the names of the user's settings."""

    config: Config
    folder: RunFolder
    checkpoint: Checkpoint | None
    given: Mapping[str, Any] | None

    @property
    def is_finished(self) -> bool:
        """Whether the run needs no more training."""
        return self.checkpoint is not None and is_finished(self.config, self.checkpoint.header)


class Recorder:
    """Logs, evaluates and saves a run during one launch, without affecting what it computes.

    Attributes:
      first_step: the step at which this launch begins.
      status: running, finished, stopped (by the callback), interrupted or failed.
      failure: the error, if the run has failed.
      callback_error: what the callback raised, if that stopped the run.
      problems: the warnings of `diagnose`, once the run has finished.
      tracker: the connection to the service of `--track`, once the run has begun.
    """

    def __init__(
        self,
        job: Job,
        loop: Loop,
        policy: Policy,
        progress: Progress,
        leader: Leader,
        callback: Callback | None,
    ) -> None:
        self.config, self.folder, self.checkpoint, given = job
        self.loop, self.policy, self.progress, self.leader = loop, policy, progress, leader
        self.first_step = self._saved_step = job.checkpoint.header["steps"] if job.checkpoint else 0
        self.status, self.problems = "running", list[str]()
        self.failure: BaseException | None = None
        self.callback_error: BaseException | None = None
        self._callback, self._callback_stops = callback, False
        self._stopped_by: str | None = None
        self.tracker: tracking.Tracker | None = None
        names = given["names"] if given else ()
        is_decided = self.config.eval_stochastic or "eval_stochastic" in names
        self._has_warned_of_state = False
        self._may_sample = loop.learner.learns_to_sample and not is_decided
        self.parameters = count_parameters(loop)
        self.record: dict[str, Any] = {
            "format_version": files.FORMAT_VERSION,
            "versions": versions(),
            "device": device.describe(device.current()),
            "execution": loop.execution(),
            "settings": flatten(self.config),
            "given": given,
            "code": resume.own_code(self.config),
            "env_fingerprint": loop.task.fingerprint() if loop.task else None,
            **loop.task_record(),
        }
        self.periods = {"log": loop.config.log_steps, "save": loop.config.checkpoint_steps}
        if self.config.eval_episodes and loop.task:
            self.periods["eval"] = loop.config.eval_steps
        self.done_at = dict.fromkeys(self.periods, 0)  # The step at which each was last done.
        self.scores: dict[str, Any] = {"evaluation": None, "best": None, "stale_evaluations": 0}
        self._best_weights: Any = None
        self._is_log_complete = True
        self.started = self.saved_time = self.drawn_time = time.monotonic()
        self.logged_seconds = 0.0

    def begin(self) -> None:
        """Restores the checkpoint or saves the first one, and writes the folder's other files."""
        if self.checkpoint:
            self._restore(self.checkpoint)
            # This comes first, so that an extended run that is killed does not look finished.
            _write_summary(self.folder, self._header())
        self.folder.write_config(self.record)
        if not self.checkpoint:
            self._save()
        self.tracker = _publish_history(self.folder, self.record, self.config.track)

    def attend(self, *, stopping: bool) -> None:
        """Does whatever is due, and ends the launch if the run is over or `stopping` is set."""
        self.loop.check()
        self._log_and_evaluate()
        if not self.loop.finished and (setting := early_stop(self.config, self._header())):
            self._stopped_by = setting
            self._log_and_evaluate()
        is_cut_short = self._is_due("eval")  # A signal has interrupted the evaluation.
        if self._is_over and not is_cut_short:
            self.status = "finished"
        elif stopping or is_cut_short:
            self.status = "interrupted"
        elif self._callback_stops:
            self.status = "stopped" if _is_deliberate(self.callback_error) else "failed"
        if self.status != "running":
            _write_summary_and_curve(self.folder, self._save())
            if self.status == "finished":
                with inessential(f"the diagnosis of {self.folder.path}"):
                    self.problems = diagnose(self.loop, self.policy, self.folder.history.records)
            return
        is_overdue = time.monotonic() - self.saved_time >= self.config.checkpoint_seconds
        if self._is_due("save") or is_overdue:
            self._save()
        if time.monotonic() - self.drawn_time >= _CURVE_SECONDS:
            self._summarize()
            self.drawn_time = time.monotonic()

    def next_due(self) -> int:
        """Returns the next step at which the run must log, evaluate or save."""
        periods = map(int, self.periods.values())
        return min((self.loop.steps // period + 1) * period for period in periods)

    def fail(self, error: BaseException, *, can_resume: bool) -> None:
        """Ends the launch after `error`, and saves as much as it can.

        That is a whole checkpoint if the loop `can_resume` from where it is, and the disk has room.
        Otherwise it is the current weights if they are healthy, and the best ones in any case.
        """
        self.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        self.failure = error
        is_saved = self.loop.has_lost_episodes and self.loop.steps == self._saved_step
        if can_resume and not is_saved and hosts.size() == 1:  # Other hosts may be gone.
            with contextlib.suppress(Exception):
                self._save()
        found = rescue.healthy_weights(self.loop)
        if not found and (best := self.scores["best"]):
            counts = {name: best[name] for name in ("steps", "updates")}
            found = rescue.Healthy(counts, self._best_weights)
        self.save_weights(found)

    def save_weights(self, found: rescue.Healthy | None) -> None:
        """Saves a failed run's weights, unless newer ones are on disk, and writes its summary."""
        if found:
            header, parts = self._header() | found.counts, {"weights": found.weights}
            best = {"best": self._best_weights} if self.scores["best"] else {}
            try:
                self.folder.rescue(header, parts | best)
            except RunError:
                with contextlib.suppress(RunError):  # The disk may have room for one set.
                    self.folder.rescue(header | {"best": None}, parts)
        self._summarize()

    @property
    def _is_over(self) -> bool:
        return self.loop.finished or self._stopped_by is not None

    def _is_due(self, action: str) -> bool:
        """Whether it is time to `log`, `eval` or `save`: after each period, and at the end."""
        if action not in self.periods:
            return False
        period, last, steps = int(self.periods[action]), self.done_at[action], self.loop.steps
        return steps // period > last // period or (self._is_over and steps > last)

    def _log_and_evaluate(self) -> None:
        if self._is_due("log"):
            self._log()
        if self._is_due("eval"):
            self._evaluate()

    def _log(self) -> None:
        seconds, steps = time.monotonic() - self.started, self.loop.steps
        speed = (steps - self.done_at["log"]) / max(seconds - self.logged_seconds, 1e-9)
        self.leader.order("drain")
        self._append(self.loop.drain() | {"steps_per_second": round(speed, 1)})
        self.done_at["log"], self.logged_seconds = steps, seconds

    def _evaluate(self) -> None:
        loop = self.loop
        assert loop.task
        self.policy.weights = loop.state.weights
        seed = derive_seed(self.config.seed, loop.steps)
        trained_on = loop.first_env()
        options: dict[str, Any] = {"seed": seed, "stop": self.leader.stop, "trained_on": trained_on}
        play = functools.partial(evaluate, self.policy, loop.task, self.config, **options)
        returns = [score for score, _ in loop.statistics.recent]
        try:
            result = evaluate_better_way(self.policy, play, returns) if self._may_sample else play()
        except RunError:
            raise
        except (Exception, SystemExit) as error:  # For example, a copy could not be built.
            raise RunError(f"In evaluation: {describe_in_place(error).rstrip('.')}.") from error
        if result:
            best = self.scores["best"]
            if best and not best["updates"] and not self.config.start_from:
                self.scores["best"] = None  # Untrained weights give way, however lucky they were.
            self.scores = with_evaluation(self.scores, result, loop.counts())
            if self.scores["best"]["steps"] == loop.steps:
                self._best_weights = states.to_plain(self.policy.weights)
            self.done_at["eval"] = loop.steps
            scores = {"eval/return": result["mean_return"], "eval/length": result["mean_length"]}
            if "human_normalized" in result:
                scores["eval/human_normalized"] = result["human_normalized"]
            self._append(loop.counts() | scores)
            if not self._has_warned_of_state:
                self._has_warned_of_state = warn_of_hidden_state(loop.task, self.config, trained_on)

    def _append(self, record: dict[str, Any]) -> None:
        """Passes a record to the log files, the tracker and the callback."""
        timings = {"seconds": round(time.monotonic() - self.started, 4), "time": time.time()}
        record, was_complete = record | timings, self._is_log_complete
        self._is_log_complete = False
        with inessential(f"the log files of {self.folder.path.absolute()}"):
            self.folder.history.append(record)
            self._is_log_complete = was_complete
        if self.tracker:
            self.tracker.send(self.folder.history.records)
        if self._callback and not self.callback_error:
            try:
                self._callback_stops |= self._callback(record, self._copy_policy, self.config.seed)
            except (Exception, SystemExit) as error:  # It is raised again once the run is saved.
                self.callback_error, self._callback_stops = error, True

    def _copy_policy(self) -> Policy:
        """Returns a policy that the callback may keep. It shares only the compiled programs."""
        policy = copy.copy(self.policy)
        policy.weights = jax.tree.map(jnp.array, self.loop.state.weights)
        policy._header = self._header()
        return policy

    def _header(self) -> dict[str, Any]:
        error = self.failure or self.callback_error
        text = str(error) if isinstance(error, RunError | UserError) else error and describe(error)
        return {
            "status": self.status,
            **({"error": text} if self.status == "failed" else {}),
            "stopped_by": self._stopped_by if self.status == "finished" else None,
            **self.loop.counts(),
            "seconds": round(time.monotonic() - self.started, 3),
            "parameters": self.parameters,
            **self.scores,
            "config": self.record,
        }

    def _save(self) -> dict[str, Any]:
        """Saves a checkpoint, and returns its header."""
        self.done_at["save"] = self.loop.steps
        self.leader.order("snapshot")
        snapshot = self.loop.snapshot()
        parts = {
            "weights": snapshot["agent"]["state"].pop("weights"),
            "loop": snapshot,
            "driver": {"done_at": self.done_at, "logged_seconds": self.logged_seconds},
        }
        if self.scores["best"]:
            parts["best"] = self._best_weights
        header, tables = self._header(), {"log": self.folder.history, **self.loop.tables}
        self.folder.checkpoints.save(header, parts, tables)
        self.folder.remove_outdated_rescue(header)
        self._saved_step, self.saved_time = self.loop.steps, time.monotonic()
        if not self._is_log_complete or not (self.folder.path / "config.json").exists():
            with inessential(f"the log files of {self.folder.path.absolute()}"):
                self.folder.write_config(self.record)
                LearnedFrom.keep(self.record, self.folder.path)
                self.folder.history.rewrite()
                self._is_log_complete = True
        return header

    def _summarize(self) -> None:
        """Writes the summary between saves. It names only a best checkpoint that is on disk."""
        saved = self.folder.newest_with("best")
        best = saved.header["best"] if saved else None
        _write_summary_and_curve(self.folder, self._header() | {"best": best})

    def _restore(self, checkpoint: Checkpoint) -> None:
        loop = self.loop
        _compare_with_saved(self.record, checkpoint.header["config"], loop, self.folder)
        self.leader.order("open", folder=str(checkpoint.folder.resolve()))
        self.leader.order("restore")  # By now, a host that cannot open it has said so.
        restarted = loop.restore(checkpoint.load_loop(), checkpoint.load_table)
        checkpoint.load_table("log", self.folder.history)
        self.record |= loop.task_record()  # Only now does the loop know where it started from.
        own = checkpoint.load("driver")
        self.done_at |= own["done_at"]
        self.logged_seconds = own["logged_seconds"]
        self.scores = {name: checkpoint.header[name] for name in self.scores}
        if self.scores["best"]:
            self._best_weights = checkpoint.load("best")
        elif self.scores["evaluation"]:
            _log.warning("This run has kept no best checkpoint so far. It does so from now on.")
        self.saved_time = time.monotonic()
        self.started = self.saved_time - checkpoint.header["seconds"]
        self.progress.say(
            f"Resumed at step {loop.steps:,} in {self.folder.path}: restored parameters, "
            f"optimizer, schedules, random streams, logs, {loop.describe_restored(restarted)}."
        )
        if restarted:
            _log.warning(
                "%d environment(s) could not be restored from their seed and actions, and begin a "
                "new episode. The stored steps stay valid, but the resume is not exact.",
                restarted,
            )


def rebuild(folder: RunFolder, checkpoint: Checkpoint, track: str | None) -> None:
    """Rewrites a finished run's files from its checkpoint, and completes any tracked run."""
    checkpoint.load_table("log", folder.history)
    folder.write_config(checkpoint.header["config"])
    _write_summary_and_curve(folder, checkpoint.header)
    if tracker := _publish_history(folder, checkpoint.header["config"], track):
        tracking.finish({tracker: "finished"})


def _publish_history(
    folder: RunFolder, record: dict[str, Any], track: str | None
) -> tracking.Tracker | None:
    """Writes the episode ids and the logs so far, and starts a tracker if `track` names one."""
    LearnedFrom.keep(record, folder.path)
    with inessential(f"the log files of {folder.path.absolute()}"):
        folder.history.rewrite()
    if not track:
        return None
    tracker = tracking.Tracker(folder, record["settings"], track)
    tracker.send(folder.history.records)
    return tracker


def _is_deliberate(error: BaseException | None) -> bool:
    """Whether a callback that raised `error`, if anything, meant to stop without a failure."""
    return error is None or (isinstance(error, SystemExit) and not error.code)


def _write_summary(folder: RunFolder, header: dict[str, Any]) -> None:
    with inessential(f"the summary of {folder.path.absolute()}"):
        folder.write_summary(header)


def _write_summary_and_curve(folder: RunFolder, header: dict[str, Any]) -> None:
    _write_summary(folder, header)
    with inessential(f"the learning curve of {folder.path.absolute()}"):
        image = curve.to_png(folder.history.records, header["config"]["settings"])
        files.replace(folder.path / "curve.png", image)


def _compare_with_saved(
    record: dict[str, Any], saved: dict[str, Any], loop: Loop, folder: RunFolder
) -> None:
    """Raises if the spaces have changed, and warns if versions, hardware or user code have."""
    if Spec.from_json(saved["spec"]) != loop.learner.spec:
        raise UserError(
            f"The environment's observations or actions have changed since {folder.path} was "
            "saved. Change them back, or use another --out."
        )
    before, now = (
        {**one["versions"], "device": one["device"], **one["execution"]} for one in (saved, record)
    )
    if changes := [f"{k} {v} -> {now.get(k)}" for k, v in before.items() if now.get(k) != v]:
        _log.warning("The run goes on, but not bit for bit: %s.", ", ".join(changes))
    for name in resume.edited(saved["code"], record["code"]):
        _log.warning("%s has been edited since this run began. The new code is used.", name)
