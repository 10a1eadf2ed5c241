"""`bellmax eval`."""

import json
from collections.abc import Callable, Sequence

from bellmax import api
from bellmax.config import Config
from bellmax.hardware import device
from bellmax.launch.flags import CommandLine, option
from bellmax.launch.train import DEVICE, JSON, describe_returns, show_return
from bellmax.runs.reading import EVAL_SETTINGS, Trained, check_changes, is_eval_setting
from bellmax.settings import flatten
from bellmax.settings.base import fields
from bellmax.settings.tree import Entry, walk

CHECKPOINT = option("checkpoint", "last", "Which weights: last, or best by evaluation in training.")

_USAGE = """
    Usage: bellmax eval FOLDER [--episodes=N] [--video=FILE] [--json] [--flag=value ...]

    Plays whole episodes with a run's policy, or an exported one.
"""


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    line.define([*walk(api.EvalOptions()), CHECKPOINT, DEVICE, JSON])
    device.claim_process(line.given.get("device"))
    define_changes(line, _config)
    if not line.read(_USAGE, subject="the run to evaluate"):
        return
    options = {name: line.take(name) for name in (*fields(api.EvalOptions), "checkpoint", "device")}
    as_json = line.take("json")
    result = api.evaluate(line.positional[0], settings=line.given, **options)
    if options["checkpoint"] == "best" and not as_json:
        print(f"The best checkpoint is that of step {result['steps']:,}.")
    print(json.dumps(result) if as_json else describe_returns(result))
    if not as_json and result["episodes"] > 1:
        print(_describe_risk(result))
    if "video" in result and not as_json:
        print(f"{result['video']} shows an episode with a return of {result['video_return']:g}")


def _describe_risk(result: dict) -> str:
    quantiles = ", ".join(
        f"{float(k):.0%}: {show_return(v)}" for k, v in result["quantiles"].items()
    )
    share = f"{100 * result['cvar_level']:g}%"
    return f"Quantiles {quantiles}; mean of the worst {share} (CVaR) {show_return(result['cvar'])}"


def define_changes(line: CommandLine, config_of: Callable[[str | None], Config]) -> None:
    """Defines the flags that may differ from training, for the run that the line names."""
    line.define(
        Entry(name, fields(Config)[name], None) for name in EVAL_SETTINGS if "." not in name
    )
    config = config_of(next(iter(line.positional), None))
    line.define_tree(lambda chosen: (e for e in walk(config, chosen) if is_eval_setting(e.name)))
    check_changes(flatten(config).keys() & line.undefined())


def _config(run: str | None) -> Config:
    return Trained.open(run).config() if run else api.configure(agent="iqn", env="CartPole-v1")
