"""Training the winner and the starting point again, on seeds that had no say in the choice.

The best of many noisy scores is too high, so a search's own figures cannot show a gain.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import scipy.stats

from bellmax.runs.progress import Progress
from bellmax.storage import studies
from bellmax.storage.studies import Planned, Trial
from bellmax.studies.dispatch import Dispatcher
from bellmax.studies.tuning import outcomes
from bellmax.studies.tuning.problem import Problem

_FEWEST_PAIRS = 3


class Outcome(NamedTuple):
    """One run on a fresh seed: its last evaluation's mean return, or why it has none."""

    seed: int
    path: str
    score: float | None
    error: str | None = None
    retry: bool = False  # Whether its process was lost, which says nothing of its settings.


class Verdict(NamedTuple):
    """`word` is `better`, `unclear` or `not better`, and `text` gives the figures."""

    word: str
    text: str


def confirm(
    study: Path,
    problem: Problem,
    trials: Sequence[Trial],
    seeds: Sequence[int],
    dispatcher: Dispatcher,
    bar: Progress,
) -> list[list[Outcome]]:
    """Each trial's outcomes. Of all these runs, the last trial's first keeps its checkpoint."""
    groups = [[problem.job(study, studies.CONFIRMATION, t, s) for s in seeds] for t in trials]
    jobs = {job.run: job for group in groups for job in group}
    kept = groups[-1][0].run
    for run, job in jobs.items():
        if job.state != "finished" and not outcomes.own_failure(study / run.folder):
            dispatcher.submit(job)
    errors: dict[Planned, str | None] = {}
    budget = problem.start.run_steps
    while dispatcher.pending:
        for run, reason in dispatcher.poll().items():
            errors[run] = reason
            outcome = _collect(study, run, reason, keep=run == kept)
            said = f"FAILED. {outcome.error}" if outcome.error else f"{outcome.score:.4g}"
            bar.say(f"Confirming {run.method}, seed {run.seed}: {said}")
        steps = (len(jobs) - len(dispatcher.pending)) * budget + dispatcher.count_steps()
        bar.show({"steps": steps}, "steps", len(jobs) * budget, ())
    return [
        [_collect(study, job.run, errors.get(job.run), keep=job.run == kept) for job in group]
        for group in groups
    ]


def _collect(study: Path, run: Planned, reason: str | None, *, keep: bool) -> Outcome:
    folder = study / run.folder
    score, failure = outcomes.final_return(folder), outcomes.own_failure(folder)
    if score is None and failure is None:
        reason = reason or "It ended without an evaluation."
        return Outcome(run.seed, str(folder), None, reason, retry=True)
    if not keep:
        outcomes.drop_checkpoints(folder)
    return Outcome(run.seed, str(folder), score, failure)


def judge(start: Sequence[Outcome], winner: Sequence[Outcome]) -> Verdict:
    """Compares two trials seed by seed, with a 95% t interval for the mean difference."""
    count = len(winner)
    if lost := [one for one in (*start, *winner) if one.retry]:
        return Verdict(
            "unclear",
            f"The confirmation is incomplete, since {lost[0].path} did not finish: {lost[0].error} "
            "The same command tries it again.",
        )
    if failed := [one for one in winner if one.score is None]:
        return Verdict(
            "not better",
            f"The winner is not confirmed, since it failed on {len(failed)} of {count} fresh "
            f"seed(s): {failed[0].error}",
        )
    if start == winner:
        return Verdict(
            "not better",
            f"No trial beat the starting point, which scores {_mean(start):.4g} on {count} fresh "
            "seed(s).",
        )
    pairs = [(old, new) for old, new in zip(start, winner, strict=True) if old.score is not None]
    if not pairs:
        return Verdict(
            "better",
            f"The winner is better: it scores {_mean(winner):.4g} on {count} fresh seed(s), and "
            "the starting point failed on all of them.",
        )
    verdict = _compare(*zip(*pairs, strict=True))
    left_out = f" The starting point failed on {count - len(pairs)} more." * (len(pairs) < count)
    return verdict._replace(text=verdict.text + left_out)


def _compare(start: Sequence[Outcome], winner: Sequence[Outcome]) -> Verdict:
    gains = [new - old for old, new in zip(_scores(start), _scores(winner), strict=True)]
    gain, count = statistics.fmean(gains), len(gains)
    figures = f"{_mean(winner):.4g} against {_mean(start):.4g} on {count} fresh seed(s)"
    is_certain = False
    if count >= _FEWEST_PAIRS:
        margin = scipy.stats.t.ppf(0.975, count - 1) * statistics.stdev(gains) / count**0.5
        figures += f" (95% interval of the gain: {gain - margin:.4g} to {gain + margin:.4g})"
        is_certain = gain > margin
    if gain <= 0:
        return Verdict("not better", f"The winner is not better than the start: {figures}.")
    if is_certain:
        return Verdict("better", f"The winner is better than the start: {figures}.")
    return Verdict(
        "unclear",
        f"The winner's lead over the start may be chance: {figures}. More --confirm_seeds would "
        "narrow it down.",
    )


def _scores(group: Sequence[Outcome]) -> list[float]:
    return [one.score for one in group if one.score is not None]


def _mean(group: Sequence[Outcome]) -> float:
    return statistics.fmean(_scores(group))
