"""`bellmax check`."""

import json
from collections.abc import Sequence

from bellmax import checking
from bellmax.errors import RunError
from bellmax.launch.flags import CommandLine
from bellmax.launch.train import JSON

_USAGE = """
    Usage: bellmax check MODULE:NAME [--agent=NAME] [--flag=value ...]

    Tries a network, loss, part, agent, preset or environment of your own. Flags of `bellmax train`
    pass on, such as the plug-in's own settings, or the --agent to try it in. With --env or --data,
    it is given observations like those.
"""


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    line.define([JSON])
    settings = line.take_the_rest()
    if not line.read(_USAGE, subject="what to check"):
        return
    as_json, results = line.take("json"), []
    for result in checking.results(line.positional[0], settings):
        results.append(result)
        if not as_json:
            verdict = "ok" if result["passed"] else "FAILED"
            print(f"{verdict:<8}{result['name']}: {result['detail']}", flush=True)
    if as_json:
        print(json.dumps(results))
    if not results[-1]["passed"]:
        raise RunError(f"{line.positional[0]} did not pass.")
