"""`bellmax train`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from bellmax import api, presets
from bellmax.config import Config
from bellmax.hardware import device
from bellmax.hardware.hosts import Topology
from bellmax.launch.flags import CommandLine, option
from bellmax.runs import curve
from bellmax.settings import flatten
from bellmax.settings.base import fields
from bellmax.settings.tree import Entry, unused, walk

DEVICE = option("device", "auto", "Where the network runs: auto, cpu, gpu, gpu:1 or tpu.")
PROGRESS = option("progress", True, "Report progress on standard error.")
JSON = option("json", False, "Print the result as JSON.")

_USAGE = """
    Usage: bellmax train --agent=NAME --env=ID [--out=FOLDER] [--flag=value ...]
           bellmax train --agent=NAME --data=FOLDER [--updates=N] [--env=ID] [--flag=value ...]

    Trains an agent. The same command with the same --out continues the run.
    The values below are those of {title}. Add --agent, --env or a part to see theirs.
"""
_OPTIONS = (
    option("out", None, "The run folder; none makes a new one under runs/."),
    option("seeds", None, "Several seeds, such as 0-15 or 0,3,7, each in FOLDER/seed-N."),
    option("preset", None, "From `bellmax list`, or a dict as module:NAME; none is the usual one."),
    option("epsilon", None, "A constant epsilon, in place of the schedule."),
    option("flagfile", None, "A file of more flags, one per line. Later flags win."),
    option("dry_run", False, "Build everything and trace the loss, but train and write nothing."),
    DEVICE,
    *walk(Topology()),
    PROGRESS,
    JSON,
)
_LAUNCH = ("out", "seeds", "device", "progress", "dry_run", *fields(Topology))
_COMMON = (
    *("agent", "env", "data", "out", "steps", "updates", "seed", "num_envs", "start_from"),
    *("stop_at_return", "track", "batch_size", "agent.optimizer.learning_rate", "agent.gamma"),
    *("agent.torso.sizes", "agent.replay.capacity_steps", "agent.segment_steps"),
)
# The settings of these parts are common too.
_OWN_PARTS = ("agent.backup.", "agent.regularizer.", "agent.risk.")


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    top = [Entry(name, field, field.default) for name, field in fields(Config).items()]
    line.define([*top[:2], *_OPTIONS, *top[2:]])
    device.claim_process(line.given.get("device"))
    topology = Topology(**{name: line.take(name) for name in fields(Topology)})
    if not line.wants_help:
        topology.join()  # Before anything starts JAX, as looking at an environment may.
    first, out = dict(line.given), line.given.get("out")
    known = presets.expand(first, out)
    example = {"agent": "dqn", "env": "CartPole-v1"}
    if "preset" in known:
        del example["agent"]
    if presets.is_offline(known):
        del example["env"]
    if missing := {name: value for name, value in example.items() if name not in known}:
        # A misspelt --agent or --env is better news than a missing one.
        line.refuse_misspelt(missing)
    assumed = missing if line.wants_help else {}
    base = presets.base_config(assumed | known)
    line.define(
        option(f"env.{name}", repr(default), "An argument of the environment.")
        for name, default in presets.env_arguments(assumed | known).items()
    )

    def with_parts(chosen: Mapping[str, Any]) -> dict[str, Any]:
        """What is taken from --start_from depends on the parts that are chosen."""
        return (
            presets.expand({**first, **chosen}, out)
            if known.get("start_from")
            else {**known, **chosen}
        )

    line.define_tree(lambda chosen: walk(base, with_parts(chosen)))
    reasons = unused(base, known | line.given)
    if base.protocol:
        reasons["env"] = (
            "is not taken by Atari games. Use the --protocol flags, which --helpfull lists."
        )
    line.refuse_the_rest(reasons=reasons)
    options = {name: line.take(name) for name in _LAUNCH}
    as_json = line.take("json")
    if options["seeds"] is not None and not any(a.split("=")[0] == "--seed" for a in arguments):
        line.given.pop("seed", None)  # Every run's flagfile has one.
    if line.wants_help:
        line.hide(reasons.keys() - {"env"})
        _print_help(line, line.given | flatten(presets.configure(assumed | line.given)))
        return

    result = api.train(settings=line.given, **options)
    if result is None:
        print(json.dumps({"dry_run": True}) if as_json else "The dry run found nothing wrong.")
        return
    runs = result if isinstance(result, list) else [result]
    summaries = [{"out": str(run.path), **run.summary} for run in runs]
    if as_json:
        print(json.dumps(summaries if isinstance(result, list) else summaries[0]))
        return
    for summary in summaries:
        _print_summary(summary)


def _print_help(line: CommandLine, shown: Mapping[str, Any]) -> None:
    line.hide(fields(Config).keys() - shown.keys())
    own = [name for name in shown if name.startswith(_OWN_PARTS)]
    others = 0 if line.wants_full_help else line.keep_only([*_COMMON, *own, *line.given])
    line.print_help(_USAGE.format(title=curve.title(shown)), shown)
    if others:
        print(f"\n--helpfull lists {others} more.")


def _print_summary(summary: Mapping[str, Any]) -> None:
    steps = "" if "data" in summary else f"{summary['steps']:,} steps and "
    early = f", ended by --{summary['stopped_by']}" if summary.get("stopped_by") else ""
    done = f"{steps}{summary['updates']:,} updates in {summary['seconds']:.0f} s{early}"
    print(f"{summary['out']}: {done}")
    if last := summary["evaluation"]:
        print(describe_returns(last))
    if (best := summary.get("best")) and best["steps"] != last["steps"]:
        when = f"step {best['steps']:,}" + " (before any update)" * (not best["updates"])
        print(
            f"That is the last checkpoint. The best, of {when}, scored "
            f"{show_return(best['mean_return'])}, and --checkpoint=best selects it."
        )


def describe_returns(result: dict) -> str:
    text = (
        f"Mean return {show_return(result['mean_return'])} "
        f"(standard deviation {show_return(result['std_return'])}) "
        f"over {len(result['returns'])} evaluation episode(s)"
    )
    if cut := result.get("cut_episodes"):
        text += f", {cut} of them cut by --eval_episode_steps"
    if "human_normalized" in result:
        text += f"; human-normalised {result['human_normalized']:.1%}"
    return text


def show_return(value: float) -> str:
    """Two decimals, or three digits of a return that is smaller than 1."""
    return f"{value:.3g}" if 0 < abs(value) < 1 else f"{value:.2f}"
