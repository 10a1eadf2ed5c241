"""A search as one HTML page that needs no other file and runs no script."""

import base64
from collections.abc import Mapping, Sequence

import jinja2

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
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bellmax.studies.tuning"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = to_text
    drawings = figures.draw(trials, winner, problem.space, fresh)
    return environment.get_template("search.html").render(
        title=curve.title(flatten(problem.start)),
        space={name: str(dimension) for name, dimension in problem.space.items()},
        seeds=problem.seeds,
        trials=trials,
        winner=winner,
        fresh=fresh,
        verdict=verdict,
        images={name: base64.b64encode(svg).decode() for name, svg in drawings.items()},
    )
