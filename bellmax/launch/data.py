"""`bellmax data import` and `bellmax data inspect`."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from bellmax.datasets import Dataset
from bellmax.errors import RunError, UserError, some, suggest
from bellmax.figures import plotting
from bellmax.launch.flags import CommandLine, option
from bellmax.launch.train import JSON
from bellmax.offline.importing import ImportOptions, import_data
from bellmax.offline.importing.inspecting import inspect_data, plot_data
from bellmax.offline.importing.rows import reasons
from bellmax.settings.tree import walk
from bellmax.storage import files

_SHOWN_COLUMNS = 20
_IMPORT = """
    Usage: bellmax data import SOURCE --out=FOLDER [--obs=COLUMNS --action=COLUMN --reward=COLUMN]

    Makes a data set from a table (CSV, TSV, XLSX, JSON Lines, Parquet, or a folder of such parts),
    an NPZ file with D4RL's names, a local Minari data set, a folder of DQN Replay shards, or a
    run's replay. The column flags are for tables.
"""
_INSPECT = """
    Usage: bellmax data inspect FOLDER [--json] [--plot=FILE]

    Checks a data set, and shows its counts, returns, action coverage and warnings.
"""


def main(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["--help"]
    commands = {"import": _import, "inspect": _inspect}
    if name in commands:
        commands[name](CommandLine(rest))
    elif name in ("--help", "-h"):
        print("\n".join(usage.strip().splitlines()[0] for usage in (_IMPORT, _INSPECT)))
        print("\nAdd --help to either for its flags.")
    else:
        raise UserError(f"There is no command 'data {name}'. {suggest(name, commands)}")


def _import(line: CommandLine) -> None:
    options = walk(ImportOptions())
    line.define([option("out", None, "A new folder for the data set."), *options, JSON])
    if line.read(_IMPORT, subject="what to import"):
        out, as_json = line.take_out(), line.take("json")
        report(import_data(line.positional[0], out=out, **line.given), as_json=as_json)


def report(dataset: Dataset, *, as_json: bool) -> None:
    """Prints what a new data set holds."""
    origin, episodes = dataset.origin, len(dataset.episodes)
    if as_json:
        counts = {"transitions": len(dataset), "episodes": episodes}
        print(
            json.dumps(
                {"out": str(dataset.path), **counts, "fingerprint": dataset.fingerprint, **origin}
            )
        )
        return
    if "rows_read" in origin:
        why = reasons(origin["dropped"])
        print(
            f"{origin['rows_read']:,} rows read = {origin['rows_used']:,} used + "
            f"{origin['rows_dropped']:,} dropped{f' ({why})' * bool(why)}"
        )
    if returns := origin.get("mean_return"):
        print("Mean return: {imported:.6g} imported, {source:.6g} in the source".format(**returns))
    print(
        f"{dataset.path}: {len(dataset):,} transitions in {episodes:,} episodes, "
        f"with {dataset.spec.num_actions:,} actions"
    )


def _inspect(line: CommandLine) -> None:
    line.define(
        [option("plot", None, "A PNG file for the plot; none is FOLDER/overview.png."), JSON]
    )
    if not line.read(_INSPECT, subject="the data set"):
        return
    found, wanted = inspect_data(folder := line.positional[0]), line.take("plot")
    plot, found["plot"] = Path(wanted or Path(folder, "overview.png")).expanduser(), None
    if plot.suffix.lower() != ".png" or not plot.parent.is_dir():
        raise UserError(f"--plot must be a .png file in a folder that exists, not {plot}.")
    with contextlib.suppress(*(() if wanted else (RunError,))):  # The data may be read-only.
        files.replace(plot, plotting.to_png(plot_data(folder)))
        found["plot"] = str(plot)
    if line.take("json"):
        print(json.dumps(found))
        return
    print(f"{folder}: {found['transitions']:,} transitions in {found['episodes']:,} episodes")
    for name in ("return", "length"):
        mean, std, low, high = (found[f"{kind}_{name}"] for kind in ("mean", "std", "min", "max"))
        print(f"  {name:<14}mean {mean:.4g}, deviation {std:.4g}, from {low:.4g} to {high:.4g}")
    shares = sorted(zip(found["action_counts"], found["actions"], strict=True), key=lambda x: -x[0])
    actions = [f"{label}: {count / found['transitions']:.1%}" for count, label in shares]
    rows = {
        "observation": f"shape {tuple(found['observation_shape'])}",
        "actions": some(actions),
        "propensities": "given" if found["propensities"] else "none",
        "fingerprint": found["fingerprint"],
        "plot": found["plot"] or "none: the folder is read-only, so give --plot",
    }
    for name, text in rows.items():
        print(f"  {name:<14}{text}")
    for column in found["columns"][:_SHOWN_COLUMNS]:
        kind = f"{column['categories']:,} categories" if column["categories"] else "numbers"
        if "dates" in column:
            kind = "dates from {} to {}".format(*column["dates"])
        elif "min" in column:
            kind += " from {min:.6g} to {max:.6g}".format(**column)
        kind += f", {column['missing']:.1%} missing" if column["missing"] else ""
        print(f"  column {column['name']!r}: {kind}")
    if (more := len(found["columns"]) - _SHOWN_COLUMNS) > 0:
        print(f"  and {more:,} more columns, which --json lists")
    for warning in found["warnings"]:
        print(f"Warning: {warning}")
