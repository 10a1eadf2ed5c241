"""`bellmax eval`."""

import json
from collections.abc import Sequence

from bellmax import api
from bellmax.errors import UserError
from bellmax.launch.flags import CommandLine
from bellmax.launch.train import DEVICE, JSON, describe_returns
from bellmax.settings.tree import walk
from bellmax.training import Config

_USAGE = """
    Usage: bellmax eval FOLDER [--episodes=N] [--json] [--flag=value ...]

    Plays whole episodes with the policy in a run's newest checkpoint.
"""


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    line.define([*walk(api.EvalOptions()), DEVICE, JSON])
    if line.positional:
        config = Config.from_flat(api.Run(line.positional[0]).settings)
    elif line.wants_help:
        config = api.configure(agent="iqn", env="CartPole-v1")
    else:
        raise UserError("Name the run to evaluate, as in: bellmax eval runs/iqn")
    line.define_tree(
        lambda chosen: (e for e in walk(config, chosen) if api.is_eval_setting(e.name))
    )
    line.refuse_the_rest(positional=1)
    if line.wants_help:
        line.print_help(_USAGE)
        return

    options = {name: line.take(name) for name in ("episodes", "epsilon", "seed", "device")}
    as_json = line.take("json")
    result = api.evaluate(line.positional[0], settings=line.given, **options)
    print(json.dumps(result) if as_json else describe_returns(result))
