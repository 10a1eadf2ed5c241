"""From other people's files and arrays to a data set."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from bellmax.datasets import Dataset, layout
from bellmax.envs.images import IMAGE_CHOICE_HELP, ImageChoice
from bellmax.errors import UserError
from bellmax.offline.importing import arrays, dqn_replay, minari, replays
from bellmax.offline.importing.tables import table
from bellmax.offline.importing.tables.options import RowOptions, TableOptions
from bellmax.settings import Settings, override, setting
from bellmax.settings.base import fields
from bellmax.storage.drafts import drafting

_log = logging.getLogger("bellmax")


class ImportOptions(Settings):
    """What is not for tables alone. Each field is also a flag of `bellmax data import`."""

    pictures: ImageChoice = setting("auto", IMAGE_CHOICE_HELP)
    share: float = setting(
        1.0, "The random share of the episodes or clusters to keep.", above=0, at_most=1
    )


def import_data(
    source: Any,
    *,
    out: str | os.PathLike[str],
    pictures: ImageChoice = "auto",
    last_row: Literal["step", "state"] | None = None,
    share: float = 1.0,
    **columns: Any,
) -> Dataset:
    """Makes a data set from logs, for offline training and off-policy evaluation.

    A table's row holds an observation, the action taken there and the reward that followed. What
    is ambiguous is refused rather than guessed, and no row is dropped unless a flag says so.
    Notes, such as which encoding was taken for a file
    that is not Unicode, go to the `bellmax` logger.

    Args:
      source: a table (a CSV, TSV or JSON Lines file, which may be `.gz`, `.bz2` or `.xz`, a
        workbook, a Parquet file, a folder of any of these, a data frame, or a dict of columns);
        arrays under D4RL's names (a dict or an NPZ file); or the folder of a Minari data set, of
        DQN Replay shards, or of a run, whose replay is taken.
      out: a new folder, or one that holds the result of the same import.
      pictures: for arrays and Minari data, which observations are pictures, as in `envs.Task`.
      last_row: what an unfinished episode's last row is, if the next observation is unknown: a
        "step" that is taken to leave the state as it was, or only a "state" to bootstrap from.
      share: the share of the episodes to keep, or of the clusters if there are any. They are drawn
        at random, but alike each time.
      **columns: the other flags of `bellmax data import`. A table needs `obs`, `action` and
        `reward`, and may have `episode`, `step`, `time`, `cluster`, `terminated`, `truncated`,
        `propensity`, `mask`, `proposed`, `categorical` and `next_obs`. Its files are read by
        `separator`, `headerless`, `decimal`, `date_format`, `encoding`, `sheet` and `files`. Rows
        that are no plain steps are settled by `missing_reward`, `missing_action`, `missing_id`,
        `duplicates`, `reward_for`, `gaps` and `check_propensities`.

    Returns:
      The data set in `out`. Its `origin` says how many rows were read, used and dropped, and why.

    Raises:
      UserError: if the source cannot be read, is ambiguous, or would not fit on the disk.
        Nothing is left in `out`.
    """
    of_rows = {name: columns.pop(name) for name in fields(RowOptions) if name in columns}
    rules = override(RowOptions(), of_rows | {"last_row": last_row})
    options = override(TableOptions(), columns)
    general = override(ImportOptions(), {"pictures": pictures, "share": share})
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and not path.exists():
        path = minari.find(str(source))
    reader = _reader(path or source, options)
    given: dict[str, Any] = {"share": general.share}
    if reader is table.write:
        given["options"] = options
    elif flags := [name for name, value in columns.items() if value is not None]:
        raise UserError(f"--{flags[0]} is for tables, and {source} is not one. Remove it.")
    if general.pictures != "auto":
        if reader not in (arrays.write, arrays.write_npz, minari.write):
            raise UserError("--pictures is for arrays and Minari data sets. Remove it.")
        given["pictures"] = general.pictures
    if reader in (arrays.write, arrays.write_npz, table.write):
        given["rules"] = rules
    elif rules != RowOptions():
        flag = "last_row" if last_row else next(iter(of_rows))
        raise UserError(f"--{flag} is for tables and arrays. Remove it.")
    with drafting(out, layout.MANIFEST) as folder:
        reader(path or source, folder, **given)
        origin = _keep_earlier_report(Path(out).expanduser(), folder, options)
    for note in origin["notes"] + origin["warnings"]:
        _log.warning(note)
    return Dataset(out)


def _reader(source: Any, options: TableOptions) -> Any:
    """The function that writes a data set from `source`."""
    has_columns = options != TableOptions()
    if not isinstance(source, Path):
        return arrays.write if isinstance(source, Mapping) and not has_columns else table.write
    if source.suffix.lower() == ".npz":
        return arrays.write_npz
    if not source.is_dir():
        return table.write
    for module in (replays, dqn_replay):
        if module.holds(source):
            return module.write
    # A folder of parts may have a metadata.json too.
    if minari.holds(source) and not has_columns:
        return minari.write
    if (source / layout.MANIFEST).is_file():
        raise UserError(f"{source} is a data set already. Train on it with --data.")
    if has_columns:
        return table.write
    raise UserError(
        f"{source} holds no run, Minari data set or DQN Replay shards. If it holds the parts of a "
        "table, give --obs, --action and --reward."
    )


def _keep_earlier_report(out: Path, draft: Path, options: TableOptions) -> dict[str, Any]:
    """Lets an import be repeated where `out` has the same data, stored by an earlier release.

    Returns:
      The new import's origin.
    """
    new = json.loads((draft / layout.MANIFEST).read_bytes())
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        old = json.loads(saved := (out / layout.MANIFEST).read_bytes())
        same = old | {"origin": new["origin"], "crc32": new["crc32"] | old["crc32"]} == new
        unasked = {"names"} if options.time else {"names", "times"}
        if same and new["crc32"].keys() - old["crc32"].keys() <= unasked:
            (draft / layout.MANIFEST).write_bytes(saved)
    return new["origin"]
