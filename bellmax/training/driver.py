"""Runs a loop to its budget, and logs, evaluates and saves along the way."""

import contextlib
import dataclasses
import logging
import signal
import time
from typing import Any

import jax

from bellmax.envs.base import derive_seed
from bellmax.errors import Interrupted, RunError, UserError
from bellmax.settings import flatten
from bellmax.spec import Spec
from bellmax.storage import files
from bellmax.storage.checkpoints import Checkpoint
from bellmax.storage.folder import RunFolder, versions
from bellmax.training import curve, device, resume
from bellmax.training.config import Config
from bellmax.training.evaluation import evaluate
from bellmax.training.host import HostLoop
from bellmax.training.policy import Policy
from bellmax.training.progress import Progress
from bellmax.training.signals import StopRequest

_SLICE_SECONDS = 0.2
_CURVE_SECONDS = 60

_log = logging.getLogger("bellmax")


def train(config: Config, folder: RunFolder, progress: Progress) -> None:
    """Starts, continues or extends the run in `folder`."""
    with folder.locked():
        saved = folder.read_config()
        checkpoint = folder.checkpoints.scan(required=bool(saved) and folder.history.path.exists())
        if checkpoint:  # Its copy has a checksum.
            saved = checkpoint.header["config"]
        if saved:
            config = resume.continue_with(config, saved["settings"], folder.path)
        else:
            folder.refuse_foreign_files()
            config = dataclasses.replace(config, schedule_steps=config.run_steps)

        if checkpoint and _is_finished(checkpoint, config):
            progress.say(f"{folder.path} is finished. Raise its budget to train further.")
            checkpoint.load_table("log", folder.history)
            folder.write_config(checkpoint.header["config"])
            folder.history.rewrite()
            _report(folder, checkpoint.header)
            return
        with HostLoop(config) as loop, StopRequest() as stop, contextlib.closing(progress):
            _Driver(config, loop, folder, progress, stop).run(checkpoint)


def _is_finished(checkpoint: Checkpoint, config: Config) -> bool:
    header = checkpoint.header
    spent = header["steps"] >= config.step_limit or (
        config.episodes is not None and header["episodes"] >= config.episodes
    )
    return header["status"] == "finished" and spent


def _report(folder: RunFolder, header: dict[str, Any]) -> None:
    """Writes the summary and the curve."""
    settings = header["config"]["settings"]
    summary = {name: settings[name] for name in ("agent", "env", "seed")}
    summary |= {name: value for name, value in header.items() if name != "config"}
    files.replace_json(
        folder.path / "summary.json", {"format_version": files.FORMAT_VERSION, **summary}
    )
    figure = curve.draw(folder.history.records, f"{settings['agent']} on {settings['env']}")
    files.replace(folder.path / "curve.png", curve.to_png(figure))


class _Driver:
    """One process's stretch of a run. Nothing here touches what the loop computes."""

    def __init__(
        self,
        config: Config,
        loop: HostLoop,
        folder: RunFolder,
        progress: Progress,
        stop: StopRequest,
    ) -> None:
        self.config, self.loop, self.folder = config, loop, folder
        self.progress, self.stop = progress, stop
        self.policy = Policy(loop.learner, loop.state.weights)
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(loop.state.weights.params))
        self.record: dict[str, Any] = {
            "format_version": files.FORMAT_VERSION,
            "versions": versions(),
            "device": device.describe(device.current()),
            "settings": flatten(config),
            "spec": dataclasses.asdict(loop.task.spec),
        }
        fixed = loop.config
        self.periods = {
            "log": int(fixed.log_steps),
            "save": int(fixed.checkpoint_steps),
            **({"eval": int(fixed.eval_steps)} if config.eval_episodes else {}),
        }
        self.done_at = dict.fromkeys(self.periods, 0)  # The step count when each was last done.
        self.evaluation: dict[str, Any] | None = None
        self.started = self.saved_time = self.drawn_time = time.monotonic()
        self.logged_seconds = 0.0

    def run(self, checkpoint: Checkpoint | None) -> None:
        config, loop = self.config, self.loop
        self._introduce()
        if checkpoint:
            self._restore(checkpoint)
        self.folder.write_config(self.record)
        if not checkpoint:
            self._save("running")
        self.folder.history.rewrite()
        budget = ("episodes", config.episodes) if config.episodes else ("steps", config.step_limit)
        self.progress.start(loop.counts(), *budget)
        try:
            finished = self._train()
            self._save("finished" if finished else "interrupted")
        except RunError as error:
            with contextlib.suppress(RunError):
                _report(self.folder, self._header("failed") | {"error": str(error)})
            safe = f"The checkpoint of step {self._latest().header['steps']:,} is intact."
            raise RunError(f"{error} {safe}") from error.__cause__
        _report(self.folder, self._latest().header)
        if not finished:
            raise Interrupted(
                f"Stopped by {signal.Signals(self.stop.signal_number).name} and saved at step "
                f"{loop.steps:,}. To continue, run the same again with --out={self.folder.path}.",
                self.stop.signal_number,
            )

    def _train(self) -> bool:
        """Whether the budget was spent, and not cut short by a signal."""
        loop = self.loop
        while True:
            if self._is_due("log"):
                self._log()
            if self._is_due("eval"):
                self._evaluate()
            if loop.finished or self.stop():
                return loop.finished and not self._is_due("eval")
            overdue = time.monotonic() - self.saved_time >= self.config.checkpoint_seconds
            if self._is_due("save") or overdue:
                self._save("running")
            if time.monotonic() - self.drawn_time >= _CURVE_SECONDS:
                _report(self.folder, self._header("running"))
                self.drawn_time = time.monotonic()
            self._advance()

    def _advance(self) -> None:
        loop, stop, deadline = self.loop, self.stop, time.monotonic() + _SLICE_SECONDS
        until = min((loop.steps // period + 1) * period for period in self.periods.values())
        loop.advance(until, pause=lambda: stop() or time.monotonic() > deadline)
        self.progress.show(loop.counts(), loop.tally.recent)

    def _is_due(self, chore: str) -> bool:
        """Whether the step count has crossed a multiple of the chore's period, or the run ends."""
        if chore not in self.periods:
            return False
        period, last, steps = self.periods[chore], self.done_at[chore], self.loop.steps
        return steps // period > last // period or (self.loop.finished and steps > last)

    def _log(self) -> None:
        seconds, steps = time.monotonic() - self.started, self.loop.steps
        speed = (steps - self.done_at["log"]) / max(seconds - self.logged_seconds, 1e-9)
        self._append(self.loop.drain() | {"steps_per_second": round(speed, 1)})
        self.done_at["log"], self.logged_seconds = steps, seconds

    def _evaluate(self) -> None:
        loop = self.loop
        self.policy.weights = loop.state.weights
        seed = derive_seed(self.config.seed, loop.steps)
        if result := evaluate(self.policy, loop.task, self.config, seed=seed, stop=self.stop):
            self.evaluation, self.done_at["eval"] = {"steps": loop.steps, **result}, loop.steps
            scores = {"eval/return": result["mean_return"], "eval/length": result["mean_length"]}
            self._append(loop.counts() | scores)

    def _append(self, record: dict[str, Any]) -> None:
        timings = {"seconds": round(time.monotonic() - self.started, 4), "time": time.time()}
        self.folder.history.append(record | timings)

    def _header(self, status: str) -> dict[str, Any]:
        return {
            "status": status,
            **self.loop.counts(),
            "seconds": round(time.monotonic() - self.started, 3),
            "parameters": self.parameters,
            "evaluation": self.evaluation,
            "config": self.record,
        }

    def _save(self, status: str) -> None:
        self.done_at["save"] = self.loop.steps
        snapshot = self.loop.snapshot()
        parts = {
            "weights": snapshot["agent"]["state"].pop("weights"),
            "loop": snapshot,
            "driver": {"done_at": self.done_at, "logged_seconds": self.logged_seconds},
        }
        tables = {"log": self.folder.history, **self.loop.tables}
        self.folder.checkpoints.save(self._header(status), parts, tables)
        self.saved_time = time.monotonic()

    def _restore(self, checkpoint: Checkpoint) -> None:
        header, loop = checkpoint.header, self.loop
        then = header["config"]
        if Spec.from_json(then["spec"]) != loop.task.spec:
            raise UserError(
                f"The observations or actions of {loop.task.name} have changed since "
                f"{self.folder.path} was saved. Change them back, or use another --out."
            )
        before, now = ({**r["versions"], "device": r["device"]} for r in (then, self.record))
        if changes := [f"{k} {v} -> {now.get(k)}" for k, v in before.items() if now.get(k) != v]:
            _log.warning("The run goes on, but not bit for bit: %s.", ", ".join(changes))
        snapshot, own = checkpoint.load("loop"), checkpoint.load("driver")
        snapshot["agent"]["state"]["weights"] = checkpoint.load("weights")
        restarted = loop.restore(snapshot, checkpoint.load_table)
        checkpoint.load_table("log", self.folder.history)
        self.done_at, self.logged_seconds = own["done_at"], own["logged_seconds"]
        self.evaluation = header["evaluation"]
        self.saved_time = time.monotonic()
        self.started = self.saved_time - header["seconds"]
        count = self.config.num_envs
        self.progress.say(
            f"Resumed at step {loop.steps:,}: restored parameters, optimizer, a replay of "
            f"{len(loop.replay):,} steps, schedules, random streams, logs and "
            f"{count - restarted} of {count} environment(s)."
        )
        if restarted:
            _log.warning(
                "%d environment(s) did not follow from their seed and actions, and begin a new "
                "episode. The replay stays valid, but the run is no longer exact.",
                restarted,
            )

    def _introduce(self) -> None:
        config, spec = self.config, self.loop.task.spec
        rules = f" ({config.protocol.choice_name} protocol)" if config.protocol else ""
        self.progress.say(
            f"{config.agent.choice_name} on {config.env.name}{rules}, seed {config.seed}: "
            f"{self.parameters:,} parameters on {self.record['device']}, in {self.folder.path}"
        )
        for name in spec.left_out:
            _log.warning("The observation's field %r is not numeric, and is left out.", name)
        if config.step_limit <= config.warmup_steps:
            _log.warning(
                "The budget ends within the %s warm-up steps, so nothing will be learned. "
                "Raise --steps or lower --warmup_steps.",
                f"{config.warmup_steps:,}",
            )

    def _latest(self) -> Checkpoint:
        assert self.folder.checkpoints.latest
        return self.folder.checkpoints.latest
