"""Usage: bellmax train --agent=NAME --env=ID [--out=FOLDER] [--flag=value ...]
       bellmax train --agent=NAME --data=FOLDER [--updates=N] [--env=ID] [--flag=value ...]

Trains an agent. Running the same command with the same --out continues the run.
The values below are for {title}. Add --agent, --env or a part to see theirs.
"""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from bellmax import api, presets
from bellmax.config import Config
from bellmax.errors import UserError
from bellmax.hardware import device
from bellmax.hardware.hosts import Topology
from bellmax.launch.evaluate import describe_returns, show_return
from bellmax.launch.flags import CommandLine, as_settings
from bellmax.launch.options import JSON, option, parameters
from bellmax.presets.resolve import MEMORY_SIZE, takes_memory_size
from bellmax.runs import curve
from bellmax.settings import flatten, synonyms
from bellmax.settings.base import fields
from bellmax.settings.tree import Entry, unused, walk

_SHORTCUTS = (
    option("preset", None, "A preset from `bellmax list`, or your own dict as module:NAME."),
    option("epsilon", None, "A constant epsilon, in place of the exploration schedule."),
    option("flagfile", None, "A file of more flags, one per line. Later flags win."),
)
# --help shows only these flags, and the settings of the parts that define an algorithm.
_COMMON = """
    agent env data out steps updates seed num_envs start_from stop_at_return track batch_size
    agent.optimizer.learning_rate agent.gamma agent.torso.sizes agent.replay.capacity_steps
    agent.segment_steps
"""
_ARGUMENT_HELP = "An argument of the environment."
_DEFINING_PARTS = ("agent.backup.", "agent.regularizer.", "agent.risk.")


def main(arguments: Sequence[str]) -> None:
    own = parameters(api.train, "out", "seeds", "dry_run", "device", "progress")
    line = CommandLine(arguments, __doc__, own, walk(Topology()), [JSON])
    line.define(
        [*_SHORTCUTS, *(Entry(n, field, field.default) for n, field in fields(Config).items())]
    )
    device.claim_process(line.given.get("device"))
    if not line.wants_help:  # Hosts must join before JAX starts, and an environment may start it.
        Topology(**{n: text for n, text in line.given.items() if n in fields(Topology)}).join()
    # Choosing the preset builds the environment, which may need its arguments.
    names = [argument.lstrip("-").partition("=")[0] for argument in line.unknown]
    line.define(option(name, None, _ARGUMENT_HELP) for name in names if name.startswith("env."))
    if MEMORY_SIZE in names and takes_memory_size(line.given):
        line.define([option(MEMORY_SIZE, None, "Short for --agent.memory.size. none has no RNN.")])
    top_level = {n: text for n, text in line.given.items() if n not in fields(Topology)}
    out = line.given.get("out")
    known = presets.expand(top_level, out)
    missing = _missing_flags(known)
    _refuse_misspelt(as_settings(line.unknown), missing)
    assumed = missing if line.wants_help else {}
    base = presets.base_config(assumed | known)
    line.define(
        option(f"env.{name}", repr(default), _ARGUMENT_HELP)
        for name, default in presets.env_arguments(assumed | known).items()
    )

    def entries_for(chosen: Mapping[str, Any]) -> Iterable[Entry]:
        if known.get("start_from"):  # What is copied from that run depends on the chosen parts.
            return walk(base, presets.expand({**top_level, **chosen}, out))
        return walk(base, {**known, **chosen})

    line.define_tree(entries_for)
    reasons = unused(base, known | line.given)
    line.refuse_the_rest(0, reasons)
    options = line.take_options()
    if "seeds" in options and not line.is_seed_typed:
        line.given.pop("seed", None)  # Every run's flagfile has a --seed.
    if line.wants_help:
        _show_help(line, flatten(presets.configure(assumed | line.given)), set(reasons))

    result = api.train(settings=line.given, **options)
    if result is None:
        line.print_result({"dry_run": True}, lambda _: print("The dry run found nothing wrong."))
    elif isinstance(result, list):
        summaries = [{"out": str(run.path), **run.summary} for run in result]
        line.print_result(summaries, lambda _: print(*map(_describe, summaries), sep="\n"))
    else:
        summary = {"out": str(result.path), **result.summary}
        line.print_result(summary, lambda _: print(_describe(summary)))


def _missing_flags(known: Mapping[str, Any]) -> dict[str, str]:
    """Returns the required flags that were not given, each with an example for the help."""
    missing = {}
    if "agent" not in known and "preset" not in known:
        missing["agent"] = "dqn"
    if "env" not in known and not presets.is_offline(known):
        missing["env"] = "CartPole-v1"
    return missing


def _refuse_misspelt(unknown: Iterable[str], missing: Collection[str]) -> None:
    """Reports a misspelt --agent or --env, which is more helpful than reporting a missing one."""
    for name in unknown:
        near = difflib.get_close_matches(name.lower(), list(missing), cutoff=0.42)
        if meant := synonyms.ours(name):
            near = [own for own in meant if own in missing]
        if near and "." not in name:
            raise UserError(f"There is no setting --{name}. Did you mean --{near[0]}?")


def _show_help(line: CommandLine, settings: Mapping[str, Any], hidden: set[str]) -> NoReturn:
    values = {**line.given, **settings}
    hidden = hidden | (fields(Config).keys() - values.keys())
    names = [name for name in dict.fromkeys(["agent", "env", *line.entries]) if name not in hidden]
    line.usage = line.usage.format(title=curve.title(values))
    if line.wants_full_help:
        line.show_help(names, values)
    defining = [name for name in values if name.startswith(_DEFINING_PARTS)]
    short = [n for n in dict.fromkeys([*_COMMON.split(), *defining, *line.given]) if n in names]
    line.show_help(short, values, f"\n--helpfull lists {len(names) - len(short)} more.\n")


def _describe(summary: Mapping[str, Any]) -> str:
    """Describes a finished run in a few lines."""
    steps = "" if "data" in summary else f"{summary['steps']:,} steps and "
    text = f"{summary['out']}: {steps}{summary['updates']:,} updates in {summary['seconds']:.0f} s"
    if summary.get("stopped_by"):
        text += f", ended by --{summary['stopped_by']}"
    if last := summary["evaluation"]:
        text += f"\n{describe_returns(last)}"
    if (best := summary.get("best")) and best["steps"] != last["steps"]:
        untrained = "" if best["updates"] else " (before any update)"
        text += (
            f"\nThat is the last checkpoint. The best, of step {best['steps']:,}{untrained}, "
            f"scored {show_return(best['mean_return'])}, and --checkpoint=best selects it."
        )
    return text
