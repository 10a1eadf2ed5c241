"""`bellmax ope`."""

import json
from collections.abc import Sequence

from bellmax.launch.flags import CommandLine, option
from bellmax.launch.train import JSON
from bellmax.off_policy import OpeOptions, ope
from bellmax.settings.tree import walk

_USAGE = """
    Usage: bellmax ope RUN [--data=FOLDER] [--json] [--flag=value ...]
           bellmax ope --data=FOLDER

    Estimates from logs alone whether a run's policy is better than the one that made them. Without
    a run, it judges the column that was imported as --proposed.
"""
_DATA = option("data", None, "The logs; none takes the episodes that the run held out.")


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    line.define([_DATA, *walk(OpeOptions()), JSON])
    if not line.read(_USAGE, subject=None if "data" in line.given else "the run to judge"):
        return
    as_json, data = line.take("json"), line.take("data")
    found = ope(next(iter(line.positional), None), data=data, **line.given)
    if as_json:
        print(json.dumps(found))
        return
    print(f"Verdict: {found['verdict']}. {found['reason']}\n")
    for title, value, interval in (
        ("Logged policy", "logged_value", "logged_interval"),
        ("This policy, by fitted Q", "policy_value", "interval"),
        ("  by importance sampling", "importance_sampling", None),
        ("  doubly robust", "doubly_robust", None),
    ):
        shown = (
            "none: too few episodes follow the policy"
            if found[value] is None
            else f"{found[value]:.4g}"
        )
        span = "95% interval {:.4g} to {:.4g}".format(*found[interval]) if interval else ""
        print(f"  {title:<26}{shown:<12}{span}".rstrip())
    print(
        f"\nReturns cover {found['horizon_steps']:,} step(s), with gamma {found['gamma']:g}. Of "
        f"{found['episodes']:,} episodes, importance sampling has an effective sample size of "
        f"{found['effective_sample_size']:,.1f}, with {found['propensities']} propensities."
    )
    print(found["caveat"])
    for warning in found["warnings"]:
        print(f"Warning: {warning}")
