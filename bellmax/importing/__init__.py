"""From other people's files and arrays to a data set."""

import functools
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.datasets import Dataset, layout
from bellmax.envs.pictures import PICTURES_HELP, Pictures
from bellmax.errors import UserError
from bellmax.importing import arrays, dqn_replay, minari, replays
from bellmax.importing.tables import sources, table
from bellmax.importing.tables.options import TableOptions
from bellmax.settings import Settings, override, setting
from bellmax.storage.drafts import drafting

_log = logging.getLogger("bellmax")


class ArrayOptions(Settings):
    """How arrays and Minari data are read. Each field is also a flag of `bellmax data import`."""

    pictures: Pictures = setting("auto", PICTURES_HELP)


def import_data(
    source: Any, *, out: str | os.PathLike[str], pictures: Pictures = "auto", **columns: Any
) -> Dataset:
    """Makes a data set from logs, for offline training and off-policy evaluation.

    A table's row holds an observation, the action taken there and the reward that followed. What
    is ambiguous is refused rather than guessed. Notes, such as which encoding was taken for a file
    that is not Unicode, go to the `bellmax` logger.

    Args:
      source: a table (a CSV or TSV file, which may be `.gz`, `.bz2` or `.xz`, a Parquet file, a
        data frame, or a dict of columns); arrays under D4RL's names (a dict or an NPZ file); or
        the folder of a Minari data set, of DQN Replay shards, or of a run, whose replay is taken.
      out: a new folder, or one that holds the result of the same import.
      pictures: for arrays and Minari data, which observations are pictures, as in `envs.Task`.
      **columns: for a table, the flags of `bellmax data import`: `obs`, `action`, `reward`,
        `episode`, `step`, `terminated`, `truncated`, `propensity`, `categorical`, `next_obs`,
        `missing_reward`, `decimal` and `encoding`. The first three are required.

    Returns:
      The data set in `out`. Its `origin` says how many rows were read, used and dropped, and why.

    Raises:
      UserError: if the source cannot be read, or is ambiguous. Nothing is left in `out`.
    """
    options = override(TableOptions(), columns)
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and not path.exists():
        path = minari.find(str(source))
    reader = _reader(path or source, options)
    if reader and (flags := [name for name, value in columns.items() if value is not None]):
        raise UserError(f"--{flags[0]} is for tables, and {source} is not one. Remove it.")
    if (pictures := ArrayOptions(pictures=pictures).pictures) != "auto":
        if reader not in (arrays.write, arrays.write_npz, minari.write):
            raise UserError("--pictures is for arrays and Minari data sets. Remove it.")
        reader = functools.partial(reader, pictures=pictures)
    with drafting(out, layout.MANIFEST) as folder:
        if reader:
            reader(path or source, folder)
        else:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                table.write(
                    sources.open_table(path or source, options, Path(scratch)), options, folder
                )
    dataset = Dataset(out)
    for note in dataset.origin["notes"] + dataset.origin["warnings"]:
        _log.warning(note)
    return dataset


def _reader(source: Any, options: TableOptions) -> Any:
    """The function that writes a data set from `source`, or None for a table."""
    if not isinstance(source, Path):
        is_arrays = isinstance(source, Mapping) and options == TableOptions()
        return arrays.write if is_arrays else None
    if source.suffix.lower() == ".npz":
        return arrays.write_npz
    if not source.is_dir():
        return None
    for module in (replays, minari, dqn_replay):
        if module.holds(source):
            return module.write
    if any(source.rglob("*.parquet")):
        return None
    raise UserError(
        f"{source} holds no run, Minari data set, DQN Replay shards or Parquet files. "
        "Name one of those, or a CSV, Parquet or NPZ file."
    )
