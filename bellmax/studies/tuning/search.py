"""The loop of a search, which proposes trials, watches their runs, and records how they end."""

import statistics
from collections.abc import Sequence

from bellmax.settings.values import to_text
from bellmax.storage import studies
from bellmax.storage.studies import Planned, Trial
from bellmax.studies.dispatch import Dispatcher
from bellmax.studies.jobs import Job
from bellmax.studies.tuning.outcomes import delete_checkpoints, read_curve, read_outcome
from bellmax.studies.tuning.problem import Problem
from bellmax.studies.tuning.pruning import should_prune


def best_of(trials: Sequence[Trial]) -> Trial | None:
    """Returns the finished trial with the highest score. The higher learning curves break a tie."""

    def rank(trial: Trial) -> tuple[float | None, float]:
        return trial.score, statistics.fmean(score for curve in trial.curves for _, score in curve)

    return max((trial for trial in trials if trial.state == "finished"), key=rank, default=None)


class Search:
    """Runs trials, continuing from the record in the search's folder.

    The record is written before a trial's runs start, and again before their checkpoints are
    deleted. So after a kill at any moment, each trial has either ended or can resume.
    """

    def __init__(self, problem: Problem, dispatcher: Dispatcher, *, prune: bool) -> None:
        self._problem, self._dispatcher, self._prune = problem, dispatcher, prune
        self._say = dispatcher.bar.say
        self._record = problem.read_record()
        self._trials = self._record.trials
        self._running: dict[int, list[Job]] = {}  # The jobs of each trial in progress.

    def run(self, count: int, parallel_trials: int) -> list[Trial]:
        """Returns all trials, once `count` have ended or no untried point is left."""
        problem, trials, dispatcher = self._problem, self._trials, self._dispatcher
        unfinished = [trial for trial in trials if trial.state == "running" or trial.retry]
        self._say(
            f"{max(count, len(trials))} trial(s) in {problem.study}, of which "
            f"{len(trials) - len(unfinished)} have ended. Each trains on seed(s) "
            f"{to_text(problem.seeds)}. The search space is:"
        )
        for name, dimension in problem.space.items():
            self._say(f"  --search.{name}={dimension}")
        for trial in unfinished:
            self._begin(trial)
        trial_steps = len(problem.seeds) * problem.start.run_steps
        while self._running or len(trials) < count:
            # Each trial is proposed as late as possible, when the most results are known.
            if len(trials) < count and len(self._running) < parallel_trials and dispatcher.has_room:
                if not self._add_trial():
                    count = len(trials)
                    self._say(f"No untried hyperparameters are left after {count} trial(s).")
                continue
            dispatcher.poll(later_steps=max(0, count - len(trials)) * trial_steps)
            for number in list(self._running):
                self._review(trials[number])
        for trial in trials:  # A kill, or a worker's last save, may have left checkpoints behind.
            self._delete_checkpoints(trial)
        return trials

    def _add_trial(self) -> bool:
        """Proposes and starts a trial. Returns False if every proposal has been tried before."""
        if (trial := self._propose()) is None:
            return False
        self._trials.append(trial)
        studies.write_search(self._problem.study, self._record)
        if trial.state == "running":
            self._begin(trial)
        else:
            self._announce(trial)
        return True

    def _propose(self) -> Trial | None:
        from bellmax.studies.tuning.sampling import proposals  # It needs Optuna, an extra.

        problem, trials = self._problem, self._trials
        if not trials:
            return Trial(0, problem.start_point(), problem.start_point())
        for point in proposals(problem.space, trials, problem.seeds[0]):
            if all(point != other.point for other in trials):
                trial = problem.new_trial(len(trials), point)
                if all(trial.values != other.values for other in trials):
                    return trial
        return None

    def _begin(self, trial: Trial) -> None:
        trial.state, trial.error, trial.retry = "running", None, False
        self._running[trial.number] = self._problem.jobs(trial, studies.TRIALS, self._problem.seeds)
        for job in self._running[trial.number]:
            if read_outcome(job).retry:
                self._dispatcher.submit(job)

    def _review(self, trial: Trial) -> None:
        """Ends a trial if it has failed, has finished, or should be pruned."""
        jobs, dispatcher = self._running[trial.number], self._dispatcher
        ended = [job for job in jobs if job.run not in dispatcher.pending]
        outcomes = [read_outcome(job, dispatcher.errors.get(job.run)) for job in ended]
        scores = [outcome.score for outcome in outcomes if outcome.score is not None]
        curves = [read_curve(job) for job in jobs]
        peers = [other.curves for other in self._trials if other.state == "finished"]
        may_prune = self._prune and trial.number > 0
        if failed := next((outcome for outcome in outcomes if outcome.score is None), None):
            trial.state, trial.retry = "failed", failed.retry
            trial.error = f"Seed {failed.seed}: {failed.error}"
        elif len(scores) == len(jobs):
            trial.state, trial.score = "finished", statistics.fmean(scores)
        elif may_prune and should_prune(curves, peers, self._problem.start.run_steps):
            trial.state = "pruned"
        else:
            return
        trial.curves = curves
        studies.write_search(self._problem.study, self._record)
        for job in self._running.pop(trial.number):
            dispatcher.cancel(job.run)
        self._delete_checkpoints(trial)
        self._announce(trial)

    def _delete_checkpoints(self, trial: Trial) -> None:
        if not trial.retry:
            for seed in self._problem.seeds:
                run = Planned.of_trial(studies.TRIALS, trial.number, seed)
                delete_checkpoints(self._problem.study / run.folder)

    def _announce(self, trial: Trial) -> None:
        outcome = f"FAILED. {trial.error}" if trial.state == "failed" else trial.state
        if trial.state == "finished":
            outcome = f"mean return {trial.score:.4g}"
        if trial is best_of(self._trials):
            outcome += ", the best so far"
        words = [f"{n.removeprefix('agent.')}={to_text(v)}" for n, v in trial.values.items()]
        self._say(f"Trial {trial.number} ({' '.join(words)}): {outcome}")
