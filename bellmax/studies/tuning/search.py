"""Running trials: proposing them, watching their runs, and recording how they end."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from bellmax.errors import UserError
from bellmax.runs.progress import Progress
from bellmax.settings.values import to_text
from bellmax.storage import studies
from bellmax.storage.studies import Planned, Trial
from bellmax.studies.dispatch import Dispatcher
from bellmax.studies.tuning import outcomes, pruning, sampling
from bellmax.studies.tuning.problem import Problem


def best_of(trials: Sequence[Trial]) -> Trial | None:
    """The finished trial with the highest score; of equals, that with the highest curves."""

    def rank(trial: Trial) -> tuple[float | None, float]:
        return trial.score, statistics.fmean(score for c in trial.curves for _, score in c)

    return max((trial for trial in trials if trial.state == "finished"), key=rank, default=None)


class Search:
    """Brings a search to a number of trials, from wherever its record left off.

    The record is written before a trial's runs start, and again before their checkpoints go. A
    kill at any moment therefore leaves each trial either ended or able to resume.
    """

    def __init__(
        self,
        study: Path,
        problem: Problem,
        record: studies.SearchRecord,
        dispatcher: Dispatcher,
        bar: Progress,
    ) -> None:
        self._study, self._problem, self._record = study, problem, record
        self._dispatcher, self._bar = dispatcher, bar
        self._trials = record.trials
        self._open: dict[int, list[Planned]] = {}  # The runs of each trial in progress.

    def run(self, count: int, *, at_once: int, prune: bool) -> None:
        """Returns when `count` trials have ended, or no untried point is left."""
        for trial in self._trials:
            if trial.state == "running" or trial.retry:
                self._begin(trial)
        while True:
            while len(self._trials) < count and self._has_room(at_once):
                if not self._add_trial():
                    count = len(self._trials)
                    self._bar.say(f"No untried settings are left after {count} trial(s).")
            if not self._open:
                break
            errors = self._dispatcher.poll()
            for number in list(self._open):
                self._review(self._trials[number], errors, prune=prune)
            self._show_progress(max(count, len(self._trials)))
        for trial in self._trials:  # Any that a kill, or a worker's last save, has left.
            self._tidy(trial)

    def _has_room(self, at_once: int) -> bool:
        """A trial is proposed as late as possible, when the most is known."""
        return len(self._open) < at_once and self._dispatcher.has_room

    def _add_trial(self) -> bool:
        """Gives False if it finds no point that is new."""
        trial = self._propose()
        if trial is None:
            return False
        self._trials.append(trial)
        studies.write_search(self._study, self._record)
        if trial.state == "running":
            self._begin(trial)
        else:
            self._announce(trial)
        return True

    def _propose(self) -> Trial | None:
        number, problem = len(self._trials), self._problem
        if number == 0:
            return Trial(number, problem.start_point(), problem.start_point())
        for point in sampling.proposals(problem.space, self._trials, problem.seeds[0]):
            if any(point == other.point for other in self._trials):
                continue
            try:
                trial = Trial(number, point, problem.applicable(point))
            except UserError as error:
                trial = Trial(number, point, point, state="failed", error=str(error))
            if all(trial.values != other.values for other in self._trials):
                return trial
        return None

    def _begin(self, trial: Trial) -> None:
        trial.state, trial.error, trial.retry = "running", None, False
        problem = self._problem
        jobs = [problem.job(self._study, studies.TRIALS, trial, seed) for seed in problem.seeds]
        self._open[trial.number] = [job.run for job in jobs]
        for job in jobs:
            if job.state != "finished" and not outcomes.own_failure(self._study / job.run.folder):
                self._dispatcher.submit(job)

    def _review(self, trial: Trial, errors: dict[Planned, str | None], *, prune: bool) -> None:
        """Ends a trial if it has failed, has finished, or is not worth finishing."""
        runs, pending = self._open[trial.number], self._dispatcher.pending
        folders = [self._study / run.folder for run in runs]
        curves = [outcomes.evaluations(folder) for folder in folders]
        ended = [run for run in runs if run not in pending]
        scores = []
        for run in ended:
            folder = self._study / run.folder
            score = outcomes.final_return(folder)
            if score is None:
                failure = outcomes.own_failure(folder)
                reason = failure or errors.get(run) or "It ended without an evaluation."
                trial.error, trial.retry = f"Seed {run.seed}: {reason}", failure is None
                return self._end(trial, "failed", curves)
            scores.append(score)
        if len(ended) == len(runs):
            trial.score = statistics.fmean(scores)
            return self._end(trial, "finished", curves)
        peers = [other.curves for other in self._trials if other.state == "finished"]
        budget = self._problem.start.run_steps
        if prune and trial.number > 0 and pruning.is_hopeless(curves, peers, budget):
            self._end(trial, "pruned", curves)

    def _end(self, trial: Trial, state: str, curves: list[studies.Curve]) -> None:
        trial.state, trial.curves = state, curves
        studies.write_search(self._study, self._record)
        for run in self._open.pop(trial.number):
            self._dispatcher.cancel(run)
        self._tidy(trial)
        self._announce(trial)

    def _tidy(self, trial: Trial) -> None:
        if not trial.retry:
            for seed in self._problem.seeds:
                run = Planned.of_trial(studies.TRIALS, trial.number, "", seed)
                outcomes.drop_checkpoints(self._study / run.folder)

    def _announce(self, trial: Trial) -> None:
        if trial.state == "finished":
            is_best = trial is best_of(self._trials)
            outcome = f"mean return {trial.score:.4g}{', the best so far' * is_best}"
        else:
            outcome = "pruned" if trial.state == "pruned" else f"FAILED. {trial.error}"
        words = [f"{n.removeprefix('agent.')}={to_text(v)}" for n, v in trial.values.items()]
        self._bar.say(f"Trial {trial.number} ({' '.join(words)}): {outcome}")

    def _show_progress(self, count: int) -> None:
        """A trial that has ended counts in full, however early that was."""
        pending = self._dispatcher.pending
        seeds, budget = len(self._problem.seeds), self._problem.start.run_steps
        steps = (len(self._trials) * seeds - len(pending)) * budget + self._dispatcher.count_steps()
        self._bar.show({"steps": steps}, "steps", count * seeds * budget, ())
