"""Usage: bellmax eval FOLDER [--episodes=N] [--video=FILE] [--json] [--flag=value ...]

Plays whole episodes with the policy of a run or an export.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bellmax import api
from bellmax.config import Config
from bellmax.hardware import device
from bellmax.launch.flags import CommandLine, as_settings
from bellmax.launch.options import JSON, parameters
from bellmax.runs.reading import EVAL_SETTINGS, check_changes, is_eval_setting, stored_config
from bellmax.settings import flatten
from bellmax.settings.base import fields
from bellmax.settings.tree import Entry, walk

CHECKPOINT = next(parameters(api.load, "checkpoint"))


def main(arguments: Sequence[str]) -> None:
    own = [*walk(api.EvalOptions()), CHECKPOINT, *parameters(api.train, "device"), JSON]
    line = CommandLine(arguments, __doc__, own)
    device.claim_process(line.given.get("device"))
    define_changes(line, config_of)
    options = line.read("the run to evaluate")
    line.print_result(api.evaluate(line.positional[0], settings=line.given, **options), _print)


def define_changes(line: CommandLine, config_of: Callable[[str | None], Config]) -> None:
    """Defines the flags that may differ from training, for the run that the line names."""
    line.define(Entry(n, fields(Config)[n], None) for n in EVAL_SETTINGS if "." not in n)
    config = config_of(line.first)
    line.define_tree(lambda chosen: (e for e in walk(config, chosen) if is_eval_setting(e.name)))
    check_changes(flatten(config).keys() & as_settings(line.unknown))


def config_of(run: str | None) -> Config:
    """Returns a run's config. Without a run, the help shows a distributional agent's flags."""
    return stored_config(run) if run else api.configure(agent="iqn", env="CartPole-v1")


def _print(result: Mapping[str, Any]) -> None:
    if result["checkpoint"] == "best":
        print(f"The best checkpoint is that of step {result['steps']:,}.")
    print(describe_returns(result))
    if result["episodes"] > 1:
        quantiles = [f"{float(k):.0%}: {show_return(v)}" for k, v in result["quantiles"].items()]
        cvar = f"{100 * result['cvar_level']:g}% (CVaR) {show_return(result['cvar'])}"
        print(f"Quantiles {', '.join(quantiles)}; mean of the worst {cvar}")
    if "video" in result:
        print(f"{result['video']} shows an episode with a return of {result['video_return']:g}")


def describe_returns(result: Mapping[str, Any]) -> str:
    """Describes an evaluation in one line."""
    text = (
        f"Mean return {show_return(result['mean_return'])} "
        f"(standard deviation {show_return(result['std_return'])}) "
        f"over {len(result['returns'])} evaluation episode(s)"
    )
    if result.get("stochastic"):
        text += " with sampled actions"
    if cut := result.get("cut_episodes"):
        text += f", {cut} of them cut by --eval_episode_steps"
    if "human_normalized" in result:
        text += f"; human-normalised {result['human_normalized']:.1%}"
    return text


def show_return(value: float) -> str:
    """Formats a return with two decimals, or with three digits if it is smaller than 1."""
    return f"{value:.3g}" if 0 < abs(value) < 1 else f"{value:.2f}"
