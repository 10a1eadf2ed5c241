"""`bellmax report`."""

import json
from collections.abc import Sequence

from bellmax.launch.flags import CommandLine, option
from bellmax.launch.train import JSON
from bellmax.settings.base import fields
from bellmax.settings.tree import walk
from bellmax.studies.reports.comparison import ReportOptions
from bellmax.studies.reports.reporting import report

_USAGE = """
    Usage: bellmax report FOLDER... --out=FOLDER [--flag=value ...]

    Compares the runs in the folders. Writes a page, PDF figures, and CSV and LaTeX tables.
"""


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    out = option("out", None, "The folder of the report. An earlier report there is replaced.")
    line.define([out, *walk(ReportOptions()), JSON])
    if not line.read(_USAGE, subject="the runs to compare", several=True):
        return
    options = {name: line.take(name) for name in fields(ReportOptions)}
    made = report(*line.positional, out=line.take_out(), **options)
    result = {"page": str(made.page), "estimates": made.estimates, "notes": made.notes}
    print(json.dumps(result) if line.take("json") else made)
