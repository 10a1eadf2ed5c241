"""Usage: bellmax check MODULE:NAME [--agent=NAME] [--flag=value ...]

Tests a network, loss, part, agent, preset or environment of your own. It also takes the flags of
`bellmax train`, such as the plug-in's own settings, or the --agent to test it in. With --env or
--data, a network is tested on observations of that kind.
"""

from collections.abc import Sequence

from bellmax import checking
from bellmax.errors import RunError
from bellmax.launch.flags import CommandLine
from bellmax.launch.options import JSON


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments, __doc__, [JSON])
    settings = line.take_unknown()
    line.read("what to check")
    results = []
    for result in checking.results(line.first, settings):
        results.append(result)
        if not line.wants_json:
            verdict = "ok" if result["passed"] else "FAILED"
            print(f"{verdict:<8}{result['name']}: {result['detail']}", flush=True)
    line.print_result(results, lambda _: None)
    if not results[-1]["passed"]:
        raise RunError(f"{line.first} did not pass.")
