"""Usage: bellmax collect [RUN] --steps=N --out=FOLDER [--epsilon=0.1] [--flag=value ...]
       bellmax collect module:function --env=ID --episodes=N --out=FOLDER

Records a data set from a run's policy, or from your own function of an observation. With neither,
it records random actions in --env. To copy a run's replay buffer: bellmax data import RUN
"""

from collections.abc import Sequence

from bellmax.config import Config
from bellmax.launch.data import print_dataset
from bellmax.launch.evaluate import CHECKPOINT, define_changes
from bellmax.launch.flags import CommandLine
from bellmax.launch.options import JSON, parameters
from bellmax.offline.importing.collecting import CollectOptions, as_script, collect
from bellmax.runs.reading import stored_config
from bellmax.settings.tree import walk


def main(arguments: Sequence[str]) -> None:
    own = [*parameters(collect, "out", "progress"), *walk(CollectOptions()), CHECKPOINT, JSON]
    line = CommandLine(arguments, __doc__, own)
    define_changes(line, _config)
    del line.entries["num_envs"]  # It stays out of the help, and `collect` says why it is refused.
    options = line.read()
    print_dataset(line, collect(line.first, settings=line.given, **options))


def _config(run: str | None) -> Config:
    if run and not as_script(run):
        return stored_config(run)
    return Config.from_flat({"agent": "dqn", "env": "any"})
