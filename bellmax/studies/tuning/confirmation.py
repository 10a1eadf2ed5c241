"""Compares the winner with the starting point, on seeds that the search did not use.

The best of many noisy scores is too high, so the search's own scores cannot show a gain.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import scipy.stats

from bellmax.storage.studies import CONFIRMATION, Trial
from bellmax.studies.dispatch import Dispatcher
from bellmax.studies.jobs import Job
from bellmax.studies.tuning.outcomes import Outcome, delete_checkpoints, read_outcome
from bellmax.studies.tuning.problem import Problem

_MIN_SEEDS = 3  # With fewer, no confidence interval is computed.


class Verdict(NamedTuple):
    """The conclusion: `word` is `better`, `unclear` or `not better`, and `text` explains it."""

    word: str
    text: str


def confirm(
    problem: Problem, start: Trial, winner: Trial, dispatcher: Dispatcher
) -> dict[str, list[Outcome]]:
    """Trains both trials on the fresh seeds. Only the winner's first run keeps its checkpoint."""
    groups = {
        "start": problem.jobs(start, CONFIRMATION, problem.confirm_seeds),
        "winner": problem.jobs(winner, CONFIRMATION, problem.confirm_seeds),
    }

    def collect(job: Job) -> Outcome:
        outcome = read_outcome(job, dispatcher.errors.get(job.run))
        if not outcome.retry and job.run != groups["winner"][0].run:
            delete_checkpoints(job.folder)
        return outcome

    jobs = {job.run: job for group in groups.values() for job in group}  # The start may have won.
    for job in dispatcher.run_all(job for job in jobs.values() if read_outcome(job).retry):
        outcome = collect(job)
        result = f"FAILED. {outcome.error}" if outcome.error else f"{outcome.score:.4g}"
        dispatcher.bar.say(f"Confirming {job.run.method}, seed {job.run.seed}: {result}")
    return {role: [collect(job) for job in group] for role, group in groups.items()}


def compare(start: Sequence[Outcome], winner: Sequence[Outcome]) -> Verdict:
    """Decides whether the winner is better than the starting point."""
    seeds = f"{len(winner)} fresh seed(s)"
    if lost := [run for run in (*start, *winner) if run.retry]:
        text = f"The confirmation is incomplete, since {lost[0].path} did not finish: "
        return Verdict("unclear", f"{text}{lost[0].error} The same command tries it again.")
    if failed := [run for run in winner if run.score is None]:
        text = f"The winner is not confirmed, since it failed on {len(failed)} of {seeds}"
        return Verdict("not better", f"{text}: {failed[0].error}")
    scores = [run.score for run in winner if run.score is not None]
    scored = f"scores {statistics.fmean(scores):.4g} on {seeds}"
    if start == winner:
        return Verdict("not better", f"No trial beat the starting point, which {scored}.")
    pairs = [(a.score, b) for a, b in zip(start, scores, strict=True) if a.score is not None]
    if not pairs:
        text = f"The winner is better: it {scored}, and the starting point failed on all of them."
        return Verdict("better", text)
    word, text = _paired_t_test(*zip(*pairs, strict=True))
    if len(pairs) < len(winner):
        text += f" The starting point failed on {len(winner) - len(pairs)} more."
    return Verdict(word, text)


def _paired_t_test(start: Sequence[float], winner: Sequence[float]) -> Verdict:
    """Compares the scores seed by seed, with a 95% t interval for the mean gain."""
    gains = [new - old for old, new in zip(start, winner, strict=True)]
    gain, count = statistics.fmean(gains), len(gains)
    figures = f"{statistics.fmean(winner):.4g} against {statistics.fmean(start):.4g}"
    figures += f" on {count} fresh seed(s)"
    margin = float("inf")
    if count >= _MIN_SEEDS:
        margin = scipy.stats.t.ppf(0.975, count - 1) * statistics.stdev(gains) / count**0.5
        figures += f" (95% interval of the gain: {gain - margin:.4g} to {gain + margin:.4g})"
    if gain <= 0:
        return Verdict("not better", f"The winner is not better than the start: {figures}.")
    if gain > margin:
        return Verdict("better", f"The winner is better than the start: {figures}.")
    text = f"The winner's lead over the start may be noise: {figures}."
    return Verdict("unclear", f"{text} More --confirm_seeds would help to tell.")
