"""Usage: bellmax ope CANDIDATE... [--data=FOLDER] [--folds=5] [--out=page.html] [--flag=value ...]

Off-policy evaluation: estimates from logs alone whether policies beat the logging policy, and ranks
them. A candidate is a run, a function or model as module:name, or `proposed` for the column that
was imported with --proposed. With --data and no candidate, that column is evaluated.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from bellmax.errors import some
from bellmax.launch.flags import CommandLine
from bellmax.launch.options import JSON, parameters
from bellmax.offline.evaluation import OpeOptions, ope
from bellmax.settings.tree import walk
from bellmax.studies.reports.tables import to_text

_SHOWN_ACTIONS = 5
_UNCOVERED = "the logs do not cover it"


def main(arguments: Sequence[str]) -> None:
    own = [*parameters(ope, "data", "out", "progress"), *walk(OpeOptions()), JSON]
    line = CommandLine(arguments, __doc__, own)
    options = line.read(None if "data" in line.given else "the run to evaluate", positional=None)
    line.print_result(ope(line.positional or None, **options), print_results)
    if "out" in options and not line.wants_json:
        print(f"The page: {options['out']}")


def print_results(found: Mapping[str, Any]) -> None:
    """Prints the verdict, a table of all candidates and baselines, and the caveats."""
    several = len(found["candidates"]) > 1
    whose = f" for the best, {found['name']}" if several else ""
    print(f"Verdict{whose}: {found['verdict']}. {found['reason']}\n")
    rows = [["", "Value (95% interval)", "Over the logs", "Over their likeliest action", "Verdict"]]
    for one in found["candidates"]:
        cells = [_UNCOVERED, "", ""]
        if not one["refused"]:
            cells = [_cell(one["policy_value"], one["interval"])]
            cells += [_cell(one[n], one[f"{n}_interval"]) for n in ("gain", "gain_over_likeliest")]
        rows.append([one["name"], *cells, one["verdict"]])
    for one in found["baselines"].values():
        cells = [
            _cell(one["policy_value"], one["interval"]),
            _cell(one["gain"], one["gain_interval"]),
        ]
        cells = [_UNCOVERED, ""] if one["refused"] else cells
        rows.append([f"Baseline: {one['name']}", *cells, "", one["verdict"]])
    for title, name in (("The logs", "logged"), ("Their likeliest action", "likeliest")):
        value = _cell(found[f"{name}_value"], found[f"{name}_interval"])
        rows.append([title, value or _UNCOVERED, "", "", ""])
    print(to_text(rows), end="\n\n")
    for rank, one in enumerate(found["candidates"]):
        shares = sorted(one["action_shares"].items(), key=lambda pair: -pair[1])
        takes = some([f"{label} in {share:.0%}" for label, share in shares], _SHOWN_ACTIONS)
        why = f" {one['reason']}" if rank and one["refused"] else ""
        print(f"{one['name']} takes {takes}.{why}")
    for key, one in found["baselines"].items():
        lead = found[f"gain_over_{key}_interval"]
        if found["verdict"] == "better" and lead and lead[0] <= 0:
            print(f"{found['name']} is not shown to beat the baseline: {one['name']}.")
    if several:
        print("Candidates are ranked by the lower end of their gain over the logs.")
    if found["optimism"]:
        print(
            "The intervals hold all at once. Without the luck of being picked, expect "
            f"{found['policy_value']:.4g} of the best."
        )
    clusters = f" in {found['clusters']:,} clusters" if found["clusters"] else ""
    print(
        f"This rests on {found['episodes']:,} episodes{clusters}, with {found['propensities']} "
        "propensities. "
        f"Returns cover {found['horizon_steps']:,} step(s), with gamma {found['gamma']:g}."
    )
    if found["doubly_robust"] is not None and not found["refused"]:
        print(
            f"As a check, weighted importance sampling gives {found['importance_sampling']:.4g}, "
            f"at an effective sample size of {found['effective_sample_size']:,.0f}."
        )
    print(found["caveat"])
    for warning in found["warnings"]:
        print(f"Warning: {warning}")


def _cell(value: Any, interval: Sequence[float] | None) -> str:
    return "" if interval is None else "{:.4g} ({:.4g} to {:.4g})".format(value, *interval)
