"""Importing logs from tables, arrays and other libraries' formats as a data set."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from bellmax.datasets import Dataset, layout
from bellmax.envs.images import ImageChoice
from bellmax.errors import UserError
from bellmax.offline.importing import arrays, dqn_replay, minari, replays
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.tables import importer
from bellmax.settings import flatten, override
from bellmax.storage.drafts import drafting

_Importer = Callable[[Any, Path, ImportOptions], None]
_ROW_FLAGS = "last_row missing_reward missing_action reward_for gaps check_propensities"
# The flags that are not for tables alone, with the sources that take each one.
_TAKEN_BY = dict.fromkeys(_ROW_FLAGS.split(), ("tables", "arrays")) | {
    "pictures": ("arrays", "Minari data sets"),
    "share": ("tables", "arrays", "Minari data sets", "replay buffers"),
}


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

    Each row of a table holds an observation, the action taken there and the reward that followed.
    Ambiguous input is refused, and no row is dropped unless an option says so. Notes, such as which
    encoding was detected, go to the `bellmax` logger.

    Args:
      source: a table (a CSV, TSV or JSON Lines file, which may be `.gz`, `.bz2` or `.xz`, a
        workbook, a Parquet file, a folder of any of these, a data frame, or a dict of columns);
        arrays under D4RL's names (a dict or an NPZ file); or the folder of a Minari data set, of
        DQN Replay shards, or of a run, whose replay buffer is imported.
      out: a new folder, or one that holds the result of the same import.
      pictures: for arrays and Minari data, which observations are images, as in `envs.Task`.
      last_row: how to use an unfinished episode's last row if its next observation is unknown: as a
        "step" that leaves the state unchanged, or only as a "state" to bootstrap from.
      share: the share of the episodes, or of the clusters, to keep. The sample is random, but the
        same each time.
      **columns: the other flags of `bellmax data import`, which docs/data.md lists. A table needs
        `obs`, `action` and `reward`. Sequences of decisions also need `episode` and `step`.

    Returns:
      The data set in `out`. Its `origin` says how many rows were read, used and dropped, and why.

    Raises:
      UserError: if the source cannot be read, is ambiguous, or would not fit on the disk.
        Nothing is left in `out`.
    """
    given = columns | {"pictures": pictures, "last_row": last_row, "share": share}
    options, defaults = override(ImportOptions(), given), flatten(ImportOptions())
    flags = [flag for flag in given if getattr(options, flag) != defaults[flag]]
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        source = path if path.exists() else minari.find(str(source))
    kind, write = _choose_importer(source, names_columns=bool(set(flags) - set(_TAKEN_BY)))
    for flag in flags:
        if kind not in (kinds := _TAKEN_BY.get(flag, ("tables",))):
            raise UserError(f"--{flag} is for {' and '.join(kinds)}, not {kind}. Remove it.")
    with drafting(out, layout.MANIFEST) as folder:
        write(source, folder, options)
        manifest = json.loads((folder / layout.MANIFEST).read_bytes())
        _keep_earlier_manifest(manifest, Path(out).expanduser(), folder, options)
    for note in manifest["origin"]["notes"] + manifest["origin"]["warnings"]:
        logging.getLogger("bellmax").warning(note)
    return Dataset(out)


def _choose_importer(source: Any, *, names_columns: bool) -> tuple[str, _Importer]:
    """Returns the kind of source, and the function that imports that kind."""
    is_npz = isinstance(source, Path) and source.suffix.lower() == ".npz"
    if is_npz or (isinstance(source, Mapping) and not names_columns):
        return "arrays", arrays.write
    if isinstance(source, Path) and source.is_dir():
        for module in (replays, dqn_replay):
            if module.is_in(source):
                return "replay buffers", module.write
        if minari.is_in(source) and not names_columns:  # A table may have a metadata.json too.
            return "Minari data sets", minari.write
        if (source / layout.MANIFEST).is_file():
            raise UserError(f"{source} is a data set already. Train on it with --data.")
        if not names_columns:
            raise UserError(
                f"{source} holds no run, Minari data set or DQN Replay shards. If it holds the "
                "parts of a table, give --obs, --action and --reward."
            )
    return "tables", importer.write


def _keep_earlier_manifest(new: dict, out: Path, draft: Path, options: ImportOptions) -> None:
    """Lets an import be repeated if `out` has the same data, written by an earlier release."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        old = json.loads(saved := (out / layout.MANIFEST).read_bytes())
        is_same = old | {"origin": new["origin"], "crc32": new["crc32"] | old["crc32"]} == new
        may_be_absent = {"names"} if options.time else {"names", "times"}
        if is_same and new["crc32"].keys() - old["crc32"].keys() <= may_be_absent:
            (draft / layout.MANIFEST).write_bytes(saved)
