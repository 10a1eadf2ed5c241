"""Logging, evaluating and saving one run while its loop advances."""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from bellmax import plotting
from bellmax.agents.base import ReplayLearner
from bellmax.config import Config
from bellmax.envs.base import derive_seed
from bellmax.envs.pictures import describe_reading
from bellmax.errors import RunError, UserError
from bellmax.hardware import device
from bellmax.policies.evaluation import evaluate
from bellmax.policies.policy import Policy
from bellmax.runs import curve, resume
from bellmax.runs.diagnosis import diagnose
from bellmax.runs.evaluations import Evaluations
from bellmax.runs.progress import Progress
from bellmax.runs.signals import StopRequest
from bellmax.settings import flatten
from bellmax.settings.values import to_text
from bellmax.spec import Spec
from bellmax.storage import files
from bellmax.storage.checkpoints import Checkpoint
from bellmax.storage.folder import RunFolder, versions
from bellmax.training.loop import Loop

_CURVE_SECONDS = 60

_log = logging.getLogger("bellmax")


def rebuild(folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Writes every plain file of a finished run afresh."""
    checkpoint.load_table("log", folder.history)
    folder.write_config(checkpoint.header["config"])
    folder.history.rewrite()
    _report(folder, checkpoint.header)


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
    settings = header["config"]["settings"]
    summary = {name: settings[name] for name in ("agent", "env", "seed")}
    summary |= {"data": settings["data"]} if settings.get("data") else {}
    summary |= {name: value for name, value in header.items() if name != "config"}
    files.replace_json(
        folder.path / "summary.json", {"format_version": files.FORMAT_VERSION, **summary}
    )
    figure = curve.draw(folder.history.records, settings)
    files.replace(folder.path / "curve.png", plotting.to_png(figure))


class Recorder:
    """One process's stretch of a run. Nothing here touches what the loop computes.

    Attributes:
      first_step: where the stretch begins.
      status: running, finished, interrupted or failed.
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
    ) -> None:
        self.config, self.folder, self.checkpoint = config, folder, checkpoint
        self.loop, self.policy, self.progress, self.stop = loop, policy, progress, stop
        self.first_step = checkpoint.header["steps"] if checkpoint else 0
        self.status, self.problems = "running", list[str]()
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(policy.weights.params))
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
        self.folder.write_config(self.record)
        if not self.checkpoint:
            self._save()
        self.folder.history.rewrite()

    def attend(self, *, stopping: bool) -> None:
        """Does what is due, and ends the stretch if the budget is spent or it is `stopping`."""
        loop = self.loop
        loop.check()
        if self._is_due("log"):
            self._log()
        if self._is_due("eval"):
            self._evaluate()
        if loop.finished or stopping or self._is_due("eval"):  # A signal cuts an evaluation short.
            self.status = (
                "finished" if loop.finished and not self._is_due("eval") else "interrupted"
            )
            self._save()
            _report(self.folder, self._latest().header)
            if self.status == "finished":
                self.problems = diagnose(loop, self.policy, self.folder.history.records)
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

    def _is_due(self, job: str) -> bool:
        """Whether the step count has crossed a multiple of the chore's period, or the run ends."""
        if job not in self.periods:
            return False
        period, last, steps = self.periods[job], self.done_at[job], self.loop.steps
        return steps // period > last // period or (self.loop.finished and steps > last)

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
        self.folder.history.append(record | timings)

    def _header(self) -> dict[str, Any]:
        return {
            "status": self.status,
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
        self.done_at, self.logged_seconds = own["done_at"], own["logged_seconds"]
        self.evaluations.restore(checkpoint)
        self.saved_time = time.monotonic()
        self.started = self.saved_time - header["seconds"]
        self.progress.say(
            f"Resumed at step {loop.steps:,} in {self.folder.path}: restored parameters, "
            f"optimizer, schedules, random streams, logs, {loop.describe_restored(restarted)}."
        )
        if restarted:
            _log.warning(
                "%d environment(s) did not follow from their seed and actions, and begin a new "
                "episode. The replay stays valid, but the run is no longer exact.",
                restarted,
            )

    def introduce(self, together: Sequence["Recorder"]) -> None:
        """Says what is about to be trained, for all the runs that advance `together`."""
        config, spec = self.config, self.loop.learner.spec
        rules = f" ({config.protocol.choice_name} protocol)" if config.protocol else ""
        seeds, where = f"seed {config.seed}", self.folder.path
        if len(together) > 1:
            seeds, where = f"{len(together)} seeds at once", where.parent
        self.progress.say(
            f"{curve.title(self.record['settings'])}{rules}, {seeds}: "
            f"{self.parameters:,} parameters on {self.record['device']}, in {where}"
        )
        if (execution := self.record["execution"]) and device.platform() != "cpu":
            flags = (f"--{name}={to_text(value)}" for name, value in execution.items())
            self.progress.say(f"The accelerator runs with {' '.join(flags)}.")
        if not config.protocol and (reading := describe_reading(spec)):
            where_to = "Importing with --pictures" if config.data else "--pictures"
            self.progress.say(f"Reading {reading}. {where_to} changes that.")
        if used := self.record.get("data_steps"):
            self.progress.say("Learning from {training:,} of the {all:,} steps.".format(**used))
        if getattr(config.agent, "branching", False) and len(spec.action_sizes) > 1:
            self.progress.say(
                f"The {len(spec.action_sizes)} parts of an action are scored separately."
                + " If the best value of one depends on the others, try --agent.branching=false."
                * spec.lists_actions
            )
        for name in spec.left_out:
            _log.warning("The observation's field %r is not numeric, and is left out.", name)
        if not config.data and config.step_limit < (first := self.loop.schedule.next_cycle(0)):
            replays = isinstance(self.loop.learner, ReplayLearner)
            _log.warning(
                "The budget ends before the first update, at step %s, so nothing will be learned. "
                "Raise --steps or lower %s.",
                f"{first:,}",
                "--warmup_steps" if replays else "--agent.segment_steps",
            )

    def _latest(self) -> Checkpoint:
        assert self.folder.checkpoints.latest
        return self.folder.checkpoints.latest
