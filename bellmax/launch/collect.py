"""`bellmax collect`."""

from collections.abc import Sequence

from bellmax.config import Config
from bellmax.launch.data import report
from bellmax.launch.evaluate import CHECKPOINT, define_changes
from bellmax.launch.flags import CommandLine, option
from bellmax.launch.train import JSON, PROGRESS
from bellmax.offline.importing.collecting import CollectOptions, as_script, collect
from bellmax.runs.reading import Trained
from bellmax.settings.tree import walk

_USAGE = """
    Usage: bellmax collect [RUN] --steps=N --out=FOLDER [--epsilon=0.1] [--flag=value ...]
           bellmax collect module:function --env=ID --episodes=N --out=FOLDER

    Records a run's policy, or a function of yours from an observation to an action. With neither,
    it records random play on --env. To take a run's replay: bellmax data import RUN --out=FOLDER
"""


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    own = [*walk(CollectOptions()), CHECKPOINT, PROGRESS]
    line.define([option("out", None, "A new folder for the data set."), *own, JSON])
    define_changes(line, _config)
    line.hide(["num_envs"])
    if line.read(_USAGE, subject=None):
        run, out, as_json = next(iter(line.positional), None), line.take_out(), line.take("json")
        options = {entry.name: line.take(entry.name) for entry in own}
        report(collect(run, out=out, settings=line.given, **options), as_json=as_json)


def _config(run: str | None) -> Config:
    if run and not as_script(run):
        return Trained.open(run).config()
    return Config.from_flat({"agent": "dqn", "env": "any"})
