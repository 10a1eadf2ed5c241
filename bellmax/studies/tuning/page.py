"""A search as one HTML page that needs no other file and runs no script."""

from collections.abc import Mapping, Sequence

from bellmax.figures import pages
from bellmax.runs import curve
from bellmax.settings import flatten
from bellmax.settings.values import to_text
from bellmax.storage.studies import Trial
from bellmax.studies.tuning import figures
from bellmax.studies.tuning.confirmation import Outcome, Verdict
from bellmax.studies.tuning.problem import Problem


def render(
    problem: Problem,
    trials: Sequence[Trial],
    winner: Trial,
    fresh: Mapping[str, Sequence[Outcome]],
    verdict: Verdict,
) -> str:
    """`fresh` holds the outcomes of `start` and `winner` on the fresh seeds."""
    drawings = figures.draw(trials, winner, problem.space, fresh)
    return pages.render(
        *("bellmax.studies.tuning", "search.html", drawings, {"text": to_text}),
        title=curve.title(flatten(problem.start)),
        space={name: str(dimension) for name, dimension in problem.space.items()},
        seeds=problem.seeds,
        trials=trials,
        winner=winner,
        fresh=fresh,
        verdict=verdict,
    )
