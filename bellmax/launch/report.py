"""Usage: bellmax report FOLDER... --out=FOLDER [--flag=value ...]

Compares the runs in the folders. Writes an HTML page, PDF figures, and CSV and LaTeX tables.
"""

from collections.abc import Sequence

from bellmax.launch.flags import CommandLine
from bellmax.launch.options import JSON, parameters
from bellmax.studies.reports.reporting import report


def main(arguments: Sequence[str]) -> None:
    own = parameters(report, "out", "score", "baseline", "ranges", "resamples")
    line = CommandLine(arguments, __doc__, own, [JSON])
    options = line.read("the runs to compare", positional=None)
    made = report(*line.positional, **options)
    result = {"page": str(made.page), "estimates": made.estimates, "notes": made.notes}
    line.print_result(result, lambda _: print(made))
